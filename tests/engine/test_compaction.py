import json
import re

import pytest
from attrs import evolve

from tests.support import kit
from tests.support.kit import call, recorder, reply
from turnwheel import Budget, ConfigError, Message, ModelError, Sleep, window
from turnwheel.definition.agent import Compaction
from turnwheel.kernel.model_turn import unpaired

FACT = re.compile(r"fact-\d+")


def size(request):
    return sum(len(message.content) + 20 for message in request.messages) // 4


class Model:
    """Counts tokens, has a window, and summarises by listing the facts that it was shown."""

    def __init__(self, steps, window=10**9, summary=None):
        self.steps, self.window, self.summary = steps, window, summary
        self.asked, self.summaries = [], []

    def __call__(self, request):
        if size(request) > self.window:
            return ModelError("Too long.", kind="context_overflow", retryable=False)
        assert unpaired(request.messages) is None
        if request.cache_key is None:
            self.summaries.append(request)
            facts = " ".join(sorted({*FACT.findall(request.messages[0].content)}))
            return self.summary or reply(f"Known: {facts}", tokens=size(request))
        self.asked.append(list(request.messages))
        calls = [call("look", ""), call("look", "")] if len(self.asked) < self.steps else []
        return reply("Noted.", *calls, tokens=size(request))


def agent_for(make, model, compaction, result="x" * 300, **options):
    tool = recorder("look", [], result)
    return make(model, tool, compaction=compaction, max_steps=1000, **options)


def test_summaries_are_few_counted_and_keep_the_prefix_between_them(make):
    model = Model(steps=200)
    agent = agent_for(make, model, Compaction(4000, keep=6, model="test/small"))
    done = agent.run("Remember fact-1.")
    assert len(done.messages) == 1 + 199 * 3 + 1 and len(done.steps) == 200
    assert 5 < len(model.summaries) < 15
    assert {request.model for request in model.summaries} == {"test/small"}
    summarised = sum(map(size, model.summaries))
    assert done.usage.total_tokens == sum(s.usage.total_tokens for s in done.steps) + summarised
    assert max(step.usage.total_tokens for step in done.steps) <= 4000
    pairs = zip(model.asked, model.asked[1:], strict=False)
    assert sum(later[: len(earlier)] != earlier for earlier, later in pairs) == len(model.summaries)
    assert "fact-1" in model.asked[-1][0].content
    assert model.asked[-1][1] == Message.user("Remember fact-1.")
    assert agent.runs.request(done).messages == model.asked[-1]
    count = len(model.summaries)
    assert agent.replay(done).divergence is None and len(model.summaries) == count


@pytest.mark.parametrize("shape", [None, window(3)])
def test_facts_outlast_many_turns_and_the_current_request_stays(make, shape):
    model = Model(steps=0)
    agent = agent_for(make, model, Compaction(500, keep=2), shape_messages=shape)
    result = agent.run("fact-0")
    for turn in range(1, 40):
        result = agent.follow_up(result, said := f"fact-{turn} {'so ' * 60}")
        assert model.asked[-1][-1].content == said
    assert "fact-0 " in model.summaries[-1].messages[0].content
    assert len(model.asked[-1]) <= (4 if shape else 20)
    assert agent.replay(result).divergence is None


def test_an_overflow_is_summarised_and_not_met_again(make):
    model = Model(steps=60, window=2000)
    agent = agent_for(make, model, Compaction(100_000))
    done = agent.run("fact-1")
    assert done.output == "Noted." and "fact-1" in model.asked[-1][0].content
    assert sum(each.trigger == "overflow" for each in agent.runs.history(done)) == 1
    assert agent.replay(done).divergence is None


def test_an_overflow_that_nothing_can_shorten_fails_at_once(make):
    agent = agent_for(make, Model(steps=0, window=100), Compaction(1000))
    with pytest.raises(ModelError, match="Too long"):
        agent.run("x" * 2000)
    assert len(agent.client.requests) == 1


def test_a_history_far_past_the_window_is_summarised_in_parts(make):
    model = Model(steps=0, window=1500)
    history = [
        message
        for n in range(100)
        for message in (Message.user(f"fact-{n} {'so ' * 50}"), Message.assistant("Yes."))
    ]
    agent_for(make, model, Compaction(1000, keep=2)).run("And?", history=history)
    assert len({fact for m in model.asked[0] for fact in FACT.findall(m.content)}) == 100


def test_a_large_result_is_clipped_kept_whole_and_paged_through(make):
    text, pages = "".join(f"{n:05} " for n in range(2000)), []

    def model(request):
        last = request.messages[-1]
        if request.cache_key is None:
            return "Reading."
        if last.role == "user":
            return call("look")
        page, _, note = last.content.partition("\n[Clipped")
        pages.append(page)
        assert "read_clipped_result" in [tool.id for tool in request.tools]
        if not note:
            return "Read."
        offset = int(re.search(r"offset (\d+)", note)[1])
        return call("read_clipped_result", "", tool_call_id="c1", offset=offset)

    agent = agent_for(make, model, Compaction(2000), result=text)
    done = agent.run("Read it.")
    assert "".join(pages) == text == done.messages[2].content and max(map(len, pages)) <= 2000
    assert agent.replay(done).divergence is None


