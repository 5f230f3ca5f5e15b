"""What a plugin's author supplies to the contract, and the requests that its checks share."""

from __future__ import annotations

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from copy import deepcopy
from threading import Event
from typing import Any, ClassVar, TypeAlias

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
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
)

Ask: TypeAlias = Callable[[ModelClient, ModelRequest], ModelResponse]

TEXT = 'Grüße, 世界 🌍\n\ndata: "quoted" \\ \u2028 end'
ANSWER = ModelResponse(Message.assistant(TEXT), UsageSummary(12, 5, 0, 17), finish_reason="stop")
CALLS = (
    ToolCall("call_1", "look_up", {"order": "A-1", "note": TEXT, "lines": [1, {"n": None}]}),
    ToolCall("call_2", "look_up", {}),
)
CALLING = evolve(ANSWER, message=Message.assistant("", CALLS), finish_reason="tool_calls")
SCHEMA = {"type": "object", "properties": {"order": {"type": "string", "minLength": 1}}}
METHODS = ["generate", "agenerate", "stream", "astream"]


class StandIn:
    """The members that a subclass of the contract fills in."""

    model = "plugin:model"
    # What the provider's own format cannot say, and so is not checked: any of `refusal`,
    # `content_filter`, `pause_turn`, `cached_tokens` and `broken_arguments`.
    unsupported: ClassVar[Collection[str]] = ()
    # The provider's word for the model's side of a conversation, in any case.
    assistant_roles: ClassVar[Collection[str]] = ("assistant", "model", "chatbot", "bot", "ai")

    def make_client(self, reply: ModelResponse | ModelError) -> ModelClient:
        """A client whose stand-in provider gives `reply` to every request.

        For a `ModelError` with a `status`, the provider fails with that status, its `message` and
        its `retry_after`. Without one, its `kind` says what goes wrong: the `connection` drops,
        there is a `timeout`, a `bad_reply` is a web page, and a `cut` reply ends halfway.
        """
        raise NotImplementedError

    def sent(self) -> str:
        """Everything that the latest client's provider has received, as text."""
        raise NotImplementedError

    def make_stalling_client(self, hung_up: Event) -> ModelClient:
        """A client whose provider streams some text, waits, and sets `hung_up` when it leaves.

        Only a client that streams needs this.
        """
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
        tools = (ToolSpec("look_up", "tool-description", deepcopy(SCHEMA)),)
        request = ModelRequest("agent", self.model, "the-instructions", messages, tools)
        return evolve(request, **changes)

    def question(self, **changes: Any) -> ModelRequest:
        """That request without the image, which a provider of text alone may refuse."""
        _, *rest = self.conversation().messages
        return self.conversation(**{"messages": (Message.user("first-question"), *rest), **changes})

    @pytest.fixture(params=METHODS)
    def ask(self, request: pytest.FixtureRequest) -> Ask:
        return lambda client, model_request: ask_by(request.param, client, model_request)

    def _sent_for(self, ask: Ask, **changes: Any) -> str:
        ask(self.make_client(ANSWER), self.question(**changes))
        return self.sent()

    def _words_for(self, ask: Ask, **changes: Any) -> Counter[str]:
        """The words that a request becomes, without those that differ each time, such as ids."""
        first, second = (re.findall(r"\w+", self._sent_for(ask, **changes)) for _ in range(2))
        return Counter(first) & Counter(second)

    def _needs(self, ability: str) -> None:
        if ability in self.unsupported:
            pytest.skip(f"the provider has no {ability}")


def method_of(client: ModelClient, name: str) -> Any:
    if getattr(client, name, None) is None:
        pytest.skip(f"the client has no {name}")
    return getattr(client, name)


def ask_by(method: str, client: ModelClient, request: ModelRequest) -> ModelResponse:
    """The reply that this method gives, once it has passed the checks that hold for any reply."""
    result = method_of(client, method)(request)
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
        plain = json.loads(json.dumps(opaque.data, default=repr))
        assert plain == opaque.data, "provider data is plain JSON"
    return result


async def _collect(pieces: Any) -> list[Any]:
    return [piece async for piece in pieces]
