"""Kill workers with SIGKILL at random moments, and count their effects outside the store."""

import random
import time
from contextlib import closing, suppress
from uuid import uuid4

from tests.guarantees.crashes import KILLED, start, wait_for
from tests.guarantees.desk import Ledger, audit, decide, desk, faults, see_through
from tests.soak import harness
from tests.support.kit import through_async
from turnwheel import InvalidAnswer, RunConflict, open_store

WORKERS = 2
LEASE = {"lease_seconds": 0.25}


def work(store, ledger, is_async):
    """Be the worker, the person who answers and the customer, until killed."""
    agent = desk(store, ledger, seconds=0.001, setup=LEASE)
    agent = through_async(agent) if is_async else agent
    while True:
        agent.recover(limit=2, on_event=ledger.witness)
        for run in agent.runs.list(status="paused", limit=2):
            with suppress(RunConflict, InvalidAnswer):  # the other worker came first
                if (paused := agent.runs.get(run.id)).run.pause:
                    agent.continue_run(paused, **decide(ledger, paused), on_event=ledger.witness)
        ledger.add(agent.submit("Help.", run_id=uuid4().hex).run.id, "submitted")


def soak(url, folder, kills, seed=0):
    chance, ledger = random.Random(seed), Ledger(folder)
    longest = 0.1 if url.startswith("sqlite") else 0.2  # a server takes longer to connect to
    with closing(open_store(url)) as store:
        agent = desk(store, ledger)
        see_through(agent, ledger, agent.submit("Help.").run.id)  # workers inherit the imports
        workers = [start(work, store, ledger, n % 2) for n in range(WORKERS)]
        try:
            for _ in range(kills):
                time.sleep(chance.uniform(0, longest))
                victim = workers.pop(chance.randrange(WORKERS))
                victim.kill()
                victim.join()
                assert victim.exitcode == KILLED, "a worker died by itself"
                workers.append(start(work, store, ledger, chance.random() < 0.5))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        return {"kills": kills, **finish(agent, ledger)}


def finish(agent, ledger):
    time.sleep(LEASE["lease_seconds"])
    unlucky = agent.runs.list(status="failed")
    for run in unlucky:  # killed four times in a row, with no progress between
        assert agent.runs.get(run.id).run.stop_reason == "max_recoveries:3"
        agent.continue_run(run.id)
    for run in agent.runs.list():
        wait_for(lambda id=run.id: see_through(agent, ledger, id).run.status == "completed", 5)
    run_ids = {*ledger.run_ids(), *(run.id for run in agent.runs.list())}
    figures = audit(agent.runs, ledger, run_ids)
    return {"runs": len(run_ids), "continued after max_recoveries": len(unlucky), **figures}


def problems(figures):
    return faults(figures) or figures["runs"] - figures["completed"]


if __name__ == "__main__":
    parser = harness.parser(__doc__, kills=1000, seed=0)
    parser.add_argument("--store", choices=["sqlite", "postgres", "redis"], default="sqlite")
    options = parser.parse_args()

    def main(folder):
        with harness.new_store(options.store, folder) as url:
            return soak(url, folder, options.kills, options.seed)

    harness.report(main, problems)
