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
        return {
            "run": seconds,
            "step": seconds / work.total_steps,
            "call": seconds / work.total_calls,
        }

    return sample


def crowd(job):
    """Many async runs at once. Memory is the peak of the resident set."""
    contender = warmed_up(job)
    work = contender.work

    async def run():
        contender.check(await contender.arun(new_id()))

    async def run_all():
        await asyncio.gather(*(run() for _ in range(work.runs)))

    def sample():
        seconds, _ = timed(contender.loop.run_until_complete, run_all())
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]
        return {"rate": work.runs * work.steps / seconds, "peak": int(peak) * 1024}

    return sample


def start_up(job):
    def sample():
        command = [sys.executable, "-m", "tests.bench.once", json.dumps(job), new_id()]
        seconds, status = timed(lambda: subprocess.call(command, stdout=sys.stderr))
        require(status == 0, f"the process ended with status {status}")
        return {"process": seconds}

    sample()  # This compiles the modules.
    return sample
