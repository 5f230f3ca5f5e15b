"""Bedrock, Vertex AI and Azure through LiteLLM, against loopback stand-ins with dummy keys."""

import json
import socket
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.clients.replies import HELLO
from tests.clients.server import KEY, hang_up, respond
from turnwheel import (
    AgentDefinition,
    Citation,
    File,
    Message,
    ModelError,
    ModelRequest,
    ModelSettings,
    create_agent,
    define_tool,
)
from turnwheel_clients.litellm import LiteLLMClient

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("litellm"), reason="install the extra litellm"),
    pytest.mark.filterwarnings("ignore:.*ReadOnly"),  # from LiteLLM's own types
]
MODELS = {
    "bedrock": "litellm:bedrock/us.anthropic.claude-sonnet-4-5-20250929-v1:0",
    "vertex": "litellm:vertex_ai/gemini-2.5-pro",
    "azure": "litellm:azure/gpt-4o",
}
ORDER, ANSWER = {"order": "A-1"}, '{"refunded": true}'


def bedrock(*content):
    usage = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}
    message = {"role": "assistant", "content": content}
    return {"output": {"message": message}, "stopReason": "end_turn", "usage": usage}


def vertex(*parts):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": usage}


def azure(**message):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return {"id": "r", "model": "gpt-4o", "choices": [choice], "usage": usage}


def claude(*content, reason="end_turn"):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {"id": "r", "model": "m", "content": content, "stop_reason": reason, "usage": usage}


CLAUDE = "litellm:anthropic/claude-sonnet-4-6"
THOUGHT = {"reasoningContent": {"reasoningText": {"text": "Hmm", "signature": "OPAQUE"}}}
FUNCTION = {"name": "refund", "arguments": json.dumps(ORDER)}
REPLIES = {
    "bedrock": (
        bedrock(THOUGHT, {"toolUse": {"toolUseId": "c1", "name": "refund", "input": ORDER}}),
        bedrock({"text": ANSWER}),
    ),
    "vertex": (
        vertex({"functionCall": {"name": "refund", "args": ORDER}, "thoughtSignature": "OPAQUE"}),
        vertex({"text": ANSWER}),
    ),
    "azure": (
        azure(tool_calls=[{"id": "c1", "type": "function", "function": FUNCTION}]),
        azure(content=ANSWER),
    ),
}


@dataclass
class Outcome:
    refunded: bool


@define_tool
def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture(autouse=True)
def clouds(server, monkeypatch, private_key, tmp_path):
    """Points each cloud at the test's server, and fails the test if another host is looked up."""
    root, look_up, others = server.url.removesuffix("/v1"), socket.getaddrinfo, []

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror("only loopback may be reached")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    account = {"type": "service_account", "project_id": "p", "private_key": private_key}
    account |= {"client_email": "test@example.com", "token_uri": f"{root}/token"}
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_ACCESS_KEY_ID": "AKIADUMMY",
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_REGION_NAME": "us-east-1",
        "AWS_BEDROCK_RUNTIME_ENDPOINT": root,
        "NO_GCE_CHECK": "true",
        "VERTEXAI_CREDENTIALS": json.dumps(account),
        "VERTEXAI_PROJECT": "p",
        "VERTEXAI_LOCATION": "us-central1",
        "VERTEXAI_API_BASE": root,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_API_BASE": root,
        "AZURE_API_KEY": KEY,
        "AZURE_API_BASE": root,
        "AZURE_API_VERSION": "2025-04-01-preview",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    assert not others


def will(server, *actions):
    """Like `server.will`, but Google's token is handed out on the side."""
    queue = list(actions)

    def act(sock, request):
        if request.path == "/token":
            server.requests.remove(request)
            return respond({"access_token": "dummy-token", "expires_in": 3600})(sock, request)
        return (queue.pop(0) if len(queue) > 1 else queue[0])(sock, request)

    server.will(act)