@pytest.mark.parametrize("input", [{"tool_call_id": "no", "offset": 0}, {"tool_call_id": "c1"}])
def test_a_bad_page_is_an_error_result(make, input):
    script = [call("look"), call("read_clipped_result", "c2", **input), "Done."]
    done = agent_for(make, script, Compaction(2000)).run("Go.")
    assert "error" in json.loads(kit.results(done)["c2"])


@pytest.mark.parametrize("summary", [reply(" ", tokens=1), reply("Half", finish_reason="length")])
def test_an_unusable_summary_replaces_nothing_and_can_be_tried_again(make, summary):
    model = Model(steps=20, summary=summary)
    agent = agent_for(make, model, Compaction(1000))
    with pytest.raises(ModelError, match="summary") as failure:
        agent.run("fact-1")
    model.summary = None
    assert agent.continue_run(failure.value.result).output == "Noted."
    assert "fact-1" in model.asked[-1][0].content


def test_a_summary_counts_against_the_budget_and_is_not_streamed():
    model = Model(steps=20, summary=reply("Secret summary.", tokens=10**6))
    agent = agent_for(kit.make, model, Compaction(1000), budget=Budget(tokens=10**6))
    *events, stopped = agent.stream("Go.")
    assert stopped.run.stop_reason == "max_tokens:1000000" and len(model.summaries) == 1
    assert [e.event_type for e in events[-3:-1]] == ["compaction.started", "compaction.completed"]
    assert "Secret" not in str(events)


@pytest.mark.parametrize("options", [{"at_tokens": 0}, {"at_tokens": 9, "keep": -1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError, match="Compaction"):
        Compaction(**options)


def test_a_clipped_result_of_a_history_can_be_paged_by_an_agent_with_no_tools():
    agent = kit.make(["Done."], compaction=Compaction(1000))
    result = Message("tool", "z" * 5000, tool_call_id="c1")
    agent.run("Go on", history=[Message.user("Hi"), Message.assistant("", [call("t")]), result])
    assert [spec.id for spec in agent.client.requests[-1].tools] == ["read_clipped_result"]


@pytest.mark.parametrize(
    "options", [{"compaction": Compaction(1000, keep=2)}, {"shape_messages": window(6)}]
)
def test_requests_stay_bounded_in_a_turn_that_takes_many_messages(options):
    def model(request):
        is_summary = "Write the summary" in request.instructions
        return "So far, so good." if is_summary else call("wait", f"c{len(agent.client.requests)}")

    clock, wait = kit.Clock(), recorder("wait", [], Sleep(60))
    agent = kit.make(model, wait, max_steps=500, setup=clock.setup, **options)
    run = agent.run("Watch my parcel")
    for _ in range(60):
        agent.runs.send(run, "Any news? " * 36)
        clock.advance(61)
        agent.recover()
    shown = [message.content for message in agent.runs.request(run.run.id).messages]
    assert "Watch my parcel" in shown and sum(map(len, shown)) < 6000


def test_a_reviewers_note_does_not_push_the_users_latest_message_out_of_view():
    steps = [kit.call("look", f"c{n}") for n in range(8)]

    def model(request):
        is_summary = "Write the summary" in request.instructions
        return "A summary." if is_summary else steps.pop() if steps else "Done."

    look, review = kit.recorder("look", [], "x" * 900), lambda ctx: ctx.step_index == 1
    options = {"compaction": Compaction(1000, keep=2), "max_steps": 20}
    agent = kit.make(model, look, human_review=review, **options)
    agent.submit("Order A", run_id="r")
    agent.runs.send("r", "No, order B")
    agent.continue_run(agent.continue_run("r"), human_input="Be brief")
    summary, *said = [m.content for m in agent.client.requests[-1].messages if m.role == "user"]
    assert "A summary." in summary and said == ["Order A", "No, order B", "Be brief"]


def test_what_shape_messages_hides_is_hidden_from_the_summary(make):
    def mask(run):
        shown = (m for m in window(4)(run) if "private" not in m.content)
        return [evolve(m, content=m.content.replace("4111", "XXXX")) for m in shown]

    model = Model(steps=0)
    agent = agent_for(make, model, Compaction(500, keep=2), shape_messages=mask)
    history = [Message.user("This is private."), Message.assistant("Yes.")]
    result = agent.run("fact-0 4111", history=history)
    for turn in range(1, 20):
        result = agent.follow_up(result, f"fact-{turn} 4111 {'so ' * 60}")
    sent = str([list(request.messages) for request in agent.client.requests])
    assert "4111" not in sent and "private" not in sent
    assert "fact-0 XXXX" in model.summaries[0].messages[0].content
    assert agent.replay(result).divergence is None
