"""Changes to a run's context, as differences, so that a growing one is not stored whole."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from attrs import evolve
from msgspec.json import encode

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import InvalidValue
from turnwheel.kernel.calls import failure
from turnwheel.kernel.changes import CallFinished, CallResult
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.state import ContextEdit, RunState
from turnwheel.records.values import copy_json, to_json

_Path = tuple[str, ...]
_MOST_INSERTS = 256  # Each one rebuilds its dict.


def edits_for(context: dict[str, Any] | None, values: dict[str, Any]) -> tuple[ContextEdit, ...]:
    """The edits that give these top-level keys these values."""
    return tuple(_key_edits((), context or {}, values))


def changed_keys(before: Any, after: Any) -> dict[str, Any]:
    """The top-level keys of a context that have been set to something new."""
    if before is after or not isinstance(after, dict):
        return {}
    old = before or {}
    return {key: new for key, new in after.items() if key not in old or not is_same(old[key], new)}


def changed_in_parent(parent: RunState, child: RunState) -> dict[str, Any]:
    """What a child takes in as it goes on, so that no gate judges by a value from days ago.

    A key that the child has set itself stays its own.
    """
    own = changed_keys(child.parent_context, child.context)
    news = changed_keys(child.parent_context, parent.context)
    return {key: value for key, value in news.items() if key not in own}


def _key_edits(path: _Path, old: dict[str, Any], new: dict[str, Any]) -> Iterator[ContextEdit]:
    for key, value in new.items():
        if key in old:
            yield from _edits((*path, key), old[key], value)
        else:
            yield ContextEdit((*path, key), value)


def _edits(path: _Path, old: Any, new: Any) -> list[ContextEdit]:
    """The parts that changed, or the whole value if that is shorter."""
    if is_same(old, new):
        return []
    whole, parts = [ContextEdit(path, new)], None
    if type(old) is type(new) is dict:
        parts = _dict_edits(path, old, new)
    elif type(old) is type(new) is list:
        parts = _list_edits(path, old, new)
    elif type(old) is type(new) is str:
        parts = [_text_edit(path, old, new)]
    return parts if parts and len(encode(parts)) < len(encode(whole)) else whole


def _dict_edits(path: _Path, old: dict[str, Any], new: dict[str, Any]) -> list[ContextEdit] | None:
    """A key that has moved is deleted, and put in again."""
    staying = {key: old[key] for key in in_the_same_order(old, new)}
    edits = [ContextEdit((*path, key), None, "delete") for key in old if key not in staying]
    last = max((place for place, key in enumerate(new) if key in staying), default=-1)
    inserts = {key: place for place, key in enumerate(new) if place < last and key not in staying}
    if len(inserts) > _MOST_INSERTS:
        return None
    edits += [ContextEdit((*path, key), [at, new[key]], "insert") for key, at in inserts.items()]
    return [*edits, *_key_edits(path, staying, {k: v for k, v in new.items() if k not in inserts})]


def _text_edit(path: _Path, old: str, new: str) -> ContextEdit:
    if new.startswith(old):
        return ContextEdit(path, new[len(old) :], "extend")
    if new.endswith(old):
        return ContextEdit(path, [0, 0, new.removesuffix(old)], "splice")
    # Whole lines are replaced, so that search and redaction never meet half of a word.
    was, now = old.splitlines(keepends=True), new.splitlines(keepends=True)
    start, shared_end = _shared_ends(was, now)
    begin, end = (sum(map(len, was[:lines])) for lines in (start, len(was) - shared_end))
    return ContextEdit(path, [begin, end, "".join(now[start : len(now) - shared_end])], "splice")


def _list_edits(path: _Path, old: list[Any], new: list[Any]) -> list[ContextEdit]:
    was, now = [*map(encode, old)], [*map(encode, new)]
    start, shared_end = _shared_ends(was, now)
    if start == len(old):
        return [ContextEdit(path, new[start:], "extend")]
    old_stop, new_stop = len(old) - shared_end, len(new) - shared_end
    was, now = was[start:old_stop], now[start:new_stop]

    def splice(begin: int, end: int, items: list[Any]) -> ContextEdit:
        return ContextEdit(path, [begin, end, items], "splice")

    # A list of the latest entries loses some at one end, and gains some at the other.
    if lost := _shift(was, now):
        gained = new[old_stop - lost : new_stop]
        return [splice(old_stop, old_stop, gained), splice(start, start + lost, [])]
    if count := _shift(now, was):
        gained = new[start : start + count]
        return [splice(new_stop - count, old_stop, []), splice(start, start, gained)]
    paired = min(old_stop, new_stop)
    by_item = [e for n in range(start, paired) for e in _edits((*path, str(n)), old[n], new[n])]
    if old_stop == new_stop:
        return by_item
    by_item.append(splice(paired, old_stop, new[paired:new_stop]))
    at_once = [splice(start, old_stop, new[start:new_stop])]
    return min(at_once, by_item, key=lambda edits: len(encode(edits)))


def _shared_ends(one: Sequence[object], other: Sequence[object]) -> tuple[int, int]:
    """How many items the two share at their start, and how many of the rest at their end."""
    start = _shared_length(one, other)
    return start, _shared_length(one[start:][::-1], other[start:][::-1])


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _shift(one: list[bytes], other: list[bytes]) -> int:
    """How many items `one` must lose at its start to be the start of `other`, or else 0."""
    count = one.index(other[0]) if other and other[0] in one else 0
    return count if one[count:] == other[: len(one) - count] else 0


def is_same(one: Any, other: Any) -> bool:
    """Equality as JSON, which tells `true` from `1` where Python does not."""
    return one == other and encode(one) == encode(other)


def apply_edits(context: Any, edits: Sequence[ContextEdit]) -> Any:
    """A new context. The old one is left as it was, because requests and tools still hold it."""
    copies: dict[int, Any] = {}  # Each container is copied once, however many edits it gets.

    def own(container: Any) -> Any:
        copy = container if id(container) in copies else container.copy()
        return copies.setdefault(id(copy), copy)

    for edit in edits:
        holder = context = own(context or {})
        for name in edit.path[:-1]:
            key = _key(holder, name)
            holder[key] = own(holder[key])
            holder = holder[key]
        _apply(edit, holder, _key(holder, edit.path[-1]))
    return context


def _key(holder: Any, name: str) -> str | int:
    return int(name) if type(holder) is list else name


def _apply(edit: ContextEdit, holder: Any, key: str | int) -> None:
    match edit.action:
        case "set":
            holder[key] = edit.value
        case "extend":
            holder[key] = holder[key] + edit.value
        case "splice":
            start, stop, items = edit.value
            holder[key] = holder[key][:start] + items + holder[key][stop:]
        case "insert":
            place, item = edit.value
            later = {name: holder.pop(name) for name in [*holder][place:]}
            holder |= {key: item, **later}
        case "delete":
            del holder[key]


def in_the_same_order(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """As many of the keys of both as can keep their order: a longest increasing subsequence."""
    kept = [key for key in old if key in new]
    if kept == [key for key in new if key in old]:
        return kept
    places = {key: place for place, key in enumerate(new)}
    ends: list[str] = []  # The best last key for a sequence of each length.
    before: dict[str, str | None] = {}
    for key in kept:
        length = bisect(ends, places[key], key=places.__getitem__)
        before[key] = ends[length - 1] if length else None
        ends[length : length + 1] = [key]
    found = [ends[-1]]
    while (earlier := before[found[-1]]) is not None:
        found.append(earlier)
    return found[::-1]


def with_context_updates(
    state: RunState, facts: Facts, change: CallResult, context: RuntimeContext
) -> Deciding[CallResult]:
    """Add what the tool wrote to the context. If that cannot be done, the model is told."""
    now, before = state.context or {}, context.context_as_read()
    values: dict[str, Any] = {}
    try:
        for key, value in context.writes:
            current = values.get(key, now.get(key))
            if callable(value) and facts.is_in_background:
                raise InvalidValue(
                    f"A background call cannot see what {key!r} holds by now. The tool should "
                    "give update_context a plain value, under a key of its own."
                )
            if callable(value):
                value = yield CallHook(value, (copy_json(current),))
                value = to_json(value, "The context update")
            elif before is not None and not is_same(before.get(key), now.get(key)):
                raise InvalidValue(
                    f"Another call changed {key!r} after this one had read it. The tool should "
                    "give update_context a function of the value."
                )
            values[key] = value
    except Exception as error:
        call = state.calls[change.result.tool_call_id or ""]
        problem = (
            f"The tool ran, but its change to the context was not saved: {facts.describe(error)}"
        )
        return CallFinished(failure(call, problem, "unknown", returned=change.result.content))
    return evolve(change, edits=edits_for(state.context, values))
