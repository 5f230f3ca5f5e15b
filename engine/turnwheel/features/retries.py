"""What follows a model request that failed: another attempt, another model, or the end."""

from random import random

from attrs import define

from turnwheel.errors import ConfigError, InvalidValue, ModelError
from turnwheel.kernel.changes import Change, Described, error_details
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import Attempts, RunState, Stop
from turnwheel.records.runs import RunError, RunStep
from turnwheel.records.wording import error_line
from turnwheel.runtime.journal import Journal

MAX_RETRY_AFTER = 120


@define
class AttemptFailed(Change):
    """The base of the changes that say what follows a failed attempt."""

    role = "failure"
    ends_active_time = True

    error: RunError

    def line(self) -> str:
        return error_line(self.error)


@define
class Retried(AttemptFailed):
    """An attempt failed. The same request goes out again after `delay` seconds."""

    trigger = "retry"

    delay: float

    def apply(self, state: RunState) -> None:
        attempts = state.request.attempts
        attempts.failed += 1
        attempts.retries += 1
        attempts.delay = self.delay

    def event(self, state: RunState) -> Described:
        return retrying(state, self.error, self.delay)


@define
class FellBack(AttemptFailed):
    """A model is out of retries, and the next fallback takes the step."""

    trigger = "fall_back"

    def apply(self, state: RunState) -> None:
        attempts = state.request.attempts
        state.request.attempts = Attempts(attempts.failed + 1, 0, attempts.fallbacks + 1)

    def event(self, state: RunState) -> Described:
        return retrying(state, self.error)


@define
class GaveUp(AttemptFailed):
    """No model answered. The failed step uses no allowance, and a later try replaces it."""

    trigger = "give_up"

    def apply(self, state: RunState) -> None:
        request, conversation = state.request, state.conversation
        request.attempts.failed += 1
        # Shorter requests did not help, so nothing was learned.
        request.fitting_tokens = request.attempts.fitting_tokens = None
        conversation.put_step(
            RunStep(
                conversation.step_count,
                "failed",
                request.attempts.failed,
                request_id=self.error.request_id,
                model=request.model,
                error=self.error.message,
            )
        )
        state.stop = Stop.failure(self.error)


def retrying(state: RunState, error: RunError, delay: float = 0) -> Described:
    step, attempt = state.conversation.step_count, state.request.attempts.failed
    details = {"step_index": step, "attempt": attempt, "delay": delay}
    return "model.request.retrying", {**details, **error_details(error)}


def record_failure(journal: Journal, facts: Facts, cause: Exception) -> float:
    """Record what follows a client's exception, and return the seconds to wait."""
    change = after_failure(journal.state, facts, _as_data(facts, cause), random())
    journal.record(change)
    return change.delay if isinstance(change, Retried) else 0


def _as_data(facts: Facts, cause: Exception) -> RunError:
    text = facts.describe(cause)
    if not isinstance(cause, ModelError):
        is_callers_fault = isinstance(cause, ConfigError | InvalidValue)
        return RunError("model_error", text, retryable=not is_callers_fault)
    return RunError(
        cause.kind, text, cause.status, cause.retryable, cause.request_id, cause.retry_after
    )


def after_failure(state: RunState, facts: Facts, error: RunError, jitter: float) -> Change:
    """Retry, shorten the request, fall back or give up. `jitter` is a random number from 0 to 1."""
    definition, attempts, hint = facts.definition, state.request.attempts, error.retry_after or 0.0
    for step in facts.plan.after_failure:
        if change := step(state, facts, error):
            return change  # type: ignore[no-any-return]
    if error.retryable and attempts.retries < definition.model_retries and hint <= MAX_RETRY_AFTER:
        delay = definition.retry_backoff
        if delay is None:
            growing = min(0.5 * 2 ** min(attempts.retries, 4), 8) * (1 - jitter / 4)
            delay = 0.0 if hint > 0 else growing
        return Retried(error, round(max(hint, delay), 3))
    has_fallback = attempts.fallbacks < len(definition.fallback_models)
    return FellBack(error) if has_fallback else GaveUp(error)
