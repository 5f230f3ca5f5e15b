"""The story of a run, which the timeline, statistics and pages share."""

import random

import pytest

from tests.support.kit import by_step, call, make, recorder, reply
from turnwheel import Compaction, InvalidAnswer, ModelError, Tool, ToolOutput
from turnwheel.history.story import story_of, stretch
from turnwheel.history.text import word_diff


def story(agent, run):
    return story_of(run.run.id, agent.runs.store.read(run.run.id))


def test_each_report_of_a_sub_agent_counts_only_what_is_new():
    asks = (reply(call("pay", f"p{number}"), tokens=1000) for number in range(3))
    pay = recorder("pay", [], require_approval=True)
    child = make(by_step(*asks, reply("Paid.", tokens=1000)), pay, id="payer")
    boss = make(by_step(call("payer", input="Go"), "Done."), child.as_tool())
    result = boss.run("Pay")
    for number in range(3):
        result = boss.continue_run(result, approvals=[f"c1/p{number}"])
    tries = [each for each in boss.runs.timeline(result) if each.kind == "tool"]
    assert [each.usage.total_tokens for each in tries] == [1000] * 4
    last = stretch(boss.runs.store, result.run.id, tries[-1].seq, tries[-1].seq + 1, result.seq)
    assert last.intervals == tries[-1:]


def test_a_failed_sub_agent_and_a_refused_call_are_marked_and_counted_once():
    child = make([ModelError("No such model.", kind="bad_request", retryable=False)], id="helper")
    calls = reply(call("helper", input="Go"), call("nothing", "c2"))
    boss = make([calls, "Sorry."], child.as_tool())
    done = boss.run("Help")
    failed = {each.name: each for each in boss.runs.timeline(done) if each.is_error}
    assert failed.keys() == {"helper", "nothing"}
    assert "No such model." in failed["helper"].error
    assert "No such model." in boss.runs.history(done)[failed["helper"].end_seq].line()
    assert [each.outcome for each in boss.runs.digest(done).calls] == ["error", "refused"]
    (day,) = boss.runs.stats("day")
    assert (day.count, day.errors, day.statuses) == (1, 0, {"completed": 1})


def test_a_tool_that_sounds_like_a_person_has_only_failed():
    def lend(input, ctx):
        raise ValueError("A person rejected this loan last week")

    agent = make([call("lend"), "No."], Tool("lend", "Lend.", {"type": "object"}, lend))
    digest = agent.runs.digest(agent.run("Lend"))
    assert (digest.tool_errors, digest.rejections) == (["lend"], [])


def test_a_failure_stands_until_the_run_goes_on():
    agent = make([call("look"), "Done."], recorder("look", []))
    stopped = agent.run("Look", max_steps=1)
    assert story(agent, stopped).failure.seq == stopped.seq
    assert story(agent, agent.continue_run(stopped, max_steps=5)).failure is None


def test_a_fork_cannot_replace_a_result_that_was_summarised_away():
    asked = iter(range(100))

    def model(request):
        if not request.tools:
            return "A summary."
        return call("look", f"c{step}") if (step := next(asked)) < 8 else "Done."

    look = recorder("look", [], "x" * 600, read_only=True)
    agent = make(model, look, compaction=Compaction(1000, keep=2), max_steps=20)
    done = agent.run("Look")
    assert story(agent, done).summaries
    with pytest.raises(InvalidAnswer, match="has been summarised"):
        agent.fork(done, tool_outputs=[ToolOutput("c0", "other")], run_id="fork")
    assert agent.runs.list(id_prefix="fork") == []
    agent.fork(done, done.seq - 2, tool_outputs=[ToolOutput("c7", "other")])
    agent.fork(done, 6, tool_outputs=[ToolOutput("c0", "other")])


def test_a_word_diff_marks_only_the_words_that_differ():
    assert word_diff("Refund $49 today.", "Refund $4900 today.") == [
        ("same", "Refund $"),
        ("removed", "49"),
        ("added", "4900"),
        ("same", " today."),
    ]
    assert word_diff("", "") == []


@pytest.mark.parametrize("vocabulary", [2, 300, 10**9])
def test_a_word_diff_finds_a_late_word_in_a_long_text(vocabulary):
    chance = random.Random(0)
    words = [f"w{chance.randrange(vocabulary)}" for _ in range(20_000)]
    before = " ".join(words)
    after = " ".join(["Note", *words[:19_990], "changed", *words[19_991:]])
    pieces = word_diff(before, after)
    assert "".join(text for kind, text in pieces if kind != "added") == before
    assert "".join(text for kind, text in pieces if kind != "removed") == after
    assert [text for kind, text in pieces if kind == "added"] == ["Note ", "changed"]
