"""Checks JSON against a JSON Schema, and works out a call's final arguments."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import jsonschema_rs
import msgspec

from turnwheel.errors import ConfigError
from turnwheel.records.secrets import describe, scrub
from turnwheel.records.values import copy_json, to_json
from turnwheel.schema.defaults import Defaults
from turnwheel.schema.final import rounding
from turnwheel.schema.kinds import Kind, Misfit
from turnwheel.schema.objects import Arguments
from turnwheel.schema.problems import Problems


class Shape:
    """A JSON Schema, and the kind of Python value behind it if it was made from a type.

    `convert` builds that value from JSON, with validators. `runs_user_code` is false when
    `finalize` surely runs none.
    """

    def __init__(
        self, schema: Any, what: str, kind: Kind | None = None, *, runs_user_code: bool = False
    ) -> None:
        if not isinstance(schema, dict):
            raise ConfigError(f"{what} must be a JSON Schema as a dict, not {schema!r}.")
        self.kind, self.runs_user_code = kind, runs_user_code
        self.convert = partial(kind.read, validate=True) if kind else None
        try:
            self.schema: dict[str, Any] = to_json(schema, "it")
            self._validator = jsonschema_rs.validator_for(self.schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = getattr(error, "message", error)
            raise ConfigError(
                f"{what} is not a valid JSON Schema: {cause}. A $ref must point inside the schema."
            ) from None
        has_defaults = not kind and b'"default":' in msgspec.json.encode(self.schema)
        self._defaults = Defaults(self.schema, self._validator) if has_defaults else None

    def mismatch(self, value: Any) -> str | None:
        """How `value` breaks the schema, in words for the model. No user code runs."""
        return None if self._validator.is_valid(value) else scrub(self._problems.of(value))

    @cached_property
    def _problems(self) -> Problems:
        return Problems(self.schema)

    def problem(self, value: Any) -> str | None:
        """What is wrong with `value`, in words for the model, or `None`."""
        if mismatch := self.mismatch(value):
            return mismatch
        if self.convert:
            try:
                return rounding(value, self.convert(value))
            except Misfit as error:
                return scrub(str(error))
            except Exception as error:  # A user's validator may raise anything.
                return describe(error)
        return None

    def finalize(self, value: Any) -> Any:
        """Arguments that fit the schema, with defaults and validators applied, as fresh JSON.

        It raises if a validator does, or if the tool could not be given the validated values.
        """
        if isinstance(self.kind, Arguments):
            return self.kind.write(value, validate=True)
        return self.normalize(value)

    def normalize(self, value: Any) -> Any:
        """What the tool would get if `value` were final: defaults apply, and validators do not."""
        if isinstance(self.kind, Arguments):
            return self.kind.write(value, validate=False)
        value = copy_json(value)
        if self._defaults:
            self._defaults.fill(value)
        return value
