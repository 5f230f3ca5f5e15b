"""What is read from the wire."""

import json

import httpx
import pytest
from attrs import astuple

from tests.clients.replies import (
    FORMATS,
    RECORDED,
    ask,
    body_for,
    delta,
    messages_stream,
    mocked,
    read,
    sse,
)
from tests.clients.server import respond
from turnwheel import Citation, ModelDelta, ModelError, ModelRequest, ModelSettings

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
    assert response.usage.total_tokens == 30


def test_thinking_is_streamed_as_reasoning():
    events = messages_stream(
        {"content": [{"type": "thinking", "thinking": "ab", "signature": "cd"}]}
    )
    assert streamed("anthropic", [events])[:-1] == [ModelDelta("reasoning", t) for t in "ab"]


def test_keep_alive_lines_and_half_a_character_do_not_lose_a_reply():
    content = b'\n\n{"choices":[{"message":{"content":"a\xf0\x9f"}}]}'
    (response,) = ask(mocked("deepseek", lambda _: httpx.Response(200, content=content)))
    assert response.message.content == "a\ufffd"


def said(text, phase, *annotations):
    part = {"type": "output_text", "text": text, "annotations": annotations}
    return {"type": "message", "phase": phase, "content": [part]}


def test_commentary_is_kept_apart_from_the_answer_and_sent_back():
    source = {"type": "url_citation", "url": "https://a.example", "start_index": 1, "end_index": 2}
    items = [said("Looking.", "commentary"), said("[7]", "final_answer", source)]
    message = read("openai", {"output": items}).message
    assert (message.narration, message.content) == ("Looking.", "[7]")
    assert message.citations == (Citation("https://a.example", start=1, end=2),)
    resent = body_for("openai", messages=[message])["input"]
    assert [(item["phase"], item["content"]) for item in resent] == [
        ("commentary", "Looking."),
        ("final_answer", "[7]"),
    ]


def test_text_before_a_servers_tool_is_narration():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    first, second, third, cited = ({"type": "text", "text": t} for t in ("A.", "B.", "It is ", "7"))
    source = {"document_title": "Sums", "cited_text": "seven"}
    blocks = [first, search, second, search, third, cited]
    message = read(
        "anthropic", {"content": [*blocks[:-1], {**cited, "citations": [source]}]}
    ).message
    assert (message.narration, message.content) == ("A.\n\nB.", "It is 7")
    assert message.citations == (Citation(None, "Sums", "seven", 6, 7),)
    assert body_for("anthropic", messages=[message])["messages"][0]["content"] == blocks


def test_a_streamed_compaction_is_counted_and_sent_back():
    summary = {"content": "So far.", "encrypted_content": "OPAQUE"}
    parts = [{"type": "compaction", "input_tokens": 55196, "output_tokens": 131}]
    parts.append({"type": "message", "input_tokens": 220, "output_tokens": 14})
    usage = {"input_tokens": 220, "output_tokens": 14, "iterations": parts}
    events = sse(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "compaction"}},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "compaction_delta", **summary},
        },
        {"type": "message_delta", "delta": {"container": {"id": "box"}}, "usage": usage},
        {"type": "message_stop"},
    )
    response = read("anthropic", events)
    body = body_for("anthropic", messages=[response.message])
    assert response.usage.total_tokens == 55561
    assert body["messages"][0]["content"] == [{"type": "compaction", **summary}]
    assert body["container"] == "box"


def test_groq_streams_its_usage_under_its_own_name():
    events = sse({**delta("stop", content="Hi"), "x_groq": {"usage": CHAT_USAGE}})
    assert read("openai-chat", events).usage.total_tokens == 30


def test_cache_writes_and_reasoning_are_counted():
    usage = {
        **USAGE,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
        "output_tokens_details": {"reasoning_tokens": 5},
    }
    for provider in ("openai", "phaseo"):
        reply = {"output": [], "usage": usage, "provider": "anthropic"}
        assert astuple(read(provider, reply).usage) == (10, 20, 4, 30, None, 3, 5, False)


def test_an_estimate_follows_the_lifetime_of_cache_writes_and_counts_searches():
    usage = {
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
        "server_tool_use": {"web_search_requests": 2},
    }
    priced = read("anthropic", {"content": [], "usage": usage}, model="claude-haiku-4-5").usage
    assert priced.estimated and priced.cost == pytest.approx(0.0025 + 0.002 + 0.02)


def test_a_server_of_your_own_has_no_list_price():
    assert read("vllm", chat(usage=CHAT_USAGE), model="gpt-5").usage.cost is None


@pytest.mark.parametrize(
    ("provider", "status", "reply", "kind"),
    [
        ("openai", 200, {"status": "queued", "output": []}, "bad_request"),
        *[
            ("openai", 200, {"status": "failed", "error": {"code": code}}, "bad_request")
            for code in ("image_too_large", "empty_image_file", "data_residency_mismatch")
        ],
        (
            "anthropic",
            400,
            {"error": {"message": "input length and `max_tokens` exceed context limit: 9 + 9 > 9"}},
            "context_overflow",
        ),
    ],
)
def test_what_would_fail_again_is_not_retried(provider, status, reply, kind):
    with pytest.raises(ModelError) as caught:
        read(provider, reply, status)
    assert (caught.value.kind, caught.value.retryable) == (kind, False)


def test_a_model_with_no_price_spoils_no_other_estimate(server, connect):
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    server.will(respond({"choices": [{"message": {"content": "Hi"}}], "usage": usage}))
    client, models = connect("gemini"), ["home-made", "models/gemini-2.5-flash"] * 2
    replies = [client.generate(ModelRequest("a", model)) for model in models]
    assert [reply.usage.estimated for reply in replies] == [False, True, False, True]
