"""A run's state, the changes not yet saved, and the lease that they are saved under."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from os import urandom

import msgspec
from attrs import evolve, frozen

from turnwheel.core import limits
from turnwheel.core.changes import CallWithdrawn, CancelHeard, Change, Received, Suspended
from turnwheel.core.events import events_of
from turnwheel.core.snapshots import encode, fold, parse
from turnwheel.core.state import CANCELLED, RunState
from turnwheel.errors import AgentError, RunConflict, RunNotFound, StoreError
from turnwheel.records.model import Message
from turnwheel.records.runs import ACTIVE, AgentEvent, RunStatus
from turnwheel.records.storage import Commit, RunSummary, Store
from turnwheel.records.values import MAX_VALUE_BYTES, check_name
from turnwheel.runtime.io import BLOCKING, IO, finish, on_store
from turnwheel.runtime.leases import Lease

Clock = Callable[[], int]
DEFAULT_LEASE_SECONDS = 30
_BATCH_SNAPSHOTS = 500  # in one append of a copied history


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def random_id() -> str:
    return urandom(12).hex()


@frozen
class Note:
    """What a signal says: `text` for the model, or else to cancel the run's user turn `turn`."""

    text: str | None = None
    key: str | None = None
    turn: int | None = None

    def cancels(self, state: RunState) -> bool:
        return self.turn == state.turn and can_be_cancelled(state)


def read(store: Store, run_id: str, seq: int | None = None) -> Sequence[bytes]:
    """A run's snapshots up to and including `seq`."""
    check_name(run_id, "A run id", RunNotFound)
    if seq is not None and not (isinstance(seq, int) and seq >= 0):
        raise RunNotFound(f"Run {run_id!r} has no snapshot {seq!r}. They are numbered from 0.")
    snapshots = on_store(store.read, run_id, 0, None if seq is None else seq + 1)
    if not snapshots:
        raise StoreError(f"Run {run_id!r} is in the store, but its snapshots are missing.")
    if seq is not None and len(snapshots) <= seq:
        raise RunNotFound(
            f"Run {run_id!r} has no snapshot {seq}. Its last is {len(snapshots) - 1}."
        )
    return snapshots


def load(store: Store, run_id: str) -> RunState:
    """A run as it stands now."""
    state = fold(run_id, read(store, run_id))
    if state.seq < state.whole_at:
        raise StoreError(f"The copying of run {run_id!r} has not finished. Delete it and repeat.")
    return state


