"""Answers that come while the run's other calls are under way.

Only the owner can write then, so they travel as a signal. They are held until those calls are back,
and no deadline can pass them by meanwhile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from attrs import define, evolve

from turnwheel.errors import InvalidAnswer, RunConflict
from turnwheel.features.timers import check_in_time
from turnwheel.kernel.answers import answer_pause
from turnwheel.kernel.changes import Change
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.results import asks_a_person, waits_of
from turnwheel.kernel.state import RunState
from turnwheel.records.runs import AWAITING_TOOLS, PAUSED
from turnwheel.records.store import Store
from turnwheel.records.wording import joined
from turnwheel.runtime.commands import leave_signal
from turnwheel.runtime.journal import Host, Journal, SignalBody, read_signals
from turnwheel.runtime.process import random_id
from turnwheel.runtime.reading import load


@define
class AnswersHeld(Change):
    """These are all the answers that wait for the run's next pause."""

    trigger = "hold_answers"

    answers: Sequence[Answers] = ()

    def apply(self, state: RunState) -> None:
        state.held_answers = tuple(self.answers)
        for answers in self.answers:
            state.conversation.keys.add(answers.key or "")

    def line(self) -> str:
        return joined(*(id for answers in self.answers for id in answers.call_ids))


def must_be_held(host: Host, state: RunState, answers: Answers) -> bool:
    """Whether the run is at work, and `answers` are for questions that it has already shown."""
    is_early = state.status is AWAITING_TOOLS and _are_open(state, answers)
    if is_early and not hasattr(host.store, "read_signals"):
        raise RunConflict(
            f"Run {state.id!r} is at work on other calls, so answer again when it has paused. To "
            "save an answer now, its store needs the optional member read_signals."
        )
    return is_early


def _are_open(state: RunState, answers: Answers) -> bool:
    shown = {wait.call.id for wait in waits_of(state) if wait.call and wait.asked}
    return asks_a_person(state) and bool(answers.call_ids) and shown.issuperset(answers.call_ids)


def _as_if_paused(state: RunState) -> RunState:
    """The run as its next pause would show it. It is only for reading."""
    latest = state.latest_pause
    return evolve(state, status=PAUSED, pause_id=latest.pause_id if latest else None)


def send_ahead(host: Host, state: RunState, answers: Answers) -> RunState:
    """Leave answers for the owner. Of two for one question, the later is refused."""
    check_in_time(_as_if_paused(state), answers, host.clock())
    _check_fit(host.store, state, answers)
    answers = evolve(
        answers, pause_id=answers.pause_id or _as_if_paused(state).pause_id, key=random_id()
    )
    leave_signal(host, state.id, SignalBody(answers=answers))
    waiting = read_signals(host.store, state.id)
    state = load(host.store, state.id)
    held = evolve(state)
    for body in waiting:
        if body.answers and _can_hold(held, body.answers):
            held.held_answers += (body.answers,)
    if answers not in held.held_answers and answers.key not in state.conversation.keys:
        raise InvalidAnswer(f"A question of run {state.id!r} has just been answered by another.")
    return state


def _check_fit(store: Store, state: RunState, answers: Answers) -> None:
    for call_id, theirs in answer_pause(_as_if_paused(state), answers).forwarded.items():
        _check_fit(store, load(store, state.child_id(call_id)), theirs)


def _can_hold(state: RunState, answers: Answers) -> bool:
    with suppress(InvalidAnswer):
        return _are_open(state, answers) and bool(answer_pause(_as_if_paused(state), answers))
    return False


def hold(journal: Journal, answers: Answers) -> None:
    if _can_hold(journal.state, answers):
        journal.record(AnswersHeld((*journal.state.held_answers, answers)))


def apply_held_answers(journal: Journal) -> None:
    if held := journal.state.held_answers:
        journal.record(AnswersHeld())
    for answers in held:
        with suppress(InvalidAnswer, RunConflict):  # A sub-agent has since dropped its question.
            journal.record(answer_pause(journal.state, answers))
