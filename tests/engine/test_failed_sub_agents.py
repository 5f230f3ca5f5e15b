"""What a parent does when its sub-agent cannot finish."""

import asyncio
import time

import pytest

from tests.support.kit import Clock, call, make, pending, recorder, reply, results, tool
from turnwheel import AgentError, Budget, ModelError, Sleep, StoreError, Tool, ToolOutput
from turnwheel_stores.memory import MemoryStore


@pytest.mark.parametrize("how", ["follow_up", "send"])
def test_a_new_turn_does_not_resume_a_sub_agent_after_an_outage(how):
    paid = []
    script = [ModelError("429"), call("pay"), "Paid."]
    clerk = make(script, recorder("pay", paid), id="clerk", model_retries=0)
    root = make([call("clerk", input="Pay"), "Stopped."], clerk.as_tool())
    with pytest.raises(ModelError):
        root.run("Pay", run_id="r")
    getattr(root if how == "follow_up" else root.runs, how)("r", "Never mind, do not pay")
    assert root.continue_run("r").output == "Stopped."
    assert paid == [] and root.replay("r").divergence is None


def test_a_new_turn_does_not_run_a_call_that_the_budget_held_back():
    paid = []
    clerk = make([reply(call("pay"), tokens=100), "Paid."], recorder("pay", paid), id="clerk")
    root = make([call("clerk", input="Pay"), "Stopped."], clerk.as_tool(), budget=Budget(tokens=50))
    done = root.follow_up(root.run("Pay"), "Never mind", budget=Budget(tokens=5000))
    assert (done.output, paid) == ("Stopped.", [])


def test_a_second_try_that_was_approved_in_a_new_turn_goes_on_through_its_pauses():
    tries = []

    def pay(input, ctx):
        tries.append(input)
        if len(tries) == 1:
            raise TimeoutError
        return "Paid."

    clerk = make([call("pay"), "Paid."], tool("pay", pay), id="clerk")
    root = make([call("clerk", input="Pay"), "Done."], clerk.as_tool())
    run = root.run("Pay")
    root.runs.cancel(run)
    run = root.follow_up(run.run.id, "Do pay after all")
    assert pending(run) == [("c1", "interrupted")]
    run = root.continue_run(run, approvals=["c1"])
    assert root.continue_run(run, approvals=["c1/c1"]).output == "Done."
    assert len(tries) == 2


@pytest.mark.parametrize("output", ["Paid.", object(), Sleep(60)])
def test_a_failure_names_the_tools_that_ran_at_any_depth(output):
    clerk = make([call("pay")], recorder("pay", [], output), id="clerk", max_steps=1)
    calls = [call("clerk", input="Pay"), call("spend", "c2", input="Spend"), call("more", "c3")]
    spend = make([reply("Spent.", tokens=100)], id="spend")
    tools = clerk.as_tool(), spend.as_tool(), recorder("more", [])
    desk = make([calls], *tools, id="desk", budget=Budget(tokens=50))
    root = make([call("desk", input="Pay"), "Done."], desk.as_tool())
    assert "repeated: spend, pay" in results(root.run("Pay"))["c1"]
    assert not root.runs.list(status="paused")


@pytest.mark.parametrize("place", ["check_input", "deps"])
def test_a_sub_agent_that_cannot_start_fails_its_root_until_it_is_mended(place):
    faults = [ValueError("No connection to postgresql://app:hunter2pw@db/shop")]

    def hook(first, *rest):
        if faults:
            raise faults.pop()
        return first

    async def pay(input, ctx):
        await asyncio.sleep(0.1)
        return "Paid."

    options = {"setup": {"deps": hook}} if place == "deps" else {place: hook}
    clerk = make(["Filed."], id="clerk", **options)
    calls = [call("pay", "p1"), call("clerk", input="File it")]
    root = make([calls, "Done."], tool("pay", pay), clerk.as_tool(), max_parallel_tools=2)
    with pytest.raises(AgentError, match="'clerk' cannot run") as caught:
        asyncio.run(root.arun("Go", run_id="r"))
    assert "hunter2pw" not in str(caught.value) and not root.runs.list(due=True)
    assert results(root.continue_run("r")) == {"p1": "Paid.", "c1": "Filed."}
    assert root.replay("r").divergence is None


def test_a_store_outage_in_a_sub_agent_keeps_the_result_of_a_call_beside_it():
    class Store(MemoryStore):
        back_at = 0

        def append(self, commit):
            if time.monotonic() < self.back_at:
                raise StoreError("The store is down.")
            return super().append(commit)

    def begin_outage(request):
        store.back_at = time.monotonic() + 0.3
        return "Filed."

    store, clerk = Store(), make(begin_outage, id="clerk")
    pay = tool("pay", lambda input, ctx: time.sleep(0.2) or "Receipt 7")
    script = [[call("pay"), call("clerk", "c2", input="File")]]
    root = make(script, pay, clerk.as_tool(), store=store, max_parallel_tools=2)
    with pytest.raises(StoreError):
        root.run("Pay", run_id="r")
    assert results(root.runs.get("r")) == {"c1": "Receipt 7"}


@pytest.mark.parametrize("had_started", [False, True])
def test_a_new_turn_gets_past_a_sub_agent_that_stays_broken(had_started):
    faults, paid = [] if had_started else [1], []
    pay = recorder("pay", paid, require_approval=True)
    clerk = make([call("pay")], pay, id="clerk", setup={"deps": lambda run: 1 / (not faults)})
    root = make([call("clerk", input="Pay"), "Stopped."], clerk.as_tool())
    with pytest.raises(AgentError, match="cannot run"):
        paused = root.run("Pay", run_id="r")
        faults.append(1)
        root.continue_run(paused, approvals=["c1/c1"])
    assert root.follow_up("r", "Never mind").output == "Stopped."
    assert paid == [] and not root.runs.list(status="paused")
    faults.clear()
    assert root.replay("r").divergence is None


def test_an_output_for_a_sub_agent_that_cannot_start_is_kept():
    faults, ask = [], Tool.external("ask", "Ask.", {"type": "object"})
    setup = {"deps": lambda run: 1 / (not faults)}
    clerk = make([call("ask"), lambda r: r.messages[-1].content], ask, id="clerk", setup=setup)
    root = make([call("clerk", input="Ask"), "Done."], clerk.as_tool())
    paused = root.run("Ask", run_id="r")
    faults.append(1)
    with pytest.raises(AgentError, match="cannot run"):
        root.continue_run(paused, tool_outputs=[ToolOutput("c1/c1", "Seven")])
    faults.clear()
    assert results(root.continue_run("r")) == {"c1": "Seven"}


@pytest.mark.parametrize("is_external", [False, True])
def test_a_failure_names_a_call_that_was_closed_with_its_outcome_unknown(is_external):
    def time_out(input, ctx):
        raise TimeoutError

    clock = Clock()
    pay = tool("pay", None if is_external else time_out, expires_after=60)
    clerk = make([call("pay")], pay, id="clerk", max_steps=1)
    root = make([call("clerk", input="Pay"), "Done."], clerk.as_tool(), setup=clock.setup)
    paused = root.run("Pay")
    clock.advance(60)
    done = root.continue_run(paused, rejections=[] if is_external else ["c1/c1"])
    assert "repeated: pay" in results(done)["c1"]
