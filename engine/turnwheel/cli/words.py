"""Values and transitions as short lines of plain text."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from turnwheel import Transition, UsageSummary
from turnwheel.kernel.codec import converter
from turnwheel.kernel.state import Stop
from turnwheel.records.wording import count as count
from turnwheel.records.wording import dollars, duration, moment


def plain(value: Any, indent: int | None = None) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=indent)


def labels(pairs: Mapping[str, str]) -> str:
    return " ".join(map("=".join, pairs.items()))


def spent(steps: int, usage: UsageSummary) -> str:
    tokens = count(usage.total_tokens, "token") if usage.total_tokens else ""
    return ", ".join(filter(None, [count(steps, "step"), tokens, dollars(usage.cost)]))


def told(transition: Transition) -> str:
    """What a transition added to the run."""
    tell = _TELLERS.get(transition.trigger)
    return tell(transition.details) if tell else ""


def _joined(*parts: str | None) -> str:
    return " · ".join(filter(None, parts))


def _said(details: dict[str, Any]) -> str:
    return f"user: {details['message'].get('content', '')}" if details.get("message") else ""


def _error(details: dict[str, Any]) -> str:
    return "{kind}: {message}".format(**details["error"]) if details.get("error") else ""


def _result(message: dict[str, Any]) -> str:
    verb = "failed:" if message.get("is_error") else "→"
    return f"{message.get('name')} {verb} {message.get('content', '')}"


def _reply(details: dict[str, Any]) -> str:
    message = details["response"]["message"]
    calls = (f"{call['name']} {plain(call['input'])}" for call in message.get("tool_calls", ()))
    review = details.get("review") and f"review: {details['review']['reason']}"
    if review and (seconds := details["review"].get("expires_after")):
        review += f", expires after {duration(seconds * 1000)}"
    return _joined(_error(details), review, message.get("content"), *calls)


def _answer(details: dict[str, Any]) -> str:
    decisions = [
        f"{verb} {each['tool_call_id']}"
        + "".join(f" {word} {plain(each[key])}" for key, word in _DECIDED.items() if each.get(key))
        for group, verb in (("approvals", "approved"), ("rejections", "rejected"))
        for each in details.get(group, ())
    ]
    passed = (f"answered {call_id}" for call_id in details.get("settled", ()))
    results = map(_result, details.get("results", ()))
    return _joined(*decisions, *passed, _said(details), *results) or "accepted"


def _held(details: dict[str, Any]) -> str:
    question, seconds = details["pending"], details.get("expires_after")
    deadline = seconds and f"expires after {duration(seconds * 1000)}"
    return _joined(f"{question['call']['name']}: {question['reason']}", deadline)


def _created(details: dict[str, Any]) -> str:
    start, earlier = details.get("start_at_ms"), len(details.get("history", ()))
    history = f"after {count(earlier, 'earlier message')}" if earlier else None
    return _joined(start and f"starts at {moment(start)}", history, _said(details))


def _fork(details: dict[str, Any]) -> str:
    origin = "from {run_id}@{seq}".format(**details["origin"])
    return _joined(origin, _said(details), *map(_result, details.get("results", ())))


_DECIDED = {"by": "by", "input": "with", "reason": "because:"}
_TELLERS: dict[str, Callable[[dict[str, Any]], str]] = {
    **dict.fromkeys(("receive", "follow_up"), _said),
    **dict.fromkeys(("retry", "fall_back", "give_up", "overflow"), _error),
    **dict.fromkeys(("start_call", "withdraw_call", "report_child"), lambda d: d["call_id"]),
    **dict.fromkeys(("finish_call", "refuse_call"), lambda d: _result(d["result"])),
    "drive": lambda d: f"version {d['version']}" if d.get("version") else "",
    "create": _created,
    "hold_call": _held,
    "request_summary": lambda d: f"summarises the first {count(d['through'], 'message')}",
    "compact": lambda d: _error(d) or f"summary: {d['text']}",
    "stop": lambda d: _error(d["stop"]) or converter.structure(d["stop"], Stop).reason,
    "lose_call": lambda d: f"{d['call_id']}: {d['reason']}",
    "sleep_call": lambda d: f"{d['result'].get('name')} sleeps until {moment(d['until_ms'])}",
    "wake": lambda d: _joined(*d["ended"], _said(d), *map(_result, d.get("results", ()))),
    "reply": _reply,
    "answer": _answer,
    "fork": _fork,
}
