"""Tools that sleep, and what happens when a timer's time or a question's deadline comes."""

from collections.abc import Sequence
from datetime import UTC, datetime

from attrs import define, field

from turnwheel.errors import InvalidAnswer
from turnwheel.kernel.calls import close_unstarted, not_run, result
from turnwheel.kernel.changes import CallResult, Change, settle
from turnwheel.kernel.state import IN_FLIGHT, Answers, OpenCall, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import AWAITING_TOOLS, PAUSED, PendingToolCall, Sleep, unix_ms
from turnwheel.records.wording import joined, moment, result_line, said

_UNANSWERED = "nobody answered before the deadline. Do not ask again unless the user does"
_UNREVIEWED = "Nobody reviewed your last response before the deadline, so it was not accepted."


@define
class CallSlept(CallResult):
    """A tool returned `Sleep`. Its `result` is held back until `until_ms`."""

    trigger = "sleep_call"

    until_ms: int = field(kw_only=True)
    reason: str = field(kw_only=True)

    def apply(self, state: RunState) -> None:
        call = state.calls[self.result.tool_call_id or ""]
        call.doubt, call.held_result = None, self.result
        call.ask(PendingToolCall(call.call, "timer", self.reason, due_at_ms=self.until_ms))
        state.driving.crashes, state.pause_id = 0, None
        state.edit_context(self.edits)

    def line(self) -> str:
        return f"{self.result.name} sleeps until {moment(self.until_ms)}"


@define
class Woken(Change):
    """Timers or deadlines came. `ended` has the ids of those calls, or that of a review's pause.

    `results` close the calls, and `message` tells the model of a review that nobody answered.
    """

    trigger = "wake"

    ended: Sequence[str]
    results: Sequence[Message] = ()
    message: Message | None = None

    def apply(self, state: RunState) -> None:
        for id in self.ended:
            state.conversation.keys.add(ended_key(id))
        settle(state, [id for id in self.ended if "/" in id], self.results, self.message)

    def line(self) -> str:
        return joined(*self.ended, said(self.message), *map(result_line, self.results))


def ended_key(id: str) -> str:
    """Remembers a wait that time ended. A caller's key cannot hold a tab."""
    return f"ended\t{id}"


def slept(call: OpenCall, sleep: Sleep, now_ms: int) -> CallSlept:
    until_ms = unix_ms(sleep.until, now_ms)
    until = datetime.fromtimestamp(until_ms // 1000, UTC).isoformat()
    return CallSlept(
        result(call, sleep.output), until_ms=until_ms, reason=f"Sleeping until {until}"
    )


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


def check_in_time(state: RunState, answers: Answers, now_ms: int) -> None:
    """Refuse an answer that comes after its deadline, whether or not a worker has come by."""
    woken = wake(state, now_ms)
    review_id = answers.pause_id or state.pause_id or ""
    # A fork's new sub-agent may ask under an id that ended in the original's.
    asked = {question.call.id for question in state.questions}
    for id in [review_id] if answers.for_review else answers.call_ids:
        ended_earlier = id not in asked and ended_key(id) in state.conversation.keys
        if ended_earlier or (woken and id in woken.ended):
            raise InvalidAnswer(
                f"The time for {id!r} of run {state.id!r} has passed, so it takes no answer."
            )
