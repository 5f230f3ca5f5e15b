"""OpenAI's Responses format, and where the Phaseo Gateway departs from it.

A reply's opaque data is its layout: its list of items, with each text replaced by a slot and
each call by a placeholder.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from attrs import evolve

from turnwheel import (
    Citation,
    File,
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.output import Output
from turnwheel_clients.formats.wire import (
    PARAGRAPH,
    TOOL_MODES,
    Assembler,
    Json,
    ReplyText,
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
    shifted,
    texts_for,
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
_UNREADABLE = (
    "audio/",
    "video/",
    "font/",
    *(f"application/{kind}" for kind in ("octet-stream", "zip", "gzip", "x-")),
)


class ResponsesAssembler(Assembler):
    def __init__(self) -> None:
        self.ending: Json | None = None
        # These are kept by item id, and `None` is the latest call.
        self._names: dict[str | None, str] = {}
        self._items: list[Json] = []
        self._was_commentary = False
        self._thought: object = None  # This is the part that the latest reasoning belonged to.

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if delta_kind := _DELTAS.get(kind):
            name = self._names.get(event.get("item_id")) or self._names.get(None)
            text = event.get("delta") or ""
            if delta_kind == "reasoning" and text:
                part = [event.get(name) for name in ("item_id", "summary_index", "content_index")]
                text = text if self._thought in (None, part) else PARAGRAPH + text
                self._thought = part
            yield ModelDelta(delta_kind, text, name if delta_kind == "tool_call" else None)
        elif kind == "response.output_item.added" and dig(event, "item", "type") == "message":
            if self._was_commentary:
                yield ModelDelta("text", PARAGRAPH)
            self._was_commentary = event["item"].get("phase") == "commentary"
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
    keeps_item_ids: ClassVar[bool] = True

    def assembler(self) -> Assembler:
        return ResponsesAssembler()

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, limit = request.settings, request.settings.max_tokens
        caching, mark = self.openai_caching(request)
        instructions, opening = output.instructions or None, []
        if instructions and mark:  # Only a message's part can carry a breakpoint.
            part = {"type": "input_text", "text": instructions, **mark}
            instructions, opening = None, [{"role": "developer", "content": [part]}]
        earlier, recent = self.split_history(request.messages)
        reasons = self.traits.reasons
        # OpenAI shows reasoning only on request, and only to organisations that it has verified.
        shows = streamed and reasons and self.family == "gpt" and "summaries" not in self.refused
        reasoning = {"effort": self.effort(request), "summary": "auto" if shows else None}
        body = {
            "model": self.model,
            "instructions": instructions,
            "input": [*opening, *earlier, *self.items(recent)],
            "tools": self.encode_tools(request.tools) or None,
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "text": output.schema and {"format": {"type": "json_schema", **output.named()}},
            "reasoning": present(reasoning) or None,
            **caching,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": None if limit is None else max(limit, _MIN_OUTPUT_TOKENS),
            "store": False,
            "include": ["reasoning.encrypted_content"] if reasons else None,
            "stream": streamed or None,
        }
        return self.finished(body, request)

    def items(self, messages: Sequence[Message]) -> list[Any]:
        return list(filter(None, self.encode_messages(messages)))

    def tool(self, tool: ToolSpec) -> list[Json]:
        spec = {"type": "function", "name": tool.id, "description": tool.description}
        return [{**spec, "parameters": self.parameters_of(tool), "strict": False}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return _assistant_items(message, self.own_data(message) or [])
        if message.role == "tool":
            output = _content_of(message, self.result_text(message))
            return [
                {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
            ]
        return [
            {"type": "message", "role": "user", "content": _content_of(message, message.content)}
        ]

    def read(self, reply: Json, sent: Json) -> tuple[Message, UsageSummary, str | None]:
        if reply.get("status") in ("failed", "cancelled") or reply.get("finish_reason") == "error":
            raise ReportedFailure(reply)
        if reply.get("status") in ("queued", "in_progress"):
            # Another attempt would start, and pay for, another response.
            problem = f"the response is {reply['status']}. Remove `background` from `extra`."
            raise ModelError(problem, kind="bad_request", retryable=False)
        items = reply["output"]
        text, layout = _read_items(items, self.keeps_item_ids)
        calls = [
            read_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item.get("type") == "function_call"
        ]
        message = self.assistant(text, calls, layout, _reasoning(items))
        return message, self.usage(reply), _unusual_finish(reply, sent)

    def usage(self, reply: Json) -> UsageSummary:
        usage = reply.get("usage") or {}
        return read_usage(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            dig(usage, "input_tokens_details", "cached_tokens"),
            dig(usage, "input_tokens_details", "cache_write_tokens"),
            dig(usage, "output_tokens_details", "reasoning_tokens"),
            reported_cost(usage),
        )


def _tool_choice(choice: str | None) -> Json | str | None:
    return (
        choice if choice is None or choice in TOOL_MODES else {"type": "function", "name": choice}
    )


def _unusual_finish(reply: Json, sent: Json) -> str | None:
    reasons = reply.get("finish_reason"), dig(reply, "incomplete_details", "reason")
    if "content_filter" in reasons:
        return "content_filter"
    if "length" in reasons or reply.get("status") == "incomplete":
        return "length"
    for item in reply["output"]:
        if item.get("type") in ("message", "function_call") and item.get("status") == "incomplete":
            return "length"
        if item.get("type") == "message" and any(p.get("refusal") for p in item["content"] or ()):
            return "refusal"
    # llama.cpp says "completed" even when it stopped at the limit.
    limit = sent.get("max_output_tokens")
    return "length" if limit and dig(reply, "usage", "output_tokens") == limit else None


def _content_of(message: Message, text: str) -> list[Json] | str:
    """The content of a user message or of a tool's result."""
    images, files = attachments.split(message)
    if not (images or files):
        return text
    parts = [{"type": "input_text", "text": text}] if text else []
    for image in images:
        attachments.check_image(image)
        parts.append({"type": "input_image", "image_url": image.url, "detail": "auto"})
    return parts + [_file_part(file) for file in files]


