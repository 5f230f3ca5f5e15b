"""Decides what happens to a tool call, before it runs and after."""

from __future__ import annotations

import traceback
from typing import Any

from turnwheel.core.answers import check_edit
from turnwheel.core.changes import CallFinished, CallHeld, CallRefused, CallStarted, Change
from turnwheel.core.hooks import Hooks
from turnwheel.core.results import failure_of, refusal_of, result_of
from turnwheel.core.state import Answers, OpenCall, RunState, awaiting_output
from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.delegates import Delegate
from turnwheel.definition.tools import Tool
from turnwheel.errors import DefinitionMismatch, InvalidValue, OutcomeUnknown
from turnwheel.records.model import ToolCall
from turnwheel.records.runs import HumanReviewRequest, PendingToolCall
from turnwheel.records.secrets import scrub
from turnwheel.records.values import copy_json

_NEEDS_APPROVAL = HumanReviewRequest("Tool requires approval")
_IN_A_FORK = HumanReviewRequest("This run is a fork, and the tool would run for real")
_INTERRUPTED = "The call was started and has no result. It may have run, or may still be running"


def screen(state: RunState, hooks: Hooks, open_call: OpenCall) -> Change:
    """Start a ready call, hold it for an answer, or refuse it."""
    call = open_call.call
    tool = hooks.toolbox(state).get(call.name)
    problem = _problem(state, hooks, call)
    if open_call.started and not open_call.approved:
        resumable = open_call.child and tool and isinstance(tool.execute, Delegate)
        if problem or not (resumable or (open_call.idempotent and tool and tool.idempotent)):
            return CallHeld(PendingToolCall(call, "interrupted", _INTERRUPTED))
    if problem:
        if question := open_call.approved:  # answered without the code, which has changed since
            return CallHeld(PendingToolCall(call, question.kind, problem))
        return CallRefused(refusal_of(call, problem))
    assert tool
    cleared = open_call.decision or open_call.child
    if not cleared and (request := _gate(state, hooks, tool, open_call)):
        external = tool.execute is None
        return CallHeld(
            PendingToolCall(call, "approval", request.reason, request.payload, external)
        )
    if tool.execute is None:
        return CallHeld(awaiting_output(call))
    return CallStarted(call.id, tool.idempotent, type(tool.execute) is Delegate)


def _problem(state: RunState, hooks: Hooks, call: ToolCall) -> str | None:
    """Why a call cannot run."""
    toolbox = hooks.toolbox(state)
    if state.steps[-1].finish_reason == "length":
        return "The reply was cut off at the token limit, so its calls did not run. Be briefer."
    if call.name not in toolbox:
        return f"Unknown tool {call.name!r:.80}. Available tools: {', '.join(toolbox) or 'none'}."
    if type(call.input) is not dict:
        return f"The arguments are not a valid JSON object: {call.input!s:.200}"
    problem = toolbox[call.name].shape.problem(call.input)
    return problem and f"Invalid arguments for {call.name!r}: {problem}"


def _gate(
    state: RunState, hooks: Hooks, tool: Tool, open_call: OpenCall
) -> HumanReviewRequest | None:
    verdict: Any = tool.require_approval
    if callable(verdict):
        arguments = copy_json(open_call.call.input), hooks.context(state, open_call)
        verdict = hooks.ask("The approval gate", verdict, *arguments)
    if verdict:
        return _NEEDS_APPROVAL if verdict is True else verdict
    if state.live_tools is not None and not tool.idempotent and tool.id not in state.live_tools:
        return _IN_A_FORK
    return None


def check_approvals(state: RunState, hooks: Hooks, answers: Answers) -> None:
    """Refuse to approve what today's definition cannot run."""
    for decision in answers.approvals:
        path = decision.tool_call_id.partition("/")
        open_call = state.calls[path[0]]
        tool = hooks.toolbox(state).get(open_call.call.name)
        if tool and decision.input is not None and not path[1]:
            check_edit(tool.shape, decision)
        elif problem := _problem(state, hooks, open_call.call):
            raise DefinitionMismatch(
                f"Call {path[0]!r} of run {state.id!r} no longer fits agent {state.agent_id!r}. "
                f"{problem} Reject the call, edit its input, or continue with the older code."
            )


def returned(open_call: OpenCall, context: RuntimeContext, output: Any) -> CallFinished:
    try:
        result = result_of(open_call, output)
    except InvalidValue as error:
        result = failure_of(open_call, f"The tool ran, so do not repeat it. {scrub(error.message)}")
    return CallFinished(result, context.context_update or None)


def raised(hooks: Hooks, open_call: OpenCall, error: Exception) -> CallFinished | CallHeld:
    text = hooks.describe(error)
    if isinstance(error, OutcomeUnknown) and not open_call.idempotent:
        reason = f"{text.rstrip('.')}. It may have run, or may still be running"
        return CallHeld(PendingToolCall(open_call.call, "interrupted", reason))
    trace = scrub("".join(traceback.format_exception(error)), hooks.secrets())
    return CallFinished(failure_of(open_call, text), traceback=trace)
