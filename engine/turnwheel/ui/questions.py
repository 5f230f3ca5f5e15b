"""What runs ask of a person, as the cards that show it, and what became of each question."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from math import inf
from typing import NamedTuple

import msgspec
from attrs import frozen

from turnwheel import InvalidValue, Message, Question, RunNotFound, RunStatus, Store
from turnwheel.features.background import written_since
from turnwheel.history.story import Call
from turnwheel.kernel.changes import Answered, Change
from turnwheel.kernel.codec import follow
from turnwheel.kernel.results import MAY_ASK, waits_of
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import Wait, pause_seq
from turnwheel.records.wording import brief, plain
from turnwheel.runtime.reading import load, on_store
from turnwheel.ui.excerpts import looking_back
from turnwheel.ui.site import Site, digest, readable


class Address(NamedTuple):
    """Names one question for good. `pause` is the id of the pause that first asked it."""

    run_id: str
    pause: str
    kind: str
    call_id: str

    @classmethod
    def read(cls, text: str) -> Address:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            raise InvalidValue(f"{text!r:.80} names no question. Reload the page.") from None

    @classmethod
    def of(cls, question: Question) -> Address:
        call_id = question.call.id if question.call else ""
        return cls(question.run_id, question.pause_id, question.kind, call_id)

    @property
    def key(self) -> str:
        return digest(self)

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def _waits_by_address(state: RunState) -> dict[Address, Wait]:
    return {
        Address(
            state.id, wait.asked.pause_id, wait.kind.name, wait.call.id if wait.call else ""
        ): wait
        for wait in waits_of(state)
        if wait.asked
    }


def open_waits(state: RunState, now_ms: int) -> dict[Address, Wait]:
    """What can be answered on this run. A sub-agent's questions are answered on its root."""
    if state.status not in MAY_ASK or state.origin.is_sub_agent or state.is_cancelling:
        return {}
    answered = {call_id for answers in state.held_answers for call_id in answers.call_ids}
    return {
        address: wait
        for address, wait in _waits_by_address(state).items()
        if (wait.due_at_ms or inf) > now_ms and address.call_id not in answered
    }


def _askers(store: Store, state: RunState, call_id: str) -> Iterator[RunState]:
    """The runs that a question has come up through, from the root's child down."""
    with suppress(RunNotFound):
        for parent_call in call_id.split("/")[:-1]:
            state = load(store, state.child_id(parent_call))
            yield state


@frozen
class Card:
    """An open question. It came up `through` the runs of these sub-agents and programs."""

    address: Address
    state: RunState
    wait: Wait
    through: list[RunState]
    requests: Sequence[Message]
    written_since: Sequence[Message]


def _card(store: Store, address: Address, state: RunState, wait: Wait) -> Card:
    conversation = state.conversation
    written = (conversation.messages[index] for index in conversation.turn.requests)
    requests = [message for message in written if not message.hidden]
    since = [*conversation.waiting_from_user, *written_since(store, state)]
    return Card(address, state, wait, [*_askers(store, state, address.call_id)], requests, since)


@frozen
class Fate:
    """What became of a question. Once it `is_final`, a page stops asking."""

    address: Address
    verdict: str
    sequel: str
    is_final: bool = True
    is_bad: bool = False


def cards_and_fates(site: Site, addresses: Iterable[Address]) -> dict[str, list[Card] | list[Fate]]:
    """A card for each question that is open, and the fate of each other."""
    cards, fates = [], []
    for run_id, together in groupby(dict.fromkeys(addresses), lambda each: each.run_id):
        waits = {}
        with suppress(RunNotFound):
            state = load(site.runs.store, run_id)
            waits = open_waits(state, site.runs.host.clock())
        for address in together:
            if address in waits:
                cards.append(_card(site.runs.store, address, state, waits[address]))
            else:
                fates.append(fate_of(site, address))
    return {"cards": cards, "fates": fates}


