"""Real exchanges with hosted providers, read by our clients and by the official SDKs."""

import json
import lzma
from functools import cache
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from tests.clients.replies import ask, body_for, mocked
from turnwheel import ModelError

TRAFFIC = Path(__file__).parents[3] / "shared" / "provider-traffic" / "exchanges.jsonl.xz"
HOSTS = {"openrouter.ai": "openrouter", "deepseek.com": "deepseek", "googleapis.com": "gemini"}
pytestmark = pytest.mark.skipif(
    not TRAFFIC.exists(), reason="the traffic is not beside the checkout"
)


@cache
def exchanges():
    with lzma.open(TRAFFIC) as lines:
        return [{**json.loads(line), "index": index} for index, line in enumerate(lines)]


def plugin(exchange):
    uri = exchange["uri"]
    if not uri.endswith("/completions"):
        return "anthropic" if uri.endswith("/messages") else "openai"
    return next((name for host, name in HOSTS.items() if host in uri), "openai-chat")


def is_stream(exchange):
    return "event-stream" in exchange["headers"]["content-type"]


def served(exchange, http=httpx):
    headers = {"content-type": exchange["headers"]["content-type"]}
    return http.Response(exchange["status"], headers=headers, content=exchange["body"].encode())


@cache
def ours(index):
    """The deltas and then the response, or the error."""
    exchange = exchanges()[index]
    client = mocked(plugin(exchange), lambda _: served(exchange))
    try:
        return ask(client, "stream" if is_stream(exchange) else "generate")
    except ModelError as error:
        return [error]


