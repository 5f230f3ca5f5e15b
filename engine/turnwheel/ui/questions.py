"""What runs ask of a person, as the cards that show it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from attrs import frozen

from turnwheel import Message, PendingToolCall, RunNotFound, Runs, RunStatus, ToolCall
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load
from turnwheel.ui.display import digest

# A question stays open while the run's other calls are under way.
_MAY_ASK = (RunStatus.PAUSED, RunStatus.AWAITING_TOOLS)


@frozen
class Question:
    """One card. A review has the `reply` to judge, and a `call` only if a sub-agent asks it."""

    state: RunState
    kind: str
    reason: str
    payload: Any
    due_at_ms: int | None
    call: ToolCall | None = None
    reply: Message | None = None

    @property
    def call_id(self) -> str:
        return self.call.id if self.call else ""

    @property
    def key(self) -> str:
        """Stays the same for as long as the same thing is asked."""
        # Reviews and second tries can repeat word for word, so only their pause tells them apart.
        pause = self.state.pause_id if self.kind == "interrupted" or not self.call else None
        return digest(self.state.origin.nonce, self.kind, self.call, pause)

    @property
    def requests(self) -> Sequence[Message]:
        """What the user wrote in this turn, without the notes of reviewers and checks."""
        conversation = self.state.conversation
        written = (conversation.messages[index] for index in conversation.turn.requests)
        return [message for message in written if not message.hidden]


def _about_call(state: RunState, pending: PendingToolCall) -> Question:
    call, kind, reply = pending.call, str(pending.kind), None
    if (
        call.name == "human_review" and "/pause_" in call.id
    ):  # A sub-agent's review poses as a call.
        calls = [ToolCall(**each) for each in call.input["tool_calls"]]
        kind, reply = "review", Message.assistant(call.input["text"], calls)
    return Question(state, kind, pending.reason, pending.payload, pending.due_at_ms, call, reply)


def questions_of(state: RunState, now_ms: int) -> list[Question]:
    """A root run's open questions and timers. A sub-agent's are asked by its root."""
    if state.status not in _MAY_ASK or not state.pause_id:
        return []
    if state.origin.parent_id or state.is_cancelling:
        return []
    found = [_about_call(state, pending) for pending in state.questions]
    if review := state.review:
        asked, reply = review.request, state.conversation.messages[-1]
        found = [
            Question(state, "review", asked.reason, asked.payload, review.due_at_ms, None, reply)
        ]
    return [each for each in found if each.due_at_ms is None or each.due_at_ms > now_ms]


def for_a_person(runs: Runs, run_id: str) -> list[Question]:
    with suppress(RunNotFound):  # It was deleted after it was listed.
        found = questions_of(load(runs.store, run_id), runs.host.clock())
        return [each for each in found if each.kind != "timer"]
    return []


class Waiting:
    """Finds the root runs that wait for a person. The index alone settles most of them.

    It cannot tell a timer from a deadline. So such a run is read, once for each of its snapshots.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._known: dict[object, bool] = {}

    def ids(self, most: int) -> list[str]:
        """The newest come first."""
        runs, now_ms = self._runs, self._runs.host.clock()
        found, known = list[str](), dict[object, bool]()
        for run in runs.scan(status=_MAY_ASK):
            if run.parent_id is not None:
                continue
            if run.status is RunStatus.PAUSED and run.wake_at_ms and run.wake_at_ms > now_ms:
                key = run.id, run.created_at_ms, run.seq
                asks = self._known[key] if key in self._known else for_a_person(runs, run.id)
                known[key] = bool(asks)
            else:
                surely = run.status is RunStatus.PAUSED and not (run.needs_worker or run.wake_at_ms)
                asks = surely or for_a_person(runs, run.id)
            if asks:
                found.append(run.id)
            if len(found) == most:
                break
        self._known = known
        return found
