"""What every wire format implements, and the parts they share."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import msgspec

from turnwheel import (
    Message,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
)

Json: TypeAlias = dict[str, Any]
Record = TypeVar("Record")

TOOL_MODES = ("auto", "none", "required")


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

    def __init__(self, provider: str, model: str) -> None:
        self.provider = provider
        self.model = model
        # A router serves many vendors under one name, so the model is part of who made a reply.
        self.producer = f"{provider}:{model}"
        self.encode_messages = EncodedOnce(self.message)
        self.encode_tools = EncodedOnce(self.tool)

    @abstractmethod
    def body(self, request: ModelRequest, streamed: bool) -> Json: ...

    @abstractmethod
    def message(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def tool(self, tool: ToolSpec) -> list[Json]: ...

    @abstractmethod
    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        """Read the reply to the body `sent`. `request_id` is the one in the headers, if any."""

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return ()

    def own_data(self, message: Message) -> Any:
        """The message's opaque data, if this model made it."""
        opaque = message.provider_data
        return opaque.data if opaque and opaque.producer == self.producer else None

    def assistant(self, texts: Iterable[str], calls: Sequence[ToolCall], data: Any) -> Message:
        opaque = ProviderData(self.producer, data) if data else None
        return Message("assistant", "".join(texts), tuple(calls), provider_data=opaque)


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


def parameters_of(tool: ToolSpec) -> Json:
    return {"type": "object", "properties": {}, **tool.parameters}


def input_of(call: ToolCall) -> Json:
    """Servers refuse a history with broken arguments. The call's result says what was wrong."""
    return call.input if isinstance(call.input, dict) else {}


def arguments_of(call: ToolCall) -> str:
    return msgspec.json.encode(input_of(call)).decode()


def result_text(message: Message) -> str:
    """A tool's result for a format that has no error flag."""
    unmarked = message.is_error and '"error"' not in message.content
    return f"Error: {message.content}" if unmarked else message.content


def split_text(text: str, lengths: Sequence[int]) -> Iterator[str]:
    """Cut a reply's text back into its parts. Text edited since then goes into the last one."""
    if sum(lengths) != len(text):
        lengths = [0] * (len(lengths) - 1) + [len(text)]
    start = 0
    for length in lengths:
        yield text[start : start + length]
        start += length


def read_call(id: object, name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, dict):
        return ToolCall(str(id or ""), str(name or ""), arguments)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
    return ToolCall.parse(str(id or ""), str(name or ""), arguments)


def read_usage(input: Any, output: Any, cached: Any, cost: Any = None) -> UsageSummary:
    input, output = int(input or 0), int(output or 0)
    dollars = None if cost is None else float(cost)
    return UsageSummary(input, output, int(cached or 0), input + output, dollars)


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
