"""Decides what a model request holds, and what its reply means for the run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from attrs import evolve

from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.tools import is_portable_name
from turnwheel.errors import InvalidValue, ModelError
from turnwheel.kernel.changes import Change, Replied, Requested, View
from turnwheel.kernel.plan import Deciding, Facts, follow_steps
from turnwheel.kernel.state import RunState
from turnwheel.records.model import (
    NO_USAGE,
    Citation,
    Message,
    ModelResponse,
    ToolCall,
    UsageSummary,
)
from turnwheel.records.runs import RunError
from turnwheel.records.values import MAX_CALLS_PER_TURN, clean_text, to_json, to_text

# No real reply comes near these, and millions of replies at them still add up to a number that
# every store can hold. A larger figure counts as the limit, so a budget still trips.
_MAX_TOKENS = 10**9
_MAX_DOLLARS = 1e6
_REFUSED = RunError("refusal", "The model refused to answer.")
_TRUNCATED = RunError("truncated", "The answer was cut off at the token limit. Raise max_tokens.")
_EMPTY = RunError("empty_reply", "The model's reply was empty.", retryable=True)


class RequestDraft:
    """The next request, while the plan's steps work on it. Each puts a value in a hook's place.

    `entries` is what the model is shown, unless that is the whole conversation.
    """

    def __init__(self, state: RunState, definition: AgentDefinition[Any]) -> None:
        self.model: Any = state.driving.overrides.model or definition.model
        self.instructions: Any = definition.instructions
        self.tools = definition.toolbox.specs if definition.toolbox else ()
        self.settings: Any = definition.settings
        self.output_schema = definition.output_shape.schema if definition.output_shape else {}
        self.entries: list[int | Message] | None = None
        self.attachments_from = state.conversation.attachments_from
        if state.attachments.first_seen:
            from turnwheel.features.attachments import first_to_keep_attachments

            self.attachments_from = first_to_keep_attachments(state)


def next_request(state: RunState, facts: Facts) -> Deciding[Change]:
    draft, steps = RequestDraft(state, facts.definition), facts.plan.before_request
    if steps and (instead := (yield from follow_steps(steps, state, facts, draft))):
        return instead  # type: ignore[no-any-return]
    if state.request.attempts.fallbacks:
        draft.model = after_fallbacks(state, facts, draft.model)
    choice = draft.settings.tool_choice
    if choice not in (None, "auto", "none") and not _may_force(state, choice):
        draft.settings = evolve(draft.settings, tool_choice=None)
    change = Requested.between(state.request.options, draft)
    if draft.entries is not None:
        change.view = View.of(draft.entries, state.request.view or [])
    if draft.attachments_from != state.conversation.attachments_from:
        change.attachments_from = draft.attachments_from
    return change


def _may_force(state: RunState, choice: str) -> bool:
    """A call is forced once in a turn, so that the model can answer, and only in a user's turn."""
    messages, turn = state.conversation.messages, state.conversation.turn
    if choice in turn.tools or (choice == "required" and turn.tools):
        return False
    return any(not messages[index].background for index in turn.requests)


def after_fallbacks(state: RunState, facts: Facts, model: str) -> str:
    models = (model, *facts.definition.fallback_models)
    return models[min(state.request.attempts.fallbacks, len(models) - 1)]


def unpaired(messages: Sequence[Message]) -> str | None:
    """What breaks the rule that each call is followed by exactly one result."""
    unanswered: set[str | None] = set()
    for message in (*messages, Message("user")):
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                return f"result {message.tool_call_id!r} has no call"
            unanswered.remove(message.tool_call_id)
        elif unanswered:
            return f"call {unanswered.pop()!r} has no result"
        else:
            unanswered = {call.id for call in message.tool_calls}
    return None


