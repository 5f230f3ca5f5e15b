"""Decides what a model's reply, or its failure, means for the run."""

from __future__ import annotations

import re

import msgspec
from attrs import evolve

from turnwheel.definition.contexts import History, HumanReviewContext, copy_message
from turnwheel.errors import ConfigError, InvalidValue, ModelError
from turnwheel.features.guards import check_output
from turnwheel.kernel.changes import Compacted, FellBack, GaveUp, Overflowed, Replied, Retried
from turnwheel.kernel.compaction import after_overflow
from turnwheel.kernel.limits import cost_unknown
from turnwheel.kernel.plan import Deciding, Facts
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message, ModelResponse
from turnwheel.records.runs import HumanReviewRequest, Price, RunError
from turnwheel.records.values import to_json
from turnwheel.schema.json_schema import Shape

MAX_RETRY_AFTER = 120
_CODE_FENCE = re.compile(r"\A\s*```\w*\n(.*)```\s*\Z", re.DOTALL)
_REFUSED = RunError("refusal", "The model refused to answer.")
_TRUNCATED = RunError("truncated", "The answer was cut off at the token limit. Raise max_tokens.")
_EMPTY = RunError("empty_reply", "The model's reply was empty.", retryable=True)


def judge(state: RunState, facts: Facts, response: ModelResponse) -> Deciding[Replied]:
    """The change that an admitted reply makes."""
    definition, message = facts.definition, response.message
    response, error = _usable(state, facts, response)
    if error:
        return Replied(response, error=error)
    if message.tool_calls or response.finish_reason == "pause_turn":
        change = Replied(response)
    elif response.finish_reason == "length":
        return Replied(response, error=_TRUNCATED)
    elif not message.content.strip():
        return Replied(response, error=_EMPTY)
    elif definition.output_shape:
        change = _typed_answer(state, facts, response, definition.output_shape)
    else:
        change = Replied(response, final=True)
    if definition.check_output and change.final:
        change = yield from check_output(state, facts, change)
    if definition.human_review and not change.error:
        change.review = yield from _review(state, facts, evolve(response, message=change.message))
    return change


def judge_summary(state: RunState, facts: Facts, response: ModelResponse) -> Compacted:
    """The change that the reply to a request for a summary makes."""
    assert state.request.summarising
    response, error = _usable(state, facts, response)
    text = response.message.content.strip()
    if not error and (response.finish_reason == "length" or not text):
        error = RunError("empty_reply", "The summary was empty.", retryable=True)
        if text:
            error = RunError("truncated", "The summary was cut off. Ask for a shorter one.")
    return Compacted(text, state.request.summarising.through, response.usage, error)


def _usable(
    state: RunState, facts: Facts, response: ModelResponse
) -> tuple[ModelResponse, RunError | None]:
    """The reply with its price, and what rules it out whatever it was asked for."""
    if budget := facts.budget(state):
        response = _priced(response, budget.prices.get(state.request.model))
        if response.usage.cost is None and budget.cost is not None:
            return response, cost_unknown(state.request.model)
    if response.finish_reason in ("refusal", "content_filter"):
        said = "" if facts.definition.holds_text else response.message.content[:500]
        return response, evolve(_REFUSED, message=f"{_REFUSED.message} {said}".strip())
    return response, None


def _priced(response: ModelResponse, price: Price | None) -> ModelResponse:
    """A user's own price takes the place of an estimate, but not of what the provider charged."""
    usage = response.usage
    if price and usage.total_tokens and (usage.cost is None or usage.estimated):
        return evolve(response, usage=evolve(usage, cost=price.of(usage), estimated=False))
    return response


def _typed_answer(state: RunState, facts: Facts, response: ModelResponse, shape: Shape) -> Replied:
    try:
        text = _CODE_FENCE.sub(r"\1", response.message.content)
        value = to_json(msgspec.json.decode(text), "It")
        problem = shape.problem(value)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    if problem is None:
        return Replied(response, final=True, output=(value,))
    if state.request.invalid_outputs >= facts.definition.output_retries:
        # The problem may quote the answer, and errors reach events and logs.
        detail = "." if facts.definition.holds_text else f": {problem}"
        text = f"The model's answer does not fit output_type{detail}"
        return Replied(response, error=RunError("invalid_output", text, retryable=True))
    schema = msgspec.json.encode(shape.schema).decode()
    feedback = f"That answer is invalid: {problem}\nReply with only JSON of this schema: {schema}"
    return Replied(response, feedback=Message.user(feedback))


def _review(
    state: RunState, facts: Facts, response: ModelResponse
) -> Deciding[HumanReviewRequest | None]:
    hook, conversation = facts.definition.human_review, state.conversation
    assert hook
    context = HumanReviewContext(
        state.id,
        state.origin.agent_id,
        conversation.step_count,
        state.context,
        History(conversation.messages, len(conversation.messages), response.message),
        evolve(response, message=copy_message(response.message)),
        facts.deps,
    )
    verdict = yield from facts.verdict("The review callback", hook, context)
    return HumanReviewRequest("Review requested") if verdict is True else verdict or None


def as_data(facts: Facts, cause: Exception) -> RunError:
    text = facts.describe(cause)
    if not isinstance(cause, ModelError):
        is_callers_fault = isinstance(cause, ConfigError | InvalidValue)
        return RunError("model_error", text, retryable=not is_callers_fault)
    return RunError(
        cause.kind, text, cause.status, cause.retryable, cause.request_id, cause.retry_after
    )


def after_failure(
    state: RunState, facts: Facts, error: RunError, jitter: float
) -> Retried | Overflowed | FellBack | GaveUp:
    """Retry, shorten the request, fall back or give up. `jitter` is a random number from 0 to 1."""
    definition, hint = facts.definition, error.retry_after or 0.0
    attempts, compaction = state.request.attempts, definition.compaction
    is_too_long = error.kind == "context_overflow"
    if compaction and is_too_long and (overflowed := after_overflow(state, compaction, error)):
        return overflowed
    if error.retryable and attempts.retries < definition.model_retries and hint <= MAX_RETRY_AFTER:
        delay = definition.retry_backoff
        if delay is None:
            delay = (
                0.0 if hint > 0 else min(0.5 * 2 ** min(attempts.retries, 4), 8) * (1 - jitter / 4)
            )
        return Retried(error, round(max(hint, delay), 3))
    return (
        FellBack(error) if attempts.fallbacks < len(definition.fallback_models) else GaveUp(error)
    )
