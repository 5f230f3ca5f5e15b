"""What runs ask of a person, as the cards that show it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import inf

from attrs import frozen

from turnwheel import Message, RunNotFound, Runs, RunStatus
from turnwheel.kernel.results import waits_of
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import Wait
from turnwheel.runtime.reading import load
from turnwheel.ui.site import digest

# A question stays open while the run's other calls are under way.
_MAY_ASK = (RunStatus.PAUSED, RunStatus.AWAITING_TOOLS)


@frozen
class Question:
    """One card."""

    state: RunState
    wait: Wait

    @property
    def call_id(self) -> str:
        return self.wait.call.id if self.wait.call else ""

    @property
    def key(self) -> str:
        """Stays the same for as long as the same thing is asked."""
        kind, call = self.wait.kind, self.wait.call
        # Reviews and second tries can repeat word for word, so only their pause tells them apart.
        can_repeat = not call or (kind.may_have_run and "approve" in kind.answers)
        return digest(self.state.origin.nonce, kind.name, call, can_repeat and self.state.pause_id)

    @property
    def requests(self) -> Sequence[Message]:
        """What the user wrote in this turn, without the notes of reviewers and checks."""
        conversation = self.state.conversation
        written = (conversation.messages[index] for index in conversation.turn.requests)
        return [message for message in written if not message.hidden]


def questions_of(state: RunState, now_ms: int) -> list[Question]:
    """A root run's open questions and timers. A sub-agent's are asked by its root."""
    if state.status not in _MAY_ASK or not state.pause_id:
        return []
    if state.origin.is_sub_agent or state.is_cancelling:
        return []
    in_time = (each for each in waits_of(state) if (each.due_at_ms or inf) > now_ms)
    return [Question(state, wait) for wait in in_time]


def for_a_person(runs: Runs, run_id: str) -> list[Question]:
    with suppress(RunNotFound):  # It was deleted after it was listed.
        found = questions_of(load(runs.store, run_id), runs.host.clock())
        return [each for each in found if each.wait.kind.is_for_a_person]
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
