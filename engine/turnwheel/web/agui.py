"""AG-UI's messages and events. A pause ends its run with interrupts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Literal

import msgspec
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from turnwheel.records.model import Citation
from turnwheel.web.chats import Answer, Incoming, user_message
from turnwheel.web.replies import Writer
from turnwheel.web.transcript import BROKEN_OFF, ID_PREFIX, Call, Ending, Prompt, Step, Transcript

# A snapshot renames the user's messages, so that a request which is sent twice can be told from
# one that comes back to a message.
_SEEN = "seen-"
_WAITING = "turnwheel:waiting"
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


class _Message(msgspec.Struct, rename="camel"):
    id: str
    role: str
    content: msgspec.Raw = msgspec.Raw()
    tool_call_id: str = ""
    error: str | None = None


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
    forwarded_props: Any = None


def read_request(body: bytes) -> tuple[Incoming, StreamWriter]:
    request = msgspec.json.decode(body, type=_Request)
    answers = [_answer(each) for each in request.resume or () if each.interrupt_id != _WAITING]
    results = takewhile(lambda message: message.role == "tool", reversed(request.messages))
    answers += map(_output, results)
    writer = StreamWriter(request.thread_id, request.run_id)
    if not request.messages or (last := request.messages[-1]).role != "user":
        return Incoming(request.thread_id, answers), writer
    content = msgspec.json.decode(last.content, type=str | list[_Part])
    parts = [_Part(content)] if isinstance(content, str) else content
    message = user_message(
        last.id.removeprefix(_SEEN),
        [part.text for part in parts if part.text],
        [(_url(p.source), _text_at(p.metadata, "filename")) for p in parts if p.text is None],
    )
    replaces = _text_at(request.forwarded_props, "replaces")
    incoming = Incoming(
        request.thread_id,
        answers,
        message,
        replaces and replaces.removeprefix(_SEEN),
        implies_regenerate=last.id.startswith(_SEEN) and not request.resume,
    )
    return incoming, writer


def _answer(entry: _Resume) -> Answer:
    if entry.status == "cancelled":
        return Answer(entry.interrupt_id, False)
    answer = msgspec.convert(entry.payload, _Answer)
    return Answer(entry.interrupt_id, answer.approved, answer.reason)


def _output(result: _Message) -> Answer:
    content = msgspec.json.decode(result.content)
    return Answer(result.tool_call_id, result.error is None, result.error, content)


def _url(source: _Source | None) -> str:
    if source is None:
        raise ValueError("a part of the message has neither `text` nor `source`")
    return (
        f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    )


def _text_at(fields: Any, name: str) -> str | None:
    text = fields.get(name) if isinstance(fields, dict) else None
    return text if isinstance(text, str) else None


def _snapshot(transcript: Transcript, before: int | None = None) -> str:
    """The client's messages become these, which stop short of the index `before`."""
    messages: list[Any] = []
    for entry in [*transcript.entries(), *transcript.queued()]:
        if before is not None and entry.index >= before:
            break
        if isinstance(entry, Step):
            messages += _step(entry)
        elif entry.is_from_user:
            messages.append(_user(entry))
    return _encode(ag.MessagesSnapshotEvent(messages=messages))


def _user(prompt: Prompt) -> ag.UserMessage:
    parts: list[Any] = [ag.TextPart(text=prompt.text)] if prompt.text else []
    for each in prompt.attachments:
        source: Any = ag.UrlSource(value=each.url)
        if each.url.startswith("data:"):
            source = ag.DataSource(value=each.url.partition(",")[2], mime_type=each.media_type)
        kind = ag.ImagePart if each.media_type.startswith("image/") else ag.DocumentPart
        parts.append(kind(source=source, metadata={"filename": each.name} if each.name else None))
    content = parts if prompt.attachments else prompt.text
    return ag.UserMessage(id=_SEEN + prompt.id, content=content)


def _id(index: int, kind: str = "text") -> str:
    return f"{ID_PREFIX}{index}" if kind == "text" else f"{ID_PREFIX}{index}-{kind}"


