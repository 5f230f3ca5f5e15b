"""Turns a Python type into a JSON Schema, and JSON into a value of that type."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, get_args, get_origin, get_type_hints, is_typeddict

import attrs
import msgspec

from turnwheel.definition.schemas import Shape
from turnwheel.errors import ConfigError

_PYDANTIC = ("pydantic", "annotated_types")
_DECIMAL = {"type": ["number", "string"], "pattern": r"^-?\d+(\.\d+)?$"}


def shape_of(annotation: Any, what: str) -> Shape:
    """The shape of a Python type, whose `convert` builds an instance from JSON."""
    nested: dict[str, Any] = {}

    def custom_schema(cls: Any) -> dict[str, Any]:
        if isinstance(cls, type) and issubclass(cls, PurePath):
            return {"type": "string"}
        if not hasattr(cls, "model_json_schema"):
            raise TypeError(f"{getattr(cls, '__name__', cls)} has no JSON form")
        schema: dict[str, Any] = cls.model_json_schema()
        nested.update(schema.pop("$defs", {}))
        return {key: value for key, value in schema.items() if key != "title"}

    def convert(value: Any) -> Any:
        return unwrapped(msgspec.convert(value, target, str_keys=True, dec_hook=_custom_value))

    try:
        target = enforced(annotation)
        schema = msgspec.json.schema(target, schema_hook=custom_schema)
    except (TypeError, NameError, RuntimeError) as error:
        raise unsupported(what, error) from None
    definitions = {**nested, **schema.pop("$defs", {})}
    return Shape(_with_numeric_decimals(_inline_root(schema, definitions)), what, convert)


def unsupported(what: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"{what} has no JSON Schema: {str(error).partition(chr(10))[0]}. Use JSON types, enums, "
        "dates, attrs classes, dataclasses, TypedDicts or pydantic models, or write the schema."
    )


class _Wrapper:
    """Marks a pydantic model that only holds a value in `root`."""


def unwrapped(value: Any) -> Any:
    return vars(value)["root"] if isinstance(value, _Wrapper) else value


def enforced(annotation: Any) -> Any:
    """`annotation`, handed to pydantic if it has rules that only pydantic knows."""
    parts = list(_parts(annotation, set()))
    theirs = [part for part in parts if _is_pydantic(part)]
    if not theirs:
        return annotation
    if any(isinstance(part, msgspec.Meta) or attrs.has(part) for part in parts):
        if all(hasattr(part, "model_json_schema") for part in theirs):
            return annotation
        raise TypeError("pydantic's rules do not apply within attrs classes or msgspec.Meta")
    from pydantic import RootModel

    model: Any = RootModel.__class_getitem__(annotation)
    return type(model)("Value", (model, _Wrapper), {"__module__": __name__})


def _is_pydantic(part: Any) -> bool:
    cls = part if isinstance(part, type) else type(part)
    return any(base.__module__.startswith(_PYDANTIC) for base in cls.__mro__)


def _parts(annotation: Any, seen: set[type]) -> Iterator[Any]:
    """Every type and `Annotated` mark within an annotation, and within its classes' fields."""
    yield annotation
    inner: Any = get_args(annotation)
    if get_origin(annotation) is Annotated:
        yield from inner[1:]
        inner = inner[:1]
    elif isinstance(annotation, type) and annotation not in seen:
        seen.add(annotation)
        if (
            dataclasses.is_dataclass(annotation)
            or attrs.has(annotation)
            or is_typeddict(annotation)
        ):
            inner = get_type_hints(annotation, include_extras=True).values()
    for each in inner:
        yield from _parts(each, seen)


def _custom_value(cls: Any, value: Any) -> Any:
    if issubclass(cls, PurePath):
        return cls(value)
    # Through JSON text, so that strict models take dates and tuples in their JSON form.
    return cls.model_validate_json(msgspec.json.encode(value))


def _with_numeric_decimals(schema: Any) -> Any:
    """A model writes money as a number, and NaN is no amount."""
    if isinstance(schema, list):
        return [*map(_with_numeric_decimals, schema)]
    if not isinstance(schema, dict):
        return schema
    if schema.get("format") == "decimal":
        return {key: value for key, value in schema.items() if key != "format"} | _DECIMAL
    return {key: _with_numeric_decimals(value) for key, value in schema.items()}


def _inline_root(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Providers want `type: object` at the top, not a reference to it."""
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = dict(definitions[name])
        if f'"{reference}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema
