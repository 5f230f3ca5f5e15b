"""The kinds of type that arguments and outputs have. Each gives a schema and reads JSON."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
from attrs import evolve
from typing_extensions import is_typeddict

from turnwheel.records.secrets import describe, scrub
from turnwheel.records.values import copy_json, to_json
from turnwheel.schema.classes import (
    MISSING,
    Field,
    as_number,
    assemble,
    dump,
    is_model,
    rounding,
    same,
    stands_for,
    stays_out,
    tag_of,
)
from turnwheel.schema.json_schema import Schema, Shape, validator_for


class TypedShape(Shape):
    """The schema of a Python type, and the kind that reads values of it."""

    def __init__(self, schema: Any, what: str, kind: Kind, runs_user_code: bool) -> None:
        super().__init__(schema, what)
        self.kind, self.runs_user_code = kind, runs_user_code
        self.convert = partial(kind.read, validate=True)

    def with_schema(self, schema: Any, what: str) -> Shape:
        return TypedShape(schema, what, self.kind, self.runs_user_code)

    def problem(self, value: Any) -> str | None:
        try:
            return self.mismatch(value) or rounding(value, self.kind.read(value, True))
        except Misfit as error:
            return scrub(str(error))
        except Exception as error:  # A user's validator may raise anything.
            return describe(error)

    def finalize(self, value: Any) -> Any:
        return self.kind.write(value, True)

    def normalize(self, value: Any) -> Any:
        return self.kind.write(value, False)


class Misfit(ValueError):
    """A value that its type refuses, and where in the whole it stands."""

    def __init__(self, reason: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {reason}" if path else reason)
        self.reason, self.path = reason, path


def read_at(
    place: str | int, kind: Kind, value: Any, validate: bool, default: Any = MISSING
) -> Any:
    """Read a member of a list or an object, and name it in any error."""
    try:
        return kind.read(value, validate)
    except Exception as error:  # A user's validator may raise anything.
        # A default need not have the annotated type, as in `name: str = None`.
        if not validate and same(value, default):
            return value
        if isinstance(error, Misfit):
            raise Misfit(error.reason, (place, *error.path)) from None
        raise Misfit(describe(error), (place,)) from None


def described(schema: Schema, text: str | None) -> Schema:
    """The schema with `text` after any description that it has."""
    texts = dict.fromkeys(filter(None, [schema.get("description"), text]))
    return schema | {"description": "\n".join(texts)} if texts else schema


def expect(value: Any, cls: type, name: str) -> None:
    if type(value) is not cls:
        raise Misfit(f"{value!r:.80} is not {name}")


class Definitions:
    """The `$defs` of one schema, in which every class has a name of its own."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self._names: dict[Kind, str] = {}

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

    is_json = False  # What it reads is plain JSON, and so can be saved as it is.

    def schema(self, definitions: Definitions) -> Schema:
        return {}

    def read(self, value: Any, validate: bool) -> Any:
        """The Python value for `value`.

        With `validate`, the value fits the schema, and the user's validators run. Without, it is
        taken as final: nothing but its type is checked, and no validator runs.
        """
        return copy_json(value)

    def write(self, value: Any, validate: bool) -> Any:
        """`value` as final JSON. Only a function's arguments change on the way."""
        return copy_json(value)

    def distance(self, value: Any) -> int:
        """How far `value` is from this kind's own form. A union tries the nearest first."""
        return 0


class Scalar(Kind):
    """A type that is one JSON value, made by `make` from any of the Python types in `accepts`.

    `usual` matches the start of its own form, where `make` also takes text meant as another type.
    """

    def __init__(
        self, shown: Schema, accepts: tuple[type, ...], make: Callable[[Any], Any], usual: str = ""
    ) -> None:
        self.shown, self.accepts, self.make, self.usual = shown, accepts, make, usual
        self.is_json = make in (_nothing, bool, _integer, float, str)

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


def _nothing(value: None) -> None:
    return None


def _integer(number: float) -> int:
    if number != int(number):
        raise ValueError
    return int(number)


def _decimal(value: Any) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError
    return number


