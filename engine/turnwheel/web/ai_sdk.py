"""The AI SDK's UI messages, and its stream of them, in versions 6 and 7."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from attrs import evolve

from turnwheel.web.chats import Decision, Incoming, user_message
from turnwheel.web.replies import Writer
from turnwheel.web.transcript import (
    BROKEN_OFF,
    CALL_FAILED,
    TURN_FAILED,
    Call,
    CallState,
    Said,
    Status,
    Step,
    Transcript,
    index_of,
    message_id,
)

Json = dict[str, Any]
_STATES: dict[CallState, str] = {
    "called": "input-available",
    "asking": "approval-requested",
    "answered": "approval-responded",
    "done": "output-available",
    "failed": "output-error",
    "rejected": "output-denied",
}
_FINISH_REASONS = {"completed": "stop", "waiting": "tool-calls"}
_encode = msgspec.json.Encoder().encode


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    approval: _Approval | None = None


class _Message(msgspec.Struct):
    id: str
    role: str
    parts: list[_Part]


class _Request(msgspec.Struct, rename="camel"):
    """The SDK's guide to stored chats sends the last message alone, as `message`."""

    id: str
    messages: list[_Message] = []
    message: _Message | None = None
    trigger: str | None = None
    message_id: str | None = None


def read_request(body: bytes) -> tuple[Incoming, StreamWriter]:
    request = msgspec.json.decode(body, type=_Request)
    messages = [request.message] if request.message else request.messages
    if not messages:
        raise ValueError("it has no `messages`")
    decisions = [
        Decision(approval.id, approval.approved, approval.reason)
        for message in messages
        for part in message.parts
        if part.state == _STATES["answered"]
        and (approval := part.approval)
        and approval.approved is not None
    ]
    # The client writes the stream into the message that it names, or else after its last.
    target = next((each for each in messages if each.id == request.message_id), messages[-1])
    if target.role != "user":
        return Incoming(request.id, decisions), StreamWriter(target)
    message = user_message(
        [part.text for part in target.parts if part.type == "text"],
        [(part.url, part.filename) for part in target.parts if part.type == "file"],
    )
    rewrites = request.trigger == "regenerate-message" or request.message_id == target.id
    return Incoming(request.id, decisions, message, target.id, rewrites), StreamWriter()


def history(transcript: Transcript) -> list[Json]:
    """The chat as `UIMessage`s. All the steps after one message of the user make one reply."""
    messages: list[Json] = []
    index = 0
    for entry in transcript.entries():
        if isinstance(entry, Said):
            index = entry.index
            messages.append(_user(entry))
        else:
            _reply_in(messages, index)["parts"] += _parts(entry)
    _reply_in(messages, index)["metadata"] = {"status": transcript.status}
    return [*messages, *map(_user, transcript.queued())]


def _reply_id(index: int) -> str:
    return f"{message_id(index)}-reply"


def _reply_in(messages: list[Json], index: int) -> Json:
    if not messages or messages[-1]["role"] == "user":
        messages.append({"id": _reply_id(index), "role": "assistant", "parts": []})
    return messages[-1]


def _user(said: Said) -> Json:
    parts: list[Json] = []
    for each in said.attachments:
        name = {"filename": each.name} if each.name else {}
        parts.append({"type": "file", "mediaType": each.media_type, "url": each.url, **name})
    parts += [{"type": "text", "text": said.text}] if said.text else []
    return {"id": message_id(said.index), "role": "user", "parts": parts}


def _parts(step: Step) -> Iterator[Json]:
    yield {"type": "step-start"}
    if step.text:
        yield {"type": "text", "text": step.text, "state": "done"}
    for call in step.calls:
        details: dict[str, Json] = {
            "asking": {"approval": {"id": call.approval_id}},
            "done": {"output": _output(call)},
            "failed": {"errorText": CALL_FAILED},
            "rejected": {"approval": {"id": call.id, "approved": False}},
        }
        part = {"type": f"tool-{call.name}", "toolCallId": call.id, "state": _STATES[call.state]}
        yield {**part, "input": call.input, "providerExecuted": True, **details.get(call.state, {})}


def _output(call: Call) -> Any:
    """A result is stored as text, and a page expects the object or the list that it was."""
    if not call.output or call.output[0] not in "{[":
        return call.output
    try:
        return msgspec.json.decode(call.output)
    except (ValueError, RecursionError):
        return call.output


def _event(type: str, **fields: Any) -> str:
    return f"data: {_encode({'type': type, **fields}).decode()}\n\n"


