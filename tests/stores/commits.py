"""Commits to hand to a store directly, and forked processes to send them from."""

import multiprocessing
from uuid import uuid4

from turnwheel import Commit, RunStatus, RunSummary


def commit(run_id, seq, *snapshots, token=None, take=None, release=False, ack=0, **fields):
    """An append by the run's usual owner. At `seq` 0 it takes the lease."""
    checkpoint = fields.pop("checkpoint", None)
    defaults = {"agent_id": "agent", "status": RunStatus.RUNNING, "needs_worker": True}
    times = {"created_at_ms": 1_800_000_000_000, "updated_at_ms": 1_800_000_000_000 + seq}
    summary = RunSummary(run_id, seq=seq + len(snapshots) - 1, **defaults | times | fields)
    token = token or _TOKENS.setdefault(run_id, uuid4().hex)
    return Commit(
        run_id, seq, snapshots, summary, token, take if seq else 600, release, ack, checkpoint
    )


_TOKENS = {}
FORK = multiprocessing.get_context("fork")


def in_processes(count, work):
    """Run `work(number)` in forked processes that start together. Returns their exit codes."""
    barrier = FORK.Barrier(count)

    def main(number):
        barrier.wait(30)
        work(number)

    processes = [FORK.Process(target=main, args=(n,), daemon=True) for n in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]
