"""What a caller may see of a run. Nothing reaches a browser but through here."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from attrs import evolve, frozen

from turnwheel.kernel.results import waits_of
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import APPROVAL
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.runs import COMPLETED, PAUSED

CallState = Literal["called", "asking", "answered", "done", "failed", "rejected"]
Status = Literal["running", "waiting", "queued", "overtaken", "completed", "stopped", "failed"]

CALL_FAILED = "The call did not succeed."
TURN_FAILED = "The assistant could not finish its reply."
BROKEN_OFF = "The stream broke off. Resume it to see the rest."
_ID_PREFIX = "stored-"


def message_id(index: int) -> str:
    return f"{_ID_PREFIX}{index}"


def index_of(id: str) -> int | None:
    """The place in the conversation that one of our ids names."""
    digits = id.removeprefix(_ID_PREFIX).partition("-")[0]
    is_ours = id.startswith(_ID_PREFIX) and digits.isdecimal() and len(digits) < 10
    return int(digits) if is_ours else None


@frozen
class Call:
    """A tool call that the caller may see. `approval_id` names the question that it asks them."""

    id: str
    name: str
    input: Any
    state: CallState = "called"
    output: str | None = None
    approval_id: str | None = None
    due_at_ms: int | None = None


@frozen
class Step:
    """One reply of the model, which stands at `index` in the conversation."""

    index: int
    text: str
    calls: Sequence[Call] = ()


class Question(NamedTuple):
    call: ToolCall
    due_at_ms: int | None


class Attachment(NamedTuple):
    url: str
    media_type: str
    name: str | None


@frozen
class Said:
    """One message of the user."""

    index: int
    text: str
    attachments: Sequence[Attachment]


@frozen
class Transcript:
    """A view of `state`, which may move on beneath it."""

    state: RunState
    show_tools: Container[str]
    may_approve: Container[str]

    @property
    def status(self) -> Status:
        state = self.state
        if state.stop:
            return "failed" if state.stop.error else "stopped"
        if state.status is COMPLETED:
            return "completed"
        return "waiting" if state.status is PAUSED and not state.has_work else "running"

    @property
    def latest_said(self) -> int:
        """The index of the last message of the user that the model has been given."""
        messages = self.state.conversation.messages
        return next(at for at in reversed(range(len(messages))) if _is_said(messages[at]))

    def questions(self) -> dict[str, Question]:
        """The approvals that the run waits for, by an id that fits no later question."""
        state = self.state
        return {
            f"{state.pause_id}:{wait.call.id}": Question(wait.call, wait.due_at_ms)
            for wait in (waits_of(state) if state.status is PAUSED else ())
            if wait.kind is APPROVAL and wait.call
        }

    def entries(self, start: int = 0) -> Iterator[Said | Step]:
        messages = self.state.conversation.messages
        for index in range(start, len(messages)):
            message = messages[index]
            if _is_said(message):
                yield _said(index, message)
            elif message.role == "assistant" and not message.hidden:
                text = "\n\n".join(filter(None, [message.narration, message.content]))
                calls = self._calls(index) if message.tool_calls else []
                if text or calls:
                    yield Step(index, text, calls)

    def queued(self) -> list[Said]:
        """Messages that wait, each with the index that it will have once every call is closed."""
        conversation = self.state.conversation
        waiting = enumerate(
            conversation.waiting, len(conversation.messages) + len(self.state.calls)
        )
        return [_said(index, message) for index, message in waiting if _is_said(message)]

    def _calls(self, index: int) -> list[Call]:
        messages, open_calls = self.state.conversation.messages, self.state.calls
        later = (messages[at] for at in range(index + 1, len(messages)))
        results = {m.tool_call_id: m for m in takewhile(lambda m: m.role == "tool", later)}
        calls = {
            call.id: self._call(call, results.get(call.id))
            for call in messages[index].tool_calls
            if call.name in self.show_tools or call.name in self.may_approve
        }
        # A sub-agent's questions are among these, and stand beside the step's own calls.
        is_open = any(call.id in open_calls for call in messages[index].tool_calls)
        for id, asked in self.questions().items() if is_open else ():
            if (call := asked.call).name in self.may_approve:
                shown = Call(call.id, call.name, call.input, "asking")
                calls[call.id] = evolve(shown, approval_id=id, due_at_ms=asked.due_at_ms)
        return [*calls.values()]

    def _call(self, call: ToolCall, result: Message | None) -> Call:
        shown = partial(Call, call.id, call.name, call.input)
        if result is None:  # A cancel leaves a sub-agent's call open until the next turn.
            return shown("failed" if self.state.is_cancelled else "called")
        if result.is_error:
            return shown("rejected" if result.outcome == "rejected" else "failed")
        output = result.content if call.name in self.show_tools else None
        return shown("done", output)


def _is_said(message: Message) -> bool:
    return message.role == "user" and not message.hidden


def _said(index: int, message: Message) -> Said:
    attached = [_attachment(each.url, None, "image/*") for each in message.images]
    attached += [_attachment(f.url, f.name, "application/octet-stream") for f in message.files]
    return Said(index, message.content, attached)


def _attachment(url: str, name: str | None, type_of_a_link: str) -> Attachment:
    found = re.match(r"data:([^;,]+)", url)
    return Attachment(url, found[1] if found else type_of_a_link, name)
