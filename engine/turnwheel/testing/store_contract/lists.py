"""Summaries, filters and paging."""

from __future__ import annotations

import random
from typing import Any

from turnwheel.records.runs import ACTIVE, RunStatus
from turnwheel.records.store import Query, Store
from turnwheel.testing.store_contract.kit import (
    BRIEF,
    EPOCH_MS,
    LONG,
    Kit,
    Writer,
    outlast_brief_leases,
    start,
)

_AWKWARD_NAMES = [
    *["a", "A", "a ", "ab", "a%", "a_", "a*", "a?", "[a]", "a/b", "../a", "a\\", "a:b", "a=b"],
    *["'; --", '"{a}"', "%s", "0", "00", "é", "e\u0301", "注文", "طلب", "a🙂", "🙂" * 200],
]


class Lists(Kit):
    def test_lists_the_latest_summary(self, store: Store) -> None:
        writer = start(store, labels={"a": "1", "b": "2"}, parent_id="p", forked_from="f")
        for step, status in enumerate([*RunStatus, *RunStatus]):
            writer.fields |= {"status": status, "needs_worker": status in ACTIVE or step > 6}
            writer.fields |= {"step_count": step, "total_tokens": step << 32}
            writer.fields |= {"cost": step / 7 if step else None, "updated_at_ms": EPOCH_MS + step}
            commit = writer.commit(*[b"x"] * (step % 3))
            writer.send(commit)
            assert self._list(store) == [commit.summary]
            [found] = self._list(store, status=[status], labels={"b": "2"})
            assert found.status is status
            assert self._list(store, status=set(RunStatus) - {status}) == []

    def test_filters_combine(self, store: Store) -> None:
        pick, runs = random.Random(0).choice, []
        shared: dict[str, list[Any]] = {
            "agent_id": ["x", "y"],
            "labels": [{}, {"a": "1"}, {"a": "2"}, {"b": "1"}, {"a": "1", "b": "1"}],
            "parent_id": [None, "x", "y"],
            "forked_from": [None, "x", "y"],
        }
        for age in range(40):
            fields = {name: pick(values) for name, values in shared.items()}
            fields |= {"status": pick([*RunStatus]), "needs_worker": pick([True, False])}
            fields |= {"created_at_ms": EPOCH_MS - age, "updated_at_ms": EPOCH_MS + age}
            commit = Writer(store, f"{age:02}", fields).commit(b"0", take=LONG, release=True)
            store.append(commit)
            runs.append(commit.summary)
        choices: dict[str, list[Any]] = shared | {
            "status": [*([status] for status in RunStatus), ACTIVE, {*RunStatus} - ACTIVE],
            "id_prefix": ["", "1", "25", "9"],
            "created_after_ms": [0, EPOCH_MS - 20, EPOCH_MS],
            "updated_before_ms": [0, EPOCH_MS + 20],
            "due": [True],
            "limit": [3, 7],
        }
        for _ in range(120):
            filters = {name: pick(choices[name]) for name in [pick([*choices]) for _ in range(3)]}
            expected = [run for run in runs if Query(**filters).matches(run)]
            assert self._list(store, **filters) == expected, filters

    def test_due_runs_need_a_worker_and_have_no_live_owner(self, store: Store) -> None:
        start(store, "owned")
        start(store, "renewed", BRIEF).renew()
        start(store, "abandoned", BRIEF)
        start(store, "submitted").append(release=True)
        start(store, "paused", BRIEF, status=RunStatus.PAUSED, needs_worker=False)
        outlast_brief_leases()
        assert self._ids(store, due=True, limit=1) == ["abandoned", "submitted"]
        assert self._ids(store, due=True, id_prefix="owned") == []

    def test_pages_are_stable_while_runs_come_change_and_go(self, store: Store) -> None:
        writers = {
            f"run {n}": start(store, f"run {n}", created_at_ms=EPOCH_MS + n * 3 % 4)
            for n in range(20)
        }
        before, seen, cursor = self._list(store), [], None
        times = [run.created_at_ms for run in before]
        assert (len(times), times) == (20, sorted(times, reverse=True))
        for turn in range(40):
            self.settle(store)
            page = store.list(Query(limit=3, cursor=cursor))
            seen += [run.id for run in page]
            if (cursor := page.cursor) is None:
                break
            start(store, f"new {turn}", created_at_ms=EPOCH_MS + 10)
            if page and turn % 2:
                store.delete(page[-1].id)
            changed = writers[before[-1 - turn % 2].id]
            changed.fields |= {"status": RunStatus.PAUSED, "updated_at_ms": EPOCH_MS + 20 + turn}
            changed.append(b"x")
        assert seen == [run.id for run in before]

    def test_names_are_plain_text(self, store: Store) -> None:
        for name in _AWKWARD_NAMES:
            fields = {"agent_id": name, "parent_id": name, "labels": {name: name}}
            Writer(store, name, fields).append(name.encode(), take=LONG)
        start(store, "split here", labels={"a:b": "c", "a=b": "c"})
        for name in _AWKWARD_NAMES:
            assert list(store.read(name)) == [name.encode()]
            assert self._ids(store, agent_id=name) == self._ids(store, parent_id=name) == [name]
            assert [run.labels for run in self._list(store, labels={name: name})] == [{name: name}]
            under = sorted(other for other in _AWKWARD_NAMES if other.startswith(name))
            assert self._ids(store, id_prefix=name) == under
        assert self._ids(store, labels={"a": "b:c"}) == self._ids(store, labels={"a": "b=c"}) == []
