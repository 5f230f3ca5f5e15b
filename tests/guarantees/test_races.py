"""Many callers at once, and one owner."""

import asyncio
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.guarantees.crashes import FORK, PATIENCE, exit_code, running
from tests.guarantees.desk import desk
from tests.guarantees.sizes import FULL
from tests.support.kit import by_step, call
from turnwheel import InvalidAnswer, RunConflict

RACERS, ROUNDS = 8, 200 if FULL else 10
SCRIPT = by_step(call("refund", "refund1"), "Done.")


def approve(agent, racer, run_id):
    """The racers come by every road: sync, async, and as an answer for a worker."""
    if racer % 4 == 0:
        asyncio.run(agent.acontinue_run(run_id, approvals=["refund1"]))
    elif racer % 4 == 1:
        agent.runs.answer(run_id, approvals=["refund1"])
        agent.recover(run_id)
    else:
        agent.continue_run(run_id, approvals=["refund1"])


def in_processes(race):
    with ExitStack() as stack:
        processes = [stack.enter_context(running(race, racer)) for racer in range(RACERS)]
        for process in processes:
            process.join()
        assert [exit_code(process) for process in processes] == [0] * RACERS


def in_threads(race):
    threads = [threading.Thread(target=race, args=(racer,)) for racer in range(RACERS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("together", [in_processes, in_threads])
def test_of_eight_racers_one_approval_wins(store, ledger, together):
    agent = desk(store, ledger, SCRIPT)
    run_ids = [agent.run("Help.").run.id for _ in range(ROUNDS)]
    barrier = FORK.Barrier(RACERS)

    def race(racer):
        for run_id in run_ids:
            barrier.wait(PATIENCE)
            try:
                approve(agent, racer, run_id)
                ledger.add(run_id, "race", "won")
            except (RunConflict, InvalidAnswer):
                ledger.add(run_id, "race", "refused")

    together(race)
    for run_id in run_ids:
        assert ledger.effects(run_id) == {"refund1": 1}
        outcomes = {name: len(each) for name, each in ledger.entries(run_id, "race").items()}
        assert outcomes == {"won": 1, "refused": RACERS - 1}
    assert Counter(run.status for run in agent.runs.list()) == {"completed": ROUNDS}


def test_eight_sweeps_at_once_drive_each_run_once(store, ledger):
    agent = desk(store, ledger, by_step(call("email", "email1"), "Done."))
    run_ids = [agent.submit("Help.").run.id for _ in range(20)]
    barrier = FORK.Barrier(RACERS)

    def sweep(racer):
        barrier.wait(PATIENCE)
        for run in asyncio.run(agent.arecover(concurrency=3)) if racer % 2 else agent.recover():
            ledger.add(run.id, "driven", run.status, racer)

    in_processes(sweep)
    for run_id in run_ids:
        assert ledger.effects(run_id) == {"email1": 1}
        assert len(ledger.entries(run_id, "driven")["completed"]) == 1


def test_eight_processes_start_runs_in_one_new_store(store_url, ledger):
    barrier = FORK.Barrier(RACERS)

    def begin(racer):
        barrier.wait(PATIENCE)
        desk(store_url, ledger, by_step(call("email", "email1"), "Done.")).run("Help.")

    in_processes(begin)
    assert ledger.effects() == {"email1": RACERS}
