"""The two tables in `specs/`. They are the only source of a run's status and a call's phase."""

from __future__ import annotations

import tomllib
from enum import StrEnum
from pkgutil import get_data
from types import SimpleNamespace
from typing import Generic, NamedTuple, TypeVar

from attrs import frozen
from transitions import Machine

from turnwheel.errors import IllegalTransition
from turnwheel.records.runs import RunStatus

State = TypeVar("State", bound=StrEnum)


class Phase(StrEnum):
    """Where a call stands. `calls.toml` says what each phase means."""

    READY = "ready"
    AWAITING_APPROVAL = "awaiting_approval"
    APPROVED = "approved"
    AWAITING_OUTPUT = "awaiting_output"
    RUNNING = "running"
    SLEEPING = "sleeping"
    UNCERTAIN = "uncertain"
    RECONCILING = "reconciling"
    INTERRUPTED = "interrupted"
    AWAITING_SUB_AGENT = "awaiting_sub_agent"
    CLOSED = "closed"


@frozen
class Row(Generic[State]):
    """One transition of a table."""

    trigger: str
    source: State
    dest: State
    guard: str | None


class Route(NamedTuple, Generic[State]):
    """Where one trigger leads from one state: by the first guard that holds, or `otherwise`."""

    guarded: tuple[tuple[str, State], ...]
    otherwise: State

    def follow(self, subject: object) -> State:
        """The destination for `subject`, which has an attribute for each guard."""
        for guard, destination in self.guarded:
            if getattr(subject, guard):
                return destination
        return self.otherwise


class Table(Generic[State]):
    """A declared machine. `transitions` works out every route once, when it is loaded."""

    def __init__(self, file: str, subject: str, states: type[State]) -> None:
        spec = tomllib.loads((get_data("turnwheel_specs", file) or b"").decode())
        self.initial = states(spec["initial"])
        self.states: dict[str, str] = spec["states"]
        self.guards: dict[str, str] = spec["guards"]
        self.rows = tuple(
            Row(row["trigger"], source, states(row["dest"].replace("=", source)), row.get("guard"))
            for row in spec["transitions"]
            for source in map(states, row["source"])
        )
        self._subject = subject
        self._routes = self._work_out_routes(states)

    def _work_out_routes(self, states: type[State]) -> dict[tuple[State, str], Route[State]]:
        model = SimpleNamespace()
        machine = Machine(
            model,
            states=list(self.states),
            initial=self.initial.value,
            transitions=[[r.trigger, r.source.value, r.dest.value, r.guard] for r in self.rows],
            auto_transitions=False,
        )
        guards_by_case: dict[tuple[State, str], list[str]] = {}
        for row in self.rows:
            guards_by_case.setdefault((row.source, row.trigger), []).extend(
                [row.guard] if row.guard else []
            )

        def fire(source: State, trigger: str, holding: str | None) -> State:
            vars(model).update({guard: guard == holding for guard in self.guards})
            machine.set_state(source.value)
            model.trigger(trigger)
            return states(model.state)

        routes = {}
        for (source, trigger), guards in guards_by_case.items():
            guarded = tuple((guard, fire(source, trigger, guard)) for guard in guards)
            routes[source, trigger] = Route(guarded, fire(source, trigger, None))
        return routes

    def route(self, id: str, source: State, trigger: str) -> Route[State]:
        """Where `trigger` takes the run or call `id` from `source`, if the table allows it."""
        if route := self._routes.get((source, trigger)):
            return route
        legal = sorted(each for state, each in self._routes if state is source)
        raise IllegalTransition(
            f"{self._subject} {id!r} is {source}, where the trigger {trigger!r} is illegal. "
            f"Legal triggers there: {', '.join(legal)}."
        )

    def edges(self) -> dict[tuple[State, State], list[str]]:
        """The triggers that lead from each state to each other state."""
        found: dict[tuple[State, State], list[str]] = {}
        for row in self.rows:
            if row.source is not row.dest:
                found.setdefault((row.source, row.dest), []).append(row.trigger)
        return found

    def diagram(self) -> str:
        """The table as a Mermaid state diagram, without the transitions that keep their state."""
        arrows = [f"{a} --> {b}: {', '.join(names)}" for (a, b), names in self.edges().items()]
        return "\n    ".join(["stateDiagram-v2", f"[*] --> {self.initial}", *arrows])


RUN_TABLE = Table("machine.toml", "Run", RunStatus)
CALL_TABLE = Table("calls.toml", "Call", Phase)
