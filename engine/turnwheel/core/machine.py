"""Loads the state table into `transitions`. It is the only source of a run's status."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pkgutil import get_data
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from attrs import frozen
from transitions import Machine

from turnwheel.errors import IllegalTransition
from turnwheel.records.runs import RunStatus

if TYPE_CHECKING:
    from turnwheel.core.state import RunState


@frozen
class Row:
    """One transition of the table."""

    trigger: str
    source: RunStatus
    dest: RunStatus
    guard: str | None


_SPEC = tomllib.loads((get_data("turnwheel_specs", "machine.toml") or b"").decode())
INITIAL = RunStatus(_SPEC["initial"])
GUARDS: dict[str, str] = _SPEC["guards"]
ROWS = tuple(
    Row(row["trigger"], source, RunStatus(row["dest"].replace("=", source)), row.get("guard"))
    for row in _SPEC["transitions"]
    for source in map(RunStatus, row["source"])
)

_MACHINE = Machine(
    model=None,
    states=_SPEC["states"],
    initial=INITIAL.value,
    auto_transitions=False,
    transitions=[[row.trigger, row.source.value, row.dest.value, row.guard] for row in ROWS],
)


def _guards_of(status: RunStatus, trigger: str) -> list[str]:
    return [r.guard for r in ROWS if r.guard and (r.source, r.trigger) == (status, trigger)]


@cache
def _fire(trigger: str, reading: tuple[RunStatus, ...]) -> RunStatus:
    """The machine is a pure function of these arguments, so each case goes through it once."""
    status, *truths = reading
    guards = dict(zip(_guards_of(status, trigger), truths, strict=True))
    model = SimpleNamespace(state=status.value, **guards)
    _MACHINE.events[trigger].trigger(model)
    return RunStatus(model.state)


@cache
def _route(trigger: str, status: RunStatus) -> RunStatus | attrgetter[Any] | None:
    """Where the trigger leads, or a reader of the guards that decide it. `None` if illegal."""
    if trigger not in _MACHINE.get_triggers(status.value):
        return None
    guards = _guards_of(status, trigger)
    return attrgetter("status", *guards) if guards else _fire(trigger, (status,))


def move(state: RunState, trigger: str, change: Callable[[RunState], None]) -> None:
    """Apply `change`, then set the status that the table gives for `trigger`."""
    route = _route(trigger, state.status)
    if route is None:
        legal = ", ".join(sorted(_MACHINE.get_triggers(state.status.value)))
        raise IllegalTransition(
            f"Run {state.id!r} is {state.status}, where the trigger {trigger!r} is illegal. "
            f"Legal triggers there: {legal}."
        )
    change(state)
    state.status = _fire(trigger, route(state)) if isinstance(route, attrgetter) else route


def edges() -> dict[tuple[RunStatus, RunStatus], list[str]]:
    """The triggers that lead from each state to each other state."""
    found: dict[tuple[RunStatus, RunStatus], list[str]] = {}
    for row in ROWS:
        if row.source is not row.dest:
            found.setdefault((row.source, row.dest), []).append(row.trigger)
    return found


def diagram() -> str:
    """The table as a Mermaid state diagram, without the transitions that keep their state."""
    arrows = [f"{a} --> {b}: {', '.join(triggers)}" for (a, b), triggers in edges().items()]
    return "\n    ".join(["stateDiagram-v2", f"[*] --> {INITIAL}", *arrows])
