"""Keeps recent conversations in memory, so that a turn does not reread the whole history."""

from __future__ import annotations

from contextlib import suppress
from threading import Lock

import msgspec
from attrs import frozen

from turnwheel.core.state import RunState
from turnwheel.records.runs import COMPLETED
from turnwheel.records.storage import Store
from turnwheel.runtime.io import on_store

_MAX_BYTES = 32 * 2**20  # of snapshots, over all the runs
_MAX_RUNS = 256


@frozen
class _Kept:
    state: RunState
    last_snapshot: bytes
    seal: bytes


def _seal(state: RunState) -> bytes:
    """Everything mutable that the state shares with the `RunResult` that its caller was given."""
    return msgspec.json.encode([m for m in state.messages if m.tool_calls or m.provider_data])


class Conversations:
    """Completed runs, by id. One is reused only if neither the store nor a caller changed it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._kept: dict[str, _Kept] = {}

    def keep(self, state: RunState, last_snapshot: bytes) -> None:
        if state.status is COMPLETED:
            kept = _Kept(state, last_snapshot, _seal(state))
            with self._lock:
                self._kept[state.id] = kept
                size = sum([each.state.stored_bytes for each in self._kept.values()])
                while size > _MAX_BYTES or len(self._kept) > _MAX_RUNS:
                    size -= self._kept.pop(next(iter(self._kept))).state.stored_bytes

    def take(self, store: Store, run_id: str) -> RunState | None:
        with self._lock:
            kept = self._kept.pop(run_id, None)
        if kept and list(on_store(store.read, run_id, kept.state.seq, None)) == [
            kept.last_snapshot
        ]:
            with suppress(TypeError, ValueError, RecursionError):  # a caller may put anything there
                return kept.state if _seal(kept.state) == kept.seal else None
        return None
