"""Fits an output schema to what a provider can enforce. The engine checks the original."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter

import msgspec

from turnwheel_clients.formats.wire import Json

_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
_PORTABLE = _SHAPE | {"anyOf", "$ref", "$defs", "title", "description"}


def with_schema(instructions: str, schema: Json | None) -> str:
    """Instructions that show the schema, for a provider that will not show it to the model."""
    if schema is None:
        return instructions
    text = msgspec.json.encode(schema).decode()
    return (
        f"{instructions}\n\nGive your final answer as JSON alone, in this schema: {text}".lstrip()
    )


def openai_format(schema: Json | None) -> Json | None:
    """OpenAI's named schema, strict where it allows that. It takes only objects."""
    if schema is None or schema.get("type") != "object":
        return None
    return {"name": "output", "schema": schema, "strict": all(map(_is_strict, _nodes(schema)))}


def anthropic_schema(schema: Json | None) -> Json | None:
    """A copy with closed objects and bounds as prose, or `None` if that would lose answers."""
    if schema is None or not all(map(_can_close, _nodes(schema))) or _is_recursive(schema):
        return None
    schema = deepcopy(schema)
    schema.pop("$schema", None)
    for node in _nodes(schema):
        if "properties" in node:
            node["additionalProperties"] = False
        if rules := {name: node.pop(name) for name in list(node) if name not in _PORTABLE}:
            text = msgspec.json.encode(rules).decode()
            node["description"] = f"{node.get('description', '')} {text}".lstrip()
    return schema


def _nodes(schema: object) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in [*named, *schema.get("anyOf", ()), schema.get("items")]:
        yield from _nodes(child)


def _is_a(node: Json, kind: str) -> bool:
    declared = node.get("type")
    return declared == kind or (isinstance(declared, list) and kind in declared)


def _is_typed(node: Json) -> bool:
    if _is_a(node, "array"):
        return isinstance(node.get("items"), dict)
    return not node.keys().isdisjoint(("type", "anyOf", "$ref"))


def _is_strict(node: Json) -> bool:
    if not (_is_typed(node) and node.keys() <= _PORTABLE) or ("$ref" in node and len(node) > 1):
        return False
    return not _is_a(node, "object") or (
        node.get("additionalProperties") is False
        and set(node.get("required", ())) == set(node.get("properties", ()))
    )


def _can_close(node: Json) -> bool:
    if _is_a(node, "object"):
        is_map = node.get("additionalProperties") or "patternProperties" in node
        return "properties" in node and not is_map
    return _is_typed(node) or "enum" in node or "const" in node


def _is_recursive(schema: Json) -> bool:
    """A reference to anything but a top-level definition counts too."""
    parts = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    if not _references(schema) <= parts.keys():
        return True
    try:
        TopologicalSorter({name: _references(part) for name, part in parts.items()}).prepare()
    except CycleError:
        return True
    return False


def _references(schema: Json) -> set[str]:
    return {node["$ref"] for node in _nodes(schema) if "$ref" in node}
