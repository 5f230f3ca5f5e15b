"""Reads many runs in few requests to the store, and in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from turnwheel.errors import RunNotFound
from turnwheel.records.storage import RunSummary, Store
from turnwheel.runtime.reading import on_store

_MOST_RUNS = 100
_MOST_SNAPSHOTS = 500


def with_snapshots(
    store: Store, runs: Iterable[RunSummary]
) -> Iterator[tuple[RunSummary, Sequence[bytes]]]:
    """Each run with its snapshots. One that was deleted meanwhile is left out."""
    if read_many := getattr(store, "read_many", None):
        for batch in _batches(runs):
            found = on_store(read_many, [run.id for run in batch])
            yield from ((run, found[run.id]) for run in batch if run.id in found)
        return
    for run in runs:
        with suppress(RunNotFound):
            yield run, on_store(store.read, run.id, 0, None)


def _batches(runs: Iterable[RunSummary]) -> Iterator[list[RunSummary]]:
    batch: list[RunSummary] = []
    size = 0
    for run in runs:
        batch.append(run)
        size += run.seq + 1
        if len(batch) == _MOST_RUNS or size >= _MOST_SNAPSHOTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
