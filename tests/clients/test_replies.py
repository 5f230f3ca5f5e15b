"""What is read from the wire."""

import json

import httpx
import pytest
from attrs import astuple

from tests.clients.replies import FORMATS, RECORDED, ask, delta, messages_stream, mocked, read, sse
from turnwheel import ModelDelta, ModelError, ModelSettings

USAGE = {"input_tokens": 10, "output_tokens": 20}
TEXT = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}


def call_item(arguments):
    return {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}


def chat(reason=None, usage=None, **message):
    return {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}


def streamed(provider, chunks):
    return ask(mocked(provider, lambda _: httpx.Response(200, content=iter(chunks))), "stream")


@pytest.mark.parametrize("format", FORMATS)
def test_recorded_calls_read_the_same_plain_and_streamed(format):
    plain = read(FORMATS[format], json.loads((RECORDED / f"{format}-tool-call.json").read_text()))
    *deltas, last = streamed(FORMATS[format], [(RECORDED / f"{format}-tool-call.sse").read_bytes()])
    for response in (plain, last):
        (call,) = response.message.tool_calls
        assert (call.name, call.input) == ("get_order", {"order_id": "A-1042"})
        assert (response.usage.input_tokens, response.usage.output_tokens) == (188, 38)
        assert (response.finish_reason, response.message.provider_data) == ("tool_calls", None)
    assert {(d.kind, d.name) for d in deltas} == {("tool_call", "get_order")}
    assert "".join(d.text for d in deltas) == '{"order_id": "A-1042"}'


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_framing_does_not_matter(newline):
    events = b": comment\n\nid: 1\n" + sse(delta(content="ü\u2028"), delta("stop"))
    events = b'\xef\xbb\xbfdata:{"choices":[{"delta":\ndata: {"content":"a"}}]}\n\n' + events
    data = events.rstrip().replace(b"\n", newline)
    for chunks in ([data], [bytes([byte]) for byte in data]):
        assert streamed("vllm", chunks)[-1].message.content == "aü\u2028"


@pytest.mark.parametrize(
    ("provider", "reply", "reason"),
    [
        ("openai", {"output": [TEXT, {"type": "new_kind"}], "status": "new"}, "stop"),
        ("openai", {"output": [REFUSAL]}, "refusal"),
        ("openai", {"output": [call_item("")]}, "tool_calls"),
        ("openai", {"output": [call_item("{oops}")]}, "tool_calls"),
        ("openai", {"output": [call_item('{"a": ')]}, "length"),
        ("openai", {"output": [{**call_item("{}"), "status": "incomplete"}]}, "length"),
        ("openai", {"output": [TEXT], "usage": {"output_tokens": 50}}, "length"),
        (
            "openai",
            {"output": [], "incomplete_details": {"reason": "content_filter"}},
            "content_filter",
        ),
        (
            "phaseo",
            {"output": [TEXT], "status": "incomplete", "incomplete_details": None},
            "length",
        ),
        (
            "phaseo",
            {"output": [], "status": "completed", "finish_reason": "content_filter"},
            "content_filter",
        ),
        ("vllm", chat(content="Hi"), "stop"),
        ("vllm", chat("tool_calls", content="Hi"), "stop"),
        ("vllm", chat("stop", tool_calls=[{"function": {"name": "f"}}]), "tool_calls"),
        ("vllm", chat("stop", refusal="No"), "refusal"),
        ("vllm", chat("content_filter"), "content_filter"),
        ("anthropic", {"content": [], "stop_reason": "model_context_window_exceeded"}, "length"),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "refusal"),
        ("anthropic", {"content": [], "stop_reason": "pause_turn"}, "pause_turn"),
        ("anthropic", {"content": [], "stop_reason": "stop_sequence"}, "stop"),
    ],
)
def test_finish_reasons_are_normalised(provider, reply, reason):
    assert read(provider, reply, settings=ModelSettings(max_tokens=50)).finish_reason == reason


CACHED = {**USAGE, "input_tokens_details": {"cached_tokens": 4}}
CACHE_WRITE = {**CACHED, "output_tokens_details": {"cached_tokens": 3}}
PRICED = {**CACHED, "pricing_breakdown": {"total_nanos": 2_500_000, "total_cents": 0}}
CHAT_USAGE = {"prompt_tokens": 10, "completion_tokens": 20}
ANTHROPIC_USAGE = {**USAGE, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 3}


