"""Generates the JSON Schema of an export, and of the snapshots in it, from the records."""

from typing import Any

import msgspec

from turnwheel.kernel.codec import FORMAT, all_changes


def export_schema() -> dict[str, Any]:
    changes = dict(sorted(all_changes().items()))  # They register in the order of their imports.
    _, records = msgspec.json.schema_components(list(changes.values()))
    for record in records.values():
        if record.get("type") == "object":
            record["additionalProperties"] = False
    for trigger, change in changes.items():
        record = records[change.__name__]
        record["properties"].update(v={"const": FORMAT}, trigger={"const": trigger})
        record["required"] = ["v", "seq", "at", "trigger", "status", *record["required"]]
    records["Snapshot"] = {
        "type": "object",
        "required": ["trigger"],
        "properties": {"trigger": {"enum": list(changes)}},
        "allOf": [
            {
                "if": {"required": ["trigger"], "properties": {"trigger": {"const": trigger}}},
                "then": {"$ref": f"#/$defs/{change.__name__}"},
            }
            for trigger, change in changes.items()
        ],
    }
    records["Run"] = _object(
        id={"type": "string"},
        seq={"type": "integer", "description": "The number of the last snapshot."},
        snapshots={"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Snapshot"}},
    )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Turnwheel export",
        "description": "A run, then its sub-agents' runs, each as its snapshots in order.",
        **_object(
            turnwheel={"const": FORMAT},
            runs={"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Run"}},
        ),
        "$defs": dict(sorted(records.items())),
    }


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
