"""Anthropic's Messages format.

A reply's opaque data is its layout: its list of blocks, with each text replaced by a slot and
each call by a placeholder.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

from attrs import evolve

from turnwheel import (
    File,
    Image,
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.output import Output, unenforced
from turnwheel_clients.formats.schemas import anthropic_schema, with_plain_root
from turnwheel_clients.formats.wire import (
    PARAGRAPH,
    Assembler,
    Json,
    ReplyText,
    ReportedFailure,
    Wire,
    cache_control,
    claude_citation,
    dig,
    input_of,
    present,
    read_call,
    read_usage,
    text_or_none,
    texts_for,
)
from turnwheel_clients.prices import Charge

_DEFAULT_ANSWER_TOKENS = 8192
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_TOOL_MODES = {"auto": "auto", "none": "none", "required": "any"}
_UNUSUAL = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause_turn",
    "compaction": "pause_turn",
}
# Room for thinking at each effort. With the answer, the largest fits every model's output limit.
_THINKING_TOKENS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 22528,
    "max": 22528,
}
# Anthropic looks for an earlier request's cache entry only this many blocks back from a mark.
_LOOKBACK_BLOCKS = 20
# These parts of a reply's work are left out of its top-level counts.
_COUNTED_APART = ("compaction", "advisor_message")
_THINKING = ("thinking", "redacted_thinking")
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Messages(Wire):
    path = "/v1/messages"
    # Later versions refuse `temperature` and `top_p` for every model.
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    always_streams = True  # A long reply that is not streamed times out, and is still billed.

    def __init__(self, provider: str, model: str, tenant: str = "") -> None:
        super().__init__(provider, model, tenant)
        self._lost_containers: set[str] = set()

    def output(self, request: ModelRequest) -> Output:
        schema = request.output_schema and anthropic_schema(with_plain_root(request.output_schema))
        return Output(request.instructions, schema) if schema else unenforced(request)

    def assembler(self) -> Assembler:
        return MessagesAssembler()

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, extra = request.settings, request.settings.extra or {}
        thinking, effort = self._effort(request, streamed)
        room = dig(extra, "thinking", "budget_tokens")
        room = room or _THINKING_TOKENS.get(settings.reasoning_effort or "", 0)
        mark = cache_control(request)
        earlier, recent = self.split_history(request.messages)
        system: Any = output.instructions if output.instructions.strip() else None
        # Other runs can then share this much of the cache.
        if system and mark and "system" not in extra:
            system = [{"type": "text", "text": system, "cache_control": mark}]
        format = output.schema and {"type": "json_schema", "schema": output.schema}
        body = {
            "model": self.model,
            "max_tokens": settings.max_tokens
            or self.traits.max_tokens
            or _DEFAULT_ANSWER_TOKENS + room,
            "tools": self.encode_tools(request.tools) or None,
            "system": system,
            "messages": earlier + self.items(recent, mark),
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "thinking": self._with_binding(request, None if "thinking" in extra else thinking),
            "output_config": present({"format": format, "effort": effort}) or None,
            "container": self._container(request),
            "cache_control": mark,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stream": True,
        }
        return self.finished(body, request)

    def items(self, messages: Sequence[Message], mark: Json | None = None) -> list[Json]:
        """Roles alternate, so a turn's results and any text after them share one message."""
        pieces: list[Any] = self.encode_messages(messages)
        if mark and (at := self._end_of_far_cache_entry(messages)) is not None:
            *blocks, last = self.message(messages[at])
            pieces[at] = [*blocks, {**last, "cache_control": mark}]
        turns: list[Json] = []
        last_role, content = "", list[Any]()
        for message, piece in zip(messages, pieces, strict=True):
            if piece:
                role = "assistant" if message.role == "assistant" else "user"
                if role != last_role:
                    last_role, content = role, []
                    turns.append({"role": role, "content": content})
                content += piece if isinstance(piece, list) else [piece]
        return turns

    def _end_of_far_cache_entry(self, messages: Sequence[Message]) -> int | None:
        """Where the previous request ended, if so much came since that it needs its own mark."""
        blocks = 0
        for at in range(len(messages) - 1, 0, -1):
            message = messages[at]
            blocks += 1 + len(message.images) + len(message.files)
            blocks += len(self.own_data(message) or message.tool_calls)
            if message.role == "assistant" and messages[at - 1].role != "assistant":
                return at - 1 if blocks >= _LOOKBACK_BLOCKS else None
        return None

    def _effort(self, request: ModelRequest, streamed: bool) -> tuple[Json | None, str | None]:
        """The `thinking` and the `effort` that stand for the portable setting."""
        effort, limit = self.effort(request), request.settings.max_tokens
        if effort == "none":
            return {"type": self.traits.no_thinking}, None
        if effort in _THINKING_TOKENS and self.traits.takes_budget:
            budget = _THINKING_TOKENS[effort]
            if limit:
                budget = max(min(budget, limit // 2), _THINKING_TOKENS["minimal"])
            return {"type": "enabled", "budget_tokens": budget}, None
        if not (effort or (streamed and self.traits.thinks_unasked)):
            return None, None
        # Since Claude 4.7 the text of thinking is left out, unless it is asked for.
        display = {"display": "summarized"} if streamed and "summaries" not in self.refused else {}
        return {"type": "adaptive", **display}, "low" if effort == "minimal" else effort

    def _layouts(self, request: ModelRequest) -> Iterator[list[Json]]:
        """The layouts of this model's replies, the latest first."""
        found = list(filter(None, map(attrgetter("provider_data"), request.messages)))
        return (opaque.data for opaque in reversed(found) if opaque.producer == self.producer)

    def _with_binding(self, request: ModelRequest, thinking: Json | None) -> Json | None:
        """Thinking is bound to the conversation before it. If that changed, let it be dropped."""
        kind = dig(thinking or dig(request.settings.extra, "thinking"), "type")
        if kind in ("disabled", "between_tools") or (not kind and self.traits.takes_budget):
            return thinking  # The first two take no binding, and the last would refuse `adaptive`.
        if not any(slot["type"] in _THINKING for each in self._layouts(request) for slot in each):
            return thinking
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return {"type": "adaptive", **(thinking or {}), **binding}

    def _container(self, request: ModelRequest) -> Json | str | None:
        """The sandbox that holds the files which the model's code has written."""
        ids = (each[-1]["id"] for each in self._layouts(request) if each[-1]["type"] == "container")
        id: str | None = next(ids, None)
        if id is None or id in self._lost_containers:
            return None
        return {"id": id} if isinstance(dig(request.settings.extra, "container"), dict) else id

    def recovers_from(self, error: ModelError, request: ModelRequest, sent: Json) -> bool:
        """A container expires, and a run that has waited that long goes on with a new one."""
        id = dig(sent, "container", "id") or text_or_none(sent.get("container"))
        if not (id and "container" in error.message.lower()):
            return super().recovers_from(error, request, sent)
        self._lost_containers.add(id)
        return True

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return [("anthropic-beta", _BINDING_BETA)] if dig(body, "thinking", "block_binding") else ()

    def tool(self, tool: ToolSpec) -> list[Json]:
        schema = self.parameters_of(tool)
        return [{"name": tool.id, "description": tool.description, "input_schema": schema}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            layout = self.own_data(message) or []
            if self.has_stale_thinking(message):
                layout = [slot for slot in layout if slot["type"] not in _THINKING]
            return _assistant_blocks(message, layout)
        return [_result_block(message)] if message.role == "tool" else _user_blocks(message)

    def read(self, reply: Json, sent: Json) -> tuple[Message, UsageSummary, str | None]:
        reason = reply.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise ReportedFailure({"error": f"stop reason {reason}"})
        thoughts = (block.get("thinking") for block in reply["content"])
        reply = {**reply, "content": _without_declined(reply["content"])}
        text, layout = _read_blocks(reply)
        if reason == "refusal" and not text.content:
            text = evolve(text, content=dig(reply, "stop_details", "explanation") or "")
        calls = [
            read_call(block.get("id"), block.get("name"), block.get("input"))
            for block in reply["content"]
            if block["type"] == "tool_use"
        ]
        first, *others = map(_usage, _billed_parts(reply))
        message = self.assistant(text, calls, layout, PARAGRAPH.join(filter(None, thoughts)))
        return message, sum(others, first), _UNUSUAL.get(reason or "")

    def charges(self, reply: Json, response: ModelResponse) -> Iterator[Charge]:
        speed = dig(reply, "usage", "speed")
        for part in _billed_parts(reply):
            yield Charge(
                part.get("model") or response.model or self.model,
                _usage(part),
                {"speed": None if part.get("type") == "advisor_message" else speed},
                hour_long_writes=dig(part, "cache_creation", "ephemeral_1h_input_tokens") or 0,
                web_searches=dig(part, "server_tool_use", "web_search_requests") or 0,
            )


def _billed_parts(reply: Json) -> list[Json]:
    usage = reply.get("usage") or {}
    parts, iterations = [usage], usage.get("iterations") or ()
    served_by = [part.get("model") for part in iterations if part.get("type") == "fallback_message"]
    for part in iterations:
        # A model that gave way to a fallback is paid for only if it had begun to answer.
        gave_way = served_by and part.get("model") not in served_by
        if part.get("type") in _COUNTED_APART or (gave_way and part.get("output_tokens")):
            parts.append(part)
    return parts


def _without_declined(blocks: list[Json]) -> list[Json]:
    """Before the last `fallback` block, only text and the server's finished calls still count.

    The rest is from a model that then declined. Its calls must not run, nor its thinking go back.
    """
    last = max((at for at, block in enumerate(blocks) if block["type"] == "fallback"), default=0)
    finished = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}

    def counts(block: Json) -> bool:
        if block["type"].endswith("tool_use"):
            return block.get("id") in finished
        return block["type"] not in (*_THINKING, "connector_text")

    return [*filter(counts, blocks[:last]), *blocks[last:]]


def _usage(usage: Json) -> UsageSummary:
    cached = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    input = (usage.get("input_tokens") or 0) + cached + written
    thinking = dig(usage, "output_tokens_details", "thinking_tokens")
    return read_usage(input, usage.get("output_tokens"), cached, written, thinking)


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    return (
        {"type": _TOOL_MODES[choice]} if choice in _TOOL_MODES else {"type": "tool", "name": choice}
    )


def _user_blocks(message: Message) -> list[Json]:
    return [*_text_blocks(message.content), *_attached(message)] or _text_blocks("(empty)")


def _result_block(message: Message) -> Json:
    text = (message.content.strip() or "Error") if message.is_error else message.content
    attached = _attached(message)
    content = [*_text_blocks(text), *attached] if attached else text or None
    fields = {"content": content, "is_error": message.is_error or None}
    return present({"type": "tool_result", "tool_use_id": message.tool_call_id, **fields})


def _assistant_blocks(message: Message, layout: list[Json]) -> list[Json]:
    slots = [slot for slot in layout if slot["type"] == "text"]
    texts, calls = texts_for(message, slots), iter(message.tool_calls)
    blocks = []
    for slot in layout:
        if slot["type"] == "text":
            blocks += _text_blocks(next(texts))
        elif slot["type"] == "tool_use":
            if call := next(calls, None):
                blocks.append(slot | _call_block(call))
        elif slot["type"] != "container":
            blocks.append(slot)
    if not slots:
        blocks += _text_blocks(message.content)
    blocks += map(_call_block, calls)
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()  # A message may not end in thinking.
    return blocks


def _read_blocks(reply: Json) -> tuple[Message, list[Json] | None]:
    """A reply's text, and its layout unless its text and calls say it all."""
    blocks, text = reply["content"], ReplyText()
    spoken = [at for at, block in enumerate(blocks) if block["type"] == "text"]
    # The answer is the last stretch of text. What came before a server's tool is narration.
    tools = [
        at for at, block in enumerate(blocks[: max(spoken, default=0)]) if _is_server_tool(block)
    ]
    layout: list[Json] = []
    for at, block in enumerate(blocks):
        if block["type"] == "text":
            cited = [
                claude_citation(c, 0, len(block["text"])) for c in block.get("citations") or ()
            ]
            if tools and at < tools[-1]:
                continues = at > 0 and blocks[at - 1]["type"] == "text"
                slot = text.narrate(block["text"], continues=continues, citations=cited)
            else:
                slot = text.answer(block["text"], cited)
            layout.append({"type": "text", **slot})
        elif block["type"] == "tool_use":
            is_direct = dig(block, "caller", "type") in (None, "direct")
            layout.append({"type": "tool_use"} | ({} if is_direct else {"caller": block["caller"]}))
        elif block["type"] != "thinking" or block.get("signature"):
            # Thinking with no signature was cut off.
            layout.append(block)
    if container := dig(reply, "container", "id"):
        layout.append({"type": "container", "id": container})
    is_opaque = any(slot["type"] not in ("text", "tool_use") for slot in layout)
    return text.message(), layout if is_opaque else None


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # A blank block is refused.


def _call_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": input_of(call)}


def _attached(message: Message) -> list[Json]:
    images, files = attachments.split(message)
    return [*map(_image_block, images), *map(_document_block, files)]


def _image_block(image: Image) -> Json:
    attachments.check_image(image)
    return {"type": "image", "source": _source(image)}


def _document_block(file: File) -> Json:
    if (text := attachments.text_of(file)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text or "(empty)"}
    elif attachments.media_type(file) in (attachments.PDF, None):
        source = _source(file)
    else:
        raise attachments.refusal(file, "It reads PDF and text files.")
    return present({"type": "document", "source": source, "title": file.name})


def _source(item: Image | File) -> Json:
    if not attachments.is_inline(item):
        return {"type": "url", "url": item.url}
    kind, data = attachments.media_type(item), attachments.base64_of(item)
    return {"type": "base64", "media_type": kind, "data": data}


def _is_server_tool(block: Json) -> bool:
    """Whether this is the call or the result of a tool that Anthropic runs within a reply."""
    return bool(block["type"].endswith(("_tool_use", "_tool_result")))


class MessagesAssembler(Assembler):
    def __init__(self) -> None:
        self._reply: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._stopped = self._has_spoken = self._was_narration = False
        self._thought: int | None = None  # This is the block of the latest thinking.

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if kind == "content_block_delta":
            yield from self._add(event["index"], event["delta"])
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            self._was_narration |= self._has_spoken and _is_server_tool(block)
            if block["type"] == "text":
                if self._was_narration:
                    yield ModelDelta("text", PARAGRAPH)
                self._has_spoken, self._was_narration = True, False
            elif block["type"] == "fallback":
                self._reply["model"] = dig(block, "to", "model")
            if block.get("text"):
                yield ModelDelta("text", block["text"])
        elif kind in ("message_start", "message_delta"):
            self._reply |= present(event.get("message") or event.get("delta") or {})
            self._usage |= present(event.get("usage") or dig(event, "message", "usage") or {})
        elif kind == "message_stop":
            self._stopped = self.done = True

    def _add(self, index: int, delta: Json) -> Iterator[ModelDelta]:
        if delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif delta["type"] == "compaction_delta":
            self._blocks[index] |= present({**delta, "type": None})
        elif field := _DELTA_FIELDS.get(delta["type"]):
            block, text = self._blocks[index], delta[field]
            self._pieces[index, field].append(text)
            if block["type"] == "tool_use":
                yield ModelDelta("tool_call", text, block["name"])
            elif field == "text":
                yield ModelDelta("text", text)
            elif field == "thinking" and text:
                yield ModelDelta(
                    "reasoning", text if self._thought in (None, index) else PARAGRAPH + text
                )
                self._thought = index

    def reply(self) -> Json | None:
        if not self._stopped:
            return None
        for (index, field), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                block["input"] = ToolCall.parse("", "", text).input
        return {**self._reply, "usage": self._usage, "content": list(self._blocks.values())}
