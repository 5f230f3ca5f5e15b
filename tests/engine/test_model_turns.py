import dataclasses
import datetime
from typing import TypedDict

import attrs
import pydantic
import pytest

from tests.support.kit import call, make, recorder, reply, results
from turnwheel import (
    AgentError,
    Image,
    Message,
    ModelError,
    ModelSettings,
    ProviderData,
    RunConflict,
    RuntimeContext,
    ToolCall,
    define_tool,
    window,
)


def test_overrides_last_through_pauses_and_a_limit_can_be_raised(make):
    pay = recorder("pay", [], require_approval=True)
    agent = make([call("pay"), "done"], pay)
    paused = agent.run({"order": 7}, model="test/large", max_steps=1, labels={"tenant": "a"})
    assert (paused.messages[0].content, paused.run.input) == ('{"order":7}', {"order": 7})
    stopped = agent.continue_run(paused, approvals=["c1"])
    assert (stopped.run.status, stopped.run.stop_reason) == ("failed", "max_steps:1")
    assert agent.continue_run(stopped, max_steps=2).output == "done"
    assert [request.model for request in agent.client.requests] == ["test/large"] * 2
    assert [len(agent.runs.list(labels={"tenant": t})) for t in "ab"] == [1, 0]


def test_an_id_that_exists_is_a_conflict_but_submit_is_repeatable(make):
    agent = make(["one"])
    submitted = agent.submit("hello", run_id="r")
    assert (submitted.run.status, submitted.seq) == ("running", 0)
    assert agent.submit("hello", run_id="r") == submitted
    for again in (lambda: agent.run("hello", run_id="r"), lambda: agent.submit("bye", run_id="r")):
        with pytest.raises(RunConflict):
            again()
    assert agent.continue_run("r").output == "one"
    assert agent.continue_run("r") == agent.submit("hello", run_id="r")


def test_a_failure_is_saved_raised_and_continuable(make):
    outage = ModelError("overloaded", kind="server", status=503)
    agent, events = make([outage, outage, outage, "back"], max_steps=1), []
    with pytest.raises(ModelError, match="overloaded") as raised:
        agent.run("go", on_event=events.append)
    failed = raised.value.result
    assert (raised.value.status, failed.run.error.kind, failed.run.error.retryable) == (
        503,
        "server",
        True,
    )
    assert [e.event_type for e in events[2:]] == [*["model.request.retrying"] * 2, "run.failed"]
    assert agent.runs.get(failed) == failed
    assert agent.recover() == []
    assert [run.status for run in agent.recover(retry_failed=True)] == ["completed"]
    assert [(s.status, s.model_attempts) for s in agent.runs.get(failed).steps] == [
        ("completed", 4)
    ]


@pytest.mark.parametrize(
    "error", [ModelError("no", retryable=False), ModelError("later", retry_after=600)]
)
def test_some_failures_are_not_retried(make, error):
    agent = make([error, "unused"])
    with pytest.raises(ModelError):
        agent.run("go")
    assert len(agent.client.requests) == 1


def test_retry_after_is_waited_out(make):
    agent = make([ModelError("slow down", retry_after=0.05), "ok"], retry_backoff=None)
    retry, answer = agent.runs.history(agent.run("go"))[-2:]
    assert retry.details["delay"] == 0.05
    assert answer.at_ms - retry.at_ms >= 49


def test_fallbacks_take_over_for_the_step(make):
    down = ModelError("down")
    script = [down, down, ModelError("quota", retryable=False), call("look"), "done"]
    agent = make(script, recorder("look", []), model_retries=1, fallback_models=["b", "c"])
    done = agent.run("go")
    assert [r.model for r in agent.client.requests] == [
        "test/model",
        "test/model",
        "b",
        "c",
        "test/model",
    ]
    assert [step.model_attempts for step in done.steps] == [4, 1]
    assert agent.replay(done).divergence is None


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        (reply("I cannot.", tokens=5, finish_reason="refusal"), "refusal"),
        (reply(call("look"), tokens=5, finish_reason="content_filter"), "refusal"),
        (reply("The answer is", tokens=5, finish_reason="length"), "truncated"),
        (reply(" ", tokens=5), "empty_reply"),
    ],
)
def test_an_unusable_reply_never_completes(make, response, kind):
    agent = make([response, "whole"])
    with pytest.raises(ModelError) as raised:
        agent.run("go")
    assert (raised.value.kind, raised.value.result.usage.total_tokens) == (kind, 5)
    assert [m.content for m in agent.continue_run(raised.value.result).messages] == ["go", "whole"]


