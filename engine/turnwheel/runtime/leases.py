"""Renews every lease that the process holds, from one thread."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from attrs import define

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.secrets import describe
from turnwheel.records.store import Signal, Store
from turnwheel.runtime.process import PerProcess, in_thread_or_here, start_thread

log = logging.getLogger("turnwheel")
_MAX_BATCH = 1000
_LISTEN_SECONDS = 0.5
_MOST_RENEWALS_A_SECOND = 4000
_SINGLE_RENEWALS = 8


@define(eq=False, repr=False)
class Lease:
    """One taking of a run's lease. `signals` is what the store last reported.

    While `on_signals` is set, the lease is renewed often, and that is called if any signals wait.
    """

    store: Store
    run_id: str
    token: str
    seconds: float
    signals: Sequence[Signal] = ()
    is_held: bool = False
    renew_at: float = 0.0
    on_signals: Callable[[], None] | None = None

    def keep(self) -> None:
        self.is_held = True
        keeper().add(self, self.seconds / 3)

    def listen(self, on_signals: Callable[[], None]) -> None:
        self.on_signals = on_signals
        if self.renew_at > time.monotonic() + _LISTEN_SECONDS:
            keeper().add(self, _LISTEN_SECONDS)

    def drop(self) -> None:
        self.is_held = False
        keeper().leases.discard(self)

    def renew(self) -> None:
        self.take_in(self.store.renew(self.run_id, self.token, self.seconds))

    def take_in(self, signals: Sequence[Signal]) -> None:
        if signals:
            self.signals = signals
            if on_signals := self.on_signals:
                on_signals()


class Keeper:
    """Renews each lease a third of the way through its term. No failure stops it."""

    def __init__(self) -> None:
        self.leases: set[Lease] = set()
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._busy_stores: set[int] = set()
        self._wake_at = float("inf")
        self._is_started = False

    def start(self) -> None:
        with self._lock:
            if not self._is_started:
                start_thread("leases", self._watch)
                self._is_started = True

    def add(self, lease: Lease, wait: float) -> None:
        if not self._is_started:
            self.start()
        lease.renew_at = time.monotonic() + wait
        with self._lock:
            self.leases.add(lease)
            if lease.renew_at < self._wake_at:
                self._wake_at = lease.renew_at
                self._jobs.put(None)

    def defer(self, job: Callable[[], object]) -> None:
        """Have `job` run in another thread. This takes no lock, so a finalizer may call it."""
        self._jobs.put(job)

    def _watch(self) -> None:
        while True:
            wait = min(max(self._wake_at - time.monotonic(), 0), 3600)
            try:
                if job := self._jobs.get(timeout=wait):
                    in_thread_or_here(job)
            except queue.Empty:
                # Each store gets its own worker, so that a stalled one holds up no other.
                for leases in self._take_due(time.monotonic()).values():
                    in_thread_or_here(self._renew_all, leases)

    def _take_due(self, now: float) -> dict[int, list[Lease]]:
        due: dict[int, list[Lease]] = {}
        with self._lock:
            leases = self.leases.copy()
            listen_seconds = max(_LISTEN_SECONDS, len(leases) / _MOST_RENEWALS_A_SECOND)
            for lease in leases:
                wait = lease.seconds / 3
                wait = min(wait, listen_seconds) if lease.on_signals else wait
                soon = now + wait / 4
                if id(lease.store) in self._busy_stores:
                    lease.renew_at = max(lease.renew_at, soon)
                elif lease.renew_at <= soon:
                    lease.renew_at = now + wait
                    due.setdefault(id(lease.store), []).append(lease)
            self._busy_stores.update(due)
            self._wake_at = min((lease.renew_at for lease in leases), default=float("inf"))
        return due

    def _renew_all(self, leases: list[Lease]) -> None:
        store = leases[0].store
        renew_many = getattr(store, "renew_many", None) or partial(_renew_singly, store)
        try:
            for start in range(0, len(leases), _MAX_BATCH):
                batch = [lease for lease in leases[start : start + _MAX_BATCH] if lease.is_held]
                terms = [(lease.run_id, lease.token, lease.seconds) for lease in batch]
                for lease, outcome in zip(batch, renew_many(terms) if terms else (), strict=True):
                    if isinstance(outcome, RunConflict | RunNotFound):
                        self.leases.discard(lease)  # The owner learns of it at its next commit.
                    elif isinstance(outcome, Exception):
                        log.warning("Could not renew run %r: %s", lease.run_id, describe(outcome))
                    else:
                        lease.take_in(outcome)
        except Exception as error:
            log.warning("Could not renew %d leases: %s", len(leases), describe(error))
        finally:
            self._busy_stores.discard(id(store))


def _renew_singly(store: Store, terms: Sequence[tuple[str, str, float]]) -> Iterator[Any]:
    """Stands in for a store's `renew_many`, with a few requests at a time."""
    for start in range(0, len(terms), _SINGLE_RENEWALS):
        some = terms[start : start + _SINGLE_RENEWALS]
        for renewal in [in_thread_or_here(store.renew, *each) for each in some]:
            yield renewal.exception() or renewal.result()


keeper = PerProcess(Keeper)