class Journal:
    """Records changes, and commits them in batches. The first commit takes the lease."""

    def __init__(
        self, store: Store, state: RunState, clock: Clock, seconds: float = DEFAULT_LEASE_SECONDS
    ) -> None:
        self.store, self.state, self.clock = store, state, clock
        self.lease = Lease(store, state.id, random_id(), seconds)
        self.unsaved: list[bytes] = []
        self.saved = state.seq + 1
        self.events: list[AgentEvent] | None = None  # collected only for a listener
        self.heard = 0
        self.latest = b""

    @classmethod
    def copying(
        cls, store: Store, run_id: str, snapshots: Sequence[bytes], clock: Clock, seconds: float
    ) -> Journal:
        """A new run that starts with this history. It stays unusable until all of it is saved."""
        first = {**parse(run_id, 0, snapshots[0]), "whole_at": len(snapshots) - 1}
        unsaved = [msgspec.json.encode(first), *snapshots[1:]]
        journal = cls(store, fold(run_id, unsaved), clock, seconds)
        journal.unsaved, journal.saved = unsaved, 0
        return journal

    def record(self, change: Change) -> None:
        state = self.state
        change.at = self.clock()
        change.advance(state)
        change.seq, change.status = state.seq, state.status
        self.latest = snapshot = encode(change)
        self.unsaved.append(snapshot)
        state.stored_bytes += len(snapshot)
        if self.events is not None:
            self.events += events_of(change, state)

    async def commit(self, io: IO, release: bool) -> bool:
        """Save what was recorded. True if signals wait, in which case the lease is still held."""
        lease, state = self.lease, self.state
        while True:
            snapshots, summary = self.unsaved, state.summary()
            if self.saved < state.whole_at:
                snapshots, summary = self._next_part(summary)
            last = len(snapshots) == len(self.unsaved)
            take = None if lease.held else lease.seconds
            commit = Commit(
                state.id,
                self.saved,
                snapshots,
                summary,
                lease.token,
                take,
                release and last,
                self.heard,
            )
            signals = lease.signals = await io.append(self.store, commit)
            self.saved += len(snapshots)
            self.unsaved = self.unsaved[len(snapshots) :]
            if commit.release and not signals:
                lease.drop()
            elif take:
                lease.keep()
            if last:
                return len(signals) > 0

    def _next_part(self, summary: RunSummary) -> tuple[list[bytes], RunSummary]:
        """A batch of a copied history. Its last snapshot goes with what was recorded after it."""
        totals = accumulate(map(len, self.unsaved[:_BATCH_SNAPSHOTS]))
        count = max(sum(total <= MAX_VALUE_BYTES for total in totals), 1)
        if self.saved + count > self.state.whole_at:
            return self.unsaved, summary
        return self.unsaved[:count], evolve(summary, seq=self.saved + count - 1, needs_worker=False)

    def hear(self) -> None:
        """Record the signals that the store has reported. The next commit drops them."""
        state = self.state
        for signal in self.lease.signals:
            if signal.number <= self.heard:
                continue
            self.heard = signal.number
            note = on_store(_read_note, signal.data)
            if note.text is not None:
                if note.key not in state.keys:
                    self.record(Received(Message.user(note.text), note.key))
            elif note.cancels(state):
                self.record(CancelHeard())
        self.lease.signals = ()

    def is_cancelled(self) -> bool:
        """Whether a cancel has been heard, or waits to be."""
        notes = (on_store(_read_note, signal.data) for signal in self.lease.signals)
        return self.state.cancelling or any(note.cancels(self.state) for note in notes)

    async def settle(self, io: IO) -> None:
        """Commit and let go, with no definition. A waiting signal is dealt with on the way."""
        try:
            while await self.commit(io, release=True):
                self.hear()
                if self.state.cancelling:
                    self.record(limits.cancelled(self.state))
        finally:
            self.lease.drop()

    def abandon(self, undispatched: Sequence[str], error: BaseException) -> None:
        """After Ctrl-C, a cancelled task or a failure: save what is known, and free the lease."""
        lease = self.lease
        lease.drop()
        with suppress(AgentError):
            if not isinstance(error, StoreError | RunConflict | RunNotFound):
                finish(self._remainder(list(undispatched), error).settle(BLOCKING))
        with suppress(AgentError):
            on_store(self.store.release, lease.run_id, lease.token)

    def _remainder(self, undispatched: Sequence[str], error: BaseException) -> Journal:
        # The interrupt may have come in the middle of a change, so rebuild from whole ones.
        first, unsaved, heard = self.saved, list(self.unsaved), self.heard
        stored = read(self.store, self.state.id)
        unsaved = unsaved[len(stored) - first :]
        state = fold(self.state.id, [*stored, *unsaved])
        rest = Journal(self.store, state, self.clock)
        rest.saved, rest.unsaved, rest.heard = len(stored), unsaved, heard
        rest.lease = evolve(self.lease, held=True)  # so that it never takes a lease that was lost
        for call_id in undispatched:
            if call_id in state.calls and state.calls[call_id].in_flight:
                rest.record(CallWithdrawn(call_id))
        if state.status in ACTIVE and not isinstance(error, SystemExit):  # that counts as a crash
            rest.record(Suspended())
        return rest


def can_be_cancelled(state: RunState) -> bool:
    return state.status is not RunStatus.COMPLETED and state.stop_reason != CANCELLED


def _read_note(data: bytes) -> Note:
    return msgspec.json.decode(data, type=Note)
