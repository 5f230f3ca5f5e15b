"""One adapter for each library. Only a contender's own process imports its adapter."""

import sys
from functools import cached_property
from importlib import import_module

from tests.bench.work import Work

KEY = bytes(range(32))
POOL_SIZE = 10  # connections to PostgreSQL, as many as Turnwheel's default

# Packages that a contender does not need, but would import because they are installed here.
# httpx loads its command line if it finds click, and sqlite-utils loads NumPy's types.
HIDDEN = {
    "burr": ("langchain_core", "pydantic"),
    "langchain": ("click",),
    "langgraph": ("click",),
    "phaseo": ("click",),
    "turnwheel": ("numpy", "pandas"),
}


class Contender:
    """A library, set up for one shape of work.

    An adapter gives `open`, `read(outcome)` for a `Transcript`, and those of these that its rows
    use. Each takes a run's id and returns the library's own outcome:

    - `run`, `arun`, `stream` (which adds text deltas to `heard`) and `follow_up`;
    - `pause`, which runs up to the gated call, and `approve`, which finishes;
    - `saved`, which reads the run back from the store, at its end or at a snapshot.

    The rows on stored runs also use `history`, `search`, `snapshots`, which names each of a run's
    snapshots, and `glance`, which says whether the run had finished at one and gives its last text.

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
        if self.work.latency:
            import asyncio

            await asyncio.sleep(self.work.latency)

    def trimmed(self, messages):
        """What a peer keeps of its messages, in a row with a window."""
        return messages[-self.work.window :] if self.work.window else messages

    def close(self):
        """Close the store."""


def open_contender(job):
    """The contender that a job names, ready to run."""
    sys.modules.update(dict.fromkeys(HIDDEN.get(job["adapter"], ())))
    adapter = import_module(f"{__name__}.{job['adapter']}").Adapter
    contender = adapter(Work(*job["work"]), job["database"], job["base_url"])
    contender.open(**job["options"])
    return contender
