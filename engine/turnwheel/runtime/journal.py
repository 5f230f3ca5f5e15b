"""A run's state, the changes not yet saved, and the lease that they are saved under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from attrs import Factory, define, evolve, frozen

from turnwheel.errors import ConfigError
from turnwheel.kernel.changes import CancelReceived, Change, FollowedUp, Received
from turnwheel.kernel.codec import converter, encode, fold
from turnwheel.kernel.decide import cancellation, next_turn
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.results import asks_a_person, events_of, summary_of
from turnwheel.kernel.state import Checkpointed, GoingBack, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import AgentEvent
from turnwheel.records.spending import Spending
from turnwheel.records.store import Commit, RunSummary, Signal, Store
from turnwheel.runtime.channels import APP_LABEL, Feed, announce_everywhere, run_topic, work_topic
from turnwheel.runtime.io import IO
from turnwheel.runtime.leases import Lease
from turnwheel.runtime.process import Clock, now_ms, random_id, steady
from turnwheel.runtime.reading import has_checkpoints, on_store, read

DEFAULT_LEASE_SECONDS = 30
# Most runs end within one drive and are never opened again, so they have no checkpoint until this.
_SNAPSHOTS_IN_ONE_DRIVE = 1024


@define(eq=False, repr=False)
class Host:
    """Where runs live: a store, with what its writers use. A sub-agent shares its parent's.

    Each function in `on_due` is given the summary of a run that a command left ready for a worker.
    """

    store: Store
    clock: Clock = now_ms
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    new_id: Callable[[], str] = random_id
    on_due: list[Callable[[RunSummary], object]] = Factory(list)

    def check_keeps_time(self, what: str) -> None:
        if not hasattr(self.store, "list_due"):
            raise ConfigError(
                f"{what} Sleep, expires_after and start_at need a store with the optional member "
                f"list_due, which {type(self.store).__name__} lacks."
            )


@frozen
class SignalBody:
    """A `message`, some `answers`, a request for `going_back`, or a cancel of the user turn `turn`.

    A message with `spending` is the outcome of the background run that `key` names.
    """

    message: Message | None = None
    key: str | None = None
    turn: int | None = None
    context: dict[str, Any] | None = None
    answers: Answers | None = None
    going_back: GoingBack | None = None
    spending: Spending | None = None

    @classmethod
    def of(cls, signal: Signal) -> SignalBody:
        body = on_store(msgspec.json.decode, signal.data)
        if body.get("text") is not None:  # Formats 1 and 2 have the message's fields at the top.
            body["message"] = {**body, "role": "user", "content": body["text"]}
        return on_store(converter.get_structure_hook(cls), body, cls)  # type: ignore[no-any-return]

    def cancels(self, state: RunState) -> bool:
        if self.going_back:
            return self.is_new(state)
        return self.turn == state.conversation.turn.number and state.can_be_cancelled

    def is_new(self, state: RunState) -> bool:
        if self.spending:
            return any(call.run_id == self.key for call in state.background.values())
        return self.key is None or self.key not in state.conversation.keys

    def delivery(self, state: RunState) -> Received | FollowedUp:
        """A message joins the open turn, and begins the next one if the run has stopped.

        Only the user gives up calls that a retry would go on with, so an outcome waits for those.
        """
        message, edits = self.message, state.edits_for(self.context)
        assert message
        must_wait = message.background and state.has_open_calls and not state.is_cancelled
        if state.has_stopped and not (state.is_cancelling or must_wait):
            return evolve(
                next_turn(state, message, self.key, edits), is_sent=True, spending=self.spending
            )
        return Received(message, self.key, edits, self.spending)


def read_signals(store: Store, run_id: str) -> list[SignalBody]:
    """What a busy run has been sent and not yet saved. Read it before the run, to miss nothing."""
    read = getattr(store, "read_signals", None)
    return [*map(SignalBody.of, on_store(read, run_id))] if read else []


class Journal:
    """Records changes, and commits them in batches. The first commit takes the lease."""

    def __init__(self, host: Host, state: RunState) -> None:
        self.host, self.state, self.clock = host, state, steady(host.clock)
        self.lease = Lease(host.store, state.id, random_id(), host.lease_seconds)
        self.feed = Feed(state, host.store)
        self.unsaved: list[bytes] = []
        self.saved_count = state.seq + 1
        self._is_reopened = state.seq > 0
        self.last_signal = 0  # The next commit drops the signals up to this number.
        self.events: list[AgentEvent] | None = None  # These are collected only for a listener.
        if state.seq < 0:
            state.checkpointed = Checkpointed()

    def record(self, change: Change) -> None:
        state = self.state
        change.at = self.clock()
        change.advance(state)
        change.seq, change.status = state.seq, state.status
        snapshot = state.attachments.shrink(encode(change), state.seq)
        self.unsaved.append(snapshot)
        if state.checkpointed:
            state.checkpointed.bytes_since += len(snapshot)
        if self.events is not None:
            self.events += events_of(change, state)

    def reset_clock(self) -> None:
        """A wait is timed by the time of day, which the drive's clock lags if the machine slept."""
        self.clock = steady(self.host.clock)

    async def commit(self, io: IO, release: bool) -> bool:
        """Save what was recorded. True if signals wait, in which case the lease is still held."""
        state, checkpoint, covered = self.state, None, self.state.checkpointed
        if self.unsaved and (self._is_reopened or state.seq >= _SNAPSHOTS_IN_ONE_DRIVE):
            from turnwheel.features import checkpoints

            if checkpoints.is_due(state) and has_checkpoints(self.host.store):
                checkpoint, covered = checkpoints.pack(state)
        summary, asks = summary_of(state), state.latest_pause is not None and asks_a_person(state)
        has_signals = await self.append(io, self.unsaved, summary, release, checkpoint, asks)
        state.checkpointed = covered
        return has_signals

    async def append(
        self,
        io: IO,
        snapshots: Sequence[bytes],
        summary: RunSummary,
        release: bool,
        checkpoint: bytes | None = None,
        asks: bool = False,
    ) -> bool:
        lease = self.lease
        take = None if lease.is_held else lease.seconds
        commit = Commit(
            summary.id,
            self.saved_count,
            snapshots,
            summary,
            lease.token,
            take,
            release,
            self.last_signal,
            checkpoint,
            asks,
        )
        signals = lease.signals = await io.append(self.host.store, commit)
        self.saved_count += len(snapshots)
        self.unsaved = self.unsaved[len(snapshots) :]
        self.feed.announce_commit()
        if release and not signals:
            lease.drop()
            if summary.needs_worker:
                await announce_everywhere(io, self.host.store, work_topic(summary.agent_id))
        elif take:
            lease.keep()
        if (take or release) and commit.seq and snapshots and APP_LABEL in summary.labels:
            await announce_everywhere(io, self.host.store, run_topic(self.state))
        return len(signals) > 0

    async def renew(self, io: IO) -> None:
        """Prove that the lease is still held, and learn of any signals."""
        await io.offload(on_store, self.lease.renew)

    async def release(self, io: IO) -> None:
        """Commit and let go, with no definition at hand. A signal is dealt with on the way."""
        try:
            while await self.commit(io, release=True):
                self.record_signals()
                while self.state.is_cancelling:
                    self.record(cancellation(self.state))
        finally:
            self.lease.drop()

    def record_signals(self) -> None:
        """Record the signals that the store has reported. The next commit drops them."""
        state = self.state
        for signal in self._unread_signals():
            body = SignalBody.of(signal)
            if body.answers:
                from turnwheel.features.held_answers import hold

                hold(self, body.answers)
            elif body.cancels(state):
                self.record(
                    CancelReceived(body.going_back, body.key, state.edits_for(body.context))
                )
            elif body.message and body.is_new(state):
                self.record(body.delivery(state))
            self.last_signal = signal.number
        self.lease.signals = ()

    @property
    def is_being_cancelled(self) -> bool:
        """Whether a cancel is on record, or waits to be."""
        bodies = map(SignalBody.of, self._unread_signals())
        return self.state.is_cancelling or any(body.cancels(self.state) for body in bodies)

    def _unread_signals(self) -> list[Signal]:
        return [signal for signal in self.lease.signals if signal.number > self.last_signal]

    def rebuilt(self) -> Journal:
        """An interrupt may have come in the middle of a change, so start again from whole ones."""
        stored = read(self.host.store, self.state.id)
        unsaved = self.unsaved[len(stored) - self.saved_count :]
        rest = Journal(self.host, fold(self.state.id, [*stored, *unsaved]))
        rest.saved_count, rest.unsaved, rest.last_signal = len(stored), unsaved, self.last_signal
        rest.lease = evolve(self.lease, is_held=True)  # It must never take a lease that was lost.
        return rest
