import json
import re

import pytest
from attrs import frozen

from tests.support import kit
from tests.support.kit import call
from turnwheel import (
    AgentError,
    Blocked,
    ConfigError,
    Message,
    ModelError,
    ModelResponse,
    ProviderData,
    Retry,
    Runs,
    Tool,
    ToolDecision,
    ToolOutput,
)

CARD = "4111-1111"


def screen(message, view):
    if "forbidden" in message.content:
        raise Blocked("Not here.")
    return message.content.replace(CARD, "[card]")


def everything(agent):
    stored = [agent.runs.export(run) for run in agent.runs.list()]
    return f"{stored} {[list(request.messages) for request in agent.client.requests]}"


WAYS_IN = {
    "run": lambda agent, text: agent.run(text),
    "json": lambda agent, text: agent.run({"note": text}),
    "submit": lambda agent, text: agent.submit(text),
    "history": lambda agent, text: agent.run("Hi", history=[Message.user(text)]),
    "follow_up": lambda agent, text: agent.follow_up("r", text),
    "send": lambda agent, text: agent.runs.send("r", text),
    "fork": lambda agent, text: agent.fork("r", message=text),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_blocked_or_replaced_input_is_never_stored_or_sent(make, way):
    agent = make(lambda _: "Fine.", check_input=screen)
    before = agent.run("Hello", run_id="r")
    with pytest.raises(Blocked, match="Not here"):
        WAYS_IN[way](agent, "forbidden")
    assert agent.runs.get("r") == before and len(agent.runs.list()) == 1
    WAYS_IN[way](agent, f"It is {CARD}")
    agent.recover()
    seen = everything(agent)
    assert "[card]" in seen and CARD not in seen and "forbidden" not in seen
    assert all(agent.replay(run).divergence is None for run in agent.runs.list())


def test_the_hook_sees_what_came_before_and_may_be_async(make):
    seen = []

    async def note(message, view):
        seen.append((len(view.messages), view.context, view.deps))
        return message

    agent = make(lambda _: "Fine.", check_input=note, setup={"deps": "D"})
    agent.follow_up(agent.run("1", context={"a": 1}), "2")
    assert seen == [(0, {"a": 1}, "D"), (2, {"a": 1}, "D")]


@pytest.mark.parametrize("hook", [lambda message, view: None, lambda message, view: 1 / 0])
def test_a_broken_input_check_lets_nothing_in(make, hook):
    agent = make([], check_input=hook)
    with pytest.raises(AgentError, match="check_input"):
        agent.run("Hello")
    assert agent.runs.list() == []


def test_a_message_cannot_go_round_the_check():
    agent = kit.make(["Fine."], check_input=screen)
    with pytest.raises(ConfigError, match="checks its input"):
        Runs(agent.runs.store).send(agent.run("Hello"), "forbidden")


def test_a_sub_agent_checks_its_task(make):
    child = kit.make([], id="child", check_input=screen)
    done = make([call("child", input="forbidden"), "Done."], child.as_tool()).run("Go.")
    assert "refused the task: Not here." in kit.results(done)["c1"]


def no_cards(output, view):
    if "owe" in output:
        raise Retry("Promise nothing.")
    return output.replace(CARD, "[card]")


def texts(events):
    return "".join(e.details["text"] for e in events if e.event_type == "model.text.delta")


def test_only_an_answer_that_passed_is_shown():
    signed = Message("assistant", f"Use {CARD}.", provider_data=ProviderData("x", [CARD]))
    agent = kit.make(["We owe you.", ModelResponse(signed)], check_output=no_cards)
    *events, done = agent.stream("Go.")
    assert texts(events) == done.output == "Use [card]."
    assert [m.hidden for m in done.messages] == [False, True, True, False]
    assert "Promise nothing." in agent.client.requests[1].messages[-1].content
    for shown in (events, list(agent.runs.watch(done)), done.messages[-1]):
        assert CARD not in str(shown) and "owe" not in str(shown)
    assert agent.replay(done).divergence is None
    assert kit.make([], store=agent.runs.store).replay(done).divergence.kind == "output"


@pytest.mark.parametrize(
    ("hook", "error"), [(no_cards, ModelError), (lambda output, view: None, AgentError)]
)
def test_an_answer_that_never_passes_fails_the_run(make, hook, error):
    agent = make(lambda _: "We owe you.", check_output=hook, output_retries=1)
    with pytest.raises(error, match="check_output") as failure:
        agent.run("Go.")
    assert [m.role for m in failure.value.result.messages if not m.hidden] == ["user"]


@frozen
class Quote:
    cents: int


def test_a_typed_answer_is_checked_as_its_type(make):
    cap = lambda quote, view: Quote(min(quote.cents, 100))  # noqa: E731
    agent = make(['{"cents": 900}', '{"cents":  5}'], output_type=Quote, check_output=cap)
    done = agent.run("Go.")
    assert (done.output, done.messages[-1].content) == (Quote(100), '{"cents":100}')
    assert agent.follow_up(done, "Again.").messages[-1].content == '{"cents":  5}'


def test_a_reviewed_reply_is_held_until_it_is_accepted():
    agent = kit.make([f"It is {CARD}.", "It is on file."], human_review=lambda ctx: True)
    *first, paused = agent.stream("Go.")
    *second, paused = agent.stream(run=paused, human_input="Leave the number out.")
    assert texts([*first, *second]) == "" and paused.messages[-1].hidden
    *third, done = agent.stream(run=paused, accept=True)
    assert texts(third) == "It is on file."
    assert [m.content for m in done.messages if not m.hidden] == ["Go.", "It is on file."]
    assert CARD not in str([first, second, third, list(agent.runs.watch(done))])


def test_a_definition_may_stream_unchecked_text():
    agent = kit.make(["A draft."], human_review=lambda ctx: True, stream_unchecked=True)
    *events, _ = agent.stream("Go.")
    assert texts(events) == "A draft."


def test_a_hidden_draft_stays_hidden_as_history():
    agent = kit.make(["We owe you.", "Soon.", "Yes."], check_output=no_cards, check_input=screen)
    earlier = agent.run("When?").messages
    assert agent.run("Sure?", history=earlier).messages[:4] == earlier
    assert [message.hidden for message in earlier] == [False, True, True, False]


def test_each_sent_turn_has_its_own_output_retries(make):
    agent = make(["We owe you.", "Soon."] * 3, check_output=no_cards, output_retries=1)
    done = agent.run("When?")
    for _ in range(2):
        agent.runs.send(done, "And now?")
        assert agent.continue_run(done.run.id).output == "Soon."


def test_the_note_on_a_draft_is_not_shown_as_a_waiting_message():
    agent = kit.make(["We owe you."], check_output=no_cards, human_review=lambda ctx: True)
    *events, paused = agent.stream("Go.")
    assert paused.waiting_messages == [] and paused.run.pause.waiting_messages == ()
    assert "Promise nothing" not in str(events)


@pytest.mark.parametrize(
    "answer",
    [kit.reply(f"It is {CARD}", finish_reason="content_filter"), f'{{"cents": "{CARD}"}}'],
)
def test_an_error_does_not_quote_held_text(make, answer):
    events = []
    agent = make([answer], check_output=no_cards, output_type=Quote, output_retries=0)
    with pytest.raises(ModelError) as failure:
        agent.run("Go.", on_event=events.append)
    assert CARD not in str([events, failure.value, failure.value.result])


def test_narration_does_not_go_round_the_output_check(make):
    answer = Message("assistant", "Found it.", narration=f"I will search for {CARD}.")
    done = make([answer], check_output=no_cards).run("Go.")
    assert done.output == "Found it." and CARD not in str(done.messages)


def test_accepting_in_a_fork_shows_the_reply_whose_call_was_given_a_result(make):
    reviewed = lambda ctx: bool(ctx.response.message.tool_calls)  # noqa: E731
    agent = make([kit.reply("Looking.", call("look")), "Done."], human_review=reviewed)
    fork = agent.fork(agent.run("Go."), tool_outputs=[ToolOutput("c1", "Here.")])
    assert not any(message.hidden for message in agent.continue_run(fork, accept=True).messages)


def test_a_stream_takes_back_a_draft_that_does_not_fit_its_type():
    agent, shown = kit.make(["Five cents.", '{"cents": 5}'], output_type=Quote), ""
    *events, _ = agent.stream("Go.")
    for event in events:
        shown = "" if event.event_type == "model.deltas.discarded" else shown + texts([event])
    assert shown == '{"cents": 5}'


@pytest.mark.parametrize(
    ("text", "shown"),
    [("We owe you. Let me check.", ""), (f"Checking {CARD}.", "Checking [card].")],
)
@pytest.mark.parametrize("has_call", [True, False])
def test_text_on_the_way_to_an_answer_is_checked(text, shown, has_call):
    first = (
        kit.reply(text, call("look")) if has_call else kit.reply(text, finish_reason="pause_turn")
    )
    ran = []
    agent = kit.make([first, "Soon."], kit.recorder("look", ran), check_output=no_cards)
    *events, done = agent.stream("Go.")
    assert texts(events) == f"{shown}Soon." and len(ran) == has_call
    for seen in (events, list(agent.runs.watch(done)), agent.runs.get(done)):
        assert CARD not in str(seen) and "owe" not in str(seen)
    assert agent.replay(done).divergence is None


def test_a_hook_can_tell_an_answer_from_text_on_the_way(make):
    sign = lambda text, view: f"{text} Bye." if view.is_final else text  # noqa: E731
    script = [kit.reply("Looking.", call("look")), "Found."]
    done = make(script, kit.recorder("look", []), check_output=sign).run("Go.")
    assert [m.content for m in done.messages if m.role == "assistant"] == [
        "Looking.",
        "Found. Bye.",
    ]


@pytest.mark.parametrize("output_type", [Quote, None])
def test_text_on_the_way_that_the_hook_cannot_judge_is_dropped(make, output_type):
    hook = lambda output, view: output if output_type or json.loads(output) else None  # noqa: E731
    first = Message("assistant", "We owe you.", [call("look")], narration="We owe a lot.")
    look = kit.recorder("look", [])
    done = make([first, '{"cents": 5}'], look, check_output=hook, output_type=output_type).run(
        "Go."
    )
    assert done.run.status == "completed" and "owe" not in str(done.messages)


@pytest.mark.parametrize("way", ["continue_run", "answer"])
def test_an_end_users_reason_goes_through_the_input_check(make, way):
    pay = kit.recorder("pay", [], require_approval=True)
    agent = make([call("pay"), "Fine."], pay, check_input=screen)
    paused = agent.run("Pay.")

    def reject(reason, answer=agent.runs.answer if way == "answer" else agent.continue_run):
        answer(paused, rejections=[ToolDecision("c1", reason)], from_user=True)

    with pytest.raises(Blocked):
        reject("forbidden")
    with pytest.raises(ConfigError, match="checks its input"):
        reject("forbidden", Runs(agent.runs.store).answer)
    assert agent.runs.get(paused) == paused
    reject(f"Not {CARD}")
    agent.recover()
    assert "Not [card]" in everything(agent) and CARD not in everything(agent)


@pytest.mark.parametrize(
    ("given", "told"),
    [(f"It is {CARD}", "It is [card]"), ({"card": CARD, "n": 1}, '{"card":"[card]","n":1}')],
)
def test_an_end_users_output_goes_through_the_input_check(make, given, told):
    ask = Tool.external("ask", "Ask the user.", kit.ANY_OBJECT)
    agent = make([call("ask"), "Fine."], ask, check_input=screen)
    paused = agent.run("Pay.")
    with pytest.raises(Blocked):
        agent.runs.answer(paused, tool_outputs=[ToolOutput("c1", ["forbidden"])], from_user=True)
    assert agent.runs.get(paused) == paused
    done = agent.continue_run(paused, tool_outputs=[ToolOutput("c1", given)], from_user=True)
    assert kit.results(done) == {"c1": told} and CARD not in everything(agent)


def test_no_escape_of_json_hides_a_word_of_an_output():
    def mask(message, view):
        return re.sub(rf"\b{CARD}\b", "[card]", message.content)

    ask = Tool.external("ask", "Ask the user.", kit.ANY_OBJECT)
    agent = kit.make([call("ask"), "Fine."], ask, check_input=mask)
    output = ToolOutput("c1", {"note": f'C:\\new "card"\n{CARD}'})
    done = agent.continue_run(agent.run("Pay."), tool_outputs=[output], from_user=True)
    assert json.loads(kit.results(done)["c1"]) == {"note": 'C:\\new "card"\n[card]'}
