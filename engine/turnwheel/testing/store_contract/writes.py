"""Appends, leases, signals and deletion, one call at a time."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import pytest
from attrs import evolve

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.runs import RunStatus
from turnwheel.records.store import Signal, Store
from turnwheel.testing.store_contract.kit import (
    BRIEF,
    LONG,
    Kit,
    Writer,
    outlast_brief_leases,
    start,
    wins,
)


class Writes(Kit):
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
