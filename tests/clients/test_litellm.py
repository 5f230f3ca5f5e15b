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
    File,
    Message,
    ModelError,
    ModelRequest,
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
