"""The events that each change gives rise to."""

from collections.abc import Callable, Iterator
from typing import Any

from turnwheel.kernel import changes
from turnwheel.kernel.results import pause_of
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import COMPLETED, AgentEvent, RunError
from turnwheel.records.values import copy_json

Described = tuple[str, dict[str, Any]]
# A snapshot has at most one event of its own, and one that says how the run came to rest.
POSITIONS_PER_SNAPSHOT = 2


def _driven(change: changes.Driven, state: RunState) -> Described:
    driving = state.driving
    return "run.started" if driving.drives == 1 else "run.resumed", {"model": driving.model}


def _requested(change: changes.Requested, state: RunState) -> Described:
    return "model.request.started", {
        "step_index": state.conversation.step_count,
        "model": state.request.options.model,
    }


def _replied(change: changes.Replied, state: RunState) -> Described:
    step = state.conversation.steps[-1]
    is_shown = not (change.error or change.review or change.feedback)
    return "model.response.completed", {
        "step_index": step.index,
        "attempts": step.model_attempts,
        "text": change.message.content if is_shown else "",
        "tool_calls": list(copy_json(step.tool_calls)),
        "finish_reason": step.finish_reason,
        "usage": copy_json(step.usage),
    }


def _answered(change: changes.Answered, state: RunState) -> Described | None:
    """Accepting a reviewed reply lets its text be shown."""
    if change.message or change.approvals or change.results or change.forwarded:
        return None
    conversation = state.conversation
    reply = next(each for each in reversed(conversation.messages) if each.role == "assistant")
    text = "" if reply.hidden else reply.content
    return "model.response.accepted", {"step_index": conversation.step_count - 1, "text": text}


def _cut(change: changes.ReplyCut, state: RunState) -> Described:
    return "model.response.cut", {"step_index": state.conversation.step_count, "text": change.text}


def _summary_requested(change: changes.SummaryRequested, state: RunState) -> Described:
    return "compaction.started", {"model": change.model, "through": change.through}


def _compacted(change: changes.Compacted, state: RunState) -> Described:
    details = {"through": change.through, "usage": copy_json(change.usage)}
    return "compaction.completed", {**details, **_error(change.error)}


def _retried(
    change: changes.Retried | changes.Overflowed | changes.FellBack, state: RunState
) -> Described:
    return "model.request.retrying", {
        "step_index": state.conversation.step_count,
        "attempt": state.request.attempts.failed,
        "delay": getattr(change, "delay", 0),
        **_error(change.error),
    }


def _started(change: changes.CallStarted, state: RunState) -> Described:
    call = state.calls[change.call_id].call
    return "tool.started", {**_call(state, call.id, call.name), "input": copy_json(call.input)}


def _finished(change: changes.CallFinished, state: RunState) -> Described:
    return "tool.completed", _result(state, change.result)


def _lost(change: changes.CallLost, state: RunState) -> Described:
    call = state.calls[change.call_id]
    return "tool.outcome_unknown", {**_call(state, call.id, call.name), "reason": change.reason}


def _refused(change: changes.CallRefused, state: RunState) -> Described:
    return "tool.refused", _result(state, change.result)


def _call(state: RunState, id: str | None, name: str | None) -> dict[str, Any]:
    return {"step_index": state.conversation.step_count - 1, "tool_call_id": id, "name": name}


def _result(state: RunState, result: Message) -> dict[str, Any]:
    call = _call(state, result.tool_call_id, result.name)
    return {**call, "output": result.content, "is_error": result.is_error}


def _error(error: RunError | None) -> dict[str, Any]:
    return {"error": copy_json(error)} if error else {}


_BY_TRIGGER: dict[str, Callable[[Any, RunState], Described | None]] = {
    "drive": _driven,
    "request": _requested,
    "reply": _replied,
    "cut_reply": _cut,
    "answer": _answered,
    "retry": _retried,
    "fall_back": _retried,
    "overflow": _retried,
    "request_summary": _summary_requested,
    "compact": _compacted,
    "start_call": _started,
    "finish_call": _finished,
    "lose_call": _lost,
    "refuse_call": _refused,
}


def _ending(state: RunState) -> Described | None:
    if pause := pause_of(state):
        return "run.paused", {
            "pause_id": pause.id,
            "kind": pause.kind,
            "reason": pause.reason,
            "waiting_messages": [message.content for message in pause.waiting_messages],
            "forked_from": copy_json(pause.forked_from),
            "due_at_ms": pause.due_at_ms,
        }
    if state.status is COMPLETED:
        return "run.completed", {"output": copy_json(state.output)}
    if stop := state.stop:
        details = {"reason": stop.reason, **_error(stop.error)}
        return "run.failed" if stop.error else "run.stopped", details
    return None


def event(
    state: RunState, at: int, event_type: str, details: dict[str, Any], position: int | None = None
) -> AgentEvent:
    return AgentEvent(event_type, state.id, state.origin.agent_id, at, details, state.seq, position)


def events_of(change: changes.Change, state: RunState) -> Iterator[AgentEvent]:
    """The events of a change that was just applied."""
    describe = _BY_TRIGGER.get(change.trigger)
    if describe and (described := describe(change, state)):
        yield event(state, change.at, *described, state.seq * POSITIONS_PER_SNAPSHOT)


def ending_of(state: RunState) -> Iterator[AgentEvent]:
    """The event that says how a run came to rest, if it has."""
    if ending := _ending(state):
        yield event(state, state.updated_at_ms, *ending, state.seq * POSITIONS_PER_SNAPSHOT + 1)
