"""Fits a schema to what a provider takes. The engine checks values against the original."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]

_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
_PORTABLE = _SHAPE | {"anyOf", "$ref", "$defs", "title", "description"}
_OPENAI_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OPENAI_BOUNDS |= {"minItems", "maxItems"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED = ("properties", "patternProperties", *_DEFINITIONS)
_HOLD_UNNAMED = (*_UNIONS, "items", "prefixItems", "additionalProperties", "not", "then", "else")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# Definitions that refer to each other can double in number at every level when written out.
_MAX_INLINED = 1000


def as_text(schema: Json) -> str:
    return msgspec.json.encode(schema).decode()


def _copy(schema: Json) -> Json:
    """Unlike `deepcopy`, this separates a part that is used in two places."""
    return msgspec.json.decode(msgspec.json.encode(schema), type=dict)


def tool_schema(parameters: Json, *, inline: bool) -> Json:
    """A tool's parameters as one plain object, which is all that providers take at the root."""
    schema = _copy(parameters)
    if inline or not schema.keys().isdisjoint(("$ref", *_UNIONS)):
        schema = inlined(schema)
    _describe(schema, {name: schema.pop(name) for name in ("not", "enum") if name in schema})
    choices = {name: schema[name] for name in _UNIONS if name in schema}
    schema = _flattened(schema)
    _describe(schema, choices)
    for node in _nodes(schema):
        if _is_a(node, "array"):
            node.setdefault("items", {})  # OpenAI and Gemini refuse an array without it
    return {**schema, "type": "object", "properties": schema.get("properties", {})}


def _flattened(schema: Json) -> Json:
    """An object with the properties of all its alternatives, which refuses nothing they allow."""
    merged = {name: value for name, value in schema.items() if name not in _UNIONS}
    forms: dict[str, list[Any]] = {}
    required = list(schema.get("required", ()))
    for union in _UNIONS:
        parts = [_flattened(part) for part in schema.get(union, ()) if isinstance(part, dict)]
        for part in parts:
            for name, form in part.get("properties", {}).items():
                if form not in forms.setdefault(name, []):
                    forms[name].append(form)
            for name in part.get("required", ()):
                if union == "allOf" or all(name in other.get("required", ()) for other in parts):
                    required.append(name)
    if forms:
        added = {name: one[0] if len(one) == 1 else {"anyOf": one} for name, one in forms.items()}
        merged["properties"] = {**added, **schema.get("properties", {})}
    if required:
        merged["required"] = list(dict.fromkeys(required))
    return merged


def inlined(schema: Json) -> Json:
    """A copy with each reference written out. Where one leads to itself, only its type stays."""
    written = count()

    def expand(node: Json, inside: tuple[str, ...]) -> None:
        while isinstance(node.get("$ref"), str):
            reference = node.pop("$ref")
            target = _resolve(schema, reference)
            if reference in inside or next(written) >= _MAX_INLINED:
                target = {"type": target.get("type", "object")}
            node.update(_copy(_without_definitions(target)) | node)
            inside = (*inside, reference)
        for child in _children(node):
            expand(child, inside)

    copy = _copy(_without_definitions(schema))
    expand(copy, ("#",))
    return copy


def _without_definitions(schema: Json) -> Json:
    return {name: value for name, value in schema.items() if name not in _DEFINITIONS}


def _resolve(schema: Json, reference: str) -> Json:
    target: Any = schema if reference.startswith("#") else {}
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def with_plain_root(schema: Json) -> Json:
    """Pydantic writes a recursive model as a bare reference, which is refused at the root."""
    if "$ref" not in schema:
        return schema
    rest = {name: value for name, value in schema.items() if name != "$ref"}
    return {**_resolve(schema, schema["$ref"]), **rest}


def is_object(schema: Json) -> bool:
    return schema.get("type") == "object" and schema.keys().isdisjoint(_UNIONS)


def wrapped(schema: Json, field: str) -> Json | None:
    """An object whose one field has this schema, or `None` if that would break a reference."""
    if not _refers_only_to_definitions(schema):
        return None
    inner = {name: value for name, value in schema.items() if name not in ("$defs", "$schema")}
    outer = {"type": "object", "properties": {field: inner}, "required": [field]}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {**outer, "additionalProperties": False, **definitions}


def openai_schema(schema: Json) -> Json | None:
    """A copy for strict mode, with every property required, or `None` if it cannot be closed."""
    closed = _closed(schema, _PORTABLE | _OPENAI_BOUNDS)
    for node in _nodes(closed):
        if "properties" in node:
            node["required"] = list(node["properties"])
    return closed if closed and _is_within_openai_limits(closed) else None


