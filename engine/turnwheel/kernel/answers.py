"""Checks a set of answers against a pause, as a whole, and turns it into one change."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TypeVar

from attrs import evolve

from turnwheel.errors import InvalidAnswer, RunConflict
from turnwheel.kernel.calls import refusal, result
from turnwheel.kernel.changes import Answered
from turnwheel.kernel.open_calls import Answers, OpenCall, SuppliedOutput
from turnwheel.kernel.results import pause_of, waits_of
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import INPUT, WAITS, Answer, pause_seq
from turnwheel.records.model import Message
from turnwheel.records.runs import ACTIVE, HumanPause, PendingToolCall, ToolDecision
from turnwheel.schema.json_schema import Shape

_Answer = TypeVar("_Answer", ToolDecision, SuppliedOutput)
NAME_THE_PAUSE = "Pass the paused RunResult, or pause_id="


def _open_pause(state: RunState, answers: Answers) -> HumanPause:
    """The pause that `answers` are for."""
    pause = pause_of(state)
    if pause is None:
        if state.status in ACTIVE:
            raise RunConflict(
                f"Run {state.id!r} is {state.status}, not paused: another caller has moved it on. "
                "If its owner died, continue it with no answers, or call recover()."
            )
        raise InvalidAnswer(f"Run {state.id!r} is {state.status}, so it waits for no answer.")
    if answers.pause_id not in (None, pause.id) and not _were_open_then(state, answers):
        raise InvalidAnswer(
            f"These answers are for another pause ({answers.pause_id}). Run {state.id!r} now waits "
            f"on {pause.id}: read it again and answer that."
        )
    return pause


def _were_open_then(state: RunState, answers: Answers) -> bool:
    """Whether the calls answered have asked the same ever since the earlier pause that is named."""
    named = answers.pause_id or ""
    seq = pause_seq(named)
    if seq is None or not named.endswith(state.origin.nonce[:8]) or not answers.call_ids:
        return False
    asked = {wait.call.id: wait.asked.seq for wait in waits_of(state) if wait.call and wait.asked}
    return all(asked.get(id, inf) <= seq <= state.seq for id in answers.call_ids)


def answer_pause(state: RunState, answers: Answers) -> Answered:
    """The change that `answers` make. Raises `InvalidAnswer` if any of them does not fit."""
    pause = _open_pause(state, answers)
    if state.review:
        from turnwheel.features.reviews import answer_review

        return answer_review(state, answers)
    if answers.for_review:
        raise InvalidAnswer(
            f"Run {state.id!r} waits on tool calls, not on a review. "
            "Pass approvals, rejections or tool_outputs."
        )
    if held := {id for each in state.held_answers for id in each.call_ids} & {*answers.call_ids}:
        raise InvalidAnswer(f"Call {min(held)!r} of run {state.id!r} is already answered.")
    _check_calls({pending.call.id: pending for pending in pause.pending_tool_calls}, answers)
    approvals = answers_under(answers.approvals, "")
    rejections = answers_under(answers.rejections, "")
    edits = {d.tool_call_id: _edited(state, d) for d in approvals if d.input is not None}
    results = [_rejection(state, decision) for decision in rejections]
    inputs = []
    for output in answers_under(answers.tool_outputs, ""):
        call = edits.get(output.tool_call_id) or state.calls[output.tool_call_id]
        if call.wait_kind is INPUT:
            from turnwheel.features.inquiries import checked_input

            inputs.append(checked_input(call, output))
        else:
            results.append(result(call, output))
    settled = tuple(dict.fromkeys(id for id in answers.call_ids if "/" in id))
    forwarded = {}
    for parent in dict.fromkeys(id.partition("/")[0] for id in settled):
        from turnwheel.features.sub_agents import forward

        forwarded[parent] = forward(state, parent, answers)
    return Answered(
        approvals, rejections, tuple(results), None, forwarded, settled, answers.key, tuple(inputs)
    )


def _check_calls(pending: dict[str, PendingToolCall], answers: Answers) -> None:
    given: dict[str, list[Answer]] = {}
    for decision in answers.approvals:
        given.setdefault(decision.tool_call_id, []).append("approve")
    for decision in answers.rejections:
        given.setdefault(decision.tool_call_id, []).append("reject")
    for output in answers.tool_outputs:
        given.setdefault(output.tool_call_id, []).append("output")
    for id, (first, *more) in given.items():
        if id not in pending:
            raise InvalidAnswer(f"No call {id!r} is pending. Pending: {', '.join(pending)}.")
        kind = WAITS[pending[id].kind]
        if more and not (pending[id].needs_output and given[id] == ["approve", "output"]):
            raise InvalidAnswer(f"Call {id!r} is answered more than once.")
        if first not in kind.answers:
            raise InvalidAnswer(f"Call {id!r} {kind.misfit}.")
        if first == "approve" and kind.may_have_run and answers.pause_id is None:
            raise InvalidAnswer(
                f"Call {id!r} may already have run, so a second try must name its pause. "
                f"{NAME_THE_PAUSE}."
            )


def _edited(state: RunState, decision: ToolDecision) -> OpenCall:
    """The call after an edit, which must fit the schema that the model saw."""
    call = state.calls[decision.tool_call_id]
    arguments, specs = call.arguments.edited(decision.input), state.request.options.tools
    if call.child and call.tries and arguments is not call.arguments:
        raise InvalidAnswer(
            f"The task of {call.id!r} cannot be edited, because its sub-agent has begun it. "
            "Approve it as it is, or reject it with the new task as the reason."
        )
    schema = next((spec.parameters for spec in specs if spec.id == call.name), {})
    shape = Shape({**schema, "type": "object"}, f"Tool {call.name!r}")
    if problem := shape.mismatch(arguments.given):
        raise InvalidAnswer(f"The edited input of {decision.tool_call_id!r} is invalid: {problem}")
    return evolve(call, arguments=arguments)


def _rejection(state: RunState, decision: ToolDecision) -> Message:
    call, text = state.calls[decision.tool_call_id], "A person rejected this call"
    if call.may_have_run:
        text = (
            "This call was interrupted and may or may not have run. A person rejected a second try"
        )
    if decision.reason and decision.reason.strip():
        text += f": {decision.reason}"
    else:
        text += ". Do not try it again; tell the user that it was not approved."
    if call.child and call.may_have_run:  # The question says what its run is known to have done.
        text += f"\nThey had been told: {call.questions[0].reason}"
    return refusal(call, text, "unknown" if call.may_have_run else "rejected")


def answers_under(items: Sequence[_Answer], parent: str) -> tuple[_Answer, ...]:
    """The answers for the sub-agent behind call `parent`, or with "" for this run's own calls."""
    if not parent:
        return tuple(item for item in items if "/" not in item.tool_call_id)
    return tuple(
        evolve(item, tool_call_id=item.tool_call_id.partition("/")[2])
        for item in items
        if item.tool_call_id.startswith(f"{parent}/")
    )
