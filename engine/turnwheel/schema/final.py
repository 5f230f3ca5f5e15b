"""Writes validated values as JSON that gives the same values back."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from turnwheel.errors import InvalidValue
from turnwheel.records.values import to_json
from turnwheel.schema.fields import Field, attributes_of, fields_of, is_model, tag_of

_PLAIN = (str, int, float, bool, type(None))


def as_number(value: Decimal) -> Any:
    """A number, which a gate can compare, unless that would change a digit."""
    text = str(value)
    if text.lstrip("-").isdigit() and str(int(text)) == text:
        return int(text)
    return float(text) if value.is_finite() and repr(float(text)) == text else text


def rounding(given: Any, value: Any) -> str | None:
    """A complaint if a `Decimal` in `value` came from a number that JSON may have cut short."""
    decimals: list[Decimal] = []
    if doubtful := set(_long_numbers(given)):
        with suppress(TypeError):
            dump(value, decimals.append)
    if doubtful.isdisjoint(each for each in decimals if each.is_finite()):
        return None
    return f"a number keeps only {sys.float_info.dig} digits. Write a longer decimal as a string"


def _long_numbers(given: Any) -> Iterator[Decimal]:
    if type(given) is float:
        number = Decimal(repr(given))
        if len("".join(map(str, number.as_tuple().digits)).rstrip("0")) > sys.float_info.dig:
            yield number
    elif type(given) in (dict, list):
        for item in given.values() if type(given) is dict else given:
            yield from _long_numbers(item)


def dump(value: Any, write_decimal: Callable[[Decimal], Any] = as_number) -> Any:
    """The JSON form of what `value` holds. A class's own serializers, which may hide, never run."""

    def finish(part: Any) -> Any:
        if type(part) is dict:
            return {key: finish(item) for key, item in part.items()}
        if type(part) is list:
            return [finish(item) for item in part]
        return write_decimal(part) if type(part) is Decimal else part

    return value if type(value) in _PLAIN else finish(_dump(value))


def _dump(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN or cls is Decimal:
        return value
    if isinstance(value, Enum):
        return _dump(value.value)
    if isinstance(value, Mapping):
        return {_key(dump(key, str)): _dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_dump(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_dump, value), key=msgspec.json.encode)
    if isinstance(value, datetime) and isinstance(value.tzinfo, ZoneInfo):
        return f"{value.isoformat()}[{value.tzinfo.key}]"  # RFC 9557 writes a zone in this way.
    if _is_secret(value):
        secret = value.get_secret_value()
        return secret.decode() if isinstance(secret, bytes) else _dump(secret)
    if getattr(cls, "__pydantic_root_model__", False):
        return _dump(value.root)
    if (fields := fields_of(cls)) is not None:
        return _instance(value, fields)
    return _scalar(value)


def _key(key: Any) -> str:
    return key if isinstance(key, str) else msgspec.json.encode(key).decode()


def _scalar(value: Any) -> Any:
    try:
        return to_json(value, "It")
    except InvalidValue:
        if hasattr(value, "pattern"):
            return value.pattern
        if not any("__str__" in vars(base) for base in type(value).__mro__[:-1]):
            raise TypeError(f"{type(value).__name__} has no JSON form") from None
        return str(value)  # This covers types such as URLs and IP addresses.


def _instance(instance: Any, fields: list[Field]) -> dict[str, Any]:
    held = attributes_of(instance)
    written = tag_of(type(instance))
    # A pydantic model tells "not given" from "null", and partial updates depend on that.
    given = instance.model_fields_set if is_model(type(instance)) else held
    for field in fields:
        if field.name not in held:
            continue
        value = held.pop(field.name)
        if value is None and field.default is None and field.name not in given:
            continue
        if field.given or not field.name.startswith("_"):
            written |= {} if stays_out(field, value) else {field.key: _dump(value)}
    extra = getattr(instance, "__pydantic_extra__", None) or ()
    public = {name: value for name, value in held.items() if name in extra or name[:1] != "_"}
    return {**_dump(public), **written}


def stays_out(field: Field, value: Any) -> bool:
    """Whether a field holds a default that is secret or has no JSON form."""
    return field.has_default and not _can_show(value) and same(value, field.make_default())


def _can_show(value: Any) -> bool:
    if type(value) in _PLAIN:
        return not isinstance(value, float) or value - value == 0
    if isinstance(value, Mapping):
        return all(map(_can_show, value.values()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return all(map(_can_show, value))
    if fields_of(type(value)) is not None:
        return _can_show(attributes_of(value))
    try:
        _scalar(value)
    except TypeError:
        return False
    return not _is_secret(value) and value is not msgspec.UNSET


def _is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


def stands_for(default: Any, value: Any) -> bool:
    """Whether a default is `value`, perhaps written loosely, as in `price: Decimal = 0`."""
    is_frozen = isinstance(default, Mapping) and not isinstance(default, MutableMapping)
    is_loose = (is_frozen or isinstance(default, (*_PLAIN, tuple, Enum))) and _can_show(default)
    return same(default, value) or (is_loose and dump(default) == dump(value))


def same(one: Any, other: Any) -> bool:
    """Whether `other`, read back from JSON, has the types and contents of `one` throughout."""
    if one is other:
        return True
    if type(one) is not type(other):
        return type(one) is int and type(other) in (float, Decimal) and bool(one == other)
    if isinstance(one, Mapping):
        keys = {key: key for key in other}
        return one.keys() == other.keys() and all(
            same(key, keys[key]) and same(item, other[key]) for key, item in one.items()
        )
    if isinstance(one, list | tuple | deque):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, set | frozenset):
        return same(dict.fromkeys(one), dict.fromkeys(other))
    if (fields := fields_of(type(one))) is not None and not isinstance(one, Enum):
        ours, theirs = attributes_of(one), attributes_of(other)
        for field in fields:
            is_default = field.name in ours and same(ours[field.name], field.default)
            if is_default and stands_for(field.default, theirs.get(field.name)):
                ours[field.name] = theirs.get(field.name)
        private = (getattr(each, "__pydantic_private__", None) or {} for each in (one, other))
        return same(ours, theirs) and same(*private)
    return bool(one == other)
