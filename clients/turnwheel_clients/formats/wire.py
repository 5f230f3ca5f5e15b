"""What every wire format implements, and the parts that they share."""

from __future__ import annotations

import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import msgspec
from attrs import evolve

from turnwheel import (
    Citation,
    File,
    Image,
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats.attachments import note_on
from turnwheel_clients.formats.models import traits_of
from turnwheel_clients.formats.output import Output, enforced
from turnwheel_clients.formats.schemas import tool_schema
from turnwheel_clients.prices import Charge

Json: TypeAlias = dict[str, Any]
Record = TypeVar("Record")

TOOL_MODES = ("auto", "none", "required")
# A request asks for these unprompted, so it does without one that a server's refusal names.
_OPTIONAL = {
    "summaries": r"reasoning[ .]summar|thinking\S*\.display",
    "breakpoints": "prompt_cache_(options|breakpoint)",
}
_MAX_STALE_THOUGHTS = 100_000
PARAGRAPH = "\n\n"


class ReportedFailure(Exception):
    """The provider sent this error body inside a successful HTTP response."""

    def __init__(self, body: Json) -> None:
        self.body = body


class Assembler(ABC):
    """Builds, from a stream's events, the reply that a plain request would have had."""

    done = False  # The last event has come, or the server has sent `[DONE]`.

    @abstractmethod
    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]: ...

    @abstractmethod
    def reply(self) -> Json | None:
        """The whole reply, or `None` if the stream was cut."""


