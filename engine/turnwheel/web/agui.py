"""AG-UI's messages and events. A pause ends its run with interrupts."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from turnwheel.web.chats import Decision, Incoming, user_message
from turnwheel.web.replies import Writer
from turnwheel.web.transcript import (
    BROKEN_OFF,
    CALL_FAILED,
    TURN_FAILED,
    Call,
    Said,
    Status,
    Step,
    Transcript,
    message_id,
)

_WAITING = "turnwheel:waiting"
_ERRORS = {"failed": CALL_FAILED, "rejected": "The call was rejected."}
_encode = EventEncoder().encode
_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    """An edit of the arguments is refused, because the call would run without it."""

    approved: bool
    reason: str | None = None


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(msgspec.Struct):
    text: str | None = None
    source: _Source | None = None
    metadata: Any = None


class _Message(msgspec.Struct):
    id: str
    role: str
    content: msgspec.Raw = msgspec.Raw()


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Request(msgspec.Struct, rename="camel"):
    """The part of a `RunAgentInput` that is used.

    The package's own model would list every fault of a large request before it refused it.
    """

    thread_id: str
    run_id: str
    messages: list[_Message]
    resume: list[_Resume] | None = None


def read_request(body: bytes) -> tuple[Incoming, StreamWriter]:
    request = msgspec.json.decode(body, type=_Request)
    decisions = [_decision(each) for each in request.resume or () if each.interrupt_id != _WAITING]
    writer = StreamWriter(request.thread_id, request.run_id)
    if not request.messages or (last := request.messages[-1]).role != "user":
        return Incoming(request.thread_id, decisions), writer
    content = msgspec.json.decode(last.content, type=str | list[_Part])
    parts = [_Part(content)] if isinstance(content, str) else content
    message = user_message(
        [part.text for part in parts if part.text],
        [(_url(part.source), _filename(part)) for part in parts if part.text is None],
    )
    return Incoming(request.thread_id, decisions, message, last.id), writer


def _decision(entry: _Resume) -> Decision:
    if entry.status == "cancelled":
        return Decision(entry.interrupt_id, False)
    answer = msgspec.convert(entry.payload, _Answer)
    return Decision(entry.interrupt_id, answer.approved, answer.reason)


def _url(source: _Source | None) -> str:
    if source is None:
        raise ValueError("a part of the message has neither `text` nor `source`")
    return (
        f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    )


def _filename(part: _Part) -> str | None:
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return name if isinstance(name, str) else None


def _snapshot(transcript: Transcript, before: int | None = None) -> str:
    """The client's messages become these, which stop short of the index `before`."""
    messages: list[Any] = []
    for entry in [*transcript.entries(), *transcript.queued()]:
        if before is None or entry.index < before:
            messages += [_user(entry)] if isinstance(entry, Said) else _step(entry)
    return _encode(ag.MessagesSnapshotEvent(messages=messages))


def _user(said: Said) -> ag.UserMessage:
    parts: list[Any] = [ag.TextPart(text=said.text)] if said.text else []
    for each in said.attachments:
        source: Any = ag.UrlSource(value=each.url)
        if each.url.startswith("data:"):
            source = ag.DataSource(value=each.url.partition(",")[2], mime_type=each.media_type)
        if each.media_type.startswith("image/"):
            parts.append(ag.ImagePart(source=source))
        else:
            named = {"filename": each.name} if each.name else None
            parts.append(ag.DocumentPart(source=source, metadata=named))
    content = parts if said.attachments else said.text
    return ag.UserMessage(id=message_id(said.index), content=content)


def _step(step: Step) -> Iterator[ag.AssistantMessage | ag.ToolMessage]:
    calls = [
        ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=_input(call)))
        for call in step.calls
    ]
    id = message_id(step.index)
    yield ag.AssistantMessage(id=id, content=step.text or None, tool_calls=calls or None)
    for call in step.calls:
        if result := _result(call):
            yield result


def _input(call: Call) -> str:
    return msgspec.json.encode(call.input).decode()


def _result(call: Call) -> ag.ToolMessage | None:
    error = _ERRORS.get(call.state)
    if not (error or call.state == "done"):
        return None
    content = error or call.output or ""
    return ag.ToolMessage(
        id=f"result-{call.id}", tool_call_id=call.id, content=content, error=error
    )


def _interrupts(transcript: Transcript) -> list[ag.Interrupt]:
    """The caller's own questions, or else the bare fact that the run waits."""
    steps = (e for e in transcript.entries(transcript.latest_said) if isinstance(e, Step))
    asked = [
        ag.Interrupt(
            id=call.approval_id,
            reason="tool_call",
            tool_call_id=call.id,
            response_schema=_ANSWER_SCHEMA,
            expires_at=_iso(call.due_at_ms) if call.due_at_ms else None,
        )
        for step in steps
        for call in step.calls
        if call.approval_id
    ]
    return asked or [ag.Interrupt(id=_WAITING, reason=_WAITING)]


def _iso(unix_ms: int) -> str:
    return datetime.fromtimestamp(unix_ms / 1000, UTC).isoformat(timespec="milliseconds")


class StreamWriter(Writer):
    """Writes one AG-UI run. Each reply begins with a snapshot, so a new run also resumes one."""

    spans_replies = True

    def __init__(self, thread_id: str, run_id: str) -> None:
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}

    def opening(self) -> Iterator[str]:
        yield _encode(ag.RunStartedEvent(**self._ids))

    def begin_reply(self, transcript: Transcript, index: int) -> Iterator[str]:
        yield _snapshot(transcript)

    def begin_text(self, index: int) -> str:
        return _encode(ag.TextMessageStartEvent(message_id=message_id(index), role="assistant"))

    def text(self, index: int, text: str) -> str:
        return _encode(ag.TextMessageContentEvent(message_id=message_id(index), delta=text))

    def end_text(self, index: int) -> str:
        return _encode(ag.TextMessageEndEvent(message_id=message_id(index)))

    def take_back(self, transcript: Transcript, index: int) -> Iterator[str]:
        yield _snapshot(transcript, before=index)

    def call(self, index: int, call: Call, before: Call | None) -> Iterator[str]:
        id, parent = call.id, message_id(index)
        if before is None:
            events = [
                ag.ToolCallStartEvent(
                    tool_call_id=id, tool_call_name=call.name, parent_message_id=parent
                ),
                ag.ToolCallArgsEvent(tool_call_id=id, delta=_input(call)),
                ag.ToolCallEndEvent(tool_call_id=id),
            ]
            yield from map(_encode, events)
        if result := _result(call):
            yield _encode(
                ag.ToolCallResultEvent(
                    message_id=result.id, tool_call_id=id, content=result.content
                )
            )

    def progress(self, call_id: str, text: str) -> str:
        value = {"toolCallId": call_id, "text": text}
        return _encode(ag.CustomEvent(name="turnwheel.progress", value=value))

    def ending(self, transcript: Transcript, status: Status) -> Iterator[str]:
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if transcript.status == "failed":
            yield _encode(ag.RunErrorEvent(message=TURN_FAILED, code="failed"))
            return
        if transcript.status == "waiting":
            yield _snapshot(transcript)  # The approver must see the final arguments.
            outcome = ag.RunFinishedInterruptOutcome(interrupts=_interrupts(transcript))
        elif transcript.status == "stopped":
            outcome = ag.RunFinishedCancelledOutcome()
        yield _encode(ag.RunFinishedEvent(**self._ids, outcome=outcome))

    def broken_off(self) -> str:
        return _encode(ag.RunErrorEvent(message=BROKEN_OFF, code="broken_off"))
