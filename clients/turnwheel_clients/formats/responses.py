"""OpenAI's Responses format.

A reply's opaque data is its list of output items, with each text replaced by its length and
each call by a placeholder.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from turnwheel import (
    Message,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats.schemas import openai_format, with_schema
from turnwheel_clients.formats.wire import (
    TOOL_MODES,
    Assembler,
    Json,
    ReportedFailure,
    Wire,
    arguments_of,
    dig,
    natural_finish,
    parameters_of,
    present,
    read_call,
    read_usage,
    result_text,
    split_text,
    text_or_none,
    with_extra,
)

_MIN_OUTPUT_TOKENS = 16
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS: dict[str, Literal["text", "reasoning", "tool_call"]] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "tool_call",
}


class ResponsesAssembler(Assembler):
    def __init__(self) -> None:
        self.ending: Json | None = None
        self._names: dict[str | None, str] = {}  # by item id; `None` is the latest call
        self._items: list[Json] = []

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if delta_kind := _DELTAS.get(kind):
            name = self._names.get(event.get("item_id")) or self._names.get(None)
            text = event.get("delta") or ""
            yield ModelDelta(delta_kind, text, name if delta_kind == "tool_call" else None)
        elif kind == "response.output_item.added" and (name := dig(event, "item", "name")):
            self._names[event["item"].get("id")] = self._names[None] = name
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _ENDINGS:
            self.ending, self.done = {**event, "type": kind}, True

    def reply(self) -> Json | None:
        if self.ending is None:
            return None
        reply = {"status": self.ending["type"].removeprefix("response."), **self.ending["response"]}
        sealed = {item.get("id"): item for item in self._items if item.get("encrypted_content")}
        output = [sealed.get(item.get("id"), item) for item in reply.get("output") or self._items]
        return {**reply, "output": output}


class Responses(Wire):
    path = "/responses"
    assembler = ResponsesAssembler
    keeps_item_ids: ClassVar[bool] = True

    def body(self, request: ModelRequest, streamed: bool) -> Json:
        settings, limit = request.settings, request.settings.max_tokens
        format = openai_format(request.output_schema)
        unenforced = None if format else request.output_schema
        body = {
            "model": self.model,
            "instructions": with_schema(request.instructions, unenforced) or None,
            "input": list(filter(None, self.encode_messages(request.messages))),
            "tools": self.encode_tools(request.tools) or None,
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "text": format and {"format": {"type": "json_schema", **format}},
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": None if limit is None else max(limit, _MIN_OUTPUT_TOKENS),
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "stream": streamed or None,
        }
        return with_extra(body, settings.extra)

    def tool(self, tool: ToolSpec) -> list[Json]:
        spec = {"name": tool.id, "description": tool.description, "parameters": parameters_of(tool)}
        return [{"type": "function", **spec, "strict": False}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return _assistant_items(message, self.own_data(message) or [])
        if message.role == "tool":
            result = {"call_id": message.tool_call_id, "output": result_text(message)}
            return [{"type": "function_call_output", **result}]
        content: Any = message.content
        if message.images:
            content = [{"type": "input_text", "text": content}] if content else []
            for image in message.images:
                content.append({"type": "input_image", "image_url": image.url, "detail": "auto"})
        return [{"type": "message", "role": "user", "content": content}]

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        if reply.get("status") in ("failed", "cancelled") or reply.get("finish_reason") == "error":
            raise ReportedFailure(reply)
        items = reply["output"]
        texts = [_text_of(item) for item in items if item.get("type") == "message"]
        calls = [
            read_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item.get("type") == "function_call"
        ]
        return ModelResponse(
            self.assistant(texts, calls, _layout(items, self.keeps_item_ids)),
            self.usage(reply),
            request_id or text_or_none(reply.get("id")),
            text_or_none(reply.get("provider")) or self.provider,
            text_or_none(reply.get("model")) or self.model,
            _unusual_finish(reply, sent) or natural_finish(calls),
        )

    def usage(self, reply: Json) -> UsageSummary:
        usage = reply.get("usage") or {}
        cached = dig(usage, "input_tokens_details", "cached_tokens")
        return read_usage(usage.get("input_tokens"), usage.get("output_tokens"), cached)


def _tool_choice(choice: str | None) -> Json | str | None:
    return (
        choice if choice is None or choice in TOOL_MODES else {"type": "function", "name": choice}
    )


def _text_of(item: Json) -> str:
    parts = item.get("content") or ()
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def _unusual_finish(reply: Json, sent: Json) -> str | None:
    reasons = reply.get("finish_reason"), dig(reply, "incomplete_details", "reason")
    if "content_filter" in reasons:
        return "content_filter"
    if "length" in reasons or reply.get("status") in ("incomplete", "in_progress", "queued"):
        return "length"
    for item in reply["output"]:
        if item.get("type") in ("message", "function_call") and item.get("status") == "incomplete":
            return "length"
        if item.get("type") == "message" and any(p.get("refusal") for p in item["content"] or ()):
            return "refusal"
    # llama.cpp says "completed" even when it stopped at the limit.
    limit = sent.get("max_output_tokens")
    return "length" if limit and dig(reply, "usage", "output_tokens") == limit else None


def _layout(items: list[Json], keep_ids: bool) -> list[Json] | None:
    """What to keep of a reply's items, or `None` if its text and calls say it all."""
    if all(i.get("type") in ("message", "function_call") and not i.get("phase") for i in items):
        return None
    # Nothing is stored with the provider, so reasoning without its content is a dangling id.
    kept = [i for i in items if i.get("type") != "reasoning" or i.get("encrypted_content")]
    # An item's id ties it to the reasoning before it, so the ids go if any of that does.
    keep_ids = keep_ids and len(kept) == len(items)
    layout, is_opaque = [], False
    for item in kept:
        slot = {"type": item.get("type"), "id": item.get("id") if keep_ids else None}
        if slot["type"] == "message":
            item = present({**slot, "phase": item.get("phase"), "length": len(_text_of(item))})
            is_opaque |= "phase" in item
        elif slot["type"] == "function_call":
            item = present(slot)
        else:
            is_opaque = True
        layout.append(item)
    return layout if is_opaque else None


def _assistant_items(message: Message, layout: list[Json]) -> list[Json]:
    lengths = [slot["length"] for slot in layout if slot.get("type") == "message"]
    texts, calls = split_text(message.content, lengths), iter(message.tool_calls)
    items = []
    for slot in layout:
        if slot.get("type") == "message":
            items.append(_text_item(next(texts), slot))
        elif slot.get("type") != "function_call":
            items.append(slot)
        elif call := next(calls, None):
            items.append(_call_item(call, slot))
    if message.content and not lengths:
        items.append(_text_item(message.content, {}))
    items += [_call_item(call, {}) for call in calls]
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # reasoning that led to nothing is refused
    return items


def _text_item(text: str, slot: Json) -> Json:
    item = present({"type": "message", "role": "assistant", "phase": slot.get("phase")})
    if "id" not in slot:
        return {**item, "content": text}
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {**item, "id": slot["id"], "status": "completed", "content": [part]}


def _call_item(call: ToolCall, slot: Json) -> Json:
    fields = {"call_id": call.id, "name": call.name, "arguments": arguments_of(call)}
    return {"type": "function_call", **slot, **fields}
