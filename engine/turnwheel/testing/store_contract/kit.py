"""What the contract's tests share."""

from __future__ import annotations

import time
from typing import Any
from uuid import uuid4

import pytest
from attrs import Factory, define, evolve

from turnwheel.errors import RunConflict
from turnwheel.records.runs import RunStatus
from turnwheel.records.store import Commit, Query, RunSummary, Signal, Store

LONG = 600.0  # A lease of this many seconds outlasts any test.
BRIEF = 0.01
EPOCH_MS = 1_800_000_000_000


@define
class Writer:
    """One lease holder's view of a run."""

    store: Store
    run_id: str = "run"
    fields: dict[str, Any] = Factory(dict)
    length: int = 0
    token: str = Factory(lambda: uuid4().hex)

    def commit(self, *snapshots: bytes, **options: Any) -> Commit:
        last = self.length + len(snapshots) - 1
        run = RunSummary(self.run_id, "agent", RunStatus.RUNNING, last, EPOCH_MS, EPOCH_MS, True)
        summary = evolve(run, **self.fields)
        return Commit(self.run_id, self.length, snapshots, summary, self.token, **options)

    def append(self, *snapshots: bytes, **options: Any) -> list[Signal]:
        return self.send(self.commit(*snapshots, **options))

    def send(self, commit: Commit) -> list[Signal]:
        signals = list(self.store.append(commit))
        self.length = commit.seq + len(commit.snapshots)
        return signals

    def renew(self, seconds: float = LONG) -> list[Signal]:
        return list(self.store.renew(self.run_id, self.token, seconds))

    def rival(self) -> Writer:
        return Writer(self.store, self.run_id, dict(self.fields), self.length)

    def stored(self, start: int = 0, stop: int | None = None) -> list[bytes]:
        return list(self.store.read(self.run_id, start, stop))

    def is_refused(self, *snapshots: bytes, **options: Any) -> bool:
        return not wins(self.store, self.commit(*snapshots, **options))


def start(store: Store, run_id: str = "run", lease: float = LONG, **fields: Any) -> Writer:
    writer = Writer(store, run_id, fields)
    writer.append(b"0", take=lease)
    return writer


def wins(store: Store, commit: Commit) -> bool:
    try:
        store.append(commit)
    except RunConflict:
        return False
    return True


def optional(store: Store, name: str) -> Any:
    """An optional member. The test is skipped if the store does not have it."""
    if not hasattr(store, name):
        pytest.skip(f"{name} is optional")
    return getattr(store, name)


def outlast_brief_leases() -> None:
    time.sleep(BRIEF * 5)


class Kit:
    def settle(self, store: Store) -> None:
        """Override this to wait until `list` has caught up, if it lags."""

    def _list(self, store: Store, due_at: int | None = None, **filters: Any) -> list[RunSummary]:
        """The runs on all pages of `list`, or of `list_due` if a time is given."""
        self.settle(store)
        query, runs = Query(**filters), list[RunSummary]()
        for _ in range(1000):
            page = (
                store.list(query) if due_at is None else optional(store, "list_due")(query, due_at)
            )
            assert len(page) <= query.limit
            runs += page
            if page.cursor is None:
                return runs
            query = evolve(query, cursor=page.cursor)
        pytest.fail("The pages never end.")

    def _ids(self, store: Store, **filters: Any) -> list[str]:
        return sorted(run.id for run in self._list(store, **filters))
