"""Keeps recently viewed runs folded, so that another look reads only the new snapshots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from threading import Lock
from typing import Any

from attrs import frozen

from turnwheel import Interval, ModelRequest, RunNotFound, RunResult, RunStatus, Store, Transition
from turnwheel.core import changes
from turnwheel.core.reports import request_of, result_of
from turnwheel.core.snapshots import follow
from turnwheel.core.state.run import RunState
from turnwheel.debug.history import Timeline, transition
from turnwheel.runtime.reading import on_store, read

MAX_RUNS = 64
MAX_BYTES = 64 * 2**20  # of snapshots; the run that was viewed last stays, whatever its size
_BIRTHS = (changes.Created, changes.Forked, changes.Loaded)


@frozen
class View:
    """A run as of one snapshot. `spent` is the milliseconds of its closed intervals, by kind."""

    result: RunResult[Any]
    change: Transition
    status_before: RunStatus
    request: ModelRequest | None
    intervals: Sequence[Interval]
    open_intervals: Sequence[Interval]
    spent: Counter[str]
    awaits_worker: bool


class _Fold:
    def __init__(self, run_id: str) -> None:
        self.state, self.timeline, self.size = RunState(run_id), Timeline(), 0
        self.request: ModelRequest | None = None
        self.birth, self.last = (0, b""), b""

    def extend(self, snapshots: Sequence[bytes]) -> None:
        state, timeline = self.state, self.timeline
        before = after = state.status
        for change, snapshot in zip(follow(state, snapshots), snapshots, strict=True):
            before, after = after, state.status
            timeline.update(state, change)
            if isinstance(change, changes.Requested):
                self.request = request_of(state)
            elif isinstance(change, _BIRTHS):
                self.birth = (state.seq, snapshot)
        self.last = snapshots[-1]
        self.size += sum(map(len, snapshots))
        spent: Counter[str] = Counter()
        for interval in timeline.intervals:
            spent[interval.kind] += (interval.end_ms or interval.start_ms) - interval.start_ms
        self.view = View(
            result_of(state),
            transition(state.id, state.seq, self.last),
            before,
            self.request,
            tuple(timeline.intervals),
            [timeline.intervals[index] for index in timeline.running.values()],
            spent,
            state.origin.parent_id is None and state.has_work and not state.driving.is_owned,
        )

    def catch_up(self, store: Store, seq: int | None) -> bool:
        """Read on to `seq`. False if that lies behind, or if another run has taken the id."""
        run_id, at, (born_at, birth) = self.state.id, self.state.seq, self.birth
        if seq is not None and seq < at:
            return False
        tail = on_store(store.read, run_id, at, None if seq is None else seq + 1)
        if not tail or tail[0] != self.last:
            return False
        if birth not in on_store(store.read, run_id, born_at, born_at + 1):
            return False
        if len(tail) > 1:
            self.extend(tail[1:])
        return seq in (None, self.state.seq)


class Folds:
    """For each run it holds the latest snapshot, and the one that a scrubber last stood on."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, Lock()
        self._held: dict[tuple[str, bool], _Fold] = {}

    def view(self, run_id: str, seq: int | None = None) -> View:
        key = (run_id, seq is None)
        with self._lock:  # taken out while in use, so that no two threads extend one fold
            fold = self._held.pop(key, None)
        try:
            if fold is None or not fold.catch_up(self._store, seq):
                fold = _Fold(run_id)
                fold.extend(read(self._store, run_id, seq))
        except RunNotFound:
            with self._lock:
                self._held.pop((run_id, False), None)
            raise
        view = fold.view
        self._keep(key, fold)
        return view

    def _keep(self, key: tuple[str, bool], fold: _Fold) -> None:
        with self._lock:
            held = self._held
            held[key] = fold
            while len(held) > 1 and (
                len(held) > MAX_RUNS or sum(each.size for each in held.values()) > MAX_BYTES
            ):
                del held[next(iter(held))]
