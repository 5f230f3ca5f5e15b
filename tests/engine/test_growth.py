"""Costs must not grow faster than the job. Each test counts calls or bytes."""

import cProfile
import difflib
import pstats
import random
from dataclasses import dataclass
from itertools import count

import pytest

from tests.support.kit import call, make, recorder, tool
from turnwheel import Compaction, Image, InvalidValue, Message, Sleep, define_tool, window
from turnwheel.features.context_edits import apply_edits, edits_for, is_same
from turnwheel.history.text import diff
from turnwheel.kernel.open_calls import OpenCall
from turnwheel.records import packed as attachments
from turnwheel.records import values
from turnwheel.runtime.reading import load
from turnwheel.schema import json_schema


def calls_made_by(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def spy(monkeypatch, holder, name):
    """The arguments of each call of a function."""
    seen, real = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args: seen.append(args) or real(*args))
    return seen


def looping(steps, look=None, **options):
    """An agent that makes `steps` calls, each with other arguments."""
    numbers = count()

    def script(request):
        number = next(numbers) % (steps + 1)
        return call("look", f"c{number}", number=number) if number < steps else "Done."

    return make(script, look or recorder("look", []), max_steps=steps + 1, **options)


def test_a_rerun_costs_the_same_for_each_call():
    def cost(steps):
        agent, reports = looping(steps), []
        agent.run("Go.", run_id="r")
        made = calls_made_by(lambda: reports.append(agent.rerun("r")))
        assert reports[0].outcome == "same"
        return made

    assert cost(200) < 2.5 * cost(100)


def test_a_changed_window_is_reported_once():
    agent = looping(30)
    agent.run("Go.", run_id="r")
    narrow = looping(30, store=agent.runs.store, shape_messages=window(4))
    assert [each.kind for each in narrow.replay("r").divergences] == ["messages"]


def test_a_diff_costs_the_same_for_each_difference():
    def cost(lines):
        old, new = ([n if n % 2 else n * sign for n in range(lines)] for sign in (1, -1))
        return calls_made_by(lambda: diff(old, new))

    assert cost(400) < 2.2 * cost(200)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("abcdefg", "abXdefgY"), ("abcdefg", "bcdef"), ("a", "b"), ("abc", "abc")),
        *(("aaxaa", "aayaa"), ("abbbcbbbd", "abbbbbbd"), ("abcdefg", "Xabcdefg")),
    ],
)
def test_a_diff_has_the_unified_form(old, new):
    lines = ([f'"{letter}\\n"' for letter in side] for side in (old, new))
    expected = difflib.unified_diff(*lines, "before", "after", n=1, lineterm="")
    assert diff(*("\n".join(side) + "\n" for side in (old, new))) == "\n".join(expected)


@dataclass
class Both:
    left: "Both | Negated | int"


@dataclass
class Negated:
    left: "Both | Negated | int"


def test_a_mistake_deep_in_a_recursive_union_is_found_one_level_at_a_time(monkeypatch):
    @define_tool
    def find(where: Both) -> str:
        """Find."""

    where, depth = "wrong", 12
    for _ in range(depth):
        where = {"left": where}
    listed = spy(monkeypatch, json_schema._Union, "validate")
    result = make([call("find", where=where), "Sorry."], find).run("Go.").messages[2].content
    assert f"where{'.left' * depth}: " in result
    assert depth <= len(listed) <= 4 * depth


def test_an_edit_of_a_long_list_looks_up_each_item_once():
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    agent = make([call("mail", to=[]), "Sent."], recorder("mail", [], require_approval=True))
    arguments = load(agent.runs.store, agent.run("Go.").run.id).calls["c1"].arguments
    arguments.given = arguments.shown = [Counted(number) for number in range(200)]
    for edit in (arguments.shown[1:], arguments.shown[::-1]):
        assert arguments.edited(edit).given == edit
    assert Counted.comparisons < 1000


def test_an_imported_history_is_packed_at_the_next_turn():
    history = [Message.user("u" * 2000), Message.assistant("a" * 2000)] * 200
    agent = make(lambda request: "Yes.")
    agent.run("Go.", history=history, run_id="r")
    last = agent.follow_up("r", "Again.")
    assert sum(map(len, agent.runs.store.read_checkpointed("r")[1])) < 2000
    assert agent.runs.get("r") == last


def test_a_parent_opens_from_a_checkpoint_while_its_sub_agent_sleeps_in_a_loop():
    now = [10**12]
    poller = looping(60, tool("look", lambda input, ctx: Sleep(1)), id="poller").as_tool()
    script = [[call("note", "c0"), call("poller", input="Poll."), call("note", "c2")], "Over."]
    agent = make(script, poller, recorder("note", []), setup={"clock": lambda: now[0]})
    agent.run("Go.", run_id="r")
    for _ in range(60):
        assert len(agent.runs.store.read_checkpointed("r")[1]) < 70
        now[0] += 1000
        agent.recover()
    result = agent.runs.get("r")
    assert [message.tool_call_id for message in result.messages[2:5]] == ["c0", "c1", "c2"]
    assert result.output == "Over." and agent.replay("r").result == result


