"""What runs is what was approved, and a cancel holds wherever the run goes."""

from contextlib import closing
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.guarantees.crashes import Mortal
from tests.support import kit
from tests.support.kit import by_step, call, pending, recorder, results
from turnwheel import (
    AgentError,
    Budget,
    ModelError,
    ModelSettings,
    Tool,
    ToolDecision,
    ToolOutput,
    define_tool,
    open_runs,
    open_store,
)

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


def shown(paused):
    return paused.run.pause.pending_tool_calls[0].call.input


def test_a_gate_sees_a_default(make):
    paid = []

    @define_tool(require_approval=lambda input, ctx: input.get("amount", 0) > 100)
    def refund(amount: int = 500):
        paid.append(amount)

    paused = make([call("refund")], refund).run("Refund")
    assert (shown(paused), paid) == ({"amount": 500}, [])


@pytest.fixture
def deploy(make, sqlite_url):
    """Starts a new process's agent, whose tool multiplies by `factor`."""

    def start(factor=100, times_out=False):
        def refund(amount, note=""):
            start.paid.append((amount, note))
            if times_out:
                raise TimeoutError

        amount = Annotated[int, AfterValidator(lambda dollars: dollars * factor)]
        refund.__annotations__ = {"amount": amount, "note": str}
        gated = define_tool(refund, require_approval=True)
        return make(by_step(call("refund", amount=5), "Done."), gated, store=sqlite_url)

    start.paid = []
    return start


@pytest.mark.parametrize("factor", [100, 1000])
def test_what_was_shown_runs_after_a_restart_a_deploy_and_a_second_try(deploy, factor):
    paused = deploy().run("Refund")
    assert shown(paused) == {"amount": 500, "note": ""}
    deploy().runs.answer(paused, approvals=["c1"])
    deploy(factor, times_out=True).recover()
    interrupted = deploy().runs.get(paused)
    assert shown(interrupted) == shown(paused)
    deploy(factor).continue_run(interrupted, approvals=["c1"])
    assert deploy.paid == [(500, "")] * 2


def test_an_edit_of_another_argument_applies_no_validator_twice(deploy):
    paused = deploy().run("Refund")
    edit = ToolDecision("c1", input={**shown(paused), "note": "Sorry"})
    done = deploy().continue_run(paused, approvals=[edit])
    assert deploy.paid == [(500, "Sorry")]
    assert deploy().replay(done).divergence is None


@pytest.mark.parametrize(("factor", "edit", "final"), [(100, 3, 300), (1000, 500, 5000)])
def test_an_edit_that_a_validator_changes_is_shown_again(deploy, factor, edit, final):
    paused = deploy().run("Refund")
    decision = ToolDecision("c1", input={"amount": edit, "note": "Sorry"})
    again = deploy(factor).continue_run(paused, approvals=[decision])
    assert (shown(again)["amount"], deploy.paid) == (final, [])
    with pytest.raises(AgentError):
        deploy().continue_run(paused, approvals=[decision])
    deploy().continue_run(again, approvals=["c1"])
    assert deploy.paid == [(final, "Sorry")]


def test_a_fork_of_any_snapshot_applies_the_validator_once(deploy):
    agent = deploy()
    done = agent.continue_run(agent.run("Refund"), approvals=["c1"])
    forks = [agent.fork(done, seq) for seq in range(done.seq + 1)]
    assert {shown(fork)["amount"] for fork in forks if fork.run.pause} == {500}
    assert deploy.paid == [(500, "")]


def test_a_default_that_a_deploy_adds_is_shown_before_it_runs(make, sqlite_url):
    paid = []

    def old(amount: Cents): ...

    def new(amount: Cents, fee: int = 7):
        paid.append((amount, fee))

    script = by_step(call("refund", amount=5), "Done.")
    before, after = (
        make(script, define_tool(each, id="refund", require_approval=True), store=sqlite_url)
        for each in (old, new)
    )
    again = after.continue_run(before.run("Refund"), approvals=["c1"])
    assert (shown(again), paid) == ({"amount": 500, "fee": 7}, [])
    after.continue_run(again, approvals=["c1"])
    assert paid == [(500, 7)]


