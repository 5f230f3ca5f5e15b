"""When a run must stop."""

from turnwheel.core.changes import Stopped
from turnwheel.core.hooks import Hooks
from turnwheel.core.results import close_unstarted
from turnwheel.core.state import CANCELLED, RunState
from turnwheel.records.budget import Budget
from turnwheel.records.runs import RunError
from turnwheel.records.values import to_text

MAX_RECOVERIES = 3


def cancelled(state: RunState) -> Stopped:
    return Stopped(CANCELLED, results=close_unstarted(state, "the run was cancelled"))


def cost_unknown(model: str) -> RunError:
    return RunError(
        "cost_unknown",
        f"The run has a cost budget, but {model} reported no cost. "
        f"Give its price with Budget(prices={{{model!r}: Price(input, output)}}).",
    )


def _spent(state: RunState, budget: Budget) -> dict[str, float]:
    prices = budget.prices
    estimate = sum(prices[m].of(usage) for m, usage in state.unpriced.items() if m in prices)
    return {
        "tokens": state.usage.total_tokens,
        "cost": round(state.known_cost + estimate, 12),
        "seconds": state.active_ms / 1000,
    }


def over_budget(state: RunState, budget: Budget | None) -> Stopped | None:
    if budget is None:
        return None
    if budget.cost is not None and (models := state.unpriced.keys() - budget.prices.keys()):
        error = cost_unknown(min(models))
        return Stopped(error.kind, error)
    for name, spent in _spent(state, budget).items():
        limit = getattr(budget, name)
        if limit is not None and spent >= limit:
            return Stopped(f"max_{name}:{limit:.12g}")
    return None


def exhausted(state: RunState) -> str | None:
    """The field of `Budget` that stopped the run, if one did."""
    name = (state.stop_reason or "").partition(":")[0].removeprefix("max_")
    return name if name in ("tokens", "cost", "seconds") else None


def allowance(parent: RunState, budget: Budget, child: RunState, own: Budget | None) -> Budget:
    """A child's budget: its `own`, cut down to what the parent has left."""
    own = own or Budget()
    prices = {**budget.prices, **own.prices}
    used, limits = _spent(child, Budget(prices=prices)), {}
    for name, spent in _spent(parent, budget).items():
        limit = getattr(budget, name)
        left = None if limit is None else used[name] + max(limit - spent, 0)
        limits[name] = min((x for x in (left, getattr(own, name)) if x is not None), default=None)
    tokens = limits.pop("tokens")
    return Budget(tokens=None if tokens is None else int(tokens), prices=prices, **limits)


def before_request(state: RunState, hooks: Hooks) -> Stopped | None:
    """The limit, if any, that rules out another model turn."""
    definition = hooks.definition
    max_steps = state.overrides.max_steps or definition.max_steps
    if state.step_count - state.turn_began_at_step >= max_steps:
        return Stopped(f"max_steps:{max_steps}")
    for condition in definition.stop_when:
        if verdict := hooks.call(condition, hooks.view(state)):
            name = getattr(condition, "__name__", "condition")
            reason = verdict if isinstance(verdict, str) else f"stop_when:{name}"
            return Stopped(to_text(reason, "A stop reason"))
    return over_budget(state, hooks.budget(state))
