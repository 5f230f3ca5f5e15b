"""Decides whether a call runs, waits or is refused, and what the model is told of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from turnwheel.definition.agent import Toolbox
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import AgentError, DefinitionMismatch, InvalidAnswer, InvalidValue
from turnwheel.kernel.changes import CallFinished, CallHeld, CallRefused, CallResult, CallStarted
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.open_calls import (
    NO_RESULT,
    Answers,
    Arguments,
    OpenCall,
    SuppliedOutput,
    awaiting_output,
)
from turnwheel.kernel.plan import CallHook, Deciding, Decision, Dispatch, Facts, follow_steps
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import APPROVAL, InputRequest
from turnwheel.records.model import CallOutcome, File, Image, Message, ToolCall
from turnwheel.records.runs import HumanReviewRequest, PendingToolCall, Sleep
from turnwheel.records.values import copy_json, set_attachments_apart, to_text

TURN_WAS_OVER = "Not run: its turn was over."
MAX_TRIES = 4  # A call is dispatched at most this often before a person is asked.
_FIRST_RETRY_SECONDS = 0.2
_NEEDS_APPROVAL = HumanReviewRequest("Tool requires approval")
_CHANGED = (
    "The tool's defaults or validators changed the approved arguments. These are what would run"
)
_EDITED = "A person edited the arguments before this call ran."


class _Unfit(Exception):
    """A call cannot run under today's definition. The message is for the model."""


def screen(state: RunState, facts: Facts, call: OpenCall) -> Deciding[Decision]:
    """Start a call, hold it for an answer, or refuse it."""
    plan, decision = facts.plan, None
    if plan.before_call:
        decision = yield from follow_steps(plan.before_call, state, facts, call)
    decision = decision or (yield from _screen(state, facts, call))
    for step in plan.after_screening:
        step(state, facts, decision)
    return decision


def _screen(state: RunState, facts: Facts, call: OpenCall) -> Deciding[Decision]:
    toolbox = facts.definition.toolbox or (yield from facts.toolbox(state))
    may_have_run = call.may_have_run
    if call.child and call.child.is_in_background and may_have_run:
        return _start_in_background(state, call)
    if call.is_abandoned and not (may_have_run or call.approval):
        return Decision(CallRefused(refusal(call, TURN_WAS_OVER, "cancelled")))
    try:
        tool = _find_tool(state, toolbox, call, call.arguments)
        input = yield from _final_input(facts, tool, call.arguments)
    except _Unfit as problem:
        if call.child and call.tries and not call.approval:
            from turnwheel.features.sub_agents import dismiss

            return dismiss(call, str(problem))
        return Decision(_turn_away(call, str(problem)))
    if tool.background and not (state.origin.parent_id or may_have_run or call.decision):
        return _start_in_background(state, call)
    if may_have_run and not call.approval:
        from turnwheel.features.unknown_outcomes import settle_doubt

        if decision := settle_doubt(call, tool):
            return decision
    may_ask = tool.require_approval or tool.execute is None or call.decision or facts.plan.gates
    if may_ask and (held := (yield from _question(state, facts, tool, call, input))):
        return Decision(held)
    return _start(facts, tool, call, input)


def _start_in_background(state: RunState, call: OpenCall) -> Decision:
    from turnwheel.features.background import start

    return start(state, call)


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
    work, value = shape.finalize, arguments.given
    if arguments.is_final:  # They can still gain a default, if a deploy has added a parameter.
        work, value = shape.normalize, arguments.shown
    try:
        return (yield CallHook(work, (value,))) if shape.runs_user_code else work(value)
    except Exception as error:
        raise _Unfit(f"Invalid arguments for {tool.id!r}: {facts.describe(error)}") from None


def _turn_away(call: OpenCall, problem: str) -> CallHeld | CallRefused:
    if call.approval:  # The code has changed since, or the answer was given without it.
        return CallHeld(PendingToolCall(call.call, call.approval.question.kind, problem))
    return interruption(call) if call.may_have_run else CallRefused(refusal(call, problem))


def interruption(call: OpenCall, finding: str | None = None) -> CallHeld:
    """Ask a person about a call that may have run. `finding` is what came of `reconcile`."""
    cause = call.doubt.reason if call.doubt else NO_RESULT
    advice = finding or "If the tool changes nothing, mark it read_only=True"
    reason = f"{cause}. It may have run, or may still be running. {advice}"
    return CallHeld(PendingToolCall(call.call, "interrupted", reason))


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
    verdict: Any = tool.require_approval
    if callable(verdict):
        arguments = copy_json(input), facts.context(state, call, input)
        verdict = yield from facts.verdict("The approval gate", verdict, *arguments)
    if verdict is True:
        return _NEEDS_APPROVAL
    return verdict or (yield from follow_steps(facts.plan.gates, state, facts, tool))  # type: ignore[no-any-return]