def test_a_cancel_holds_on_a_run_that_an_outage_failed(make):
    paid = []
    agent = make([ModelError("Down."), call("pay")], recorder("pay", paid), model_retries=0)
    with pytest.raises(ModelError):
        agent.run("Pay", run_id="r")
    assert agent.runs.cancel("r").run.stop_reason == "cancelled"
    assert (agent.recover(retry_failed=True), paid) == ([], [])


class Crash(BaseException):
    pass


def crash():
    raise Crash


def test_a_copy_carries_a_cancel_and_a_message_that_were_left_waiting(make):
    paid, store, target = [], open_store("memory:"), open_store("memory:")
    script, pay = by_step(call("pay"), "Done."), recorder("pay", paid)
    for run_id in ("cancelled", "told"):
        make(script, pay, store=store).submit("Pay", run_id=run_id)
    with pytest.raises(Crash):
        open_runs(Mortal(store, 1, crash)).cancel("cancelled")
    with pytest.raises(Crash):
        open_runs(Mortal(store, 1, crash)).send("told", "Use my other card.")
    assert sorted(open_runs(store).copy_to(target)) == ["cancelled", "told"]
    moved = make(script, pay, store=target)
    assert [run.id for run in moved.recover()] == ["told"]
    assert moved.runs.get("cancelled").run.stop_reason == "cancelled"
    assert moved.client.requests[0].messages[-1].content == "Use my other card."


def test_a_copy_skips_and_reports_a_fork_whose_copying_crashed():
    store, target = open_store("memory:"), open_store("memory:")
    script, options = [*(call("pay", f"c{n}") for n in range(150)), "Done."], {"max_steps": 200}
    done = kit.make(script, recorder("pay", []), store=store, **options).run("Pay", run_id="r")
    with pytest.raises(Crash):
        kit.make([], store=Mortal(store, 1, crash)).fork(done, run_id="half")
    copied = open_runs(store).copy_to(target)
    assert (copied, list(copied.skipped)) == (["r"], ["half"])
    assert [run.id for run in open_runs(target).list()] == ["r"]


@pytest.mark.parametrize("choice", ["notify", "required"])
def test_forcing_ends_once_the_call_is_made_for_that_turn(make, choice):
    sent = []
    agent = make(
        lambda request: call("notify") if request.settings.tool_choice else "Done.",
        recorder("notify", sent),
        settings=ModelSettings(tool_choice=choice),
    )
    done = agent.run("Tell them")
    assert (done.output, len(sent)) == ("Done.", 1)
    agent.follow_up(done, "Again")
    agent.runs.send(done.run.id, "Once more")
    agent.recover()
    assert len(sent) == 3


def test_an_approver_sees_waiting_messages_and_a_bare_rejection_is_final(make):
    agent = make([call("refund"), "Stopped."], recorder("refund", [], require_approval=True))
    paused = agent.runs.send(agent.run("Refund"), "stop, wrong order")
    for waiting in (paused.waiting_messages, paused.run.pause.waiting_messages):
        assert [message.content for message in waiting] == ["stop, wrong order"]
    assert pending(paused) == [("c1", "approval")]
    done = agent.continue_run(paused, rejections=["c1"])
    assert "Do not try it again" in results(done)["c1"]
    assert (done.waiting_messages, done.messages[3].content) == ([], "stop, wrong order")


def test_a_plain_agent_error_from_a_client_is_retried(make):
    assert make([AgentError("Busy."), "Hello."]).run("Hi").steps[0].model_attempts == 2


