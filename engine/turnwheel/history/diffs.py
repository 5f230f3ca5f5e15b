"""Readable differences between values."""

from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from typing import Any

import msgspec

from turnwheel.features.context_edits import in_the_same_order
from turnwheel.history.texts import USER_JSON
from turnwheel.kernel.codec import converter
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
    old, new = (list(_lines(converter.unstructure(value), "")) for value in (before, after))
    if old == new:
        return ""
    shown = [f"--- {names[0]}", f"+++ {names[1]}"]
    for hunk in _Anchored(old, new).get_grouped_opcodes(1):
        first, last = hunk[0], hunk[-1]
        shown.append(f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@")
        for action, start, stop, new_start, new_stop in hunk:
            if action == "equal":
                shown += [f" {line}" for line in old[start:stop]]
            else:
                shown += [f"-{line}" for line in old[start:stop]]
                shown += [f"+{line}" for line in new[new_start:new_stop]]
    return "\n".join(shown)


def _span(start: int, stop: int) -> str:
    return str(stop) if stop - start == 1 else f"{min(start + 1, stop)},{stop - start}"


class _Anchored(SequenceMatcher[str]):
    """Pairs the lines that each side has once, and searches only between them.

    `difflib` alone searches the whole rest again after each difference.
    """

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        old, new = self._old, self._new
        was, now = _lone_places(old), _lone_places(new)
        anchors = [Match(was[line], now[line], 1) for line in in_the_same_order(was, now)]
        blocks, a, b = [Match(0, 0, 0)], 0, 0
        for anchor in (*anchors, Match(len(old), len(new), 0)):
            between = []
            if anchor.a > a and anchor.b > b:
                gap = SequenceMatcher(None, old[a : anchor.a], new[b : anchor.b])
                between = [Match(a + m.a, b + m.b, m.size) for m in gap.get_matching_blocks()[:-1]]
            for block in (*between, anchor):
                latest = blocks[-1]
                if (latest.a + latest.size, latest.b + latest.size) == (block.a, block.b):
                    blocks[-1] = Match(latest.a, latest.b, latest.size + block.size)
                else:
                    blocks.append(block)
            a, b = anchor.a + 1, anchor.b + 1
        return blocks


def _lone_places(lines: list[str]) -> dict[str, int]:
    counts = Counter(lines)
    return {line: place for place, line in enumerate(lines) if counts[line] == 1}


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
