"""The core's one question: with no new fact, what does the run do next?"""

from collections.abc import Sequence
from inspect import iscoroutinefunction

from turnwheel.definition.tools import Tool
from turnwheel.kernel.calls import close_unstarted, screen
from turnwheel.kernel.changes import Change, FollowedUp, Paused, Proceeded, Stopped
from turnwheel.kernel.model_turn import next_request
from turnwheel.kernel.open_calls import UNDECIDED, OpenCall
from turnwheel.kernel.plan import ASK_MODEL, Deciding, Decision, Errand, Facts, follow_steps
from turnwheel.kernel.state import HOOK_ERROR, ContextEdit, RunState, Stop
from turnwheel.records.model import Message
from turnwheel.records.runs import AWAITING_MODEL, AWAITING_TOOLS, PAUSED, RUNNING, RunError

MAX_RECOVERIES = 3
_SIDE_BY_SIDE = 8  # This many calls run at once, unless `max_parallel_tools` is set.


def decide(state: RunState, facts: Facts) -> Deciding[Decision | None]:
    """The next decision, or `None` if the run waits for a call, an answer or a time, or is over."""
    if state.is_cancelling:
        return _once_calls_are_back(state, cancellation(state))
    if state.driving.crashes > MAX_RECOVERIES:
        return Decision(_stopping(state, Stop("max_recoveries", MAX_RECOVERIES)))
    status, call, stop = state.status, None, None
    if status is AWAITING_TOOLS:
        if not (call := next_undecided(state)):
            return _once_calls_are_back(state, Paused())
        if call.child and call.child.outage:
            stop = Stop.failure(call.child.outage)
    elif status is RUNNING and (state.origin.background or state.dropped_runs):
        return Decision(None, _errand(state))
    elif status is RUNNING:
        max_steps = state.driving.overrides.max_steps or facts.definition.max_steps
        if state.conversation.step_count - state.conversation.turn.first_step >= max_steps:
            stop = Stop("max_steps", max_steps)
    elif status is not AWAITING_MODEL:
        return Decision(Proceeded()) if status is PAUSED and state.has_work else None
    try:
        # Winding up a background call spends nothing, so no limit stands in its way.
        if facts.plan.limits and not (
            stop or (call and call.is_abandoned and state.origin.background)
        ):
            stop = yield from follow_steps(facts.plan.limits, state, facts)
        if stop:
            return _once_calls_are_back(state, _stopping(state, stop))
        if call:
            return (yield from screen(state, facts, call))
        if status is RUNNING:
            return Decision((yield from next_request(state, facts)), ASK_MODEL)
        return Decision(None, ASK_MODEL)
    except Exception as error:
        stop = Stop.failure(RunError(HOOK_ERROR, facts.blame_hook(error)))
        return _once_calls_are_back(state, Stopped(stop, traceback=facts.traceback(error)))


def next_undecided(state: RunState) -> OpenCall | None:
    for call in state.calls.values():
        if call.phase in UNDECIDED:
            return call
    return None


def has_room(state: RunState, facts: Facts, is_async: bool) -> bool:
    """Whether the next call may start beside those in flight. If not, it waits its turn.

    Under the sync driver, a plain function may hold a connection that belongs to its thread.
    """
    waiting = next_undecided(state) if len(state.calls) > 1 else None
    if not (waiting and (toolbox := facts.definition.toolbox or facts.chosen_tools)):
        return False
    most = facts.definition.max_parallel_tools
    calls = [*state.calls_in_flight, waiting]

    def can_share(tool: Tool | None) -> bool:
        if tool and tool.parallel is not None:
            return tool.parallel
        if most is not None or tool is None:
            return most is not None
        return tool.read_only and (is_async or iscoroutinefunction(tool.execute))

    is_few = len(calls) <= (most or _SIDE_BY_SIDE)
    return is_few and all(can_share(toolbox.get(call.name)) for call in calls)


def _once_calls_are_back(state: RunState, change: Change) -> Decision | None:
    """The results in flight are saved first. The same decision is then reached again."""
    return None if state.calls_in_flight else Decision(change)


def _errand(state: RunState) -> Errand:
    from turnwheel.features import background, going_back

    return Errand(background.report if state.origin.background else going_back.end_and_record)


def _stopping(state: RunState, stop: Stop) -> Stopped:
    """A limit ends a background run's call, and leaves the run to say so."""
    if stop.error or not state.origin.background:
        return Stopped(stop)
    results = close_unstarted(state, f"it reached the limit {stop.reason}", "cancelled")
    return Stopped(Stop("cancelled"), results, next_turn=True)


def cancellation(state: RunState) -> Change:
    """What ends the cancel that is under way."""
    if state.going_back:
        from turnwheel.features.going_back import go_back

        return go_back(state, state.going_back)
    results = close_unstarted(state, "the run was cancelled", "cancelled")
    return Stopped(Stop("cancelled"), results, state.has_next_turn)


def next_turn(
    state: RunState, message: Message, key: str | None = None, edits: Sequence[ContextEdit] = ()
) -> FollowedUp:
    """A new user turn, with what it leaves behind of the one before."""
    change = FollowedUp(
        message, key, close_unstarted(state, "a new turn began", "cancelled"), edits
    )
    if state.stop and state.stop.error:
        from turnwheel.features.attachments import blame

        blame(state, state.stop.error, change)
    return change
