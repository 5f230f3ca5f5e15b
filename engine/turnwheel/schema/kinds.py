"""The kinds of type that arguments and outputs have. Each gives a schema and reads JSON."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jsonschema_rs
import msgspec
from attrs import define, field

from turnwheel.records.secrets import describe
from turnwheel.records.values import copy_json
from turnwheel.schema.final import dump

Schema = dict[str, Any]


class Misfit(ValueError):
    """A value that its type refuses, and where in the whole it stands."""

    def __init__(self, reason: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {reason}" if path else reason)
        self.reason, self.path = reason, path


def read_at(place: str | int, kind: Kind, value: Any, validate: bool) -> Any:
    """Read a member of a list or an object, and name it in any error."""
    try:
        return kind.read(value, validate)
    except Misfit as error:
        raise Misfit(error.reason, (place, *error.path)) from None
    except Exception as error:  # A user's validator may raise anything.
        raise Misfit(describe(error), (place,)) from None


def described(schema: Schema, text: str | None) -> Schema:
    """The schema with `text` after any description that it has."""
    texts = dict.fromkeys(filter(None, [schema.get("description"), text]))
    return schema | {"description": "\n".join(texts)} if texts else schema


def expect(value: Any, cls: type, name: str) -> None:
    if type(value) is not cls:
        raise Misfit(f"{value!r:.80} is not {name}")


@define(eq=False)
class Definitions:
    """The `$defs` of one schema, in which every class has a name of its own."""

    schemas: dict[str, Schema] = field(factory=dict)
    _names: dict[Kind, str] = field(factory=dict)

    def refer(self, kind: Kind, name: str, make: Callable[[], Schema]) -> Schema:
        if kind not in self._names:
            name = stem = re.sub(r"[^A-Za-z0-9_]", "_", name)
            number = 1
            while name in self.schemas:
                name = f"{stem}{(number := number + 1)}"
            # The name is taken first, because a class may contain itself.
            self._names[kind], self.schemas[name] = name, {}
            self.schemas[name] = make()
        return {"$ref": f"#/$defs/{self._names[kind]}"}


class Kind:
    """Any JSON value, and the base of the other kinds."""

    def schema(self, definitions: Definitions) -> Schema:
        return {}

    def read(self, value: Any, validate: bool) -> Any:
        """The Python value for `value`.

        With `validate`, the value fits the schema, and the user's validators run. Without, it is
        taken as final: nothing but its type is checked, and no validator runs.
        """
        return copy_json(value)

    def distance(self, value: Any) -> int:
        """How far `value` is from this kind's own form. A union tries the nearest first."""
        return 0


@define(eq=False)
class Scalar(Kind):
    """A type that is one JSON value, made by `make` from any of the Python types in `accepts`.

    `usual` matches the start of its own form, where `make` also takes text meant as another type.
    """

    shown: Schema
    accepts: tuple[type, ...]
    make: Callable[[Any], Any]
    usual: str | None = None

    def schema(self, definitions: Definitions) -> Schema:
        return dict(self.shown)

    def read(self, value: Any, validate: bool) -> Any:
        if type(value) in self.accepts:
            try:
                return self.make(value)
            except (ValueError, ArithmeticError, LookupError, re.error):
                pass
        name = self.shown.get("format") or self.shown.get("contentEncoding") or self.shown["type"]
        raise Misfit(f"{value!r:.80} is not a valid {name}")

    def distance(self, value: Any) -> int:
        is_own_type = type(value) is self.accepts[0]
        return int(not is_own_type or bool(self.usual and not re.match(self.usual, value)))


_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_JSON_TYPES |= {list: "array", dict: "object"}


@define(eq=False)
class Choice(Kind):
    """A `Literal` or an enum: pairs of a JSON form and the value that it stands for."""

    options: list[tuple[Any, Any]]
    description: str | None = None

    def schema(self, definitions: Definitions) -> Schema:
        forms = [form for form, _ in self.options]
        types = list(dict.fromkeys(_JSON_TYPES[type(form)] for form in forms))
        schema = {"type": types[0] if len(types) == 1 else types, "enum": forms}
        return described(schema, self.description)

    def read(self, value: Any, validate: bool) -> Any:
        for form, option in self.options:
            if form == value and isinstance(form, bool) == isinstance(value, bool):
                return option
        raise Misfit(f"{value!r:.80} is not one of {[form for form, _ in self.options]}")


@define(eq=False)
class Items(Kind):
    """A list, a set or the like, whose members have one kind."""

    item: Kind
    make: Callable[[list[Any]], Any]

    def schema(self, definitions: Definitions) -> Schema:
        unique = {"uniqueItems": True} if self.make in (set, frozenset) else {}
        return {"type": "array", "items": self.item.schema(definitions), **unique}

    def read(self, value: Any, validate: bool) -> Any:
        expect(value, list, "an array")
        return self.make([read_at(i, self.item, item, validate) for i, item in enumerate(value)])


