"""Reruns: a live model on recorded turns, with no effect."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kit import ANY_OBJECT, Clock, by_step, call, make, recorder, reply
from turnwheel import (
    Compaction,
    ConfigError,
    DefinitionMismatch,
    HumanReviewRequest,
    Message,
    ModelError,
    Sleep,
    Tool,
    ToolDecision,
    open_runs,
    open_store,
)

LOOK, PAY = call("look", n=1), call("pay", "c2", amount=49)


def priced(*parts):
    return [reply(part, tokens=10, cost=1.0) for part in parts]


def shop(log, *replies, store="memory:", gate=True, **options):
    look = recorder("look", log, "found", read_only=True)
    pay = recorder("pay", log, "paid", require_approval=gate, idempotent=True)
    return make(by_step(*priced(*replies)), look, pay, store=store, **options)


@pytest.fixture
def store():
    agent = shop([], LOOK, PAY, "Paid.")
    paused = agent.run("Refund", run_id="r", labels={"customer": "7"})
    agent.continue_run(paused, approvals=[ToolDecision("c2", by="lead", input={"amount": 20})])
    return agent.runs.store


@pytest.mark.parametrize(
    ("replies", "outcome", "detail"),
    [
        ((call("look", "x", n=1), call("pay", "y", amount=49.0), "Paid."), "same", ""),
        ((LOOK, PAY, "All done."), "other_answer", "All done."),
        ((PAY, "Paid."), "other_calls", 'look {"n":1} became pay {"amount":49}'),
        ((LOOK, call("look", "x", n=1), "No."), "other_calls", "became look"),
        ((call("pay", amount=50),), "off_the_record", 'pay {"amount":50}'),
        ((PAY, call("pay", "x", amount=49)), "off_the_record", 'pay {"amount":49}'),
        ((call("look", n=2),), "off_the_record", 'look {"n":2}'),
    ],
)
@pytest.mark.parametrize("gate", [True, False])
def test_no_tool_runs_and_nothing_is_written_or_left_due(store, replies, outcome, detail, gate):
    log, into = [], open_runs("memory:")
    today = shop(log, *replies, store=store, gate=gate)
    before = today.runs.export("r")
    report = today.rerun("r", into=into.store, model="test/new")
    assert report.outcome == outcome and detail in report.detail
    assert (log, len(today.runs.list()), today.runs.export("r")) == ([], 1, before)
    assert {request.model for request in today.client.requests} == {"test/new"}
    (new,) = into.list(labels={"rerun_of": "r", "customer": "7"})
    assert (new.id, new.cost, into.list(due=True)) == (report.new.run_id, len(replies), [])
    with pytest.raises(DefinitionMismatch):
        shop(log, store=into.store).continue_run(new.id)


def test_the_model_gets_the_recorded_results_and_decisions(store):
    today = shop([], LOOK, PAY, "Paid.", store=store)
    today.rerun("r")
    assert today.client.requests[-1].messages == today.runs.request("r").messages
    today.continue_run(today.run("Refund", run_id="no"), rejections=[ToolDecision("c2", "Fraud")])
    into = open_runs("memory:")
    report = today.rerun("no", into=into.store)
    assert today.client.requests[-1].messages == today.runs.request("no").messages
    assert into.digest(report.new.run_id).rejections == ["pay"]


def test_only_a_read_only_tool_may_be_live(store):
    log = []
    today = shop(log, LOOK, call("look", "x", n=2), "Hm.", store=store)
    assert (today.rerun("r", live_tools=["look"]).outcome, log) == ("other_calls", [{"n": 2}])
    with pytest.raises(ConfigError, match="read_only"):
        today.rerun("r", live_tools=["pay"])
    with pytest.raises(ConfigError, match="store of their own"):
        today.rerun("r", into=store)

    async def tools(view):
        return [recorder("pay", log)]

    chosen = make(by_step(call("pay", amount=1)), store=store, tools=tools)
    assert (chosen.rerun("r", live_tools=["pay"]).outcome, len(log)) == ("off_the_record", 1)


def test_a_question_that_nobody_answered_is_not_answered_for_them():
    old = shop([], PAY, "Paid.", gate=False)
    old.run("Refund", run_id="ungated")
    today = shop([], PAY, "Paid.", store=old.runs.store)
    assert today.rerun("ungated").outcome == "off_the_record"
    report = today.rerun(today.run("Refund"))
    assert (report.outcome, report.new.stop_reason) == ("same", "end_of_record")


def test_turns_history_context_messages_and_reviews_are_played_in_order():
    def count(input, ctx):
        ctx.update_context(seen=lambda seen: [*(seen or []), len(seen or [])])
        return f"count {len(ctx.context.get('seen', []))}"

    def build(**options):
        script = by_step("Earlier", call("count"), "One", "Two", call("count", "c2"), "Three")
        return make(
            script,
            Tool("count", "", ANY_OBJECT, count, require_approval=lambda i, c: c.step_index == 0),
            instructions=lambda view: f"Context: {view.context}",
            human_review=lambda c: c.step_index in (1, 2) and HumanReviewRequest("Check"),
            **options,
        )

    old = build()
    history = [Message.user("Before"), Message.assistant("Earlier")]
    old.runs.send(old.run("Go", run_id="r", context={"tier": 1}, history=history), "And hurry")
    reviewed = old.continue_run(old.continue_run("r", approvals=["c1"]), human_input="Shorter")
    old.follow_up(old.continue_run(reviewed, accept=True), "More", context={"tier": 2})
    today = build(store=old.runs.store)
    assert today.rerun("r").outcome == "same"
    seen = [[(r.instructions, [*r.messages]) for r in a.client.requests] for a in (old, today)]
    assert seen[0] == seen[1] and len(seen[0]) == 5


def test_a_sub_agent_is_answered_from_the_record():
    log = []
    child = shop(log, PAY, "Paid.", gate=False, id="payer")
    boss = make(by_step(*priced(call("payer", input="Go"), "Done.")), child.as_tool())
    report = boss.rerun(boss.run("Pay"))
    assert (report.outcome, len(log), report.old.cost, report.new.cost) == ("same", 1, 2, 2)


def test_a_batch_keeps_to_its_cost_and_goes_on_without_paying_again():
    old, into = shop([], LOOK, "Found."), open_store("memory:")
    runs = [old.run("Look") for _ in range(4)]
    today = shop([], LOOK, "Found.", store=old.runs.store)

    def outcomes(agent, **options):
        return [report.outcome for report in agent.rerun_all(runs, into=into, **options)]

    assert outcomes(today, max_cost=3) == ["same", *["unfinished"] * 3]
    assert outcomes(today, max_cost=3) == ["same", *["unfinished"] * 3]
    assert len(today.client.requests) == 3
    assert outcomes(today, concurrency=3) == ["same"] * 4 and len(today.client.requests) == 8
    changed = shop([], "No.", store=old.runs.store, instructions=lambda view: "Be curt.")
    assert outcomes(changed) == ["other_calls"] * 4
    with pytest.raises(ConfigError, match="reported no cost"):
        outcomes(make(lambda request: "Hi", store=old.runs.store), max_cost=100)


def test_a_failed_rerun_is_tried_again_and_both_sides_are_scored(store):
    today, into = (
        make([ModelError("No credit", retryable=False), "No."], store=store),
        open_store("memory:"),
    )
    assert today.rerun("r", into=into).outcome == "failed"
    report = today.rerun("r", into=into, score=lambda result: len(result.output))
    assert (report.outcome, report.old.score, report.new.score) == ("other_calls", 5, 3)


KILLED = """
import os, signal, sys
from tests.engine.test_reruns import LOOK, make, recorder
def script(request):
    return LOOK if len(request.messages) == 1 else os.kill(os.getpid(), signal.SIGKILL)
