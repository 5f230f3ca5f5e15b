import asyncio
import os
import signal
import threading
from contextlib import contextmanager

import pytest

from tests.guarantees.crashes import FORK, exit_code, running, wait_for
from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call
from turnwheel import ConfigError, Sleep, Tool
from turnwheel.services import workers


def script(request):
    first, last = request.messages[0].content, request.messages[-1]
    return call(first) if last.role == "user" and first != "quick" else "Done."


@contextmanager
def working(agent, **options):
    stop = threading.Event()
    thread = threading.Thread(target=agent.work, kwargs={"stop": stop, **options})
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status(agent, run_id):
    return agent.runs.get(run_id).run.status


def test_a_slow_run_holds_up_no_other_and_timers_wake(store_url):
    release = threading.Event()
    slow = Tool("slow", "", ANY_OBJECT, lambda input, ctx: release.wait(30))
    nap = Tool("nap", "", ANY_OBJECT, lambda input, ctx: Sleep(0.05))
    with kit.make(script, slow, nap, store=store_url) as agent, working(agent, concurrency=2):
        for name in ("slow", "quick", "nap"):
            agent.submit(name, run_id=name)
        wait_for(lambda: status(agent, "quick") == status(agent, "nap") == "completed")
        assert status(agent, "slow") == "awaiting_tools"
        release.set()
        wait_for(lambda: status(agent, "slow") == "completed")


def test_runs_start_oldest_first_and_a_broken_one_is_passed_over(caplog):
    order = []

    def deps(run):
        order.append(run.id)
        assert run.id != "b"

    agent = kit.make(script, setup={"deps": deps})
    for id in "abcd":
        agent.submit("quick", run_id=id)
    with working(agent, concurrency=1):
        wait_for(lambda: status(agent, "d") == "completed")
    assert order == list("abcd") and "'b' could not be driven" in caplog.text


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_another_process_wakes_a_worker_with_no_poll(request, monkeypatch, kind):
    monkeypatch.setattr(workers, "_POLL_SECONDS_WHEN_TOLD", 600)
    url = request.getfixturevalue(f"{kind}_url")
    with kit.make(script, store=url) as agent, running(lambda: kit.make(script, store=url).work()):
        for id in "abc":
            agent.submit("quick", run_id=id)
            wait_for(lambda id=id: status(agent, id) == "completed", 20)


@pytest.mark.parametrize("grace", [30, 0.05])
def test_sigterm_lets_calls_finish_starts_nothing_and_frees_leases(sqlite_url, grace):
    started, release, second = FORK.Event(), FORK.Event(), FORK.Event()

    def build():
        def slow(input, ctx):
            started.set()
            return release.wait(30)

        tools = (
            Tool("slow", "", ANY_OBJECT, slow),
            Tool("b", "", ANY_OBJECT, lambda *_: second.set()),
        )
        return kit.make(by_step([call("slow"), call("b", "c2")], "Done."), *tools, store=sqlite_url)

    agent = build()
    agent.submit("Go.", run_id="r")
    with running(lambda: build().work(grace_seconds=grace)) as process:
        assert started.wait(30)
        os.kill(process.pid, signal.SIGTERM)
        if grace > 1:
            process.join(0.3)
            release.set()
        assert exit_code(process) == 0
    assert not second.is_set() and [run.id for run in agent.runs.list(due=True)] == ["r"]
    result = agent.continue_run("r")
    assert result.output == "Done." if grace > 1 else result.run.pause.kind == "interrupted"


def test_cancelling_awork_is_as_gentle():
    async def main():
        started = asyncio.Event()

        async def slow(input, ctx):
            started.set()
            await asyncio.sleep(0.05)
            return "Finished."

        agent = kit.make(script, Tool("slow", "", ANY_OBJECT, slow))
        task = asyncio.create_task(agent.awork())
        await agent.asubmit("slow", run_id="r")
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return agent.runs.get("r")

    assert kit.results(asyncio.run(main())) == {"c1": "Finished."}


def test_bad_options_are_refused():
    with pytest.raises(ConfigError, match="concurrency"):
        kit.make([]).work(concurrency=0)
    with pytest.raises(TypeError, match=r"work\(\) has no argument 'workers'"):
        kit.make([]).work(workers=2)
    with pytest.raises(ConfigError, match="stop must be an event"):
        kit.make([]).work(stop=lambda: True)

    async def in_a_loop():
        kit.make([]).work()

    with pytest.raises(ConfigError, match="awork"):
        asyncio.run(in_a_loop())
