"""Says how a value breaks a JSON Schema, in words for the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec
from jsonschema_rs import ValidationError

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300
_Path = Sequence[str | int]


class Problems:
    """Looks into one union at a time.

    The library lists the errors of every branch at every depth. In a type that contains itself,
    their number multiplies with each level of the value.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        validators = partial(jsonschema_rs.validator_map_for, schema, offline=True)
        text = msgspec.json.encode(schema)
        # Only a `$ref` can recur. Under an `$id`, an error's path does not start from the root.
        self._validators: Any
        self._has_own_unions = b'"$ref":' in text and b'"$id":' not in text
        if self._has_own_unions:
            union: Any = partial(_Union, validators())
            self._validators = validators(keywords={"anyOf": union, "oneOf": union})
        else:
            self._validators = {"#": jsonschema_rs.validator_for(schema, offline=True)}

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
    steps = (str(step).replace("~", "~0").replace("/", "~1") for step in path)
    union, number = "/".join(["#", *steps]), 0
    while (validator := validators.get(f"{union}/{number}")) is not None:
        yield validator
        number += 1
