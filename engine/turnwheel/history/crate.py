"""Rebuilds a history from a `RunResult` that the Rust crate `phaseo-agent` 0.1 serialized."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, Literal

import msgspec
from attrs import evolve, frozen

from turnwheel.errors import IllegalTransition, InvalidValue
from turnwheel.features.old_formats import stop_from_reason
from turnwheel.kernel import changes
from turnwheel.kernel.changes import Change
from turnwheel.kernel.codec import converter, encode
from turnwheel.kernel.state import Overrides, RunState, Stop
from turnwheel.records.model import Message, ModelResponse, UsageSummary
from turnwheel.records.runs import HumanReviewRequest, PendingToolCall, RunError, RunStatus, RunStep

_STATUSES = {"waiting_for_human": "paused", "stopped": "failed", "completed": "completed"}
_LOST_ATTEMPT = RunError("model_error", "phaseo-agent did not record this error.", retryable=True)
_MAX_ATTEMPTS = 1000


@frozen
class _Pause:
    reason: str
    kind: str
    payload: Any = None
    pending_tool_calls: tuple[PendingToolCall, ...] = ()


@frozen
class _Run:
    id: str
    agent_id: str
    model: str
    max_steps: int
    status: Literal["waiting_for_human", "stopped", "completed"]
    input: Any
    step_count: int
    created_at_ms: int
    updated_at_ms: int
    context: Any = None
    pause: _Pause | None = None
    stop_reason: str | None = None


@frozen
class _Result:
    run: _Run
    steps: list[RunStep]
    messages: list[Message]
    usage: UsageSummary


def from_crate(document: dict[str, Any]) -> Mapping[str, Sequence[bytes]]:
    try:
        result = msgspec.convert(document, _Result)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"The file is not a RunResult of phaseo-agent: {error}.") from None
    run, state = result.run, RunState(result.run.id)
    snapshots: list[bytes] = []
    replies = sum(message.role == "assistant" for message in result.messages)
    if not (result.messages and replies == len(result.steps) == run.step_count):
        raise _inconsistent(
            f"{replies} replies, {len(result.steps)} steps, step_count {run.step_count}"
        )
    try:
        for change in _changes(result):
            change.at = run.updated_at_ms if snapshots else run.created_at_ms
            change.advance(state)
            change.seq, change.status = state.seq, state.status
            snapshots.append(encode(change))
    except (IllegalTransition, KeyError):
        raise _inconsistent("its calls, results and pending calls do not pair up") from None
    if state.status != _STATUSES[run.status] or (
        state.status is RunStatus.PAUSED and state.has_work
    ):
        raise _inconsistent(f"its messages and pause do not lead to the status {run.status}")
    if evolve(state.spending.usage, cost=None) != evolve(result.usage, cost=None):
        raise _inconsistent("its usage is not the sum of its steps")
    return {run.id: snapshots}


def _inconsistent(cause: str) -> InvalidValue:
    return InvalidValue(f"The phaseo-agent RunResult is inconsistent: {cause}.")


def _changes(result: _Result) -> Iterator[Change]:
    run, steps = result.run, iter(result.steps)
    first, *rest = result.messages
    yield changes.Created(
        run.agent_id,
        sha256(f"{run.id}/{run.created_at_ms}".encode()).hexdigest()[:24],
        run.model,
        run.max_steps,
        first,
        () if run.input == first.content else (run.input,),
        run.context,
        overrides=Overrides(run.model, run.max_steps),
    )
    for message in rest:
        if message.role == "assistant":
            yield from _step(run, next(steps), message, is_last=message is rest[-1])
        else:
            yield (changes.CallFinished if message.role == "tool" else changes.Received)(message)
    if run.pause and run.pause.pending_tool_calls:
        asked = [call for message in rest for call in message.tool_calls]
        for pending in run.pause.pending_tool_calls:
            if pending.call not in asked or "/" in pending.call.id:
                raise _inconsistent(f"pending call {pending.call.id!r} is not one of the model's")
            yield changes.CallHeld(pending)
        yield changes.Paused()
    if run.status == "stopped":
        yield changes.Stopped(
            converter.structure(stop_from_reason(run.stop_reason or "stopped"), Stop)
        )


def _step(run: _Run, step: RunStep, message: Message, is_last: bool) -> Iterator[Change]:
    if step.model_attempts > _MAX_ATTEMPTS:
        raise _inconsistent(f"step {step.index} has over {_MAX_ATTEMPTS} attempts")
    yield changes.Requested(run.model)
    for _ in range(step.model_attempts - 1):
        yield changes.Retried(_LOST_ATTEMPT, 0)
    response = ModelResponse(
        message, step.usage, step.request_id, step.provider, step.model, step.finish_reason
    )
    review = None
    if is_last and run.pause and run.pause.kind == "human_review":
        review = HumanReviewRequest(run.pause.reason, run.pause.payload)
    yield changes.Replied(response, final=is_last and not message.tool_calls, review=review)
