"""Reasoning and signatures go back unchanged, and only to the model that made them."""

import json

import pytest
from attrs import evolve

from tests.clients.replies import (
    ARGUMENTS,
    OPENAI_ITEMS,
    REASONING,
    answer,
    ask,
    body_for,
    delta,
    messages_stream,
    read,
    sse,
)
from tests.clients.server import KEY, respond, stream
from turnwheel import (
    AgentDefinition,
    ModelError,
    ModelRequest,
    ModelSettings,
    create_agent,
    define_tool,
)

BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "OPAQUE"},
    {"type": "text", "text": "Checking"},
    {"type": "redacted_thinking", "data": "OPAQUE"},
    {"type": "text", "text": " now"},
    {"type": "tool_use", "id": "c1", "name": "refund", "input": {"order": "A-1"}},
]
CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": ARGUMENTS}}
SIGNATURE = {"google": {"thought_signature": "OPAQUE"}}
DETAILS = [
    {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "OPAQUE"},
    {"type": "reasoning.encrypted", "index": 0, "data": "OPAQUE"},
]
CHAT = {
    "gemini": {"role": "assistant", "tool_calls": [{**CALL, "extra_content": SIGNATURE}]},
    "deepseek": {"role": "assistant", "tool_calls": [CALL], "reasoning_content": "OPAQUE"},
    "openrouter": {"role": "assistant", "tool_calls": [CALL], "reasoning_details": DETAILS},
}
REPLIES = {
    "openai": {"output": OPENAI_ITEMS},
    "anthropic": {"content": BLOCKS},
    **{provider: {"choices": [{"message": message}]} for provider, message in CHAT.items()},
}
RESENT = {
    "openai": OPENAI_ITEMS,
    "anthropic": [{"role": "assistant", "content": BLOCKS}],
    **{provider: [message] for provider, message in CHAT.items()},
}
STREAMS = {
    "openai": sse(
        {"type": "response.output_item.added", "item": {**REASONING, "encrypted_content": "OP"}},
        {"type": "response.output_item.done", "item": REASONING},
        {
            "type": "response.completed",
            "response": {"output": [{"type": "reasoning", "id": "rs_1"}, *OPENAI_ITEMS[1:]]},
        },
    ),
    "anthropic": messages_stream({"content": BLOCKS}),
    "gemini": sse(
        delta(tool_calls=[CALL]), delta("stop", tool_calls=[{"extra_content": SIGNATURE}])
    ),
    "deepseek": sse(
        delta(reasoning_content="OPA"), delta("stop", reasoning_content="QUE", tool_calls=[CALL])
    ),
    "openrouter": sse(
        delta(reasoning_details=[{**DETAILS[0], "text": "a", "signature": None}]),
        delta(reasoning_details=[{**DETAILS[0], "text": "b"}, DETAILS[1]]),
        delta("stop", tool_calls=[CALL]),
    ),
}


@define_tool(require_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "refunded"


def history(body):
    return body.get("input") or body["messages"]


@pytest.mark.parametrize("provider", REPLIES)
def test_a_stream_gives_the_same_data_with_no_copy_of_text_or_arguments(provider):
    message = read(provider, REPLIES[provider]).message
    assert read(provider, STREAMS[provider]).message == message
    assert "Checking" not in repr(message.provider_data)
    assert "A-1" not in repr(message.provider_data)


@pytest.fixture
def resume(server, monkeypatch, tmp_path):
    """Pauses on one provider's reply, then continues from the file with a new agent and client."""

    def resume(provider, model=None):
        for name in REPLIES:
            monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
            monkeypatch.setenv(f"{name.upper()}_BASE_URL", server.url)
        server.will(respond(REPLIES[provider]), answer("Done"))
        definition = AgentDefinition("support", f"{provider}:m", tools=[refund])
        store = f"sqlite:///{tmp_path}/runs.db"
        run_id = create_agent(definition, store=store).run("Refund A-1").run.id
        agent = create_agent(definition, store=store)
        assert agent.continue_run(run_id, approvals=["c1"], model=model).output == "Done"
        return server.requests[1].body

    return resume


@pytest.mark.parametrize("provider", REPLIES)
def test_data_survives_a_pause_and_a_restart(resume, provider):
    assert history(resume(provider))[1:-1] == RESENT[provider]


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("openai", "anthropic:m"),
        ("anthropic", "deepseek:m"),
        ("deepseek", "gemini:m"),
        ("gemini", "openai:m"),
        ("openrouter", "openrouter:other"),
    ],
)
def test_data_stays_behind_when_the_run_changes_provider(resume, provider, model):
    text = json.dumps(resume(provider, model))
    assert "A-1" in text
    assert not any(mark in text for mark in ("OPAQUE", "fc_1", "msg_1"))


