"""Speaks to a run from outside, whether or not it has an owner."""

from contextlib import suppress

import msgspec

from turnwheel.core import limits
from turnwheel.core.state import RunState
from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.storage import Store
from turnwheel.runtime.io import BLOCKING, finish, on_store
from turnwheel.runtime.journal import Clock, Journal, Note, can_be_cancelled, load


def leave(store: Store, run_id: str, note: Note, clock: Clock) -> RunState:
    """Leave a signal. With no live owner to see it, act on it here."""
    on_store(store.signal, run_id, msgspec.json.encode(note))
    journal = Journal(store, load(store, run_id), clock)
    state = journal.state
    if state.cancelling or note.cancels(state):
        journal.record(limits.cancelled(state))
    try:
        finish(journal.settle(BLOCKING))
    except RunConflict:
        return load(store, run_id)
    return state


def cancel(store: Store, state: RunState, clock: Clock) -> RunState:
    """Cancel a run, and its sub-agents at every depth."""
    state = leave(store, state.id, Note(turn=state.turn), clock)
    cancel_children(store, state, clock)
    return state


def cancel_children(store: Store, state: RunState, clock: Clock) -> None:
    for call_id in [call_id for call_id, call in state.calls.items() if call.child]:
        with suppress(RunNotFound):  # a child that is created later asks its parent first
            child = load(store, state.child_id(call_id))
            (cancel if can_be_cancelled(child) else cancel_children)(store, child, clock)
