"""Readable differences between values."""

from collections.abc import Iterator
from typing import Any

import msgspec

from turnwheel.core.snapshots import converter
from turnwheel.debug.texts import USER_JSON
from turnwheel.records.runs import RunResult

_IDS_AND_TIMES = {
    *("id", "tool_call_id", "request_id", "parent_id", "forked_from", "provider_data", "seq"),
    *("created_at_ms", "updated_at_ms", "due_at_ms"),
}


def _lines(value: Any, path: str) -> Iterator[str]:
    """One line for each leaf, and for each line of text, under its path."""
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from _lines(value[key], f"{path}.{key}" if path else key)
    elif isinstance(value, list | tuple) and value:
        for index, item in enumerate(value):
            yield from _lines(item, f"{path}[{index}]")
    else:
        parts = value.splitlines(keepends=True) or [""] if isinstance(value, str) else [value]
        for part in parts:
            text = msgspec.json.encode(part).decode()
            yield f"{path}: {text}" if path else text


def diff(before: Any, after: Any, names: tuple[str, str] = ("before", "after")) -> str:
    """A unified diff of two records or JSON values. It is empty if they are equal."""
    from difflib import unified_diff

    old, new = (list(_lines(converter.unstructure(value), "")) for value in (before, after))
    return "\n".join(unified_diff(old, new, *names, n=1, lineterm=""))


def without_ids(result: RunResult[Any]) -> Any:
    """A run without its ids and times, which differ between any two runs."""
    return _without_ids(converter.unstructure(result))


def _without_ids(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_without_ids, value)]
    if not isinstance(value, dict):
        return value
    # Only a review's payload is the user's. Any other repeats the pending calls, with their ids.
    left_out = _IDS_AND_TIMES | {"payload"} if value.get("pending_tool_calls") else _IDS_AND_TIMES
    return {
        name: item if name in USER_JSON else _without_ids(item)
        for name, item in value.items()
        if name not in left_out
    }
