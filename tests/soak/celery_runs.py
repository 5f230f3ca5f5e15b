"""Runs with approvals on Postgres and Celery, with workers killed and one database restart."""

import random
import threading
import time
from contextlib import contextmanager, suppress

from tests.celery.site import Site
from tests.guarantees.crashes import wait_for
from tests.guarantees.desk import audit, decide, faults
from tests.soak import harness
from tests.support.servers import Postgres, Redis
from turnwheel import RunConflict

PROCESSES, OPEN_AT_ONCE = 4, 40
STALLED_SECONDS = 90


@contextmanager
def killing(site, pool, seed):
    """Kill a pool process about twice a second. Yields the list of the dead."""
    chance, done, dead = random.Random(seed), threading.Event(), []

    def kill():
        while not done.wait(chance.uniform(0, 1)):
            if alive := pool():
                dead.append(chance.choice(alive))
                site.kill(dead[-1])

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield dead
    finally:
        done.set()
        killer.join()


def tend(site, open_runs, run_id):
    """Approve what waits. Drop a run that is over, or that needs a real decision."""
    result = site.runs.get(run_id)
    pause = result.run.pause
    if pause and pause.kind != "interrupted":
        with suppress(RunConflict):
            site.runs.answer(result, **decide(site.ledger, result))
    elif pause or result.run.status in ("completed", "failed"):
        open_runs.remove(run_id)


def soak(postgres, broker_url, folder, runs, seed=0):
    timing = {"sweep_seconds": 1, "lease_seconds": 2, "seconds": 0.005}
    waiting, open_runs = [f"run-{n}" for n in range(runs)], set()
    run_ids, restarts, left, moved_at = list(waiting), 0, runs, time.monotonic()
    with (
        Site(postgres.new_database(), broker_url, folder, **timing) as site,
        site.worker(PROCESSES, beat=True) as pool,
    ):
        wait_for(lambda: len(pool()) == PROCESSES)
        with killing(site, pool, seed) as dead:
            while (waiting or open_runs) and time.monotonic() < moved_at + STALLED_SECONDS:
                while waiting and len(open_runs) < OPEN_AT_ONCE:
                    open_runs.add(site.agent.submit("Help.", run_id=waiting.pop()).run.id)
                if not restarts and left <= runs // 2:
                    postgres.restart()
                    restarts += 1
                time.sleep(0.1)
                for run in site.runs.list(status=["paused", "completed", "failed"]):
                    if run.id in open_runs:
                        tend(site, open_runs, run.id)
                if left > (left := len(waiting) + len(open_runs)):
                    moved_at = time.monotonic()
        figures = audit(site.runs, site.ledger, run_ids)
    return {"runs": runs, "kills": len(dead), "database restarts": restarts, **figures}


def problems(figures):
    ended = figures.get("completed", 0) + figures.get("paused as interrupted", 0)
    if figures.get("paused as interrupted", 0) > figures["runs"] / 1000:
        return "more than 1 run in 1,000 needs a person"
    return faults(figures) or (ended < figures["runs"] and "runs that did not end")


if __name__ == "__main__":
    options = harness.parser(__doc__, runs=1000, seed=0).parse_args()

    def main(folder):
        with Postgres() as postgres, Redis() as broker:
            return soak(postgres, broker.url(), folder, options.runs, options.seed)

    harness.report(main, problems)
