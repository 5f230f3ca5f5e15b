"""A model that follows a script, for tests and demos."""

from __future__ import annotations

import re
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import TypeAlias

import msgspec

from turnwheel import (
    ConfigError,
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    ScriptFailed,
    ToolCall,
)

Reply: TypeAlias = str | ToolCall | Sequence[ToolCall] | Message | ModelResponse | BaseException
Script: TypeAlias = Callable[[ModelRequest], Reply]


class ScriptedClient:
    """Serves `replies` in order, and keeps each request in `requests`.

    A reply is text, one call or a list of calls, a `Message`, a `ModelResponse`, an exception to
    raise, or a function of the request that returns one of these. One such function in place of
    the list answers every request. An `assert` that fails in a function reaches the caller.
    """

    blocking = False

    def __init__(self, replies: Iterable[Reply | Script] | Script) -> None:
        if isinstance(replies, str) or not (callable(replies) or isinstance(replies, Iterable)):
            raise ConfigError("A script is a list of replies, or a function of the request.")
        self.requests: list[ModelRequest] = []
        self._replies = replies if callable(replies) else list(replies)
        self._turns = count()  # next() is atomic, so threads never share a reply.

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        self.requests.append(request)
        reply = self._next_reply()
        try:
            reply = reply(request) if callable(reply) else reply
        except AssertionError as error:
            raise ScriptFailed(*error.args) from error
        return _to_response(reply)

    async def agenerate(self, request: ModelRequest, /) -> ModelResponse:
        return self.generate(request)

    def stream(self, request: ModelRequest, /) -> Iterator[ModelDelta | ModelResponse]:
        response = self.generate(request)
        if response.message.reasoning:
            yield ModelDelta("reasoning", response.message.reasoning)
        for word in re.findall(r"\S+\s*|\s+", response.message.content):
            yield ModelDelta("text", word)
        for call in response.message.tool_calls:
            text = call.input if isinstance(call.input, str) else msgspec.json.encode(call.input)
            yield ModelDelta(
                "tool_call", text if isinstance(text, str) else text.decode(), call.name
            )
        yield response

    async def astream(self, request: ModelRequest, /) -> AsyncIterator[ModelDelta | ModelResponse]:
        for item in self.stream(request):
            yield item

    def _next_reply(self) -> Reply | Script:
        replies = self._replies
        if not isinstance(replies, list):
            return replies
        turn = next(self._turns)
        if turn >= len(replies):
            raise ModelError(
                f"The script has no reply for request {turn + 1}: it holds {len(replies)}.",
                retryable=False,
            )
        return replies[turn]


def _to_response(reply: Reply) -> ModelResponse:
    if isinstance(reply, ModelResponse):
        return reply
    if isinstance(reply, ToolCall):
        return ModelResponse(Message.assistant("", (reply,)))
    if isinstance(reply, str):
        return ModelResponse(Message("assistant", reply))
    if isinstance(reply, Message):
        return ModelResponse(reply)
    if isinstance(reply, BaseException):
        raise reply
    if isinstance(reply, list | tuple) and all(isinstance(call, ToolCall) for call in reply):
        return ModelResponse(Message.assistant("", reply))
    raise ModelError(
        f"A script cannot reply with this {type(reply).__name__}. "
        "Use text, tool calls, a Message, a ModelResponse or an exception.",
        retryable=False,
    )


def open_client(name: str) -> ScriptedClient:
    """The client for `scripted:MODULE:NAME`, where NAME is a script or a `ScriptedClient`.

    A model string can come from a stored run, so it imports nothing and names nothing but scripts.
    """
    module, _, attribute = name.partition(":")
    script = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if script is None or not attribute.lower().endswith("script"):
        raise ConfigError(
            f"There is no script {name!r}. Write scripted:MODULE:NAME, where MODULE is already "
            "imported and NAME ends in 'script'."
        )
    return script if isinstance(script, ScriptedClient) else ScriptedClient(script)
