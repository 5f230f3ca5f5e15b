"""What happens when a timer's time or a question's deadline comes."""

from turnwheel.kernel.changes import Woken
from turnwheel.kernel.state import IN_FLIGHT, RunState
from turnwheel.kernel.tool_results import close_unstarted, not_run
from turnwheel.records.model import Message
from turnwheel.records.runs import AWAITING_TOOLS, PAUSED

_UNANSWERED = "nobody answered before the deadline. Do not ask again unless the user does"
_UNREVIEWED = "Nobody reviewed your last response before the deadline, so it was not accepted."


def wake(state: RunState, now_ms: int) -> Woken | None:
    """The change that the time makes, if any. Expiry refuses, and never approves."""
    if state.status not in (PAUSED, AWAITING_TOOLS) or state.is_cancelling:
        return None
    if review := state.review:
        if review.due_at_ms is None or now_ms < review.due_at_ms:
            return None
        results = close_unstarted(
            state, "nobody reviewed the response before the deadline", "expired"
        )
        return Woken((state.pause_id or "",), results, Message.user(_UNREVIEWED))
    ended, closed = [], []
    for call in state.calls.values():
        if not call.questions or call.phase in IN_FLIGHT:
            continue
        ids = [
            q.call.id for q in call.questions if q.due_at_ms is not None and q.due_at_ms <= now_ms
        ]
        ended += ids
        if call.id in ids:  # Any other question is a sub-agent's, which settles it for itself.
            closed.append(call.held_result or not_run(call, _UNANSWERED, "expired"))
    return Woken(tuple(ended), tuple(closed)) if ended else None
