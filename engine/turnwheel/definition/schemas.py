"""Checks JSON against a JSON Schema or a Python type."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec

from turnwheel.errors import ConfigError, InvalidValue
from turnwheel.records.secrets import describe, scrub
from turnwheel.records.values import copy_json, to_json

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300


class Shape:
    """A JSON Schema, and optionally the conversion that a value must also survive."""

    def __init__(self, schema: Any, what: str, convert: Callable[[Any], Any] | None = None) -> None:
        if not isinstance(schema, dict):
            raise ConfigError(f"{what} must be a JSON Schema as a dict, not {schema!r}.")
        self.convert = convert
        try:
            self.schema: dict[str, Any] = to_json(schema, "it")
            self._validator = jsonschema_rs.validator_for(self.schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = getattr(error, "message", error)
            raise ConfigError(
                f"{what} is not a valid JSON Schema: {cause}. A $ref must point inside the schema."
            ) from None

    def problem(self, value: Any) -> str | None:
        """What is wrong with `value`, in words for the model, or `None`."""
        if not self._validator.is_valid(value):
            errors = islice(self._validator.iter_errors(value), _MAX_PROBLEMS)
            return scrub("; ".join(map(_explain, errors)))
        if self.convert:
            try:
                self.convert(copy_json(value))
            except Exception as error:  # a user's validator may raise anything
                return describe(error)
        return None


def _explain(error: jsonschema_rs.ValidationError) -> str:
    # Of a union, the branch that got furthest names the cause, unless none got past its type.
    branches = [each for branch in getattr(error.kind, "context", ()) for each in branch]
    if telling := [
        each
        for each in branches
        if len(each.instance_path) > len(error.instance_path) or each.kind.name != "type"
    ]:
        return _explain(max(telling, key=lambda each: len(each.instance_path)))
    message = error.message
    if len(message) > _MAX_PROBLEM_CHARS:  # the rule comes after the offending value
        message = f"...{message[-_MAX_PROBLEM_CHARS:]}"
    path = ".".join(map(str, error.instance_path))
    return f"{path}: {message}" if path else message


def shape_of(annotation: Any, what: str) -> Shape:
    """The shape of a Python type, whose `convert` builds an instance from JSON."""
    nested: dict[str, Any] = {}

    def pydantic_schema(cls: Any) -> dict[str, Any]:
        if not hasattr(cls, "model_json_schema"):
            raise TypeError(f"{getattr(cls, '__name__', cls)} has no JSON form")
        schema: dict[str, Any] = cls.model_json_schema()
        nested.update(schema.pop("$defs", {}))
        return schema

    try:
        schema = msgspec.json.schema(annotation, schema_hook=pydantic_schema)
    except (TypeError, NameError, InvalidValue) as error:
        raise ConfigError(
            f"{what} has no JSON Schema: {error}. Use JSON types, enums, dates, attrs classes, "
            "dataclasses, TypedDicts or pydantic models, or write the schema yourself."
        ) from None
    return Shape(
        _inline_root(schema, {**nested, **schema.pop("$defs", {})}),
        what,
        lambda value: msgspec.convert(value, annotation, str_keys=True, dec_hook=_pydantic_model),
    )


def _pydantic_model(cls: Any, value: Any) -> Any:
    # Through JSON text, so that strict models take dates and tuples in their JSON form.
    return cls.model_validate_json(msgspec.json.encode(value))


def _inline_root(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Providers want `type: object` at the top, not a reference to it."""
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = dict(definitions[name])
        if f'"{reference}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema
