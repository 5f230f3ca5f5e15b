"""An edit or a regenerate drops part of a conversation, and never repeats or forgets an effect."""

import json
import threading

import pytest

from tests.engine.test_background import outcomes, settle, shop
from tests.engine.test_checkpoints import whole
from tests.support import kit
from tests.support.kit import call, pending, recorder, tool
from turnwheel import Blocked, Compaction, InvalidValue, ModelSettings, ToolDecision, ToolOutput
from turnwheel.kernel.codec import fold
from turnwheel.runtime import commands
from turnwheel.runtime.io import BLOCKING, finish
from turnwheel.runtime.reading import load


def texts(result):
    return [message.content for message in result.messages if not message.hidden]


def echo(request):
    said = [m.content for m in request.messages if m.role == "user" and not m.hidden]
    return f"Heard {said[-1]}"


def test_an_edit_takes_the_place_of_a_message_and_what_followed(make):
    agent = make(echo)
    before = agent.follow_up(agent.follow_up(agent.run("one"), "two"), "three")
    result = agent.follow_up(before, "deux", replacing=2)
    assert texts(result) == ["one", "Heard one", "deux", "Heard deux"]
    assert agent.runs.get(result, before.seq).messages == before.messages
    assert agent.runs.get(result).messages == result.messages
    assert texts(agent.follow_up(result, "un", replacing=0)) == ["un", "Heard un"]
    assert agent.replay(result).divergence is None


@pytest.mark.parametrize("index", [1, 2, -3, "0", True])
def test_only_a_message_of_the_users_can_be_replaced(make, index):
    agent = make(echo)
    result = agent.run("one")
    with pytest.raises(InvalidValue, match="replacing"):
        agent.follow_up(result, "two", replacing=index)
    assert agent.runs.get(result).seq == result.seq


def test_an_edit_passes_check_input_and_lands_once_for_its_key(make):
    def check(message, run):
        if "secret" in message.content:
            raise Blocked("No.")
        return message.content.upper()

    agent = make(echo, check_input=check)
    result = agent.follow_up(agent.run("one"), "two")
    with pytest.raises(Blocked):
        agent.runs.send(result, "secret", replacing=0)
    for _ in range(2):
        agent.runs.send(result, "un", replacing=0, key="edit")
        agent.recover()
    assert (texts(agent.runs.get(result)), len(agent.client.requests)) == (["UN", "Heard UN"], 3)


def test_the_model_is_told_of_effects_in_a_dropped_part_through_any_number_of_edits(make):
    agent = make(shop, recorder("pay", [], "Paid."), recorder("look", [], read_only=True))
    result = agent.follow_up(agent.run('pay {"cents": 5}'), "look")
    for text in ("Hello", "Hi"):
        result = agent.follow_up(result, text, replacing=0)
        edited, note = agent.client.requests[-1].messages
        assert (edited.content, note.hidden) == (text, True)
        assert note.content.splitlines()[1:] == [
            '{"tool": "pay", "arguments": {"cents": 5}, "outcome": "ok", "result": "Paid."}'
        ]


def test_regenerate_asks_again_and_repeats_only_lookups(make):
    paid, looked = [], []
    tools = recorder("pay", paid), recorder("look", looked, read_only=True)
    agent = make([call("pay"), call("look", "c2"), "First.", call("look", "c3"), "Second."], *tools)
    result = agent.regenerate(agent.run("Go."))
    assert [message.role for message in agent.client.requests[3].messages] == [
        "user",
        "assistant",
        "tool",
    ]
    assert (result.output, len(paid), len(looked), len(result.steps)) == ("Second.", 1, 2, 5)
    assert "First." not in texts(result)
    assert agent.replay(result).divergence is None


def test_regenerate_stays_within_the_latest_turn(make):
    agent = make(["A", call("look"), "B", "C"], recorder("look", [], read_only=True))
    result = agent.regenerate(agent.follow_up(agent.run("one"), "two"))
    assert texts(result) == ["one", "A", "two", "C"]


def test_open_questions_are_cancelled_in_sub_agents_and_in_the_background(make):
    paid = []
    pay = recorder("pay", paid, require_approval=True)
    child = kit.make(shop, pay, id="helper")
    refund = recorder("refund", paid, require_approval=True, background=True)
    agent = make(shop, child.as_tool(), refund)
    paused = agent.follow_up(agent.run("refund"), 'helper {"input": "pay"}')
    settle(agent)
    assert len(list(agent.runs.questions())) == 2
    result = agent.follow_up(paused.run.id, "Hello", replacing=0)
    assert (list(agent.runs.questions()), result.background, paid) == ([], [], [])
    assert (outcomes(result)[-1], agent.recover()) == (("c1", "cancelled"), [])
    assert not agent.runs.list(status="paused")
    assert agent.replay(result).divergence is None


def test_a_call_that_may_have_run_is_told_after_an_edit_and_still_asks_after_a_regenerate(make):
    def wire(input, ctx):
        raise TimeoutError

    agent = make(shop, tool("wire", wire))
    result = agent.regenerate(agent.run("wire"))
    assert pending(result) == [("c1", "interrupted")]
    result = agent.follow_up(result, "Hello", replacing=0)
    assert '"outcome": "unknown"' in result.messages[1].content


def test_an_edit_waits_for_the_call_in_flight_and_replaces_what_was_queued(make):
    def pay(input, ctx):
        def elsewhere():
            agent.runs.send(ctx.run_id, "queued")
            agent.runs.send(ctx.run_id, "Hello", replacing=0)
            agent.runs.send(ctx.run_id, "later")

        sender = threading.Thread(target=elsewhere)
        sender.start()
        sender.join()
        return "Paid."

    agent = make([[call("pay"), call("pay", "c2")], "Done."], tool("pay", pay))
    result = agent.run("Pay twice.")
    assert texts(result) == ["Hello", "later", "Done."]
    assert result.messages[1].content.count('"result": "Paid."') == 1


def test_a_long_run_goes_back_behind_its_checkpoints_and_its_summary():
    def model(request):
        return "A summary." if not request.cache_key else echo(request)

    agent = kit.make(model, compaction=Compaction(400))
    result, store = agent.run("0", run_id="chat"), agent.runs.store
    for turn in range(1, 120):
        result = agent.follow_up(result, f"{turn} " + "word " * 10)
        if turn in (70, 100):
            result = agent.follow_up(result, "edited", replacing=20 if turn == 70 else 66)
            assert texts(agent.runs.get("chat"))[-2:] == ["edited", "Heard edited"]
        result = agent.regenerate(result)
        assert whole(load(store, "chat")) == whole(fold("chat", store.read("chat")))
    assert load(store, "chat").checkpointed.seq > result.seq - 100
    assert agent.replay("chat").divergence is None


@pytest.mark.parametrize("later", [[], ["deux"]])
def test_an_edit_that_waits_for_a_call_is_not_lost_to_a_later_request(later):
    def pay(input, ctx):
        agent.runs.send(ctx.run_id, "un", replacing=0)
        if later:
            agent.runs.send(ctx.run_id, "deux", replacing=2)
        else:
            finish(commands.regenerate(BLOCKING, agent.runs.host, ctx.run_id))

    agent = kit.make(["Heard one", call("pay"), "Done."], tool("pay", pay))
    result = agent.follow_up(agent.run("one"), "two")
    assert (texts(result), agent.replay(result).divergence) == (["un", *later, "Done."], None)


@pytest.mark.parametrize("then", ["a message", "a timeout"])
def test_regenerating_never_forces_a_call_that_was_made(then):
    paid = []

    def pay(input, ctx):
        paid.append(input)
        if then == "a timeout":
            raise TimeoutError
        agent.runs.send(ctx.run_id, "Thanks.", key="once")

    def model(request):
        return call("pay") if request.settings.tool_choice else "Paid."

    agent = kit.make(model, tool("pay", pay), settings=ModelSettings(tool_choice="pay"))
    result = agent.regenerate(agent.run("Pay."))
    if then == "a timeout":
        result = agent.continue_run(result, tool_outputs=[ToolOutput("c1", "It went through.")])
    assert (result.output, paid) == ("Paid.", [{}])


@pytest.mark.parametrize(
    ("answer", "told"), [(None, ["open"]), ("rejections", []), ("approvals", ["ok"])]
)
def test_the_note_says_how_a_background_call_really_stood(make, answer, told):
    agent = make(shop, recorder("refund", [], require_approval=True, background=True))
    first = agent.run("refund")
    settle(agent)
    if answer:
        agent.continue_run(first.background[0], **{answer: ["c1"]})
        settle(agent)
    messages = agent.follow_up(first.run.id, "Hello", replacing=0).messages
    notes = [each.content for each in messages if each.background and not each.outcome]
    assert [json.loads(note.splitlines()[1])["outcome"] for note in notes] == told


def test_an_edit_keeps_the_whole_outcome_of_an_earlier_background_call(make):
    receipt = "Refunded. " * 100 + "Number 77."
    agent = make(shop, recorder("refund", [], receipt, require_approval=True, background=True))
    second = agent.follow_up(agent.run("refund"), "Hello")
    settle(agent)
    agent.continue_run(second.background[0], approvals=["c1"])
    settle(agent)
    edited = agent.follow_up(second.run.id, "Goodbye", replacing=4)
    assert outcomes(edited) == [("c1", "ok")] and edited.messages[5].content.endswith(receipt)
    assert agent.replay(edited).divergence is None


def test_a_call_in_doubt_is_told_with_the_arguments_that_it_ran_with(make):
    def wire(input, ctx):
        raise TimeoutError

    agent = make(shop, tool("wire", wire, require_approval=True))
    edit = ToolDecision("c1", input={"amount": 50})
    in_doubt = agent.continue_run(agent.run('wire {"amount": 500}'), approvals=[edit])
    rejected = agent.continue_run(in_doubt, rejections=["c1"])
    assert rejected.messages[2].edited_input == edit.input
    note = agent.follow_up(rejected, "Hello", replacing=0).messages[1].content
    assert '"arguments": {"amount": 50}' in note and "500" not in note


def test_an_edit_keeps_the_notice_that_an_earlier_call_is_held_up():
    def deps(run):
        assert not run.parent_id

    agent = kit.make(shop, recorder("refund", [], background=True), setup={"deps": deps})
    agent.follow_up(agent.run("refund", run_id="run"), "Hello")
    settle(agent)
    assert "has held up" in agent.follow_up("run", "Goodbye", replacing=4).messages[5].content


def test_a_history_keeps_what_a_person_edited():
    agent = kit.make(shop, recorder("wire", [], require_approval=True))
    edit = ToolDecision("c1", input={"amount": 50})
    done = agent.continue_run(agent.run('wire {"amount": 500}'), approvals=[edit])
    assert agent.run("Hello", history=done.messages).messages[2].edited_input == edit.input
