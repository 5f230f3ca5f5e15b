"""A store that lasts as long as its process."""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from time import monotonic

from attrs import evolve

from turnwheel import Commit, ConfigError, Page, Query, Signal, Store
from turnwheel_stores import _index, _rules

_Entry = tuple[_index.Rank, str]  # It holds a run's rank and id.


def open_store(url: str, *, create: bool = True) -> Store:
    """A new, empty store for the URL `memory:`."""
    if url.partition(":")[2].strip("/"):
        raise ConfigError("A memory store has no name or options. Its URL is just 'memory:'.")
    return MemoryStore()


class _Run:
    def __init__(self, first: Commit, rank: _index.Rank) -> None:
        self.summary, self.rank = first.summary, rank
        self.token = self.first_token = first.token
        self.lease_until: float | None = None
        self.filed_by: tuple[int, int | None] | None = None  # This is a phase and a wake time.
        self.snapshots: list[bytes] = []
        # Each checkpoint's key is the number of snapshots that it covers.
        self.checkpoints: dict[int, bytes] = {}
        self.signals: tuple[Signal, ...] = ()
        self.signals_sent = 0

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
        # Each tag has a sorted range for each phase.
        self._ranges: dict[tuple[str, int], list[_Entry]] = {}
        self._tombstones: set[str] = set()
        self._arrivals = itertools.count(1)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        with self._lock:
            run = self._runs.get(commit.run_id) or self._create(commit)
            now = monotonic()
            if not _rules.can_append(run, commit, now):
                if not _rules.is_repeat(run, commit, run.snapshots[commit.seq :]):
                    raise _rules.conflict(commit, run.length)
                return () if run.lease_until is None else run.signals
            run.snapshots += commit.snapshots
            if commit.checkpoint is not None:
                run.checkpoints.setdefault(run.length, commit.checkpoint)
            if commit.take is not None:
                run.token, run.lease_until = commit.token, now + commit.take
            if commit.ack:
                run.signals = tuple(each for each in run.signals if each.number > commit.ack)
            run.summary, phase = commit.summary, _index.phase_of(commit)
            if commit.release and run.signals:  # If the writer dies, a worker must take them in.
                run.summary, phase = evolve(run.summary, needs_worker=True), phase | 1
            elif commit.release:
                run.lease_until = None
            if (filed_by := (phase, run.summary.wake_at_ms)) != run.filed_by:
                self._move_in_index(run, filed_by)
            return run.signals

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        with self._lock:
            return self._find(run_id).snapshots[start:stop]

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        with self._lock:
            run = self._find(run_id)
            covered = [length for length in run.checkpoints if stop is None or length <= stop]
            tail = run.snapshots[max(covered, default=0) : stop]
            return [run.checkpoints[length] for length in covered], tail

    def list(self, query: Query, /) -> Page:
        below = _index.cursor_rank(query)
        ranges: Sequence[Sequence[_Entry]]
        with self._lock:
            if prefix := query.id_prefix:
                ids, end = self._sorted_ids, prefix + _index.LAST_CHARACTER
                under = ids[bisect_left(ids, prefix) : bisect_left(ids, end)]
                ranges = [sorted((self._runs[id].rank, id) for id in under)]
            else:
                ranges = self._narrowest(query, _index.phases_for(query))
            newest = merge(*(_down_from(each, below) for each in ranges), reverse=True)
            return self._page(newest, query, query.due)

    def list_due(self, query: Query, now_ms: int) -> Page:
        above, phases = _index.cursor_rank(query), _index.phases_for(evolve(query, due=True))
        with self._lock:
            ranges = self._narrowest(query, [*phases, _index.ASLEEP])
            *awake, asleep = (_up_from(each, above) for each in ranges)
            woken = itertools.takewhile(lambda entry: entry[0][0] <= now_ms, asleep)
            return self._page(merge(*awake, woken), evolve(query, due=False), must_be_free=True)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        with self._lock:
            run = self._find(run_id)
            if run.token != token or run.lease_until is None:
                raise _rules.lease_lost(run_id)
            run.lease_until = monotonic() + seconds
            return run.signals

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        return [_rules.outcome_of(self.renew, *lease) for lease in leases]

    def release(self, run_id: str, token: str) -> None:
        with self._lock:
            if (run := self._runs.get(run_id)) and run.token == token:
                run.lease_until = None

    def signal(self, run_id: str, data: bytes) -> None:
        with self._lock:
            run = self._find(run_id)
            run.signals_sent += 1
            run.signals += (Signal(run.signals_sent, data),)

    def read_signals(self, run_id: str) -> Sequence[Signal]:
        with self._lock:
            return run.signals if (run := self._runs.get(run_id)) else ()

    def delete(self, run_id: str) -> None:
        with self._lock:
            if run := self._runs.pop(run_id, None):
                del self._sorted_ids[bisect_left(self._sorted_ids, run_id)]
                self._move_in_index(run, None)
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
        run = self._runs[commit.run_id] = _Run(commit, rank)
        insort(self._sorted_ids, commit.run_id)
        return run

    def _move_in_index(self, run: _Run, filed_by: tuple[int, int | None] | None) -> None:
        old, new = (
            _index.places(each[0], run.rank[0], each[1]) if each else set()
            for each in (run.filed_by, filed_by)
        )
        tags = _index.tags_of(run.summary)
        for phase, time in old ^ new:
            entry = (time, run.rank[1]), run.summary.id
            for tag in tags:
                entries = self._ranges.setdefault((tag, phase), [])
                if (phase, time) in new:
                    insort(entries, entry)
                else:
                    del entries[bisect_left(entries, entry)]
                if not entries:
                    del self._ranges[tag, phase]
        run.filed_by = filed_by

    def _narrowest(self, query: Query, phases: Sequence[int]) -> Sequence[Sequence[_Entry]]:
        """The range in each phase of the query's rarest tag."""
        by_tag = (
            [self._ranges.get((tag, phase), []) for phase in phases]
            for tag in _index.narrowing_tags(query)
        )
        return min(by_tag, key=lambda ranges: sum(map(len, ranges)))

    def _page(self, entries: Iterable[_Entry], query: Query, must_be_free: bool) -> Page:
        now, runs = monotonic(), ((rank, self._runs[id]) for rank, id in entries)
        matches = (
            (rank, run.summary)
            for rank, run in runs
            if not (must_be_free and (run.lease_until or 0) > now) and query.matches(run.summary)
        )
        return _index.page([*itertools.islice(matches, max(query.limit, 0) + 1)], query.limit)


def _down_from(entries: Sequence[_Entry], rank: _index.Rank | None) -> Iterator[_Entry]:
    stop = bisect_left(entries, rank, key=lambda entry: entry[0]) if rank else len(entries)
    return (entries[index] for index in reversed(range(stop)))


def _up_from(entries: Sequence[_Entry], rank: _index.Rank | None) -> Iterator[_Entry]:
    start = bisect_right(entries, rank, key=lambda entry: entry[0]) if rank else 0
    return (entries[index] for index in range(start, len(entries)))