def _step(step: Step) -> Iterator[ag.Message]:
    calls = [
        ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=_input(call)))
        for call in step.calls
    ]
    if step.reasoning:
        yield ag.ReasoningMessage(id=_id(step.index, "reasoning"), content=step.reasoning)
    if step.text or calls:
        yield ag.AssistantMessage(
            id=_id(step.index),
            content=step.text or None,
            tool_calls=calls or None,
            metadata=_cited(step.sources),
        )
    yield from filter(None, map(_result, step.calls))


def _cited(sources: Sequence[Citation]) -> dict[str, Any] | None:
    return {"sources": [{"url": s.url, "title": s.title} for s in sources]} if sources else None


def _input(call: Call) -> str:
    return msgspec.json.encode(call.input).decode()


def _result(call: Call) -> ag.ToolMessage | None:
    if not (call.error or call.state == "done"):
        return None
    content = call.error or call.output or ""
    return ag.ToolMessage(
        id=f"result-{call.id}", tool_call_id=call.id, content=content, error=call.error
    )


def _pause(transcript: Transcript) -> ag.RunFinishedOutcome:
    """The caller's own questions, or the calls that its page runs, or the bare fact of a wait."""
    own = [*filter(transcript.rights.allows, transcript.questions().values())]
    interrupts = [
        ag.Interrupt(
            id=question.id,
            reason="tool_call",
            tool_call_id=question.call.id,
            response_schema=_ANSWER_SCHEMA,
            expires_at=_iso(question.due_at_ms) if question.due_at_ms else None,
        )
        for question in own
        if question.is_approval
    ]
    if own and not interrupts:
        return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[each.call.id for each in own])
    waiting = ag.Interrupt(id=_WAITING, reason=_WAITING)
    return ag.RunFinishedInterruptOutcome(interrupts=interrupts or [waiting])


def _iso(unix_ms: int) -> str:
    return datetime.fromtimestamp(unix_ms / 1000, UTC).isoformat(timespec="milliseconds")


class StreamWriter(Writer):
    """Writes one AG-UI run. Each reply begins with a snapshot, so a new run also resumes one."""

    spans_replies = True

    def __init__(self, thread_id: str, run_id: str) -> None:
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}

    def opening(self) -> Iterator[str]:
        yield _encode(ag.RunStartedEvent(**self._ids))

    def begin_reply(self, transcript: Transcript, prompt: Prompt) -> str:
        return _snapshot(transcript)

    def begin_part(self, kind: str, index: int) -> str:
        id = _id(index, kind)
        if kind == "text":
            return _encode(ag.TextMessageStartEvent(message_id=id, role="assistant"))
        span = _encode(ag.ReasoningStartEvent(message_id=id))
        return span + _encode(ag.ReasoningMessageStartEvent(message_id=id, role="reasoning"))

    def delta(self, kind: str, index: int, text: str) -> str:
        event = ag.TextMessageContentEvent if kind == "text" else ag.ReasoningMessageContentEvent
        return _encode(event(message_id=_id(index, kind), delta=text))

    def end_part(self, kind: str, index: int, sources: Sequence[Citation]) -> str:
        id = _id(index, kind)
        if kind == "text":
            return _encode(ag.TextMessageEndEvent(message_id=id, metadata=_cited(sources)))
        span = _encode(ag.ReasoningEndEvent(message_id=id))
        return _encode(ag.ReasoningMessageEndEvent(message_id=id)) + span

    def take_back(self, transcript: Transcript, index: int) -> str:
        return _snapshot(transcript, before=index)

    def call(self, index: int, call: Call, before: Call | None) -> Iterator[str]:
        id, parent = call.id, _id(index)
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

    def progress(self, report: dict[str, str]) -> str:
        return _encode(ag.CustomEvent(name="turnwheel.progress", value=report))

    def ending(self, transcript: Transcript, ending: Ending) -> Iterator[str]:
        status, notice = transcript.ending
        if notice:
            yield _encode(ag.RunErrorEvent(message=notice, code=status))
            return
        outcome: Any = ag.RunFinishedSuccessOutcome()
        if status == "waiting":
            yield _snapshot(transcript)  # The approver must see the final arguments.
            outcome = _pause(transcript)
        elif status == "stopped":
            outcome = ag.RunFinishedCancelledOutcome()
        yield _encode(ag.RunFinishedEvent(**self._ids, outcome=outcome))

    def broken_off(self) -> str:
        return _encode(ag.RunErrorEvent(message=BROKEN_OFF, code="broken_off"))
