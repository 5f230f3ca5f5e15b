"""A store that lasts as long as its process."""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import nlargest
from time import monotonic

from attrs import Factory, define

from turnwheel import Commit, ConfigError, Page, Query, RunSummary, Signal, Store
from turnwheel_stores import _index, _rules


def open_store(url: str, *, create: bool = True) -> Store:
    """A new, empty store for the URL `memory:`."""
    if url.partition(":")[2].strip("/"):
        raise ConfigError("A memory store has no name or options. Its URL is just 'memory:'.")
    return MemoryStore()


@define
class _Run:
    summary: RunSummary
    rank: _index.Rank
    first_token: str
    token: str
    lease_until: float | None = None
    snapshots: list[bytes] = Factory(list)
    signals: tuple[Signal, ...] = ()
    signals_sent: int = 0

    @property
    def length(self) -> int:
        return len(self.snapshots)


class MemoryStore:
    """Keeps runs in a dictionary."""

    blocking = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[str, _Run] = {}
        self._sorted_ids: list[str] = []
        self._tombstones: set[str] = set()
        self._arrivals = itertools.count(1)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        with self._lock:
            run = self._runs.get(commit.run_id) or self._create(commit)
            now = monotonic()
            if not _rules.admits(run, commit, now):
                if not _rules.repeats(run, commit, run.snapshots[commit.seq :]):
                    raise _rules.conflict(commit, run.length)
                return () if run.lease_until is None else run.signals
            run.snapshots += commit.snapshots
            run.summary = commit.summary
            if commit.take is not None:
                run.token, run.lease_until = commit.token, now + commit.take
            if commit.ack:
                run.signals = tuple(each for each in run.signals if each.number > commit.ack)
            if commit.release and not run.signals:
                run.lease_until = None
            return run.signals

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        with self._lock:
            return self._find(run_id).snapshots[start:stop]

    def list(self, query: Query, /) -> Page:
        prefix, below, now = query.id_prefix or "", _index.cursor_rank(query), monotonic()
        with self._lock:
            ids = self._sorted_ids
            ids = ids[bisect_left(ids, prefix) : bisect_left(ids, prefix + _index.LAST_CHARACTER)]
            matches = [
                (run.rank, run.summary)
                for run in map(self._runs.__getitem__, ids)
                if (below is None or run.rank < below)
                and query.matches(run.summary)
                and (not query.due or run.lease_until is None or run.lease_until <= now)
            ]
        return _index.page(nlargest(query.limit + 1, matches), query.limit)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        with self._lock:
            run = self._find(run_id)
            if run.token != token or run.lease_until is None:
                raise _rules.lease_lost(run_id)
            run.lease_until = monotonic() + seconds
            return run.signals

    def release(self, run_id: str, token: str) -> None:
        with self._lock:
            if (run := self._runs.get(run_id)) and run.token == token:
                run.lease_until = None

    def signal(self, run_id: str, data: bytes) -> None:
        with self._lock:
            run = self._find(run_id)
            run.signals_sent += 1
            run.signals += (Signal(run.signals_sent, data),)

    def delete(self, run_id: str) -> None:
        with self._lock:
            if run := self._runs.pop(run_id, None):
                del self._sorted_ids[bisect_left(self._sorted_ids, run_id)]
                self._tombstones.add(run.first_token)

    def close(self) -> None:
        """Nothing to free: the runs stay for as long as this object does."""

    def _find(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            raise _rules.not_found(run_id)
        return self._runs[run_id]

    def _create(self, commit: Commit) -> _Run:
        if commit.seq or commit.token in self._tombstones:
            raise _rules.not_found(commit.run_id)
        rank = commit.summary.created_at_ms, next(self._arrivals)
        run = self._runs[commit.run_id] = _Run(commit.summary, rank, commit.token, commit.token)
        insort(self._sorted_ids, commit.run_id)
        return run
