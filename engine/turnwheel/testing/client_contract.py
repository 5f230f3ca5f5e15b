"""What the engine expects of a model client, as a pytest suite."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any, TypeAlias

import pytest
from attrs import evolve

from turnwheel.errors import ModelError
from turnwheel.records.model import (
    Image,
    Message,
    ModelClient,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
)

Ask: TypeAlias = Callable[[ModelClient, ModelRequest], ModelResponse]

_TEXT = 'Grüße, 世界 🌍\n\ndata: "quoted" \\ \u2028 end'
_ANSWER = ModelResponse(Message.assistant(_TEXT), UsageSummary(12, 5, 0, 17), finish_reason="stop")
_CALLS = (
    ToolCall("call_1", "look_up", {"order": "A-1", "note": _TEXT, "lines": [1, {"n": None}]}),
    ToolCall("call_2", "look_up", {}),
)
_SCHEMA = {"type": "object", "properties": {"order": {"type": "string", "minLength": 1}}}


class ClientContract:
    """Subclass this as `TestSomething`, set `model`, and write `make_client` and `sent`.

    Each check runs through `generate`, and through each optional method that the client has.
    """

    model = "plugin:model"

    def make_client(self, reply: ModelResponse | ModelError) -> ModelClient:
        """A client whose stand-in provider gives `reply` to every request.

        For a `ModelError`, the provider fails with its `status` and `message`.
        """
        raise NotImplementedError

    def sent(self) -> str:
        """Everything that the latest client's provider has received, as text."""
        raise NotImplementedError

    def conversation(self, **changes: Any) -> ModelRequest:
        """A request with every kind of history that the engine can produce."""
        opaque = ProviderData("another-client", [{"type": "thinking", "signature": "not-yours"}])
        calls = ToolCall("a", "look_up", {"order": "A-1"}), ToolCall("b", "look_up", '{"order')
        messages = (
            Message.user("first-question", [Image.from_bytes(b"\x89PNG", "image/png")]),
            evolve(Message.assistant("earlier-answer", calls), provider_data=opaque),
            Message("tool", "tool-result", tool_call_id="a", name="look_up"),
            Message("tool", '{"error":"cut off"}', tool_call_id="b", name="look_up", is_error=True),
            Message.user("second-question"),
            Message.user("third-question"),
        )
        tools = (ToolSpec("look_up", "tool-description", deepcopy(_SCHEMA)),)
        request = ModelRequest("agent", self.model, "the-instructions", messages, tools)
        return evolve(request, **changes)

    @pytest.fixture(params=["generate", "agenerate", "stream", "astream"])
    def ask(self, request: pytest.FixtureRequest) -> Ask:
        return lambda client, model_request: _ask(client, request.param, model_request)

    def test_returns_text_and_usage(self, ask: Ask) -> None:
        response = ask(self.make_client(_ANSWER), self.conversation())
        assert (response.message.role, response.message.content) == ("assistant", _TEXT)
        assert not response.message.tool_calls
        assert response.finish_reason in ("stop", None)
        assert (response.usage.input_tokens, response.usage.output_tokens) == (12, 5)
        assert response.usage.total_tokens in (17, 0)  # the engine adds up a missing total

    def test_returns_calls_in_order_with_parsed_input(self, ask: Ask) -> None:
        reply = evolve(_ANSWER, message=Message.assistant("", _CALLS), finish_reason="tool_calls")
        response = ask(self.make_client(reply), self.conversation())
        received = [(call.name, call.input) for call in response.message.tool_calls]
        assert received == [(call.name, call.input) for call in _CALLS]
        assert response.finish_reason in ("tool_calls", "stop", None)

    def test_reports_a_cut_off_reply_as_length(self, ask: Ask) -> None:
        client = self.make_client(evolve(_ANSWER, finish_reason="length"))
        assert ask(client, self.conversation()).finish_reason == "length"

    def test_sends_the_whole_conversation(self, ask: Ask) -> None:
        ask(self.make_client(_ANSWER), self.conversation())
        expected = ["the-instructions", "tool-description", "earlier-answer", "tool-result"]
        expected += ["first-question", "second-question", "third-question"]
        assert [text for text in expected if text not in self.sent()] == []

    def test_sends_neither_context_nor_the_data_of_another_client(self, ask: Ask) -> None:
        ask(self.make_client(_ANSWER), self.conversation(context={"tenant": "private-context"}))
        assert "private-context" not in self.sent()
        assert "not-yours" not in self.sent()

    def test_follows_a_history_that_changes(self, ask: Ask) -> None:
        client, request = self.make_client(_ANSWER), self.conversation()
        ask(client, request)
        messages = (Message.user("replaced-question"), *request.messages[1:])
        ask(client, evolve(request, instructions="new-instructions", messages=messages))
        assert "replaced-question" in self.sent()
        assert "new-instructions" in self.sent()

    def test_leaves_the_request_as_it_was(self, ask: Ask) -> None:
        settings = ModelSettings(max_tokens=100, extra={"metadata": {"team": "support"}})
        request = self.conversation(settings=settings, output_schema=deepcopy(_SCHEMA), context={})
        before = deepcopy(request)
        ask(self.make_client(_ANSWER), request)
        assert request == before

    @pytest.mark.parametrize(("status", "retryable"), [(503, True), (401, False)])
    def test_raises_model_error_without_secrets(
        self, ask: Ask, status: int, retryable: bool
    ) -> None:
        secrets = list(getattr(self.make_client(_ANSWER), "secrets", ()))
        message = " ".join(["provider-message", *secrets])
        client = self.make_client(ModelError(message, status=status, retryable=retryable))
        with pytest.raises(ModelError, match="provider-message") as caught:
            ask(client, self.conversation())
        assert (caught.value.status, caught.value.retryable) == (status, retryable)
        assert not any(secret in f"{caught.value} {client!r}" for secret in secrets)

    def test_serves_many_threads_and_event_loops(self, ask: Ask) -> None:
        client, request = self.make_client(_ANSWER), self.conversation()
        first = ask(client, request)
        with ThreadPoolExecutor(3) as pool:
            responses = list(pool.map(ask, [client] * 3, [request] * 3))
        assert {response.message.content for response in [first, *responses]} == {_TEXT}

    def test_optional_methods_agree_with_generate(self, ask: Ask) -> None:
        reply = evolve(
            _ANSWER, message=Message.assistant(_TEXT, _CALLS), finish_reason="tool_calls"
        )
        client, request = self.make_client(reply), self.conversation()
        assert _essentials(ask(client, request)) == _essentials(client.generate(request))

    def test_can_be_closed_twice(self) -> None:
        client: Any = self.make_client(_ANSWER)
        assert client.generate(self.conversation()).message.content == _TEXT
        for _ in range(2):
            if hasattr(client, "close"):
                client.close()
            if hasattr(client, "aclose"):
                asyncio.run(client.aclose())


def _ask(client: ModelClient, method: str, request: ModelRequest) -> ModelResponse:
    if getattr(client, method, None) is None:
        pytest.skip(f"the client has no {method}")
    result = getattr(client, method)(request)
    if method.startswith("a"):
        result = asyncio.run(result if method == "agenerate" else _collect(result))
    if method.endswith("stream"):
        *deltas, result = result
        assert all(isinstance(delta, ModelDelta) for delta in deltas), "only the last is whole"
        assert isinstance(result, ModelResponse), "a stream ends with the ModelResponse"
        text = "".join(delta.text for delta in deltas if delta.kind == "text")
        assert text == result.message.content, "the text deltas add up to the content"
    assert isinstance(result, ModelResponse)
    if opaque := result.message.provider_data:
        assert json.loads(json.dumps(opaque.data)) == opaque.data, "provider data is plain JSON"
    return result


async def _collect(pieces: Any) -> list[Any]:
    return [piece async for piece in pieces]


def _essentials(response: ModelResponse) -> object:
    """What two replies to one request share. Ids may differ."""
    calls = [(call.name, call.input) for call in response.message.tool_calls]
    return response.message.content, calls, response.usage, response.finish_reason
