"""The text of a run: which parts are text, how it is redacted, and how two values differ."""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import date, timedelta
from difflib import Match, SequenceMatcher
from functools import cache
from typing import Any, Literal

import msgspec
from attrs import frozen

from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.tools import is_portable_name
from turnwheel.errors import ConfigError
from turnwheel.features.background import CANCEL
from turnwheel.features.compaction import READ_RESULT
from turnwheel.features.context_edits import in_the_same_order
from turnwheel.features.sub_agents import SubAgent
from turnwheel.history.story import story_of
from turnwheel.kernel.codec import converter, parse
from turnwheel.records.runs import RunResult
from turnwheel.records.values import MAX_NAME_CHARS, clean_text

_MESSAGE = {"role", "tool_call_id", "name", "outcome"}
_ERROR = {"kind", "request_id"}
_EDITS = ("edits", "inherited")
# For each field that holds records, their fields that are ids, names of code or fixed words.
_STRUCTURE = {
    "": {
        *("trigger", "status", "agent_id", "nonce", "model", "version", "parent_id"),
        *("live_tools", "call_id", "pause_id", "settled", "ended"),
    },
    **dict.fromkeys(("message", "result", "results", "history", "feedback"), _MESSAGE),
    **dict.fromkeys(("note", "outcomes"), _MESSAGE),
    **dict.fromkeys(("error", "outage"), _ERROR),
    **dict.fromkeys(("tool_calls", "call", "made_by"), {"id", "name"}),  # noqa: RUF024
    **dict.fromkeys(("approvals", "rejections", "tool_outputs", "inputs"), {"tool_call_id"}),  # noqa: RUF024
    "response": {"request_id", "provider", "model", "finish_reason", "response_id"},
    "settings": {"tool_choice", "reasoning_effort"},
    **dict.fromkeys(("forwarded", "answers"), {"pause_id"}),  # noqa: RUF024
    "overrides": {"model"},
    "origin": {"run_id"},
    "pending": {"kind"},
    **dict.fromkeys(_EDITS, {"action"}),  # noqa: RUF024
    "stop": {"kind"},
    "tools": {"id"},
}
USER_JSON = {
    *("input", "edited_input", "context", "payload", "output", "value", "extra", "labels", "memo")
}
_SCHEMAS = {"parameters", "output_schema"}
_KEYED_BY_ID = {"forwarded", "unpriced", "prices"}
_OPAQUE = {"images", "provider_data", "trace"}
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]*[0-9]?")
NO_FILE = "data:text/plain;base64,"


