"""Checks JSON against a JSON Schema."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

import jsonschema_rs

from turnwheel.errors import ConfigError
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

    def mismatch(self, value: Any) -> str | None:
        """How `value` breaks the schema, in words for the model. No user code runs."""
        if self._validator.is_valid(value):
            return None
        errors = islice(self._validator.iter_errors(value), _MAX_PROBLEMS)
        return scrub("; ".join(map(_explain, errors)))

    def problem(self, value: Any) -> str | None:
        """What is wrong with `value`, in words for the model, or `None`."""
        if mismatch := self.mismatch(value):
            return mismatch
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
