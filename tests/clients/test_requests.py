"""What goes on the wire."""

import gc
import json
import random
from functools import cache
from pathlib import Path

import jsonschema_rs
import msgspec
import pytest

from tests.clients.replies import OPENAI_ITEMS, body_for, read
from turnwheel import Image, Message, ModelError, ModelRequest, ModelSettings, ToolCall, ToolSpec
from turnwheel.testing import ClientContract
from turnwheel_clients.formats.wire import EarlierRounds, EncodedOnce
from turnwheel_clients.providers import PROVIDERS

OPENAPI = Path(__file__).parents[3] / "shared" / "openai-openapi" / "openapi.json"
CONVERSATION = ClientContract().conversation()
HISTORY = {
    "instructions": "Be brief.",
    "messages": CONVERSATION.messages,
    "tools": CONVERSATION.tools,
}
TOOLS = ToolSpec("a", "A.", {}), ToolSpec("b", "B.", {})
LOOSE = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
STRICT = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}


@cache
def validator(name):
    if not OPENAPI.exists():
        pytest.skip("OpenAI's OpenAPI file is not beside the checkout")
    # With oneOf, valid items that fit two of the alternatives would fail.
    components = json.loads(OPENAPI.read_text("utf-8").replace('"oneOf"', '"anyOf"'))["components"]
    schema = {"$ref": f"#/components/schemas/{name}", "components": components}
    return jsonschema_rs.Draft202012Validator(schema), fields_of(schema, components["schemas"])


def fields_of(schema, schemas):
    if "$ref" in schema:
        return fields_of(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    inherited = [fields_of(part, schemas) for part in schema.get("allOf", ())]
    return set(schema.get("properties", ())).union(*inherited)


@pytest.mark.parametrize("provider", ["phaseo", "openai", "openai-chat", "openrouter", "vllm"])
def test_bodies_follow_the_openapi_file(provider):
    is_responses = provider in ("phaseo", "openai")
    schema, fields = validator("CreateResponse" if is_responses else "CreateChatCompletionRequest")
    history = dict(HISTORY)
    if is_responses:
        history["messages"] += (read(provider, {"output": OPENAI_ITEMS}).message,)
    for method in ("generate", "stream"):
        for choice, output in [(None, None), ("required", STRICT), ("look_up", LOOSE)]:
            settings = ModelSettings(temperature=0, top_p=0.5, max_tokens=5, tool_choice=choice)
            body = body_for(provider, method, **history, settings=settings, output_schema=output)
            schema.validate(body)
            assert body.keys() <= fields | ({"meta"} if provider == "phaseo" else set())
    assert not schema.is_valid({**body, "tools": [{"type": "function"}]})


@pytest.mark.parametrize("provider", PROVIDERS)
def test_unset_fields_are_left_out(provider):
    assert "null" not in json.dumps(body_for(provider, **HISTORY))
    bare = body_for(provider, settings=ModelSettings(tool_choice="auto"))
    assert bare.pop("metadata", None) == (
        {"phaseo_agent_id": "agent"} if provider == "phaseo" else None
    )
    assert bare.keys() <= {"model", "input", "messages", "store", "include", "max_tokens", "stream"}


@pytest.mark.parametrize(
    ("provider", "model", "sent"),
    [
        ("ollama", "ollama:llama3:8b", "llama3:8b"),
        ("ollama", "llama3:8b", "llama3:8b"),
        ("phaseo", "vendor/model:free", "vendor/model:free"),
        ("phaseo", "phaseo:openai/gpt-5-nano", "openai/gpt-5-nano"),
        ("openai-chat", "openai-chat:gpt-5", "gpt-5"),
    ],
)
def test_only_the_clients_own_prefix_is_removed(provider, model, sent):
    assert body_for(provider, model=model)["model"] == sent


def test_anthropic_gets_alternating_turns_with_results_first():
    messages = (*CONVERSATION.messages, Message.assistant(" "), Message.user(""))
    source = {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}
    question, answer, results = body_for("anthropic", messages=messages)["messages"]
    assert question["content"][1] == {"type": "image", "source": source}
    assert answer["content"][2] == {"type": "tool_use", "id": "b", "name": "look_up", "input": {}}
    assert results == {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "tool-result"},
            {
                "type": "tool_result",
                "tool_use_id": "b",
                "content": '{"error":"cut off"}',
                "is_error": True,
            },
            *[
                {"type": "text", "text": t}
                for t in ("second-question", "third-question", "(empty)")
            ],
        ],
    }


def test_anthropic_gets_no_empty_block():
    image = Image("https://example.com/a.png")
    messages = Message("tool", "", tool_call_id="a", is_error=True), Message.user("", [image])
    result, picture = body_for("anthropic", messages=messages)["messages"][0]["content"]
    assert result["content"] == "Error"
    assert picture["source"] == {"type": "url", "url": image.url}


