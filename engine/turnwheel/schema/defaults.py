"""Fills in the `default` keywords of a JSON Schema."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from turnwheel.records.values import copy_json

# An object that lacks a key, that key, and the place in the schema that has its default.
_Gap = tuple[dict[str, Any], str, str]


class Defaults:
    """The defaults of one schema. Places in it are JSON pointers, such as `#/properties/a`."""

    def __init__(self, schema: dict[str, Any], validator: Any) -> None:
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
            inner = f"{place}/properties/{key.replace('~', '~0').replace('/', '~1')}"
            if key in value:
                yield from self._gaps(inner, value[key], ())
            elif source := self._default_of(inner, ()):
                yield value, key, source
        if "patternProperties" not in schema:
            for key in value.keys() - properties.keys():
                yield from self._gaps(f"{place}/additionalProperties", value[key], ())

    def _also(self, place: str, schema: dict[str, Any], value: Any) -> Iterator[str]:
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

    def _at(self, place: str) -> dict[str, Any]:
        start, *steps = place.split("/")
        found: Any = self._schema if start == "#" else None
        for step in steps:
            if isinstance(found, list) and step.isdigit():
                found = found[int(step)]
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else {}

    @cached_property
    def _validators(self) -> Any:
        return jsonschema_rs.validator_map_for(self._schema, offline=True)

    def _fits(self, place: str, value: Any) -> bool:
        validator = self._validators.get(place)
        return validator is not None and validator.is_valid(value)
