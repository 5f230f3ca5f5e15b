"""Reads many runs in few requests to the store, and in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from turnwheel.errors import StoreError
from turnwheel.records.store import RunSummary, Store
from turnwheel.runtime.reading import on_store, read

Reader = Callable[[str], Sequence[bytes]]
_MOST_RUNS = 100
_MOST_SNAPSHOTS = 500


def read_ahead(store: Store, runs: Iterable[RunSummary]) -> Iterator[tuple[RunSummary, Reader]]:
    """Each run, with a function that reads any run and may have this one at hand."""
    ahead: Mapping[str, Sequence[bytes]] = {}

    def read_run(run_id: str) -> Sequence[bytes]:
        return ahead.get(run_id) or read(store, run_id)

    for batch in _batches(runs):
        ahead = {}
        if read_many := getattr(store, "read_many", None):
            with suppress(StoreError):  # Each run is then read alone, and only a bad one fails.
                ahead = on_store(read_many, [run.id for run in batch])
        yield from ((run, read_run) for run in batch)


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
