"""Cancels from another process, Ctrl-C, cancelled tasks and a failing store."""

import asyncio
import itertools
import os
import signal
import sqlite3
import time

import anyio
import pytest

from tests.guarantees.crashes import (
    FORK,
    KILLED,
    PATIENCE,
    Mortal,
    exit_code,
    in_process,
    running,
    wait_for,
)
from tests.guarantees.desk import audit, decide, desk, faults, see_through
from tests.guarantees.sizes import spread
from tests.support import kit
from tests.support.kit import by_step, call, pending, results
from turnwheel import ModelError, RunConflict, Sleep, StoreError, open_runs, open_store

TWO_EMAILS = by_step([call("email", "email1"), call("email", "email2")], "Done.")


class Stall:
    """An agent that stands still in its first model request or call until it may go on."""

    def __init__(self, store, ledger, where):
        self.entered, self.go_on = FORK.Event(), FORK.Event()

        def stall(*_):
            self.entered.set()
            self.go_on.wait(PATIENCE)

        def model(request):
            if where == "backoff":
                self.entered.set()
                raise ModelError("Busy.", retry_after=100)
            if where == "model":
                stall()
            return TWO_EMAILS(request)

        tool = ledger.tool("email", then=stall if where == "tool" else None)
        self.agent = kit.make(model, tool, store=store)


@spread(where=["model", "backoff", "tool"])
def test_a_live_owner_ends_a_cancelled_run(store, store_url, ledger, via, where):
    stall = Stall(store, ledger, where)
    with running(lambda: via(stall.agent).run("Help.", run_id="run")) as owner:
        assert stall.entered.wait(PATIENCE)
        with open_runs(store_url) as runs:
            runs.cancel("run")
        stall.go_on.set()
        assert exit_code(owner) == 0
    result = stall.agent.runs.get("run")
    assert (result.run.status, result.run.stop_reason) == ("failed", "cancelled")
    assert ledger.effects() == ({"email1": 1} if where == "tool" else {})
    if where == "tool":
        assert [results(result)["email1"]] == ledger.entries("run", "effect")["email1"]
        assert "Not run" in results(result)["email2"]


def test_with_no_owner_the_canceller_ends_a_run_in_any_open_state(store, ledger):
    agent = desk(store, ledger, TWO_EMAILS, max_parallel_tools=1)
    agent.submit("Help.", run_id="running")
    desk(store, ledger, by_step(call("refund"))).run("Help.", run_id="paused")
    for status, moment in (("awaiting_model", 1), ("awaiting_tools", 3)):
        doomed = desk(Mortal(store, moment), ledger, TWO_EMAILS, max_parallel_tools=1)
        assert in_process(lambda: doomed.run("Help.", run_id=status)) == KILLED  # noqa: B023
    for run in agent.runs.list():
        assert run.status == run.id
        assert in_process(agent.runs.cancel, run.id) == 0
        assert agent.runs.get(run.id).run.stop_reason == "cancelled"
        with pytest.raises(RunConflict, match="cancelled"):
            agent.continue_run(run.id)
    assert (agent.recover(retry_failed=True), ledger.effects()) == ([], {})
    assert pending(agent.follow_up("awaiting_tools", "Go on.")) == [("email1", "interrupted")]


def test_a_cancel_outlives_the_owner_that_it_was_left_for(sqlite, ledger, via):
    mortal = Mortal(sqlite)

    def cancel_and_die(ctx):
        open_runs(sqlite).cancel(ctx.run_id)
        mortal.crash()

    tool = ledger.tool("email", then=cancel_and_die, idempotent=True)
    doomed = via(kit.make(TWO_EMAILS, tool, store=mortal))
    assert in_process(lambda: doomed.run("Help.", run_id="run")) == KILLED
    agent = via(kit.make(TWO_EMAILS, ledger.tool("email", idempotent=True), store=sqlite))
    agent.recover()
    assert agent.runs.get("run").run.stop_reason == "cancelled"
    assert ledger.effects() == {"email1": 1}


@spread(ending=["completes", "pauses", "sleeps"], waiting=["message", "cancel"])
def test_a_worker_finds_what_waited_as_an_owner_ended_and_died(store, via, ending, waiting):
    class DiesAsItEnds(Mortal):
        def append(self, commit):
            if commit.release:
                runs = open_runs(store)
                runs.send("run", "And then?") if waiting == "message" else runs.cancel("run")
                super().append(commit)
                self.crash()
            return super().append(commit)

    first = {"completes": "Done.", "pauses": call("refund"), "sleeps": call("nap")}[ending]
    tools = [
        kit.recorder("refund", [], require_approval=True),
        kit.recorder("nap", [], Sleep(3600)),
    ]
    doomed = via(kit.make(by_step(first), *tools, store=DiesAsItEnds(store)))
    assert in_process(lambda: doomed.run("Help.", run_id="run")) == KILLED
    agent = via(kit.make(by_step(first, "Nothing."), *tools, store=store))
    agent.recover()
    result = agent.runs.get("run")
    if ending == "completes":
        assert result.output == ("Nothing." if waiting == "message" else "Done.")
    elif waiting == "cancel":
        assert result.run.stop_reason == "cancelled"
    else:
        assert result.run.pause.waiting_messages
        assert (agent.runs.list()[0].wake_at_ms is not None) == (ending == "sleeps")
    assert agent.runs.list(due=True) == []


