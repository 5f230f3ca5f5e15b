"""When a run must stop."""

from turnwheel.kernel.changes import Stopped
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.state import RunState, Spending, Stop, StopKind
from turnwheel.kernel.tool_results import close_unstarted
from turnwheel.records.runs import Budget, RunError
from turnwheel.records.values import to_text

MAX_RECOVERIES = 3


def cancellation(state: RunState) -> Stopped:
    results = close_unstarted(state, "the run was cancelled", "cancelled")
    return Stopped(Stop("cancelled"), results, state.has_next_turn)


def cost_unknown(model: str) -> RunError:
    return RunError(
        "cost_unknown",
        f"The run has a cost budget, but {model} reported no cost. "
        f"Give its price with Budget(prices={{{model!r}: Price(input, output)}}).",
    )


def check_budget(budget: Budget, spending: Spending, seconds: float) -> Stop | None:
    """The limit of `budget` that has been reached, if any."""
    prices, unpriced = budget.prices, spending.unpriced
    if budget.cost is not None and (models := unpriced.keys() - prices.keys()):
        return Stop.failure(cost_unknown(min(models)))
    estimate = sum(prices[model].of(usage) for model, usage in unpriced.items() if model in prices)
    limits: list[tuple[StopKind, float | None, float]] = [
        ("max_tokens", budget.tokens, spending.reported.total_tokens + spending.guessed_tokens),
        ("max_cost", budget.cost, round(spending.known_cost + estimate, 12)),
        ("max_seconds", budget.seconds, seconds),
    ]
    for kind, limit, spent in limits:
        if limit is not None and spent >= limit:
            return Stop(kind, limit)
    return None


def over_budget(state: RunState, facts: Facts, more_seconds: float = 0) -> Stop | None:
    stop = None
    if budget := facts.budget(state):
        stop = check_budget(budget, state.spending, state.driving.active_ms / 1000 + more_seconds)
    return stop or (Stop("parent_budget") if facts.is_family_over_budget else None)


def before_retry(state: RunState, facts: Facts) -> Stop | None:
    """A retry does not go out if the budget is spent, or would be by the end of its wait."""
    attempts = state.request.attempts
    return over_budget(state, facts, attempts.delay) if attempts.retries else None


def before_request(state: RunState, facts: Facts) -> Deciding[Stop | None]:
    """The limit, if any, that rules out another model turn."""
    definition, conversation = facts.definition, state.conversation
    max_steps = state.driving.overrides.max_steps or definition.max_steps
    if conversation.step_count - conversation.turn.first_step >= max_steps:
        return Stop("max_steps", max_steps)
    for condition in definition.stop_when:
        if verdict := (yield CallHook(condition, (facts.view(state),))):
            name = getattr(condition, "__name__", "condition")
            reason = verdict if isinstance(verdict, str) else f"stop_when:{name}"
            return Stop("condition", text=to_text(reason, "A stop reason"))
    return over_budget(state, facts)
