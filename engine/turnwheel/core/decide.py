"""The core's one question: with no new fact, what does the run do next?"""

from turnwheel.core import limits
from turnwheel.core.calls import screen
from turnwheel.core.changes import Change, Paused, Proceeded, Stopped
from turnwheel.core.hooks import Hooks
from turnwheel.core.requests import next_request
from turnwheel.core.state import RunState
from turnwheel.records.runs import AWAITING_TOOLS, PAUSED, RUNNING, RunError

HOOK_ERROR = "hook_error"


def decide(state: RunState, hooks: Hooks, in_flight: int, slots: int) -> Change | None:
    """The next change, or `None` if the run waits for a model, a tool or a person, or is over.

    `in_flight` calls are running, of at most `slots`.
    """
    if state.cancelling:
        return None if in_flight else limits.cancelled(state)
    if state.crashes > limits.MAX_RECOVERIES:
        return Stopped(f"max_recoveries:{limits.MAX_RECOVERIES}")
    status = state.status
    try:
        if status is RUNNING:
            return limits.before_request(state, hooks) or next_request(state, hooks)
        if status is AWAITING_TOOLS:
            return None if in_flight >= slots else _next_call(state, hooks, in_flight)
    except Exception as error:
        if in_flight:  # their results come first; the hook is then asked again
            return None
        problem = f"A hook of agent {state.agent_id!r} failed: {hooks.describe(error)}"
        return Stopped(HOOK_ERROR, RunError(HOOK_ERROR, problem))
    return Proceeded() if status is PAUSED and state.has_work else None


def _next_call(state: RunState, hooks: Hooks, in_flight: int) -> Change | None:
    for open_call in state.calls.values():
        if open_call.is_ready:
            if stop := limits.over_budget(state, hooks.budget(state)):
                return None if in_flight else stop
            return screen(state, hooks, open_call)
    return None if in_flight else Paused()