def test_broken_arguments_and_errors_are_resent_in_a_valid_form():
    messages = (
        Message.assistant("", [ToolCall("a", "f", '{"x')]),
        Message("tool", "no such order", tool_call_id="a", is_error=True),
    )
    call, result = body_for("openai", messages=messages)["input"]
    assert (call["arguments"], result["output"]) == ("{}", "Error: no such order")
    call, result = body_for("vllm", messages=messages)["messages"]
    assert call["tool_calls"][0]["function"]["arguments"] == "{}"
    assert result["content"] == "Error: no such order"


@pytest.mark.parametrize(
    ("provider", "settings", "expected"),
    [
        ("openai", {"max_tokens": 5}, {"max_output_tokens": 16, "store": False}),
        ("deepseek", {"max_tokens": 5}, {"max_completion_tokens": None, "max_tokens": 5}),
        ("anthropic", {"temperature": 0, "top_p": 0.5}, {"temperature": 0, "top_p": 0.5}),
        ("anthropic", {"extra": {"thinking": {"budget_tokens": 10000}}}, {"max_tokens": 18192}),
        ("anthropic", {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ("anthropic", {"tool_choice": "b"}, {"tool_choice": {"type": "tool", "name": "b"}}),
        ("openai", {"tool_choice": "b"}, {"tool_choice": {"type": "function", "name": "b"}}),
        ("deepseek", {"tool_choice": "b"}, {"thinking": {"type": "disabled"}}),
        ("deepseek", {"tool_choice": "auto"}, {"thinking": None, "tool_choice": "auto"}),
    ],
)
def test_settings_take_each_providers_form(provider, settings, expected):
    body = body_for(provider, tools=TOOLS, settings=ModelSettings(**settings))
    assert {name: body.get(name) for name in expected} == expected


def test_llamacpp_is_forced_to_a_tool_by_offering_no_other():
    body = body_for("llamacpp", tools=TOOLS, settings=ModelSettings(tool_choice="b"))
    assert body["tool_choice"] == "required"
    assert [tool["function"]["name"] for tool in body["tools"]] == ["b"]


def test_extra_merges_appends_and_removes():
    extra = {"text": {"verbosity": "low"}, "tools": [{"type": "web_search"}], "include": None}
    body = body_for(
        "openai", tools=TOOLS, output_schema=STRICT, settings=ModelSettings(extra=extra)
    )
    assert body["text"].keys() == {"format", "verbosity"}
    assert [tool["type"] for tool in body["tools"]] == ["function", "function", "web_search"]
    assert "include" not in body


def test_a_request_that_is_not_json_fails_for_good():
    with pytest.raises(ModelError, match="cannot be sent as JSON") as caught:
        body_for("openai", settings=ModelSettings(extra={"user": object()}))
    assert not caught.value.retryable


@pytest.mark.parametrize(
    ("provider", "request_fields", "format", "shown"),
    [
        ("openai-chat", {"tools": TOOLS}, "json_schema", False),
        ("openai-chat", {"output_schema": {"type": "array", "items": {"$ref": "#"}}}, None, True),
        ("deepseek", {}, "json_object", True),
        ("vllm", {}, "json_schema", True),
        ("vllm", {"tools": TOOLS}, None, True),
    ],
)
def test_a_chat_model_is_shown_the_schema_if_its_server_will_not(
    provider, request_fields, format, shown
):
    body = body_for(provider, **{"output_schema": STRICT, **request_fields})
    assert body.get("response_format", {}).get("type") == format
    assert ("in this schema" in body["messages"][0]["content"]) == shown


def test_anthropic_gets_closed_objects_without_bounds():
    number = {"type": "integer", "description": '{"minimum":1}'}
    expected = {"type": "object", "properties": {"n": number}, "additionalProperties": False}
    assert (
        body_for("anthropic", output_schema=LOOSE)["output_config"]["format"]["schema"] == expected
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"next": {"$ref": "#"}}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}}}},
        {"type": "object", "additionalProperties": {"type": "integer"}},
    ],
)
def test_anthropic_is_shown_a_schema_that_it_cannot_enforce(schema):
    body = body_for("anthropic", output_schema=schema)
    assert "output_config" not in body
    assert json.dumps(schema, separators=(",", ":")) in body["system"]


