"""The Chat Completions format, and the ways its servers differ."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from attrs import evolve, frozen

from turnwheel import (
    File,
    Image,
    Message,
    ModelDelta,
    ModelRequest,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.output import Output, as_object, unenforced, with_schema
from turnwheel_clients.formats.wire import (
    TOOL_MODES,
    Assembler,
    Json,
    ReportedFailure,
    Wire,
    arguments_of,
    cache_control,
    dig,
    present,
    read_annotation,
    read_call,
    read_usage,
    reported_cost,
)

_REASONING_FIELDS = ("reasoning_details", "reasoning_content", "reasoning")
# A provider's own words for a reply that went wrong. Gateways often report these as `stop`.
_FAILURE = re.compile(
    r"(^|_)error$|malformed|insufficient_system_resource|unexpected_tool_call|too_many_tool_calls"
    "|missing_thought_signature|schema_enforcement_failed",
    re.IGNORECASE,
)
_UNUSUAL = {"length": "length", "model_length": "length", "content_filter": "content_filter"}
_TEXT_FIELDS = ("reasoning_content", "reasoning", "content", "refusal")
_GROWING_DETAILS = ("text", "summary", "data")


@frozen(kw_only=True)
class Dialect:
    """One server's habits."""

    has_openai_fields: bool = False  # OpenAI's models take `store` and `max_completion_tokens`.
    # How an output schema is enforced. A `grammar` binds every token, so it rules out tool calls.
    output: Literal["json_schema", "json_object", "grammar"] = "json_schema"
    names_tool: bool = True  # `tool_choice` can name a tool.
    replays_reasoning: bool = False  # Every assistant message needs `reasoning_content`.
    nests_effort: bool = False  # The effort goes inside a `reasoning` object.
    # The kind of part that carries a PDF, if the server reads them.
    pdf_part: Literal["file", "image_url"] | None = None
    fetches: tuple[type, ...] = (Image,)  # The server takes these by URL.
    passes_cache_control: bool = False  # Claude's mark for caching reaches Claude.
    unsigned: Json | None = None  # A turn's first call gets this `extra_content`, if it has none.
    no_thinking: Json | None = None  # These fields stop thinking, which a forced call rules out.


_DIALECTS = {
    "openai-chat": Dialect(has_openai_fields=True, pdf_part="file"),
    "openrouter": Dialect(
        nests_effort=True, pdf_part="file", fetches=(Image, File), passes_cache_control=True
    ),
    "deepseek": Dialect(
        output="json_object", replays_reasoning=True, no_thinking={"thinking": {"type": "disabled"}}
    ),
    # Google's stand-in signature is for calls that another model made.
    "gemini": Dialect(
        unsigned={"google": {"thought_signature": "skip_thought_signature_validator"}},
        pdf_part="image_url",
    ),
    "ollama": Dialect(output="grammar", fetches=()),
    "vllm": Dialect(output="grammar"),
    "llamacpp": Dialect(output="grammar", names_tool=False),
    # LiteLLM would download an attachment's URL from this machine, so none is passed on.
    "litellm": Dialect(pdf_part="file", fetches=()),
}


