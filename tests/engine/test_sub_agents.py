from contextlib import closing

import pytest

from tests.support import kit
from tests.support.kit import by_step, call, pending, recorder, reply, results
from turnwheel import (
    Budget,
    HumanReviewRequest,
    InvalidAnswer,
    RunConflict,
    Tool,
    ToolDecision,
    ToolOutput,
    open_runs,
)

AMOUNT = {"type": "object", "properties": {"n": {"type": "integer"}}}


def says(*parts):
    return reply(*parts, tokens=10, cost=0.5)


def chain(make, log, store="memory:", instructions="", **options):
    pay = Tool("pay", "", AMOUNT, lambda input, ctx: log.append(input), require_approval=True)
    script = by_step(says(call("pay", "p1", n=1), call("pay", "p2", n=2)), says("paid"))
    clerk = kit.make(script, pay, id="clerk", instructions=instructions)
    script = by_step(says(call("clerk", "m", input="pay")), says("managed"))
    manager = kit.make(script, clerk.as_tool(), id="manager")
    script = by_step(says(call("manager", "t", input="go")), says("done"))
    return make(script, manager.as_tool(), store=store, **options)


def test_a_deep_pause_is_answered_through_the_root(make):
    log = []
    agent = chain(make, log)
    paused = agent.run("go", labels={"tenant": "a"})
    assert pending(paused) == [("t/m/p1", "approval"), ("t/m/p2", "approval")]
    assert (paused.usage.total_tokens, len(agent.runs.list(labels={"tenant": "a"}))) == (30, 3)
    with pytest.raises(InvalidAnswer, match="integer"):
        agent.continue_run(paused, approvals=[ToolDecision("t/m/p2", input={"n": "x"})])
    second = agent.continue_run(paused, approvals=[ToolDecision("t/m/p2", input={"n": 5})])
    assert (second.run.pause.id, pending(second)) == (paused.run.pause.id, [("t/m/p1", "approval")])
    agent.runs.answer(second, approvals=["t/m/p1"])
    assert [run.id for run in chain(make, log, agent.runs.store).recover()] == [paused.run.id]
    done = agent.runs.get(paused)
    assert (log, results(done)) == ([{"n": 5}, {"n": 1}], {"t": "managed"})
    assert (done.usage.cost, [step.usage.total_tokens for step in done.steps]) == (3.0, [50, 10])
    assert agent.replay(done).divergence is None
    divergence = chain(make, log, agent.runs.store, instructions="New.").replay(done).divergence
    assert (divergence.kind, agent.runs.get(divergence.run_id).run.agent_id) == (
        "instructions",
        "clerk",
    )


def test_a_child_is_driven_only_through_its_root(make):
    agent = chain(make, [])
    paused = agent.run("go")
    (child,) = agent.runs.list(parent_id=paused.run.id)
    manager = make([], id="manager", store=agent.runs.store)
    assert manager.recover() == manager.recover(child.id) == []
    for use in (manager.continue_run, agent.runs.cancel, agent.runs.delete):
        with pytest.raises(RunConflict, match=paused.run.id):
            use(child.id)
    assert len(agent.runs.delete(paused)) == 3


def test_a_cancel_reaches_paused_children(make):
    log = []
    agent = chain(make, log)
    cancelled = agent.runs.cancel(agent.run("go"))
    assert {agent.runs.get(run.id).run.stop_reason for run in agent.runs.list()} == {"cancelled"}
    assert "cancelled" in results(agent.follow_up(cancelled, "Well?"))["t"]
    assert log == []


@pytest.mark.parametrize("nth", range(8))
def test_a_cancel_at_any_event_stops_the_whole_tree(make, nth):
    agent, events = chain(make, []), []

    def on_event(event):
        if len(events) == nth:
            agent.runs.cancel("r")
        events.append(event)

    assert agent.run("go", run_id="r", on_event=on_event).run.stop_reason == "cancelled"
    assert {agent.runs.get(run.id).run.stop_reason for run in agent.runs.list()} == {"cancelled"}


def test_the_parents_budget_stops_the_child_and_raising_it_resumes_the_child(make):
    log = []
    script = by_step(*[says(call("look", "")) for _ in range(4)], says("found"))
    child = kit.make(script, recorder("look", log), id="scout")
    agent = make(by_step(says(call("scout", input="go")), says("done")), child.as_tool())
    stopped = agent.run("go", budget=Budget(tokens=30))
    assert (stopped.run.stop_reason, stopped.usage.total_tokens) == ("max_tokens:30", 30)
    done = agent.continue_run(stopped, budget=Budget(tokens=1000))
    assert (results(done), len(log), done.usage.total_tokens) == ({"c1": "found"}, 4, 70)
    assert agent.replay(done).divergence is None