@pytest.mark.parametrize(
    ("provider", "reply", "usage"),
    [
        ("openai", {"output": [], "usage": CACHED}, (10, 20, 4, 30, None)),
        ("phaseo", {"output": [], "usage": PRICED}, (10, 20, 4, 30, 0.0025)),
        ("phaseo", {"output": [], "usage": USAGE, "cost_nanos": 0}, (10, 20, 0, 30, 0.0)),
        (
            "phaseo",
            {"output": [], "usage": CACHE_WRITE, "provider": "anthropic"},
            (17, 20, 4, 37, None),
        ),
        ("openrouter", chat(usage={**CHAT_USAGE, "cost": 0.5}), (10, 20, 0, 30, 0.5)),
        (
            "deepseek",
            chat(usage={**CHAT_USAGE, "prompt_cache_hit_tokens": 4}),
            (10, 20, 4, 30, None),
        ),
        ("gemini", chat(usage={**CHAT_USAGE, "total_tokens": 50}), (10, 40, 0, 50, None)),
        ("anthropic", {"content": [], "usage": ANTHROPIC_USAGE}, (17, 20, 4, 37, None)),
    ],
)
def test_usage_and_cost(provider, reply, usage):
    assert astuple(read(provider, reply).usage)[:5] == usage


def test_a_translated_gateway_stream():
    thought = {"type": "reasoning", "content": [{"type": "output_text", "text": "Hmm"}]}
    final = {
        "id": "native",
        "status": "incomplete",
        "output": [thought, TEXT, call_item("{}")],
        "usage": PRICED,
    }
    meta = {"routing": {"selected_provider": "anthropic"}}
    events = sse(
        ("response.reasoning_text.delta", {"delta": "Hmm"}),
        ("response.output_text.delta", {"delta": "Hi"}),
        ("response.output_item.added", {"item": call_item("{")}),
        ("response.function_call_arguments.delta", {"delta": "{}"}),
        ("response.completed", {"id": "G-1", "response": final, "meta": meta}),
    )
    *deltas, response = streamed("phaseo", [events])
    assert deltas == [
        ModelDelta("reasoning", "Hmm"),
        ModelDelta("text", "Hi"),
        ModelDelta("tool_call", "{}", "f"),
    ]
    assert (response.message.content, response.finish_reason) == ("Hi", "length")
    assert (response.request_id, response.provider) == ("G-1", "anthropic")
    assert astuple(response.usage)[:5] == (14, 20, 4, 34, 0.0025)


def test_a_gateway_stream_without_usage_was_cut():
    events = sse(("response.completed", {"response": {"status": "completed", "output": [TEXT]}}))
    assert read("openai", events).message.content == "Hi"
    with pytest.raises(ModelError, match="ended before"):
        read("phaseo", events)


def fragment(name=None, arguments=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "fragments",
    [
        [
            fragment("f", index=0, id="1"),
            fragment("f", '{"b":2}', index=1, id="2"),
            fragment(None, '{"a":1}', index=0),
        ],
        [fragment("f", '{"a":1}', index=0, id="1"), fragment("f", '{"b":2}', index=0, id="2")],
        [fragment("f", '{"a":1}', id=""), fragment("f", '{"b"', id=""), fragment(None, ":2}")],
        [
            fragment("f", '{"a"', index=0),
            fragment("f", ":1}", index=0),
            fragment("f", {"b": 2}, index=1),
        ],
    ],
    ids=["interleaved", "one index", "no index or id", "repeated name"],
)
def test_chat_call_fragments_find_their_call(fragments):
    events = sse(*[delta(tool_calls=[piece]) for piece in fragments], "[DONE]")
    calls = read("gemini", events).message.tool_calls
    assert [(call.name, call.input) for call in calls] == [("f", {"a": 1}), ("f", {"b": 2})]


def test_chat_keeps_the_last_usage_and_reads_reasoning_once():
    events = sse(
        {**delta(reasoning="a", reasoning_content="a"), "usage": {"completion_tokens": 1}},
        {**delta("stop", reasoning="b"), "usage": CHAT_USAGE},
    )
    *deltas, response = streamed("vllm", [events])
    assert deltas == [ModelDelta("reasoning", "a"), ModelDelta("reasoning", "b")]
    assert (response.usage.total_tokens, response.message.provider_data) == (30, None)


def test_thinking_is_streamed_as_reasoning():
    events = messages_stream(
        {"content": [{"type": "thinking", "thinking": "ab", "signature": "cd"}]}
    )
    assert streamed("anthropic", [events])[:-1] == [ModelDelta("reasoning", t) for t in "ab"]


def test_keep_alive_lines_and_half_a_character_do_not_lose_a_reply():
    content = b'\n\n{"choices":[{"message":{"content":"a\xf0\x9f"}}]}'
    (response,) = ask(mocked("deepseek", lambda _: httpx.Response(200, content=content)))
    assert response.message.content == "a\ufffd"