class StreamWriter(Writer):
    """Writes one reply. `continued` is the client's copy of it, which only says what to skip."""

    def __init__(self, continued: _Message | None = None) -> None:
        self.headers = {"x-vercel-ai-ui-message-stream": "v1"}
        self.continues = index_of(continued.id) if continued else None
        self._parts = continued.parts if continued else []
        self._rejected = {
            part.tool_call_id
            for part in self._parts
            if part.approval and part.approval.approved is False
        }
        self._is_in_step = self._is_step_empty = False

    def begin_reply(self, transcript: Transcript, index: int) -> Iterator[str]:
        yield _event("start", messageId=_reply_id(index), messageMetadata={"status": "running"})

    def held(self, steps: Sequence[Step]) -> tuple[Sequence[Step], Iterable[str]]:
        held: list[Step] = []
        unmatched = deque(steps)
        for is_boundary, group in groupby(self._parts, lambda part: part.type == "step-start"):
            if is_boundary:
                continue
            theirs = _their_step([*group], unmatched[0] if unmatched else None)
            if theirs is None:  # A dropped connection cut this step off, so it is their last.
                self._is_step_empty = True
                return held, [_event("reset-step")]
            if theirs.index >= 0:
                unmatched.popleft()
            held.append(theirs)
        return held, ()

    def begin_step(self, index: int) -> Iterator[str]:
        if not self._is_step_empty:
            yield from self._end_step()
            yield _event("start-step")
        self._is_in_step, self._is_step_empty = True, False

    def _end_step(self) -> list[str]:
        return [_event("finish-step")] if self._is_in_step else []

    def begin_text(self, index: int) -> str:
        return _event("text-start", id=str(index))

    def text(self, index: int, text: str) -> str:
        return _event("text-delta", id=str(index), delta=text)

    def end_text(self, index: int) -> str:
        return _event("text-end", id=str(index))

    def take_back(self, transcript: Transcript, index: int) -> Iterator[str]:
        """Version 6 has no such event. It reports an error, and a resume puts its text right."""
        self._is_step_empty = True
        yield _event("reset-step")

    def call(self, index: int, call: Call, before: Call | None) -> Iterator[str]:
        # `providerExecuted` tells the client that the call is not its own to run.
        ours = {"toolCallId": call.id, "providerExecuted": True}
        if before is None or call.state in ("called", "asking"):
            yield _event("tool-input-available", **ours, toolName=call.name, input=call.input)
        if call.state == "asking":
            yield _event("tool-approval-request", toolCallId=call.id, approvalId=call.approval_id)
        elif call.state == "rejected" or (call.id in self._rejected and "/" in call.id):
            # How a sub-agent's call ended is not in the transcript, but the client knows a refusal.
            yield _event("tool-output-denied", toolCallId=call.id)
        elif call.state == "done":
            yield _event("tool-output-available", **ours, output=_output(call))
        elif call.state == "failed":
            yield _event("tool-output-error", **ours, errorText=CALL_FAILED)

    def progress(self, call_id: str, text: str) -> str:
        return _event("data-progress", data={"toolCallId": call_id, "text": text}, transient=True)

    def ending(self, transcript: Transcript, status: Status) -> Iterator[str]:
        yield from self._end_step()
        if status == "failed":
            yield _event("message-metadata", messageMetadata={"status": status})
            yield _event("error", errorText=TURN_FAILED)
        else:
            reason = _FINISH_REASONS.get(status, "other")
            yield _event("finish", finishReason=reason, messageMetadata={"status": status})
        yield "data: [DONE]\n\n"

    def broken_off(self) -> str:
        return _event("error", errorText=BROKEN_OFF)


def _their_step(parts: Sequence[_Part], step: Step | None) -> Step | None:
    """The client's copy of `step`, or None if its text is not the stored one.

    A step that showed nothing but a sub-agent's question has left the transcript, and gets the
    index -1. A call that is not up to date counts as answered, so that its state is sent again.
    """
    text = "".join(part.text for part in parts if part.type == "text")
    stored = {call.id: call for call in step.calls} if step else {}
    calls = []
    for part in parts:
        if id := part.tool_call_id:
            call = stored.get(id) or Call(id, "", None)
            is_current = part.state == _STATES[call.state] and call.state != "asking"
            is_settled = id not in stored and (part.state or "").startswith("output-")
            calls += [] if is_settled else [call if is_current else evolve(call, state="answered")]
    if not text and not any(call.id in stored for call in calls):
        return Step(-1, "", calls)
    return Step(step.index, text, calls) if step and text == step.text else None