def test_a_turn_decodes_only_the_attachments_that_it_needs(monkeypatch):
    images = [Image.from_bytes(bytes([n]) * 60_000, "image/png") for n in range(80)]
    agent = make(lambda request: "Seen.", shape_messages=window(2))
    agent.run("Hello.", run_id="r")
    for image in images:
        agent.follow_up("r", Message.user("Look.", [image]))
    hashed = spy(monkeypatch, attachments, "sha256")
    last = agent.follow_up("r", Message.user("The first again.", images[:1]))
    assert len(hashed) < 25
    assert [image for message in last.messages for image in message.images] == images + images[:1]
    assert agent.runs.export("r").count(images[0].url) == 1


@pytest.mark.parametrize(
    ("start", "grow"),
    [
        ({}, lambda was, new: {new: 1, **was}),
        ({}, lambda was, new: dict(sorted({**was, new[::-1]: 1}.items()))),
        ({"": 1}, lambda was, new: dict([*[*was.items()][1:], (new, 1), *[*was.items()][:1]])),
        ("<p>\n</p>", lambda was, new: was.replace("</p>", f"{new}\n</p>")),
    ],
)
def test_a_context_that_grows_anywhere_is_stored_as_its_differences(start, grow):
    def look(input, ctx):
        ctx.update_context(notes=lambda was: grow(was, f"{input['number']:0100}"))

    def stored(steps):
        agent = looping(steps, tool("look", look))
        context = agent.run("Go.", context={"notes": start}, run_id="r").run.context
        assert is_same(agent.runs.get("r").run.context, context)
        return sum(map(len, agent.runs.store.read("r")))

    assert stored(80) < 2.2 * stored(40)


@pytest.mark.parametrize("seed", range(5))
def test_edits_give_back_the_order_of_keys_and_lines(seed):
    chance = random.Random(seed)

    def value():
        names = chance.sample("abcdefg", chance.randrange(8))
        lines = (name * 99 + chance.choice("\n\n\r") for name in sorted(names))
        return {
            "dict": {n: n * chance.choice((300, 300, 301)) for n in names},
            "text": "".join(lines),
        }

    for _ in range(200):
        old, new = value(), value()
        assert is_same(apply_edits(old, edits_for(old, new)), new)


def test_a_value_past_the_limit_is_refused_before_it_is_read_back(monkeypatch):
    decoded = spy(monkeypatch, values.msgspec.json, "decode")
    with pytest.raises(InvalidValue, match="past the limit"):
        values.to_json(["x" * values.MAX_VALUE_BYTES], "It")
    assert not decoded


def test_a_step_between_two_summaries_does_not_grow_with_the_run():
    short, long = (looping(steps, compaction=Compaction(10**7)) for steps in (20, 200))
    short.run("Warm up.")
    assert calls_made_by(lambda: long.run("Go.")) < 10.5 * calls_made_by(lambda: short.run("Go."))


@pytest.mark.parametrize("begin", ["run", "submit"])
def test_a_message_reads_only_the_tail_however_many_are_queued(begin):
    agent = make([call("pay"), "Paid."], recorder("pay", [], require_approval=True))
    getattr(agent, begin)("Go.", run_id="r")
    texts = [random.Random(number).randbytes(100).hex() for number in range(250)]
    for text in texts:
        agent.runs.send("r", text)
        assert len(agent.runs.store.read_checkpointed("r")[1]) < 70
    agent.continue_run("r")
    result = agent.continue_run("r", approvals=["c1"])
    assert [each.content for each in result.messages if each.role == "user"] == ["Go.", *texts]
    assert agent.runs.get("r") == result


def test_answers_given_one_by_one_read_only_the_tail_and_stamp_each_question_once(monkeypatch):
    ids = [f"c{number}" for number in range(80)]
    pay = recorder("pay", [], require_approval=True)
    agent = make([[call("pay", id, to=id) for id in ids], "Paid."], pay)
    stamped = spy(monkeypatch, OpenCall, "start_deadlines")
    agent.run("Go.", run_id="r")
    for id in ids[:10]:
        agent.runs.answer("r", approvals=[id])
        assert len(agent.runs.store.read_checkpointed("r")[1]) < 70
    stamped.clear()
    for id in ids[10:20]:
        result = agent.continue_run("r", approvals=[id])
    assert len(result.run.pause.pending_tool_calls) == 60 and not stamped