def test_calls_that_cannot_run_get_an_error_each(make):
    log = []
    broken = [call("nope"), ToolCall("c2", "look", '{"a": '), ToolCall("c3", "look", [1])]
    cut = reply(call("look", "c4"), finish_reason="length")
    told = results(make([broken, cut, "done"], recorder("look", log)).run("go"))
    assert log == []
    assert "Unknown tool 'nope'. Available tools: look" in told["c1"]
    assert all("not a valid JSON object" in told[id] for id in ("c2", "c3"))
    assert "cut off" in told["c4"]


def test_call_ids_become_unique_and_portable(make):
    calls = [call("look", id) for id in ("", "a", "a", "x/y", "z" * 65)]
    done = make([calls, call("look", "a"), "done"], recorder("look", [])).run("go")
    ids = [each.id for step in done.steps for each in step.tool_calls]
    assert ids == list(results(done))
    assert len(set(ids)) == 6
    assert ids[1] == "a"


@attrs.define
class AttrsVisit:
    day: datetime.date


@dataclasses.dataclass
class DataVisit:
    day: datetime.date


class DictVisit(TypedDict):
    day: datetime.date


class ModelVisit(pydantic.BaseModel):
    day: datetime.date


@pytest.mark.parametrize("kind", [AttrsVisit, DataVisit, DictVisit, ModelVisit])
def test_an_invalid_answer_goes_back_and_a_valid_one_is_typed(make, kind):
    agent = make(
        ["Monday", '{"day":"soon"}', '```json\n{"day":"2027-01-04"}\n```'], output_type=kind
    )
    done = agent.run("When?")
    assert done.output == kind(day=datetime.date(2027, 1, 4))
    assert agent.runs.get(done).output == {"day": "2027-01-04"}
    assert agent.client.requests[0].output_schema["required"] == ["day"]
    assert "not JSON" in done.messages[2].content


def test_invalid_answers_are_bounded(make):
    agent = make(lambda request: "{}", output_type={"required": ["a"]}, output_retries=1)
    with pytest.raises(ModelError, match='"a" is a required') as raised:
        agent.run("go")
    assert (raised.value.kind, len(agent.client.requests)) == ("invalid_output", 2)


def test_images_and_settings_reach_the_model(make):
    agent = make(["a cat"], settings=ModelSettings(temperature=0.2, extra={"seed": 1}))
    question = Message.user("What is this?", images=[Image.from_bytes(b"\x89PNG", "image/png")])
    done = agent.run(question)
    assert agent.client.requests == [agent.runs.request(done, 0)]
    assert agent.client.requests[0].messages == [question]
    assert agent.client.requests[0].settings.temperature == 0.2


def test_per_turn_choices_follow_the_context_through_a_restart(make):
    @define_tool
    def log_in(ctx: RuntimeContext) -> str:
        ctx.update_context(user="u1")
        return "in"

    @define_tool(require_approval=True)
    def log_out(ctx: RuntimeContext) -> str:
        ctx.update_context(user=None)
        return "out"

    def build(replies, store):
        return make(
            replies,
            store=store,
            model=lambda run: "big" if run.context["user"] else "small",
            instructions=lambda run: f"Step {run.step_index}.",
            settings=lambda run: ModelSettings(max_tokens=100 + len(run.messages)),
            tools=lambda run: [log_out] if run.context["user"] else [log_in],
        )

    first = build(
        [call("log_out", "c0"), call("log_in"), [call("log_out", "c2"), call("log_out", "c3")]],
        "memory:",
    )
    paused = first.run("go", context={"user": None, "plan": "pro"})
    assert "Unknown tool" in results(paused)["c0"]
    first.continue_run(paused, approvals=["c2"])
    second = build(["bye"], first.runs.store)
    done = second.continue_run(paused, approvals=["c3"])
    assert (results(done)["c3"], done.run.context) == ("out", {"user": None, "plan": "pro"})
    sent = [*first.client.requests, *second.client.requests]
    assert [(r.model, r.tools[0].id) for r in sent[1:]] == [
        ("small", "log_in"),
        ("big", "log_out"),
        ("small", "log_in"),
    ]
    assert sent == [second.runs.request(done, step) for step in range(4)]
    assert second.replay(done).divergence is None


