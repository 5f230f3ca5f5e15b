"""Decides whether a call runs, waits for an answer or is refused."""

from __future__ import annotations

from typing import Any

from attrs import evolve

from turnwheel.definition.agent import Toolbox
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import AgentError, DefinitionMismatch, InvalidAnswer
from turnwheel.kernel.changes import CallHeld, CallRefused, CallStarted, ReconcileStarted
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.plan import (
    CallHook,
    Deciding,
    Decision,
    Facts,
    Reconcile,
    RunSubAgent,
    RunTool,
)
from turnwheel.kernel.state import Answers, Arguments, OpenCall, Promise, RunState, awaiting_output
from turnwheel.kernel.tool_results import TURN_WAS_OVER, interruption, refusal
from turnwheel.records.model import ToolCall
from turnwheel.records.runs import HumanReviewRequest, PendingToolCall
from turnwheel.records.values import copy_json

MAX_TRIES = 4  # A call is dispatched at most this often before a person is asked.
IN_A_FORK = "This run is a fork, and the tool would run for real"
_FIRST_RETRY_SECONDS = 0.2
_NEEDS_APPROVAL = HumanReviewRequest("Tool requires approval")
_CHANGED = (
    "The tool's defaults or validators changed the approved arguments. These are what would run"
)


class _Unfit(Exception):
    """A call cannot run under today's definition. The message is for the model."""


def screen(state: RunState, facts: Facts, call: OpenCall) -> Deciding[Decision]:
    """Start a call, hold it for an answer, or refuse it."""
    decision = yield from _screen(state, facts, call)
    held = decision.change
    is_fork = state.origin.live_tools is not None
    if is_fork and isinstance(held, CallHeld) and held.pending.reason != IN_A_FORK:
        # The mark goes in the reason, because every approval screen shows that.
        held.pending = evolve(held.pending, reason=f"{IN_A_FORK}. {held.pending.reason}")
    return decision


def _screen(state: RunState, facts: Facts, call: OpenCall) -> Deciding[Decision]:
    toolbox = yield from facts.toolbox(state)
    if call.is_abandoned and not (call.may_have_run or call.approval):
        return Decision(CallRefused(refusal(call, TURN_WAS_OVER, "cancelled")))
    try:
        tool = _find_tool(state, toolbox, call, call.arguments)
        input = yield from _final_input(facts, tool, call.arguments)
    except _Unfit as problem:
        return Decision(_turn_away(call, str(problem)))
    if call.may_have_run and not call.approval and not _may_go_again(call, tool):
        return _settle_doubt(call, tool)
    if held := (yield from _question(state, facts, tool, call, input)):
        return Decision(held)
    return _start(facts, tool, call, input)


def _find_tool(state: RunState, toolbox: Toolbox, call: OpenCall, arguments: Arguments) -> Tool:
    if state.conversation.steps[-1].finish_reason == "length":
        raise _Unfit(
            "The reply was cut off at the token limit, so its calls did not run. Be briefer."
        )
    if call.name not in toolbox:
        available = ", ".join(toolbox) or "none"
        raise _Unfit(f"Unknown tool {call.name!r:.80}. Available tools: {available}.")
    if type(arguments.given) is not dict:
        raise _Unfit(f"The arguments are not a valid JSON object: {arguments.given!s:.200}")
    if mismatch := toolbox[call.name].shape.mismatch(arguments.given):
        raise _Unfit(f"Invalid arguments for {call.name!r}: {mismatch}")
    return toolbox[call.name]


def _final_input(facts: Facts, tool: Tool, arguments: Arguments) -> Deciding[Any]:
    """The arguments with their defaults and validators, which are applied only once."""
    shape = tool.shape
    # Final arguments can still gain a default, if a deploy has added a parameter.
    work, value = (
        (shape.normalize, arguments.shown)
        if arguments.is_final
        else (shape.finalize, arguments.given)
    )
    try:
        return (yield CallHook(work, (value,))) if shape.runs_user_code else work(value)
    except Exception as error:
        raise _Unfit(f"Invalid arguments for {tool.id!r}: {facts.describe(error)}") from None


def _turn_away(call: OpenCall, problem: str) -> CallHeld | CallRefused:
    if call.approval:  # The code has changed since, or the answer was given without it.
        return CallHeld(PendingToolCall(call.call, call.approval.question.kind, problem))
    return interruption(call) if call.may_have_run else CallRefused(refusal(call, problem))


