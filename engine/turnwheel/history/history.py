"""A run's transitions, where its time went, and the requests that it made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from attrs import Factory, define, evolve, frozen

from turnwheel.errors import RunNotFound, StoreError
from turnwheel.kernel import changes, results
from turnwheel.kernel.codec import STATUSES, follow, parse
from turnwheel.kernel.state import RunState
from turnwheel.records.model import ModelRequest, UsageSummary
from turnwheel.records.runs import RunStatus


@frozen
class Transition:
    """One snapshot: its trigger, the status that it led to, and what it added, as stored."""

    seq: int
    at_ms: int
    trigger: str
    status: RunStatus
    details: dict[str, Any]


@frozen
class Interval:
    """Time spent on a model request, on a call or waiting for a person. Open if `end_ms` is None.

    `seq` is the snapshot that began it, and `outcome` the trigger that ended it.
    """

    kind: Literal["model", "tool", "waiting"]
    name: str
    step: int
    seq: int
    start_ms: int
    end_ms: int | None = None
    outcome: str | None = None
    is_error: bool = False
    usage: UsageSummary | None = None


def transition(run_id: str, seq: int, snapshot: bytes) -> Transition:
    data = parse(run_id, seq, snapshot)
    del data["v"], data["seq"]
    data.pop("copied_through", None)
    try:
        return Transition(
            seq, data.pop("at"), data.pop("trigger"), STATUSES[data.pop("status")], data
        )
    except (KeyError, TypeError) as error:
        raise StoreError(f"Snapshot {seq} of run {run_id!r} is damaged: {error!r}.") from None


def request_of(run_id: str, snapshots: Sequence[bytes], step: int | None) -> ModelRequest:
    """The last request made for `step`, or with `None` the last of all."""
    state, found = RunState(run_id), None
    for change in follow(state, snapshots):
        if step is not None and state.conversation.step_count > step:
            break
        is_request = isinstance(change, changes.Requested | changes.SummaryRequested)
        if is_request and step in (None, state.conversation.step_count):
            found = results.request_of(state)
    if found is None:
        which = "yet" if step is None else f"for step {step}. Steps are numbered from 0"
        raise RunNotFound(f"Run {run_id!r} made no model request {which}.")
    return evolve(found, messages=list(found.messages))


@define
class Timeline:
    """Intervals, built up one change at a time. `running` indexes the open ones."""

    intervals: list[Interval] = Factory(list)
    running: dict[tuple[str, str], int] = Factory(dict)

    def update(self, state: RunState, change: changes.Change) -> None:
        """Take in a change that was just applied."""
        now = _under_way(state)
        for key in self.running.keys() - now.keys():
            index = self.running.pop(key)
            self.intervals[index] = _ended(self.intervals[index], change)
        for key, (kind, name, step) in now.items():
            if key not in self.running:
                self.running[key] = len(self.intervals)
                self.intervals.append(Interval(kind, name, step, state.seq, change.at))


def timeline(run_id: str, snapshots: Sequence[bytes]) -> list[Interval]:
    state, built = RunState(run_id), Timeline()
    for change in follow(state, snapshots):
        built.update(state, change)
    return built.intervals


def _under_way(state: RunState) -> dict[tuple[str, str], tuple[Any, str, int]]:
    step = state.conversation.step_count
    if state.status is RunStatus.AWAITING_MODEL:
        return {("model", ""): ("model", state.request.model, step)}
    if pause := results.pause_of(state):
        return {("waiting", pause.id): ("waiting", pause.kind, step - 1)}
    return {("tool", call.id): ("tool", call.name, step - 1) for call in state.calls_in_flight}


def _ended(interval: Interval, change: changes.Change) -> Interval:
    interval = evolve(interval, end_ms=change.at, outcome=change.trigger)
    match change:
        case changes.Replied():
            return evolve(interval, usage=change.response.usage, is_error=bool(change.error))
        case changes.Compacted():
            return evolve(interval, usage=change.usage, is_error=bool(change.error))
        case changes.ChildReported():
            return evolve(interval, usage=change.spending.usage)
        case changes.CallFinished():
            return evolve(interval, is_error=change.result.is_error)
    failures = ("give_up", "fall_back", "overflow", "hold_call", "lose_call")
    return evolve(interval, is_error=change.trigger in failures)
