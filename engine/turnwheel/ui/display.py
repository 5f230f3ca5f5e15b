"""Template filters: values as text that hides nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from html import escape
from typing import Any

import msgspec
from markupsafe import Markup

from turnwheel import InvalidValue
from turnwheel.kernel.codec import converter
from turnwheel.records.values import to_json
from turnwheel.records.wording import (
    PART_OF_PROSE,
    brief,
    count,
    dollars,
    duration,
    moment,
    percent,
    reveal,
)
from turnwheel.runtime.process import now_ms

_FOREIGN = re.compile(r"[^\n -~]+(?: +[^\n -~]+)*")
_PIECE = re.compile(r".{1,5000}(?:\n|\Z)|[ -~]{5000,}\n?|.{1,5000}", re.DOTALL)
_MARKED = "<mark>{}</mark>"


def pretty(value: Any) -> str:
    return json.dumps(converter.unstructure(value), indent=2, ensure_ascii=False)


def prose(text: str) -> Markup:
    """Text, with control and invisible characters spelled out."""
    return Markup(reveal(escape(text), _MARKED, keep=f"\n\r\t{PART_OF_PROSE}"))


def source(value: Any) -> str:
    """JSON that reads back as `value`, with every invisible character as an escape."""
    return reveal(pretty(value), keep="\n")


def exact(text: str) -> Markup:
    """JSON text as HTML. What is not ASCII is set apart, so it can neither pose nor reorder."""
    html = _FOREIGN.sub(r"<bdi>\g<0></bdi>", escape(text))
    return Markup(reveal(html, _MARKED, keep="\n"))


def pieces(text: str) -> list[str]:
    """Long text in parts that a browser lays out one at a time. Most end where a line does.

    In one part, a megabyte that mixes directions or marks would freeze the tab for a minute.
    """
    return _PIECE.findall(text)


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


def age(at_ms: int) -> str:
    """Whole units, so that a page which shows an age seldom changes."""
    minutes = (now_ms() - at_ms) // 60_000
    for unit, size in (("d", 1440), ("h", 60), ("min", 1)):
        if minutes >= size:
            return f"{minutes // size} {unit} ago"
    return "just now"


FILTERS: dict[str, Callable[..., object]] = {
    **{f.__name__: f for f in (prose, source, exact, pretty, readable, digest, age)},
    **{f.__name__: f for f in (pieces, brief, count, duration, percent)},
    "moment": partial(moment, utc=True),
    "dollars": partial(dollars, unknown="–"),
    "number": "{:,}".format,
    "words": lambda name: name.replace("_", " "),
}
