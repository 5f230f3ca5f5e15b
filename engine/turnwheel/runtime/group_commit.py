"""Lets the runs on an event loop share one write to the store, and so one sync."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from turnwheel.errors import StoreError
from turnwheel.records.store import Commit, Signal, Store
from turnwheel.runtime.process import in_thread_or_here
from turnwheel.runtime.reading import on_store

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

Outcome = Sequence[Signal] | BaseException
_MAX_BATCH = 256


class GroupCommit:
    """While one batch is being written, the commits that arrive wait to form the next.

    The writer thread needs nothing from any loop, so a loop that closes holds up nobody.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock, self._has_writer = os.getpid(), threading.Lock(), False
        self._waiting: list[tuple[Commit, Future[Sequence[Signal]]]] = []

    def submit(self, commit: Commit, done: Future[Sequence[Signal]]) -> None:
        """Append `commit`, then settle `done` on its own loop."""
        if self._pid != os.getpid():  # The writer did not survive the fork.
            self._reset()
        with self._lock:
            self._waiting.append((commit, done))
            needs_writer, self._has_writer = not self._has_writer, True
        if needs_writer:
            in_thread_or_here(self._write_all)

    def _write_all(self) -> None:
        while True:
            with self._lock:
                batch, self._waiting = self._waiting[:_MAX_BATCH], self._waiting[_MAX_BATCH:]
                self._has_writer = bool(batch)
            if not batch:
                return
            by_loop: dict[AbstractEventLoop, list[tuple[Future[Any], Outcome]]] = {}
            outcomes = self._write([commit for commit, _ in batch])
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                by_loop.setdefault(done.get_loop(), []).append((done, outcome))
            for loop, settled in by_loop.items():
                with suppress(RuntimeError):  # The loop was closed under its runs.
                    loop.call_soon_threadsafe(_settle, settled)

    def _write(self, commits: list[Commit]) -> Sequence[Outcome]:
        if len(commits) == 1:
            return [_outcome_of(self.store.append, commits[0])]
        if append_many := getattr(self.store, "append_many", None):
            outcomes: Any = _outcome_of(append_many, commits)
            if isinstance(outcomes, Sequence) and len(outcomes) == len(commits):
                return outcomes
            # An append is safe to repeat, so each is tried alone unless the store is down.
            if isinstance(outcomes, StoreError):
                return [StoreError(outcomes.message) for _ in commits]
        writes = [in_thread_or_here(_outcome_of, self.store.append, each) for each in commits]
        return [write.result() for write in writes]


def _outcome_of(append: Callable[[Any], Any], argument: Any) -> Outcome:
    try:
        return on_store(append, argument)  # type: ignore[no-any-return]
    except BaseException as error:
        return error


def _settle(settled: Sequence[tuple[Future[Any], Outcome]]) -> None:
    for done, outcome in settled:
        if isinstance(outcome, BaseException):
            done.set_exception(outcome)
        else:
            done.set_result(outcome)