class Chat(Wire):
    path = "/chat/completions"

    def __init__(self, provider: str, model: str, tenant: str = "") -> None:
        super().__init__(provider, model, tenant)
        self.dialect = _DIALECTS[provider]

    def output(self, request: ModelRequest) -> Output:
        if self.dialect.output == "json_schema":
            return super().output(request)
        output = as_object(request)
        if output.schema is None or (self.dialect.output == "grammar" and request.tools):
            return unenforced(request)
        return evolve(output, instructions=with_schema(output.instructions, output.schema))

    def assembler(self) -> Assembler:
        return ChatAssembler()

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, dialect = request.settings, self.dialect
        caching, mark = self.openai_caching(request) if self.family == "gpt" else ({}, {})
        if dialect.passes_cache_control and self.family == "claude":
            caching = mark = present({"cache_control": cache_control(request)})
        text = output.instructions
        content = [{"type": "text", "text": text, **mark}] if mark else text
        system = [{"role": "system", "content": content}] if text else []
        earlier, recent = self.split_history(request.messages)
        format: Json = {"type": "json_schema", "json_schema": output.named()}
        if dialect.output == "json_object":
            format = {"type": "json_object"}
        # Some servers of other models refuse a field that they do not know.
        is_openai = dialect.has_openai_fields and self.family == "gpt"
        body = {
            "model": self.model,
            "messages": [*system, *earlier, *self.items(recent)],
            **self._tools(request),
            "response_format": output.schema and format,
            **self._effort(request),
            **caching,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_completion_tokens" if is_openai else "max_tokens": settings.max_tokens,
            "store": False if is_openai else None,
            **({"stream": True, "stream_options": {"include_usage": True}} if streamed else {}),
        }
        return self.finished(body, request)

    def _effort(self, request: ModelRequest) -> Json:
        effort = self.effort(request)
        is_forced = request.tools and request.settings.tool_choice not in (None, "auto", "none")
        if self.dialect.no_thinking and (is_forced or effort == "none"):
            return self.dialect.no_thinking
        if self.dialect.nests_effort:
            return {"reasoning": effort and {"effort": effort}}
        return {"reasoning_effort": effort}

    def _tools(self, request: ModelRequest) -> Json:
        tools, choice = request.tools, request.settings.tool_choice
        if not tools:
            return {}
        wire_choice: Any = choice
        if choice is not None and choice not in TOOL_MODES:
            wire_choice = {"type": "function", "function": {"name": choice}}
            if not self.dialect.names_tool:
                tools, wire_choice = [tool for tool in tools if tool.id == choice], "required"
        return {"tools": self.encode_tools(tools), "tool_choice": wire_choice}

    def tool(self, tool: ToolSpec) -> list[Json]:
        parameters = self.parameters_of(tool)
        spec = {"name": tool.id, "description": tool.description, "parameters": parameters}
        return [{"type": "function", "function": spec}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return [self._assistant_message(message)]
        if message.role == "tool":
            text = self.result_text(message)
            return [{"role": "tool", "tool_call_id": message.tool_call_id, "content": text}]
        content: Any = message.content
        images, files = attachments.split(message)
        if images or files:
            content = [{"type": "text", "text": content}] if content else []
            content += [*map(self._image_part, images), *map(self._file_part, files)]
        return [{"role": "user", "content": content}]

    def _image_part(self, image: Image) -> Json:
        if self.family in ("gpt", "claude"):
            attachments.check_image(image)
        self._check_reachable(image)
        return {"type": "image_url", "image_url": {"url": image.url}}

    def _file_part(self, file: File) -> Json:
        if prose := attachments.as_prose(file):
            return {"type": "text", "text": prose}
        if not self.dialect.pdf_part:
            raise attachments.refusal(file, "It reads only text files. Send the document's text.")
        if attachments.media_type(file) not in (attachments.PDF, None):
            raise attachments.refusal(file, "It reads PDF and text files.")
        self._check_reachable(file)
        if self.dialect.pdf_part == "image_url":
            return {"type": "image_url", "image_url": {"url": file.url}}
        fields = {"filename": attachments.name_of(file), "file_data": file.url}
        return {"type": "file", "file": fields}

    def _check_reachable(self, item: Image | File) -> None:
        if not (attachments.is_inline(item) or isinstance(item, self.dialect.fetches)):
            raise attachments.refusal(
                item, f"Download it and use {type(item).__name__}.from_bytes."
            )

    def _assistant_message(self, message: Message) -> Json:
        opaque = {} if self.has_stale_thinking(message) else dict(self.own_data(message) or {})
        signatures = dict(enumerate(opaque.pop("calls", ())))
        if self.dialect.unsigned and not signatures.get(0):
            signatures[0] = opaque.get("extra_content") or self.dialect.unsigned
        if self.dialect.replays_reasoning:
            opaque.setdefault("reasoning_content", "")
        calls = []
        for position, call in enumerate(message.tool_calls):
            function = {"name": call.name, "arguments": arguments_of(call)}
            fields = {"id": call.id, "type": "function", "function": function}
            calls.append(present({**fields, "extra_content": signatures.get(position)}))
        text: Any = message.content or (None if calls else "")
        if thought := opaque.pop("thinking", None):  # Mistral keeps it among the content's parts
            said = [{"type": "text", "text": text}] if text else []
            text = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, *said]
        return present(
            {"role": "assistant", "content": text, "tool_calls": calls or None, **opaque}
        )

    def read(self, reply: Json, sent: Json) -> tuple[Message, UsageSummary, str | None]:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason")
        failures = filter(_FAILURE.search, map(str, (reason, choice.get("native_finish_reason"))))
        if error := choice.get("error") or next(
            (f"finish reason {f.lower()}" for f in failures), None
        ):
            raise ReportedFailure({"error": error})  # The text before it is no answer.
        message = choice["message"]
        calls = [
            read_call(
                call.get("id"), call["function"].get("name"), dig(call, "function", "arguments")
            )
            for call in message.get("tool_calls") or ()
        ]
        said = _content_text(message.get("content")) + (message.get("refusal") or "")
        citations = filter(None, map(read_annotation, message.get("annotations") or ()))
        text = Message("assistant", said, citations=tuple(citations))
        return (
            self.assistant(text, calls, self._opaque(message), _reasoning(message)),
            _chat_usage(reply.get("usage") or {}),
            "refusal" if message.get("refusal") else _UNUSUAL.get(reason),
        )

    def _opaque(self, message: Json) -> Json:
        # A server that gives its reasoning in several forms wants only the fullest one back.
        forms = (name for name in _REASONING_FIELDS if message.get(name))
        names = [next(forms, ""), "extra_content", "thinking_blocks"]
        opaque = {name: message[name] for name in names if message.get(name)}
        if thought := message.get("thinking") or _thinking_text(message.get("content")):
            opaque["thinking"] = thought
        signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
        return {**opaque, "calls": signatures} if any(signatures) else opaque


