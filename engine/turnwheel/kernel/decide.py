"""The core's one question: with no new fact, what does the run do next?"""

from turnwheel.kernel import limits
from turnwheel.kernel.changes import Paused, Proceeded, Stopped
from turnwheel.kernel.compaction import token_limit
from turnwheel.kernel.paging import READ_RESULT, clip_length, read_result
from turnwheel.kernel.plan import AskModel, Deciding, Decision, Facts
from turnwheel.kernel.requests import next_request
from turnwheel.kernel.screening import screen
from turnwheel.kernel.state import HOOK_ERROR, UNDECIDED, RunState, Stop
from turnwheel.records.runs import AWAITING_MODEL, AWAITING_TOOLS, PAUSED, RUNNING, RunError

_ASK_MODEL = AskModel()


def decide(state: RunState, facts: Facts, slots: int) -> Deciding[Decision | None]:
    """The next decision, or `None` if the run waits for a call, an answer or a time, or is over.

    At most `slots` calls may be in flight at once.
    """
    if state.is_cancelling:
        return _once_calls_are_back(state, limits.cancellation(state))
    if state.driving.crashes > limits.MAX_RECOVERIES:
        return Decision(Stopped(Stop("max_recoveries", limits.MAX_RECOVERIES)))
    status = state.status
    try:
        if status is RUNNING:
            stop = yield from limits.before_request(state, facts)
            if stop:
                return Decision(Stopped(stop))
            return Decision((yield from next_request(state, facts)), _ASK_MODEL)
        if status is AWAITING_TOOLS:
            return (yield from _next_call(state, facts, slots))
    except Exception as error:
        problem = f"A hook of agent {state.origin.agent_id!r} failed: {facts.describe(error)}"
        return _once_calls_are_back(state, Stopped(Stop.failure(RunError(HOOK_ERROR, problem))))
    if status is AWAITING_MODEL:
        stop = limits.before_retry(state, facts)
        return Decision(Stopped(stop)) if stop else Decision(None, _ASK_MODEL)
    return Decision(Proceeded()) if status is PAUSED and state.has_work else None


def _next_call(state: RunState, facts: Facts, slots: int) -> Deciding[Decision | None]:
    in_flight = len(state.calls_in_flight)
    for call in state.calls.values() if in_flight < slots else ():
        if call.phase in UNDECIDED:
            outage = call.child and call.child.outage
            if stop := Stop.failure(outage) if outage else limits.over_budget(state, facts):
                return _once_calls_are_back(state, Stopped(stop))
            if (settings := facts.definition.compaction) and call.name == READ_RESULT.id:
                return Decision(read_result(state, call, clip_length(token_limit(state, settings))))
            return (yield from screen(state, facts, call))
    return None if in_flight else Decision(Paused())


def _once_calls_are_back(state: RunState, change: Stopped) -> Decision | None:
    """The results in flight are saved first. The same decision is then reached again."""
    return None if state.calls_in_flight else Decision(change)
