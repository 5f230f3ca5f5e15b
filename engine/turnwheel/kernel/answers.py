"""Checks a set of answers against a pause, as a whole, and turns it into one change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from attrs import evolve

from turnwheel.errors import InvalidAnswer, RunConflict
from turnwheel.kernel.changes import Answered, ended_key
from turnwheel.kernel.results import pause_of
from turnwheel.kernel.state import Answers, OpenCall, RunState, SuppliedOutput
from turnwheel.kernel.timers import wake
from turnwheel.kernel.tool_results import close_unstarted, refusal, result
from turnwheel.kernel.waits import WAITS, Answer
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.runs import ACTIVE, HumanPause, PendingToolCall, ToolDecision
from turnwheel.records.values import copy_json
from turnwheel.schema.json_schema import Shape

_Answer = TypeVar("_Answer", ToolDecision, SuppliedOutput)
_NAME_IT = "Pass the paused RunResult, or pause_id="


def check_in_time(state: RunState, answers: Answers, now_ms: int) -> None:
    """Refuse an answer that comes after its deadline, whether or not a worker has come by."""
    woken = wake(state, now_ms)
    review_id = answers.pause_id or state.pause_id or ""
    # A fork's new sub-agent may ask under an id that ended in the original's.
    asked = {question.call.id for question in state.questions}
    for id in [review_id] if answers.for_review else _ids(answers):
        ended_earlier = id not in asked and ended_key(id) in state.conversation.keys
        if ended_earlier or (woken and id in woken.ended):
            raise InvalidAnswer(
                f"The time for {id!r} of run {state.id!r} has passed, so it takes no answer."
            )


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
    if answers.pause_id not in (None, pause.id):
        raise InvalidAnswer(
            f"These answers are for another pause ({answers.pause_id}). Run {state.id!r} now waits "
            f"on {pause.id}: read it again and answer that."
        )
    return pause


def answer(state: RunState, answers: Answers) -> Answered:
    """The change that `answers` make. Raises `InvalidAnswer` if any of them does not fit."""
    pause = _open_pause(state, answers)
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
        call = edits.get(output.tool_call_id) or state.calls[output.tool_call_id]
        results.append(result(call, output))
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
    if answers.pause_id is None and text == state.conversation.last_human_input:
        raise InvalidAnswer(
            f"This input already answered an earlier review. To give it again: {_NAME_IT}."
        )
    results = close_unstarted(
        state, "a person reviewed this response and replied instead", "rejected"
    )
    return Answered(results=results, message=Message.user(text), key=answers.key)


def _ids(answers: Answers) -> list[str]:
    groups = (answers.approvals, answers.rejections, answers.tool_outputs)
    return [item.tool_call_id for group in groups for item in group]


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
                f"{_NAME_IT}."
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
    return refusal(call, text, "unknown" if call.may_have_run else "rejected")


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
        if decision.tool_call_id == child.pause_id:  # `surface` showed a review as this call.
            (review,) = state.calls[parent].questions
            if approvals and decision.input not in (None, review.call.input):
                raise InvalidAnswer(
                    f"The response under review in {review.call.id!r} cannot be edited. "
                    "Approve it as it is, or reject it with your changes as the reason."
                )
            text = decision.reason or "A person rejected this response."
            return evolve(named, accept=True) if approvals else evolve(named, human_input=text)
    outputs = _under(answers.tool_outputs, parent)
    return evolve(named, approvals=approvals, rejections=rejections, tool_outputs=outputs)


def surface(call_id: str, child: RunState) -> tuple[PendingToolCall, ...]:
    """A child's questions under its parent's call. A review becomes a call to approve or reject."""
    pending = child.questions
    if (review := child.review) and child.pause_id:
        reply, asked = child.conversation.messages[-1], review.request
        shown = {"text": reply.content, "tool_calls": [*map(copy_json, reply.tool_calls)]}
        call = ToolCall(child.pause_id, "human_review", shown)
        pending = [
            PendingToolCall(call, "approval", asked.reason, asked.payload, False, review.due_at_ms)
        ]
    return tuple(evolve(p, call=evolve(p.call, id=f"{call_id}/{p.call.id}")) for p in pending)
