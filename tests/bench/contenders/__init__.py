"""One adapter for each library. Only a contender's own process imports its adapter."""

import sys
from functools import cached_property
from importlib import import_module

from tests.bench.work import Work

POOL_SIZE = 10  # connections to PostgreSQL, as many as Turnwheel's default

# Packages that a contender does not need, but would import because they are installed here.
# httpx loads its command line if it finds click and Pygments, and sqlite-utils loads NumPy's types.
# The price table comes with Pydantic AI, and is an extra for Turnwheel.
HIDDEN = {
    "burr": ("langchain_core", "pydantic"),
    "langchain": ("click",),
    "langgraph": ("click",),
    "phaseo": ("click",),
    "turnwheel": ("genai_prices", "numpy", "pandas", "pygments"),
}


class Contender:
    """A library, set up for one shape of work.

    An adapter gives `open`, `read(outcome)` for a `Transcript`, and those of these that its rows
    use. Each takes a run's id and returns the library's own outcome:

    - `run`, `arun`, `stream` (which adds text deltas to `heard`) and `follow_up`;
    - `saved`, which reads the run back from the store. A library that saves nothing lacks it.

    Warming up swaps `work` for a shorter one, so adapters read it on each use.
    """

    def __init__(self, work, database, base_url):
        self.work, self.database, self.base_url = work, database, base_url
        self.context = work.context()
        self.heard = []

    @cached_property
    def loop(self):
        import asyncio

        return asyncio.new_event_loop()

    def drive(self, run_id):
        """Do the work once."""
        if self.work.streamed:
            return self.stream(run_id)
        if self.work.asynchronous:
            return self.loop.run_until_complete(self.arun(run_id))
        outcome = self.run(run_id)
        for _ in range(self.work.turns - 1):
            outcome = self.follow_up(run_id)
        return outcome

    def check(self, outcome):
        self.work.check(self.read(outcome))
        if self.work.streamed:
            self.work.check_stream(self.heard)
            self.heard.clear()

    async def wait_for_model(self):
        await _sleep(self.work.latency)

    async def alookup(self, n, context=None):
        await _sleep(self.work.lookup_latency)
        return self.work.lookup(n, context)

    def forget(self):
        """Drop whatever is kept in memory between the turns of a conversation."""

    def close(self):
        """Close the store."""


async def _sleep(seconds):
    if seconds:
        import asyncio

        await asyncio.sleep(seconds)


def open_contender(job):
    """The contender that a job names, ready to run."""
    sys.modules.update(dict.fromkeys(HIDDEN.get(job["adapter"], ())))
    adapter = import_module(f"{__name__}.{job['adapter']}").Adapter
    contender = adapter(Work(*job["work"]), job["database"], job["base_url"])
    contender.open(**job["options"])
    return contender
