"""OpenAI's Responses format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from turnwheel import (
    Message,
    ModelDelta,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats.output import Output
from turnwheel_clients.formats.reply_text import PARAGRAPH
from turnwheel_clients.formats.responses_items import assistant_items, content_of, read_items
from turnwheel_clients.formats.usage import responses_usage
from turnwheel_clients.formats.wire import (
    TOOL_MODES,
    Assembler,
    Json,
    ReportedFailure,
    Wire,
    cache_key,
    dig,
    natural_finish,
    read_call,
    text_or_none,
    with_extra,
)

_MIN_OUTPUT_TOKENS = 16
# These models do not reason, and refuse a request that asks for encrypted reasoning.
_NO_REASONING = re.compile(r"(^|[/:])(gpt-[34]|gpt-5-chat|chatgpt)")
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
        # These are kept by item id, and `None` is the latest call.
        self._names: dict[str | None, str] = {}
        self._items: list[Json] = []
        self._was_commentary = False

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if delta_kind := _DELTAS.get(kind):
            name = self._names.get(event.get("item_id")) or self._names.get(None)
            text = event.get("delta") or ""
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
    assembler = ResponsesAssembler
    keeps_item_ids: ClassVar[bool] = True

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, limit = request.settings, request.settings.max_tokens
        body = {
            "model": self.model,
            "instructions": output.instructions or None,
            "input": self.input(request.messages),
            "tools": self.encode_tools(request.tools) or None,
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "text": output.schema and {"format": {"type": "json_schema", **output.named()}},
            "reasoning": settings.reasoning_effort and {"effort": settings.reasoning_effort},
            "prompt_cache_key": cache_key(request),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": None if limit is None else max(limit, _MIN_OUTPUT_TOKENS),
            "store": False,
            "include": None
            if _NO_REASONING.search(self.model)
            else ["reasoning.encrypted_content"],
            "stream": streamed or None,
        }
        return with_extra(body, settings.extra)

    def input(self, messages: Sequence[Message]) -> list[Any]:
        return list(filter(None, self.encode_messages(messages)))

    def tool(self, tool: ToolSpec) -> list[Json]:
        spec = {"type": "function", "name": tool.id, "description": tool.description}
        return [{**spec, "parameters": self.parameters_of(tool), "strict": False}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return assistant_items(message, self.own_data(message) or [])
        if message.role == "tool":
            output = content_of(message, self.result_text(message))
            return [
                {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
            ]
        return [
            {"type": "message", "role": "user", "content": content_of(message, message.content)}
        ]

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        if reply.get("status") in ("failed", "cancelled") or reply.get("finish_reason") == "error":
            raise ReportedFailure(reply)
        if reply.get("status") in ("queued", "in_progress"):
            # Another attempt would start, and pay for, another response.
            problem = f"the response is {reply['status']}. Remove `background` from `extra`."
            raise ModelError(problem, kind="bad_request", retryable=False)
        items = reply["output"]
        text, layout = read_items(items, self.keeps_item_ids)
        calls = [
            read_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item.get("type") == "function_call"
        ]
        return ModelResponse(
            self.assistant(text, calls, layout),
            self.usage(reply),
            request_id or text_or_none(reply.get("id")),
            text_or_none(reply.get("provider")) or self.provider,
            text_or_none(reply.get("model")) or self.model,
            _unusual_finish(reply, sent) or natural_finish(calls),
            text_or_none(reply.get("id")),
        )

    def usage(self, reply: Json) -> UsageSummary:
        return responses_usage(reply.get("usage") or {})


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
