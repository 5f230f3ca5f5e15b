"""The Chat Completions format, and the ways its servers differ."""

from __future__ import annotations

from typing import Any, Literal

from attrs import frozen

from turnwheel import Message, ModelRequest, ModelResponse, ToolSpec, UsageSummary
from turnwheel_clients.formats.chat_stream import ChatAssembler, content_text
from turnwheel_clients.formats.schemas import openai_format, with_schema
from turnwheel_clients.formats.wire import (
    TOOL_MODES,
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
    text_or_none,
    with_extra,
)

_FAILURES = ("error", "insufficient_system_resource")
_UNUSUAL = {"length": "length", "model_length": "length", "content_filter": "content_filter"}


@frozen(kw_only=True)
class Dialect:
    """One server's habits."""

    token_limit: str = "max_tokens"
    # How an output schema is enforced. A `grammar` binds every token, so it rules out tool calls.
    output: Literal["json_schema", "json_object", "grammar"] = "json_schema"
    names_tool: bool = True  # whether `tool_choice` can name a tool
    replays_reasoning: bool = False  # whether `reasoning_content` must come back
    unsigned: Json | None = None  # the `extra_content` of a turn's first call, if it has none
    always: Json | None = None  # fields of every request
    when_forced: Json | None = None  # fields of a request that forces a tool call


class Chat(Wire):
    path = "/chat/completions"
    assembler = ChatAssembler

    def __init__(self, provider: str, model: str, dialect: Dialect) -> None:
        super().__init__(provider, model)
        self.dialect = dialect

    def body(self, request: ModelRequest, streamed: bool) -> Json:
        settings = request.settings
        format, instructions = self._output(request)
        system = [{"role": "system", "content": instructions}] if instructions else []
        body = {
            "model": self.model,
            "messages": [*system, *self.encode_messages(request.messages)],
            **self._tools(request),
            "response_format": format,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            self.dialect.token_limit: settings.max_tokens,
            **(self.dialect.always or {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if streamed else {}),
        }
        return with_extra(body, settings.extra)

    def _output(self, request: ModelRequest) -> tuple[Json | None, str]:
        """The response format, and the instructions that go with it."""
        mode, named = self.dialect.output, openai_format(request.output_schema)
        format = named and {"type": "json_schema", "json_schema": named}
        if format and mode == "json_schema":
            return format, request.instructions
        if format and mode == "json_object":
            format = {"type": "json_object"}
        elif request.tools:
            format = None
        return format, with_schema(request.instructions, request.output_schema)

    def _tools(self, request: ModelRequest) -> Json:
        tools, choice = request.tools, request.settings.tool_choice
        if not tools:
            return {}
        forced = self.dialect.when_forced if choice not in (None, "auto", "none") else None
        wire_choice: Any = choice
        if choice is not None and choice not in TOOL_MODES:
            wire_choice = {"type": "function", "function": {"name": choice}}
            if not self.dialect.names_tool:
                tools, wire_choice = [tool for tool in tools if tool.id == choice], "required"
        return {"tools": self.encode_tools(tools), "tool_choice": wire_choice, **(forced or {})}

    def tool(self, tool: ToolSpec) -> list[Json]:
        spec = {"name": tool.id, "description": tool.description, "parameters": parameters_of(tool)}
        return [{"type": "function", "function": spec}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return [self._assistant_message(message)]
        if message.role == "tool":
            text = result_text(message)
            return [{"role": "tool", "tool_call_id": message.tool_call_id, "content": text}]
        content: Any = message.content
        if message.images:
            content = [{"type": "text", "text": content}] if content else []
            content += [{"type": "image_url", "image_url": {"url": i.url}} for i in message.images]
        return [{"role": "user", "content": content}]

    def _assistant_message(self, message: Message) -> Json:
        opaque = dict(self.own_data(message) or {})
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
        text = message.content or (None if calls else "")
        return present(
            {"role": "assistant", "content": text, "tool_calls": calls or None, **opaque}
        )

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason")
        if choice.get("error") or reason in _FAILURES:
            raise ReportedFailure({"error": choice.get("error") or f"finish reason {reason}"})
        message = choice["message"]
        calls = [
            read_call(
                call.get("id"), call["function"].get("name"), dig(call, "function", "arguments")
            )
            for call in message.get("tool_calls") or ()
        ]
        texts = content_text(message.get("content")), message.get("refusal") or ""
        return ModelResponse(
            self.assistant(texts, calls, self._opaque(message)),
            _usage(reply.get("usage") or {}),
            request_id or text_or_none(reply.get("id")),
            text_or_none(reply.get("provider")) or self.provider,
            text_or_none(reply.get("model")) or self.model,
            "refusal" if message.get("refusal") else _UNUSUAL.get(reason) or natural_finish(calls),
        )

    def _opaque(self, message: Json) -> Json:
        names = ["reasoning_details", "extra_content"]
        names += ["reasoning_content"] if self.dialect.replays_reasoning else []
        opaque = {name: message[name] for name in names if message.get(name)}
        signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
        return {**opaque, "calls": signatures} if any(signatures) else opaque


def _usage(usage: Json) -> UsageSummary:
    input = usage.get("prompt_tokens") or 0
    # Gemini counts thinking in the total alone.
    output = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - input)
    cached = dig(usage, "prompt_tokens_details", "cached_tokens")
    nanos, dollars = dig(usage, "pricing", "total_nanos"), usage.get("cost")
    cost = dollars if isinstance(dollars, int | float) else nanos and nanos / 1e9
    return read_usage(input, output, cached or usage.get("prompt_cache_hit_tokens"), cost)
