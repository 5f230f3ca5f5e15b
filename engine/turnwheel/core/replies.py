"""Decides what a model's reply, or its failure, means for the run."""

from __future__ import annotations

import re

import msgspec
from attrs import evolve

from turnwheel.core.changes import FellBack, GaveUp, Replied, Retried
from turnwheel.core.hooks import Hooks
from turnwheel.core.limits import cost_unknown
from turnwheel.core.state import RunState
from turnwheel.definition.contexts import History, HumanReviewContext, copy_message
from turnwheel.definition.schemas import Shape
from turnwheel.errors import AgentError, ModelError
from turnwheel.records.model import Message, ModelResponse
from turnwheel.records.runs import HumanReviewRequest, RunError
from turnwheel.records.values import to_json

MAX_RETRY_AFTER = 120
_CODE_FENCE = re.compile(r"\A\s*```\w*\n(.*)```\s*\Z", re.DOTALL)
_REFUSED = RunError("refusal", "The model refused to answer.")
_TRUNCATED = RunError("truncated", "The answer was cut off at the token limit. Raise max_tokens.")
_EMPTY = RunError("empty_reply", "The model's reply was empty.", retryable=True)


def judge(state: RunState, hooks: Hooks, response: ModelResponse) -> Replied:
    """The change that an admitted reply makes."""
    definition, message = hooks.definition, response.message
    if (budget := hooks.budget(state)) and response.usage.cost is None:
        if response.usage.total_tokens and (price := budget.prices.get(state.setup.model)):
            response = evolve(response, usage=evolve(response.usage, cost=price.of(response.usage)))
        elif budget.cost is not None:
            return Replied(response, error=cost_unknown(state.setup.model))
    if response.finish_reason in ("refusal", "content_filter"):
        said = f"{_REFUSED.message} {message.content[:500]}".strip()
        return Replied(response, error=evolve(_REFUSED, message=said))
    if message.tool_calls or response.finish_reason == "pause_turn":
        change = Replied(response)
    elif response.finish_reason == "length":
        return Replied(response, error=_TRUNCATED)
    elif not message.content.strip():
        return Replied(response, error=_EMPTY)
    elif definition.output_shape:
        last_try = state.invalid_outputs >= definition.output_retries
        change = _typed_answer(response, definition.output_shape, last_try)
    else:
        change = Replied(response, final=True)
    if definition.human_review and not change.error:
        change.review = _review(state, hooks, response)
    return change


def _typed_answer(response: ModelResponse, shape: Shape, last_try: bool) -> Replied:
    try:
        text = _CODE_FENCE.sub(r"\1", response.message.content)
        value = to_json(msgspec.json.decode(text), "It")
        problem = shape.problem(value)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    if problem is None:
        return Replied(response, final=True, output=(value,))
    if last_try:
        text = f"The model's answer does not fit output_type: {problem}"
        return Replied(response, error=RunError("invalid_output", text, retryable=True))
    schema = msgspec.json.encode(shape.schema).decode()
    feedback = f"That answer is invalid: {problem}\nReply with only JSON of this schema: {schema}"
    return Replied(response, feedback=Message.user(feedback))


def _review(state: RunState, hooks: Hooks, response: ModelResponse) -> HumanReviewRequest | None:
    assert hooks.definition.human_review
    context = HumanReviewContext(
        state.id,
        state.agent_id,
        state.step_count,
        state.context,
        History(state.messages, len(state.messages), response.message),
        evolve(response, message=copy_message(response.message)),
    )
    verdict = hooks.ask("The review callback", hooks.definition.human_review, context)
    return HumanReviewRequest("Review requested") if verdict is True else verdict or None


def as_data(hooks: Hooks, cause: Exception) -> RunError:
    text = hooks.describe(cause)
    if not isinstance(cause, ModelError):
        return RunError("model_error", text, retryable=not isinstance(cause, AgentError))
    return RunError(
        cause.kind, text, cause.status, cause.retryable, cause.request_id, cause.retry_after
    )


def after_failure(
    state: RunState, hooks: Hooks, error: RunError, jitter: float
) -> Retried | FellBack | GaveUp:
    """Retry, fall back or give up. `jitter` is a random number from 0 to 1."""
    definition, hint = hooks.definition, error.retry_after or 0.0
    if error.retryable and state.retries < definition.model_retries and hint <= MAX_RETRY_AFTER:
        delay = definition.retry_backoff
        if delay is None:
            delay = 0.0 if hint > 0 else min(0.5 * 2 ** min(state.retries, 4), 8) * (1 - jitter / 4)
        return Retried(error, round(max(hint, delay), 3))
    return FellBack(error) if state.fallbacks < len(definition.fallback_models) else GaveUp(error)