def _may_go_again(call: OpenCall, tool: Tool) -> bool:
    """Whether a call that may have run can be dispatched without asking anyone."""
    if call.child:
        return isinstance(tool.execute, Delegate)
    if tool.read_only:
        return True
    # A fork has keys of its own, and after a cancel nobody wants the effect any more.
    is_unwanted = call.is_abandoned or (call.doubt is not None and call.doubt.is_inherited)
    is_promised = tool.idempotent and call.promise >= Promise.IDEMPOTENT
    return is_promised and not is_unwanted and call.tries < MAX_TRIES


def _settle_doubt(call: OpenCall, tool: Tool) -> Decision:
    if tool.reconcile and call.doubt and not call.doubt.is_inherited:
        return Decision(ReconcileStarted(call.id), Reconcile(call.id, tool))
    return Decision(interruption(call))


def _question(
    state: RunState, facts: Facts, tool: Tool, call: OpenCall, input: Any
) -> Deciding[CallHeld | None]:
    """What must be answered before the call can run with `input`, if anything."""
    is_external, request = tool.execute is None, None
    if call.decision:
        if not _is_as_shown(tool, call.arguments, input):
            request = HumanReviewRequest(_CHANGED)
    elif not (call.child and call.tries):  # A sub-agent that is resumed has passed its gate.
        request = yield from _gate(state, facts, tool, call, input)
    if not (request or is_external):
        return None
    final = ToolCall(call.id, call.name, input)
    if not request:
        return CallHeld(awaiting_output(final), True, tool.expires_after)
    if call.may_have_run:
        return CallHeld(
            PendingToolCall(final, "interrupted", request.reason, request.payload), True
        )
    question = PendingToolCall(final, "approval", request.reason, request.payload, is_external)
    return CallHeld(question, True, request.expires_after or tool.expires_after)


def _is_as_shown(tool: Tool, arguments: Arguments, final: Any) -> bool:
    """What a person typed may leave out defaults, and spell a value in another way."""
    if final == arguments.shown or arguments.is_final:
        return bool(final == arguments.shown)
    try:
        return bool(final == tool.shape.normalize(arguments.shown))
    except Exception:
        return False


def _gate(
    state: RunState, facts: Facts, tool: Tool, call: OpenCall, input: Any
) -> Deciding[HumanReviewRequest | None]:
    gate, live_tools = tool.require_approval, state.origin.live_tools
    verdict: HumanReviewRequest | bool
    if callable(gate):
        arguments = copy_json(input), facts.context(state, call, input)
        verdict = yield from facts.verdict("The approval gate", gate, *arguments)
    else:
        verdict = gate
    if verdict:
        return _NEEDS_APPROVAL if verdict is True else verdict
    if live_tools is not None and not tool.read_only and tool.id not in live_tools:
        return HumanReviewRequest(IN_A_FORK)
    return None


def _start(facts: Facts, tool: Tool, call: OpenCall, input: Any) -> Decision:
    is_child = isinstance(tool.execute, Delegate)
    changed = None if input == call.arguments.shown else input
    started = CallStarted(call.id, tool.idempotent, is_child, tool.read_only, changed)
    if is_child:
        return Decision(started, RunSubAgent(call.id, tool))
    delay = 0.0
    if call.tries and call.phase is not Phase.APPROVED:
        fixed = facts.definition.retry_backoff
        delay = _FIRST_RETRY_SECONDS * min(call.tries, MAX_TRIES) if fixed is None else fixed
    return Decision(started, RunTool(call.id, tool, delay))


def check_approvals(state: RunState, facts: Facts, answers: Answers) -> Deciding[None]:
    """Refuse to approve what today's definition cannot run."""
    for decision in answers.approvals:
        call_id, _, in_sub_agent = decision.tool_call_id.partition("/")
        call, edit = state.calls[call_id], None if in_sub_agent else decision.input
        arguments = call.arguments.edited(edit)
        try:
            toolbox = yield from facts.toolbox(state)
        except Exception as error:
            problem = f"A hook of agent {state.origin.agent_id!r} failed: {facts.describe(error)}"
            break
        try:
            yield from _final_input(facts, _find_tool(state, toolbox, call, arguments), arguments)
        except _Unfit as unfit:
            if edit is not None and call.name in toolbox:
                raise InvalidAnswer(
                    f"The edited input of {call_id!r} is invalid. {unfit}"
                ) from None
            raise DefinitionMismatch(
                f"Call {call_id!r} of run {state.id!r} no longer fits agent "
                f"{state.origin.agent_id!r}. {unfit} Reject the call, edit its input, or continue "
                "with the older code."
            ) from None
    else:
        return
    # This is raised outside the handler, so that it does not carry the unscrubbed error along.
    raise AgentError(f"{problem}. Nothing was changed.")
