"""Reads tokens and dollars from the usage objects of OpenAI's two formats."""

from __future__ import annotations

from typing import Any

from turnwheel import UsageSummary
from turnwheel_clients.formats.wire import Json, dig


def read_usage(
    input: Any, output: Any, cached: Any, written: Any, reasoning: Any, cost: Any = None
) -> UsageSummary:
    input, output = int(input or 0), int(output or 0)
    return UsageSummary(
        input,
        output,
        int(cached or 0),
        input + output,
        None if cost is None else float(cost),
        int(written or 0),
        int(reasoning or 0),
    )


def responses_usage(usage: Json) -> UsageSummary:
    return read_usage(
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        dig(usage, "input_tokens_details", "cached_tokens"),
        dig(usage, "input_tokens_details", "cache_write_tokens"),
        dig(usage, "output_tokens_details", "reasoning_tokens"),
        _cost(usage),
    )


def chat_usage(usage: Json) -> UsageSummary:
    input, output = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    # Gemini counts thinking in the total alone.
    unlisted = max((usage.get("total_tokens") or 0) - input - output, 0)
    details = usage.get("prompt_tokens_details") or {}
    cached = usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
    return read_usage(
        input,
        output + unlisted,
        details.get("cached_tokens") or cached or usage.get("cached_tokens"),
        details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
        dig(usage, "completion_tokens_details", "reasoning_tokens") or unlisted,
        _cost(usage),
    )


def _cost(usage: Json) -> float | None:
    dollars = usage.get("cost")
    if not isinstance(dollars, int | float):
        nanos = dig(usage, "pricing", "total_nanos")
        return None if nanos is None else float(nanos) / 1e9
    # With the user's own provider key, OpenRouter's `cost` is only its fee.
    upstream = dig(usage, "cost_details", "upstream_inference_cost") or 0
    return float(dollars + upstream if usage.get("is_byok", not dollars) else dollars)