def test_a_hook_that_raises_fails_the_run_and_loses_nothing(make):
    log = []
    agent = make(
        [call("look")], recorder("look", log), instructions=lambda run: ["Hi"][run.step_index]
    )
    with pytest.raises(AgentError, match=r"hook.*out of range") as raised:
        agent.run("go")
    fixed = make(["done"], recorder("look", log), store=agent.runs.store)
    assert (fixed.continue_run(raised.value.result).output, len(log)) == ("done", 1)


def test_a_window_keeps_calls_with_results_and_rescues_an_overflow(make):
    def model(request):
        if len(request.messages) > 6:
            raise ModelError("too long", kind="context_overflow", retryable=False)
        return "done" if len(log) == 8 else [call("look", ""), call("look", "")]

    log = []
    agent = make(model, recorder("look", log))
    with pytest.raises(ModelError) as raised:
        agent.run("go")
    assert raised.value.result.run.error.kind == "context_overflow"
    agent = make(model, recorder("look", log), store=agent.runs.store, shape_messages=window(1))
    done = agent.continue_run(raised.value.result)
    assert len(done.messages) == 14
    assert agent.client.requests[-1].messages == [done.messages[0], *done.messages[-4:-1]]
    assert agent.runs.request(done) == agent.client.requests[-1]


def test_what_a_hook_writes_is_stored_once(make):
    def shorten(run):
        *old, last = run.messages
        return [attrs.evolve(m, content="<elided>") if m.role == "tool" else m for m in old] + [
            last
        ]

    script = [*[call("look", "")] * 30, "done"]
    agent = make(script, recorder("look", [], "long"), max_steps=31, shape_messages=shorten)
    done = agent.run("go")
    assert set(results(done).values()) == {"long"}
    assert agent.runs.export(done).count("<elided>") == 29
    assert [agent.runs.request(done, step) for step in range(31)] == agent.client.requests


def test_a_hook_cannot_part_a_call_from_its_result(make):
    agent = make([call("look")], recorder("look", []), shape_messages=lambda run: run.messages[-1:])
    with pytest.raises(AgentError, match="result 'c1' has no call"):
        agent.run("go")


def test_a_client_that_mutates_its_reply_afterwards_cannot_change_the_run():
    input, opaque, seen = {"order": {"id": "A-1"}}, {"signature": ["first"]}, []
    calls = [ToolCall("c1", "refund", input)]
    message = Message("assistant", "", calls, provider_data=ProviderData("test", opaque))

    def gate(final, ctx):
        input["order"]["id"] = "B-2"
        opaque["signature"].append("second")
        calls.append(ToolCall("c2", "refund", {}))

    agent = make([message, "Done."], recorder("refund", seen, require_approval=gate))
    result = agent.run("Refund A-1.")
    assert seen == [{"order": {"id": "A-1"}}]
    assert result.messages[1].tool_calls == (ToolCall("c1", "refund", {"order": {"id": "A-1"}}),)
    assert result.messages[1].provider_data.data == {"signature": ["first"]}
    assert agent.runs.get(result).messages == result.messages


@pytest.mark.parametrize(
    "option", ["instructions", "tools", "settings", "shape_messages", "stop_when", "check_output"]
)
def test_a_failed_hook_is_named_and_its_traceback_is_kept(make, option):
    def broken(*args):
        raise KeyError("tier")

    hooks = {"instructions": lambda view: "Fine.", option: broken}
    agent = make(["Hi."], **hooks | ({option: [broken]} if option == "stop_when" else {}))
    with pytest.raises(AgentError, match=f"{option} (hook )?of agent 'support' failed"):
        agent.run("Go.", run_id="r1")
    assert "in broken" in agent.runs.history("r1")[-1].details["traceback"]
    assert agent.replay("r1").divergence is None