@define(eq=False)
class Row(Kind):
    """A tuple of fixed length. A named tuple may leave out members that have defaults."""

    items: list[Kind]
    named: Any = None

    @property
    def shortest(self) -> int:
        return len(self.items) - len(getattr(self.named, "_field_defaults", ()))

    def schema(self, definitions: Definitions) -> Schema:
        items = [item.schema(definitions) for item in self.items]
        if self.named:
            items = [{"title": n, **s} for n, s in zip(self.named._fields, items, strict=True)]
        # OpenAI refuses an array without `items`, though here it has nothing to apply to.
        bounds = {"type": "array", "items": {}, "minItems": self.shortest, "maxItems": len(items)}
        return {**bounds, "prefixItems": items} if items else bounds

    def read(self, value: Any, validate: bool) -> Any:
        expect(value, list, "an array")
        if not self.shortest <= len(value) <= len(self.items):
            raise Misfit(f"it does not have {len(self.items)} items")
        items = [read_at(i, self.items[i], item, validate) for i, item in enumerate(value)]
        if not self.named:
            return tuple(items)
        if validate:
            return self.named(*items)
        rest = [self.named._field_defaults[name] for name in self.named._fields[len(items) :]]
        return self.named._make(items + rest)


_KEY_PATTERNS = {
    "integer": r"^(0|-?[1-9][0-9]*)$",
    "number": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$",
    "boolean": "^(true|false)$",
}


@define(eq=False)
class Entries(Kind):
    """A mapping. JSON writes its keys as text, whatever their type."""

    key: Kind
    item: Kind
    make: Callable[[dict[Any, Any]], Any]

    def schema(self, definitions: Definitions) -> Schema:
        key = self.key
        while isinstance(key, Alias):
            key = key.inner
        names = key.schema(definitions)
        if "enum" in names:
            names = {"enum": list(dump(dict.fromkeys(names["enum"])))}
        elif pattern := _KEY_PATTERNS.get(str(names.get("type"))):
            if names.keys() - {"type"} and isinstance(key, Noted):
                raise TypeError("JSON Schema cannot bound a key that is a number")
            names = {"pattern": pattern}
        elif names.get("type") == "array":
            raise TypeError("a key must be text or a number")
        schema = {"type": "object", "additionalProperties": self.item.schema(definitions) or True}
        return schema if names in ({}, {"type": "string"}) else {**schema, "propertyNames": names}

    def read(self, value: Any, validate: bool) -> Any:
        expect(value, dict, "an object")
        entries = {
            self._key(key, validate): read_at(key, self.item, item, validate)
            for key, item in value.items()
        }
        if len(entries) < len(value):
            raise Misfit("two of its keys mean the same")
        return self.make(entries)

    def _key(self, text: str, validate: bool) -> Any:
        try:
            return read_at(text, self.key, text, validate)
        except Misfit as error:
            try:
                decoded = msgspec.json.decode(text)
            except ValueError:
                raise error from None
        return read_at(text, self.key, decoded, validate)


@define(eq=False, slots=False)
class Either(Kind):
    """A union. A value goes to the nearest member that takes it, and then to the first."""

    members: list[Kind]

    def schema(self, definitions: Definitions) -> Schema:
        self._definitions = definitions
        self._schemas = [member.schema(definitions) for member in self.members]
        return {"anyOf": self._schemas}

    @cached_property
    def _validators(self) -> dict[Kind, Any]:
        shared = {"$defs": self._definitions.schemas}
        made = (jsonschema_rs.validator_for(each | shared, offline=True) for each in self._schemas)
        return dict(zip(self.members, made, strict=True))

    def read(self, value: Any, validate: bool) -> Any:
        errors = []
        for member in sorted(self.members, key=lambda member: member.distance(value)):
            if not validate or self._validators[member].is_valid(value):
                try:
                    return member.read(value, validate)
                except Exception as error:  # A user's validator may raise anything.
                    errors.append(error)
        raise errors[0] if errors else Misfit(f"{value!r:.80} fits no member of its union")

    def distance(self, value: Any) -> int:
        return min(member.distance(value) for member in self.members)


@define(eq=False)
class Noted(Kind):
    """A kind with more keywords in its schema, and perhaps a validator of the value it reads."""

    inner: Kind
    keywords: Schema
    check: Callable[[Any], Any] | None = None

    def schema(self, definitions: Definitions) -> Schema:
        schema = described(self.inner.schema(definitions), self.keywords.get("description"))
        return schema | {key: item for key, item in self.keywords.items() if key != "description"}

    def read(self, value: Any, validate: bool) -> Any:
        result = self.inner.read(value, validate)
        return self.check(result) if validate and self.check else result

    def distance(self, value: Any) -> int:
        return self.inner.distance(value)


@define(eq=False)
class Alias(Kind):
    """A named type that may contain itself, so `inner` is set after it is made."""

    name: str
    inner: Kind = field(factory=Kind)

    def schema(self, definitions: Definitions) -> Schema:
        return definitions.refer(self, self.name, lambda: self.inner.schema(definitions))

    def read(self, value: Any, validate: bool) -> Any:
        return self.inner.read(value, validate)

    def distance(self, value: Any) -> int:
        return self.inner.distance(value)
