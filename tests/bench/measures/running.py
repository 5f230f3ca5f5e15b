"""Measures of driving runs."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

from tests.bench.measures import mean_seconds, new_id, timed, warmed_up
from tests.bench.work import require


def steps(job):
    contender = warmed_up(job)

    def sample():
        seconds = mean_seconds(contender.drive, contender.check, lambda: [new_id()])
        work = contender.work
        return {"step": seconds / work.total_steps, "call": seconds / work.total_calls}

    return sample


def crowd(job):
    """Many async runs at once. Memory is the resident set, so only a first sample shows it."""
    contender = warmed_up(job)
    work = contender.work

    async def run():
        contender.check(await contender.arun(new_id()))

    async def run_all():
        await asyncio.gather(*(run() for _ in range(work.runs)))

    def sample():
        idle = resident_bytes("VmRSS")
        seconds, _ = timed(contender.loop.run_until_complete, run_all())
        peak = resident_bytes("VmHWM")
        return {"rate": work.runs * work.steps / seconds, "peak": peak, "growth": peak - idle}

    return sample


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def start_up(job):
    _in_new_process(job, "run", new_id())  # compiles the modules and creates the database
    return lambda: {"process": _in_new_process(job, "run", new_id())}


def resume(job):
    """One process runs up to the approval and exits. The next one is timed."""

    def sample():
        _in_new_process(job, "pause", run_id := new_id())
        return {"process": _in_new_process(job, "approve", run_id)}

    sample()
    return sample


def _in_new_process(job, action, run_id):
    command = [sys.executable, "-m", "tests.bench.once", json.dumps(job), action, run_id]
    seconds, status = timed(lambda: subprocess.call(command, stdout=sys.stderr))
    require(status == 0, f"the process that was to {action} ended with status {status}")
    return seconds