@pytest.mark.parametrize("cloud", MODELS)
def test_a_tool_loop_with_a_typed_answer(cloud, server):
    will(server, *map(respond, REPLIES[cloud]))
    definition = AgentDefinition(
        "a", MODELS[cloud], tools=[refund], output_type=Outcome, model_retries=0
    )
    result = create_agent(definition, store="memory:").run("Refund")
    assert result.output == Outcome(True)
    assert (result.usage.total_tokens, result.usage.estimated) == (30, True)
    second = server.requests[1]
    sent = json.dumps(second.body)
    assert [text for text in ("Refunded A-1", "refunded") if text not in sent] == []
    assert ("OPAQUE" in sent) == (cloud != "azure")
    assert ("cachePoint" in json.dumps(second.body.get("messages", [""])[-1])) == (
        cloud == "bedrock"
    )
    proof = {"bedrock": "AWS4-HMAC-SHA256", "vertex": "Bearer dummy-token", "azure": KEY}[cloud]
    assert proof in json.dumps(second.headers)


def test_a_reply_that_ends_badly_is_not_taken_as_whole(server):
    def ending(reply, reason):
        candidate = {**reply["candidates"][0], "finishReason": reason}
        will(server, respond({**reply, "candidates": [candidate]}))
        return LiteLLMClient().generate(ModelRequest("a", MODELS["vertex"], messages=HELLO))

    calling, saying = REPLIES["vertex"]
    assert ending(calling, "MAX_TOKENS").finish_reason == "length"
    with pytest.raises(ModelError, match="malformed_function_call") as caught:
        ending(saying, "MALFORMED_FUNCTION_CALL")
    assert caught.value.retryable


def test_missing_credentials_are_not_retried(monkeypatch):
    monkeypatch.delenv("AZURE_API_KEY")
    with pytest.raises(ModelError, match="Missing credentials") as caught:
        LiteLLMClient().generate(ModelRequest("a", MODELS["azure"], messages=HELLO))
    assert (caught.value.kind, caught.value.retryable) == ("auth", False)


@pytest.mark.parametrize("cloud", MODELS)
def test_a_document_is_sent(cloud, server):
    will(server, respond(REPLIES[cloud][1]))
    question = Message.user("Read", files=[File.from_bytes(b"%PDF-1", "application/pdf", "a.pdf")])
    LiteLLMClient().generate(ModelRequest("a", MODELS[cloud], messages=[question]))
    assert "JVBERi0x" in json.dumps(server.requests[0].body)


@pytest.mark.parametrize("cloud", MODELS)
@pytest.mark.parametrize(
    ("action", "kinds", "retryable"),
    [
        (respond({"error": {"message": KEY}}, 429, retry_after=7), ["rate_limit"], True),
        (respond({"error": {"message": KEY}}, 401), ["auth"], False),
        (respond({"error": {"message": "prompt is too long"}}, 400), ["context_overflow"], False),
        (hang_up, ["server", "connection"], True),
    ],
    ids=["429", "401", "overflow", "dropped"],
)
def test_a_failure_is_one_attempt_and_a_model_error(cloud, action, kinds, retryable, server):
    will(server, action)
    with pytest.raises(ModelError) as caught:
        LiteLLMClient().generate(ModelRequest("a", MODELS[cloud], messages=HELLO))
    assert caught.value.kind in kinds and caught.value.retryable == retryable
    assert caught.value.retry_after == (7 if kinds == ["rate_limit"] else None)
    assert len(server.requests) == 1
    assert KEY not in str(caught.value)


def generate(server, model, *replies, **request):
    will(server, *(reply if callable(reply) else respond(reply) for reply in replies))
    return LiteLLMClient().generate(ModelRequest("a", model, **{"messages": HELLO, **request}))


def ending_with(cloud, reason):
    reply, half = REPLIES.get(cloud, [0, 0])[1], {"type": "text", "text": "Half"}
    if cloud == "vertex":
        return {**reply, "candidates": [{**reply["candidates"][0], "finishReason": reason}]}
    if cloud == "azure":
        return {**reply, "choices": [{**reply["choices"][0], "finish_reason": reason}]}
    return {**reply, "stopReason": reason} if cloud == "bedrock" else claude(half, reason=reason)


