"""Runs a tool for real outside a drive, for a replay or a rerun."""

from __future__ import annotations

from typing import TypeVar

from turnwheel.definition.tools import Tool
from turnwheel.kernel import outcomes
from turnwheel.kernel.changes import CallFinished, CallLost, CallSlept
from turnwheel.kernel.plan import Deciding, Facts
from turnwheel.kernel.state import OpenCall, RunState
from turnwheel.records.values import copy_json
from turnwheel.runtime.io import BLOCKING, finish, resolve
from turnwheel.runtime.user_code import UserCall

T = TypeVar("T")


def resolved(deciding: Deciding[T]) -> T:
    return finish(resolve(BLOCKING, deciding))


def run_live(
    state: RunState, facts: Facts, tool: Tool, call: OpenCall, now_ms: int, timeout: float | None
) -> CallFinished | CallSlept | CallLost:
    assert tool.execute
    input = call.arguments.shown
    try:
        input = input if call.arguments.is_final else tool.shape.finalize(input)
        context = facts.context(state, call, input)
        user_call = UserCall(tool.execute, (copy_json(input), context), timeout)
        output = finish(BLOCKING.execute(user_call))
    except Exception as error:
        return outcomes.raised(facts, tool, call, error, None)
    change = outcomes.returned(facts, call, output, now_ms)
    return resolved(outcomes.with_context_updates(state, facts, change, context.updates))
