"""Makes a server's schema one that can be checked and sent, so that no tool spoils the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs
import msgspec

from turnwheel.records.values import copy_json

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = {"items", "prefixItems", "additionalProperties", "additionalItems", "propertyNames"}
_NESTED |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"}
_CHARACTER_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_LOOSE_IN_A_CLASS = re.compile(r"(\\[wdsWDS])-(?!\])|\\.|-(?=\\[wdsWDS])|(?<!^)\[")


def usable(schema: Schema) -> Schema:
    """A copy in which each rule that cannot be enforced is prose. The server still enforces it."""
    schema = {"type": "object", "properties": {}, **copy_json(schema)}
    for node in _nodes(schema):
        if node.get("type") == "array":
            node.setdefault("items", {})  # OpenAI refuses an array without it
    if _compiles(schema):
        return schema
    if "$schema" in schema and not _compiles({"$schema": schema["$schema"]}):
        del schema["$schema"]
    draft = {key: schema[key] for key in schema.keys() & {"$schema"}}
    for node in _nodes(schema):
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = pattern if _compiles({"pattern": pattern}) else _escaped(pattern)
        if broken := [key for key in node if not _holds(key, node, schema, draft)]:
            rules = msgspec.json.encode({key: node.pop(key) for key in broken}).decode()
            node["description"] = f"{node.get('description', '')} {rules}".lstrip()
    if _compiles(schema):
        return schema
    return {"type": "object", "properties": {}, "description": msgspec.json.encode(schema).decode()}


def _escaped(pattern: str) -> str:
    """JavaScript takes the `-` of `[\\w-.]` and the `[` of `[[a]` literally. Say so outright."""

    def escape(match: re.Match[str]) -> str:
        if match[1]:
            return f"{match[1]}\\-"
        return match[0] if match[0].startswith("\\") else f"\\{match[0]}"

    return _CHARACTER_CLASS.sub(lambda match: _LOOSE_IN_A_CLASS.sub(escape, match[0]), pattern)


def _holds(keyword: str, node: Schema, root: Schema, draft: Schema) -> bool:
    """Whether one keyword is valid, leaving aside the schemas within it."""
    value = node[keyword]
    if keyword == "$ref":
        return isinstance(value, str) and _points_into(value, root)
    if keyword in _BY_NAME and isinstance(value, dict):
        value = {name: _blank(each) for name, each in value.items()}
    elif keyword in _NESTED:
        value = [*map(_blank, value)] if isinstance(value, list) else _blank(value)
    bounds: Schema = {key: node[key] for key in ("minimum", "maximum") if key in node}
    return _compiles(
        {**draft, **(bounds if keyword.startswith("exclusive") else {}), keyword: value}
    )


def _points_into(reference: str, root: Any) -> bool:
    start, *steps = reference.split("/")
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return False
    return start == "#"


def _blank(schema: Any) -> Any:
    return {} if isinstance(schema, dict) else schema


def _compiles(schema: Schema) -> bool:
    try:
        jsonschema_rs.validator_for(schema, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return False
    return True


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from _nodes(list(value.values()))
            elif keyword in _NESTED:
                yield from _nodes(value)
