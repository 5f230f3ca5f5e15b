"""Prices each reply, and stops a run that has spent its budget or one that it shares."""

from attrs import evolve

from turnwheel.kernel.changes import Replied
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import RunState, Stop, StopKind
from turnwheel.records.runs import AWAITING_MODEL, RunError
from turnwheel.records.spending import Budget, Spending
from turnwheel.runtime.driver import Driver


def budget_of(state: RunState, facts: Facts) -> Budget | None:
    own, override = facts.definition.budget, state.driving.overrides.budget
    return own | override if own else override


def over_budget(state: RunState, facts: Facts) -> Stop | None:
    """A retry does not go out if the budget would be spent by the end of its wait."""
    seconds, attempts = state.driving.active_ms / 1000, state.request.attempts
    if state.status is AWAITING_MODEL:
        if not attempts.retries:
            return None
        seconds += attempts.delay
    budget = budget_of(state, facts)
    stop = check_budget(budget, state.spending, seconds) if budget else None
    return stop or (Stop("parent_budget") if facts.is_family_over_budget else None)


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


def cost_unknown(model: str) -> RunError:
    return RunError(
        "cost_unknown",
        f"The run has a cost budget, but {model} reported no cost. "
        f"Give its price with Budget(prices={{{model!r}: Price(input, output)}}).",
    )


def price(state: RunState, facts: Facts, reply: Replied) -> None:
    """A user's own price takes the place of an estimate, but not of what the provider charged."""
    if not (budget := budget_of(state, facts)):
        return
    own, usage = budget.prices.get(state.request.model), reply.response.usage
    if own and usage.total_tokens and (usage.cost is None or usage.estimated):
        usage = evolve(usage, cost=own.of(usage), estimated=False)
        reply.response = evolve(reply.response, usage=usage)
    if usage.cost is None and budget.cost is not None:
        reply.error = cost_unknown(state.request.model)


def is_family_over_budget(driver: Driver) -> bool:
    """Whether a budget above is spent, or this run's own with its sub-agents in flight."""
    sharing = [driver, *driver.ancestors()] if driver.children else driver.ancestors()
    return any(map(_has_spent_its_budget, sharing))


def _has_spent_its_budget(driver: Driver) -> bool:
    budget, driving = budget_of(driver.state, driver.facts), driver.state.driving
    if budget is None:
        return False
    active_ms = driving.active_ms + driver.journal.clock() - driving.counted_to_ms
    return check_budget(budget, _spending(driver), active_ms / 1000) is not None


def _spending(driver: Driver) -> Spending:
    """What the run has used, with what its sub-agents in flight have not yet reported."""
    total = driver.state.spending
    for call_id, child in list(driver.children.items()):
        if (call := driver.state.calls.get(call_id)) and call.child:
            total += _spending(child) - call.child.spending
    return total
