"""Checks a set of answers against a pause, as a whole, and turns it into one change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from attrs import evolve

from turnwheel.core.changes import Answered
from turnwheel.core.results import close_unstarted, refusal_of, result_of
from turnwheel.core.state import Answers, RunState
from turnwheel.definition.schemas import Shape
from turnwheel.errors import InvalidAnswer, InvalidValue, RunConflict
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.runs import (
    ACTIVE,
    HumanPause,
    PendingToolCall,
    RunResult,
    ToolDecision,
    ToolOutput,
)
from turnwheel.records.values import to_json, to_text

Decisions = Iterable[str | ToolDecision]
_Answer = TypeVar("_Answer", ToolDecision, ToolOutput)
_NAME_IT = "Pass the paused RunResult, or pause_id="


def gather(
    run: object,
    human_input: str | None,
    accept: bool,
    approvals: Decisions,
    rejections: Decisions,
    tool_outputs: Iterable[ToolOutput],
    pause_id: str | None,
) -> Answers:
    """A caller's arguments as plain data. A `RunResult` names the pause that it shows."""
    if human_input is not None and not (isinstance(human_input, str) and human_input.strip()):
        raise InvalidAnswer("human_input must be text that is not blank.")
    if not isinstance(accept, bool):
        raise InvalidAnswer(f"accept must be True or False, not {accept!r}.")
    if pause_id is None and isinstance(run, RunResult):
        pause_id = run.run.pause.id if run.run.pause else f"none at snapshot {run.seq}"
    try:
        return Answers(
            tuple(map(_decision, _listed(approvals, "approvals"))),
            tuple(map(_decision, _listed(rejections, "rejections"))),
            gather_outputs(tool_outputs),
            human_input and to_text(human_input, "human_input"),
            accept,
            pause_id,
        )
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def gather_outputs(tool_outputs: Iterable[ToolOutput]) -> tuple[ToolOutput, ...]:
    try:
        return tuple(map(_output, _listed(tool_outputs, "tool_outputs")))
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def _listed(items: Iterable[Any], name: str) -> Iterable[Any]:
    if isinstance(items, str | dict) or not isinstance(items, Iterable):
        raise InvalidAnswer(f"{name} must be a list, not {type(items).__name__}.")
    return items


def _decision(item: object) -> ToolDecision:
    if isinstance(item, str):
        return ToolDecision(item)
    if not isinstance(item, ToolDecision) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"A decision is a call's id or a ToolDecision(id), not {item!r:.80}.")
    if not isinstance(item.reason, str | None) or not isinstance(item.by, str | None):
        raise InvalidAnswer(
            "A ToolDecision's reason and by must be text. Edited arguments go in input=, and a "
            "refusal in rejections=."
        )
    reason, by = (None if x is None else to_text(x, "A decision") for x in (item.reason, item.by))
    return ToolDecision(item.tool_call_id, reason, to_json(item.input, "An edited input"), by)


def _output(item: object) -> ToolOutput:
    if not isinstance(item, ToolOutput) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"An output is a ToolOutput(tool_call_id, output), not {item!r:.80}.")
    return ToolOutput(item.tool_call_id, to_json(item.output, "A tool output"))


def open_pause(state: RunState, answers: Answers) -> HumanPause:
    """The pause that `answers` are for."""
    pause = state.pause()
    if pause is None:
        if state.status in ACTIVE:
            raise RunConflict(
                f"Run {state.id!r} is {state.status}, not paused: another caller has moved it on. "
                "If its owner died, continue it with no answers, or call recover()."
            )
        raise InvalidAnswer(f"Run {state.id!r} is {state.status}, so it waits for no answer.")
    if answers.pause_id not in (None, pause.id):
        raise InvalidAnswer(
            f"These answers are for another pause ({answers.pause_id}). Run {state.id!r} now waits "
            f"on {pause.id}: read it again and answer that."
        )
    return pause


def answer(state: RunState, answers: Answers) -> Answered:
    """The change that `answers` make. Raises `InvalidAnswer` if any of them does not fit."""
    pause = open_pause(state, answers)
    if state.review:
        return _answer_review(state, answers)
    if answers.for_review:
        raise InvalidAnswer(
            f"Run {state.id!r} waits on tool calls, not on a review. "
            "Pass approvals, rejections or tool_outputs."
        )
    _check_calls({pending.call.id: pending for pending in pause.pending_tool_calls}, answers)
    approvals, rejections = _under(answers.approvals, ""), _under(answers.rejections, "")
    edits = {d.tool_call_id: _edited(state, d) for d in approvals if d.input is not None}
    results = [_rejection(state, decision) for decision in rejections]
    for output in _under(answers.tool_outputs, ""):
        open_call = state.calls[output.tool_call_id]
        call = edits.get(output.tool_call_id, open_call.call)
        results.append(result_of(evolve(open_call, call=call), output.output))
    settled = tuple(dict.fromkeys(id for id in _ids(answers) if "/" in id))
    parents = dict.fromkeys(id.partition("/")[0] for id in settled)
    forwarded = {parent: _forward(state, parent, answers) for parent in parents}
    return Answered(approvals, rejections, tuple(results), None, forwarded, settled, answers.key)