@pytest.mark.parametrize(
    ("cloud", "reason"),
    [
        ("vertex", "UNEXPECTED_TOOL_CALL"),
        ("vertex", "TOO_MANY_TOOL_CALLS"),
        ("vertex", "MISSING_THOUGHT_SIGNATURE"),
        ("azure", "error"),
        ("azure", "network_error"),
        ("bedrock", "malformed_tool_use"),
        ("anthropic", "schema_enforcement_failed"),
    ],
)
def test_a_failure_that_litellm_calls_a_stop_is_no_answer(cloud, reason, server):
    with pytest.raises(ModelError, match=f"(?i){reason}") as caught:
        generate(server, MODELS.get(cloud, CLAUDE), ending_with(cloud, reason))
    assert caught.value.retryable


def test_citations_are_kept(server):
    url, source = "https://example.com/a", {"title": "A", "url": "https://example.com/a"}
    cited = {"text": "Yes.", "citations": [{**source, "cited_text": "Quote"}]}
    reply = claude({"type": "text", "text": "So: "}, {"type": "text", **cited})
    assert generate(server, CLAUDE, reply).message.citations == (Citation(url, "A", "Quote", 4, 8),)

    sources = [{"title": "A", "location": {"web": {"url": url}}}]
    cited = {"citationsContent": {"content": [{"text": "Yes."}], "citations": sources}}
    message = generate(server, MODELS["bedrock"], bedrock({"text": "So: "}, cited)).message
    assert message.citations == (Citation(url, "A", None, 4, 8),)

    reply = vertex({"text": "So: Yes."})
    support = {"segment": {"startIndex": 4, "endIndex": 8}, "groundingChunkIndices": [0]}
    chunks = [{"web": {"uri": url, "title": "A"}}]
    grounding = {"groundingChunks": chunks, "groundingSupports": [support]}
    reply["candidates"][0]["groundingMetadata"] = grounding
    message = generate(server, MODELS["vertex"], reply).message
    assert message.citations == (Citation(url, "A", None, 4, 8),)


@pytest.mark.parametrize("cloud", ["bedrock", "anthropic"])
def test_every_mark_lasts_the_hour_that_was_asked_for(cloud, server):
    settings = ModelSettings(extra={"cache_control": {"type": "ephemeral", "ttl": "1h"}})
    model, reply = MODELS.get(cloud, CLAUDE), ending_with(cloud, "end_turn")
    generate(server, model, reply, instructions="Be brief.", settings=settings)
    sent = json.dumps(server.requests[0].body)
    assert sent.count("cachePoint") + sent.count("cache_control") == sent.count('"1h"') == 2


def test_a_newer_gpt_gets_its_breakpoint(server):
    request = {"instructions": "Be brief.", "cache_key": "key"}
    generate(server, "litellm:azure/gpt-5.6-sol", REPLIES["azure"][1], **request)
    body, explicit = server.requests[0].body, {"mode": "explicit"}
    assert body["prompt_cache_options"] == explicit and body["prompt_cache_key"]
    assert body["messages"][0]["content"][0]["prompt_cache_breakpoint"] == explicit


def test_thinking_that_is_refused_after_a_compaction_is_left_out(server):
    thinking, text = {"thinking": "Hmm", "signature": "OPAQUE"}, {"type": "text", "text": "Hi"}
    said = generate(server, CLAUDE, claude({"type": "thinking", **thinking}, text)).message
    assert said.reasoning == "Hmm"
    stale = (
        "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    )
    messages = Message.user("A summary"), said, Message.user("Go on")
    refusal = respond({"error": {"message": stale}}, 400)
    assert generate(server, CLAUDE, refusal, claude(text), messages=messages).message.content
    assert ["OPAQUE" in json.dumps(request.body) for request in server.requests] == [True, False]
