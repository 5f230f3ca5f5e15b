"""Renews every lease that the process holds, from one thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from functools import cache

from attrs import define

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.secrets import describe
from turnwheel.records.storage import Signal, Store
from turnwheel.runtime.threads import after_fork, in_thread

log = logging.getLogger("turnwheel")


@define(eq=False)
class Lease:
    """One taking of a run's lease. `signals` is what the store last reported."""

    store: Store
    run_id: str
    token: str
    seconds: float
    signals: Sequence[Signal] = ()
    held: bool = False
    renew_at: float = 0.0
    _keeper: _Keeper | None = None

    def keep(self) -> None:
        self.held, self._keeper = True, _keeper()
        self._keeper.add(self)

    def drop(self) -> None:
        self.held = False
        if self._keeper:
            self._keeper.leases.discard(self)

    def renew(self) -> None:
        self.signals = self.store.renew(self.run_id, self.token, self.seconds) or self.signals


class _Keeper:
    def __init__(self) -> None:
        self.leases: set[Lease] = set()
        self.busy: set[int] = set()
        self.wake_at = float("inf")
        self.changed = threading.Condition()
        threading.Thread(target=self._watch, name="turnwheel-leases", daemon=True).start()

    def add(self, lease: Lease) -> None:
        lease.renew_at = time.monotonic() + lease.seconds / 3
        with self.changed:
            self.leases.add(lease)
            if lease.renew_at < self.wake_at:
                self.wake_at = lease.renew_at
                self.changed.notify()

    def _watch(self) -> None:
        with self.changed:
            while True:
                now = time.monotonic()
                if now >= self.wake_at:
                    self._start_renewals(now)
                self.changed.wait(min(self.wake_at - now, threading.TIMEOUT_MAX))

    def _start_renewals(self, now: float) -> None:
        """Each store gets its own worker, so that a stalled one holds up no other."""
        leases = self.leases.copy()
        due: dict[int, list[Lease]] = {}
        for lease in leases:
            if id(lease.store) in self.busy:
                lease.renew_at = max(lease.renew_at, now + lease.seconds / 30)
            elif lease.renew_at <= now + lease.seconds / 30:
                lease.renew_at = now + lease.seconds / 3
                due.setdefault(id(lease.store), []).append(lease)
        for store, batch in due.items():
            self.busy.add(store)
            in_thread(self._renew, store, batch)
        self.wake_at = min((lease.renew_at for lease in leases), default=float("inf"))

    def _renew(self, store: int, batch: list[Lease]) -> None:
        for lease in batch:
            try:
                if lease.held:
                    lease.renew()
            except (RunConflict, RunNotFound):  # the owner learns of it at its next commit
                self.leases.discard(lease)
            except Exception as error:
                log.warning("Could not renew run %r's lease: %s", lease.run_id, describe(error))
        self.busy.discard(store)


_keeper = cache(_Keeper)
after_fork(_keeper.cache_clear)
