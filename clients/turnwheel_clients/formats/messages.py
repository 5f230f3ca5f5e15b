"""Anthropic's Messages format.

A reply's opaque data is its list of content blocks, with each text replaced by its length and
each call by a placeholder.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from turnwheel import Image, Message, ModelDelta, ModelRequest, ModelResponse, ToolCall, ToolSpec
from turnwheel_clients.formats.schemas import anthropic_schema, with_schema
from turnwheel_clients.formats.wire import (
    Assembler,
    Json,
    ReportedFailure,
    Wire,
    dig,
    input_of,
    natural_finish,
    parameters_of,
    present,
    read_call,
    read_usage,
    split_text,
    text_or_none,
    with_extra,
)

_DEFAULT_ANSWER_TOKENS = 8192
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_THINKING = ("thinking", "redacted_thinking")
_TOOL_MODES = {"auto": "auto", "none": "none", "required": "any"}
_UNUSUAL = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause_turn",
}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class MessagesAssembler(Assembler):
    def __init__(self) -> None:
        self._reply: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._stopped = False

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if kind == "content_block_delta":
            yield from self._add(event["index"], event["delta"])
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            if block.get("text"):
                yield ModelDelta("text", block["text"])
        elif kind in ("message_start", "message_delta"):
            self._reply |= present(event.get("message") or event.get("delta") or {})
            self._usage |= present(event.get("usage") or dig(event, "message", "usage") or {})
        elif kind == "message_stop":
            self._stopped = self.done = True

    def _add(self, index: int, delta: Json) -> Iterator[ModelDelta]:
        if field := _DELTA_FIELDS.get(delta["type"]):
            block, text = self._blocks[index], delta[field]
            self._pieces[index, field].append(text)
            if block["type"] == "tool_use":
                yield ModelDelta("tool_call", text, block["name"])
            elif field in ("text", "thinking"):
                yield ModelDelta("text" if field == "text" else "reasoning", text)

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


class Messages(Wire):
    path = "/v1/messages"
    # Later versions refuse `temperature` and `top_p` for every model.
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    assembler = MessagesAssembler

    def body(self, request: ModelRequest, streamed: bool) -> Json:
        settings, schema = request.settings, anthropic_schema(request.output_schema)
        budget = dig(settings.extra, "thinking", "budget_tokens") or 0
        unenforced = None if schema else request.output_schema
        body = {
            "model": self.model,
            "max_tokens": settings.max_tokens or _DEFAULT_ANSWER_TOKENS + budget,
            "system": with_schema(request.instructions, unenforced) or None,
            "messages": self._turns(request.messages),
            "tools": self.encode_tools(request.tools) or None,
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "thinking": self._thinking(request),
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stream": streamed or None,
        }
        return with_extra(body, settings.extra)

    def _turns(self, messages: Sequence[Message]) -> list[Json]:
        """Roles alternate, so a turn's results and any text after them share one message."""
        turns: list[Json] = []
        last_role, content = "", list[Any]()
        for message, blocks in zip(messages, self.encode_messages(messages), strict=True):
            if blocks:
                role = "assistant" if message.role == "assistant" else "user"
                if role != last_role:
                    last_role, content = role, []
                    turns.append({"role": role, "content": content})
                content.append(blocks)
        return turns

    def _thinking(self, request: ModelRequest) -> Json | None:
        """Thinking is bound to the conversation before it. If that changed, let it be dropped."""
        layouts = (self.own_data(m) or () for m in request.messages if m.provider_data)
        if not any(block.get("type") in _THINKING for layout in layouts for block in layout):
            return None
        if dig(request.settings.extra, "thinking", "type") == "disabled":
            return None
        return {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return [("anthropic-beta", _BINDING_BETA)] if dig(body, "thinking", "block_binding") else ()

    def tool(self, tool: ToolSpec) -> list[Json]:
        schema = parameters_of(tool)
        return [{"name": tool.id, "description": tool.description, "input_schema": schema}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return _assistant_blocks(message, self.own_data(message) or [])
        if message.role == "tool":
            result: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id}
            if message.is_error:
                return [{**result, "content": message.content.strip() or "Error", "is_error": True}]
            return [present({**result, "content": message.content or None})]
        blocks = [*_text_blocks(message.content), *map(_image_block, message.images)]
        return blocks or _text_blocks("(empty)")

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        reason, blocks, usage = reply.get("stop_reason"), reply["content"], reply.get("usage") or {}
        if reason == "schema_enforcement_failed":
            raise ReportedFailure({"error": f"stop reason {reason}"})
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if reason == "refusal" and not any(texts):
            texts = [dig(reply, "stop_details", "explanation") or ""]
        calls = [
            read_call(block.get("id"), block.get("name"), block.get("input"))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        cached = usage.get("cache_read_input_tokens") or 0
        fresh = (usage.get("input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
        return ModelResponse(
            self.assistant(texts, calls, _layout(blocks)),
            read_usage(fresh + cached, usage.get("output_tokens"), cached),
            request_id or text_or_none(reply.get("id")),
            self.provider,
            text_or_none(reply.get("model")) or self.model,
            _UNUSUAL.get(reason or "") or natural_finish(calls),
        )


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    return (
        {"type": _TOOL_MODES[choice]} if choice in _TOOL_MODES else {"type": "tool", "name": choice}
    )


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # a blank block is refused


def _image_block(image: Image) -> Json:
    if not image.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    header, _, data = image.url.removeprefix("data:").partition(",")
    source = {"type": "base64", "media_type": header.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def _call_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": input_of(call)}


def _layout(blocks: list[Json]) -> list[Json] | None:
    """What to keep of a reply's blocks, or `None` if its text and calls say it all."""
    layout, is_opaque = [], False
    for block in blocks:
        if block["type"] == "text":
            layout.append({"type": "text", "length": len(block["text"])})
        elif block["type"] == "tool_use":
            layout.append({"type": "tool_use"})
        elif block["type"] != "thinking" or block.get("signature"):  # unsigned, it was cut off
            layout.append(block)
            is_opaque = True
    return layout if is_opaque else None


def _assistant_blocks(message: Message, layout: list[Json]) -> list[Json]:
    lengths = [slot["length"] for slot in layout if slot["type"] == "text"]
    texts, calls = split_text(message.content, lengths), iter(message.tool_calls)
    blocks = []
    for slot in layout:
        if slot["type"] == "text":
            blocks += _text_blocks(next(texts))
        elif slot["type"] != "tool_use":
            blocks.append(slot)
        elif call := next(calls, None):
            blocks.append(_call_block(call))
    if not lengths:
        blocks += _text_blocks(message.content)
    blocks += map(_call_block, calls)
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()  # a message may not end in thinking
    return blocks
