"""Leases in real time: a blocked owner keeps its run, and a frozen one loses it."""

import asyncio
import os
import signal
import threading
import time

import pytest

from tests.guarantees.crashes import FORK, PATIENCE, exit_code, running, wait_for
from tests.guarantees.desk import desk
from tests.guarantees.sizes import spread
from tests.support import kit
from tests.support.kit import by_step, call, pending
from turnwheel import Budget, RunConflict, ToolOutput

LEASE = 0.9
SHORT = {"lease_seconds": 0.2}


def freeze(*_):
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)


def until_frozen(process):
    os.waitpid(process.pid, os.WUNTRACED)


@spread()
def test_a_lease_outlasts_a_long_block(store, ledger, via):
    entered, go_on = FORK.Semaphore(0), FORK.Event()

    def block(*_):
        entered.release()
        go_on.wait(PATIENCE)
        return "Done."

    def make(script):
        tool = ledger.tool("email", then=block)
        return via(kit.make(script, tool, store=store, setup={"lease_seconds": LEASE}))

    in_tool, in_model = make(by_step(call("email"), "Done.")), make(block)
    with (
        running(lambda: in_tool.run("Help.", run_id="tool")) as first,
        running(lambda: in_model.run("Help.", run_id="model")) as second,
    ):
        assert entered.acquire(timeout=PATIENCE) and entered.acquire(timeout=PATIENCE)
        time.sleep(2 * LEASE)
        assert in_tool.runs.list(due=True) == []
        for run_id in ("tool", "model"):
            assert in_tool.recover(run_id) == []
            with pytest.raises(RunConflict, match="another owner"):
                in_tool.continue_run(run_id)
        go_on.set()
        assert (exit_code(first), exit_code(second)) == (0, 0)
    assert ledger.effects() == {"c1": 1}


def test_a_hundred_waiting_runs_keep_their_leases_with_no_thread_each(sqlite):
    async def main():
        go_on, waiting = asyncio.Event(), []

        async def wait(input, ctx):
            waiting.append(ctx.run_id)
            await go_on.wait()

        tool, script = kit.Tool("wait", "", kit.ANY_OBJECT, wait), by_step(call("wait"), "Done.")
        agent = kit.make(script, tool, store=sqlite, setup={"lease_seconds": 2})
        tasks = [asyncio.create_task(agent.arun("Help.")) for _ in range(100)]
        while len(waiting) < 100:
            await asyncio.sleep(0.01)
        await asyncio.sleep(2.5)
        assert agent.runs.list(due=True) == []
        assert threading.active_count() < 10
        go_on.set()
        assert {result.output for result in await asyncio.gather(*tasks)} == {"Done."}

    with running(lambda: asyncio.run(main())) as process:  # a process with no other threads
        assert exit_code(process) == 0


@spread(frozen_in=["the tool", "the model", "its marked call"])
def test_a_frozen_owner_wakes_to_commit_nothing(store, ledger, via, frozen_in):
    script = by_step([call("email", "email1"), call("email", "email2")], "Done.")

    def own():
        def model(request):
            if frozen_in == "the model":
                freeze()
            return script(request)

        def on_event(event):
            if frozen_in == "its marked call" and event.event_type == "tool.started":
                freeze()

        tool = ledger.tool("email", then=freeze if frozen_in == "the tool" else None)
        with pytest.raises(RunConflict):
            agent = via(kit.make(model, tool, store=store, setup=SHORT))
            agent.run("Help.", run_id="run", on_event=on_event)

    agent = via(desk(store, ledger, script))
    with running(own) as owner:
        until_frozen(owner)
        wait_for(agent.recover)
        result = agent.runs.get("run")
        if frozen_in != "the model":
            assert pending(result) == [("email1", "interrupted")]
            result = agent.continue_run(result, tool_outputs=[ToolOutput("email1", "Sent.")])
        os.kill(owner.pid, signal.SIGCONT)
        assert exit_code(owner) == 0
    assert result.output == "Done."
    assert agent.runs.get("run") == result
    assert ledger.effects() == {"email1": 1, "email2": 1}


def test_a_frozen_parent_commits_nothing_to_its_child(sqlite, ledger, via):
    def make(**setup):
        child = desk("memory:", ledger, by_step(call("refund", "refund1"), "Done."), id="child")
        script = by_step(call("child", "down", input="Refund it."), "Done.")
        return via(kit.make(script, child.as_tool(), store=sqlite, setup=setup))

    def own():
        def on_event(event):
            if event.event_type == "tool.started" and event.run_id == "run":
                freeze()

        with pytest.raises(RunConflict):
            make(**SHORT).continue_run("run", approvals=["down/refund1"], on_event=on_event)

    agent = make()
    agent.run("Help.", run_id="run")
    with running(own) as owner:
        until_frozen(owner)
        wait_for(lambda: agent.runs.list(due=True))
        agent.continue_run("run", budget=Budget(tokens=0))  # takes over, and stops at once
        before = agent.runs.list()
        os.kill(owner.pid, signal.SIGCONT)
        assert exit_code(owner) == 0
    assert agent.runs.list() == before
    assert not ledger.effects()
