"""Runs a tool for real outside a drive, for a replay or a rerun."""

from __future__ import annotations

from turnwheel.definition.tools import Tool
from turnwheel.features.context_edits import with_context_updates
from turnwheel.features.unknown_outcomes import CallLost, raised
from turnwheel.kernel.calls import returned
from turnwheel.kernel.changes import CallResult
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import OpenCall, RunState
from turnwheel.records.values import copy_json
from turnwheel.runtime.io import BLOCKING, UserCall, finish, resolved


def run_live(
    state: RunState, facts: Facts, tool: Tool, call: OpenCall, now_ms: int, timeout: float | None
) -> CallResult | CallLost:
    assert tool.execute
    input = call.arguments.shown
    try:
        input = input if call.arguments.is_final else tool.shape.finalize(input)
        context = facts.context(state, call, input)
        user_call = UserCall(tool.execute, (copy_json(input), context), timeout)
        output = finish(BLOCKING.execute(user_call))
    except Exception as error:
        return raised(facts, tool, call, error, None)
    change = returned(facts, call, output, now_ms)
    return resolved(with_context_updates(state, facts, change, context.updates))