def _datetime(text: str) -> datetime:
    text, _, zone = text.partition("[")
    moment = datetime.fromisoformat(text.upper())
    if not zone:
        return moment
    from zoneinfo import ZoneInfo

    place = ZoneInfo(zone.removesuffix("]"))
    return moment.astimezone(place) if moment.tzinfo else moment.replace(tzinfo=place)


def _time(text: str) -> time:
    if text[2:3] != ":":  # Python would read "19.30" as a fraction of a second past 19:00
        raise ValueError
    return time.fromisoformat(text.upper())


def _duration(text: str) -> timedelta:
    if weeks := re.fullmatch(r"P(\d+)W", text):
        return timedelta(weeks=int(weeks[1]))
    return msgspec.convert(text, timedelta)


def _text(format: str, make: Any, usual: str = "") -> Scalar:
    return Scalar({"type": "string", "format": format}, (str,), make, usual)


# A month and a year have no fixed length.
DURATION = {"type": "string", "format": "duration", "pattern": "^[^TYM]*(T.*)?$"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}
# A model writes money as a number, and NaN is no amount.
DECIMAL_TEXT = r"^-?\d+(\.\d+)?$"
_DECIMAL = {"type": ["number", "string"], "pattern": DECIMAL_TEXT}

_SCALARS: dict[Any, Scalar] = {
    type(None): Scalar({"type": "null"}, (type(None),), _nothing),
    bool: Scalar({"type": "boolean"}, (bool,), bool),
    int: Scalar({"type": "integer"}, (int, float), _integer),
    float: Scalar({"type": "number"}, (float, int), float),
    str: Scalar({"type": "string"}, (str,), str),
    Decimal: Scalar(_DECIMAL, (str, int, float), _decimal),
    bytes: Scalar(_BASE64, (str,), partial(msgspec.convert, type=bytes)),
    bytearray: Scalar(_BASE64, (str,), partial(msgspec.convert, type=bytearray)),
    datetime: _text("date-time", _datetime, r"\d{4}-\d\d-\d\d."),
    date: _text("date", date.fromisoformat, r"\d{4}-\d\d-"),
    time: _text("time", _time),
    timedelta: Scalar(DURATION, (str,), _duration),
    UUID: _text("uuid", UUID),
    re.Pattern: _text("regex", re.compile),
    ipaddress.IPv4Network: _text("ipv4network", ipaddress.IPv4Network),
    ipaddress.IPv6Network: _text("ipv6network", ipaddress.IPv6Network),
    ipaddress.IPv4Address: _text("ipv4", ipaddress.IPv4Address),
    ipaddress.IPv6Address: _text("ipv6", ipaddress.IPv6Address),
}


def scalar_of(cls: Any) -> Scalar | None:
    if isinstance(cls, type) and issubclass(cls, PurePath):
        return Scalar({"type": "string"}, (str,), cls)
    return _SCALARS.get(cls)


_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_JSON_TYPES |= {list: "array", dict: "object"}


class Choice(Kind):
    """A `Literal` or an enum: pairs of a JSON form and the value that it stands for."""

    def __init__(self, options: list[tuple[Any, Any]], description: str | None = None) -> None:
        self.options, self.description = options, description
        self.is_json = all(form is option for form, option in options)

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


class Items(Kind):
    """A list, a set or the like, whose members have one kind."""

    def __init__(self, item: Kind, make: Callable[[list[Any]], Any]) -> None:
        self.item, self.make, self.is_json = item, make, item.is_json and make is list

    def schema(self, definitions: Definitions) -> Schema:
        unique = {"uniqueItems": True} if self.make in (set, frozenset) else {}
        return {"type": "array", "items": self.item.schema(definitions), **unique}

    def read(self, value: Any, validate: bool) -> Any:
        expect(value, list, "an array")
        return self.make([read_at(i, self.item, item, validate) for i, item in enumerate(value)])


class Row(Kind):
    """A tuple of fixed length. A named tuple may leave out members that have defaults."""

    def __init__(self, items: list[Kind], named: Any = None) -> None:
        self.items, self.named = items, named
        self.shortest = len(items) - len(getattr(named, "_field_defaults", ()))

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


class Entries(Kind):
    """A mapping. JSON writes its keys as text, whatever their type."""

    def __init__(self, key: Kind, item: Kind, make: Callable[[dict[Any, Any]], Any]) -> None:
        self.key, self.item, self.make = key, item, make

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


