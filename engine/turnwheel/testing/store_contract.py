"""The store protocol as pytest tests."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from queue import SimpleQueue
from typing import Any

import pytest
from attrs import evolve

from turnwheel import (
    AgentDefinition,
    AgentError,
    Commit,
    Query,
    RunConflict,
    RunNotFound,
    RunStatus,
    RunSummary,
    Signal,
    Sleep,
    Store,
    StoreError,
    ToolCall,
    create_agent,
    define_tool,
)
from turnwheel.records.runs import ACTIVE
from turnwheel.testing.store_kit import (
    BRIEF,
    EPOCH_MS,
    LONG,
    Calls,
    Meet,
    Reopen,
    Writer,
    every_call,
    in_processes,
    kinds,
    optional,
    outlast_brief_leases,
    race,
    shift_clocks,
    start,
    together,
    wins,
)

THREADS = 8
PROCESSES = 4
ROUNDS = 40
_DAY = 86_400.0
_AWKWARD_NAMES = [
    *["a", "A", "a ", "ab", "a%", "a_", "a*", "a?", "[a]", "a/b", "../a", "a\\", "a:b", "a=b"],
    *["'; --", '"{a}"', "%s", "0", "00", "é", "e\u0301", "注文", "طلب", "a🙂", "🙂" * 200],
]


class StoreContract:
    """Subclass this as `TestSomething`, with a `store` fixture that gives an empty store.

    - A `reopen` fixture gives a function that opens the same store in a forked process. Without
      it, those processes use the `store` that they inherit. Make it skip for a store in memory.
    - A `break_storage` fixture gives a function that puts the store's data out of reach.
    - Set `one_machine = True` if the store cannot be shared by machines, whose clocks differ.
    - If its `list` lags, override `settle(store)` to wait until it has caught up.
    """

    one_machine = False

    @pytest.fixture
    def reopen(self, store: Store) -> Reopen:
        """How a forked process gets its handle. By default it uses the one that it inherits."""
        return lambda: store

    @pytest.fixture
    def break_storage(self) -> Callable[[], None]:
        """A function that puts the store's data out of reach, as by dropping its tables."""
        pytest.skip("Supply a break_storage fixture to test the errors of a broken store.")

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

    # Appending and reading

    def test_reads_any_range(self, store: Store) -> None:
        writer, rows = start(store), [b"%d" % seq for seq in range(6)]
        writer.append(*rows[1:4])
        writer.append()
        writer.append(*rows[4:])
        for first in range(8):
            for stop in (None, *range(8)):
                assert writer.stored(first, stop) == rows[first:stop]

    def test_keeps_awkward_bytes(self, store: Store) -> None:
        rows = [b"", b"\0", bytes(range(256)), b"\xff\xfe", b"\r\n", b"'\\x00", b"same", b"same"]
        writer = start(store)
        writer.append(*rows)
        for row in rows:
            store.signal("run", row)
        assert writer.stored(1) == rows
        assert {type(row) for row in writer.stored()} == {bytes}
        assert [signal.data for signal in writer.renew()] == rows

    def test_keeps_a_large_snapshot_and_signal(self, store: Store) -> None:
        large, writer = random.Random(0).randbytes(20_000_000), start(store)
        store.signal("run", large)
        [signal] = writer.append(large, b"after")
        intact = signal.data == large and writer.stored(1) == [large, b"after"]
        assert intact

    def test_takes_a_long_history_in_several_appends(self, store: Store) -> None:
        writer, rows = Writer(store), [b"%d" % seq for seq in range(12_000)]
        for first in range(0, len(rows), 500):
            writer.append(*rows[first : first + 500], take=None if first else LONG)
        assert writer.stored() == rows
        assert writer.stored(1, 11_999) == rows[1:-1]
        if hasattr(store, "read_checkpointed"):
            assert [*map(list, store.read_checkpointed("run"))] == [[], rows]
        assert writer.stored(499, 502) == rows[499:502]

    def test_a_missing_run_is_not_found(self, store: Store) -> None:
        writer = Writer(store, length=1)
        calls: list[Callable[[], object]] = [
            writer.stored,
            lambda: writer.stored(0, 0),
            writer.renew,
            lambda: writer.append(b"1"),
            lambda: writer.append(b"1", take=LONG),
            lambda: store.signal("run", b"stop"),
        ]
        for call in calls:
            with pytest.raises(RunNotFound):
                call()
        store.release("run", writer.token)
        store.delete("run")
        assert self._list(store) == []

    def test_an_id_is_created_once(self, store: Store) -> None:
        writer = start(store)
        store.release("run", writer.token)
        assert Writer(store).is_refused(b"0", take=LONG)
        assert Writer(store).is_refused(b"other", b"1", take=LONG)
        assert writer.stored() == [b"0"]

    def test_an_append_at_the_wrong_seq_is_refused(self, store: Store) -> None:
        writer = start(store)
        writer.append(b"1", b"2")
        for seq in (1, 2, 4):
            assert evolve(writer, length=seq).is_refused(b"x", b"y")
            assert evolve(writer, length=seq).is_refused()
        assert writer.stored() == [b"0", b"1", b"2"]

    def test_a_refused_append_changes_nothing(self, store: Store) -> None:
        writer = start(store)
        store.signal("run", b"stop")
        before = self._list(store)
        for loser in (writer.rival(), evolve(writer, length=2)):
            loser.fields = {"status": RunStatus.FAILED}
            assert loser.is_refused(b"x", b"y", take=LONG, release=True, ack=1)
        assert (writer.stored(), self._list(store)) == ([b"0"], before)
        assert writer.renew() == [Signal(1, b"stop")]

    def test_a_repeat_of_the_latest_append_succeeds(self, store: Store) -> None:
        writer = Writer(store)
        steps: list[tuple[list[bytes], dict[str, Any]]] = [
            ([b"0"], {"take": LONG}),
            ([b"1", b"2"], {}),
            ([b"3"], {"release": True}),
            ([], {"take": LONG}),
            ([], {"release": True}),
            ([b"4"], {"take": LONG, "release": True}),
        ]
        for rows, options in steps:
            writer = writer.rival() if "take" in options else writer
            commit = writer.commit(*rows, **options)
            assert writer.send(commit) == writer.send(commit) == []
        assert writer.stored() == [b"0", b"1", b"2", b"3", b"4"]
        assert not writer.rival().is_refused(take=LONG), "the repeat took the lease again"

    def test_an_overtaken_append_is_no_repeat(self, store: Store) -> None:
        writer = start(store)
        older = writer.commit(b"1")
        writer.send(older)
        latest = writer.commit(b"2", release=True)
        writer.send(latest)
        assert not wins(store, older)
        writer.rival().append(take=LONG)
        assert not wins(store, latest)

    # Leases

    def test_a_live_lease_keeps_others_out(self, store: Store) -> None:
        writer = start(store)
        rival = writer.rival()
        store.release("run", rival.token)
        assert rival.is_refused(b"x")
        assert rival.is_refused(b"x", take=LONG)
        assert rival.is_refused(take=LONG)
        with pytest.raises(RunConflict):
            rival.renew()
        assert not writer.is_refused(b"1")

    def test_a_released_lease_must_be_taken_again(self, store: Store) -> None:
        by_call, by_commit = start(store, "by call"), start(store, "by commit")
        by_call.append()
        store.release("by call", by_call.token)
        by_commit.append(b"1", release=True)
        for writer in (by_call, by_commit):
            assert writer.is_refused(b"x")
            assert writer.is_refused()
            assert writer.rival().is_refused(b"x")
            with pytest.raises(RunConflict):
                writer.renew()
            assert not writer.rival().is_refused(b"x", take=LONG)

    def test_a_takeover_fences_the_old_owner(self, store: Store) -> None:
        old = start(store, lease=BRIEF)
        outlast_brief_leases()
        new = old.rival()
        assert new.is_refused(b"x"), "an expired lease must still be taken"
        new.append(take=LONG)
        store.release("run", old.token)
        assert old.is_refused(b"x")
        with pytest.raises(RunConflict):
            old.renew()
        new.append(b"1")
        assert new.stored() == [b"0", b"1"]

    def test_an_expired_lease_serves_until_it_is_taken(self, store: Store) -> None:
        writer = start(store, lease=BRIEF)
        outlast_brief_leases()
        writer.append(b"1")
        writer.renew()
        assert writer.rival().is_refused(take=LONG)
        writer.renew(BRIEF)
        outlast_brief_leases()
        assert not writer.rival().is_refused(take=LONG)

    # Signals

    def test_signals_wait_until_acknowledged(self, store: Store) -> None:
        writer, other = start(store), start(store, "other")
        store.signal("run", b"a")
        store.signal("run", b"b")
        assert writer.append(b"1") == writer.renew() == [Signal(1, b"a"), Signal(2, b"b")]
        assert other.renew() == []
        acknowledging = writer.commit(b"2", ack=1)
        assert writer.send(acknowledging) == writer.send(acknowledging) == [Signal(2, b"b")]
        assert writer.append(b"3") == writer.append(ack=1) == [Signal(2, b"b")]
        assert writer.append(ack=2) == writer.renew() == []
        store.signal("run", b"c")
        assert writer.append(b"4", ack=2) == [Signal(3, b"c")]

    def test_a_waiting_signal_stops_a_release(self, store: Store) -> None:
        writer = start(store)
        store.signal("run", b"stop")
        assert writer.append(b"1", release=True) == [Signal(1, b"stop")]
        assert writer.rival().is_refused(take=LONG)
        assert writer.append(b"2", release=True, ack=1) == []
        assert not writer.rival().is_refused(take=LONG)

    def test_a_run_whose_release_was_stopped_is_due_if_its_writer_dies(self, store: Store) -> None:
        writer = start(store, lease=BRIEF)
        store.signal("run", b"go on")
        writer.fields = {"status": RunStatus.COMPLETED, "needs_worker": False}
        writer.append(b"1", release=True)
        outlast_brief_leases()
        assert [run.needs_worker for run in self._list(store, due=True)] == [True]
        writer.rival().append(take=LONG, release=True, ack=1)
        assert self._list(store, due=True) == []

    def test_a_signal_on_a_free_run_goes_to_the_next_owner(self, store: Store) -> None:
        writer = start(store)
        releasing = writer.commit(b"1", release=True)
        writer.send(releasing)
        store.signal("run", b"stop")
        assert writer.send(releasing) == [], "signals would tell this writer that it has the lease"
        taker = writer.rival()
        assert taker.append(take=LONG, release=True) == taker.renew() == [Signal(1, b"stop")]
        store.release("run", taker.token)
        assert writer.rival().append(take=LONG) == [Signal(1, b"stop")]

    # Deleting

    def test_delete_is_final(self, store: Store) -> None:
        writer, kept = Writer(store, fields={"labels": {"a": "1"}}), start(store, "run 2")
        first = writer.commit(b"0", take=LONG, release=True)
        writer.send(first)
        owner = writer.rival()
        owner.append(b"1", take=LONG)
        store.delete("run")
        for late in (first, owner.commit(b"2"), owner.rival().commit(b"2", take=LONG)):
            with pytest.raises((RunNotFound, RunConflict)):
                store.append(late)
        for call in (owner.stored, owner.renew):
            with pytest.raises(RunNotFound):
                call()
        if hasattr(store, "purge"):
            store.purge()
        assert (self._ids(store), self._ids(store, labels={"a": "1"})) == (["run 2"], [])
        assert kept.stored() == [b"0"]

    def test_a_deleted_id_starts_afresh(self, store: Store) -> None:
        old = start(store, labels={"a": "1"})
        store.signal("run", b"stale")
        store.delete("run")
        new = Writer(store)
        assert new.append(b"new", take=LONG) == []
        assert old.is_refused(b"1")
        assert new.stored() == [b"new"]
        assert (self._ids(store), self._ids(store, labels={"a": "1"})) == (["run"], [])

    # Lists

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

    def test_a_list_of_asking_runs_holds_all_that_may_ask(self, store: Store) -> None:
        writer, statuses = start(store), [RunStatus.PAUSED, RunStatus.AWAITING_TOOLS]
        for status, asks, needs_worker in product(statuses, [True, False, None], [False, True]):
            writer.fields |= {"status": status, "needs_worker": needs_worker}
            commit = writer.commit(*[b"x"] * needs_worker, asks=asks)
            writer.send(commit)
            assert self._list(store) == self._list(store, status=[status]) == [commit.summary]
            found = self._ids(store, status=statuses, asking=True)
            if asks or (asks is None and status is RunStatus.PAUSED):
                assert found == ["run"]
            elif asks is False and getattr(store, "indexes_questions", False):
                assert found == []

    # A real agent

    def test_an_agent_pauses_is_recovered_and_wakes(self, store: Store) -> None:
        now_ms, paid = EPOCH_MS, list[int]()
        has_timers = hasattr(store, "list_due")

        def pay(amount: int) -> str:
            paid.append(amount)
            return "Paid."

        def wait() -> Sleep | str:
            return Sleep(60) if has_timers else "No timers."

        tools: list[Any] = [define_tool(pay, require_approval=True), define_tool(wait)]
        model = Calls(ToolCall("first", "pay", {"amount": 5}), ToolCall("second", "wait", {}))
        definition = AgentDefinition[Any]("agent", "contract", tools=tools)
        agent = create_agent(definition, store=store, client=model, clock=lambda: now_ms)

        def status_after_recovery() -> RunStatus:
            self.settle(store)
            agent.recover()
            self.settle(store)
            return agent.runs.get("run").run.status

        agent.submit("Pay, then wait.", run_id="run", labels={"tenant": "a"})
        assert status_after_recovery() is RunStatus.PAUSED
        asking = self._ids(store, status=[RunStatus.PAUSED], asking=True, labels={"tenant": "a"})
        assert (asking, paid) == (["run"], [])
        agent.runs.answer("run", approvals=["first"])
        self.settle(store)
        [run] = self._list(store)
        store.append(Commit("run", run.seq + 1, (), run, "a worker that dies", take=BRIEF))
        outlast_brief_leases()
        if has_timers:
            assert status_after_recovery() is status_after_recovery() is RunStatus.PAUSED
            now_ms += 61_000
        assert status_after_recovery() is RunStatus.COMPLETED, "the run was never found due"
        assert (paid, agent.replay("run").divergence) == ([5], None)

    # Many threads at once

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
            assert len(race(store, commits)) == 1
        takers = [Writer(store, length=10).commit(take=LONG) for _ in range(THREADS)]
        assert len(race(store, takers)) == 1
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

    # Several processes, each with a handle of its own

    def test_one_process_wins_each_race(self, store: Store, reopen: Reopen) -> None:
        def compete(own: Store, meet: Meet) -> list[int]:
            won = []
            for length in range(ROUNDS):  # The first race is to create the run.
                meet()
                commit = Writer(own, length=length).commit(b"same", take=LONG, release=True)
                if length % 2 and hasattr(own, "append_many"):
                    if not isinstance(own.append_many([commit])[0], RunConflict):
                        won.append(length)
                elif wins(own, commit):
                    won.append(length)
            return won

        winners = in_processes(reopen, *[compete] * PROCESSES)
        assert sorted(length for won in winners for length in won) == [*range(ROUNDS)]
        assert list(store.read("run")) == [b"same"] * ROUNDS

    def test_leases_and_signals_reach_other_processes(self, store: Store, reopen: Reopen) -> None:
        token = Writer(store).token

        def own(handle: Store, meet: Meet) -> None:
            writer = Writer(handle, token=token)
            meet()  # The rival's handle is open before the run exists.
            writer.append(b"0", take=BRIEF)
            writer.renew()
            meet()
            meet()
            assert writer.renew() == [Signal(1, b"stop")]
            handle.release("run", token)
            meet()
            meet()
            with pytest.raises(RunConflict):
                writer.renew()
            assert writer.is_refused(b"late")

        def contend(handle: Store, meet: Meet) -> None:
            rival = Writer(handle, length=1)
            meet()
            meet()
            time.sleep(BRIEF * 2)
            assert rival.is_refused(take=LONG), "another process holds the lease"
            assert self._ids(handle, due=True) == []
            handle.signal("run", b"stop")
            meet()
            meet()
            assert rival.append(take=LONG) == [Signal(1, b"stop")]
            meet()

        in_processes(reopen, own, contend)

    def test_a_late_release_spares_the_next_owner(self, store: Store, reopen: Reopen) -> None:
        owners = [start(store, f"run {number}", BRIEF) for number in range(ROUNDS)]
        takers = [owner.rival() for owner in owners]
        outlast_brief_leases()

        def release(own: Store, meet: Meet) -> None:
            for owner in owners:
                meet()
                own.release(owner.run_id, owner.token)

        def take(own: Store, meet: Meet) -> None:
            for number, taker in enumerate(takers):
                meet()
                time.sleep(number % 4 * 0.0002)  # Some then land in the middle of a release.
                own.append(taker.commit(take=LONG))

        in_processes(reopen, release, take)
        assert [taker.run_id for taker in takers if taker.is_refused(b"1")] == []

    def test_a_late_renewal_or_a_takeover_wins(self, store: Store, reopen: Reopen) -> None:
        owners = [start(store, f"run {number}", BRIEF) for number in range(ROUNDS)]
        outlast_brief_leases()

        def renew(own: Store, meet: Meet) -> list[str]:
            renewed = []
            for owner in owners:
                meet()
                with suppress(RunConflict):
                    own.renew(owner.run_id, owner.token, LONG)
                    renewed.append(owner.run_id)
            return renewed

        def take(own: Store, meet: Meet) -> list[str]:
            taken = []
            for number, owner in enumerate(owners):
                meet()
                time.sleep(number % 4 * 0.0002)  # Some then land in the middle of a renewal.
                if wins(own, owner.rival().commit(take=LONG)):
                    taken.append(owner.run_id)
            return taken

        renewed, taken = in_processes(reopen, renew, take)
        assert sorted(renewed + taken) == sorted(owner.run_id for owner in owners), "not one owner"

    def test_no_signal_is_lost_among_appends(self, store: Store, reopen: Reopen) -> None:
        owner = start(store)

        def append(own: Store, meet: Meet) -> None:
            writer = evolve(owner, store=own)
            for _ in range(ROUNDS):
                meet()
                writer.append(b"x")

        def signal(own: Store, meet: Meet) -> None:
            for _ in range(ROUNDS):
                meet()
                own.signal("run", b"stop")

        in_processes(reopen, append, signal, signal)
        assert [each.number for each in owner.renew()] == [*range(1, 2 * ROUNDS + 1)], "lost"
        assert len(owner.stored()) == 1 + ROUNDS

    def test_leases_ignore_the_clients_clock(self, store: Store, reopen: Reopen) -> None:
        if self.one_machine:
            pytest.skip("The processes of one machine share a clock.")
        start(store, "held")

        def with_wrong_clock(own: Store, _: object) -> None:
            shift_clocks(_DAY)
            assert Writer(own, "held", length=1).is_refused(take=LONG), "a fast clock took a lease"
            assert self._ids(own, due=True) == []
            shift_clocks(-2 * _DAY)
            start(own, "taken")
            start(own, "renewed").renew()

        in_processes(reopen, with_wrong_clock)
        for run_id in ("taken", "renewed"):
            assert Writer(store, run_id, length=1).is_refused(take=LONG), "a slow clock lost one"

    # Trouble reaches the engine as a `StoreError`, and never as a driver's own exception.

    def test_broken_storage_raises_store_errors(
        self, store: Store, break_storage: Callable[[], None]
    ) -> None:
        writer = start(store)
        break_storage()
        with pytest.raises(StoreError):
            writer.append(b"1")
        for call in every_call(store, writer):
            with suppress(AgentError):
                call()

    def test_a_closed_store_works_or_raises_store_errors(self, store: Store) -> None:
        writer = start(store)
        store.close()
        for call in every_call(store, writer):
            with suppress(AgentError):
                call()

    def test_a_number_too_large_is_stored_or_a_store_error(self, store: Store) -> None:
        writer = start(store)
        writer.fields["total_tokens"] = 2**64 - 1
        with suppress(StoreError):
            writer.append(b"1")
        assert len(writer.stored()) == writer.length

    # The optional members, each skipped for a store without it: batches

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
            found = kinds(append_many(commits))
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
            assert kinds(outcomes) == [[]] * 4
            assert [len(each.stored()) for each in good] == [length + 1] * 4

    def test_renew_many_judges_each_lease_alone(self, store: Store) -> None:
        renew_many = optional(store, "renew_many")
        kept, shortened = start(store, "z", BRIEF), start(store, "y")
        signalled, released = start(store, "x"), start(store, "w")
        store.signal("x", b"stop")
        released.append(release=True)
        writers = [kept, signalled, released, shortened.rival(), Writer(store, "missing")]
        leases = [(each.run_id, each.token, LONG) for each in writers]
        found = kinds(renew_many([("y", shortened.token, BRIEF), *leases]))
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
            assert [*map(kinds, found)] == [[[]] * len(writers)] * 2

    def test_read_signals_gives_those_that_wait(self, store: Store) -> None:
        read_signals, writer = optional(store, "read_signals"), start(store)
        assert [*read_signals("run")] == [*read_signals("missing")] == []
        store.signal("run", b"a")
        store.signal("run", b"b")
        writer.append(ack=1)
        store.release("run", writer.token)
        assert [*read_signals("run")] == [*read_signals("run")] == [Signal(2, b"b")]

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
