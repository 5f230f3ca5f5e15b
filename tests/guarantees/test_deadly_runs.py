"""A run that ends its process every time fails, and its neighbours finish."""

import sys
import time

import pytest

from tests.guarantees.crashes import Mortal, in_process
from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call
from turnwheel import Budget, OutcomeUnknown, Tool

MOST_WORKERS = 12


def restart_until_idle(store, make, **options):
    """Start a worker again after each death, as a supervisor does. Returns the deaths."""
    for deaths in range(MOST_WORKERS):
        if in_process(lambda: make(Mortal(store)).recover(**options)) == 0:
            return deaths
    pytest.fail("The run never stopped killing its worker.")


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("place", ["tool", "exit", "model", "hook"])
def test_a_deadly_run_fails_and_spares_its_neighbours(sqlite, via, place, concurrency):
    def make(store):
        def visit(here, context):
            if context == "deadly" and here == place:
                sys.exit(2) if place == "exit" else store.crash()
            return "Go on."

        def work(input, ctx):
            visit("tool", ctx.context), visit("exit", ctx.context)
            time.sleep(0.02)  # so that neighbours are in flight when the process dies

        def model(request):
            visit("model", request.context)
            return by_step(call("work"), "Done.")(request)

        hook = (lambda run: visit("hook", run.context)) if place == "hook" else ""
        tool = Tool("work", "", ANY_OBJECT, work, idempotent=True)
        setup = {"lease_seconds": 0.3} if place == "exit" else {}
        agent = kit.make(model, tool, store=store, instructions=hook, setup=setup)
        return agent if place == "exit" else via(agent)  # On a loop, an exit ends only its call.

    agent = make(sqlite)
    for name in ("older", "old", "deadly", "newer"):
        agent.submit("Help.", context=name, run_id=name)
    deaths = restart_until_idle(sqlite, make, concurrency=concurrency)
    while any(run.needs_worker for run in agent.runs.list()):  # a lease has yet to expire
        time.sleep(0.1)
        deaths += restart_until_idle(sqlite, make, concurrency=concurrency)
        assert deaths < MOST_WORKERS
    assert deaths == 4
    assert agent.runs.get("deadly").run.stop_reason == "max_recoveries:3"
    assert {run.id for run in agent.runs.list(status="completed")} == {"older", "old", "newer"}
    assert agent.recover(retry_failed=True) == []


def supervising(store, tool, calls, **options):
    script = by_step(*(call(tool.id, f"c{n}") for n in range(calls)), "Done.")
    child = kit.make(script, tool, id="child", **options)
    return kit.make(by_step(call("child", input="Go."), "Done."), child.as_tool(), store=store)


def test_crashes_with_progress_between_them_are_not_held_against_a_run(sqlite, ledger, via):
    def make(store):
        def crash_once(ctx):
            if ledger.effects()[ctx.tool_call.id] == 1:
                store.crash()

        return via(supervising(store, ledger.tool("work", then=crash_once, idempotent=True), 6))

    make(sqlite).submit("Help.")
    assert restart_until_idle(sqlite, make) == 6
    assert [run.status for run in make(sqlite).runs.list()] == ["completed"] * 2


@pytest.mark.parametrize("place", ["tool", "hook"])
def test_a_deadly_sub_agent_is_an_error_result(sqlite, ledger, via, place):
    def make(store):
        def crash(_):
            store.crash()

        tool = ledger.tool("work", then=crash, read_only=True)
        return via(supervising(store, tool, 1, instructions=crash if place == "hook" else ""))

    make(sqlite).submit("Help.", run_id="run")
    assert restart_until_idle(sqlite, make) == 4
    assert "max_recoveries:3" in kit.results(make(sqlite).runs.get("run"))["c1"]


def test_a_sub_agent_that_fails_hides_no_unknown_outcome(sqlite, ledger, via):
    def time_out(ctx):
        raise OutcomeUnknown("No reply came.")

    script = by_step([call("wire", "wire1"), call("wire", "wire2")])
    tool = ledger.tool("wire", then=time_out)
    child = kit.make(script, tool, id="child", budget=Budget(seconds=1))
    clock = {"clock": lambda: 1000 * ledger.effects().total()}
    script = by_step(call("child", input="Go."), "Done.")
    paused = via(kit.make(script, child.as_tool(), store=sqlite, setup=clock)).run("Help.")
    assert kit.pending(paused) == [("c1", "interrupted")]
    assert ledger.effects() == {"wire1": 1}
