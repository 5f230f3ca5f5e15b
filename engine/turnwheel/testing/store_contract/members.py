"""The optional members. Each test is skipped for a store without its member."""

from __future__ import annotations

import random
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import pytest

from turnwheel.errors import RunConflict, RunNotFound, StoreError
from turnwheel.records.runs import RunStatus
from turnwheel.records.store import Signal, Store
from turnwheel.testing.store_contract.kit import (
    BRIEF,
    EPOCH_MS,
    LONG,
    Kit,
    Writer,
    optional,
    outlast_brief_leases,
    start,
)
from turnwheel.testing.store_contract.races import together


def _kinds(outcomes: Sequence[Any]) -> list[Any]:
    return [type(each) if isinstance(each, Exception) else [*each] for each in outcomes]


class OptionalMembers(Kit):
    # Batches

    def test_append_many_judges_each_commit_alone(self, store: Store) -> None:
        append_many = optional(store, "append_many")
        plain, signalled, owned = start(store, "z"), start(store, "y"), start(store, "x")
        store.signal("y", b"stop")
        commits = [
            plain.commit(b"1", b"2"),
            owned.rival().commit(b"1", take=LONG),
            Writer(store, "missing", length=1).commit(b"1"),
            signalled.commit(b"1"),
            Writer(store, "new").commit(b"0", take=LONG),
        ]
        for _ in range(2):  # A repeat has the same outcome.
            found = _kinds(append_many(commits))
            assert found == [[], RunConflict, RunNotFound, [Signal(1, b"stop")], []]
        assert [len(store.read(name)) for name in ("z", "y", "x", "new")] == [3, 2, 1, 1]
        assert list(append_many([])) == []

    def test_read_many_gives_what_read_gives(self, store: Store) -> None:
        read_many, names = optional(store, "read_many"), ["z", "ä'\\\"", "a"]
        for count, name in enumerate(names):
            writer = start(store, name)
            for step in range(6 * count):
                writer.append(name.encode(), b"%d" % step)
        start(store, "unasked")
        found = {id: [*rows] for id, rows in read_many([*names, "missing"]).items()}
        assert found == {name: [*store.read(name)] for name in names}
        assert len(read_many([])) == 0

    def test_a_commit_that_cannot_be_stored_fails_alone(self, store: Store) -> None:
        append_many = optional(store, "append_many")
        awkward: list[dict[str, Any]] = [
            {"total_tokens": 2**64 - 1},
            {"step_count": 10**30},
            {"wake_at_ms": 2**70, "needs_worker": False},
            {"labels": {"a": "\ud800"}},
            {"agent_id": "\0"},
        ]
        for length, fields in enumerate(awkward):
            good = [Writer(store, name, length=length) for name in ("a", "b", "y", "z")]
            commits = [each.commit(b"x", take=LONG, release=True) for each in good]
            bad = Writer(store, f"odd {length}", fields)
            outcomes = [*append_many([*commits[:2], bad.commit(b"0", take=LONG), *commits[2:]])]
            if isinstance(outcomes.pop(2), StoreError):
                with pytest.raises(RunNotFound):
                    bad.stored()
            else:
                assert bad.stored() == [b"0"]
            assert _kinds(outcomes) == [[]] * 4
            assert [len(each.stored()) for each in good] == [length + 1] * 4

    def test_renew_many_judges_each_lease_alone(self, store: Store) -> None:
        renew_many = optional(store, "renew_many")
        kept, shortened = start(store, "z", BRIEF), start(store, "y")
        signalled, released = start(store, "x"), start(store, "w")
        store.signal("x", b"stop")
        released.append(release=True)
        writers = [kept, signalled, released, shortened.rival(), Writer(store, "missing")]
        leases = [(each.run_id, each.token, LONG) for each in writers]
        found = _kinds(renew_many([("y", shortened.token, BRIEF), *leases]))
        assert found == [[], [], [Signal(1, b"stop")], RunConflict, RunConflict, RunNotFound]
        outlast_brief_leases()
        assert kept.rival().is_refused(take=LONG)
        assert not shortened.rival().is_refused(take=LONG)
        assert list(renew_many([])) == []

    def test_batches_of_renewals_and_appends_overlap(self, store: Store) -> None:
        renew_many, append_many = optional(store, "renew_many"), optional(store, "append_many")
        writers = [start(store, name) for name in "aZé_0zB注"]
        leases = [(each.run_id, each.token, LONG) for each in reversed(writers)]
        for length in range(1, 6):
            for writer in writers:
                writer.length = length
            found = together(
                lambda: renew_many(leases),
                lambda: append_many([each.commit(b"x") for each in writers]),
            )
            assert [*map(_kinds, found)] == [[[]] * len(writers)] * 2

    # Wake times

    def test_due_runs_come_oldest_first(self, store: Store) -> None:
        optional(store, "list_due")
        pick, runs = random.Random(0).choice, []
        for age in random.Random(0).sample(range(40), 40):
            fields = {
                "agent_id": pick("xy"),
                "labels": pick([{}, {"a": "1"}, {"a": "1", "b": "1"}]),
                "status": pick([*RunStatus]),
                "needs_worker": pick([True, False, False]),
                "created_at_ms": EPOCH_MS + 2 * age,
                "wake_at_ms": pick([None, EPOCH_MS + 79 - 2 * age, EPOCH_MS + 79 - 2 * age]),
            }
            commit = Writer(store, f"{age:02}", fields).commit(b"0", take=LONG, release=age % 7 > 0)
            store.append(commit)
            run = commit.summary
            if commit.release and (run.needs_worker or run.wake_at_ms):
                runs.append((run.created_at_ms if run.needs_worker else run.wake_at_ms or 0, run))
        for now in (0, EPOCH_MS + 41, EPOCH_MS + 100):
            due = [run for since, run in sorted(runs) if run.needs_worker or since <= now]
            assert self._list(store, now) == self._list(store, now, limit=2) == due
            found = self._list(store, now, agent_id="x", labels={"a": "1"}, limit=3)
            assert found == [run for run in due if run.agent_id == "x" and run.labels]

    def test_a_wake_time_can_change_at_any_append(self, store: Store) -> None:
        optional(store, "list_due")
        writer = start(store, lease=BRIEF, needs_worker=False, labels={"a": "1"})
        outlast_brief_leases()
        for step, wake in enumerate([10, None, 11, 10, -5, 0, 20, None, 5]):
            writer.fields["wake_at_ms"] = wake
            commit = writer.commit(*[b"x"] * (step % 3))
            writer.send(commit)
            assert self._list(store) == [commit.summary]
            due = [commit.summary] if wake is not None and wake <= 10 else []
            assert self._list(store, 10) == self._list(store, 10, labels={"a": "1"}) == due
        store.delete("run")
        start(store, needs_worker=False).append(release=True)
        assert self._list(store, EPOCH_MS) == []

    # Checkpoints

    def test_reads_checkpoints_and_the_snapshots_after_them(self, store: Store) -> None:
        read, rows = optional(store, "read_checkpointed"), [b"%d" % seq for seq in range(12)]
        writer, checkpoints = Writer(store), {2: b"", 5: b"\0\xff", 9: b"nine"}
        for length in (2, 4, 5, 9, 12):
            new, take = rows[writer.length : length], None if writer.length else LONG
            commit = writer.commit(*new, take=take, checkpoint=checkpoints.get(length))
            assert writer.send(commit) == writer.send(commit) == []
            assert writer.rival().is_refused(b"x", checkpoint=b"refused")
        checkpoints[12] = b"first"
        writer.append(checkpoint=b"first")
        writer.append(checkpoint=b"second")
        for stop in (None, *range(14)):
            covered = [length for length in checkpoints if stop is None or length <= stop]
            expected = [[checkpoints[n] for n in covered], rows[max(covered, default=0) : stop]]
            assert [*map(list, read("run", stop))] == expected
        assert writer.stored() == rows

    def test_checkpoints_go_with_their_run(self, store: Store) -> None:
        read = optional(store, "read_checkpointed")
        commit = start(store).commit(b"1", checkpoint=b"old")
        getattr(store, "append_many", lambda _: store.append(commit))([commit])
        assert [*map(list, read("run"))] == [[b"old"], []]
        store.delete("run")
        with pytest.raises(RunNotFound):
            read("run")
        start(store).append(b"1", b"2")
        assert [*map(list, read("run"))] == [[], [b"0", b"1", b"2"]]

    # Notifications

    def test_subscribers_get_what_is_published_to_their_topic(self, store: Store) -> None:
        publish, subscribe = optional(store, "publish"), optional(store, "subscribe")
        topic, inbox = "🙂'\"*" * 62, SimpleQueue[bytes]()
        publish(topic, b"too early")
        subscribe(f"{topic}b", inbox.put)
        subscribe(topic, inbox.put)()
        unsubscribe = subscribe(topic, inbox.put)
        messages = [b"", b"same", b"same", bytes(100_000), bytes(range(256))]
        for message in messages:
            publish(f"{topic}a", b"for others")
            publish(topic, message)
        if optional(store, "notifies"):
            assert [inbox.get(timeout=30) for _ in messages] == messages
            unsubscribe()
            publish(topic, b"too late")
            publish(f"{topic}b", b"last")
            assert inbox.get(timeout=30) == b"last"
        unsubscribe()
        assert inbox.empty()
