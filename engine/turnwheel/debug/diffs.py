"""Readable differences between values."""

from collections.abc import Iterator
from typing import Any

import msgspec

from turnwheel.core.snapshots import converter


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
