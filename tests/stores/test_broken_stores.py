"""The contract catches the mistakes that it is there to catch."""

import time

import pytest
from attrs import evolve

from turnwheel import Page
from turnwheel.testing import StoreContract
from turnwheel_stores.memory import MemoryStore


class NoConflictCheck(MemoryStore):
    def append(self, commit):
        run = self._runs.get(commit.run_id)
        return super().append(evolve(commit, seq=run.length) if run else commit)


class NoFencing(MemoryStore):
    def append(self, commit):
        run = self._runs.get(commit.run_id)
        unchecked = run and commit.take is None
        return super().append(evolve(commit, token=run.token) if unchecked else commit)


class NonAtomicAppend(MemoryStore):
    def append(self, commit):
        if commit.take is None:
            while len(commit.snapshots) > 1:
                super().append(evolve(commit, snapshots=commit.snapshots[:1], release=False))
                commit = evolve(commit, seq=commit.seq + 1, snapshots=commit.snapshots[1:])
                time.sleep(0.0005)
        return super().append(commit)


class PagesByOffset(MemoryStore):
    def list(self, query):
        runs = super().list(evolve(query, cursor=None, limit=10_000))
        start = int(query.cursor or 0)
        stop = start + query.limit
        return Page(runs[start:stop], str(stop) if stop < len(runs) else None)


class RepeatsByContent(MemoryStore):
    def append(self, commit):
        run = self._runs.get(commit.run_id)
        if run and commit.snapshots and run.snapshots[commit.seq :] == list(commit.snapshots):
            return ()
        return super().append(commit)


class NoTombstones(MemoryStore):
    def delete(self, run_id):
        super().delete(run_id)
        self._tombstones.clear()


class ReleasesPastSignals(MemoryStore):
    def append(self, commit):
        signals = super().append(commit)
        if commit.release:
            self.release(commit.run_id, commit.token)
        return signals


@pytest.mark.parametrize(
    ("broken", "test"),
    [
        (NoConflictCheck, StoreContract.test_an_append_at_the_wrong_seq_is_refused),
        (NoFencing, StoreContract.test_a_takeover_fences_the_old_owner),
        (NonAtomicAppend, StoreContract.test_a_reader_never_sees_part_of_an_append),
        (PagesByOffset, StoreContract.test_pages_are_stable_while_runs_come_change_and_go),
        (RepeatsByContent, StoreContract.test_one_racer_wins_even_with_identical_snapshots),
        (NoTombstones, StoreContract.test_delete_is_final),
        (ReleasesPastSignals, StoreContract.test_a_waiting_signal_stops_a_release),
    ],
)
def test_a_broken_store_fails_the_contract(broken, test):
    StoreContract().test_reads_any_range(broken())  # it looks fine in ordinary use
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(StoreContract(), broken())