def _start(facts: Facts, tool: Tool, call: OpenCall, input: Any) -> Decision:
    is_child, delay = isinstance(tool.execute, Delegate), 0.0
    changed = None if input == call.arguments.shown else input
    if call.tries and call.phase is not Phase.APPROVED and not is_child:
        fixed = facts.definition.retry_backoff
        delay = _FIRST_RETRY_SECONDS * min(call.tries, MAX_TRIES) if fixed is None else fixed
    started = CallStarted(call.id, tool.idempotent, is_child, tool.read_only, changed)
    return Decision(started, Dispatch(call.id, tool, delay))


def check_approvals(state: RunState, facts: Facts, answers: Answers) -> Deciding[None]:
    """Refuse to approve what today's definition cannot run."""
    for decision in answers.approvals:
        call_id, _, in_sub_agent = decision.tool_call_id.partition("/")
        call, edit = state.calls[call_id], None if in_sub_agent else decision.input
        arguments = call.arguments.edited(edit)
        try:
            toolbox = yield from facts.toolbox(state)
        except Exception as error:
            problem = facts.blame_hook(error)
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


def returned(facts: Facts, call: OpenCall, output: Any, now_ms: int) -> CallResult:
    """What a tool's return means for its call."""
    try:
        if isinstance(output, Sleep):
            from turnwheel.features.timers import slept

            return slept(call, output, now_ms)
        if isinstance(output, InputRequest):
            from turnwheel.features.inquiries import asked

            return asked(call, output)
        return CallFinished(result(call, output))
    except InvalidValue as error:
        problem = f"The tool ran, so do not repeat it. {facts.describe(error)}"
        return CallFinished(failure(call, problem, "unknown"))


def result(call: OpenCall, output: Any, outcome: CallOutcome = "ok") -> Message:
    """The result of a call that ran, which also tells the model of any edit."""
    if isinstance(output, SuppliedOutput):
        output, images, files = output.output, output.images, output.files
    else:
        output, images, files = set_attachments_apart(output)
    # A program must be able to tell the text "1" from the number.
    if (call.arguments.is_edited or call.is_in_program) and outcome == "ok":
        output = {"result": output}
    if not call.arguments.is_edited:
        return tool_message(call, output, images, files, outcome)
    output = {"note": _EDITED, "arguments": call.arguments.shown, **output}
    message = tool_message(call, output, images, files, outcome)
    return evolve(message, edited_input=call.arguments.shown)


def failure(
    call: OpenCall, problem: str, outcome: CallOutcome = "error", **details: str
) -> Message:
    return result(call, {"error": problem, **details}, outcome)


def refusal(call: OpenCall, reason: str, outcome: CallOutcome = "refused") -> Message:
    """The result of a call that does not run, or runs no more."""
    if outcome == "unknown":  # It may have run as a person edited it.
        return failure(call, reason, outcome)
    return tool_message(call, {"error": reason}, outcome=outcome)


def not_run(call: OpenCall, reason: str, outcome: CallOutcome) -> Message:
    """Closes a call whose wait was cut short, with what is known of its effect."""
    kind = call.wait_kind or APPROVAL
    return refusal(
        call, f"{kind.cut_short}: {reason}.", "unknown" if kind.may_have_run else outcome
    )


def close_unstarted(state: RunState, reason: str, outcome: CallOutcome) -> tuple[Message, ...]:
    """Results for the open calls whose outcome is not in doubt."""
    calls = state.calls.values()
    return tuple(not_run(call, reason, outcome) for call in calls if not call.may_have_run)


def tool_message(
    call: OpenCall | ToolCall,
    output: Any,
    images: Sequence[Image] = (),
    files: Sequence[File] = (),
    outcome: CallOutcome = "ok",
) -> Message:
    # Code may rank things by their order in a dict, or have been asked to.
    keeps_order = isinstance(call, OpenCall) and (call.is_in_program or call.has_sub_agent)
    content = to_text(output, f"The result of {call.name!r}", None if keeps_order else "sorted")
    return Message(
        "tool",
        content,
        (),
        call.id,
        call.name,
        outcome != "ok",
        images,
        files=files,
        outcome=outcome,
    )
