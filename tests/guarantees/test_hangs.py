"""No failure of one run stalls another. What could hang is tried in a process of its own."""

import asyncio
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import pytest

from tests.guarantees.crashes import in_process, wait_for
from tests.support import kit
from tests.support.kit import by_step, call, pending, tool
from turnwheel import open_store
from turnwheel.records.runs import ACTIVE
from turnwheel.runtime import loops

WORK = by_step(call("work"), "Done.")


async def nothing(input, ctx):
    await asyncio.sleep(0)


def test_streams_that_only_the_collector_closes(sqlite_url):
    def serve():
        agent = kit.make(WORK, tool("work", nothing), store=sqlite_url)

        def request():
            cycle = [agent.stream("Go")]
            cycle.append(cycle)
            next(cycle[0])

        gc.set_threshold(50)
        for _ in range(100):
            request()
        gc.collect()
        wait_for(lambda: len(agent.runs.list(due=True)) == 100, 20)
        assert len(agent.recover()) == 100

    assert in_process(serve) == 0


def test_a_collected_stream_keeps_the_results_in_flight_at_any_event(sqlite, ledger):
    script = by_step([call("pay", "a"), call("pay", "b"), call("clerk", input="Go")], "Done.")
    pay = ledger.tool("pay", seconds=0.01)
    clerk = kit.make(by_step(call("pay", "c"), "Paid."), pay, id="clerk").as_tool()
    agent = kit.make(script, pay, clerk, store=sqlite, max_parallel_tools=3)

    def is_swept_clean():
        agent.recover()
        return not agent.runs.list(status=ACTIVE)

    for count in (1, 4, 6, 9, 12):
        cycle = [agent.stream("Go", run_id=f"r{count}")]
        cycle.append(cycle)
        list(islice(cycle[0], count))
        del cycle
        gc.collect()
        wait_for(is_swept_clean)
        assert agent.runs.get(f"r{count}").output == "Done."
    assert ledger.effects() == dict.fromkeys("abc", 5)


@pytest.mark.parametrize("options", [{}, {"timeout": 30}, {"parallel": 2}])
def test_async_tools_that_run_other_agents_with_the_blocking_api(via, options):
    def nest():
        agent, parallel = kit.make(WORK, tool("work", nothing)), options.get("parallel", 1)
        script = by_step([call("work", f"c{n}") for n in range(parallel)], "Done.")
        for _ in range(3):

            async def work(input, ctx, inner=agent):
                return inner.run("Go").output

            nested = tool("work", work, timeout=options.get("timeout"))
            agent = kit.make(script, nested, max_parallel_tools=parallel)
        assert set(kit.results(via(agent).run("Go")).values()) == {"Done."}

    assert in_process(nest) == 0


def test_an_exit_in_a_tools_inner_task_ends_only_its_call():
    async def leave():
        sys.exit(3)

    async def work(input, ctx):
        await asyncio.create_task(leave())

    def both():
        assert pending(kit.make(WORK, tool("work", work)).run("Go")) == [("c1", "interrupted")]
        assert kit.make(WORK, tool("work", nothing)).run("Go").output == "Done."

    assert in_process(both) == 0


@pytest.mark.parametrize("threads", range(3))
def test_a_spell_with_no_new_threads_passes(sqlite_url, threads):
    """Only the first few threads can start. Afterwards leases are renewed and commits land."""

    def outlast(input, ctx):
        time.sleep(0.8)
        with closing(open_store(sqlite_url)) as store:
            return [run.id for run in kit.make([], store=store).runs.list(due=True)]

    def suffer():
        start, allowed = threading.Thread.start, iter(range(threads))

        def start_or_fail(thread):
            if next(allowed, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        tools = kit.recorder("quick", [], timeout=5), tool("work", outlast)
        agent = kit.make(
            lambda request: by_step(call(request.messages[0].content), "Done.")(request),
            *tools,
            store=sqlite_url,
            setup={"lease_seconds": 0.6},
        )
        threading.Thread.start = start_or_fail
        with suppress(RuntimeError):
            asyncio.run(agent.arun("quick"))
        threading.Thread.start = start
        done = asyncio.run(agent.arun("work", run_id="renewed"))
        assert done.output == "Done." and "renewed" not in kit.results(done)["c1"]

    assert in_process(suffer) == 0


def test_a_loop_that_closes_in_mid_commit_holds_up_no_other(sqlite_url):
    def abandon():
        agent = kit.make(lambda _: "Done.", store=sqlite_url)
        for turns in range(20):
            loop = asyncio.new_event_loop()
            abandoned = loop.create_task(agent.arun("Go"))
            for _ in range(turns):
                loop.run_until_complete(asyncio.sleep(0))
            loop.close()
            del loop, abandoned
            gc.collect(1)
            assert asyncio.run(agent.arun("Go")).output == "Done."

    assert in_process(abandon) == 0


def test_an_exit_in_a_sync_tool_stops_no_other_run_on_the_loop():
    leaves = kit.make([call("t")], tool("t", lambda input, ctx: sys.exit(2)))
    waits = kit.make([call("t"), "Done."], tool("t", lambda input, ctx: time.sleep(0.1)))

    async def both():
        return await asyncio.gather(leaves.arun("Go"), waits.arun("Go"))

    assert [each.run.status for each in asyncio.run(both())] == ["paused", "completed"]


def test_an_async_tool_may_wait_for_threads_whose_runs_have_async_tools(monkeypatch):
    async def look(input, ctx):
        return "Found."

    async def ask_all(input, ctx):
        with ThreadPoolExecutor() as pool:
            return [each.output for each in pool.map(inner.run, ["a", "b"])]

    monkeypatch.setattr(loops, "_HELD_UP_SECONDS", 0.2)
    inner = kit.make(kit.by_step(call("look"), "Done."), tool("look", look))
    outer = kit.make([call("ask_all"), "Done."], tool("ask_all", ask_all))
    assert kit.results(outer.run("Go")) == {"c1": '["Done.","Done."]'}
