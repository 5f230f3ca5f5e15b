"""Reads a snapshot of an earlier format as today's. Stored snapshots are never rewritten."""

import re
from collections.abc import Callable
from typing import Any

Snapshot = dict[str, Any]
_LIMIT = re.compile(
    r"(max_(?:steps|tokens|cost|seconds|recoveries)):([0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?)"
)


def _create(data: Snapshot) -> None:
    if "whole_at" in data:
        data["copied_through"] = data.pop("whole_at")


def _start_call(data: Snapshot) -> None:
    data["raw"] = True


def _finish_call(data: Snapshot) -> None:
    if keys := data.pop("context", None):
        data["edits"] = [{"path": [key], "value": value} for key, value in keys.items()]


def _report_child(data: Snapshot) -> None:
    usage = data.pop("usage")
    data["spending"] = {"reported": usage, "known_cost": usage.get("cost") or 0.0}
    if usage.get("cost") is None and usage.get("total_tokens"):
        data["spending"]["unpriced"] = {"a sub-agent": usage}  # Format 1 did not name the model.


def _load(data: Snapshot) -> None:
    data["asks_again"] = True


def _stop(data: Snapshot) -> None:
    reason, error = data.pop("reason"), data.pop("error", None)
    data["stop"] = {"kind": "error", "error": error} if error else stop_from_reason(reason)


def stop_from_reason(reason: str) -> Snapshot:
    """A stop as data, from the text that format 1 and the Rust crate store."""
    if limit := _LIMIT.fullmatch(reason):
        return {"kind": limit[1], "limit": float(limit[2])}
    return {"kind": "cancelled"} if reason == "cancelled" else {"kind": "condition", "text": reason}


_FORMAT_1: dict[str, Callable[[Snapshot], None]] = {
    "create": _create,
    "start_call": _start_call,
    "finish_call": _finish_call,
    "report_child": _report_child,
    "load": _load,
    "stop": _stop,
}


# Formats 1 and 2 stored no outcome. Each of these began an error that Turnwheel itself wrote.
_OUTCOME_BY_WORDING = {
    "A person rejected": "rejected",
    "This call was interrupted": "unknown",
    "No output was supplied": "unknown",
    "The tool ran": "unknown",
    "Not run: a person reviewed": "rejected",
    "Not run: nobody": "expired",
    "Not run: sub-agents nest": "refused",
    "The sub-agent refused": "refused",
    "Not run": "cancelled",
}


def _outcome(data: Snapshot, result: Snapshot) -> str:
    if not result.get("is_error"):
        return "ok"
    # These words are a tool's or a user's own, whatever they look like.
    if data["trigger"] == "create" or data.get("traceback"):
        return "error"
    words = result.get("content", "").rpartition('"error":"')[2]
    usual = "refused" if data["trigger"] == "refuse_call" else "error"
    return next(
        (name for start, name in _OUTCOME_BY_WORDING.items() if words.startswith(start)), usual
    )


def upgrade(data: Snapshot) -> Snapshot:
    if data["v"] == 1 and (from_format_1 := _FORMAT_1.get(data["trigger"])):
        from_format_1(data)
    for message in (data.get("result"), *data.get("results", ()), *data.get("history", ())):
        if message and message["role"] == "tool":
            message["outcome"] = _outcome(data, message)
    if data["trigger"] == "hold_call" and data.get("expires_after"):
        data["starts_at_once"] = True
    data["v"] = 3
    return data