def test_a_childs_own_limit_is_an_error_result(make):
    child = kit.make(
        lambda r: says(call("look", "")), recorder("look", []), id="scout", budget=Budget(tokens=15)
    )
    agent = make([call("scout", input="go"), "done"], child.as_tool(), budget=Budget(tokens=500))
    assert "max_tokens:15" in results(agent.run("go"))["c1"]


def test_a_childs_review_and_external_call_surface(make):
    ask = Tool.external("ask", "", kit.ANY_OBJECT)

    def review(ctx):
        return HumanReviewRequest("Check it") if ctx.response.message.content else None

    child = kit.make(
        by_step(call("ask", "a"), "draft", "final"), ask, id="writer", human_review=review
    )
    agent = make(by_step(call("writer", input="go"), "done"), child.as_tool())
    result = agent.continue_run(agent.run("go"), tool_outputs=[ToolOutput("c1/a", 1)])
    (question,) = result.run.pause.pending_tool_calls
    assert (question.reason, question.call.input["text"]) == ("Check it", "draft")
    result = agent.continue_run(result, rejections=[ToolDecision(question.call.id, "Shorter.")])
    result = agent.continue_run(result, approvals=[pending(result)[0][0]])
    assert results(result) == {"c1": "final"}


def test_an_export_carries_children_and_drops_their_unspent_approvals(make):
    log = []
    agent = chain(make, log)
    paused = agent.run("go")
    agent.runs.answer(paused, approvals=["t/m/p1"])
    elsewhere = open_runs("memory:")
    elsewhere.load(agent.runs.export(paused))
    again = chain(make, log, elsewhere.store).continue_run(paused.run.id)
    assert (pending(again), log) == (pending(paused), [])


def test_a_fork_starts_its_own_child_and_the_child_asks(make):
    log = []
    child = kit.make(by_step(call("mail", "m"), "sent"), recorder("mail", log), id="mailer")
    agent = make(by_step(call("mailer", input="go"), "done"), child.as_tool())
    fork = agent.fork(agent.run("go"), 0, live_tools=["mailer"])
    assert (pending(fork), len(log)) == ([("c1/m", "approval")], 1)


def test_parallel_children_stream_their_events():
    child = kit.make(lambda request: request.messages[0].content.upper(), id="shout")
    calls = [call("shout", id, input=id) for id in "abc"]
    agent = kit.make([calls, "done"], child.as_tool(), max_parallel_tools=3)
    *events, done = agent.stream("go", sub_agent_deltas=True)
    deltas = [
        e.details["text"]
        for e in events
        if e.event_type == "model.text.delta" and e.agent_id == "shout"
    ]
    assert sorted(deltas) == list(results(done).values()) == list("ABC")


def test_a_sub_agent_that_never_started_meets_todays_gate():
    clerk = kit.make(["Paid."], id="clerk")
    before = kit.make([call("clerk", input="Pay")], clerk.as_tool())
    with closing(before.stream("Pay", run_id="r")) as events:
        next(event for event in events if event.event_type == "tool.started")
    after = kit.make(["Done."], clerk.as_tool(require_approval=True), store=before.runs.store)
    assert pending(after.continue_run("r")) == [("c1", "approval")]


def test_an_edit_of_a_sub_agents_review_is_refused(make):
    clerk = kit.make(["We owe you 40."], id="clerk", human_review=lambda ctx: True)
    root = make([call("clerk", input="Reply"), "Done."], clerk.as_tool())
    paused = root.run("Reply")
    shown = paused.run.pause.pending_tool_calls[0].call
    edit = ToolDecision(shown.id, input={**shown.input, "text": "We owe you 30."})
    with pytest.raises(InvalidAnswer, match="cannot be edited"):
        root.continue_run(paused, approvals=[edit])
    as_shown = ToolDecision(shown.id, input=shown.input)
    assert root.continue_run(paused, approvals=[as_shown]).output == "Done."


def test_an_edit_of_a_task_that_has_begun_is_refused(make):
    def pay(input, ctx):
        raise TimeoutError

    clerk = kit.make([call("pay")], kit.tool("pay", pay), id="clerk")
    root = make([call("clerk", input="Pay 40")], clerk.as_tool())
    paused = root.follow_up(root.runs.cancel(root.run("Pay")), "Pay less")
    with pytest.raises(InvalidAnswer, match="cannot be edited"):
        root.continue_run(paused, approvals=[ToolDecision("c1", input={"input": "Pay 30"})])
