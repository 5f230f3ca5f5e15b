"""Numbers, times and untrusted text as people read them, on a terminal or in a page."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec

from turnwheel.records.model import Message
from turnwheel.records.runs import RunError

# Python calls these printable, but they leave no ink: fillers, selectors, the empty Braille cell.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"[^ -~]")
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000))
PART_OF_PROSE = "\u00a0\u200c\u200d\u202f\u3000\ufe0f"  # Typography and emoji need these.


def reveal(
    text: str, template: str = "{}", keep: str = "", quote: Callable[[str], str] = json.dumps
) -> str:
    """`text` with each control or invisible character, except those in `keep`, as an escape.

    The escapes are JSON's, or with `quote=ascii` Python's. `template` is put around each.
    """

    def show(match: re.Match[str]) -> str:
        char = match[0]
        if char in keep or (char.isprintable() and not _BLANK.match(char)):
            return char
        return template.format(quote(char)[1:-1])

    return _UNUSUAL.sub(show, text)


def brief(text: str, most: int = 160) -> str:
    """One line of at most `most` characters."""
    short = " ".join(text[: most * 4].split())
    return short if len(short) <= most and len(text) <= most * 4 else f"{short[: most - 1]}…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(rate: float) -> str:
    return "<0.1%" if 0 < rate < 0.001 else f"{rate:.1%}"


def duration(ms: float) -> str:
    for unit, size in _UNITS:
        if ms >= size:
            return f"{ms / size:.1f}{unit}"
    return f"{max(ms, 0):.0f}ms"


def moment(ms: int, *, utc: bool = False) -> str:
    """A Unix time in milliseconds, as local time or as UTC."""
    try:
        when = datetime.fromtimestamp(ms / 1000, UTC if utc else None)
    except (ValueError, OverflowError, OSError):  # An imported file may hold any number.
        return f"{ms} ms"
    return f"{when:%Y-%m-%d %H:%M:%S}{' UTC' if utc else ''}"


def dollars(cost: float | None, unknown: str = "") -> str:
    return unknown if cost is None else f"${cost:,.{6 if 0 < cost < 0.001 else 4}f}"


def plain(value: Any, indent: int | None = None) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=indent)


def joined(*parts: object) -> str:
    """The parts that say something, on one line."""
    return " · ".join(str(part) for part in parts if part)


def said(message: Message | None) -> str:
    if message and message.background and message.outcome:
        return f"{message.name} has ended in the background: {message.outcome}"
    return f"user: {message.content}" if message else ""


def error_line(error: RunError | None) -> str:
    return f"{error.kind}: {error.message}" if error else ""


def result_line(result: Message) -> str:
    verb = {"ok": "→", "error": "failed:"}.get(result.outcome or "ok", f"{result.outcome}:")
    return f"{result.name} {verb} {result.content}"