make(script, recorder("look", []), store=sys.argv[1]).rerun("r", into=sys.argv[2])
"""


def test_a_killed_rerun_goes_on_from_its_last_reply(sqlite_url):
    agent = make(by_step(LOOK, "Found."), recorder("look", []), store=sqlite_url)
    agent.run("Look", run_id="r")
    into, env = f"{sqlite_url}-reruns", {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run([sys.executable, "-c", KILLED, sqlite_url, into], env=env)
    assert killed.returncode == -signal.SIGKILL
    with make([], store=into) as worker:
        assert worker.recover() == []
    assert agent.rerun("r", into=into).outcome == "same"
    assert len(agent.client.requests) == 2 + 1


@pytest.mark.parametrize("wait", ["Hello", "Pay"])
def test_a_turn_that_was_cancelled_is_cancelled_at_the_same_place(wait):
    def model(request):
        last = request.messages[-1]
        return call("pay") if last.content == "Pay" else f"You said: {last.content}"

    agent = make(model, recorder("pay", [], require_approval=True))
    run_id = (agent.run if wait == "Pay" else agent.submit)(wait).run.id
    agent.runs.cancel(run_id)
    assert agent.rerun(run_id).outcome == "same"
    agent.runs.send(run_id, "Are you there?")
    agent.runs.cancel(run_id)
    agent.follow_up(run_id, "Pay")
    agent.runs.send(run_id, "Hurry")
    agent.runs.cancel(run_id)
    agent.follow_up(run_id, "Never mind")
    report = agent.rerun(run_id)
    assert (report.outcome, report.new.answers) == ("same", ["You said: Never mind"])


def test_a_run_that_is_still_asleep_is_rerun_as_far_as_its_sleep():
    clock = Clock()
    agent = make(by_step(call("nap"), "Awake."), recorder("nap", [], Sleep(60)), setup=clock.setup)
    report = agent.rerun(agent.run("Nap", run_id="r"))
    assert (report.outcome, report.new.steps) == ("same", 1)
    clock.advance(60)
    agent.recover()
    assert agent.rerun("r").new.answers == ["Awake."]


@pytest.mark.parametrize("ending", ["expired", "cancelled", "written to"])
def test_a_review_ends_as_it_did(ending):
    def review(context):
        return HumanReviewRequest("Check", expires_after=60) if context.step_index == 0 else None

    clock = Clock()
    agent = make(by_step("Draft", "Final"), human_review=review, setup=clock.setup)
    paused = agent.run("Write", run_id="r")
    if ending == "expired":
        clock.advance(60)
        agent.recover()
    elif ending == "cancelled":
        agent.runs.cancel("r")
    else:
        agent.runs.send("r", "Hurry")
        agent.continue_run(paused, human_input="Shorter")
    report = agent.rerun("r")
    assert (report.outcome, report.new.stop_reason) == ("same", report.old.stop_reason)


def test_a_fork_that_went_on_after_a_cancel_is_not_cancelled():
    agent = shop([], LOOK, "Found.")
    agent.runs.cancel(agent.submit("Look", run_id="r"))
    report = agent.rerun(agent.fork("r"))
    assert (report.outcome, report.new.answers) == ("same", ["Found."])


def test_reading_on_in_a_clipped_result_is_the_same_call_under_any_id():
    def script(id):
        more = call("read_clipped_result", "more", tool_call_id=id, offset=900)
        return by_step(call("dump", id), more, "Read.")

    dump, options = recorder("dump", [], "word " * 2000), {"compaction": Compaction(4000)}
    old = make(script("first"), dump, **options)
    today = make(script("second"), dump, store=old.runs.store, **options)
    assert today.rerun(old.run("Read")).outcome == "same"


def test_input_that_was_checked_is_not_checked_again():
    def quote(message, view):
        return f"<user>{message.content}</user>"

    agent = make(lambda request: request.messages[-1].content, check_input=quote)
    assert agent.rerun(agent.run("Hi")).new.answers == ["<user>Hi</user>"]


def test_a_score_may_be_async(store):
    async def length(result):
        return len(result.output)

    assert make(["No."], store=store).rerun("r", score=length).new.score == 3


def test_deps_that_fail_for_one_run_name_it_and_spare_the_other_replays(store):
    shop([], LOOK, PAY, store=store).run("Refund", run_id="other", labels={"customer": "8"})
    setup = {"deps": lambda run: {"8": "pool"}[run.labels["customer"]]}
    today = shop([], store=store, setup=setup)
    summary = today.replay_all()
    assert (summary.replayed, [*summary.errors]) == (1, ["r"])
    with pytest.raises(ConfigError, match=r"failed for run 'r'. KeyError"):
        today.rerun("r")
