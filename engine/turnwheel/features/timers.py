"""Tools that sleep, and what happens when a timer's time or a question's deadline comes."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from attrs import define, field

from turnwheel.errors import InvalidAnswer
from turnwheel.kernel.calls import close_unstarted, not_run, result
from turnwheel.kernel.changes import CallResult, Change, settle
from turnwheel.kernel.open_calls import Answers, OpenCall
from turnwheel.kernel.results import waits_of
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import Wait
from turnwheel.records.model import Message
from turnwheel.records.runs import PAUSED, PendingToolCall, Sleep, unix_ms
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
        state.pause_id = None
        super().apply(state)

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
            call_id, _, within = id.partition("/")
            if within and (child := state.calls[call_id].child):
                child.ended += (within,)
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


def wake(state: RunState, now_ms: int, ended_above: Collection[str] = ()) -> Woken | None:
    """The change that the time makes, if any. Expiry refuses, and never approves.

    Only the root knows since when a question could be answered. So a sub-agent's questions expire
    when their ids are in `ended_above`, and never by its own clock.
    """
    if state.status is not PAUSED or state.is_cancelling:
        return None

    def has_ended(id: str, wait: Wait) -> bool:
        if state.origin.is_sub_agent and wait.kind.is_for_a_person:
            return id in ended_above
        return wait.due_at_ms is not None and wait.due_at_ms <= now_ms

    waits = {wait.call.id if wait.call else state.pause_id or "": wait for wait in waits_of(state)}
    if not (ended := tuple(id for id, wait in waits.items() if has_ended(id, wait))):
        return None
    if state.review:
        why = "nobody reviewed the response before the deadline"
        return Woken(ended, close_unstarted(state, why, "expired"), Message.user(_UNREVIEWED))
    own = (state.calls[id] for id in ended if id in state.calls)  # A sub-agent closes the others.
    return Woken(ended, [call.held_result or not_run(call, _UNANSWERED, "expired") for call in own])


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