class Wire(ABC):
    """A wire format, set up for one model of one provider. `tenant` tells one key from another."""

    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    always_streams: ClassVar[bool] = False

    def __init__(self, provider: str, model: str, tenant: str = "") -> None:
        self.provider, self.model, self._tenant = provider, model, tenant
        # A router serves many vendors under one name, so the model is part of who made a reply.
        self.producer = f"{provider}:{model}"
        self.traits = traits_of(self.producer)
        self.family = self.traits.family
        self.refused: set[str] = set()
        self._stale_thoughts: set[int] = set()
        self.encode_attachments = EncodedOnce(self.attachments_after)
        self.encode_tools = EncodedOnce(self.tool)
        self._forget_messages()

    def _forget_messages(self) -> None:
        self.encode_messages = EncodedOnce(self._any_message)
        self.split_history = EarlierRounds(self.items)

    @abstractmethod
    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json: ...

    @abstractmethod
    def message(self, message: Message) -> list[Json]: ...

    @abstractmethod
    def tool(self, tool: ToolSpec) -> list[Json]: ...

    @abstractmethod
    def assembler(self) -> Assembler: ...

    @abstractmethod
    def read(self, reply: Json, sent: Json) -> tuple[Message, UsageSummary, str | None]:
        """The message and usage of the reply to the body `sent`, and any unusual finish reason."""

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        """`request_id` is the one in the headers, if any."""
        message, usage, reason = self.read(reply, sent)
        id, provider, model = (text_or_none(reply.get(n)) for n in ("id", "provider", "model"))
        provider, model = provider or self.provider, model or self.model
        reason = reason or _natural_finish(message.tool_calls)
        return ModelResponse(message, usage, request_id or id, provider, model, reason, id)

    def output(self, request: ModelRequest) -> Output:
        return enforced(request, self.traits)

    def charges(self, reply: Json, response: ModelResponse) -> Iterator[Charge]:
        """What a reply is billed for, should its cost have to be estimated."""
        terms = {"service_tier": reply.get("service_tier")}
        yield Charge(response.model or self.model, response.usage, terms)

    def recovers_from(self, error: ModelError, request: ModelRequest, sent: Json) -> bool:
        """Whether the request, if it is made again, will leave out what was just refused."""
        if "bound to a different conversation" in error.message:
            # Claude refuses its thinking once anything before it changes, as at a compaction.
            if len(self._stale_thoughts) > _MAX_STALE_THOUGHTS:
                self._stale_thoughts.clear()
            self._stale_thoughts.update(hash(repr(m.provider_data)) for m in request.messages)
            self._forget_messages()
            return True
        named = {name for name, words in _OPTIONAL.items() if re.search(words, error.message)}
        self.refused |= named
        return bool(named)

    def has_stale_thinking(self, message: Message) -> bool:
        stale = self._stale_thoughts
        return bool(stale) and hash(repr(message.provider_data)) in stale

    def effort(self, request: ModelRequest) -> str | None:
        """A model that cannot stop thinking does the least that it can."""
        effort = request.settings.reasoning_effort
        return "low" if effort == "none" and not self.traits.no_thinking else effort

    def openai_caching(self, request: ModelRequest) -> tuple[Json, Json]:
        """OpenAI's fields for caching: those of the request, and those of the instructions."""
        key = request.cache_key if request.settings.prompt_cache else None
        key = key and sha256(f"{self._tenant} {key}".encode()).hexdigest()[:32]
        if not self.traits.has_breakpoints or "breakpoints" in self.refused:
            return {"prompt_cache_key": key}, {}
        # In the default mode the whole prompt is written to the cache, which costs extra.
        explicit = {"mode": "explicit"}
        options = None if key and _will_grow(request) else explicit
        mark = {"prompt_cache_breakpoint": explicit} if key else {}
        return {"prompt_cache_key": key, "prompt_cache_options": options}, mark

    def finished(self, body: Json, request: ModelRequest) -> Json:
        """The body with `extra`: objects merge, lists are appended to, and `None` removes."""
        for name, value in (request.settings.extra or {}).items():
            ours = body.get(name)
            if name == "cache_control" and self.family in ("gpt", "gemini"):
                continue  # It is meant for Claude, and a fallback model would refuse it.
            if isinstance(ours, dict) and isinstance(value, dict):
                value = {**ours, **value}
            elif isinstance(ours, list) and isinstance(value, list):
                value = ours + value
            body[name] = value
        return present(body)

    def attachments_after(self, result: Message) -> list[Json]:
        """A user message with a result's images and files, for where results are only text."""
        label = f"The result of {result.name or 'the tool'} (call {result.tool_call_id}) has these."
        return self._from_a_tool(Message.user(label, result.images, result.files))

    def _any_message(self, message: Message) -> list[Json]:
        """A background call's outcome is a tool's result too, though its role is the user's."""
        return self._from_a_tool(message) if message.tool_call_id else self.message(message)

    def _from_a_tool(self, message: Message) -> list[Json]:
        """The tool has run by now, so an attachment that cannot be sent is only named."""
        with suppress(ModelError):
            return self.message(message)
        images = [each for each in message.images if self._takes(Message.user("", [each]))]
        files = [each for each in message.files if self._takes(Message.user("", (), [each]))]
        given: list[Image | File] = [*message.images, *message.files]
        notes = [note_on(each) for each in given if each not in (*images, *files)]
        content = "\n".join([message.content, *notes]).strip()
        return self.message(evolve(message, content=content, images=images, files=files))

    def _takes(self, message: Message) -> bool:
        with suppress(ModelError):
            return bool(self.message(message))
        return False

    def items(self, messages: Sequence[Message]) -> list[Any]:
        """The encoded messages. Attachments wait, as nothing may come between a turn's results."""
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
        return tool_schema(tool.parameters, inline=self.family == "gemini")

    def result_text(self, message: Message) -> str:
        """A tool's result for a format that has no error flag."""
        if message.is_error and '"error"' not in message.content:
            return f"Error: {message.content}"
        # Gemini refuses a JSON result that holds a reference, but takes the same as text.
        has_reference = self.family == "gemini" and '"$ref"' in message.content
        return f"Result: {message.content}" if has_reference else message.content

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return ()

    def own_data(self, message: Message) -> Any:
        """The message's opaque data, if this model made it."""
        opaque = message.provider_data
        return opaque.data if opaque and opaque.producer == self.producer else None

    def assistant(
        self, text: Message, calls: Sequence[ToolCall], data: Any, reasoning: str
    ) -> Message:
        opaque = ProviderData(self.producer, data) if data else None
        return evolve(text, tool_calls=calls, provider_data=opaque, reasoning=reasoning)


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


class EarlierRounds:
    """Remembers the items of each conversation's earlier rounds, while its first message lives.

    A round is a reply with what follows it. So a step walks only the latest two.
    """

    def __init__(self, to_items: Callable[[Sequence[Message]], list[Any]]) -> None:
        self._to_items = to_items
        self._known: dict[int, tuple[list[Message], list[Any], object]] = {}

    def __call__(self, history: Iterable[Message]) -> tuple[list[Any], list[Message]]:
        """The items of the earlier rounds, and the messages that come after them."""
        messages = list(history)
        starts = (at for at in range(len(messages) - 1, 0, -1) if _begins_round(messages, at))
        if not (end := next(islice(starts, 1, None), 0)):
            return [], messages
        key, earlier = id(messages[0]), messages[1:end]
        seen, items, _ = self._known.get(key, ([], [], None))
        if items and earlier[: len(seen)] == seen and _begins_round(messages, len(seen) + 1):
            items = items + self._to_items(earlier[len(seen) :])
        else:
            items = self._to_items(messages[:end])
        self._known[key] = earlier, items, weakref.ref(messages[0], partial(self._known.pop, key))
        return items, messages[end:]


