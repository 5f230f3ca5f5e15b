"""Decides what a tool's return or exception means for its call."""

from __future__ import annotations

from datetime import UTC, datetime
from traceback import format_exception
from typing import Any

from attrs import evolve

from turnwheel.definition.contexts import ContextUpdates
from turnwheel.definition.tools import Tool
from turnwheel.errors import InvalidValue, NotRun
from turnwheel.features.context_edits import edits_for, is_same
from turnwheel.features.unknown_outcomes import is_unknown_outcome
from turnwheel.kernel.changes import CallFinished, CallHeld, CallLost, CallRuledOut, CallSlept
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.screening import MAX_TRIES
from turnwheel.kernel.state import OpenCall, RunState
from turnwheel.kernel.tool_results import failure, interruption, result
from turnwheel.records.runs import Sleep, unix_ms
from turnwheel.records.secrets import scrub
from turnwheel.records.values import copy_json, to_json

_DO_NOT_REPEAT = "The tool ran, so do not repeat it."


def returned(facts: Facts, call: OpenCall, output: Any, now_ms: int) -> CallFinished | CallSlept:
    try:
        if not isinstance(output, Sleep):
            return CallFinished(result(call, output))
        until_ms = unix_ms(output.until, now_ms)
        until = datetime.fromtimestamp(until_ms // 1000, UTC).isoformat()
        return CallSlept(result(call, output.output), until_ms, f"Sleeping until {until}")
    except InvalidValue as error:
        return CallFinished(failure(call, f"{_DO_NOT_REPEAT} {facts.describe(error)}", "unknown"))


def raised(
    facts: Facts, tool: Tool, call: OpenCall, error: Exception, outside: BaseException | None
) -> CallFinished | CallLost:
    """`outside` is whatever the run's caller was handling, which says nothing about this call."""
    text = facts.describe(error)
    trace = scrub("".join(format_exception(error)), facts.secrets())
    # An error on a second try, such as a refused connection, does not settle the first.
    # Whoever approves one accepts a repeat, unless they count on the key to prevent it.
    is_unsettled = call.is_in_doubt and (tool.idempotent or not call.approval)
    if not tool.read_only and (is_unsettled or is_unknown_outcome(error, outside)):
        return CallLost(call.id, text.rstrip("."), trace)
    return CallFinished(failure(call, text), traceback=trace)


def unreconciled(
    facts: Facts, call: OpenCall, error: Exception | None, is_still_running: bool
) -> CallRuledOut | CallHeld:
    """What follows when `reconcile` raised `error`, or returned `None`."""
    if error is None:
        return interruption(call, "Its reconcile could not tell")
    if not isinstance(error, NotRun):
        return interruption(call, f"Its reconcile failed: {facts.describe(error)}")
    if is_still_running:
        return interruption(call, "Its reconcile found no effect, but the try has not ended")
    if call.tries >= MAX_TRIES:
        return interruption(call, f"Its reconcile found no effect after {call.tries} tries")
    return CallRuledOut(call.id)


def with_context_updates(
    state: RunState, facts: Facts, change: CallFinished | CallSlept, updates: ContextUpdates
) -> Deciding[CallFinished | CallSlept]:
    """Add what the tool wrote to the context. If that cannot be done, the model is told."""
    now, before = state.context or {}, updates.before or {}
    values: dict[str, Any] = {}
    try:
        for key, value in updates.writes:
            current = values.get(key, now.get(key))
            if callable(value):
                value = yield CallHook(value, (copy_json(current),))
                value = to_json(value, "The context update")
            elif updates.was_read and not is_same(before.get(key), now.get(key)):
                raise InvalidValue(
                    f"Another call changed {key!r} after this one had read it. The tool should "
                    "give update_context a function of the value."
                )
            values[key] = value
    except Exception as error:
        call = state.calls[change.result.tool_call_id or ""]
        problem = (
            f"The tool ran, but its change to the context was not saved: {facts.describe(error)}"
        )
        return CallFinished(failure(call, problem, "unknown", returned=change.result.content))
    return evolve(change, edits=edits_for(state.context, values))