@pytest.mark.parametrize("provider", REPLIES)
def test_ids_text_and_arguments_come_from_the_message(provider):
    message = read(provider, REPLIES[provider]).message
    call = evolve(message.tool_calls[0], id="new-id", input={"order": "B-2"})
    text = json.dumps(
        body_for(provider, messages=[evolve(message, content="Edited", tool_calls=[call])])
    )
    assert all(mark in text for mark in ("OPAQUE", "new-id", "B-2", "Edited"))
    assert not any(mark in text for mark in ('"c1"', "A-1", "Checking"))


def test_reasoning_without_content_is_dropped_with_the_turns_ids():
    items = [{"type": "reasoning", "id": "rs_1", "summary": []}, *OPENAI_ITEMS[1:]]
    resent = body_for("openai", messages=[read("openai", {"output": items}).message])["input"]
    assert [(item["type"], item.get("id")) for item in resent] == [
        ("message", None),
        ("function_call", None),
    ]
    assert resent[0]["phase"] == "commentary"


def test_the_gateway_gets_no_ids_that_point_at_reasoning():
    resent = body_for("phaseo", messages=[read("phaseo", REPLIES["openai"]).message])["input"]
    assert [item.get("id") for item in resent] == ["rs_1", None, None]


@pytest.mark.parametrize(
    ("provider", "reply", "field"),
    [
        ("openai", {"output": [REASONING]}, "input"),
        ("anthropic", {"content": BLOCKS[:1]}, "messages"),
    ],
)
def test_reasoning_that_led_to_nothing_is_not_resent(provider, reply, field):
    assert body_for(provider, messages=[read(provider, reply).message])[field] == []


def test_calls_from_elsewhere_get_the_fields_that_a_provider_demands():
    messages = [read("anthropic", REPLIES["anthropic"]).message]
    assert body_for("deepseek", messages=messages)["messages"][0]["reasoning_content"] == ""
    (call,) = body_for("gemini", messages=messages)["messages"][0]["tool_calls"]
    assert (
        call["extra_content"]["google"]["thought_signature"] == "skip_thought_signature_validator"
    )


@pytest.mark.parametrize("thinking", [{}, {"type": "enabled", "budget_tokens": 1024}])
def test_anthropic_may_drop_thinking_whose_conversation_changed(server, connect, thinking):
    client = connect("anthropic", headers={"anthropic-beta": "mine"})
    server.will(respond(REPLIES["anthropic"]))
    messages = [ask(client)[-1].message]
    settings = ModelSettings(extra={"thinking": thinking} if thinking else None)
    ask(client, request=ModelRequest("agent", "m", "changed", messages, settings=settings))
    first, second = server.requests
    assert (first.headers["anthropic-beta"], first.body.get("thinking")) == ("mine", None)
    assert second.headers["anthropic-beta"] == "mine,thinking-binding-controls-2026-08-01"
    binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert second.body["thinking"] == {"type": "adaptive", **thinking, **binding}


def test_an_older_claude_that_stops_thinking_is_not_told_to_adapt(server, connect):
    client, model = connect("anthropic"), "claude-sonnet-4-5"
    server.will(respond(REPLIES["anthropic"]))
    reply = ask(client, request=ModelRequest("agent", model))[-1].message
    ask(client, request=ModelRequest("agent", model, messages=[reply]))
    assert reply.provider_data and "thinking" not in server.requests[1].body


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hmm"},
        {"reasoning": "Hmm"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}]},
    ],
)
def test_plain_reasoning_goes_back_as_it_came(fields):
    sent = {"role": "assistant", "tool_calls": [CALL], **fields}
    for reply in ({"choices": [{"message": sent}]}, sse(delta("stop", **sent))):
        message = read("openai-chat", reply).message
        assert body_for("openai-chat", messages=[message])["messages"] == [sent]


