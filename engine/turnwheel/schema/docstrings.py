"""Splits a docstring into its notes on parameters and all the rest, so that nothing is lost."""

from __future__ import annotations

import re
from collections.abc import Collection

_HEADING = re.compile(r"((Keyword|Other) )?(Args|Arguments|Param(eter)?s):?", re.IGNORECASE)
_OTHER_HEADING = re.compile(r"[A-Z][\w ]*:")
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE = re.compile(r"([-*] )?`?(?P<names>\w+)`? *(\(.*?\))? *(:| -)(?P<text>.*)")
_NUMPY = re.compile(r"(?P<names>\w+(, *\w+)*)( *:.*)?(?P<text>)")
_REST = re.compile(r"[:@](param|parameter|arg|keyword) ([^:]* )?(?P<names>\w+) *:(?P<text>.*)")
_REST_TYPE = re.compile(r"[:@]type (?P<names>\w+) *:.*(?P<text>)")


def split_docstring(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The prose, and the notes on `parameters`, in Google, NumPy or reST style."""
    lines, prose, notes = text.splitlines(), [], dict[str, str]()
    style, margin = None, 0
    while lines:
        line = lines.pop(0)
        words = line.strip()
        if _HEADING.fullmatch(words):
            is_underlined = bool(lines and _UNDERLINE.fullmatch(lines[0].strip()))
            style, margin = _NUMPY if is_underlined else _GOOGLE, _indent(line)
            del lines[:is_underlined]
            continue
        match = _REST.fullmatch(words) or _REST_TYPE.fullmatch(words)
        match = match or (style.fullmatch(words) if style else None)
        names = re.split(", *", match["names"]) if match else []
        if match and all(name in parameters for name in names):
            note = "\n".join([match["text"], *_take_indented(lines, _indent(line))]).strip()
            notes.update({name: f"{notes.get(name, '')}\n{note}".strip() for name in names})
            continue
        is_dedented = style is _GOOGLE and words and _indent(line) <= margin
        if is_dedented or _UNDERLINE.fullmatch(words) or _OTHER_HEADING.fullmatch(line):
            style = None
        prose.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip(), notes


def _take_indented(lines: list[str], margin: int) -> list[str]:
    """Remove and return the lines that continue an entry."""
    end = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            if _indent(line) <= margin:
                break
            end = number
    return [lines.pop(0).strip() for _ in range(end)]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
