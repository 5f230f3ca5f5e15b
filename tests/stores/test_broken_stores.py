"""The contract catches the mistakes that it is there to catch."""

import os
import shutil
import sqlite3
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from runpy import run_path
from unittest import mock

import pytest
from attrs import evolve

from turnwheel import Page, RunConflict, Signal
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


class CutsLongReads(MemoryStore):
    def read(self, run_id, start=0, stop=None):
        return super().read(run_id, start, stop)[:1000]


class IgnoresTheWakeTime(MemoryStore):
    def list_due(self, query, now_ms):
        return super().list_due(query, 10**15)


class NeverWakes(MemoryStore):
    def list_due(self, query, now_ms):
        return Page(filter(evolve(query, due=True).matches, super().list_due(query, now_ms)))


class HidesOldPauses(MemoryStore):
    def append(self, commit):
        return super().append(evolve(commit, asks=bool(commit.asks)))


class DropsOldCheckpoints(MemoryStore):
    def read_checkpointed(self, run_id, stop=None):
        checkpoints, tail = super().read_checkpointed(run_id, stop)
        return checkpoints[-1:], tail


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
        (CutsLongReads, StoreContract.test_takes_a_long_history_in_several_appends),
        (IgnoresTheWakeTime, StoreContract.test_due_runs_come_oldest_first),
        (NeverWakes, StoreContract.test_an_agent_pauses_is_recovered_and_wakes),
        (HidesOldPauses, StoreContract.test_a_list_of_asking_runs_holds_all_that_may_ask),
        (DropsOldCheckpoints, StoreContract.test_reads_checkpoints_and_the_snapshots_after_them),
    ],
)
def test_a_broken_store_fails_the_contract(broken, test):
    StoreContract().test_reads_any_range(broken())  # it looks fine in ordinary use
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(StoreContract(), broken())


EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "folder-store" / "folder_store.py"
FolderStore = run_path(str(EXAMPLE))["FolderStore"]


def test_a_list_due_that_filters_with_matches_wakes_a_timer(tmp_path):
    StoreContract().test_an_agent_pauses_is_recovered_and_wakes(FolderStore(tmp_path))


class LocksOnlyThreads(FolderStore):
    _lock = threading.Lock()

    def _locked(self):
        return self._lock

    def _save(self, run):
        own = FolderStore(self.folder / str(os.getpid()))  # so that drafts do not collide
        own.folder.mkdir(exist_ok=True)
        own._save(run)
        os.replace(own._path(run.summary.id), self._path(run.summary.id))


class KeepsLeasesInTheProcess(FolderStore):
    """Takes over any lease that another process gave out."""

    def __init__(self, folder):
        super().__init__(folder)
        self.tokens = set()

    def append(self, commit):
        self.tokens.add(commit.token)
        if commit.seq and commit.take:
            with self._changing(commit.run_id) as run:
                if run.token not in self.tokens:
                    run.lease_until = 0
        return super().append(commit)


class ChecksThenReleases(FolderStore):
    def release(self, run_id, token):
        with self._locked():
            ours = self._load(run_id).token == token
        time.sleep(0.001)  # the trip to a server
        if ours:
            with self._changing(run_id) as run:
                run.lease_until = 0


class UsesTheClientsClock(FolderStore):
    """This is right on one machine, and is tested here as if machines shared it."""


class UsesTheClientsDatetime(FolderStore):
    def append(self, commit):
        with mock.patch.dict(FolderStore.append.__globals__, time=self):
            return super().append(commit)

    def time(self):
        return datetime.now(UTC).timestamp()


class ChecksThenRenews(FolderStore):
    def renew(self, run_id, token, seconds):
        with self._locked():
            if self._load(run_id).token != token:
                raise RunConflict("The lease was taken over.")
        time.sleep(0.001)
        with self._changing(run_id) as run:
            run.token, run.lease_until = token, time.time() + seconds
            return run.signals


class ReadsThenSignals(FolderStore):
    def signal(self, run_id, data):
        with self._locked():
            waiting = self._load(run_id).signals
        time.sleep(0.001)
        with self._changing(run_id) as run:
            run.signals = [*waiting, Signal(len(waiting) + 1, data)]


class BatchesLockOnlyThreads(FolderStore):
    def append_many(self, commits):
        try:
            return [LocksOnlyThreads(self.folder).append(commit) for commit in commits]
        except RunConflict as conflict:
            return [conflict]


@pytest.mark.parametrize(
    ("broken", "test", "symptom"),
    [
        (LocksOnlyThreads, StoreContract.test_one_process_wins_each_race, "assert"),
        (
            KeepsLeasesInTheProcess,
            StoreContract.test_leases_and_signals_reach_other_processes,
            "another process holds the lease",
        ),
        (ChecksThenReleases, StoreContract.test_a_late_release_spares_the_next_owner, "'run \\d"),
        (UsesTheClientsClock, StoreContract.test_leases_ignore_the_clients_clock, "a fast clock"),
        (
            UsesTheClientsDatetime,
            StoreContract.test_leases_ignore_the_clients_clock,
            "took a lease",
        ),
        (ChecksThenRenews, StoreContract.test_a_late_renewal_or_a_takeover_wins, "not one owner"),
        (ReadsThenSignals, StoreContract.test_no_signal_is_lost_among_appends, "lost"),
        (BatchesLockOnlyThreads, StoreContract.test_one_process_wins_each_race, "assert"),
    ],
)
def test_a_store_that_fails_only_across_processes_fails_the_contract(
    tmp_path, broken, test, symptom
):
    (alone := tmp_path / "alone").mkdir()
    StoreContract().test_a_live_lease_keeps_others_out(broken(alone))
    with pytest.raises((AssertionError, pytest.fail.Exception), match=symptom):
        test(StoreContract(), broken(tmp_path), lambda: broken(tmp_path))


class LetsOSErrorsOut(FolderStore):
    def _locked(self):
        os.stat(self.folder)
        return super()._locked()


class LetsDriverErrorsOut(MemoryStore):
    def __init__(self):
        super().__init__()
        self.db = sqlite3.connect(":memory:")

    def append(self, commit):
        self.db.execute("SELECT ?", [commit.summary.total_tokens])
        return super().append(commit)

    def close(self):
        self.db.close()


def test_a_store_that_lets_raw_errors_out_fails_the_contract(tmp_path):
    contract = StoreContract()
    with pytest.raises(FileNotFoundError):
        contract.test_broken_storage_raises_store_errors(
            LetsOSErrorsOut(tmp_path), lambda: shutil.rmtree(tmp_path)
        )
    with pytest.raises(sqlite3.ProgrammingError):
        contract.test_a_closed_store_works_or_raises_store_errors(LetsDriverErrorsOut())
    with pytest.raises(OverflowError):
        contract.test_a_number_too_large_is_stored_or_a_store_error(LetsDriverErrorsOut())
