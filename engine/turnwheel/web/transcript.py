"""What a caller may see of a run. Nothing reaches a browser but through here."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from typing import Any, Literal, NamedTuple

from attrs import define, evolve, frozen

from turnwheel.errors import RunNotFound
from turnwheel.features.background import result_in
from turnwheel.kernel.open_calls import OpenCall
from turnwheel.kernel.results import waits_of
from turnwheel.kernel.state import RunState, StopKind
from turnwheel.kernel.waits import APPROVAL, EXTERNAL_OUTPUT, Asked
from turnwheel.records.model import CallOutcome, Citation, Message, ToolCall
from turnwheel.records.runs import COMPLETED, PAUSED
from turnwheel.records.store import Store
from turnwheel.runtime.journal import SignalBody
from turnwheel.runtime.reading import load

CallState = Literal["called", "asking", "for_the_page", "answered", "done", "failed", "rejected"]
Status = Literal["running", "waiting", "queued", "overtaken", "completed", "stopped", "failed"]

BROKEN_OFF = "The stream broke off. Resume it to see the rest."
TURN_FAILED = "The assistant could not finish its reply."
BUDGET_SPENT = "This chat has reached its limit."
BUDGET_STOPS: tuple[StopKind, ...] = ("max_tokens", "max_cost", "max_seconds")
ID_PREFIX = "stored-"
_CALL_ERRORS: dict[CallOutcome | None, str] = {
    "error": "The call did not succeed.",
    "refused": "The call did not succeed.",
    "rejected": "The call was rejected.",
    "expired": "Nobody answered in time, so the call was not made.",
    "cancelled": "The call was cancelled.",
    "unknown": "This may have gone through. Please do not repeat it until it has been checked.",
}
_PARTLY_DONE = "This stopped partway. Please check what went through before you repeat it."


@frozen
class Call:
    """A tool call that the caller may see. `approval_id` names the question that it asks them."""

    id: str
    name: str
    input: Any
    state: CallState = "called"
    output: str | None = None
    error: str | None = None
    approval_id: str | None = None
    due_at_ms: int | None = None


@frozen
class Step:
    """One reply of the model, which stands at `index` in the conversation."""

    index: int
    text: str
    calls: Sequence[Call] = ()
    reasoning: str = ""
    sources: Sequence[Citation] = ()


class Attachment(NamedTuple):
    url: str
    media_type: str
    name: str | None


@frozen
class Prompt:
    """What begins a reply: a message of the user, or else a background call's outcome."""

    index: int
    id: str
    text: str = ""
    attachments: Sequence[Attachment] = ()
    is_from_user: bool = True

    @property
    def reply_id(self) -> str:
        return f"{self.id}-reply"


class Ending(NamedTuple):
    """How a reply stands, and what its reader should be told of that."""

    status: Status
    notice: str | None = None

    @classmethod
    def of(cls, stop: StopKind) -> Ending:
        if stop == "error":
            return cls("failed", TURN_FAILED)
        return cls("stopped", BUDGET_SPENT if stop in BUDGET_STOPS else None)


class Question(NamedTuple):
    """A call that waits for an approval, or for its output."""

    call: ToolCall
    is_approval: bool
    asked: Asked
    due_at_ms: int | None

    @property
    def id(self) -> str:
        """An approval's id fits no later question about the same call."""
        return f"{self.asked.pause_id}:{self.call.id}" if self.is_approval else self.call.id


@frozen
class Rights:
    """What the app shows to every caller, and what this one may answer."""

    show_tools: Container[str]
    show_reasoning: bool
    show_sources: bool
    may_approve: Container[str] = ()
    may_answer: Container[str] = ()

    def shows_call(self, name: str) -> bool:
        return name in self.may_approve or self.shows_output(name)

    def shows_output(self, name: str) -> bool:
        return name in self.show_tools or name in self.may_answer

    def shows_delta(self, kind: str) -> bool:
        return kind == "text" or (kind == "reasoning" and self.show_reasoning)

    def allows(self, question: Question) -> bool:
        return question.call.name in (self.may_approve if question.is_approval else self.may_answer)


