"""Reads parts of a run's past, at a cost that does not grow with its length."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from turnwheel import ModelRequest, RunNotFound, Store, Transition
from turnwheel.history.story import transitions
from turnwheel.kernel.results import request_of
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load, on_store

SNAPSHOTS_PER_READ = 64


def transitions_before(store: Store, state: RunState) -> Iterator[Transition]:
    """The transitions that led to `state`, newest first."""
    for stop in range(state.seq + 1, 0, -SNAPSHOTS_PER_READ):
        start = max(stop - SNAPSHOTS_PER_READ, 0)
        snapshots = on_store(store.read, state.id, start, stop)
        yield from reversed(transitions(state.id, snapshots, start))


def latest_request(store: Store, state: RunState) -> ModelRequest | None:
    for each in transitions_before(store, state):
        if each.trigger in ("request", "request_summary"):
            return request_of(load(store, state.id, each.seq))
    return None


def first_message(store: Store, run_id: str) -> str:
    """The request that a run began with."""
    with suppress(RunNotFound):  # It was deleted after it was listed.
        for snapshot in on_store(store.read, run_id, 0, 1):
            return str(transitions(run_id, [snapshot])[0].details["message"].get("content", ""))
    return ""
