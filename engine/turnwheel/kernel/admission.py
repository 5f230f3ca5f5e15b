"""Checks what a client returned, before it becomes part of a run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from attrs import evolve

from turnwheel.definition.tools import is_portable_name
from turnwheel.errors import InvalidValue, ModelError
from turnwheel.records.model import (
    NO_USAGE,
    Citation,
    Message,
    ModelResponse,
    ToolCall,
    UsageSummary,
)
from turnwheel.records.values import MAX_CALLS_PER_TURN, clean_text, to_json, to_text

# No real reply comes near these, and millions of replies at them still add up to a number that
# every store can hold. A larger figure counts as the limit, so a budget still trips.
_MAX_TOKENS = 10**9
_MAX_DOLLARS = 1e6


def admit(response: ModelResponse, used_ids: Collection[str], nonce: str) -> ModelResponse:
    """The reply as the run keeps it: within the limits and the value rule, with unique call ids."""
    try:
        message, opaque = response.message, response.message.provider_data
        if len(message.tool_calls) > MAX_CALLS_PER_TURN:
            count = len(message.tool_calls)
            raise InvalidValue(f"The reply has {count} calls; the limit is {MAX_CALLS_PER_TURN}.")
        calls: dict[str, ToolCall] = {}
        for call in message.tool_calls:
            id = call.id
            if not id or not is_portable_name(id) or id in used_ids or id in calls:
                id = f"call_{nonce[:8]}_{len(used_ids) + len(calls)}"
                while id in used_ids or id in calls:
                    id += "_"
            calls[id] = ToolCall(id, clean_text(call.name), _arguments(call.input))
        content = to_text(message.content, "The reply") if message.content else ""
        opaque = opaque and evolve(opaque, data=to_json(opaque.data, "The reply's provider data"))
        return ModelResponse(
            Message(
                "assistant",
                content,
                tuple(calls.values()),
                provider_data=opaque,
                citations=message.citations and _citations(message.citations),
                narration=to_text(message.narration, "The reply") if message.narration else "",
            ),
            _usage(response.usage),
            response.request_id and clean_text(str(response.request_id)),
            response.provider and clean_text(response.provider),
            response.model and clean_text(response.model),
            response.finish_reason and clean_text(response.finish_reason),
            response.response_id and clean_text(str(response.response_id)),
        )
    except InvalidValue as error:
        raise ModelError(error.message, kind="reply_too_large", retryable=False) from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        problem = f"The client did not return a well-formed ModelResponse: {error}"
        raise ModelError(problem, kind="bad_reply", retryable=False) from error


def _arguments(input: Any) -> Any:
    if isinstance(input, str):
        input = ToolCall.parse("", "", input).input
    try:
        return to_json({} if input is None else input, "They")
    except InvalidValue as error:
        return error.message  # This is not an object, so the call is refused with it as the reason.


def _citations(citations: Sequence[Citation]) -> list[Citation]:
    rows = []
    for cited in citations:
        texts = (text and str(text) for text in (cited.url, cited.title, cited.quote))
        rows.append([*texts, *(at and _count(at) for at in (cited.start, cited.end))])
    return [Citation(*row) for row in to_json(rows, "The reply's list of citations")]


def _usage(usage: UsageSummary | None) -> UsageSummary:
    if usage is None or usage is NO_USAGE:
        return NO_USAGE
    read, written = _count(usage.input_tokens), _count(usage.output_tokens)
    cost = None
    if usage.cost is not None and float(usage.cost) >= 0:  # NaN fails this test too
        cost = min(float(usage.cost), _MAX_DOLLARS)
    return UsageSummary(
        read,
        written,
        _count(usage.cached_tokens),
        _count(usage.total_tokens) or read + written,
        cost,
        _count(usage.cache_write_tokens),
        _count(usage.reasoning_tokens),
        cost is not None and bool(usage.estimated),
    )


def _count(reported: Any) -> int:
    number = float(reported) if isinstance(reported, str) else reported
    return int(min(number, _MAX_TOKENS)) if number > 0 else 0