class Either(Kind):
    """A union. A value goes to the nearest member that takes it, and then to the first."""

    def __init__(self, members: list[Kind]) -> None:
        self.members, self.is_json = members, all(member.is_json for member in members)

    def schema(self, definitions: Definitions) -> Schema:
        self._definitions = definitions
        self._schemas = [member.schema(definitions) for member in self.members]
        return {"anyOf": self._schemas}

    @cached_property
    def _validators(self) -> dict[Kind, Any]:
        shared = {"$defs": self._definitions.schemas}
        made = (validator_for(each | shared) for each in self._schemas)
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


class Noted(Kind):
    """A kind with more keywords in its schema, and perhaps a validator of the value it reads."""

    def __init__(
        self, inner: Kind, keywords: Schema, check: Callable[[Any], Any] | None = None
    ) -> None:
        self.inner, self.keywords, self.check = inner, keywords, check
        self.is_json = inner.is_json and not check

    def schema(self, definitions: Definitions) -> Schema:
        schema = described(self.inner.schema(definitions), self.keywords.get("description"))
        return schema | {key: item for key, item in self.keywords.items() if key != "description"}

    def read(self, value: Any, validate: bool) -> Any:
        result = self.inner.read(value, validate)
        return self.check(result) if validate and self.check else result

    def distance(self, value: Any) -> int:
        return self.inner.distance(value)


class Alias(Noted):
    """A named type that may contain itself, so `inner` is set after it is made."""

    def __init__(self, name: str) -> None:
        super().__init__(Kind(), {})
        self.name = name

    def schema(self, definitions: Definitions) -> Schema:
        return definitions.refer(self, self.name, lambda: self.inner.schema(definitions))


class Root(Kind):
    """A pydantic `RootModel`, read as final."""

    def __init__(self, cls: Any, inner: Kind) -> None:
        self.cls, self.inner = cls, inner

    def read(self, value: Any, validate: bool) -> Any:
        return assemble(self.cls, {"root": self.inner.read(value, False)}, {})


class Keyed(Kind):
    """An object that is read field by field into a dict."""

    def __init__(self) -> None:
        self.members: dict[str, tuple[Field, Kind]] = {}
        self._shown_defaults: dict[str, Any] = {}

    def add(self, member: Field, kind: Kind) -> None:
        if member.key in self.members:
            raise TypeError(f"two fields are both called {member.key!r}")
        self.members[member.key] = member, kind

    def schema(self, definitions: Definitions) -> Schema:
        given = {key: each for key, each in self.members.items() if each[0].given}
        properties = {key: kind.schema(definitions) for key, (_, kind) in given.items()}
        for key, (member, kind) in given.items():
            properties[key] = described(properties[key], member.description)
            if member.default is not MISSING:
                for written in _faithful_default(member, kind, member.default).values():
                    self._shown_defaults[key] = written
                    properties[key] = properties[key] | {"default": written}
        return {
            "type": "object",
            "properties": properties,
            "required": [key for key, (member, _) in given.items() if member.required],
            "additionalProperties": False,
        }

    def read(self, value: Any, validate: bool) -> Any:
        """The fields by name."""
        expect(value, dict, "an object")
        values = {}
        for key, (member, kind) in self.members.items():
            if key in value:
                values[member.name] = read_at(key, kind, value[key], validate, member.default)
            elif member.required and member.kept:
                raise Misfit(f"{key!r} is missing")
            elif member.has_default and member.kept and not (validate and self.makes(member)):
                values[member.name] = member.make_default()
        return values

    def refuse_unknown(self, value: dict[str, Any]) -> None:
        for key in value:
            if key not in self.members:
                raise Misfit(f"{key!r:.80} is not expected")

    def makes(self, member: Field) -> bool:
        """Whether a constructor supplies this field's default."""
        return False

    def distance(self, value: Any) -> int:
        if type(value) is not dict:
            return 0
        # Tags are compared here, so that a union need not read a whole value to rule a class out.
        return sum(
            key not in self.members or _is_other_tag(self.members[key][1], item)
            for key, item in value.items()
        )


def _is_other_tag(kind: Kind, value: Any) -> bool:
    return isinstance(kind, Choice) and all(form != value for form, _ in kind.options)


