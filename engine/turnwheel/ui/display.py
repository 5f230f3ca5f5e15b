"""Template filters: values as text that hides nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import sha256
from html import escape
from typing import Any

import msgspec
from markupsafe import Markup

from turnwheel import InvalidValue
from turnwheel.core.snapshots import converter
from turnwheel.records.values import to_json
from turnwheel.runtime.clock import now_ms

# Python calls these printable, but they leave no ink: fillers, selectors, the empty Braille cell.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"[^\n\t -~]")
_FOREIGN = re.compile(r"[^\n -~]+(?: +[^\n -~]+)*")
_PART_OF_PROSE = "\r\u00a0\u200c\u200d\u202f\ufe0f"  # line ends, typography and emoji need them
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000))


def _reveal(text: str, template: str, keep: str = "") -> str:
    def show(match: re.Match[str]) -> str:
        char = match[0]
        if char in keep or (char.isprintable() and not _BLANK.match(char)):
            return char
        return template.format(json.dumps(char)[1:-1])

    return _UNUSUAL.sub(show, text)


def pretty(value: Any) -> str:
    return json.dumps(converter.unstructure(value), indent=2, ensure_ascii=False)


def prose(text: str) -> Markup:
    """Text, with control and invisible characters spelled out."""
    return Markup(_reveal(escape(text), "<mark>{}</mark>", _PART_OF_PROSE))


def source(value: Any) -> str:
    """JSON that reads back as `value`, with every invisible character as an escape."""
    return _reveal(pretty(value), "{}")


def exact(text: str) -> Markup:
    """JSON text as HTML. What is not ASCII is set apart, so it can neither pose nor reorder."""
    html = _FOREIGN.sub(r"<bdi>\g<0></bdi>", escape(text))
    return Markup(_reveal(html, "<mark>{}</mark>"))


def digest(*values: object) -> str:
    """A short name for some content, by which a page can tell that it has not changed."""
    return sha256(repr(values).encode()).hexdigest()[:16]


def readable(result: str) -> str:
    """A tool's result with its JSON indented. An error that is only a message is that message."""
    try:
        value = to_json(msgspec.json.decode(result), "A result")  # This bounds the nesting.
    except (msgspec.DecodeError, RecursionError, InvalidValue):
        return result
    if isinstance(value, dict) and value.keys() == {"error"} and isinstance(value["error"], str):
        return value["error"]
    return msgspec.json.format(result)


def duration(ms: int) -> str:
    for unit, size in _UNITS:
        if ms >= size:
            return f"{ms / size:.1f} s" if ms < 10_000 else f"{ms // size} {unit}"
    return f"{max(ms, 0)} ms"


def age(at_ms: int) -> str:
    ms = now_ms() - at_ms
    return "just now" if ms < 60_000 else f"{duration(ms)} ago"


def moment(at_ms: int) -> str:
    return f"{datetime.fromtimestamp(at_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "–"
    return "<$0.0001" if 0 < cost < 0.0001 else f"${cost:,.4f}"


def count(number: int) -> str:
    return f"{number:,}"


def words(name: str) -> str:
    return name.replace("_", " ")


FILTERS: list[Callable[..., object]] = [
    *(prose, source, exact, pretty, readable, digest, words),
    *(duration, age, moment, dollars, count),
]
