"""Checks what a client returned, before it becomes part of a run."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from attrs import evolve

from turnwheel.definition.tools import is_portable_name
from turnwheel.errors import InvalidValue, ModelError
from turnwheel.records.model import NO_USAGE, Message, ModelResponse, ToolCall, UsageSummary
from turnwheel.records.values import MAX_CALLS_PER_TURN, clean_text, to_json, to_text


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
            Message("assistant", content, tuple(calls.values()), provider_data=opaque),
            _usage(response.usage),
            response.request_id and clean_text(str(response.request_id)),
            response.provider and clean_text(response.provider),
            response.model and clean_text(response.model),
            response.finish_reason and clean_text(response.finish_reason),
        )
    except InvalidValue as error:
        raise ModelError(error.message, kind="reply_too_large", retryable=False) from None
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"The client did not return a well-formed ModelResponse: {error}"
        raise ModelError(problem, kind="bad_reply", retryable=False) from error


def _arguments(input: Any) -> Any:
    if isinstance(input, str):
        input = ToolCall.parse("", "", input).input
    try:
        return to_json({} if input is None else input, "They")
    except InvalidValue as error:
        return error.message  # not an object, so the call is refused with this as the reason


def _usage(usage: UsageSummary | None) -> UsageSummary:
    if usage is None or usage is NO_USAGE:
        return NO_USAGE
    read, written = int(usage.input_tokens), int(usage.output_tokens)
    cost = float(usage.cost) if usage.cost is not None and math.isfinite(usage.cost) else None
    total = int(usage.total_tokens) or read + written
    return UsageSummary(read, written, int(usage.cached_tokens), total, cost)
