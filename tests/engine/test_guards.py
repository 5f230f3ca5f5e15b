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