def _file_part(file: File) -> Json:
    if prose := attachments.as_prose(file):
        return {"type": "input_text", "text": prose}
    if (attachments.media_type(file) or "").startswith(_UNREADABLE):
        raise attachments.refusal(file, "It reads PDF, office and text files.")
    if attachments.is_inline(file):
        return {"type": "input_file", "filename": attachments.name_of(file), "file_data": file.url}
    return {"type": "input_file", "file_url": file.url}


def _read_items(items: list[Json], keep_ids: bool) -> tuple[Message, list[Json] | None]:
    """A reply's text, and its layout unless its text and calls say it all."""
    # Nothing is stored with the provider, so reasoning without its content is a dangling id.
    kept = [item for item in items if item.get("type") != "reasoning" or _has_reasoning(item)]
    # An item's id ties it to the reasoning before it, so the ids go if any of that does.
    keep_ids = keep_ids and len(kept) == len(items)
    last_text = next((item for item in reversed(kept) if item.get("type") == "message"), None)
    text, layout, is_opaque = ReplyText(), [], False
    for item in kept:
        slot = {"type": item.get("type"), "id": item.get("id") if keep_ids else None}
        if slot["type"] == "message":
            said, cited = _read_text(item)
            # Commentary with no text after it is all that the model said, so it is the content.
            if item.get("phase") == "commentary" and item is not last_text:
                slot |= text.narrate(said, continues=False, citations=cited)
            else:
                slot |= text.answer(said, cited)
            item = present({**slot, "phase": item.get("phase")})
            is_opaque |= "phase" in item
        elif slot["type"] == "function_call":
            item = present({**slot, "namespace": item.get("namespace")})
            is_opaque |= "namespace" in item
        else:
            is_opaque = True
        layout.append(item)
    return text.message(), layout if is_opaque else None