@define
class Transcript:
    """A view of `state`, which may move on beneath it."""

    state: RunState
    rights: Rights
    signals: Sequence[SignalBody] = ()

    @property
    def ending(self) -> Ending:
        """How the latest reply stands."""
        state = self.state
        if state.stop:
            return Ending.of(state.stop.kind)
        if state.status is COMPLETED:
            return Ending("completed")
        return Ending("waiting" if state.status is PAUSED and not state.has_work else "running")

    def ending_before(self, prompt: Prompt) -> Ending:
        """How the reply that came before `prompt` ended."""
        stop = self.state.conversation.endings.get(prompt.index)
        return Ending.of(stop) if stop else Ending("completed")

    def prompts(self) -> Iterator[Prompt]:
        """The prompts that the model has been given, from the latest back."""
        return filter(None, map(self._prompt, reversed(range(len(self._messages)))))

    def entries(self, start: int = 0) -> Iterator[Prompt | Step]:
        for index in range(start, len(self._messages)):
            if entry := self._prompt(index) or self._step(index):
                yield entry

    def queued(self) -> list[Prompt]:
        """Messages that wait, each with the index that it will have once every call is closed."""
        conversation = self.state.conversation
        unread = [
            signal.message
            for signal in self.signals
            if signal.message and signal.key and signal.key not in conversation.keys
        ]
        first = len(self._messages) + len(self.state.calls)
        waiting = enumerate([*conversation.waiting, *dict.fromkeys(unread)], first)
        return [_said(index, message) for index, message in waiting if not message.hidden]

    def questions(self) -> dict[str, Question]:
        """The approvals and outputs that the run has asked for, by their ids."""
        asked = (
            Question(wait.call, wait.kind is APPROVAL, wait.asked, wait.due_at_ms)
            for wait in waits_of(self.state)
            if wait.kind in (APPROVAL, EXTERNAL_OUTPUT) and wait.call and wait.asked
        )
        return {question.id: question for question in asked}

    def inner_call(self, store: Store, shown: Call) -> Call:
        """How a sub-agent's call that has been answered stands, without its output."""
        *parents, id = shown.id.split("/")
        state = self.state
        with suppress(RunNotFound):
            for parent in parents:
                state = load(store, state.child_id(parent))
        results = (m for m in reversed(state.conversation.messages) if m.tool_call_id == id)
        if result := next(results, None):
            ended = self._closed_call(ToolCall(id, shown.name, shown.input), result)
            return evolve(shown, state=ended.state, error=ended.error)
        if id in state.calls and not state.calls[id].may_have_run:
            return evolve(shown, state="called")
        return evolve(shown, state="failed", error=_CALL_ERRORS["unknown"])

    @property
    def _messages(self) -> Sequence[Message]:
        return self.state.conversation.messages

    def _prompt(self, index: int) -> Prompt | None:
        message = self._messages[index]
        if message.role != "user":
            return None
        if not message.hidden:
            return _said(index, message)
        # An outcome that arrives in the middle of a turn does not cut that turn's reply in two.
        before = self._messages[index - 1]
        is_between_turns = before.role == "assistant" or index in self.state.conversation.endings
        if message.background and is_between_turns:
            return Prompt(index, f"{ID_PREFIX}{index}", is_from_user=False)
        return None

    def _step(self, index: int) -> Step | None:
        message, rights = self._messages[index], self.rights
        if message.role != "assistant" or message.hidden:
            return None
        text = "\n\n".join(filter(None, [message.narration, message.content]))
        calls = self._calls(index) if message.tool_calls else []
        reasoning = message.reasoning if rights.show_reasoning else ""
        cited = message.citations if rights.show_sources and text else ()
        sources = [*dict.fromkeys(Citation(each.url, each.title) for each in cited)]
        return Step(index, text, calls, reasoning, sources) if text or calls or reasoning else None

    def _calls(self, index: int) -> list[Call]:
        messages, rights = self._messages, self.rights
        later = (messages[at] for at in range(index + 1, len(messages)))
        results = {m.tool_call_id: m for m in takewhile(lambda m: m.role == "tool", later)}
        calls = {
            call.id: shown
            for call in messages[index].tool_calls
            if rights.shows_call(call.name)
            and (shown := self._call(call, results.get(call.id), index))
        }
        # A sub-agent's questions are among these, and stand beside the step's own calls.
        is_open = any(call.id in self.state.calls for call in messages[index].tool_calls)
        for question in filter(rights.allows, self.questions().values() if is_open else ()):
            call = question.call
            shown = calls[call.id] = Call(call.id, call.name, call.input, "for_the_page")
            if question.is_approval:
                calls[call.id] = evolve(
                    shown, state="asking", approval_id=question.id, due_at_ms=question.due_at_ms
                )
        return [*calls.values()]

    def _call(self, call: ToolCall, result: Message | None, index: int) -> Call | None:
        if result is None:
            return self._open_call(self.state.calls[call.id])
        if result.background:
            if call.id in self.state.background:
                return Call(call.id, call.name, call.input)
            if not (outcome := self._outcome_of(call, index)):
                return None  # A fork does not inherit it, so nothing true can be said.
            result = evolve(outcome, content=result_in(outcome))
        return self._closed_call(call, result)

    def _closed_call(self, call: ToolCall, result: Message) -> Call:
        shown = partial(Call, call.id, call.name, result.input_of(call))
        if error := _PARTLY_DONE if result.partial else _CALL_ERRORS.get(result.outcome):
            return shown("rejected" if result.outcome == "rejected" else "failed", error=error)
        return shown("done", result.content if self.rights.shows_output(call.name) else None)

    def _open_call(self, call: OpenCall) -> Call:
        input = call.arguments.shown if call.arguments.is_edited else call.asked
        # A cancel leaves a call open if it may have run, and a doubt waits for a person.
        if self.state.is_cancelled or any(each.kind == "interrupted" for each in call.questions):
            return Call(call.id, call.name, input, "failed", error=_CALL_ERRORS["unknown"])
        return Call(call.id, call.name, input)

    def _outcome_of(self, call: ToolCall, index: int) -> Message | None:
        """The message that told how a background call ended."""
        later = (self._messages[at] for at in range(index, len(self._messages)))
        told = (m for m in chain(later, self.state.conversation.waiting) if m.role == "user")
        return next((message for message in told if message.tool_call_id == call.id), None)


def _said(index: int, message: Message) -> Prompt:
    attached = [_attachment(each.url, each.name, "image/*") for each in message.images]
    attached += [_attachment(f.url, f.name, "application/octet-stream") for f in message.files]
    return Prompt(index, message.id or f"{ID_PREFIX}{index}", message.content, attached)


def _attachment(url: str, name: str | None, type_of_a_link: str) -> Attachment:
    found = re.match(r"data:([^;,]+)", url)
    return Attachment(url, found[1] if found else type_of_a_link, name)
