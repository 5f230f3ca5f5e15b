"""Replaces the text of a run, so that its export can be shared."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import date, timedelta
from functools import cache
from typing import Any

import msgspec

from turnwheel.definition.agent import AgentDefinition
from turnwheel.errors import ConfigError
from turnwheel.history.texts import Rewriter, texts_of
from turnwheel.kernel.codec import converter, parse
from turnwheel.kernel.paging import READ_RESULT
from turnwheel.records.values import MAX_NAME_CHARS, clean_text
from turnwheel.runtime.parts import SubAgent

Redact = Callable[[str], str]
REDACTED = "turnwheel.redacted"  # This label tells replay which wording it can still compare.
PROMPTS_KEPT, ALL_TEXT = "data", "all"
_DATE = r"\d{4}-\d\d-\d\d(?:T\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[+-]\d\d:\d\d)?)?(?![0-9A-Za-z])"
# A word is whatever stands between ASCII spaces and punctuation, so that every script is covered.
_WORD = re.compile(rf"({_DATE})|[0-9A-Za-z\x80-\U0010ffff]+", re.ASCII)
# A character is replaced by one of its own class, so that a UUID or an order number keeps its form.
_CLASSES = ("0123456789", "abcdef", "ABCDEF", "GHIJKLMNOPQRSTUVWXYZ")
_OTHER_LETTERS = "ghijklmnopqrstuvwxyz"
_CLASS_OF = {char: members for members in _CLASSES for char in members}
_TRIES = 20


def stand_ins(keep: Collection[str] = ()) -> Redact:
    """A function for `redact=` that gives each word a random stand-in of the same form.

    The same word always gets the same one from it. A whole text that is in `keep` stays.
    """
    taken: set[str] = set()

    @cache
    def stand_in(word: str, is_date: bool) -> str:
        if is_date:
            with suppress(ValueError, OverflowError):
                shift = timedelta(secrets.choice((-1, 1)) * (1 + secrets.randbelow(3650)))
                return f"{date.fromisoformat(word[:10]) + shift}{word[10:]}"
        for _ in range(_TRIES):
            made = "".join(secrets.choice(_CLASS_OF.get(char, _OTHER_LETTERS)) for char in word)
            if made != word and made not in taken:
                break
        taken.add(made)
        return made

    def redact(text: str) -> str:
        return text if text in keep else _WORD.sub(lambda m: stand_in(m[0], bool(m[1])), text)

    return redact


def fixed_texts(definition: AgentDefinition[Any]) -> set[str]:
    """The prompts that stand in the code of an agent and its sub-agents, so hold no user's data."""
    tools = [*definition.toolbox.values()] if definition.toolbox else []
    prompt = {
        "instructions": definition.instructions if isinstance(definition.instructions, str) else "",
        "tools": [converter.unstructure(spec) for spec in (READ_RESULT, *(t.spec for t in tools))],
        "output_schema": definition.output_shape.schema if definition.output_shape else {},
    }
    children = (t.execute.parts.definition for t in tools if isinstance(t.execute, SubAgent))
    return set(texts_of(prompt)).union(*map(fixed_texts, children))


def redacted(histories: dict[str, Any], redact: Redact) -> dict[str, list[bytes]]:
    runs = {
        run_id: [parse(run_id, *each) for each in enumerate(snapshots)]
        for run_id, snapshots in histories.items()
    }
    requests = [data for run in runs.values() for data in run if data["trigger"] == "request"]
    # The tools' own words must stay, or no call that uses one would be valid any more.
    choices = {word for data in requests for word in _choices(_prompt(data))}

    @cache
    def replace(text: str) -> str:
        if not text or text in choices:
            return text
        if not isinstance(replacement := redact(text), str):
            raise ConfigError(f"redact must return text, not {type(replacement).__name__}.")
        return clean_text(replacement)

    rewriter = Rewriter(replace)
    are_prompts_kept = all(rewriter.record(_prompt(data)) == _prompt(data) for data in requests)
    for run in runs.values():
        before = run[0].get("labels", {}).get(REDACTED)
        run[:] = [_rewritten(rewriter, data) for data in run]
        labels = {name: _as_label(value) for name, value in run[0].get("labels", {}).items()}
        mark = PROMPTS_KEPT if are_prompts_kept and before != ALL_TEXT else ALL_TEXT
        run[0]["labels"] = labels | {REDACTED: mark}
    return {run_id: [*map(msgspec.json.encode, run)] for run_id, run in runs.items()}


def _rewritten(rewriter: Rewriter, data: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = rewriter.record(data)
    if "labels" in data:  # A label's name is chosen by code, like a field's.
        new["labels"] = {k: rewriter.replace(v) for k, v in data["labels"].items() if k != REDACTED}
    if data["trigger"] == "reply" and data.get("output"):
        # A typed answer is read from the reply's text, so that text must stay the answer's JSON.
        holder, name = (
            (new, "replacement")
            if "replacement" in new
            else (new["response"]["message"], "content")
        )
        holder[name] = msgspec.json.encode(new["output"][0]).decode()
    return new


def _prompt(request: dict[str, Any]) -> dict[str, Any]:
    return {k: request[k] for k in ("instructions", "tools", "output_schema") if k in request}


def _choices(schema: Any, is_choice: bool = False) -> Iterator[str]:
    """The strings that a schema allows by name: its properties, enums, constants and defaults."""
    if isinstance(schema, dict):
        for name, value in schema.items():
            if name == "properties" and isinstance(value, dict):
                yield from value
            yield from _choices(value, name in ("enum", "const", "default"))
    elif isinstance(schema, list):
        for item in schema:
            yield from _choices(item, is_choice)
    elif is_choice and isinstance(schema, str):
        yield schema


def _as_label(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:MAX_NAME_CHARS] or "-"
