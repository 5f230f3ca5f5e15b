"""Speaks to a run from outside, whether or not it has an owner."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from attrs import evolve, frozen

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.features.context_edits import edits_for
from turnwheel.kernel.changes import CancelReceived, FollowedUp, Received
from turnwheel.kernel.limits import cancellation
from turnwheel.kernel.state import RunState
from turnwheel.kernel.turns import next_turn
from turnwheel.records.model import File, Image, Message
from turnwheel.records.store import Signal
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import BLOCKING, IO, finish
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.reading import load, on_store


@frozen
class SignalBody:
    """A user message with its `key`, or with no `text`, a cancel of the user turn `turn`."""

    text: str | None = None
    key: str | None = None
    turn: int | None = None
    images: Sequence[Image] = ()
    files: Sequence[File] = ()
    context: dict[str, Any] | None = None

    @classmethod
    def of(cls, signal: Signal) -> SignalBody:
        return on_store(lambda: msgspec.json.decode(signal.data, type=cls))

    def cancels(self, state: RunState) -> bool:
        return self.turn == state.conversation.turn.number and state.can_be_cancelled

    def delivery(self, state: RunState) -> Received | FollowedUp:
        """A message joins the open turn, and begins the next one if the run has stopped."""
        message = Message.user(self.text or "", self.images, self.files)
        edits = edits_for(state.context, self.context) if self.context else ()
        if state.has_stopped and not state.is_cancelling:
            return evolve(next_turn(state, message, self.key, edits), is_sent=True)
        return Received(message, self.key, edits)


def record_signals(journal: Journal) -> None:
    """Record the signals that the store has reported. The next commit drops them."""
    state = journal.state
    for signal in journal.lease.signals:
        if signal.number <= journal.last_signal:
            continue
        body = SignalBody.of(signal)
        if body.text is None:
            if body.cancels(state):
                journal.record(CancelReceived())
        elif body.key is None or body.key not in state.conversation.keys:
            journal.record(body.delivery(state))
        journal.last_signal = signal.number
    journal.lease.signals = ()


def is_being_cancelled(journal: Journal) -> bool:
    """Whether a cancel is on record, or waits to be."""
    unread = (signal for signal in journal.lease.signals if signal.number > journal.last_signal)
    bodies = map(SignalBody.of, unread)
    return journal.state.is_cancelling or any(body.cancels(journal.state) for body in bodies)


async def commit_and_release(io: IO, journal: Journal) -> None:
    """Commit with no definition at hand. A waiting signal is dealt with on the way."""
    try:
        while await journal.commit(io, release=True):
            record_signals(journal)
            if journal.state.is_cancelling:
                journal.record(cancellation(journal.state))
    finally:
        journal.lease.drop()


def send(host: Host, run_id: str, body: SignalBody) -> RunState:
    """Leave a signal. With no live owner to see it, act on it here."""
    on_store(host.store.signal, run_id, msgspec.json.encode(body))
    journal = Journal(host, load(host.store, run_id))
    state = journal.state
    try:
        finish(commit_and_release(BLOCKING, journal))
    except RunConflict:
        return load(host.store, run_id)
    return state


def cancel(host: Host, state: RunState) -> RunState:
    """Cancel a run, and its sub-agents at every depth. A repeat finishes what a crash cut short."""
    if state.can_be_cancelled:
        state = send(host, state.id, SignalBody(turn=state.conversation.turn.number))
    cancel_children(host, state)
    return state


def cancel_children(host: Host, state: RunState) -> None:
    for call in [call for call in state.calls.values() if call.child]:
        with suppress(RunNotFound):  # A child that is created later asks its parent first.
            cancel(host, load(host.store, state.child_id(call.id)))
