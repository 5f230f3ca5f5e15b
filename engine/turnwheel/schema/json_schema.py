"""Checks JSON against a JSON Schema, says what is wrong with it, and fills in its defaults."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec

from turnwheel.errors import ConfigError
from turnwheel.records.secrets import scrub
from turnwheel.records.values import copy_json, to_json

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

Schema = dict[str, Any]
_Path = Sequence[str | int]
# An object that lacks a key, that key, and the place in the schema that has its default.
_Gap = tuple[dict[str, Any], str, str]

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300


class Shape:
    """A JSON Schema. One that was made from a Python type is a `TypedShape`.

    There, `convert` builds the Python value from JSON, with validators. `runs_user_code` is false
    when `finalize` surely runs none.
    """

    convert: Callable[[Any], Any] | None = None
    runs_user_code = False

    def __init__(self, schema: Any, what: str) -> None:
        if not isinstance(schema, dict):
            raise ConfigError(f"{what} must be a JSON Schema as a dict, not {schema!r}.")
        try:
            self.schema: Schema = to_json(schema, "it")
            self._validator = validator_for(self.schema)
        except ValueError as error:
            cause = getattr(error, "message", error)
            raise ConfigError(
                f"{what} is not a valid JSON Schema: {cause}. A $ref must point inside the schema."
            ) from None

    def with_schema(self, schema: Any, what: str) -> Shape:
        """A shape that checks values against another schema, and reads them as this one does."""
        return Shape(schema, what)

    def mismatch(self, value: Any) -> str | None:
        """How `value` breaks the schema, in words for the model. No user code runs."""
        return None if self._validator.is_valid(value) else scrub(self._problems.of(value))

    def problem(self, value: Any) -> str | None:
        """What the schema or a validator finds wrong with `value`, in words for the model."""
        return self.mismatch(value)

    def finalize(self, value: Any) -> Any:
        """Arguments that fit the schema, with defaults and validators applied, as fresh JSON.

        It raises if a validator does, or if the tool could not be given the validated values.
        """
        return self.normalize(value)

    def normalize(self, value: Any) -> Any:
        """What the tool would get if `value` were final: defaults apply, and validators do not."""
        value = copy_json(value)
        if self._defaults:
            self._defaults.fill(value)
        return value

    @cached_property
    def _problems(self) -> _Problems:
        return _Problems(self.schema)

    @cached_property
    def _defaults(self) -> _Defaults | None:
        has_defaults = b'"default":' in msgspec.json.encode(self.schema)
        return _Defaults(self.schema, self._validator) if has_defaults else None


def validator_for(schema: Schema) -> Any:
    """A validator that never fetches a `$ref`. A schema that is not valid raises `ValueError`."""
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(schema, offline=True)
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(error.message) from None


def _validators_by_place(schema: Schema, **options: Any) -> Any:
    import jsonschema_rs

    return jsonschema_rs.validator_map_for(schema, offline=True, **options)


def pointed_at(pointer: str, schema: Schema) -> Any:
    """The part of `schema` at a JSON pointer such as `#/properties/a`, or `None`."""
    start, *steps = pointer.split("/")
    found: Any = schema if start == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _escaped(step: str | int) -> str:
    return str(step).replace("~", "~0").replace("/", "~1")


class _Problems:
    """Says how a value breaks a schema. It looks into one union at a time.

    The library lists the errors of every branch at every depth. In a type that contains itself,
    their number multiplies with each level of the value.
    """

    def __init__(self, schema: Schema) -> None:
        text = msgspec.json.encode(schema)
        # Only a `$ref` can recur. Under an `$id`, an error's path does not start from the root.
        self._validators: Any
        self._has_own_unions = b'"$ref":' in text and b'"$id":' not in text
        if self._has_own_unions:
            union: Any = partial(_Union, _validators_by_place(schema))
            self._validators = _validators_by_place(
                schema, keywords={"anyOf": union, "oneOf": union}
            )
        else:
            self._validators = {"#": validator_for(schema)}

    def of(self, value: Any) -> str:
        errors = islice(self._validators["#"].iter_errors(value), _MAX_PROBLEMS)
        words = "; ".join(self._explain(error, error.instance_path) for error in errors)
        return words or "it does not fit the schema"

    def _explain(self, error: ValidationError, path: _Path) -> str:
        # Of a union, the branch that got furthest names the cause, unless none got past its type.
        if telling := [
            (each, within)
            for each, within in self._in_branches(error)
            if within or each.kind.name != "type"
        ]:
            furthest, within = max(telling, key=lambda found: len(found[1]))
            return self._explain(furthest, [*path, *within])
        message = error.message
        # The rule comes after the offending value, so the end is kept.
        if len(message) > _MAX_PROBLEM_CHARS:
            message = f"...{message[-_MAX_PROBLEM_CHARS:]}"
        return f"{'.'.join(map(str, path))}: {message}" if path else message

    def _in_branches(self, error: ValidationError) -> Iterator[tuple[ValidationError, _Path]]:
        """The errors of a union's branches, each with its path from the union's value."""
        for branch in getattr(error.kind, "context", ()):
            yield from ((each, each.instance_path[len(error.instance_path) :]) for each in branch)
        if self._has_own_unions and error.kind.name in ("anyOf", "oneOf"):
            for validator in _branches(self._validators, error.schema_path):
                yield from ((e, e.instance_path) for e in validator.iter_errors(error.instance))


class _Union:
    """`anyOf` or `oneOf`, with an error that says nothing of the branches."""

    def __init__(self, validators: Any, _parent: Any, _branches_given: Any, path: _Path) -> None:
        self._branches, self._keyword = [*_branches(validators, path)], path[-1]

    def validate(self, instance: Any) -> None:
        fits = sum(branch.is_valid(instance) for branch in self._branches)
        if not fits or (fits > 1 and self._keyword == "oneOf"):
            verdict = "valid under more than one" if fits else "not valid under any"
            shown = msgspec.json.encode(instance, order="sorted").decode()
            raise ValueError(
                f"{shown} is {verdict} of the schemas listed in the {self._keyword!r} keyword"
            )


def _branches(validators: Any, path: _Path) -> Iterator[Any]:
    union, number = "/".join(["#", *map(_escaped, path)]), 0
    while (validator := validators.get(f"{union}/{number}")) is not None:
        yield validator
        number += 1


class _Defaults:
    """The defaults of one schema. Places in it are JSON pointers, such as `#/properties/a`."""

    def __init__(self, schema: Schema, validator: Any) -> None:
        self._schema, self._validator = schema, validator

    def fill(self, value: Any) -> None:
        """Fill `value` in place. A default that would make it break the schema stays out."""
        was_valid = self._validator.is_valid(value)
        done: set[str] = set()
        while True:  # A default may be an object with defaults of its own.
            gaps: dict[str, list[_Gap]] = {}
            for gap in self._gaps("#", value, ()):
                if gap[2] not in done:
                    gaps.setdefault(gap[2], []).append(gap)
            if not gaps:
                return
            for place, found in gaps.items():
                added = [(holder, key) for holder, key, _ in found if key not in holder]
                default = self._at(place)["default"]
                for holder, key in added:
                    holder[key] = copy_json(default)
                if isinstance(default, dict | list):  # It could otherwise contain itself for ever.
                    done.add(place)
                if was_valid and not self._validator.is_valid(value):
                    done.add(place)
                    for holder, key in added:
                        holder.pop(key, None)

    def _gaps(self, place: str, value: Any, through: tuple[str, ...]) -> Iterator[_Gap]:
        schema = self._at(place)
        if not isinstance(value, dict | list) or not schema or place in through:
            return
        for other in self._also(place, schema, value):
            yield from self._gaps(other, value, (*through, place))
        if isinstance(value, list):
            name = "items" if isinstance(schema.get("items"), list) else "prefixItems"
            for i, item in enumerate(value):
                step = f"{name}/{i}" if i < len(schema.get(name, ())) else "items"
                yield from self._gaps(f"{place}/{step}", item, ())
            return
        properties = schema.get("properties", {})
        for key in properties:
            inner = f"{place}/properties/{_escaped(key)}"
            if key in value:
                yield from self._gaps(inner, value[key], ())
            elif source := self._default_of(inner, ()):
                yield value, key, source
        if "patternProperties" not in schema:
            for key in value.keys() - properties.keys():
                yield from self._gaps(f"{place}/additionalProperties", value[key], ())

    def _also(self, place: str, schema: Schema, value: Any) -> Iterator[str]:
        """The other places whose rules apply to the same value."""
        if "$ref" in schema:
            yield unquote(schema["$ref"])
        yield from (f"{place}/allOf/{i}" for i in range(len(schema.get("allOf", ()))))
        for keyword in ("anyOf", "oneOf"):
            branches = (f"{place}/{keyword}/{i}" for i in range(len(schema.get(keyword, ()))))
            if branch := next((each for each in branches if self._fits(each, value)), None):
                yield branch
        if "if" in schema:
            yield f"{place}/then" if self._fits(f"{place}/if", value) else f"{place}/else"

    def _default_of(self, place: str, through: tuple[str, ...]) -> str | None:
        schema = self._at(place)
        if "default" in schema:
            return place
        if "$ref" in schema and place not in through:
            return self._default_of(unquote(schema["$ref"]), (*through, place))
        return None

    def _at(self, place: str) -> Schema:
        found = pointed_at(place, self._schema)
        return found if isinstance(found, dict) else {}

    @cached_property
    def _validators(self) -> Any:
        return _validators_by_place(self._schema)

    def _fits(self, place: str, value: Any) -> bool:
        validator = self._validators.get(place)
        return validator is not None and validator.is_valid(value)
