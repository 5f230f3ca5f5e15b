"""A run's state as users, clients and stores see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar, cast

from turnwheel.definition.contexts import Prefix, Selection
from turnwheel.kernel.changes import Change, Described, error_details
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import INTERRUPTED, REVIEW, WAITS, Asked, Wait, WaitKind
from turnwheel.records.model import Message, ModelRequest, ToolCall
from turnwheel.records.packed import PackedLog
from turnwheel.records.runs import (
    AWAITING_TOOLS,
    COMPLETED,
    PAUSED,
    AgentEvent,
    HumanPause,
    PauseKind,
    PendingToolCall,
    RunRecord,
    RunResult,
)
from turnwheel.records.store import RunSummary
from turnwheel.records.values import copy_json

T = TypeVar("T")
# A question stays open while the run's other calls are under way.
MAY_ASK = (PAUSED, AWAITING_TOOLS)

# A snapshot has at most one event of its own, and one that says how the run came to rest.
POSITIONS_PER_SNAPSHOT = 2


def as_sent(state: RunState, attachments_from: int | None = None) -> Sequence[Message]:
    """The conversation, less what requests leave out of its messages."""
    conversation = state.conversation
    start = attachments_from or conversation.attachments_from
    if not (start or conversation.refused or conversation.too_long):
        return conversation.messages
    from turnwheel.features.attachments import Sendable

    return Sendable(conversation, start)


def request_of(state: RunState) -> ModelRequest:
    """The latest model request."""
    request, options = state.request, state.request.options
    if asked := request.summarising:
        from turnwheel.features.compaction import transcript

        return ModelRequest(
            state.origin.agent_id,
            asked.model,
            asked.instructions,
            [Message.user(transcript(state, asked))],
            context=state.context,
        )
    return ModelRequest(
        state.origin.agent_id,
        options.model,
        options.instructions,
        Prefix(as_sent(state), request.made_at.message_count)
        if request.view is None
        else Selection(as_sent(state), request.view),
        options.tools,
        request.made_at.context,
        options.settings,
        options.output_schema or None,
        _cache_key(options.instructions),
    )


@lru_cache(maxsize=64)
def _cache_key(instructions: str) -> str:
    return sha256(instructions.encode()).hexdigest()[:32]


def pause_of(state: RunState) -> HumanPause | None:
    if state.status is not PAUSED or state.pause_id is None:
        return None
    fork, waiting = state.origin.forked_from, tuple(state.conversation.waiting_from_user)
    pending = tuple(state.questions)
    kind: PauseKind
    if state.review:
        reason, payload = state.review.request.reason, state.review.request.payload
        kind, pending = "human_review", ()
    else:
        calls = [{"call": copy_json(p.call), "kind": p.kind, "reason": p.reason} for p in pending]
        kind, payload = pause_kind(WAITS[each.kind] for each in pending), {"tool_calls": calls}
        reason = "The run sleeps" if kind == "timer" else "Pending tool calls require input"
    return HumanPause(
        state.pause_id, reason, payload, kind, pending, waiting, fork, state.due_at_ms
    )


def pause_kind(kinds: Iterable[WaitKind]) -> PauseKind:
    """What a pause is called, given the kinds of its waits."""
    present = set(kinds)
    present = {kind for kind in present if kind.is_for_a_person} or present
    if INTERRUPTED in present:
        return "interrupted"
    return present.pop().pause_kind if len(present) == 1 else "tool_input"


def waits_of(state: RunState) -> list[Wait]:
    """All that the run waits for, its sub-agents' questions and timers included."""
    if review := state.review:
        request, reply = review.request, state.conversation.messages[-1]
        reason, payload = request.reason, request.payload
        return [
            Wait(REVIEW, reason, payload, review.due_at_ms, None, reply, asked=state.latest_pause)
        ]
    calls = state.calls.values()
    return [wait_of(each, call.when_asked(each)) for call in calls for each in call.questions]