def test_a_run_outlives_its_container(server, connect):
    server.will(
        respond({"content": BLOCKS, "container": {"id": "box"}}),
        respond({"error": {"message": "Container box has expired"}}, 404),
        answer("Done"),
    )
    definition = AgentDefinition("support", "m", tools=[refund], retry_backoff=0)
    agent = create_agent(definition, store="memory:", client=connect("anthropic"))
    assert agent.continue_run(agent.run("Refund"), approvals=["c1"]).output == "Done"
    assert [request.body.get("container") for request in server.requests] == [None, "box", None]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_model_that_declined_runs_no_call_and_sends_back_no_thinking(streamed):
    thinking, text, _, _, call = BLOCKS
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"q": "a"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    fallback = {"type": "fallback", "from": {"model": "first"}, "to": {"model": "second"}}
    declined = [thinking, search, found, text, call, {**search, "id": "s2"}]
    served = [fallback, {**thinking, "signature": "SECOND"}, {**call, "id": "c2"}]
    reply = {"content": declined + served, "model": "second"}
    response = read("anthropic", messages_stream(reply) if streamed else reply)
    assert ([c.id for c in response.message.tool_calls], response.model) == (["c2"], "second")
    (resent,) = body_for("anthropic", messages=[response.message])["messages"]
    assert resent["content"] == [search, found, text, *served]


BETWEEN_TOOLS = {"type": "between_tools"}
STALE = {
    "error": {"message": "Invalid `signature`. The block is bound to a different conversation."}
}


@pytest.mark.parametrize(
    "settings", [{"reasoning_effort": "none"}, {"extra": {"thinking": BETWEEN_TOOLS}}]
)
def test_thinking_between_tools_takes_no_binding(settings):
    model = {"model": "claude-sonnet-5-5", "settings": ModelSettings(**settings)}
    reply = read("anthropic", REPLIES["anthropic"], **model).message
    assert body_for("anthropic", "stream", messages=[reply], **model)["thinking"] == BETWEEN_TOOLS


@pytest.mark.parametrize("method", ["generate", "astream"])
@pytest.mark.parametrize("provider", ["openrouter", "anthropic"])
def test_thinking_that_is_refused_as_stale_is_left_out_from_then_on(
    provider, method, server, connect
):
    client, old = connect(provider), read(provider, REPLIES[provider]).message
    new = read(provider, json.loads(json.dumps(REPLIES[provider]).replace("OPAQUE", "NEW"))).message
    server.will(respond(STALE, 400), answer("Done"))
    for messages in ([old], [evolve(old), new]):
        response = ask(client, method, ModelRequest("agent", "m", messages=messages))[-1]
        assert response.message.content == "Done"
    sent = [json.dumps(request.body) for request in server.requests]
    assert ["OPAQUE" in text for text in sent] == [True, False, False]
    assert "A-1" in sent[1] and "NEW" in sent[2]
    server.will(respond(STALE, 400))
    with pytest.raises(ModelError, match="different conversation"):
        ask(client, method)
    assert len(server.requests) == 2


def test_a_stream_asks_for_the_reasoning_that_is_otherwise_left_out():
    assert body_for("openai", "stream", model="gpt-5")["reasoning"] == {"summary": "auto"}
    thinking = body_for("anthropic", "stream", model="claude-opus-5-5")["thinking"]
    assert thinking == {"type": "adaptive", "display": "summarized"}
    assert "reasoning" not in body_for("openai", model="gpt-5")
    assert "reasoning" not in body_for("openai", "stream", model="gpt-4.1")
    assert "thinking" not in body_for("anthropic", "stream", model="claude-opus-4-7")


def test_an_organisation_that_may_not_see_summaries_still_streams(server, connect):
    refusal = "Your organization must be verified to generate reasoning summaries."
    server.will(respond({"error": {"message": refusal}}, 400), answer("Hi"))
    client, request = connect("openai"), ModelRequest("agent", "gpt-5")
    assert [ask(client, "stream", request)[-1].message.content for _ in "12"] == ["Hi", "Hi"]
    assert ["reasoning" in request.body for request in server.requests] == [True, False, False]


def test_a_failure_that_a_router_calls_a_stop_is_no_answer():
    choice = {"finish_reason": "stop", "native_finish_reason": "UNEXPECTED_TOOL_CALL"}
    half = {"content": "Half"}
    plain, event = ({"choices": [{**choice, name: half}]} for name in ("message", "delta"))
    for reply in (plain, sse(event)):
        with pytest.raises(ModelError, match="unexpected_tool_call"):
            read("openrouter", reply)


@pytest.mark.parametrize(("provider", "thought"), [("deepseek", "OPAQUE"), ("openrouter", "ab")])
def test_reasoning_deltas_come_from_each_servers_field(provider, thought, server, connect):
    server.will(stream(STREAMS[provider]))
    *deltas, response = ask(connect(provider), "stream")
    shown = "".join(delta.text for delta in deltas if delta.kind == "reasoning")
    assert shown == response.message.reasoning == thought
