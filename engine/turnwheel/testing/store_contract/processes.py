"""Several processes on one store, each with a handle of its own."""

from __future__ import annotations

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime, tzinfo
from typing import Any, Self

import pytest
from attrs import evolve

from turnwheel.errors import RunConflict
from turnwheel.records.store import Signal, Store
from turnwheel.testing.store_contract.kit import BRIEF, LONG, Kit, Writer, start, wins

PROCESSES = 4
ROUNDS = 40
_DEADLINE = 60.0
_DAY = 86_400.0

Reopen = Callable[[], Store]
Job = Callable[[Store, Callable[[], object]], Any]


def in_processes(reopen: Reopen, *jobs: Job) -> list[Any]:
    """Call each `job(store, meet)` in a forked process. `meet()` waits for all the others."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("This system cannot fork.")
    fork = multiprocessing.get_context("fork")
    barrier, results = fork.Barrier(len(jobs), timeout=_DEADLINE), fork.Queue()

    def main(place: int) -> None:
        try:
            with closing(reopen()) as store:
                results.put((place, jobs[place](store, barrier.wait), ""))
        except BaseException:
            results.put((place, None, traceback.format_exc()))
            barrier.abort()

    processes = [fork.Process(target=main, args=(place,)) for place in range(len(jobs))]
    for process in processes:
        process.start()
    try:
        ended = sorted(results.get(timeout=_DEADLINE) for _ in jobs)
    finally:
        for process in processes:
            process.join(1)
            process.kill()
    if failures := "".join(failure for _, _, failure in ended):
        pytest.fail(failures)
    return [result for _, result, _ in ended]


class Processes(Kit):
    one_machine = False

    @pytest.fixture
    def reopen(self, store: Store) -> Reopen:
        """How a forked process gets its handle. By default it uses the one that it inherits."""
        return lambda: store

    def test_one_process_wins_each_race(self, store: Store, reopen: Reopen) -> None:
        def race(own: Store, meet: Callable[[], object]) -> list[int]:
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

        winners = in_processes(reopen, *[race] * PROCESSES)
        assert sorted(length for won in winners for length in won) == [*range(ROUNDS)]
        assert list(store.read("run")) == [b"same"] * ROUNDS

    def test_leases_and_signals_reach_other_processes(self, store: Store, reopen: Reopen) -> None:
        token = Writer(store).token

        def own(handle: Store, meet: Callable[[], object]) -> None:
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

        def contend(handle: Store, meet: Callable[[], object]) -> None:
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
        time.sleep(BRIEF * 5)

        def release(own: Store, meet: Callable[[], object]) -> None:
            for owner in owners:
                meet()
                own.release(owner.run_id, owner.token)

        def take(own: Store, meet: Callable[[], object]) -> None:
            for number, taker in enumerate(takers):
                meet()
                time.sleep(number % 4 * 0.0002)  # Some then land in the middle of a release.
                own.append(taker.commit(take=LONG))

        in_processes(reopen, release, take)
        assert [taker.run_id for taker in takers if taker.is_refused(b"1")] == []

    def test_a_late_renewal_or_a_takeover_wins(self, store: Store, reopen: Reopen) -> None:
        owners = [start(store, f"run {number}", BRIEF) for number in range(ROUNDS)]
        time.sleep(BRIEF * 5)

        def renew(own: Store, meet: Callable[[], object]) -> list[str]:
            renewed = []
            for owner in owners:
                meet()
                with suppress(RunConflict):
                    own.renew(owner.run_id, owner.token, LONG)
                    renewed.append(owner.run_id)
            return renewed

        def take(own: Store, meet: Callable[[], object]) -> list[str]:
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

        def append(own: Store, meet: Callable[[], object]) -> None:
            writer = evolve(owner, store=own)
            for _ in range(ROUNDS):
                meet()
                writer.append(b"x")

        def signal(own: Store, meet: Callable[[], object]) -> None:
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
            _shift_clocks(_DAY)
            assert Writer(own, "held", length=1).is_refused(take=LONG), "a fast clock took a lease"
            assert self._ids(own, due=True) == []
            _shift_clocks(-2 * _DAY)
            start(own, "taken")
            start(own, "renewed").renew()

        in_processes(reopen, with_wrong_clock)
        for run_id in ("taken", "renewed"):
            assert Writer(store, run_id, length=1).is_refused(take=LONG), "a slow clock lost one"


class _LikeItsBase(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class _Datetime(datetime, metaclass=_LikeItsBase):
    """The real class reads the system's clock for itself, and this one asks `time.time`."""

    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Self:
        return cls.fromtimestamp(time.time(), tz)

    @classmethod
    def utcnow(cls) -> Self:
        return cls.now(UTC).replace(tzinfo=None)


def _shift_clocks(seconds: float) -> None:
    """Move the clocks of `time` and `datetime` for good, also where they were imported by name."""
    real, real_ns = time.time, time.time_ns
    shifted: dict[int, object] = {
        id(_Datetime.__base__): _Datetime,
        id(real): lambda: real() + seconds,
        id(real_ns): lambda: real_ns() + int(seconds * 1e9),
    }
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in shifted:
                names[name] = shifted[id(value)]