def admit(response: ModelResponse, used_ids: Collection[str], nonce: str) -> ModelResponse:
    """The reply as the run keeps it: within the limits and the value rule, with unique call ids."""
    try:
        message, opaque = response.message, response.message.provider_data
        if len(message.tool_calls) > MAX_CALLS_PER_TURN:
            count = len(message.tool_calls)
            raise InvalidValue(f"The reply has {count} calls; the limit is {MAX_CALLS_PER_TURN}.")
        calls: dict[str, ToolCall] = {}
        for call in message.tool_calls:
            id = call.id
            if not id or not is_portable_name(id) or id in used_ids or id in calls:
                id = f"call_{nonce[:8]}_{len(used_ids) + len(calls)}"
                while id in used_ids or id in calls:
                    id += "_"
            calls[id] = ToolCall(id, clean_text(call.name), _arguments(call.input))
        content = to_text(message.content, "The reply") if message.content else ""
        opaque = opaque and evolve(opaque, data=to_json(opaque.data, "The reply's provider data"))
        return ModelResponse(
            Message(
                "assistant",
                content,
                tuple(calls.values()),
                provider_data=opaque,
                citations=message.citations and _citations(message.citations),
                narration=to_text(message.narration, "The reply") if message.narration else "",
                reasoning=to_text(message.reasoning, "The reply") if message.reasoning else "",
            ),
            _usage(response.usage),
            response.request_id and clean_text(str(response.request_id)),
            response.provider and clean_text(response.provider),
            response.model and clean_text(response.model),
            response.finish_reason and clean_text(response.finish_reason),
            response.response_id and clean_text(str(response.response_id)),
        )
    except InvalidValue as error:
        raise ModelError(error.message, kind="reply_too_large", retryable=False) from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        problem = f"The client did not return a well-formed ModelResponse: {error}"
        raise ModelError(problem, kind="bad_reply", retryable=False) from error


def _arguments(input: Any) -> Any:
    if isinstance(input, str):
        input = ToolCall.parse("", "", input).input
    try:
        return to_json({} if input is None else input, "They")
    except InvalidValue as error:
        return error.message  # This is not an object, so the call is refused with it as the reason.


def _citations(citations: Sequence[Citation]) -> list[Citation]:
    rows = []
    for cited in citations:
        texts = (text and str(text) for text in (cited.url, cited.title, cited.quote))
        rows.append([*texts, *(at and _count(at) for at in (cited.start, cited.end))])
    return [Citation(*row) for row in to_json(rows, "The reply's list of citations")]


def _usage(usage: UsageSummary | None) -> UsageSummary:
    if usage is None or usage is NO_USAGE:
        return NO_USAGE
    read, written = _count(usage.input_tokens), _count(usage.output_tokens)
    cost = None
    if usage.cost is not None and float(usage.cost) >= 0:  # NaN fails this test too
        cost = min(float(usage.cost), _MAX_DOLLARS)
    return UsageSummary(
        read,
        written,
        _count(usage.cached_tokens),
        _count(usage.total_tokens) or read + written,
        cost,
        _count(usage.cache_write_tokens),
        _count(usage.reasoning_tokens),
        cost is not None and bool(usage.estimated),
    )


def _count(reported: Any) -> int:
    number = float(reported) if isinstance(reported, str) else reported
    return int(min(number, _MAX_TOKENS)) if number > 0 else 0


def judge(state: RunState, facts: Facts, response: ModelResponse) -> Deciding[Change]:
    """The change that an admitted reply makes."""
    if response.message.reasoning and facts.definition.holds_text:  # No check will see it.
        response = evolve(response, message=evolve(response.message, reasoning=""))
    change, plan = Replied(response), facts.plan
    message, reason = response.message, response.finish_reason
    if plan.on_response:
        yield from follow_steps(plan.on_response, state, facts, change)
    if reason in ("refusal", "content_filter") and not change.error:
        said = "" if facts.definition.holds_text else message.content[:500]
        change.error = evolve(_REFUSED, message=f"{_REFUSED.message} {said}".strip())
    if state.request.summarising:
        from turnwheel.features.compaction import judge_summary

        return judge_summary(state, change)
    if not (change.error or message.tool_calls or reason == "pause_turn"):
        if reason == "length":
            change.error = _TRUNCATED
        elif not message.content.strip():
            change.error = _EMPTY
        else:
            change.final = True
    for step in plan.after_reply:
        if not change.error:
            yield from follow_steps([step], state, facts, change)
    return change
