"""The AI SDK's UI messages, and its stream of them, in versions 6 and 7."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from attrs import evolve

from turnwheel.records.model import Citation
from turnwheel.web.chats import Answer, Incoming, user_message
from turnwheel.web.replies import Writer
from turnwheel.web.transcript import BROKEN_OFF, Call, CallState, Ending, Prompt, Step, Transcript

Json = dict[str, Any]
_STATES: dict[CallState, str] = {
    "called": "input-available",
    "asking": "approval-requested",
    "for_the_page": "input-available",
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
    provider_executed: bool = False
    output: Any = None
    error_text: str | None = None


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
    replaces: str | None = None
    tools: msgspec.Raw = msgspec.Raw()  # Only assistant-ui sends these.


def read_request(body: bytes) -> tuple[Incoming, StreamWriter]:
    request = msgspec.json.decode(body, type=_Request)
    messages = [request.message] if request.message else request.messages
    if not messages:
        raise ValueError("it has no `messages`")
    # The client writes the stream into the message that it names, or else after its last.
    target = next((each for each in messages if each.id == request.message_id), messages[-1])
    regenerates = request.trigger == "regenerate-message"
    if target.role != "user":
        if regenerates:
            return Incoming(request.id, regenerates=True), StreamWriter()
        # An answer elsewhere was never sent as one, and its caller may think that it is void.
        return Incoming(request.id, [*_answers(target)]), StreamWriter(target)
    message = user_message(
        target.id,
        [part.text for part in target.parts if part.type == "text"],
        [(part.url, part.filename) for part in target.parts if part.type == "file"],
    )
    is_edited = request.message_id == target.id and not regenerates
    incoming = Incoming(
        request.id,
        message=message,
        replaces=target.id if is_edited else request.replaces,
        keeps={each.id for each in messages} if request.tools and request.messages else None,
        regenerates=regenerates,
        holds_no_more=not request.message,
    )
    return incoming, StreamWriter()


def _answers(message: _Message) -> Iterator[Answer]:
    for part in message.parts:
        approval, call_id = part.approval, part.tool_call_id
        if part.state == _STATES["answered"] and approval and approval.approved is not None:
            yield Answer(approval.id, approval.approved, approval.reason)
        elif part.state in (_STATES["done"], _STATES["failed"]) and not part.provider_executed:
            yield Answer(call_id or "", part.state == _STATES["done"], part.error_text, part.output)


def history(transcript: Transcript, start: int = 0) -> list[Json]:
    """The chat as `UIMessage`s, from the prompt at `start`. A prompt's steps make one reply."""
    messages: list[Json] = []
    reply: Json = {"parts": []}
    for entry in transcript.entries(start):
        if isinstance(entry, Step):
            reply["parts"] += _parts(entry)
            continue
        ending = transcript.ending_before(entry)
        if "id" in reply and (reply["parts"] or ending.status != "completed"):
            messages.append({**reply, "metadata": _metadata(ending)})
        messages += [_user(entry)] if entry.is_from_user else []
        reply = {"id": entry.reply_id, "role": "assistant", "parts": []}
    messages.append({**reply, "metadata": _metadata(transcript.ending)})
    queued = {"metadata": {"status": "queued"}}
    return messages + [_user(prompt) | queued for prompt in transcript.queued()]


def _metadata(ending: Ending) -> Json:
    return {"status": ending.status} | ({"notice": ending.notice} if ending.notice else {})


def _user(prompt: Prompt) -> Json:
    parts: list[Json] = []
    for each in prompt.attachments:
        name = {"filename": each.name} if each.name else {}
        parts.append({"type": "file", "mediaType": each.media_type, "url": each.url, **name})
    parts += [{"type": "text", "text": prompt.text}] if prompt.text else []
    return {"id": prompt.id, "role": "user", "parts": parts}


def _parts(step: Step) -> Iterator[Json]:
    yield {"type": "step-start"}
    for kind, text in (("reasoning", step.reasoning), ("text", step.text)):
        if text:
            yield {"type": kind, "text": text, "state": "done"}
    yield from _sources(step.index, step.sources)
    for call in step.calls:
        details: dict[str, Json] = {
            "asking": {"approval": {"id": call.approval_id}},
            "done": {"output": _output(call)},
            "failed": {"errorText": call.error},
            "rejected": {"approval": {"id": call.id, "approved": False}},
        }
        part = {"type": f"tool-{call.name}", "state": _STATES[call.state], "input": call.input}
        yield part | _whose(call) | details.get(call.state, {})


def _whose(call: Call) -> Json:
    """`providerExecuted` tells the client that the call is not its own to run."""
    return {"toolCallId": call.id, "providerExecuted": call.state != "for_the_page"}