def _answer_review(state: RunState, answers: Answers) -> Answered:
    text = answers.human_input
    if _ids(answers) or answers.accept == (text is not None):
        raise InvalidAnswer(
            f"Run {state.id!r} waits on a review. Pass either human_input or accept=True."
        )
    if text is None:
        if answers.pause_id is None:
            raise InvalidAnswer(f"accept=True must name the pause that it accepts. {_NAME_IT}.")
        return Answered(key=answers.key)
    if answers.pause_id is None and text == state.last_human_input:
        raise InvalidAnswer(
            f"This input already answered an earlier review. To give it again: {_NAME_IT}."
        )
    results = close_unstarted(state, "a person reviewed this response and replied instead")
    return Answered(results=results, message=Message.user(text), key=answers.key)


def _ids(answers: Answers) -> list[str]:
    groups = (answers.approvals, answers.rejections, answers.tool_outputs)
    return [item.tool_call_id for group in groups for item in group]


def _check_calls(pending: dict[str, PendingToolCall], answers: Answers) -> None:
    approved = {decision.tool_call_id for decision in answers.approvals}
    supplied = {output.tool_call_id for output in answers.tool_outputs}
    for id, count in Counter(_ids(answers)).items():
        if id not in pending:
            raise InvalidAnswer(f"No call {id!r} is pending. Pending: {', '.join(pending)}.")
        kind = pending[id].kind
        both = pending[id].needs_output and id in approved and id in supplied
        for wrong, problem in (
            (count > 1 + both, "is answered more than once"),
            (kind == "approval" and id in supplied and not both, "needs a decision, not an output"),
            (kind == "external_output" and id in approved, "needs an output, not an approval"),
            (
                kind == "interrupted" and id in approved and answers.pause_id is None,
                f"may already have run, so a second try must name its pause. {_NAME_IT}",
            ),
        ):
            if wrong:
                raise InvalidAnswer(f"Call {id!r} {problem}.")


def _edited(state: RunState, decision: ToolDecision) -> ToolCall:
    call = state.calls[decision.tool_call_id].call
    schema = next((spec.parameters for spec in state.setup.tools if spec.id == call.name), {})
    check_edit(Shape({**schema, "type": "object"}, f"Tool {call.name!r}"), decision)
    return evolve(call, input=decision.input)


def check_edit(shape: Shape, decision: ToolDecision) -> None:
    if problem := shape.problem(decision.input):
        raise InvalidAnswer(f"The edited input of {decision.tool_call_id!r} is invalid: {problem}")


def _rejection(state: RunState, decision: ToolDecision) -> Message:
    open_call = state.calls[decision.tool_call_id]
    text = (
        "This call was interrupted and may or may not have run. A person rejected a second try"
        if open_call.started
        else "A person rejected this call"
    )
    return refusal_of(
        open_call.call, f"{text}: {decision.reason}" if decision.reason else f"{text}."
    )


def _under(items: Sequence[_Answer], parent: str) -> tuple[_Answer, ...]:
    """The answers for the sub-agent behind call `parent`, or with "" for this run's own calls."""
    if not parent:
        return tuple(item for item in items if "/" not in item.tool_call_id)
    return tuple(
        evolve(item, tool_call_id=item.tool_call_id.partition("/")[2])
        for item in items
        if item.tool_call_id.startswith(f"{parent}/")
    )


def _forward(state: RunState, parent: str, answers: Answers) -> Answers:
    child = state.calls[parent].child
    assert child
    approvals, rejections = _under(answers.approvals, parent), _under(answers.rejections, parent)
    named = Answers(pause_id=child.pause_id, key=f"answer {state.seq}")
    for decision in (*approvals, *rejections):
        if decision.tool_call_id == child.pause_id:  # see `surface`
            text = decision.reason or "A person rejected this response."
            return evolve(named, accept=True) if approvals else evolve(named, human_input=text)
    outputs = _under(answers.tool_outputs, parent)
    return evolve(named, approvals=approvals, rejections=rejections, tool_outputs=outputs)


def surface(call_id: str, child: RunState) -> tuple[PendingToolCall, ...]:
    """A child's questions under its parent's call. A review becomes a call to approve or reject."""
    pending = child.pending
    if child.review and child.pause_id:
        reply = child.messages[-1]
        shown = to_json({"text": reply.content, "tool_calls": reply.tool_calls}, "The response")
        call = ToolCall(child.pause_id, "human_review", shown)
        pending = (PendingToolCall(call, "approval", child.review.reason, child.review.payload),)
    return tuple(evolve(p, call=evolve(p.call, id=f"{call_id}/{p.call.id}")) for p in pending)
