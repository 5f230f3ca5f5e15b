"""Many writers at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.store import Commit, Store
from turnwheel.testing.store_contract.kit import (
    BRIEF,
    LONG,
    Kit,
    Writer,
    start,
    wins,
)

THREADS = 8


def together(*jobs: Callable[[], Any]) -> list[Any]:
    barrier = threading.Barrier(len(jobs))

    def run(job: Callable[[], Any]) -> Any:
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def _race(store: Store, commits: Sequence[Commit]) -> list[Commit]:
    """Send all at once, and return the winners."""
    won = together(*(partial(wins, store, commit) for commit in commits))
    return [commit for commit, winner in zip(commits, won, strict=True) if winner]


class Races(Kit):
    def test_delete_stops_a_live_writer(self, store: Store) -> None:
        writer, deleted = start(store), threading.Event()

        def write() -> None:
            with pytest.raises((RunNotFound, RunConflict)):
                while not deleted.is_set():
                    writer.append(b"x")
                writer.append(b"late")

        def delete() -> None:
            time.sleep(BRIEF)
            try:
                store.delete("run")
            finally:
                deleted.set()

        together(write, delete)
        assert self._list(store) == []
        assert start(store).stored() == [b"0"]

    def test_one_racer_wins_even_with_identical_snapshots(self, store: Store) -> None:
        for length in range(10):  # The first race is to create the run.
            racers = [Writer(store, length=length) for _ in range(THREADS)]
            commits = [racer.commit(b"same", take=LONG, release=True) for racer in racers]
            assert len(_race(store, commits)) == 1
        takers = [Writer(store, length=10).commit(take=LONG) for _ in range(THREADS)]
        assert len(_race(store, takers)) == 1
        assert list(store.read("run")) == [b"same"] * 10

    def test_a_reader_never_sees_part_of_an_append(self, store: Store) -> None:
        writer, done = start(store), threading.Event()

        def write() -> None:
            try:
                for _ in range(20):
                    writer.append(*[b"x"] * 10)
            finally:
                done.set()

        def read() -> None:
            while not done.wait(0.0001):
                assert len(writer.stored()) % 10 == 1

        together(write, read, read)
        assert len(writer.stored()) == 201

    def test_threads_share_the_store(self, store: Store) -> None:
        shared = start(store, "shared")

        def work(name: str) -> None:
            writer = start(store, name)
            for _ in range(5):
                writer.append(name.encode())
                store.signal("shared", name.encode())
                shared.renew()
            assert writer.stored(1) == [name.encode()] * 5

        together(*(partial(work, f"run {n}") for n in range(THREADS)))
        assert [signal.number for signal in shared.renew()] == [*range(1, THREADS * 5 + 1)]