@frozen
class Rewriter:
    """Copies a snapshot with each piece of text replaced, and without its opaque data."""

    replace: Callable[[str], str]
    replace_number: Callable[[float], object] = lambda number: number

    def record(self, value: Any, under: str = "") -> Any:
        """`under` is the name of the field that holds `value`."""
        if isinstance(value, list | tuple):
            return [self.record(item, under) for item in value]
        if not isinstance(value, dict):
            return self.replace(value) if isinstance(value, str) else value
        structure = _STRUCTURE.get(under, set())
        # A model can write anything in place of a tool's name, its arguments included.
        if "name" in structure and not is_portable_name(value.get("name") or "none"):
            structure = structure - {"name"}
        return {
            name: item if name in structure else self._field(under, name, item)
            for name, item in value.items()
            if name not in _OPAQUE
        }

    def _field(self, under: str, name: str, value: Any) -> Any:
        if name in USER_JSON:
            return self._user_json(value)
        if name in _SCHEMAS:
            return self._schema(value)
        if name in _KEYED_BY_ID:
            return {id: self.record(item, name) for id, item in value.items()}
        if (under, name) == ("files", "url"):
            return NO_FILE
        if under in _EDITS and name == "path":
            return [*map(self._key, value)]
        return self.record(value, name)

    def _user_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self._user_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._user_json, value)]
        if type(value) in (int, float):
            return self.replace_number(value)
        return self.replace(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Code looks values up by keys such as `order_id`. Any other key may be someone's data."""
        return key if _FIELD_NAME.fullmatch(key) else self.replace(key)

    def _schema(self, value: Any, name: str = "") -> Any:
        """Only a schema's prose is text. The rest decides which arguments are valid."""
        if isinstance(value, dict):
            return {key: self._schema(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._schema(item, name) for item in value]
        is_prose = isinstance(value, str) and name in ("description", "title", "examples")
        return self.replace(value) if is_prose else value


def texts_of(snapshot: dict[str, Any]) -> list[str]:
    """Each piece of text in a snapshot, and each number in its arguments and context."""
    found: list[str] = []

    def note(value: Any) -> Any:
        found.append(str(value))
        return value

    Rewriter(note, note).record(snapshot)
    return found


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
# Gates compare amounts, so those stay. This many digits are a phone, an account or a place instead.
_MANY_DIGITS = re.compile(r"(?<=\.)[0-9]{4,}|[0-9]{6,}")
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
    specs = READ_RESULT, CANCEL, *(tool.spec for tool in tools)
    prompt = {
        "instructions": definition.instructions if isinstance(definition.instructions, str) else "",
        "tools": [converter.unstructure(spec) for spec in specs],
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
    # So must the ids of calls, by which the model cancels one or reads more of its result.
    choices.update(id for run_id, run in histories.items() for id in story_of(run_id, run).calls)
    tools = {tool["id"] for data in requests for tool in data.get("tools", ())}

    @cache
    def replace(text: str) -> str:
        if not text or text in choices or _only_lists(tools, text):
            return text
        if not isinstance(replacement := redact(text), str):
            raise ConfigError(f"redact must return text, not {type(replacement).__name__}.")
        return clean_text(replacement)

    def replace_number(number: float) -> object:
        if (text := str(number)) in choices:
            return number
        text = _MANY_DIGITS.sub(lambda digits: replace(digits[0]), text)
        try:
            return type(number)(text)
        except ValueError:  # The user's function gave a word, such as "[phone]".
            return text

    rewriter = Rewriter(replace, replace_number)
    are_prompts_kept = all(rewriter.record(_prompt(data)) == _prompt(data) for data in requests)
    for run in runs.values():
        before = run[0].get("labels", {}).get(REDACTED)
        run[:] = [_rewritten(rewriter, data) for data in run]
        labels = {name: _as_label(value) for name, value in run[0].get("labels", {}).items()}
        mark = PROMPTS_KEPT if are_prompts_kept and before != ALL_TEXT else ALL_TEXT
        run[0]["labels"] = labels | {REDACTED: mark}
    return {run_id: [*map(msgspec.json.encode, run)] for run_id, run in runs.items()}


def _only_lists(tools: set[str], text: str) -> bool:
    """Whether a result only names tools, as a search's does. Later requests depend on those."""
    with suppress(msgspec.DecodeError):
        lists = msgspec.json.decode(text, type=dict[str, list[str]])
        return all(
            _FIELD_NAME.fullmatch(key) and ids and tools >= {*ids} for key, ids in lists.items()
        )
    return False


def _rewritten(rewriter: Rewriter, data: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = rewriter.record(data)
    if "labels" in data:  # A label's name is chosen by code, like a field's.
        new["labels"] = {k: rewriter.replace(v) for k, v in data["labels"].items() if k != REDACTED}
    if data["trigger"] == "reply" and data.get("output"):
        # A typed answer is read from the reply's text, so that text must stay the answer's JSON.
        text = msgspec.json.encode(new["output"][0]).decode()
        if "replacement" in new:
            new["replacement"] = text
        else:
            new["response"]["message"]["content"] = text
    return new


def _prompt(request: dict[str, Any]) -> dict[str, Any]:
    return {k: request[k] for k in ("instructions", "tools", "output_schema") if k in request}


def _choices(schema: Any, is_choice: bool = False) -> Iterator[str]:
    """The values that a schema allows by name: its properties, enums, constants and defaults."""
    if isinstance(schema, dict):
        for name, value in schema.items():
            if name == "properties" and isinstance(value, dict):
                yield from value
            yield from _choices(value, name in ("enum", "const", "default"))
    elif isinstance(schema, list):
        for item in schema:
            yield from _choices(item, is_choice)
    elif is_choice and isinstance(schema, str | int | float):
        yield str(schema)


def _as_label(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:MAX_NAME_CHARS] or "-"


_MOST_PAIRS = 4_000_000  # Past this, a search for the best match takes seconds.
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


def word_diff(before: str, after: str) -> list[tuple[Literal["same", "removed", "added"], str]]:
    """Both texts as one, in pieces that are the `same` in each, `removed` or `added`."""
    old, new = (re.findall(r"\w+|\W", text) for text in (before, after))
    pieces: list[tuple[Any, str]] = []
    for action, start, stop, new_start, new_stop in _Anchored(old, new).get_opcodes():
        was, now = "".join(old[start:stop]), "".join(new[new_start:new_stop])
        pieces += [("same", was)] if action == "equal" else [("removed", was), ("added", now)]
    return [piece for piece in pieces if piece[1]]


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
            gap = _shared(old[a : anchor.a], new[b : anchor.b])
            for block in (*(Match(a + m.a, b + m.b, m.size) for m in gap if m.size), anchor):
                latest = blocks[-1]
                if (latest.a + latest.size, latest.b + latest.size) == (block.a, block.b):
                    blocks[-1] = Match(latest.a, latest.b, latest.size + block.size)
                else:
                    blocks.append(block)
            a, b = anchor.a + 1, anchor.b + 1
        return blocks


def _shared(old: list[str], new: list[str]) -> list[Match]:
    """What two stretches share. Long ones are compared place by place, from either end."""
    if not (old and new):
        return []
    if len(old) * len(new) <= _MOST_PAIRS:
        return SequenceMatcher(None, old, new).get_matching_blocks()
    shift, places = len(new) - len(old), range(min(len(old), len(new)))
    start = next((at for at in places if old[at] != new[at]), len(places))
    rest = range(start + max(-shift, 0), len(old))
    return [Match(0, 0, start), *(Match(a, a + shift, 1) for a in rest if old[a] == new[a + shift])]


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