def _content_text(content: Any) -> str:
    """Some servers send a list of parts where the format has a string."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def _reasoning(message: Json) -> str:
    """The readable reasoning of a message or of a delta, in whichever field the server uses."""
    text = _content_text(message.get("reasoning_content") or message.get("reasoning"))
    details = (d.get("text") or d.get("summary") for d in message.get("reasoning_details") or ())
    text = text or message.get("thinking") or _thinking_text(message.get("content"))
    return text or "".join(filter(None, details))


def _thinking_text(content: Any) -> str:
    parts = content if isinstance(content, list) else ()
    return "".join(_content_text(p["thinking"]) for p in parts if p.get("type") == "thinking")


class _Call:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []
        self.extra_content: Any = None

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a fragment in this call's place begins another call."""
        if id and self.id:
            return id != self.id
        if not (name and self.name):
            return False
        # With no ids to go by, a name is either repeated on every fragment or a new call's.
        so_far = "".join(self.arguments)
        is_whole = so_far.endswith("}") and isinstance(ToolCall.parse("", "", so_far).input, dict)
        return name != self.name or (is_whole and bool(arguments))

    def whole(self) -> Json:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}


class ChatAssembler(Assembler):
    def __init__(self) -> None:
        self._reply: Json = {}
        self._ending: Json = {}
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}  # `None` is the latest call
        self._details: dict[object, Json] = {}
        self._extra_content: Any = None
        self._annotations: list[Json] = []

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        for name in ("id", "model", "provider", "usage", "service_tier"):
            if value := event.get(name):
                self._reply[name] = value
        if usage := dig(event, "x_groq", "usage"):
            self._reply["usage"] = usage
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise ReportedFailure(choice)
            if not choice.get("index"):
                for name in ("finish_reason", "native_finish_reason"):
                    if reason := choice.get(name):
                        self._ending[name] = reason
                yield from self._add(choice.get("delta") or {})

    def _add(self, delta: Json) -> Iterator[ModelDelta]:
        if thought := _thinking_text(delta.get("content")):
            self._texts["thinking"].append(thought)
        if thought := _reasoning(delta):
            yield ModelDelta("reasoning", thought)
        for name in _TEXT_FIELDS:
            if delta.get(name):
                self._texts[name].append(text := _content_text(delta[name]))
                if name in ("content", "refusal"):
                    yield ModelDelta("text", text)
        for fragment in delta.get("tool_calls") or ():
            yield self._add_to_call(fragment)
        for piece in delta.get("reasoning_details") or ():
            self._add_detail(piece)
        self._annotations += delta.get("annotations") or ()
        self._extra_content = delta.get("extra_content") or self._extra_content

    def _add_to_call(self, fragment: Json) -> ModelDelta:
        function, index = fragment.get("function") or {}, fragment.get("index")
        id, name = fragment.get("id") or "", function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        call = self._by_index.get(index)
        if call is None or call.is_followed_by(id, name, arguments):
            self._calls.append(call := _Call())
            self._by_index[index] = self._by_index[None] = call
        call.id, call.name = call.id or id, call.name or name
        call.arguments.append(arguments)
        call.extra_content = fragment.get("extra_content") or call.extra_content
        return ModelDelta("tool_call", arguments, call.name)

    def _add_detail(self, piece: Json) -> None:
        key: object = piece.get("type"), piece.get("index")
        if piece.get("id") and self._details.get(key, piece).get("id") not in (None, piece["id"]):
            key = key, piece["id"]  # This is another item that shares the index.
        detail = self._details.setdefault(key, {})
        for name, value in piece.items():
            if name in _GROWING_DETAILS and detail.get(name):
                detail[name] += value or ""
            elif value or name not in detail:
                detail[name] = value

    def reply(self) -> Json | None:
        if not (self.done or "finish_reason" in self._ending):
            return None
        message = {
            **{name: "".join(parts) for name, parts in self._texts.items()},
            "tool_calls": [call.whole() for call in self._calls],
            "reasoning_details": list(self._details.values()),
            "extra_content": self._extra_content,
            "annotations": self._annotations,
        }
        return {**self._reply, "choices": [{"message": message, **self._ending}]}


def _chat_usage(usage: Json) -> UsageSummary:
    input, output = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    # Gemini counts thinking in the total alone.
    unlisted = max((usage.get("total_tokens") or 0) - input - output, 0)
    details = usage.get("prompt_tokens_details") or {}
    cached = usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
    return read_usage(
        input,
        output + unlisted,
        details.get("cached_tokens") or cached or usage.get("cached_tokens"),
        details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
        dig(usage, "completion_tokens_details", "reasoning_tokens") or unlisted,
        reported_cost(usage),
    )
