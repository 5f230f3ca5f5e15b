"""The difference between two contexts, so that a growing one is not stored whole each time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from attrs import frozen


@frozen
class ContextEdit:
    """At the dict keys in `path`: set `value`, or extend the list or text that is there with it."""

    path: Sequence[str]
    value: Any
    action: Literal["set", "extend"] = "set"


def edits_for(context: dict[str, Any] | None, values: dict[str, Any]) -> tuple[ContextEdit, ...]:
    """The edits that give these top-level keys these values."""
    return tuple(_key_edits((), context or {}, values))


def _key_edits(
    path: tuple[str, ...], old: dict[str, Any], new: dict[str, Any]
) -> Iterator[ContextEdit]:
    for key, value in new.items():
        if key in old:
            yield from _edits((*path, key), old[key], value)
        else:
            yield ContextEdit((*path, key), value)


def _edits(path: tuple[str, ...], old: Any, new: Any) -> Iterator[ContextEdit]:
    if type(old) is type(new) is dict and list(old) == list(new)[: len(old)]:
        yield from _key_edits(path, old, new)
    elif type(old) is type(new) and type(new) in (list, str) and is_same(old, new[: len(old)]):
        if len(new) > len(old):
            yield ContextEdit(path, new[len(old) :], "extend")
    elif not is_same(old, new):
        yield ContextEdit(path, new)


def is_same(one: Any, other: Any) -> bool:
    """Equality as JSON, which tells `true` from `1` where Python does not."""
    return one == other and msgspec.json.encode(one) == msgspec.json.encode(other)


def apply_edits(context: Any, edits: Sequence[ContextEdit]) -> Any:
    """A new context. The old one is left as it was, because requests and tools still hold it."""
    for edit in edits:
        context = _apply(context, edit.path, edit)
    return context


def _apply(value: Any, path: Sequence[str], edit: ContextEdit) -> Any:
    if not path:
        return value + edit.value if edit.action == "extend" else edit.value
    held = value or {}
    return {**held, path[0]: _apply(held.get(path[0]), path[1:], edit)}
