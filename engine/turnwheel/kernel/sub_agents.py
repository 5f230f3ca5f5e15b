"""Decides what a child run's state means for its parent's call."""

from collections.abc import Sequence

from turnwheel.kernel.answers import surface
from turnwheel.kernel.changes import CallFinished, Change, ChildReported
from turnwheel.kernel.state import HOOK_ERROR, Answers, OpenCall, RunState
from turnwheel.kernel.tool_results import failure, result
from turnwheel.records.runs import COMPLETED, PAUSED, Budget, PendingToolCall, RunError

# The model did answer in these cases, so it is the child's task that failed, and not its provider.
_BAD_ANSWERS = ("empty_reply", "invalid_output")
_BUDGET_FIELDS = {"max_tokens": "tokens", "max_cost": "cost", "max_seconds": "seconds"}


def unspent_answers(call: OpenCall, child: RunState) -> list[Answers]:
    assert call.child
    landed = child.conversation.keys
    return [
        answers
        for answers in call.child.answers
        if (answers.key or "") not in landed and answers.pause_id == child.pause_id
    ]


def is_worth_resuming(call: OpenCall, child: RunState, own_budget: Budget | None) -> bool:
    """Whether a child that has stopped should go on from where it is."""
    is_second_try = call.approval is not None and call.approval.question.kind == "interrupted"
    return child.has_stopped and (is_second_try or not has_failed_for_good(child, own_budget))


def has_failed_for_good(child: RunState, own_budget: Budget | None) -> bool:
    return child.has_stopped and not (_outage(child) or _spent_shared_budget(child, own_budget))


def report(call: OpenCall, child: RunState) -> Sequence[Change]:
    """The changes to the parent. The call stays open unless the child has completed."""
    if child.status is PAUSED and not child.has_work:
        return (ChildReported(call.id, child.spending, surface(call.id, child), child.pause_id),)
    reported = ChildReported(call.id, child.spending, outage=_outage(child))
    if child.status is COMPLETED:
        return reported, CallFinished(result(call, child.output))
    return (reported,)


def report_failure(
    call: OpenCall, child: RunState, *, in_doubt: Sequence[str] = (), done: Sequence[str] = ()
) -> Sequence[Change]:
    """The changes for a child that failed for good, given the tools that may have run, and did."""
    assert child.stop
    cause = child.stop.error.message if child.stop.error else child.stop.reason
    problem = f"The sub-agent failed: {cause}"
    if in_doubt:
        reason = f"{problem}. It may have run: {', '.join(in_doubt)}"
        question = PendingToolCall(call.call, "interrupted", reason)
        return (ChildReported(call.id, child.spending, (question,), f"stop_{child.seq}"),)
    if done:
        names = ", ".join(dict.fromkeys(done))
        problem += (
            f". These tools had already run, or may have, so do not have that repeated: {names}"
        )
    return ChildReported(call.id, child.spending), CallFinished(failure(call, problem))


def report_no_start(call: OpenCall, agent_id: str, cause: str) -> Sequence[Change]:
    """A child's hook, deps or client is broken. That fails the root, which can be continued."""
    assert call.child
    error = RunError(HOOK_ERROR, f"Sub-agent {agent_id!r} cannot run: {cause}", retryable=True)
    return (ChildReported(call.id, call.child.spending, outage=error),)


def _outage(child: RunState) -> RunError | None:
    error = child.stop.error if child.stop else None
    return error if error and error.retryable and error.kind not in _BAD_ANSWERS else None


def _spent_shared_budget(child: RunState, own: Budget | None) -> bool:
    """Whether the child ran out of its parent's budget, and not of its own."""
    kind = child.stop.kind if child.stop else ""
    # Format 1 stored what the parent had left as the child's override.
    field = _BUDGET_FIELDS.get(kind, "")
    handed_down = getattr(child.driving.overrides.budget, field, None)
    return kind == "parent_budget" or handed_down not in (None, getattr(own, field, None))