def test_a_copy_of_a_half_answered_sub_agent_asks_again(make):
    paid, target = [], open_store("memory:")
    pay = recorder("pay", paid, require_approval=True)
    clerk = kit.make(by_step([call("pay", "a"), call("pay", "b")]), pay, id="clerk").as_tool()
    root, moved = (make([call("clerk", input="Go")], clerk, store=s) for s in ("memory:", target))
    paused = root.run("Pay")
    root.runs.answer(paused, approvals=["c1/a"])
    root.runs.copy_to(target)
    assert moved.runs.get(paused).run.status == "awaiting_tools"
    assert (pending(moved.continue_run(paused.run.id)), paid) == (pending(paused), [])
    assert moved.replay(paused).divergence is None


def test_a_cancel_that_arrives_as_the_model_fails_holds(make):
    def cancel_and_fail(request):
        agent.runs.cancel("r")
        return ModelError("Down.")

    agent = make([cancel_and_fail], model_retries=0)
    assert agent.run("Pay", run_id="r").run.stop_reason == "cancelled"


def test_an_unspent_approval_lasts_in_its_own_run_and_store_only():
    paid, script = [], by_step(kit.reply(call("pay"), tokens=9), "Done.")
    agent, other = (kit.make(script, recorder("pay", paid, require_approval=True)) for _ in "ab")
    paused = agent.run("Pay")
    assert agent.fork(paused, tool_outputs=[ToolOutput("c1", "made up")]).output == "Done."
    with closing(agent.stream(run=paused, approvals=["c1"])) as stream:
        next(event for event in stream if event.event_type == "tool.started")
    stopped = agent.continue_run(paused.run.id, budget=Budget(tokens=1))
    loaded, more = other.runs.load(agent.runs.export(stopped)), Budget(tokens=99)
    assert (pending(other.continue_run(loaded, budget=more)), paid) == ([("c1", "approval")], [])
    assert (agent.continue_run(stopped, budget=more).output, len(paid)) == ("Done.", 1)


def test_a_sub_agent_that_a_deploy_removed_is_not_said_to_have_failed(make, sqlite_url):
    def pay() -> None:
        raise TimeoutError

    clerk = kit.make([call("pay")], pay, id="clerk").as_tool()
    before, after = (
        make([call("clerk", input="Go")], clerk, store=sqlite_url),
        make([], store=sqlite_url),
    )
    run_id = before.runs.answer(before.run("Pay"), approvals=["c1/c1"]).run.id
    assert pending(after.continue_run(run_id)) == [("c1", "interrupted")]
    after.runs.cancel(run_id)
    assert pending(after.follow_up(run_id, "Go on")) == [("c1", "interrupted")]


@pytest.mark.parametrize("call_id", ["c1", "c1/c1"])
def test_a_copy_still_waits_for_the_output_of_an_approved_external_call(call_id):
    ship = Tool.external("ship", "Ship it.", kit.ANY_OBJECT, require_approval=True)
    if "/" in call_id:
        ship = kit.make([call("ship"), "Shipped."], ship, id="clerk").as_tool("ship")
    agent, target = kit.make([call("ship", input="A-1")], ship), open_store("memory:")
    waiting = agent.continue_run(agent.run("Ship"), approvals=[call_id])
    agent.runs.copy_to(target)
    moved = kit.make(["Done."], ship, store=target)
    done = moved.continue_run(waiting.run.id, tool_outputs=[ToolOutput(call_id, "Sent.")])
    assert done.output == "Done."


def test_an_edit_that_reorders_a_list_validates_no_item_again():
    @define_tool(require_approval=True)
    def pay(amounts: list[Annotated[int, AfterValidator(lambda v: v * 100)]]) -> list:
        """Pay."""
        return amounts

    agent = kit.make([call("pay", amounts=[5, 7]), "Done."], pay)
    edit = ToolDecision("c1", input={"amounts": [700, 500]})
    done = agent.continue_run(agent.run("Pay"), approvals=[edit])
    assert '"result":[700,500]' in done.messages[2].content