def assert_continues_at_once(store, ledger, where):
    agent = desk(store, ledger, TWO_EMAILS)
    result = agent.continue_run("run")  # a lease that was still held would be a RunConflict
    if where == "tool":
        assert pending(result) == [("email1", "interrupted")]
    assert see_through(agent, ledger, "run").output == "Done."
    assert ledger.effects() == {"email1": 1, "email2": 1}


@pytest.mark.parametrize("where", ["backoff", "tool"])
def test_ctrl_c_frees_the_lease_and_leaves_a_continuable_run(sqlite, ledger, via, where):
    stall = Stall(sqlite, ledger, where)

    def own():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            via(stall.agent).run("Help.", run_id="run")

    with running(own) as owner:
        assert stall.entered.wait(PATIENCE)
        os.kill(owner.pid, signal.SIGINT)
        assert exit_code(owner) == 0
    assert_continues_at_once(sqlite, ledger, where)


def test_ctrl_c_stops_parallel_sub_agents(sqlite, ledger, via):
    go_on = FORK.Event()
    tool = ledger.tool("email", then=lambda ctx: go_on.wait(PATIENCE))
    child = kit.make(TWO_EMAILS, tool, id="child").as_tool()
    script = by_step([call("child", id, input="Go.") for id in "ab"], "Done.")
    agent = via(kit.make(script, child, store=sqlite, max_parallel_tools=2))

    def own():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            agent.run("Help.")
        go_on.set()
        time.sleep(0.3)  # the process lives on, as a notebook does

    with running(own) as owner:
        wait_for(lambda: ledger.effects() == {"email1": 2})
        os.kill(owner.pid, signal.SIGINT)
        assert exit_code(owner) == 0
    assert ledger.effects() == {"email1": 2}


async def cancel_task(drive, entered):
    task = asyncio.create_task(drive())
    await asyncio.to_thread(entered.wait, PATIENCE)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_scope(drive, entered):
    """Web frameworks on anyio cancel again at every await."""
    async with anyio.create_task_group() as group:
        group.start_soon(drive)
        await asyncio.to_thread(entered.wait, PATIENCE)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [cancel_task, cancel_scope])
@pytest.mark.parametrize("where", ["backoff", "tool"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_cancelled_task_frees_the_lease(sqlite, ledger, cancel, where, streamed):
    stall = Stall(sqlite, ledger, where)

    async def drive():
        if not streamed:
            await stall.agent.arun("Help.", run_id="run")
        async for _ in stall.agent.astream("Help.", run_id="run"):
            pass

    asyncio.run(cancel(drive, stall.entered))
    stall.go_on.set()
    assert_continues_at_once(sqlite, ledger, where)


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_store_failure_comes_before_any_further_effect(ledger, via, parallel):
    def fail():
        raise OSError("No space left on device")

    store, brief = open_store("memory:"), {"lease_seconds": 0.03}
    agent = via(desk(store, ledger))
    for moment in itertools.count():
        failing, run_id = Mortal(store, moment, fail), f"run-{moment}"
        doomed = via(desk(failing, ledger, max_parallel_tools=parallel, setup=brief))
        try:
            paused = doomed.run("Help.", run_id=run_id)
            doomed.continue_run(paused, **decide(ledger, paused))
            break
        except StoreError as error:
            assert "No space left" in error.message
        time.sleep(0.01 * (parallel > 1))  # for calls that were dispatched already
        agent.submit("Help.", run_id=run_id)
        history = agent.runs.history(run_id)
        marked = {each.details["call_id"] for each in history if each.trigger == "start_call"}
        assert ledger.effects(run_id).keys() <= marked
        assert len(doomed.client.requests) <= sum(each.trigger == "request" for each in history)
        assert see_through(agent, ledger, run_id).output == "Done."
    assert moment > 10
    assert not faults(audit(agent.runs, ledger, ledger.run_ids()))


def test_a_database_that_locks_midway_stops_the_run(sqlite_url, tmp_path, ledger, via):
    other = sqlite3.connect(tmp_path / "runs.db", isolation_level=None, check_same_thread=False)
    tool = ledger.tool("email", then=lambda ctx: other.execute("BEGIN IMMEDIATE"))
    agent = kit.make(
        TWO_EMAILS, tool, store=f"{sqlite_url}?timeout=0.05", setup={"lease_seconds": 0.3}
    )
    with agent, pytest.raises(StoreError, match="locked") as caught:
        via(agent).run("Help.")
    assert "email1" in kit.results(caught.value.result)
    other.close()
    assert ledger.effects() == {"email1": 1}


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_cancel_covers_a_message_that_a_crash_left_waiting(is_cancelled):
    agent = kit.make(["Hello."])
    (agent.submit if is_cancelled else agent.run)("Hi.", run_id="run")
    agent.runs.cancel("run")
    agent.runs.store.signal("run", b'{"message": {"role": "user", "content": "Pay."}}')
    assert agent.runs.cancel("run").run.stop_reason == "cancelled"
    assert agent.recover("run") == []