def test_a_message_is_encoded_once_and_forgotten_when_it_dies():
    encoded = []
    encode = EncodedOnce(lambda message: encoded.append(message.content) or [message.content])
    kept = Message.user("kept")
    for n in range(50):  # new messages take the addresses of dead ones
        assert bytes(encode([kept, Message.user(str(n))])[1]) == b'"%d"' % n
    gc.collect()
    assert encoded.count("kept") == 1
    assert len(encode._known) == 1


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("openai:gpt-5", "low", {"reasoning": {"effort": "low"}}),
        ("openai-chat:gpt-5", "low", {"reasoning_effort": "low"}),
        ("openrouter:x/y", "none", {"reasoning": {"effort": "none"}, "reasoning_effort": None}),
        ("deepseek:m", "none", {"thinking": {"type": "disabled"}, "reasoning_effort": None}),
        ("anthropic:claude-opus-4-7", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic:claude-opus-5", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic:claude-haiku-5-5", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic:claude-sonnet-5-5", "none", {"thinking": {"type": "between_tools"}}),
        *(
            (f"anthropic:claude-{name}", "none", {"output_config": {"effort": "low"}})
            for name in ("opus-5-5", "sonnet-5-6", "fable-5", "mythos-5-2")
        ),
        ("openrouter:anthropic/claude-opus-5.5", "none", {"reasoning": {"effort": "low"}}),
        ("anthropic:claude-opus-5-5", None, {"thinking": None, "max_tokens": 128_000}),
        ("anthropic:claude-haiku-4-5", None, {"max_tokens": 8192}),
        (
            "anthropic:claude-opus-4-7",
            "xhigh",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}},
        ),
        (
            "anthropic:claude-sonnet-4-5-20250929",
            "low",
            {"thinking": {"type": "enabled", "budget_tokens": 2048}, "max_tokens": 10240},
        ),
    ],
)
def test_reasoning_effort_takes_each_providers_form(model, effort, expected):
    settings = ModelSettings(reasoning_effort=effort)
    body = body_for(model.partition(":")[0], model=model, settings=settings)
    assert {name: body.get(name) for name in expected} == expected


def test_gemini_gets_a_result_with_a_reference_as_text():
    result = Message("tool", '{"$ref":"#/a"}', tool_call_id="a")
    assert body_for("gemini", messages=[result])["messages"][0]["content"].startswith("Result: ")


def test_anthropic_gets_no_blank_instructions():
    assert "system" not in body_for("anthropic", instructions="\n")


def test_claude_4_gets_a_thinking_budget_under_either_name():
    settings = ModelSettings(reasoning_effort="low")
    for model in ("claude-sonnet-4-20250514", "claude-4-sonnet-20250514"):
        assert body_for("anthropic", model=model, settings=settings)["thinking"]["budget_tokens"]


@pytest.mark.parametrize(
    ("model", "fields"),
    [("gpt-5", {"max_completion_tokens": 5, "store": False}), ("mistral-large", {"max_tokens": 5})],
)
def test_only_openais_models_get_its_own_chat_fields(model, fields):
    body = body_for("openai-chat", model=model, settings=ModelSettings(max_tokens=5))
    assert body == {"model": model, "messages": body["messages"], **fields}


@pytest.mark.parametrize(
    ("model", "reasons"),
    [("gpt-5-nano", True), ("o3", True), ("gpt-4.1", False), ("ft:gpt-4o-mini:acme::1", False)],
)
def test_only_a_model_that_reasons_is_asked_for_its_reasoning(model, reasons):
    assert ("include" in body_for("openai", model=model)) == reasons


@pytest.mark.parametrize("provider", ["phaseo", "openai", "openrouter", "anthropic"])
def test_remembered_rounds_change_no_byte_of_a_history_that_grows_and_changes(provider):
    def sent(wire):
        request = ModelRequest("agent", "m", messages=messages, tools=TOOLS, cache_key="key")
        return msgspec.json.encode(wire.body(request, wire.output(request), False))

    dice, messages, picture = random.Random(1), [Message.user("First")], Image("https://a.example")
    remembering, plain = (PROVIDERS[provider].wire_for("m") for _ in range(2))
    plain.split_history = lambda history: ([], list(history))
    for n in range(300):
        calls = [ToolCall(f"c{n}_{k}", "a", {}) for k in range(dice.choice([1, 12]))]
        images = dice.choice([[], [picture]])
        results = [Message("tool", "ok", tool_call_id=c.id, images=images) for c in calls]
        choices = [Message.user(str(n))], [Message.assistant(dice.choice(["", "Hi"]))]
        at = dice.randrange(1, len(messages) + 1) if dice.random() < 0.1 else len(messages)
        messages[at : at + dice.choice([1, 999])] = dice.choice(
            [*choices, [Message.assistant("", calls), *results]]
        )
        assert sent(remembering) == sent(plain)


def test_a_step_walks_only_what_is_new_and_a_dead_conversation_is_forgotten():
    walked, messages = [], [Message.user("Go")]
    split = EarlierRounds(lambda new: walked.append(len(new)) or [m.content for m in new])
    for n in range(100):
        messages += Message.assistant(f"reply {n}"), Message.user("More")
        earlier, recent = split(messages)
        assert [*earlier, *(m.content for m in recent)] == [m.content for m in messages]
        assert len(recent) <= 4
    assert max(walked) == 2
    messages.clear()
    assert not split._known
