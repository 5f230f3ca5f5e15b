"""A background call goes on in its own run, and its outcome reaches the conversation once."""

import json

import pytest

from tests.engine.test_checkpoints import whole
from tests.support import kit
from tests.support.kit import Clock, call, pending, recorder, reply, results, tool
from turnwheel import Budget, ConfigError, RunConflict, Sleep, define_tool
from turnwheel.kernel.codec import fold
from turnwheel.runtime.reading import load


def shop(request):
    """Makes the call that the user names, and repeats any outcome that it is told."""
    last = request.messages[-1]
    if last.role == "tool":
        return "On it."
    if last.background:
        return f"It ended: {last.outcome}."
    name, _, input = last.content.partition(" ")
    if name not in {spec.id for spec in request.tools}:
        return "We open at nine."
    return call(name, f"c{len(request.messages)}", **json.loads(input or "{}"))


def settle(agent):
    while agent.recover():
        pass


def outcomes(result):
    return [(m.tool_call_id, m.outcome) for m in result.messages if m.role == "user" and m.hidden]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    return recorder("refund", refunds, "Refunded.", require_approval=True, background=True)


def test_the_customer_goes_on_while_staff_consider_a_refund(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run('refund {"order": "A-1"}', labels={"customer": "7"})
    (run_id,) = first.background
    assert (first.output, first.messages[2].background) == ("On it.", True)
    settle(agent)
    assert agent.follow_up(first.run.id, "When do you open?").output == "We open at nine."

    waiting = agent.runs.get(run_id)
    assert (pending(waiting), waiting.run.labels) == ([("c1", "approval")], {"customer": "7"})
    assert [each.content for each in waiting.run.pause.waiting_messages] == ["When do you open?"]
    assert [question.run_id for question in agent.runs.questions()] == [run_id]
    assert agent.continue_run(waiting, approvals=["c1"]).output == "Refunded."
    settle(agent)

    result = agent.runs.get(first)
    assert (result.output, result.background, refunds) == ("It ended: ok.", [], [{"order": "A-1"}])
    assert outcomes(result) == [("c1", "ok")]
    assert "not the user's words" in result.messages[-2].content
    assert result.messages[-2].content.endswith("Refunded.")
    assert [agent.replay(id).divergence for id in (result, run_id)] == [None, None]


@pytest.mark.parametrize("outcome", ["rejected", "expired", "cancelled"])
def test_every_ending_is_delivered(make, refunds, outcome):
    clock = Clock()
    refund = recorder("refund", refunds, require_approval=True, background=True, expires_after=60)
    agent = make(shop, refund, setup=clock.setup)
    first = agent.run("refund")
    settle(agent)
    if outcome == "rejected":
        agent.runs.answer(first.background[0], rejections=["c1"])
    elif outcome == "cancelled":
        agent.runs.cancel(first.background[0])
    clock.advance(61)
    settle(agent)
    assert (outcomes(agent.runs.get(first)), refunds) == ([("c1", outcome)], [])


def test_a_reminder_sleeps_in_its_own_run_and_can_set_the_context(make):
    def remind(input, ctx):
        ctx.update_context(reminded=True)
        return Sleep(3600, "Time to water the plants.")

    clock = Clock()
    agent = make(shop, tool("remind", remind, background=True), setup=clock.setup)
    first = agent.run("remind", context={"plan": "free"})
    settle(agent)
    agent.follow_up(first.run.id, "Hello", context={"plan": "paid"})
    clock.advance(3600)
    settle(agent)
    result = agent.runs.get(first)
    assert result.output == "It ended: ok."
    assert result.run.context == {"plan": "paid", "reminded": True}


def test_an_identical_call_starts_nothing_until_the_first_has_ended(make, refund):
    agent = make(shop, refund)
    result = agent.follow_up(agent.run('refund {"order": 1}'), 'refund {"order": 1}')
    assert len(result.background) == 1
    assert "still going on" in results(result)["c5"]
    assert len(agent.follow_up(result, 'refund {"order": 2}').background) == 2


def test_at_most_sixteen_are_open(make, refund):
    agent = make([[call("refund", f"c{n}", order=n) for n in range(17)], "On it."], refund)
    result = agent.run("Refund them all.")
    assert (len(result.background), result.messages[-2].outcome) == (16, "refused")


def test_invalid_arguments_are_refused_at_once(make):
    def wait(days: int) -> str:
        return "Waited."

    result = make(shop, define_tool(wait, background=True)).run('wait {"days": "many"}')
    assert (result.background, result.messages[2].outcome) == ([], "refused")


def test_the_model_can_cancel_it(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run("refund")
    settle(agent)
    result = agent.follow_up(first.run.id, 'cancel_background_call {"tool_call_id": "c1"}')
    assert (result.output, result.background) == ("It ended: cancelled.", [])
    assert (list(agent.runs.questions()), agent.recover(), refunds) == ([], [], [])
    again = agent.follow_up(result, 'cancel_background_call {"tool_call_id": "c1"}')
    assert again.messages[-2].outcome == "refused"
    assert agent.replay(again).divergence is None


def test_it_outlives_a_cancel_and_waits_behind_an_open_question(make, refund):
    agent = make(shop, refund, recorder("pay", [], require_approval=True))
    paused = agent.follow_up(agent.run("refund"), "pay")
    settle(agent)
    agent.continue_run(paused.background[0], approvals=["c1"])
    assert (outcomes(agent.runs.get(paused)), agent.runs.get(paused).waiting_messages) == ([], [])
    cancelled = agent.runs.cancel(paused)
    assert outcomes(cancelled) == [("c1", "ok")]

    paused = agent.follow_up(agent.follow_up(cancelled, 'refund {"order": 2}'), "pay")
    (run_id,) = agent.runs.cancel(paused).background
    settle(agent)
    agent.continue_run(run_id, approvals=[pending(agent.runs.get(run_id))[0][0]])
    settle(agent)
    assert agent.runs.get(paused).output == "It ended: ok."


def test_an_unknown_outcome_waits_for_a_person_even_after_a_cancel(make):
    def wire(input, ctx):
        raise TimeoutError

    agent = make(shop, tool("wire", wire, background=True))
    first = agent.run("wire")
    settle(agent)
    agent.runs.cancel(first.background[0])
    settle(agent)
    asking = agent.runs.get(first.background[0])
    assert pending(asking) == [("c1", "interrupted")]
    agent.continue_run(asking, rejections=["c1"])
    assert outcomes(agent.runs.get(first)) == [("c1", "unknown")]


def test_a_sub_agent_counts_towards_the_budget_and_is_held_to_what_is_left(make):
    def research(request):
        return reply(call("look", f"c{len(request.messages)}"), tokens=40)

    child = kit.make(research, recorder("look", []), id="research", max_steps=50)
    researcher, budget = child.as_tool(background=True), Budget(tokens=100)
    agent = make(lambda request: reply(shop(request), tokens=1), researcher, budget=budget)
    first = agent.run('research {"input": "Go."}')
    settle(agent)
    result = agent.runs.get(first)
    assert (result.usage.total_tokens, result.run.stop_reason) == (122, "max_tokens:100")
    assert [outcome for _, outcome in outcomes(result)] == ["error"]
    assert [run.status for run in agent.runs.list(agent_id="research")] == ["failed"]


def test_in_a_sub_agent_it_is_an_ordinary_call(make):
    done = []
    child = kit.make(shop, recorder("note", done, background=True), id="helper")
    result = make(shop, child.as_tool()).run('helper {"input": "note"}')
    assert (done, result.background) == ([{}], [])


def test_it_goes_with_its_conversation_and_not_with_a_fork(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run("refund", labels={"customer": "7"}, run_id="chat")
    (run_id,) = first.background
    settle(agent)
    assert agent.fork(first, message="Hello", run_id="fork").background == []
    for refused in (agent.runs.delete, lambda id: agent.runs.send(id, "Hello")):
        with pytest.raises(RunConflict):
            refused(run_id)
    assert agent.runs.prune(0, labels={"customer": "7"}) == ["fork"]

    elsewhere = make(shop, refund)
    elsewhere.runs.load(agent.runs.export(first))
    elsewhere.continue_run(run_id, approvals=["c1"])
    assert outcomes(elsewhere.runs.get("chat")) == [("c1", "ok")]
    assert agent.runs.delete("chat") == ["chat", run_id]
    assert set(elsewhere.runs.erase({"customer": "7"})) == {"chat", run_id}


def test_a_run_with_deps_of_its_own_never_falls_back_on_the_agents(make):
    seen = []
    note = tool("note", lambda input, ctx: seen.append(ctx.deps), background=True)
    agent = make(shop, note, setup={"deps": "everyone's"})
    (run_id,) = agent.run("note", deps="the tenant's").background
    with pytest.raises(ConfigError, match="its own deps"):
        agent.continue_run(run_id)
    agent.continue_run(run_id, deps="the tenant's")
    assert seen == ["the tenant's"]


def test_open_calls_survive_a_checkpoint(refund):
    agent = kit.make(shop, refund)
    result = agent.run("refund", run_id="chat")
    for _ in range(30):
        result = agent.follow_up(result, "Hello")
    state = load(agent.runs.store, "chat")
    assert state.checkpointed.seq > 0 and len(state.background) == 1
    assert whole(state) == whole(fold("chat", agent.runs.store.read("chat")))
