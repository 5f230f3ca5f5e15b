"""Editing a message and regenerating an answer. Going back undoes nothing, and forgets no effect.

A request to go back is stored as a cancel, so that the calls in flight come back first.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from attrs import define

from turnwheel.errors import InvalidValue, RunNotFound
from turnwheel.features.background import NOT_THE_USER, end_run, result_in
from turnwheel.features.compaction import READ_RESULT
from turnwheel.kernel.calls import close_unstarted, refusal
from turnwheel.kernel.changes import Change, Described, Stopped
from turnwheel.kernel.open_calls import Reach
from turnwheel.kernel.results import asks_a_person
from turnwheel.kernel.state import Attempts, GoingBack, RunState, Stop, characters_of
from turnwheel.records.model import Message
from turnwheel.records.packed import PackedLog
from turnwheel.records.store import Store
from turnwheel.records.wording import brief, count, joined, said
from turnwheel.runtime.commands import cancel_family, open_run
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Host
from turnwheel.runtime.reading import load

_NOTE = (
    f"{NOT_THE_USER} The user has edited their message, and what followed it was removed. Nothing "
    "was undone. These calls were made there and had their effect, or may have, so do not repeat "
    "them:"
)
_IN_DOUBT = "This call was interrupted and may or may not have run: the user went back."
_STILL_OPEN = "It had not ended. It may be made again if another message says that it did not run."
_RESULT_CHARACTERS = 500


@define
class WentBack(Change):
    """Only the first `keep` messages stay, once `results` have closed the open calls.

    An edit then adds its `message`, the dropped `outcomes` of background calls that stay, and a
    `note` on the dropped calls that had an effect.
    """

    trigger = "go_back"

    keep: int
    results: Sequence[Message] = ()
    message: Message | None = None
    note: Message | None = None
    outcomes: Sequence[Message] = ()

    def apply(self, state: RunState) -> None:
        conversation, was_owned = state.conversation, state.driving.is_owned
        state.let_go()
        state.reopen()
        state.driving.is_owned = was_owned
        state.review = state.pause_id = state.going_back = None
        state.held_answers = ()
        self._drop_calls(state)
        self._drop_messages(state)
        turn = conversation.turn
        conversation.begin_turn()
        if not self.message:
            conversation.turn.requests = [index for index in turn.requests if index < self.keep]
            # A forced call whose result is kept must not be forced again.
            kept = conversation.messages[min(turn.requests, default=self.keep) :]
            conversation.turn.tools = turn.tools & {message.name for message in kept}
        for message in filter(None, (self.message, *self.outcomes, self.note)):
            conversation.add(message)
        # A cancel that came after the request still stands.
        state.is_cancelling, state.has_next_turn = not state.has_next_turn, False
        state.has_output = False
        state.deliver_waiting_messages()

    def _drop_calls(self, state: RunState) -> None:
        runs = [each.run_id for each in state.background.values() if each.reply_index >= self.keep]
        for call in state.calls.values():
            if call.child:
                runs.append(state.child_id(call.id))
                call.reset()
        state.dropped_runs = (*state.dropped_runs, *runs)
        for result in self.results:
            state.close_call(result)

    def _drop_messages(self, state: RunState) -> None:
        conversation, request, keep = state.conversation, state.request, self.keep
        messages = conversation.messages
        conversation.text_characters -= sum(map(characters_of, messages[keep:]))
        # Earlier requests and results still hold the old list.
        conversation.messages = (
            messages.first(keep) if isinstance(messages, PackedLog) else messages[:keep]
        )
        conversation.closed_positions.clear()
        conversation.forget_from(keep)
        request.view, request.counted_tokens, request.counted_messages = None, 0, 0
        request.made_at.message_count = min(request.made_at.message_count, keep)
        request.attempts = Attempts()
        if state.checkpointed:
            state.checkpointed.messages = min(state.checkpointed.messages, keep)

    def event(self, state: RunState) -> Described:
        return "run.went_back", {"keep": self.keep, "is_edit": self.message is not None}

    def line(self) -> str:
        return joined(f"keeps {count(self.keep, 'message')}", said(self.message) or "regenerates")


@define
class DroppedRunsEnded(Change):
    """The sub-agents and background calls of a dropped part have been told to stop.

    `note` tells the model of the effects that the sub-agents had had.
    """

    trigger = "end_dropped_runs"

    note: Message | None = None

    def apply(self, state: RunState) -> None:
        state.dropped_runs = ()
        if self.note:
            state.conversation.add(self.note)


def check_replaceable(state: RunState, index: object) -> int:
    messages = state.conversation.messages
    size = len(messages)
    if type(index) is int and -size <= index < size and _is_users_own(messages[index]):
        return index % size
    raise InvalidValue(
        f"replacing={index!r:.40} names no message of the user's in run {state.id!r}. Give the "
        "index in result.messages of one that the user wrote."
    )


def _is_users_own(message: Message) -> bool:
    return message.role == "user" and not message.hidden


def go_back(state: RunState, asked: GoingBack) -> WentBack | Stopped:
    messages, calls = state.conversation.messages, state.calls.values()
    results = close_unstarted(state, "the user went back", "cancelled")
    in_doubt = [call for call in calls if call.may_have_run]
    if asked.message is None:
        if in_doubt:  # The call stays in the conversation, so a person must still settle it.
            return Stopped(Stop("cancelled"), results, state.has_next_turn)
        return WentBack(_start_of_answer(state, results), results)
    results += tuple(refusal(call, _IN_DOUBT, "unknown") for call in in_doubt)
    keep = asked.replacing
    if not (keep < len(messages) and _is_users_own(messages[keep])):  # Another edit came first.
        return WentBack(len(messages) + len(results), results, asked.message)
    # What a sub-agent has done is read from its own run, once that has been ended.
    delegated = {call.id for call in calls if call.child and not call.child.is_in_background}
    dropped = [*messages[keep:], *(each for each in results if each.tool_call_id not in delegated)]
    ids = {call.id for message in dropped for call in message.tool_calls}
    outcomes = [m for m in dropped if _is_outcome(m) and m.tool_call_id not in ids]
    effects = _effects(state, [each for each in dropped if each not in outcomes])
    return WentBack(keep, results, asked.message, _note(effects), outcomes)


def _is_outcome(message: Message) -> bool:
    return message.role == "user" and message.background and message.tool_call_id is not None


def _start_of_answer(state: RunState, closing: Sequence[Message]) -> int:
    """The place after the user's last words, or after the last call that may have had an effect."""
    messages = state.conversation.messages
    keep = len(messages) + len(closing)
    if any(_may_have_had_effect(state, result) for result in closing):
        return keep
    for index in reversed(range(len(messages))):
        message = messages[index]
        if _is_users_own(message) or message.background or _may_have_had_effect(state, message):
            break
        if message.role != "tool":
            keep = index
    return keep


