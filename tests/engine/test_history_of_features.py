"""Programs, background calls and edits, in replay, reruns, exports, search and statistics."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest

from tests.engine.test_background import outcomes, settle, shop
from tests.engine.test_going_back import echo, texts
from tests.support.kit import Clock, by_step, call, make, recorder, reply
from turnwheel import Steps, define_program, open_runs, open_store, stand_ins
from turnwheel.history.dump import dump
from turnwheel.history.text import fixed_texts
from turnwheel.runtime.reading import read


def desk(log, model=shop, gate=True, **options):
    refund = recorder("refund", log, "Refunded.", require_approval=gate, background=True)
    return make(model, refund, **options)


@pytest.fixture
def refunded():
    """A refund waits a minute for staff in the background, while the customer asks on."""
    clock = Clock()
    agent = desk([], setup=clock.setup)
    (run_id,) = agent.run('refund {"order": "Zanzibar"}', run_id="chat").background
    settle(agent)
    agent.follow_up("chat", "When do you open?")
    assert [each.outcome for each in agent.runs.digest("chat").calls] == ["open"]
    clock.advance(60)
    agent.continue_run(run_id, rejections=["c1"])
    settle(agent)
    agent.follow_up("chat", "Thanks")
    return agent


def test_a_background_call_counts_once_and_finds_its_conversation(refunded, tmp_path):
    runs = refunded.runs
    (tool,) = runs.stats("tool")
    assert (tool.count, tool.rejections, tool.waited_ms) == (1, 1, 60_000)
    for by in ("day", "agent"):
        assert [(row.count, row.calls, row.waited_ms) for row in runs.stats(by)] == [(1, 1, 60_000)]
    assert {each.kind for each in runs.digests(rejected=True)} == {"root", "background"}
    dump(tmp_path / "dump.db", runs.scan(), partial(read, runs.store))
    with closing(sqlite3.connect(tmp_path / "dump.db")) as db:
        assert db.execute("SELECT outcome FROM calls").fetchall() == [("rejected",)]
        sums = db.execute("SELECT sum(rejections), sum(waited_ms) FROM runs").fetchall()
        assert sums == [(1, 60_000)]


def test_a_conversations_timeline_has_what_a_background_sub_agent_spent():
    helper = make([reply("Found.", tokens=700)], id="helper")
    agent = make(shop, helper.as_tool(background=True))
    first = agent.run('helper {"input": "Dig"}')
    settle(agent)
    spent = [each.usage.total_tokens for each in agent.runs.timeline(first) if each.usage]
    assert sum(spent) == agent.runs.get(first).usage.total_tokens == 700
    assert agent.runs.stats("day")[0].total_tokens == 700


def test_replay_checks_a_background_calls_gate_once(refunded):
    assert refunded.replay("chat").divergence is None
    today = desk([], gate=False, store=refunded.runs.store)
    summary = "in the background, refund no longer asks for approval"
    assert today.replay("chat").divergence.summary == summary
    assert [(group.summary, group.runs) for group in today.replay_all().groups] == [
        (summary, ["chat"])
    ]


def test_a_rerun_gets_the_outcome_where_the_record_has_it(refunded):
    def with_other_ids(request):
        said = shop(request)
        return said if isinstance(said, str) else call(said.name, "other", **said.input)

    log, into = [], open_store("memory:")
    today = desk(log, with_other_ids, store=refunded.runs.store)
    (report,) = today.rerun_all(refunded.runs.scan(), into=into)
    assert (report.outcome, report.old.run_id, log) == ("same", "chat", [])
    reruns = open_runs(into)
    played = reruns.get(report.new.run_id)
    assert texts(played)[3:] == texts(refunded.runs.get("chat"))[3:]
    assert outcomes(played) == [("other", "rejected")]
    assert not any('"c1"' in message.content for message in played.messages)
    assert [run.id for run in reruns.scan()] == [report.new.run_id]


def test_a_rerun_gets_no_outcome_for_a_call_that_the_record_lacks(refunded):
    def greedy(request):
        said = shop(request)
        return said if isinstance(said, str) else call("refund", order="other")

    log = []
    report = desk(log, greedy, store=refunded.runs.store).rerun("chat")
    assert (report.outcome, log) == ("other_calls", [])
    assert "It ended: rejected." not in report.new.answers


def test_a_rerun_goes_on_with_an_outcome_that_came_after_a_cancel():
    def model(request):
        return call("ask", "c9") if request.messages[-1].role == "tool" else shop(request)

    refund = recorder("refund", [], require_approval=True, background=True)
    agent = make(model, refund, recorder("ask", [], require_approval=True))
    (run_id,) = agent.run("refund", run_id="chat").background
    settle(agent)
    agent.runs.cancel("chat")
    agent.continue_run(run_id, approvals=["c1"])
    settle(agent)
    report = agent.rerun("chat")
    assert (report.outcome, report.new.answers) == ("same", ["It ended: ok."])


def test_a_rerun_edits_and_regenerates_as_the_user_did():
    agent, into = make(echo), open_store("memory:")
    agent.follow_up(agent.follow_up(agent.run("one", run_id="chat"), "two"), "three")
    agent.follow_up("chat", "deux", replacing=2)
    done = agent.follow_up(agent.regenerate("chat"), "trois")
    report = agent.rerun("chat", into=into)
    assert (report.outcome, report.new.steps) == ("same", 6)
    assert open_runs(into).get(report.new.run_id).messages == done.messages
    assert [run.id for run in agent.runs.search(text="three")] == ["chat"]


def test_a_rerun_goes_back_from_the_question_at_which_the_user_did():
    log = []
    agent = make(shop, recorder("pay", log, require_approval=True))
    agent.follow_up(agent.run("pay", run_id="chat"), "Hello", replacing=0)
    report = agent.rerun("chat")
    assert (report.outcome, report.new.answers, log) == ("same", ["We open at nine."], [])


def test_a_redacted_export_with_an_edit_and_a_cancelled_call_loads_and_replays():
    agent = desk([])
    agent.run('refund {"order": "Zanzibar"}', run_id="chat")
    settle(agent)
    agent.follow_up("chat", 'cancel_background_call {"tool_call_id": "c1"}')
    settle(agent)
    agent.follow_up("chat", "Quince", replacing=0)
    text = agent.runs.export("chat", redact=stand_ins(fixed_texts(agent.definition)))
    assert "Zanzibar" not in text and "Quince" not in text and '"note"' in text
    elsewhere = desk([])
    elsewhere.runs.load(text)
    assert elsewhere.replay("chat").divergences == []
    assert [each.outcome for each in elsewhere.runs.digest("chat").calls] == ["cancelled", "ok"]


def test_a_program_asks_no_model_and_is_rerun_from_the_record():
    log = []
    look, pay = recorder("look", log, read_only=True), recorder("pay", log, require_approval=True)

    @define_program(tools=[look, pay])
    async def settle_up(who: str, steps: Steps) -> str:
        """Look, and then pay."""
        await steps.call(look, who=who)
        return await steps.call(pay, who=who)

    script = by_step(reply(call("settle_up", who="Zanzibar"), tokens=10), reply("Ok.", tokens=10))
    agent = make(script, settle_up)
    done = agent.continue_run(agent.run("Go"), approvals=["c1/call_2"])
    (model,) = agent.runs.stats("model")
    assert (model.key, model.count, model.total_tokens) == ("test/model", 2, 20)
    assert {row.key: row.count for row in agent.runs.stats("tool")} == dict.fromkeys(
        ("settle_up", "look", "pay"), 1
    )
    (child,) = agent.runs.digests(parent_id=done.run.id)
    assert child.kind == "program"
    assert [each.kind for each in agent.runs.timeline(child.run)] == ["tool", "waiting", "tool"]
    assert {each.outcome for each in agent.rerun_all([done])} == {"same"} and len(log) == 2

    text = agent.runs.export(done, redact=stand_ins())
    elsewhere = make(script, settle_up)
    assert "Zanzibar" not in text
    assert elsewhere.replay(elsewhere.runs.load(text)).divergences == []