def _is_within_openai_limits(schema: Json) -> bool:
    """Strict mode refuses a larger schema, which OpenAI still takes as guidance."""
    sizes = ((len(n.get("properties", ())), len(n.get("enum", ()))) for n in _nodes(schema))
    properties, values = map(sum, zip(*sizes, strict=True))
    return properties <= 5000 and values <= 1000 and _depth(schema) <= 10


def _depth(node: Json) -> int:
    return _is_a(node, "object") + max(map(_depth, _children(node)), default=0)


def anthropic_schema(schema: Json) -> Json | None:
    """A copy with closed objects and bounds as prose, or `None` if Claude cannot enforce it."""
    closed = None if is_recursive(schema) else _closed(schema, _PORTABLE)
    return closed if closed and _is_within_anthropic_limits(closed) else None


def _is_within_anthropic_limits(schema: Json) -> bool:
    """Anthropic refuses a schema with more optional properties, or with more unions."""
    optional = unions = 0
    for node in _nodes(inlined(schema)):
        optional += len(node.get("properties", {}).keys() - node.get("required", ()))
        unions += len(node.get("anyOf", ())) > 1 or isinstance(node.get("type"), list)
    return optional <= 24 and unions <= 16


def _closed(schema: Json, keywords: Collection[str]) -> Json | None:
    """A copy whose objects take no other properties. Other keywords move into descriptions."""
    if not _refers_only_to_definitions(schema):
        return None
    schema = _copy(schema)
    schema.pop("$schema", None)
    for node in _nodes(schema):
        _simplify(node)
        if not _can_close(node):
            return None
        if _is_a(node, "object"):
            node.update(properties=node.get("properties", {}), additionalProperties=False)
        _describe(node, {name: node.pop(name) for name in list(node) if name not in keywords})
        if "$ref" in node and len(node) > 1:  # Nothing may stand beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return schema


def _simplify(node: Json) -> None:
    """Say the same with the few keywords that constrained decoding knows."""
    node.pop("discriminator", None)
    if "anyOf" not in node:
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        elif len(node.get("allOf", ())) == 1:
            node["anyOf"] = node.pop("allOf")
    values = [node["const"]] if "const" in node else node.get("enum", ())
    names = list(dict.fromkeys(_TYPE_NAMES.get(type(value)) for value in values))
    if names and all(names):
        node.setdefault("type", names[0] if len(names) == 1 else names)


def _can_close(node: Json) -> bool:
    if not node.keys().isdisjoint(("oneOf", "allOf", "prefixItems", "patternProperties")):
        return False
    if not all(isinstance(part, dict) for part in node.get("properties", {}).values()):
        return False
    if _is_a(node, "object"):
        others = node.get("additionalProperties", "properties" not in node)
        is_listed = set(node.get("required", ())) <= set(node.get("properties", ()))
        return others is False and is_listed and node.keys().isdisjoint(("anyOf", "$ref"))
    if _is_a(node, "array"):
        return isinstance(node.get("items"), dict)
    return not node.keys().isdisjoint(("type", "anyOf", "$ref"))


def _describe(node: Json, rules: Json) -> None:
    if rules:
        node["description"] = f"{node.get('description', '')} {as_text(rules)}".lstrip()


def _children(node: Json) -> Iterator[Json]:
    parts = [part for name in _HOLD_NAMED for part in node.get(name, {}).values()]
    for name in _HOLD_UNNAMED:
        held = node.get(name)
        parts += held if isinstance(held, list) else [held]
    return (part for part in parts if isinstance(part, dict))


def _nodes(schema: Json | None) -> Iterator[Json]:
    if schema is not None:
        yield schema
        for child in _children(schema):
            yield from _nodes(child)


def _is_a(node: Json, kind: str) -> bool:
    declared = node.get("type")
    return declared == kind or (isinstance(declared, list) and kind in declared)


def _definitions(schema: Json) -> dict[str, Json]:
    named = schema.get("$defs", {}).items()
    return {f"#/$defs/{name}": part for name, part in named if isinstance(part, dict)}


def _references(schema: Json) -> set[str]:
    return {node["$ref"] for node in _nodes(schema) if "$ref" in node}


def _refers_only_to_definitions(schema: Json) -> bool:
    return _references(schema) <= _definitions(schema).keys()


def is_recursive(schema: Json) -> bool:
    """A reference to anything but a top-level definition counts too."""
    uses = {name: _references(part) for name, part in _definitions(schema).items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return not _refers_only_to_definitions(schema)