def _begins_round(messages: Sequence[Message], at: int) -> bool:
    reply = messages[at]
    is_reply = reply.role == "assistant" and bool(reply.tool_calls or reply.content.strip())
    return is_reply and messages[at - 1].role != "assistant"


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def cache_control(request: ModelRequest) -> Json | None:
    """Claude's mark for caching. Every mark must have the lifetime that the user chose, if any."""
    is_wanted = request.cache_key and request.settings.prompt_cache and _will_grow(request)
    ours = {"type": "ephemeral"} if is_wanted else None
    mark: Json | None = (request.settings.extra or {}).get("cache_control", ours)
    return mark


def _will_grow(request: ModelRequest) -> bool:
    """A write to a cache costs extra, and no later step reads a lone question with no tools."""
    return bool(request.tools) or any(m.role == "assistant" for m in request.messages)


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


def _natural_finish(calls: Sequence[ToolCall]) -> str:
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


class ReplyText:
    """Sorts a reply's pieces of text into narration and the answer.

    Each piece that is added gives a slot: the little that must be stored to send it back.
    """

    def __init__(self) -> None:
        self._narration: list[str] = []
        self._content: list[str] = []
        self._narrated = self._answered = 0
        self.citations: list[Citation] = []

    def narrate(self, text: str, *, continues: bool, citations: Sequence[Citation]) -> Json:
        gap = PARAGRAPH if self._narrated and not continues else ""
        self._narration += [gap, text]
        start = self._narrated + len(gap)
        self._narrated = start + len(text)
        self.citations += [evolve(cited, start=None, end=None) for cited in citations]
        return {"narration": [start, self._narrated]}

    def answer(self, text: str, citations: Sequence[Citation]) -> Json:
        """The positions of `citations` count from the start of `text`."""
        self.citations += [shifted(cited, self._answered) for cited in citations]
        self._content.append(text)
        self._answered += len(text)
        return {"length": len(text)}

    def message(self) -> Message:
        content, narration = "".join(self._content), "".join(self._narration)
        return Message("assistant", content, citations=self.citations, narration=narration)


def shifted(cited: Citation, by: int) -> Citation:
    if cited.start is None or cited.end is None:
        return cited
    return evolve(cited, start=cited.start + by, end=cited.end + by)


def texts_for(message: Message, slots: Sequence[Json]) -> Iterator[str]:
    """The text of each slot. An answer that was edited since goes whole into the last one."""
    is_edited = sum(slot.get("length", 0) for slot in slots) != len(message.content)
    start = 0
    for slot in slots:
        if "narration" in slot:
            yield message.narration[slice(*slot["narration"])]
        elif is_edited:
            yield message.content if slot is slots[-1] else ""
        else:
            yield message.content[start : start + slot["length"]]
            start += slot["length"]


def read_annotation(annotation: Json) -> Citation | None:
    """A citation in either of OpenAI's formats. Other annotations give `None`."""
    kind = str(annotation.get("type"))
    if not kind.endswith("citation"):
        return None
    fields = annotation.get(kind) or annotation
    start, end = (fields.get(name, fields.get("index")) for name in ("start_index", "end_index"))
    if not end:  # OpenRouter gives zeros for a source of the whole answer
        start = end = None
    title = fields.get("title") or fields.get("filename")
    return Citation(fields.get("url") or None, title, fields.get("content"), start, end)


def claude_citation(source: Json, start: int, end: int) -> Citation:
    url, title = source.get("url") or source.get("source"), source.get("title")
    return Citation(
        url, title or source.get("document_title"), source.get("cited_text"), start, end
    )


def read_usage(
    input: Any, output: Any, cached: Any, written: Any, reasoning: Any, cost: Any = None
) -> UsageSummary:
    input, output = int(input or 0), int(output or 0)
    return UsageSummary(
        input,
        output,
        int(cached or 0),
        input + output,
        None if cost is None else float(cost),
        int(written or 0),
        int(reasoning or 0),
    )


def reported_cost(usage: Json) -> float | None:
    """The dollars that a gateway adds to the usage of either of OpenAI's formats."""
    dollars = usage.get("cost")
    if not isinstance(dollars, int | float):
        nanos = dig(usage, "pricing", "total_nanos")
        return None if nanos is None else float(nanos) / 1e9
    # With the user's own provider key, OpenRouter's `cost` is only its fee.
    upstream = dig(usage, "cost_details", "upstream_inference_cost") or 0
    return float(dollars + upstream if usage.get("is_byok", not dollars) else dollars)
