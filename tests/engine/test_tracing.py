import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, recorder, reply
from turnwheel import Message, ModelError, ModelResponse, Tool, UsageSummary
from turnwheel.integrations.otel import OpenTelemetry


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


def test_spans_nest_link_across_a_pause_and_hold_no_content(traced, make):
    provider, spans = traced

    def pay(input, ctx):
        provider.get_tracer("app").start_span("query").end()
        raise ValueError("private")

    tool = Tool("pay", "", ANY_OBJECT, pay, require_approval=True, timeout=30)
    script = [ModelError("private", kind="server"), reply(call("pay", to="private"), tokens=7)]
    first = make(script, tool, setup={"tracer": OpenTelemetry(provider)}, model="openai:gpt")
    paused = first.run("private")
    second = make(
        ["private"], tool, store=first.runs.store, setup={"tracer": OpenTelemetry(provider)}
    )
    second.continue_run(paused, approvals=["c1"])
    failed, asked, drive, query, ran, _, resumed = spans()
    assert [s.name for s in (drive, asked, ran)] == [
        "invoke_agent support",
        "chat gpt",
        "execute_tool pay",
    ]
    assert [s.parent for s in (asked, query, ran)] == [s.context for s in (drive, ran, resumed)]
    assert [link.context.span_id for link in resumed.links] == [drive.context.span_id]
    assert [s.attributes["error.type"] for s in (failed, ran)] == ["server", "tool_error"]
    assert asked.attributes["gen_ai.usage.input_tokens"] == 7
    assert drive.attributes["turnwheel.status"] == "paused"
    assert "private" not in "".join(span.to_json() for span in spans())


def test_content_is_opt_in_and_names_follow_the_conventions(traced):
    provider, spans = traced
    child = kit.make([call("look", a=1), "seen"], recorder("look", []), id="scout")
    setup = {"tracer": OpenTelemetry(provider, content=True)}
    list(
        kit.make([call("scout", input="go"), "done"], child.as_tool(), setup=setup).stream("hello")
    )
    by_name = {span.name: span for span in spans()}
    assert by_name["invoke_agent scout"].parent == by_name["execute_tool scout"].context
    assert by_name["execute_tool look"].attributes["gen_ai.tool.call.arguments"] == '{"a":1}'
    messages = json.loads(by_name["chat test/model"].attributes["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in messages] == ["text", "tool_call", "tool_call_response"]
    used = {name for span in spans() for name in span.attributes if name.startswith("gen_ai.")}
    # The conventions have moved to a repository of their own, and this package lags behind.
    assert used - {"gen_ai.usage.cache_write.input_tokens"} <= {
        v for v in vars(gen_ai_attributes).values() if isinstance(v, str)
    }


@pytest.mark.parametrize(
    ("model", "name"), [("gemini:flash", "gcp.gemini"), ("litellm:bedrock/nova", "aws.bedrock")]
)
def test_a_request_names_its_provider_and_the_response_its_own_id(model, name, traced, make):
    provider, spans = traced
    response = ModelResponse(Message.assistant("Hi"), request_id="req_1", response_id="resp_1")
    make([response], setup={"tracer": OpenTelemetry(provider)}, model=model).run("Hi")
    attributes = spans()[0].attributes
    assert name in {known.value for known in gen_ai_attributes.GenAiProviderNameValues}
    assert attributes["gen_ai.provider.name"] == name
    assert attributes["gen_ai.response.id"] == "resp_1"
    assert attributes["turnwheel.request_id"] == "req_1"


@pytest.mark.parametrize(
    ("labels", "shown"),
    [(False, []), (["tenant", "absent"], ["tenant"]), (True, ["tenant", "user"])],
)
def test_every_span_has_its_conversation_and_the_chosen_labels(labels, shown, traced, make):
    provider, spans = traced
    cached = ModelResponse(
        Message.assistant("Hi"), UsageSummary(input_tokens=9, cache_write_tokens=5)
    )
    setup = {"tracer": OpenTelemetry(provider, labels=labels)}
    agent = make([call("look"), cached], recorder("look", []), setup=setup)
    agent.run("Hi", run_id="r", labels={"tenant": "acme", "user": "ada"})
    assert len(spans()) == 4
    for span in spans():
        assert span.attributes["gen_ai.conversation.id"] == "r"
        assert [name[16:] for name in span.attributes if "turnwheel.label." in name] == shown
    assert spans()[2].attributes["gen_ai.usage.cache_write.input_tokens"] == 5


def test_a_background_call_has_one_span_in_its_conversation(traced):
    provider, spans = traced
    script, refund = [call("refund"), "On it.", "Done."], recorder("refund", [], background=True)
    agent = kit.make(script, refund, setup={"tracer": OpenTelemetry(provider)})
    agent.run("Go.", run_id="run")
    conversation = spans()[-1]
    agent.recover()
    (ran,) = (span for span in spans() if span.name == "execute_tool refund")
    (drive,) = (span for span in spans() if span.context == ran.parent)
    assert ran.attributes["gen_ai.conversation.id"] == "run"
    assert [link.context.span_id for link in drive.links] == [conversation.context.span_id]
