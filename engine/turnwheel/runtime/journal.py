"""A run's state, the changes not yet saved, and the lease that they are saved under."""

from __future__ import annotations

from collections.abc import Sequence

from turnwheel.features import checkpoints
from turnwheel.kernel.changes import Change
from turnwheel.kernel.codec import encode
from turnwheel.kernel.results import events_of, summary_of
from turnwheel.kernel.state import Checkpointed, RunState
from turnwheel.records.runs import AgentEvent
from turnwheel.records.store import Commit, RunSummary
from turnwheel.runtime.channels import Feed
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import IO
from turnwheel.runtime.leases import Lease
from turnwheel.runtime.process import random_id, steady
from turnwheel.runtime.reading import has_checkpoints, on_store


class Journal:
    """Records changes, and commits them in batches. The first commit takes the lease."""

    def __init__(self, host: Host, state: RunState) -> None:
        self.host, self.state, self.clock = host, state, steady(host.clock)
        self.lease = Lease(host.store, state.id, random_id(), host.lease_seconds)
        self.feed = Feed(state, host.store)
        self.unsaved: list[bytes] = []
        self.saved_count = state.seq + 1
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

    async def commit(self, io: IO, release: bool) -> bool:
        """Save what was recorded. True if signals wait, in which case the lease is still held."""
        state, summary = self.state, summary_of(self.state)
        if not (self.unsaved and checkpoints.is_due(state) and has_checkpoints(self.host.store)):
            return await self.append(io, self.unsaved, summary, release)
        checkpoint, covered = checkpoints.pack(state)
        has_signals = await self.append(io, self.unsaved, summary, release, checkpoint)
        state.checkpointed = covered
        return has_signals

    async def append(
        self,
        io: IO,
        snapshots: Sequence[bytes],
        summary: RunSummary,
        release: bool,
        checkpoint: bytes | None = None,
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
        )
        signals = lease.signals = await io.append(self.host.commits, commit)
        self.saved_count += len(snapshots)
        self.unsaved = self.unsaved[len(snapshots) :]
        self.feed.announce_commit()
        if release and not signals:
            lease.drop()
            if summary.needs_worker:
                await self.feed.call_for_a_worker(io)
        elif take:
            lease.keep()
        return len(signals) > 0

    async def renew(self, io: IO) -> None:
        """Prove that the lease is still held, and learn of any signals."""
        await io.offload(on_store, self.lease.renew)
