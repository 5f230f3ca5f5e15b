"""Saves a history under a new id or in another store, as a fork or an import does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import msgspec
from attrs import evolve

from turnwheel.kernel.codec import fold, parse
from turnwheel.kernel.results import summary_of
from turnwheel.kernel.state import Checkpointed
from turnwheel.records.values import MAX_VALUE_BYTES
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Journal

_BATCH_SNAPSHOTS = 500


class CopyJournal(Journal):
    """A new run that starts with a history. It stays unusable until all of that is saved."""

    def __init__(self, host: Host, run_id: str, snapshots: Sequence[bytes]) -> None:
        first = {**parse(run_id, 0, snapshots[0]), "copied_through": len(snapshots) - 1}
        history = [msgspec.json.encode(first), *snapshots[1:]]
        super().__init__(host, fold(run_id, history))
        self.unsaved, self.saved_count = history, 0
        self.state.checkpointed = Checkpointed(bytes_since=sum(map(len, history)))

    async def commit(self, io: IO, release: bool) -> bool:
        """The history goes in batches, and its last snapshot with what was recorded after it."""
        while self.saved_count + (count := self._batch_size()) <= self.state.origin.copied_through:
            seq = self.saved_count + count - 1
            unusable = evolve(summary_of(self.state), seq=seq, needs_worker=False, wake_at_ms=None)
            await self.append(io, self.unsaved[:count], unusable, release=False)
        return await super().commit(io, release)

    def _batch_size(self) -> int:
        totals = accumulate(map(len, self.unsaved[:_BATCH_SNAPSHOTS]))
        return max(sum(total <= MAX_VALUE_BYTES for total in totals), 1)
