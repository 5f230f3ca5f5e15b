"""The two tables in `specs/`. They are the only source of a run's status and a call's phase."""

from __future__ import annotations

import tomllib
from enum import StrEnum
from pkgutil import get_data
from types import SimpleNamespace
from typing import Generic, NamedTuple, TypeVar

from turnwheel.errors import IllegalTransition
from turnwheel.records.runs import RunStatus

State = TypeVar("State", bound=StrEnum)


class Phase(StrEnum):
    """Where a call stands. `calls.toml` says what each phase means."""

    READY = "ready"
    AWAITING_APPROVAL = "awaiting_approval"
    APPROVED = "approved"
    AWAITING_OUTPUT = "awaiting_output"
    AWAITING_INPUT = "awaiting_input"
    RUNNING = "running"
    SLEEPING = "sleeping"
    UNCERTAIN = "uncertain"
    RECONCILING = "reconciling"
    INTERRUPTED = "interrupted"
    AWAITING_SUB_AGENT = "awaiting_sub_agent"
    CLOSED = "closed"


class Row(NamedTuple, Generic[State]):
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
    """A declared machine. `transitions` works out each route once, when it is first taken."""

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
        self._routes: dict[tuple[State, str], Route[State]] = {}

    def route(self, id: str, source: State, trigger: str) -> Route[State]:
        """Where `trigger` takes the run or call `id` from `source`, if the table allows it."""
        return self._routes.get((source, trigger)) or self._work_out_route(id, source, trigger)

    def _work_out_route(self, id: str, source: State, trigger: str) -> Route[State]:
        from transitions import Machine

        rows = [row for row in self.rows if row.source is source and row.trigger == trigger]
        if not rows:
            legal = sorted({row.trigger for row in self.rows if row.source is source})
            raise IllegalTransition(
                f"{self._subject} {id!r} is {source}, where the trigger {trigger!r} is illegal. "
                f"Legal triggers there: {', '.join(legal)}."
            )
        model, guards = SimpleNamespace(), [row.guard for row in rows if row.guard]
        machine = Machine(
            model,
            states=list({source.value, *(row.dest.value for row in rows)}),
            initial=source.value,
            transitions=[[trigger, source.value, row.dest.value, row.guard] for row in rows],
            auto_transitions=False,
        )

        def fire(holding: str | None) -> State:
            vars(model).update({guard: guard == holding for guard in guards})
            machine.set_state(source.value)
            model.trigger(trigger)
            return type(source)(model.state)

        route = Route(tuple((guard, fire(guard)) for guard in guards), fire(None))
        return self._routes.setdefault((source, trigger), route)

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