def fate_of(site: Site, address: Address) -> Fate:
    store = site.runs.store
    try:
        latest = load(store, address.run_id)
        wait, ending = _ending(store, address)
    except RunNotFound:
        return Fate(address, "Deleted", "The run is no longer in the store.")
    is_due = (wait.due_at_ms or inf) <= (ending.at if ending else site.runs.host.clock())
    if isinstance(ending, Answered):
        verdict = _decision(wait, ending)
    elif is_due:
        verdict = "Expired" if wait.kind.is_for_a_person else "Woke"
    elif ending or latest.is_cancelling:
        verdict = "Cancelled"
    else:
        verdict = "On hold" if latest.has_stopped else "Answered, and waiting for other calls"
    of_call, has_gone_wrong = _of_call(store, latest, wait, ending)
    has_failed = latest.has_stopped and not latest.is_cancelled
    return Fate(
        address,
        verdict,
        f"{of_call} {_of_run(site, latest)}".strip(),
        is_final=ending is not None and not latest.has_work,
        is_bad=has_gone_wrong or has_failed,
    )


def _ending(store: Store, address: Address) -> tuple[Wait, Change | None]:
    """The wait as it was asked, and the change that ended it, if one has."""
    state = load(store, address.run_id, pause_seq(address.pause) or 0)
    wait = _waits_by_address(state).get(address)
    for change in follow(state, on_store(store.read, state.id, state.seq + 1, None)):
        still = _waits_by_address(state).get(address)
        if wait and not still:
            return wait, change
        wait = still
    if wait is None:
        raise RunNotFound(f"Run {state.id!r} is another run under the same id.")
    return wait, None


def _decision(wait: Wait, change: Answered) -> str:
    """Which answer was given, and by whom."""
    *parents, call_id = wait.call.id.split("/") if wait.call else [""]
    answers = change.forwarded[parents[0]] if parents else change
    if wait.reply:
        is_accepted = answers.message is None if isinstance(answers, Answered) else answers.accept
        return "Accepted" if is_accepted else "Replied to"
    for verb, decisions in (("Approved", answers.approvals), ("Rejected", answers.rejections)):
        for each in decisions:
            if wait.call and each.tool_call_id == "/".join([*parents[1:], call_id]):
                is_edited = each.input not in (None, wait.call.input)
                edited = f" as edited to {brief(plain(each.input), 200)}" if is_edited else ""
                return f"{verb}{edited} by {each.by}" if each.by else f"{verb}{edited}"
    return "Output supplied"


def _of_call(store: Store, root: RunState, wait: Wait, ending: Change | None) -> tuple[str, bool]:
    """Whether the tool ran, and whether that calls for attention."""
    if not wait.call or wait.reply:
        return "", False
    name = wait.call.name
    for again in waits_of(root) if ending else ():
        if again.call and again.call.id == wait.call.id:
            what = f"{name} {again.kind.phrase}{' again' if again.kind is wait.kind else ''}."
            return (what if again.kind.may_have_run else f"Nothing ran: {what}"), True
    asker = [root, *_askers(store, root, wait.call.id)][-1]
    call_id = wait.call.id.rpartition("/")[2]
    if call := asker.calls.get(call_id):
        if call in asker.calls_in_flight:
            return f"{name} has started.", False
        return f"{name} {'may have run' if call.may_have_run else 'has not run'}.", False
    stories = (story for story in looking_back(store, asker) if call_id in story.calls)
    return next((_of_result(story.calls[call_id]) for story in stories), ("", False))


def _of_result(call: Call) -> tuple[str, bool]:
    problem = brief(readable(call.result or "", only_error=True), 120)
    return {
        "ok": (f"{call.name} ran." if call.took_ms is not None else "", False),
        "error": (f"{call.name} failed: “{problem}”", True),
        "refused": (f"{call.name} did not run: “{problem}”", True),
        "unknown": (f"{call.name} may have run.", True),
    }.get(call.outcome, (f"{call.name} did not run.", False))


def is_mid_step(state: RunState) -> bool:
    """Whether the record ends in the middle of someone's work."""
    return state.status is RunStatus.AWAITING_MODEL or bool(state.calls_in_flight)


def _of_run(site: Site, state: RunState) -> str:
    if state.stop:
        reason = state.stop.error.message if state.stop.error else state.stop.reason
        return (
            "The run was cancelled." if state.is_cancelled else f"The run failed: {brief(reason)}"
        )
    if not state.has_work:
        return "The run has completed." if state.status is RunStatus.COMPLETED else ""
    if not site.is_unattended(state.id):
        return "The run carries on."
    if is_mid_step(state):
        return "Nobody is driving the run."
    if outdated := site.agent_for(state) and site.why_outdated():
        return f"{outdated} The run is left for a worker, or `turnwheel recover`."
    return "The run is ready for a worker."