def _faithful_default(member: Field, kind: Kind, default: Any) -> dict[str, Any]:
    """A default as an entry of an object, or nothing if JSON would not give it back."""
    with suppress(Exception):  # A default may be any object at all.
        if not stays_out(evolve(member, default=default, factory=None), default):
            return {member.key: _written(member, kind, default, stands_for)}
    return {}


class Record(Keyed):
    """A dataclass, an attrs class, a msgspec struct, a `TypedDict` or a pydantic model."""

    def __init__(self, cls: Any, description: str | None) -> None:
        super().__init__()
        self.cls, self.description = cls, description
        self.others: Kind | None = None  # This reads the undeclared keys that a TypedDict allows.

    def schema(self, definitions: Definitions) -> Schema:
        return definitions.refer(self, self.cls.__name__, lambda: self._define(definitions))

    def _define(self, definitions: Definitions) -> Schema:
        schema = super().schema(definitions)
        for key, tag in tag_of(self.cls).items():
            schema["properties"][key] = Choice([(tag, tag)]).schema(definitions)
            schema["required"].append(key)
        if self.others:
            schema["additionalProperties"] = self.others.schema(definitions) or True
        return described({"title": self.cls.__name__}, self.description) | schema

    def makes(self, member: Field) -> bool:
        return not member.given or not (is_typeddict(self.cls) or member.by_pydantic)

    def read(self, value: Any, validate: bool) -> Any:
        values = super().read(value, validate)
        others = {key: value[key] for key in value if key not in self.members}
        for key, tag in tag_of(self.cls).items():
            if others.pop(key, None) != tag:
                raise Misfit(f"{key!r} is not {tag!r}")
        if is_typeddict(self.cls):
            extra = self.others or Kind()
            return values | {key: read_at(key, extra, v, validate) for key, v in others.items()}
        members = [member for member, _ in self.members.values()]
        if validate:
            return self.cls(**{m.keyword: values[m.name] for m in members if m.name in values})
        if is_model(self.cls) and self.cls.model_config.get("extra") != "allow":
            self.refuse_unknown(value)
        instance = assemble(self.cls, values, others)
        if is_model(self.cls):
            instance.model_fields_set.difference_update(
                m.name for m in members if m.key not in value or _is_filled_in(m, values[m.name])
            )
        return instance


def _is_filled_in(member: Field, value: Any) -> bool:
    """Whether a pydantic field holds its default. A default of `None` is never filled in."""
    if member.factory in (list, dict, set):
        return not value
    return member.default is not None and stands_for(member.default, value)


class Arguments(Keyed):
    """The parameters of a function."""

    def read(self, value: Any, validate: bool) -> Any:
        values = super().read(value, validate)
        self.refuse_unknown(value)
        return values

    def write(self, value: Any, validate: bool) -> dict[str, Any]:
        """`value` as final JSON. A value that JSON would not give back is refused."""
        expect(value, dict, "an object")
        self.refuse_unknown(value)
        final = {}
        for key, (member, kind) in self.members.items():
            if key in value:
                result = read_at(key, kind, value[key], validate, member.default)
                if validate and not kind.is_json and (problem := rounding(value[key], result)):
                    raise Misfit(problem, (key,))
                final[key] = result if kind.is_json else _written(member, kind, result, same)
            elif key in self._shown_defaults:
                final[key] = dump(self._shown_defaults[key])
            elif member.factory:
                final |= _faithful_default(member, kind, member.factory())
            elif member.required:
                raise Misfit(f"{key!r} is missing")
        return final


def _written(member: Field, kind: Kind, value: Any, matches: Callable[[Any, Any], bool]) -> Any:
    """The JSON that gives `value` back."""
    # A union with `float` takes a number for a float, so there a decimal has to be text.
    for write_decimal in (as_number, str):
        with suppress(Exception):  # A validator may return any object at all.
            written = to_json(dump(value, write_decimal), "It")
            if matches(value, read_at(member.key, kind, written, False, member.default)):
                return written
    # The error quotes nothing, because a validator may have put a secret in the value.
    raise Misfit(
        "the validated value cannot be saved as JSON and read back the same. The tool's author "
        "must make validators return the annotated types, keep no state in private attributes, "
        "and tag classes that a union cannot tell apart",
        (member.key,),
    )
