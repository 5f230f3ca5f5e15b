"""Submit a batch, kill its worker midway, cut off the provider, and finish through `recover`."""

import asyncio
import gc
import resource
import time
from collections import Counter
from contextlib import closing

from tests.guarantees.crashes import FORK, KILLED, kill_self, running
from tests.guarantees.desk import Ledger, audit, faults, see_through
from tests.soak import harness
from tests.support.kit import by_step, call, reply
from turnwheel import AgentDefinition, ModelError, create_agent, open_store
from turnwheel.kernel.state import RunState

CONCURRENCY, LEASE_SECONDS = 16, 1
DOCUMENT = "All work and no play. " * 1000  # so that a sweep which kept its runs would show
SCRIPT = by_step(reply(call("lookup", "lookup1"), call("email", "email1")), reply("Done."))


class Provider:
    """Kills the first worker a third of the way in, and later fails for a while."""

    def __init__(self, runs):
        self.runs = runs
        self.requests, self.most_held = FORK.RawValue("i"), FORK.RawValue("i")

    def generate(self, request):
        self.requests.value += 1
        number = self.requests.value
        if number == 2 * self.runs // 3:
            kill_self()
        if number % (self.runs // 4) == 0:
            gc.collect()
            held = sum(type(each) is RunState for each in gc.get_objects())
            self.most_held.value = max(self.most_held.value, held)
        if self.runs < number < 2 * self.runs:
            raise ModelError("The provider is down.", kind="server", status=503)
        return SCRIPT(request)

    async def agenerate(self, request):
        await asyncio.sleep(0.002)
        return self.generate(request)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def sweep(agent, ledger, growth, **options):
    def work():
        gc.freeze()  # what the parent left is no part of the sweep
        before = peak_mb()
        asyncio.run(agent.arecover(concurrency=CONCURRENCY, on_event=ledger.witness, **options))
        growth.value = max(growth.value, peak_mb() - before)

    with running(work) as worker:
        worker.join()
        return worker.exitcode


def soak(url, folder, runs):
    ledger, provider, growth = Ledger(folder), Provider(runs), FORK.RawValue("i")
    tools = [ledger.tool("lookup", idempotent=True), ledger.tool("email")]
    definition = AgentDefinition("batch", "test/model", tools=tools, retry_backoff=0)
    with closing(open_store(url)) as store:
        agent = create_agent(definition, store=store, client=provider, lease_seconds=LEASE_SECONDS)
        run_ids = [agent.submit(DOCUMENT, run_id=f"run-{n}").run.id for n in range(runs)]
        assert sweep(agent, ledger, growth) == KILLED
        done_at_kill = len(agent.runs.list(status="completed"))
        time.sleep(LEASE_SECONDS)
        assert sweep(agent, ledger, growth) == 0
        failed = len(agent.runs.list(status="failed"))
        assert sweep(agent, ledger, growth, retry_failed=True) == 0
        ends = Counter(run.status for run in agent.runs.scan())
        for run in agent.runs.list(status="paused"):
            see_through(agent, ledger, run.id)
        return {
            "runs": runs,
            "completed before the kill": done_at_kill,
            "failed in the outage": failed,
            "completed by recover alone": ends["completed"],
            "most runs in memory": provider.most_held.value,
            "worker's growth, MB": growth.value,
            **audit(agent.runs, ledger, run_ids),
        }


def problems(figures):
    unbounded = figures["most runs in memory"] > 2 * CONCURRENCY
    unfinished = figures["runs"] - figures["completed"]
    return faults(figures) or (unbounded and "memory") or (unfinished and "unfinished runs")


if __name__ == "__main__":
    parser = harness.parser(__doc__, runs=5000)
    parser.add_argument("--store", choices=["sqlite", "postgres", "redis"], default="sqlite")
    options = parser.parse_args()

    def main(folder):
        with harness.new_store(options.store, folder) as url:
            return soak(url, folder, options.runs)

    harness.report(main, problems)
