"""A deadline gives its whole time to someone who can answer."""

import threading
import time

import pytest

from tests.support import kit
from tests.support.kit import Clock, by_step, call, pending, recorder, tool
from turnwheel import HumanReviewRequest, InvalidAnswer, RunConflict, Sleep


@pytest.fixture
def clock():
    return Clock()


def slow(clock, seconds, meanwhile=lambda ctx: None, **options):
    def execute(input, ctx):
        other = threading.Thread(target=meanwhile, args=[ctx])
        other.start()
        other.join()
        clock.advance(seconds)

    return tool("slow", execute, **options)


def asker(kind, paid):
    """A tool, with its call and the id of its question, which expires after ten minutes."""
    refund = recorder("refund", paid, require_approval=True, expires_after=600)
    if kind == "own":
        return refund, call("refund"), "c1"
    child = kit.make(by_step(call("refund"), "Ok."), refund, id="billing")
    return child.as_tool(), call("billing", input="Go."), "c1/c1"


@pytest.mark.parametrize("kind", ["own", "sub-agent"])
@pytest.mark.parametrize("is_answered", [True, False])
def test_the_time_starts_when_the_run_pauses(make, clock, kind, is_answered):
    paid = []
    asking, first, id = asker(kind, paid)
    agent = make(
        [[first, call("slow", "c2")], "Done."], asking, slow(clock, 660), setup=clock.setup
    )
    paused = agent.run("Go.")
    assert (pending(paused), paused.run.due_at_ms) == ([(id, "approval")], clock.ms + 600_000)
    clock.advance(599)
    assert agent.recover() == []
    clock.advance(not is_answered)
    result = agent.continue_run(paused.run.id, approvals=[id] * is_answered)
    assert (result.output, len(paid)) == ("Done.", is_answered)
    assert agent.replay(result).divergence is None


def test_a_sub_agents_other_questions_and_its_review_keep_their_time(make, clock):
    paid = []
    refund = recorder("refund", paid, require_approval=True, expires_after=600)

    def review(context):
        return (
            None
            if context.response.message.tool_calls
            else HumanReviewRequest("?", expires_after=60)
        )

    model = by_step([call("refund"), call("refund", "c2")], "Ok.")
    child = kit.make(model, refund, id="billing", human_review=review)
    calls = [call("billing", input="Go."), call("slow", "c2")]
    agent = make([calls, "Done."], child.as_tool(), slow(clock, 660), setup=clock.setup)
    paused = agent.run("Go.")
    clock.advance(500)
    still = agent.continue_run(paused, approvals=["c1/c1"])
    assert (pending(still), still.run.due_at_ms) == ([("c1/c2", "approval")], paused.run.due_at_ms)
    reviewing = agent.continue_run(still, approvals=["c1/c2"])
    assert (len(paid), reviewing.run.due_at_ms) == (2, clock.ms + 60_000)


@pytest.mark.parametrize("kind", ["own", "sub-agent"])
@pytest.mark.parametrize("way", ["answer", "continue_run"])
def test_an_answer_that_comes_while_another_call_runs_stands(make, clock, kind, way):
    paid, refused = [], []
    asking, first, id = asker(kind, paid)

    def approve(ctx):
        clock.advance(10)
        other = kit.make([], asking, store=agent.runs.store, setup=clock.setup)
        (other.runs.answer if way == "answer" else other.continue_run)(paused, approvals=[id])
        with pytest.raises(InvalidAnswer, match="answered") as caught:
            other.runs.answer(paused, rejections=[id])
        refused.append(caught)

    tools = asking, slow(clock, 700, approve, require_approval=True)
    agent = make([[first, call("slow", "c2")], "Done."], *tools, setup=clock.setup)
    paused = agent.run("Go.")
    result = agent.continue_run(paused, approvals=["c2"])
    assert (result.output, len(paid), len(refused)) == ("Done.", 1, 1)
    assert agent.replay(result).divergence is None


def test_a_question_that_nobody_answers_expires_while_another_call_runs(make, clock):
    asking, first, _ = asker("own", [])
    tools = asking, slow(clock, 700, require_approval=True)
    agent = make([[first, call("slow", "c2")], "Done."], *tools, setup=clock.setup)
    result = agent.continue_run(agent.run("Go."), approvals=["c2"])
    assert (result.output, result.messages[2].outcome) == ("Done.", "expired")


@pytest.mark.parametrize("wait", ["deadline", "timer"])
def test_a_machine_that_slept_during_the_drive_shortens_no_wait(make, monkeypatch, wait):
    real, slept = time.time_ns, []
    monkeypatch.setattr(time, "time_ns", lambda: real() + 10**9 * sum(slept))
    waiting = {
        "deadline": recorder("wait", [], require_approval=True, expires_after=600),
        "timer": recorder("wait", [], Sleep(600)),
    }
    tools = tool("nap", lambda input, ctx: slept.append(3600)), waiting[wait]
    agent = make([call("nap"), call("wait", "c2")], *tools)
    paused = agent.run("Go.")
    assert paused.run.due_at_ms > time.time_ns() // 10**6 + 500_000
    assert agent.recover() == []


def test_a_store_that_cannot_hold_an_early_answer_is_named(clock, monkeypatch):
    def approve(ctx):
        with pytest.raises(RunConflict, match="read_signals") as caught:
            agent.runs.answer(paused, approvals=[id])
        refused.append(caught)

    monkeypatch.delattr("turnwheel_stores.memory.MemoryStore.read_signals")
    refused, (asking, first, id) = [], asker("own", [])
    tools = asking, slow(clock, 1, approve, require_approval=True)
    agent = kit.make([[first, call("slow", "c2")]], *tools, setup=clock.setup)
    paused = agent.run("Go.")
    assert agent.continue_run(paused, approvals=["c2"]).run.pause and refused


def test_an_answer_outlasts_a_worker_that_takes_the_run_just_before_it(monkeypatch):
    def append(commit):
        monkeypatch.undo()
        agent.recover()
        return store.append(commit)

    paid = []
    pay = recorder("pay", paid, require_approval=True)
    agent = kit.make([[call("pay", n=1), call("pay", "c2", n=2)], "Done."], pay)
    paused, store = agent.run("Go."), agent.runs.store
    agent.runs.answer(paused, approvals=["c1"])
    monkeypatch.setattr(store, "append", append)
    agent.runs.answer(paused.run.id, approvals=["c2"])
    agent.recover()
    assert paid == [{"n": 1}, {"n": 2}]