def _sources(index: int, sources: Sequence[Citation]) -> Iterator[Json]:
    for number, source in enumerate(sources):
        named = {"sourceId": f"{index}-{number}", "title": source.title or source.url or ""}
        if source.url:
            yield {"type": "source-url", "url": source.url, **named}
        else:
            yield {"type": "source-document", "mediaType": "application/octet-stream", **named}


def _output(call: Call) -> Any:
    """A result is stored as text, and a page expects the object or the list that it was."""
    if not call.output or call.output[0] not in "{[":
        return call.output
    try:
        return msgspec.json.decode(call.output)
    except (ValueError, RecursionError):
        return call.output


def event(type: str, **fields: Any) -> str:
    return f"data: {_encode({'type': type, **fields}).decode()}\n\n"


class StreamWriter(Writer):
    """Writes one reply. `continued` is the client's copy of it, which only says what to skip."""

    def __init__(self, continued: _Message | None = None) -> None:
        self.headers = {"x-vercel-ai-ui-message-stream": "v1"}
        self.continues = continued.id if continued else None
        self._parts = continued.parts if continued else []
        self._is_in_step = self._is_step_empty = False

    def begin_reply(self, transcript: Transcript, prompt: Prompt) -> str:
        return event("start", messageId=prompt.reply_id, messageMetadata={"status": "running"})

    def held(self, steps: Sequence[Step]) -> tuple[Sequence[Step], Iterable[str]]:
        held: list[Step] = []
        unmatched = deque(steps)
        for is_boundary, group in groupby(self._parts, lambda part: part.type == "step-start"):
            if is_boundary:
                continue
            theirs = _their_step([*group], unmatched[0] if unmatched else None)
            if theirs is None:  # A dropped connection cut this step off, so it is their last.
                self._is_step_empty = True
                return held, [event("reset-step")]
            if theirs.index >= 0:
                unmatched.popleft()
            held.append(theirs)
        return held, ()

    def begin_step(self, index: int) -> Iterator[str]:
        if not self._is_step_empty:
            yield from self._end_step()
            yield event("start-step")
        self._is_in_step, self._is_step_empty = True, False

    def _end_step(self) -> list[str]:
        return [event("finish-step")] if self._is_in_step else []

    def begin_part(self, kind: str, index: int) -> str:
        return event(f"{kind}-start", id=str(index))

    def delta(self, kind: str, index: int, text: str) -> str:
        return event(f"{kind}-delta", id=str(index), delta=text)

    def end_part(self, kind: str, index: int, sources: Sequence[Citation]) -> str:
        cited = "".join(event(**part) for part in _sources(index, sources))
        return event(f"{kind}-end", id=str(index)) + cited

    def take_back(self, transcript: Transcript, index: int) -> str:
        """Version 6 has no such event. It reports an error, and a resume puts its text right."""
        self._is_step_empty = True
        return event("reset-step")

    def call(self, index: int, call: Call, before: Call | None) -> Iterator[str]:
        whose = _whose(call)
        is_open = call.state in ("called", "asking", "for_the_page")
        if before is None or is_open or call.input != before.input:
            yield event("tool-input-available", **whose, toolName=call.name, input=call.input)
        if call.state == "asking":
            yield event("tool-approval-request", toolCallId=call.id, approvalId=call.approval_id)
        elif call.state == "rejected":
            yield event("tool-output-denied", toolCallId=call.id)
        elif call.state == "done":
            yield event("tool-output-available", **whose, output=_output(call))
        elif call.state == "failed":
            yield event("tool-output-error", **whose, errorText=call.error)

    def progress(self, report: dict[str, str]) -> str:
        return event("data-progress", data=report, transient=True)

    def ending(self, transcript: Transcript, ending: Ending) -> Iterator[str]:
        yield from self._end_step()
        if ending.status == "failed":
            yield event("message-metadata", messageMetadata=_metadata(ending))
            yield event("error", errorText=ending.notice)
        else:
            reason = _FINISH_REASONS.get(ending.status, "other")
            yield event("finish", finishReason=reason, messageMetadata=_metadata(ending))
        yield "data: [DONE]\n\n"

    def broken_off(self) -> str:
        return event("error", errorText=BROKEN_OFF)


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
            is_current &= part.provider_executed == _whose(call)["providerExecuted"]
            has_ended = (part.state or "").startswith("output-") and part.provider_executed
            is_settled = has_ended and id not in stored
            calls += [] if is_settled else [call if is_current else evolve(call, state="answered")]
    has_thought = any(part.type == "reasoning" for part in parts)
    if not (text or has_thought or any(call.id in stored for call in calls)):
        return Step(-1, "", calls)
    return Step(step.index, text, calls) if step and text == step.text else None