def _may_have_had_effect(state: RunState, message: Message) -> bool:
    if message.outcome is None or message.name == READ_RESULT.id:
        return False
    reach = state.conversation.tool_reach.get(message.name or "", Reach.WRITES)
    if message.outcome == "error":  # A sub-agent or a program can fail after some of its work.
        return reach == Reach.DELEGATES
    return reach != Reach.READS and message.outcome in ("ok", "unknown")


def _note(effects: list[str]) -> Message | None:
    text = "\n".join([_NOTE, *effects])
    return Message("user", text, hidden=True, background=True) if effects else None


def _effects(state: RunState, dropped: Sequence[Message]) -> list[str]:
    """A line for each of the `dropped` results whose call changed something, or may have."""
    calls = {call.id: call for message in dropped for call in message.tool_calls}
    # A background call's outcome takes the place of the result which said that it had begun.
    results = {message.tool_call_id: message for message in dropped if message.tool_call_id}
    notes = (message for message in dropped if message.background and not message.tool_call_id)
    lines = [line for note in notes for line in note.content.splitlines()[1:]]
    for id, message in results.items():
        if _may_have_had_effect(state, message):
            told = {"tool": message.name, "arguments": message.input_of(calls[id])}
            lines.append(json.dumps({**told, **_ending(message)}))
    return lines


def _ending(message: Message) -> dict[str, object]:
    if message.background and not _is_outcome(message):
        return {"outcome": "open", "result": _STILL_OPEN}
    result = result_in(message) if message.background else message.content
    if not message.partial:  # A partial failure lists effects, of which none may be left out.
        result = brief(result, _RESULT_CHARACTERS)
    return {"outcome": message.outcome, "result": result}


def _effects_within(store: Store, run_id: str) -> list[str]:
    """The effects of a sub-agent's run. A background run tells of its own."""
    try:
        state = load(store, run_id)
    except RunNotFound:  # It was never made.
        return []
    if state.origin.background:
        return []
    calls = state.calls.values()
    in_doubt = [refusal(c, _IN_DOUBT, "unknown") for c in calls if c.may_have_run and not c.child]
    deeper = (_effects_within(store, state.child_id(call.id)) for call in calls if call.child)
    return [*_effects(state, [*state.conversation.messages, *in_doubt]), *chain(*deeper)]


async def end_dropped_runs(io: IO, host: Host, state: RunState) -> None:
    """A background call that has begun to run, and asks nothing, goes on to its outcome."""
    for run_id in state.dropped_runs:
        with suppress(RunNotFound):
            run = (await open_run(io, host, run_id)).state
            if not run.origin.background:
                await io.offload(cancel_family, host, run)
            elif asks_a_person(run) or any(not call.tries for call in run.calls.values()):
                await end_run(io, host, run_id)


async def end_and_record(driver: Driver) -> None:
    io, host, effects = driver.io, driver.journal.host, []
    await end_dropped_runs(io, host, driver.state)
    for run_id in driver.state.dropped_runs:
        effects += await io.offload(_effects_within, host.store, run_id)
    driver.journal.record(DroppedRunsEnded(_note(effects)))