def asks_a_person(state: RunState) -> bool:
    """Whether a person can answer something on this run. A sub-agent asks through its root."""
    if state.latest_pause is None or state.origin.is_sub_agent or state.is_cancelling:
        return False
    waits = waits_of(state) if state.status in MAY_ASK else ()
    return any(wait.asked and wait.kind.is_for_a_person for wait in waits)


def wait_of(pending: PendingToolCall, asked: Asked | None = None) -> Wait:
    call, kind, reply = pending.call, WAITS[pending.kind], None
    # A parent holds its sub-agent's review as a call, whose id ends in that of the pause.
    if call.name == REVIEW.pause_kind and "/pause_" in call.id:
        calls = [ToolCall(**each) for each in call.input["tool_calls"]]
        kind, reply = REVIEW, Message.assistant(call.input["text"], calls)
    return Wait(
        kind,
        pending.reason,
        pending.payload,
        pending.due_at_ms,
        call,
        reply,
        pending.needs_output,
        asked,
        pending.made_by,
    )


def event(
    state: RunState, at: int, event_type: str, details: dict[str, Any], position: int | None = None
) -> AgentEvent:
    return AgentEvent(event_type, state.id, state.origin.agent_id, at, details, state.seq, position)


def events_of(change: Change, state: RunState) -> Iterator[AgentEvent]:
    """The events of a change that was just applied."""
    if described := change.event(state):
        yield event(state, change.at, *described, state.seq * POSITIONS_PER_SNAPSHOT)


def ending_of(state: RunState) -> Iterator[AgentEvent]:
    """The event that says how a run came to rest, if it has."""
    if ending := _ending(state):
        yield event(state, state.updated_at_ms, *ending, state.seq * POSITIONS_PER_SNAPSHOT + 1)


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
        details = {"reason": stop.reason, **error_details(stop.error)}
        return "run.failed" if stop.error else "run.stopped", details
    return None


def record_of(state: RunState) -> RunRecord:
    origin, driving, stop = state.origin, state.driving, state.stop
    return RunRecord(
        id=state.id,
        agent_id=origin.agent_id,
        model=driving.model,
        max_steps=driving.max_steps,
        status=state.status,
        input=copy_json(origin.input),
        context=copy_json(state.context),
        step_count=state.conversation.step_count,
        pause=pause_of(state),
        stop_reason=stop.reason if stop else None,
        created_at_ms=origin.created_at_ms,
        updated_at_ms=state.updated_at_ms,
        labels=dict(origin.labels),
        error=stop.error if stop else None,
        version=driving.version,
        parent_id=origin.parent_id,
        forked_from=origin.forked_from,
        due_at_ms=state.due_at_ms,
    )


def _as_it_stands(log: Sequence[T]) -> list[T]:
    """A `RunResult` makes a list of a packed log when that is first read."""
    return cast("list[T]", log.copy()) if isinstance(log, PackedLog) else list(log)


def result_of(state: RunState, typed: Callable[[Any], Any] = copy_json) -> RunResult[Any]:
    """`typed` makes the caller's output from the stored JSON."""
    conversation = state.conversation
    return RunResult(
        run=record_of(state),
        steps=_as_it_stands(conversation.steps),
        output=typed(state.output) if state.status is COMPLETED else None,
        messages=_as_it_stands(conversation.messages),
        usage=state.spending.usage,
        seq=state.seq,
        waiting_messages=conversation.waiting_from_user,
        background=[each.run_id for id, each in state.background.items() if id not in state.calls],
    )


def summary_of(state: RunState) -> RunSummary:
    """The index fields. A fork counts only what it spent itself, so that totals add up."""
    origin, has_work = state.origin, state.has_work
    usage = (state.spending - origin.inherited if origin.inherited else state.spending).usage
    is_root = not origin.is_sub_agent
    return RunSummary(
        state.id,
        origin.agent_id,
        state.status,
        state.seq,
        origin.created_at_ms,
        state.updated_at_ms,
        is_root and has_work,
        state.conversation.step_count,
        usage.total_tokens,
        usage.cost,
        origin.labels,
        origin.parent_id,
        origin.forked_from.run_id if origin.forked_from else None,
        state.due_at_ms if is_root and not has_work else None,
    )