def _reasoning(items: list[Json]) -> str:
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    parts = [part for item in thoughts for part in item.get("content") or item.get("summary") or ()]
    return PARAGRAPH.join(filter(None, (part.get("text") for part in parts)))


def _has_reasoning(item: Json) -> bool:
    is_plain = any(part.get("type") == "reasoning_text" for part in item.get("content") or ())
    return is_plain or bool(item.get("encrypted_content"))


def _read_text(item: Json) -> tuple[str, list[Citation]]:
    text, citations = "", []
    for part in item.get("content") or ():
        found = map(read_annotation, part.get("annotations") or ())
        citations += [shifted(cited, len(text)) for cited in found if cited]
        text += part.get("text") or part.get("refusal") or ""
    return text, citations


def _assistant_items(message: Message, layout: list[Json]) -> list[Json]:
    slots = [slot for slot in layout if slot.get("type") == "message"]
    texts, calls = texts_for(message, slots), iter(message.tool_calls)
    items = []
    for slot in layout:
        if slot.get("type") == "message":
            items.append(_text_item(next(texts), slot))
        elif slot.get("type") != "function_call":
            items.append(slot)
        elif call := next(calls, None):
            items.append(_call_item(call, slot))
    if message.content and not slots:
        items.append(_text_item(message.content, {}))
    items += [_call_item(call, {}) for call in calls]
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # Reasoning that led to nothing is refused.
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


class PhaseoAssembler(ResponsesAssembler):
    def reply(self) -> Json | None:
        reply = super().reply()
        if reply is None:
            return None
        # When its upstream closes early, the gateway still says "completed", but with no usage.
        if reply["status"] == "completed" and not reply.get("usage"):
            return None
        provider = dig(self.ending, "meta", "routing", "selected_provider")
        return reply | present({"id": dig(self.ending, "id"), "provider": provider})


class Phaseo(Responses):
    keeps_item_ids = False  # The gateway drops the reasoning that the ids would point to.

    def __init__(self, provider: str, model: str, tenant: str = "") -> None:
        super().__init__(provider, model, tenant)
        self.refused.add("breakpoints")  # It refuses any field that it does not know.

    def assembler(self) -> Assembler:
        return PhaseoAssembler()

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        body = super().body(request, output, streamed)
        body.pop("cache_control", None)  # The gateway takes it only among a provider's options.
        if self.family == "claude" and (mark := cache_control(request)):
            # The gateway's other scopes leave tool results out of the cache.
            options = {"anthropic": {"cache_control": {**mark, "scope": "agent"}}}
            body["provider_options"] = options | body.get("provider_options", {})
        body["metadata"] = {"phaseo_agent_id": request.agent_id, **body.get("metadata", {})}
        # A stream names its provider only on request.
        return {"meta": True, **body} if streamed else body

    def items(self, messages: Sequence[Message]) -> list[Any]:
        return Wire.items(self, messages)

    def message(self, message: Message) -> list[Json]:
        if message.role == "tool":  # Some routes would turn a result's parts into JSON text.
            message = evolve(message, images=(), files=())
        return super().message(message)

    def usage(self, reply: Json) -> UsageSummary:
        usage, read = reply.get("usage") or {}, super().usage(reply)
        input, cached, written = read.input_tokens, read.cached_tokens, read.cache_write_tokens
        # Where the gateway does not name its cache writes, it lists them under output, and its
        # Anthropic routes leave both reads and writes out of the input.
        if dig(usage, "input_tokens_details", "cache_write_tokens") is None:
            written = dig(usage, "output_tokens_details", "cached_tokens") or 0
            route = str(reply.get("provider_id") or reply.get("provider") or self.model)
            if route.lower().startswith("anthropic") or cached + written > input:
                input += cached + written
        nanos = dig(usage, "pricing_breakdown", "total_nanos")
        nanos = reply.get("cost_nanos") if nanos is None else nanos
        cost = None if nanos is None else float(nanos) / 1e9
        return read_usage(input, read.output_tokens, cached, written, read.reasoning_tokens, cost)
