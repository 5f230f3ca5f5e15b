"""Renews every lease that the process holds, from one thread."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from attrs import define

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.secrets import describe
from turnwheel.records.store import Signal, Store
from turnwheel.runtime.process import PerProcess, in_thread_or_here, start_thread

log = logging.getLogger("turnwheel")
_MAX_BATCH = 1000
_LISTEN_SECONDS = 0.5
_MOST_RENEWALS_A_SECOND = 4000
_SINGLE_RENEWAL_THREADS = 8  # These serve a store that has no `renew_many`.


@define(eq=False)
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
        try:
            if hasattr(store, "renew_many"):
                for start in range(0, len(leases), _MAX_BATCH):
                    self._renew_together(store.renew_many, leases[start : start + _MAX_BATCH])
            else:
                count = min(len(leases), _SINGLE_RENEWAL_THREADS)
                shares = [
                    in_thread_or_here(self._renew_each, leases[n::count]) for n in range(count)
                ]
                for share in shares:
                    share.result()
        except Exception as error:
            log.warning("Could not renew %d leases: %s", len(leases), describe(error))
        finally:
            self._busy_stores.discard(id(store))

    def _renew_together(
        self, renew_many: Callable[..., Sequence[Sequence[Signal] | Exception]], leases: list[Lease]
    ) -> None:
        outcomes = renew_many([(lease.run_id, lease.token, lease.seconds) for lease in leases])
        for lease, outcome in zip(leases, outcomes, strict=True):
            if isinstance(outcome, Exception):
                self._failed(lease, outcome)
            else:
                lease.take_in(outcome)

    def _renew_each(self, leases: list[Lease]) -> None:
        for lease in leases:
            try:
                if lease.is_held:
                    lease.renew()
            except Exception as error:
                self._failed(lease, error)

    def _failed(self, lease: Lease, error: Exception) -> None:
        if isinstance(error, RunConflict | RunNotFound):
            self.leases.discard(lease)  # The owner learns of it at its next commit.
        else:
            log.warning("Could not renew run %r's lease: %s", lease.run_id, describe(error))


keeper = PerProcess(Keeper)
