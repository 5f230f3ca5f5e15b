"""Tells a snapshot's text from its structure, for search and for redaction.

Every string is text unless a table here says otherwise, so a field that is added later is
searched and redacted from its first day.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from attrs import frozen

from turnwheel.definition.tools import is_portable_name

_MESSAGE = {"role", "tool_call_id", "name", "outcome"}
_ERROR = {"kind", "request_id"}
# For each field that holds records, their fields that are ids, names of code or fixed words.
_STRUCTURE = {
    "": {
        *("trigger", "status", "agent_id", "nonce", "model", "version", "parent_id"),
        *("live_tools", "call_id", "pause_id", "settled", "ended"),
    },
    **dict.fromkeys(("message", "result", "results", "history", "feedback"), _MESSAGE),
    **dict.fromkeys(("error", "outage"), _ERROR),
    **dict.fromkeys(("tool_calls", "call"), {"id", "name"}),  # noqa: RUF024
    **dict.fromkeys(("approvals", "rejections", "tool_outputs"), {"tool_call_id"}),  # noqa: RUF024
    "response": {"request_id", "provider", "model", "finish_reason", "response_id"},
    "settings": {"tool_choice", "reasoning_effort"},
    "forwarded": {"pause_id"},
    "overrides": {"model"},
    "origin": {"run_id"},
    "pending": {"kind"},
    "edits": {"action"},
    "stop": {"kind"},
    "tools": {"id"},
}
USER_JSON = {"input", "context", "payload", "output", "value", "extra", "labels"}
_SCHEMAS = {"parameters", "output_schema"}
_KEYED_BY_ID = {"forwarded", "unpriced", "prices"}
_OPAQUE = {"images", "provider_data", "trace"}
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]*[0-9]?")
NO_FILE = "data:text/plain;base64,"


@frozen
class Rewriter:
    """Copies a snapshot with each piece of text replaced, and without its opaque data."""

    replace: Callable[[str], str]
    on_number: Callable[[float], object] | None = None

    def record(self, value: Any, under: str = "") -> Any:
        """`under` is the name of the field that holds `value`."""
        if isinstance(value, list | tuple):
            return [self.record(item, under) for item in value]
        if not isinstance(value, dict):
            return self.replace(value) if isinstance(value, str) else value
        structure = _STRUCTURE.get(under, set())
        # A model can write anything in place of a tool's name, its arguments included.
        if "name" in structure and not is_portable_name(value.get("name") or "none"):
            structure = structure - {"name"}
        return {
            name: item if name in structure else self._field(under, name, item)
            for name, item in value.items()
            if name not in _OPAQUE
        }

    def _field(self, under: str, name: str, value: Any) -> Any:
        if name in USER_JSON:
            return self._user_json(value)
        if name in _SCHEMAS:
            return self._schema(value)
        if name in _KEYED_BY_ID:
            return {id: self.record(item, name) for id, item in value.items()}
        if (under, name) == ("files", "url"):
            return NO_FILE
        if (under, name) == ("edits", "path"):
            return [*map(self._key, value)]
        return self.record(value, name)

    def _user_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self._user_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._user_json, value)]
        if self.on_number and type(value) in (int, float):
            self.on_number(value)
        return self.replace(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Code looks values up by keys such as `order_id`. Any other key may be someone's data."""
        return key if _FIELD_NAME.fullmatch(key) else self.replace(key)

    def _schema(self, value: Any, name: str = "") -> Any:
        """Only a schema's prose is text. The rest decides which arguments are valid."""
        if isinstance(value, dict):
            return {key: self._schema(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._schema(item, name) for item in value]
        is_prose = isinstance(value, str) and name in ("description", "title", "examples")
        return self.replace(value) if is_prose else value


def texts_of(snapshot: dict[str, Any]) -> list[str]:
    """Each piece of text in a snapshot, and each number in its arguments and context."""
    found: list[str] = []

    def note(value: Any) -> Any:
        found.append(str(value))
        return value

    Rewriter(note, note).record(snapshot)
    return found
