"""Bedrock, Vertex AI, Azure and other services, through LiteLLM and its Chat Completions format."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import msgspec
from attrs import evolve

from turnwheel import ConfigError, ModelError, ModelRequest, ModelResponse
from turnwheel_clients.formats.chat import Chat
from turnwheel_clients.formats.output import Output, unenforced
from turnwheel_clients.formats.wire import (
    Json,
    ReportedFailure,
    cache_control,
    claude_citation,
    dig,
)
from turnwheel_clients.providers import plugin_of
from turnwheel_clients.transport.exchange import MALFORMED
from turnwheel_clients.transport.failures import printable, read_failure

_SECRET_NAME = re.compile("(key|token|secret|credentials)$", re.IGNORECASE)
_NO_CREDENTIALS = re.compile("(Missing|Unable to locate) credentials|credentials were not found")
_CACHE_POINTS: list[Json] = [{"role": "system"}, {"index": -1}]


class LiteLLMClient:
    """Serves models such as `litellm:bedrock/MODEL`. `options` go to `litellm.completion`.

    It does not stream, because LiteLLM ends a stream that was cut as if it were whole.
    """

    def __init__(self, **options: Any) -> None:
        self._litellm = _load()
        self._options = {"timeout": 600, "max_retries": 0, **options}
        given = (value for name, value in options.items() if _SECRET_NAME.search(name))
        self.secrets = tuple(value for value in given if value and isinstance(value, str))
        self._wire_for = lru_cache(maxsize=32)(partial(_open_wire, " ".join(self.secrets)))

    def serves(self, model: str, /) -> bool:
        return plugin_of(model) in (None, "litellm")

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        wire = self._wire_for(request.model)
        output = wire.output(request)
        if request.tools and wire.family != "gpt":
            output = unenforced(request)  # LiteLLM enforces it by forcing a call to its own tool
        body, reply, original = self._complete(wire, request, output)
        try:
            fields = _as_chat_reply(reply.model_dump(), original)
            response = _with_citations(wire.parse(fields, body, None), fields)
            response = output.unwrapped(response)
        except ReportedFailure as failure:
            problem = printable(f"{wire.producer}: {failure.body['error']}", self.secrets)
            raise ModelError(problem, kind="server") from None
        except MALFORMED as error:
            problem = printable(f"LiteLLM's reply cannot be read: {error!r}", self.secrets)
            raise ModelError(problem, kind="bad_reply") from None
        with suppress(Exception):  # LiteLLM raises a bare Exception for a model with no price.
            if response.usage.cost is None and (cost := self._litellm.completion_cost(reply)):
                return evolve(response, usage=evolve(response.usage, cost=cost, estimated=True))
        return response

    def _complete(
        self, wire: Chat, request: ModelRequest, output: Output, is_resent: bool = False
    ) -> tuple[Json, Any, object]:
        """What was sent, LiteLLM's reply, and the text of the provider's own."""
        body, logged = self._body(wire, request, output), dict[str, Any]()

        def log(details: Json) -> None:
            logged.update(details)
            if theirs := self._options.get("logger_fn"):
                theirs(details)

        try:
            reply = self._litellm.completion(**{**self._options, **body, "logger_fn": log})
        except Exception as error:
            failure = self._explain(wire, error)
        else:
            return body, reply, logged.get("original_response")
        may_resend = failure.kind == "bad_request" and not is_resent
        if may_resend and wire.recovers_from(failure, request, body):
            return self._complete(wire, request, output, is_resent=True)
        raise failure

    def _body(self, wire: Chat, request: ModelRequest, output: Output) -> Json:
        body: Json = msgspec.json.decode(msgspec.json.encode(wire.body(request, output, False)))
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                if "extra_content" in call:
                    call["provider_specific_fields"] = call.pop("extra_content")
        if wire.family == "claude":
            body.pop("cache_control", None)
            mark = cache_control(request)
            if mark and self._litellm.utils.supports_prompt_caching(wire.model):
                points = [
                    {"location": "message", "control": {**mark}, **at} for at in _CACHE_POINTS
                ]
                body.setdefault("cache_control_injection_points", points)
        return body

    def _explain(self, wire: Chat, error: Exception) -> ModelError:
        status = getattr(error, "status_code", 500)
        headers = getattr(error, "litellm_response_headers", None)
        headers = headers or getattr(getattr(error, "response", None), "headers", {})
        failure = read_failure(status, headers, {"message": str(error)})
        if isinstance(error, self._litellm.ContextWindowExceededError):
            failure.kind, failure.retryable = "context_overflow", False
        elif _NO_CREDENTIALS.search(failure.message):
            failure.kind, failure.retryable = "auth", False
        return ModelError(
            printable(f"{wire.producer}: {failure.message}", self.secrets),
            kind=failure.kind,
            status=status,
            retryable=failure.retryable,
            retry_after=failure.retry_after,
        )


def open_client(name: str) -> LiteLLMClient:
    return LiteLLMClient()


def _open_wire(tenant: str, model: str) -> Chat:
    return Chat("litellm", model.removeprefix("litellm:"), tenant)


def _as_chat_reply(reply: Json, original: object) -> Json:
    choice = reply["choices"][0]
    # LiteLLM reports failures as an ordinary end, and drops Bedrock's and Anthropic's own reason.
    native = dig(choice, "provider_specific_fields", "native_finish_reason")
    if not native and isinstance(original, str):
        with suppress(ValueError):
            theirs = msgspec.json.decode(original)
            native = dig(theirs, "stopReason") or dig(theirs, "stop_reason")
    choice["native_finish_reason"] = native
    if str(native).lower() == "max_tokens":
        choice["finish_reason"] = "length"
    # It has its own field for Gemini's signature on a call, and repeats it in the id.
    for call in choice["message"].get("tool_calls") or ():
        call["extra_content"] = call.get("provider_specific_fields")
        call["id"] = call["id"].partition("__thought__")[0]
    return reply


def _with_citations(response: ModelResponse, reply: Json) -> ModelResponse:
    """Claude's citations come apart from the others, in a list for each block of text."""
    message, end = response.message, 0
    cited = list(message.citations)
    blocks = dig(reply["choices"][0], "message", "provider_specific_fields", "citations") or ()
    for sources in filter(None, blocks):
        text = dig(sources[0], "supported_text")
        if text and (start := message.content.find(text, end)) >= 0:
            end = start + len(text)
            cited += [claude_citation(source, start, end) for source in sources]
    return evolve(response, message=evolve(message, citations=cited))


@cache
def _load() -> Any:
    # Without these, LiteLLM downloads two tables and loads the nearest .env file.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    try:
        litellm: Any = import_module("litellm")
    except ImportError as error:
        advice = f"A litellm: model needs LiteLLM ({error}). Install turnwheel[litellm]."
        raise ConfigError(advice) from error
    litellm.suppress_debug_info = True  # LiteLLM would print advice to stdout at every error.
    return litellm
