"""What every wire format implements, and the parts they share."""

from __future__ import annotations

import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import msgspec
from attrs import evolve

from turnwheel import (
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    ProviderData,
    ToolCall,
    ToolSpec,
)
from turnwheel_clients.formats.output import Output, enforced
from turnwheel_clients.formats.schemas import tool_schema
from turnwheel_clients.prices import Charge

Json: TypeAlias = dict[str, Any]
Record = TypeVar("Record")

TOOL_MODES = ("auto", "none", "required")
# A model's habits follow it through every gateway, so its name tells them. The first match counts.
_FAMILIES = {
    "claude": "claude|^anthropic[/:]",
    "gemini-2": r"gemini-[12]\b",
    "gemini": "gemini",
    "gpt": r"(^|[/:])(gpt-(?!oss)|o\d|chatgpt|codex)",
}


class ReportedFailure(Exception):
    """The provider sent this error body inside a successful HTTP response."""

    def __init__(self, body: Json) -> None:
        self.body = body


class Assembler(ABC):
    """Builds, from a stream's events, the reply that a plain request would have had."""

    done = False

    @abstractmethod
    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]: ...

    @abstractmethod
    def reply(self) -> Json | None:
        """The whole reply, or `None` if the stream was cut."""

    def close(self) -> None:
        """The server sent `[DONE]`."""
        self.done = True


class Wire(ABC):
    """A wire format, set up for one model of one provider."""

    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    assembler: ClassVar[Callable[[], Assembler]]
    always_streams: ClassVar[bool] = False

    def __init__(self, provider: str, model: str) -> None:
        self.provider = provider
        self.model = model
        # A router serves many vendors under one name, so the model is part of who made a reply.
        self.producer = f"{provider}:{model}"
        names = (name for name, form in _FAMILIES.items() if re.search(form, self.producer.lower()))
        self.family = next(names, None)
        self.is_gemini = self.family in ("gemini", "gemini-2")
        self.encode_messages = EncodedOnce(self.message)
        self.encode_attachments = EncodedOnce(self.attachments_after)
        self.encode_tools = EncodedOnce(self.tool)

    @abstractmethod
    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json: ...

    @abstractmethod
    def message(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def tool(self, tool: ToolSpec) -> list[Json]: ...

    @abstractmethod
    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        """Read the reply to the body `sent`. `request_id` is the one in the headers, if any."""

    def output(self, request: ModelRequest) -> Output:
        return enforced(request, self.family)

    def charges(self, reply: Json, response: ModelResponse) -> list[Charge]:
        """What a reply is billed for, should its cost have to be estimated."""
        return [Charge(response.model or self.model, response.usage)]

    def recovers_from(self, error: ModelError, sent: Json) -> bool:
        """Whether the next attempt will leave out what the provider has just refused."""
        return False

    def attachments_after(self, result: Message) -> list[Json]:
        """A user message with a result's images and files, for where results are only text."""
        label = f"The result of {result.name or 'the tool'} (call {result.tool_call_id}) has these."
        return self.message(Message.user(label, result.images, result.files))

    def with_attachments_after_results(self, messages: Sequence[Message]) -> list[Any]:
        """The encoded messages. Nothing may come between the results of one turn."""
        items: list[Any] = []
        owed: list[Message] = []
        for message, encoded in zip(messages, self.encode_messages(messages), strict=True):
            if message.role == "tool":
                if message.images or message.files:
                    owed.append(message)
            elif owed:
                items += self.encode_attachments(owed)
                owed = []
            if encoded:
                items.append(encoded)
        return items + self.encode_attachments(owed)

    def parameters_of(self, tool: ToolSpec) -> Json:
        return tool_schema(tool.parameters, inline=self.is_gemini)

    def result_text(self, message: Message) -> str:
        """A tool's result for a format that has no error flag."""
        if message.is_error and '"error"' not in message.content:
            return f"Error: {message.content}"
        # Gemini refuses a JSON result that holds a reference, but takes the same as text.
        has_reference = self.is_gemini and '"$ref"' in message.content
        return f"Result: {message.content}" if has_reference else message.content

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return ()

    def own_data(self, message: Message) -> Any:
        """The message's opaque data, if this model made it."""
        opaque = message.provider_data
        return opaque.data if opaque and opaque.producer == self.producer else None

    def assistant(self, text: Message, calls: Sequence[ToolCall], data: Any) -> Message:
        opaque = ProviderData(self.producer, data) if data else None
        return evolve(text, tool_calls=calls, provider_data=opaque)


class EncodedOnce(Generic[Record]):
    """Turns frozen records into JSON array items, and remembers each while its record lives."""

    def __init__(self, to_items: Callable[[Record], list[Json]]) -> None:
        self._to_items = to_items
        self._known: dict[int, tuple[msgspec.Raw, object]] = {}

    def __call__(self, records: Iterable[Record]) -> list[msgspec.Raw]:
        """One piece per record. A record with no items gives an empty piece."""
        find = self._known.get
        return [(find(id(record)) or self._add(record))[0] for record in records]

    def _add(self, record: Record) -> tuple[msgspec.Raw, object]:
        items = msgspec.Raw(msgspec.json.encode(self._to_items(record))[1:-1])
        forget = weakref.ref(record, partial(self._known.pop, id(record)))
        entry = self._known[id(record)] = items, forget
        return entry


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def with_extra(body: Json, extra: Json | None) -> Json:
    """Objects merge, lists are appended to, and `None` removes a field."""
    merged = dict(body)
    for name, value in (extra or {}).items():
        ours = merged.get(name)
        if isinstance(ours, dict) and isinstance(value, dict):
            value = {**ours, **value}
        elif isinstance(ours, list) and isinstance(value, list):
            value = ours + value
        merged[name] = value
    return present(merged)


def cache_key(request: ModelRequest) -> str | None:
    return request.cache_key if request.settings.prompt_cache else None


def cache_control(request: ModelRequest) -> Json | None:
    """Claude's mark for caching. A write costs extra, so a lone question with no tools has none."""
    will_grow = request.tools or any(m.role == "assistant" for m in request.messages)
    return {"type": "ephemeral"} if cache_key(request) and will_grow else None


def input_of(call: ToolCall) -> Json:
    """Servers refuse a history with broken arguments. The call's result says what was wrong."""
    return call.input if isinstance(call.input, dict) else {}


def arguments_of(call: ToolCall) -> str:
    return msgspec.json.encode(input_of(call)).decode()


def read_call(id: object, name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, dict):
        return ToolCall(str(id or ""), str(name or ""), arguments)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
    return ToolCall.parse(str(id or ""), str(name or ""), arguments)


def dig(value: Any, *path: str) -> Any:
    """A nested field, or `None` if any object on the way is missing."""
    for name in path:
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value


def text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def natural_finish(calls: Sequence[ToolCall]) -> str:
    """The finish reason of a reply that the server did not mark as unusual."""
    if not calls:
        return "stop"
    return "length" if _breaks_off(calls[-1].input) else "tool_calls"


def _breaks_off(arguments: object) -> bool:
    """Whether this is the start of a JSON value, which some servers report as completed."""
    if isinstance(arguments, str):
        try:
            msgspec.json.decode(arguments)
        except (ValueError, RecursionError) as error:
            return "truncated" in str(error)
    return False
