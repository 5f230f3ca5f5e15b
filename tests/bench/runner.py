"""Runs rows: a process for each trial, sampled in turn, so that noise hits all of them alike."""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from select import select
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter

from tests.bench.table import Result

ROOT = Path(__file__).parents[2]
TRIAL_SECONDS = 3  # a trial that has been sampled for this long gets no further round
REPLY_SECONDS = 180

# Nothing else is inherited, so no key, proxy or tracing endpoint reaches a contender.
ENVIRONMENT = {
    **{name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ},
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


@contextmanager
def child(module, *args):
    """A process that answers in lines of JSON. On exit it is killed, with its own children."""
    command = [sys.executable, "-m", f"tests.bench.{module}", *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def reply(process):
    """The process's next answer, or `None` if it ended or hangs."""
    ready, _, _ = select([process.stdout], [], [], REPLY_SECONDS)
    return json.loads((ready and process.stdout.readline()) or "null")


class Runner(ExitStack):
    """Starts the servers when a row first needs them, and stops them on exit."""

    @cached_property
    def model_url(self):
        return reply(self.enter_context(child("server")))

    @cached_property
    def postgres(self):
        from tests.support.servers import Postgres

        return self.enter_context(Postgres())

    @cached_property
    def redis(self):
        from tests.support.servers import Redis

        return self.enter_context(Redis())

    def run(self, rows):
        """Yield a result for each row. Rows that share Turnwheel's trial are sampled together."""
        groups = {}
        for row in rows:
            groups.setdefault(row.ours.trial, []).append(row)
        for group in groups.values():
            trials = list(dict.fromkeys(figure.trial for row in group for figure in row.figures))
            try:
                samples = self._sample(trials, min(row.rounds for row in group))
            except Exception:  # A server that fails must not cost the other rows their results.
                traceback.print_exc()
                samples = {}
            for row in group:
                values = {
                    figure: median(sample[figure.key] for sample in samples[figure.trial])
                    for figure in row.figures
                    if figure.trial in samples
                }
                yield Result(row, values)

    def _sample(self, trials, rounds):
        """Each trial's samples. A trial that fails at any point has none."""
        with ExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(prefix="turnwheel-bench-"))
            workers = {trial: self._start(trial, folder, stack) for trial in trials}
            samples = {trial: [] for trial in trials if reply(workers[trial])}
            spent = dict.fromkeys(trials, 0)
            for _ in range(rounds):
                for trial in [each for each in samples if spent[each] < TRIAL_SECONDS]:
                    start = perf_counter()
                    workers[trial].stdin.write(b"\n")
                    if sample := reply(workers[trial]):
                        samples[trial].append(sample)
                    else:
                        del samples[trial]
                    spent[trial] += perf_counter() - start
            return samples

    def _start(self, trial, folder, stack):
        return stack.enter_context(child("worker", self._job(trial, folder, stack)))

    def _job(self, trial, folder, stack):
        work, database, base_url = trial.work, f"{mkdtemp(dir=folder)}/runs.db", None
        if work.store == "postgres":
            database = self.postgres.new_database()
            stack.callback(self.postgres.drop_database, database)
        if work.store == "redis":
            database = self.redis.new_database()
        if work.http:
            base_url = f"{self.model_url}/{'streamed' if work.streamed else 'plain'}/v1"
        job = {"adapter": trial.setup.adapter, "options": dict(trial.setup.options), "work": work}
        return json.dumps(
            job | {"measure": trial.measure, "database": database, "base_url": base_url}
        )