@pytest.fixture(scope="module")
def official():
    """Reads an exchange with its SDK: the reply, and its text, calls, tokens, id and sources."""
    import anthropic
    import httpx2
    import openai
    from openai.lib.streaming.chat import ChatCompletionStreamState

    now = {}
    transport = httpx2.MockTransport(lambda _: served(now["exchange"], httpx2))
    http = httpx2.Client(transport=transport, trust_env=False)
    options = {
        "api_key": "k",
        "base_url": "http://127.0.0.1",
        "max_retries": 0,
        "http_client": http,
    }
    claude, gpt = anthropic.Anthropic(**options), openai.OpenAI(**options)

    def messages(streamed):
        request = {"model": "m", "messages": [], "max_tokens": 1}
        if streamed:
            with claude.beta.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = claude.beta.messages.create(**request)
        texts = [block for block in reply.content if block.type == "text"]
        parts = [reply.usage, *(p for p in reply.usage.iterations or () if p.type != "message")]
        cached = sum(p.cache_read_input_tokens or 0 for p in parts)
        input = sum(p.input_tokens + (p.cache_creation_input_tokens or 0) for p in parts) + cached
        return reply, (
            "".join(block.text for block in texts),
            [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"],
            (input, sum(p.output_tokens for p in parts), cached),
            reply.id,
            [cited.url for block in texts for cited in block.citations or ()],
        )

    def responses(streamed):
        reply = gpt.responses.create(model="m", input="", stream=streamed)
        if streamed:
            reply = list(reply)[-1].response
        calls, usage = [i for i in reply.output if i.type == "function_call"], reply.usage
        parts = [part for item in reply.output if item.type == "message" for part in item.content]
        cached = getattr(usage.input_tokens_details, "cached_tokens", 0)
        return reply, (
            reply.output_text,
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            (usage.input_tokens, usage.output_tokens, cached),
            reply.id,
            [getattr(cited, "url", None) for part in parts for cited in part.annotations or ()],
        )

    def completions(streamed):
        reply = gpt.chat.completions.create(model="m", messages=[], stream=streamed)
        if streamed:
            state, chunks = ChatCompletionStreamState(), list(reply)
            sources = []
            for chunk in chunks:
                for choice in chunk.choices:  # the SDK cannot add up these lists of OpenRouter's
                    sources += choice.delta.model_extra.pop("annotations", None) or []
                    choice.delta.model_extra.pop("reasoning_details", None)
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
            reply.usage = next(chunk.usage for chunk in reversed(chunks) if chunk.usage)
        else:
            sources = [cited.to_dict() for cited in reply.choices[0].message.annotations or ()]
        message, usage = reply.choices[0].message, reply.usage
        text = message.content or ""
        if isinstance(text, list):  # Mistral's parts
            text = "".join(part.get("text", "") for part in text)
        cached = getattr(usage.prompt_tokens_details, "cached_tokens", 0)
        cached = cached or getattr(usage, "num_cached_tokens", 0)
        return reply, (
            text,
            [
                (call.id, call.function.name, json.loads(call.function.arguments or "{}"))
                for call in message.tool_calls or ()
            ],
            (usage.prompt_tokens, usage.total_tokens - usage.prompt_tokens, cached),
            reply.id or None,
            [cited["url_citation"]["url"] for cited in sources if "url_citation" in cited],
        )

    def read(exchange):
        now["exchange"] = exchange
        reader = {"anthropic": messages, "openai": responses}.get(plugin(exchange), completions)
        try:
            return reader(is_stream(exchange))
        except (openai.APIError, anthropic.APIError) as error:
            return None, error

    return read


def test_every_exchange_is_read_as_its_sdk_reads_it(official):
    assert len(exchanges()) == 601
    for exchange in exchanges():
        (*deltas, response), expected = ours(exchange["index"]), official(exchange)[1]
        where = exchange["path"], exchange["n"]
        if isinstance(expected, Exception):
            assert isinstance(response, ModelError), where
            assert response.status == getattr(expected, "status_code", 400), where
            assert response.retryable == (response.status == 429), where
            continue
        (text, *rest), message, usage = expected, response.message, response.usage
        assert rest == [
            [(call.id, call.name, call.input) for call in message.tool_calls],
            (usage.input_tokens, usage.output_tokens, usage.cached_tokens),
            response.response_id,
            [cited.url for cited in message.citations],
        ], where
        # The SDKs join narration to the answer.
        assert text.endswith(message.content), where
        assert "".join(text.split()) == "".join((message.narration + message.content).split()), (
            where
        )
        assert all((cited.end or 0) <= len(message.content) for cited in message.citations), where
        assert response.finish_reason in ("stop", "tool_calls", "length"), where
        if is_stream(exchange):
            shown = "".join(delta.text for delta in deltas if delta.kind == "text")
            assert shown == "\n\n".join(filter(None, [message.narration, message.content])), where


def strings(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return {text for item in value for text in strings(item)}
    return {value} if isinstance(value, str) and value else set()


def test_each_next_turn_sends_back_what_the_provider_accepted(official):
    checked = 0
    for first, second in pairwise(exchanges()):
        response = ours(first["index"])[-1]
        is_next = first["path"] == second["path"] and first["uri"] == second["uri"]
        if not is_next or second["status"] != 200 or isinstance(response, ModelError):
            continue
        reply = official(first)[0].to_dict(mode="json", warnings=False)
        given = strings([reply.get(name) for name in ("content", "output", "choices", "container")])
        accepted = given & (strings(second["sent"]) - strings(first["sent"]))
        resent = strings(body_for(plugin(first), messages=[response.message]))
        resent |= {json.dumps(json.loads(text)) for text in resent if text.startswith('{"')}
        checked += bool(accepted)
        for text in accepted - resent:
            # An item's own id matters only as its tie to the reasoning before it.
            is_loose_id = text.startswith("fc_") and not response.message.provider_data
            is_arguments = text.startswith("{") and is_resent_json(text, resent)
            assert is_loose_id or is_arguments, (first["path"], first["n"], text)
    assert checked > 150


def is_resent_json(text, resent):
    """Arguments go back with the same value and other spacing."""
    return json.dumps(json.loads(text)) in resent


def test_the_users_own_key_on_openrouter_is_not_free():
    replies = [e for e in exchanges() if '"is_byok": true' in e["body"]]
    assert [ours(e["index"])[-1].usage.cost for e in replies] == [0.0003253, 0.0002265]


def test_replies_from_the_makers_of_models_are_priced():
    makers = ("//api.anthropic.com", "//api.openai.com", "//api.deepseek.com/chat")
    replies = [ours(e["index"])[-1] for e in exchanges() if any(m in e["uri"] for m in makers)]
    answered = [reply for reply in replies if not isinstance(reply, ModelError)]
    unpriced = {
        reply.model for reply in answered if not (reply.usage.cost and reply.usage.estimated)
    }
    assert len(answered) > 400
    assert not unpriced


def test_each_format_gives_reasoning_deltas_that_add_up_and_citations():
    reasons, cites = set(), set()
    for exchange in filter(is_stream, exchanges()):
        *deltas, response = ours(exchange["index"])
        if not isinstance(response, ModelError):
            thought = "".join(delta.text for delta in deltas if delta.kind == "reasoning")
            assert thought == response.message.reasoning, (exchange["path"], exchange["n"])
            reasons |= {plugin(exchange)} if thought else set()
            cites |= {plugin(exchange)} if response.message.citations else set()
    assert reasons >= {"openai", "anthropic", "openai-chat"}
    assert cites >= {"openai", "anthropic", "openrouter"}
