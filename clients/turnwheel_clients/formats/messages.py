"""Anthropic's Messages format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from attrs import evolve

from turnwheel import (
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    ToolSpec,
    UsageSummary,
)
from turnwheel_clients.formats.messages_blocks import (
    THINKING,
    assistant_blocks,
    read_blocks,
    result_block,
    user_blocks,
)
from turnwheel_clients.formats.messages_stream import MessagesAssembler
from turnwheel_clients.formats.output import Output, unenforced
from turnwheel_clients.formats.schemas import anthropic_schema, with_plain_root
from turnwheel_clients.formats.usage import read_usage
from turnwheel_clients.formats.wire import (
    Json,
    ReportedFailure,
    Wire,
    cache_control,
    dig,
    natural_finish,
    present,
    read_call,
    text_or_none,
    with_extra,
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
# Models before Claude 4.6 take a number of tokens to think for, and no effort.
_TAKES_BUDGET = re.compile(r"claude-3|claude-4-[a-z]|claude-[a-z]+-4(-[015]\b|-\d{8}|$)")
# Anthropic looks for an earlier request's cache entry only this many blocks back from a mark.
_LOOKBACK_BLOCKS = 20
# These parts of a reply's work are left out of its top-level counts.
_COUNTED_APART = ("compaction", "advisor_message")


class Messages(Wire):
    path = "/v1/messages"
    # Later versions refuse `temperature` and `top_p` for every model.
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    assembler = MessagesAssembler
    always_streams = True  # A long reply that is not streamed times out, and is still billed.

    def __init__(self, provider: str, model: str) -> None:
        super().__init__(provider, model)
        self._lost_containers: set[str] = set()

    def output(self, request: ModelRequest) -> Output:
        schema = request.output_schema and anthropic_schema(with_plain_root(request.output_schema))
        return Output(request.instructions, schema) if schema else unenforced(request)

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, extra = request.settings, request.settings.extra or {}
        thinking, effort = self._effort(settings)
        room = dig(extra, "thinking", "budget_tokens")
        room = room or _THINKING_TOKENS.get(settings.reasoning_effort or "", 0)
        # Every mark must have the lifetime that the user chose, if they chose one.
        mark = extra.get("cache_control", cache_control(request))
        system: Any = output.instructions if output.instructions.strip() else None
        # Other runs can then share this much of the cache.
        if system and mark and "system" not in extra:
            system = [{"type": "text", "text": system, "cache_control": mark}]
        format = output.schema and {"type": "json_schema", "schema": output.schema}
        body = {
            "model": self.model,
            "max_tokens": settings.max_tokens or _DEFAULT_ANSWER_TOKENS + room,
            "tools": self.encode_tools(request.tools) or None,
            "system": system,
            "messages": self._turns(request.messages, mark),
            "tool_choice": _tool_choice(settings.tool_choice) if request.tools else None,
            "thinking": None if "thinking" in extra else thinking,
            "output_config": present({"format": format, "effort": effort}) or None,
            "container": self._container(request),
            "cache_control": mark,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stream": streamed or None,
        }
        body["thinking"] = self._with_binding(request, body["thinking"])
        return with_extra(body, extra)

    def _turns(self, messages: Sequence[Message], mark: Json | None) -> list[Json]:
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

    def _effort(self, settings: ModelSettings) -> tuple[Json | None, str | None]:
        """The `thinking` and the `effort` that stand for the portable setting."""
        effort = settings.reasoning_effort
        if effort in (None, "none"):
            return {"type": "disabled"} if effort else None, None
        if effort in _THINKING_TOKENS and _TAKES_BUDGET.search(self.model):
            budget = _THINKING_TOKENS[effort]
            if settings.max_tokens:
                budget = max(min(budget, settings.max_tokens // 2), _THINKING_TOKENS["minimal"])
            return {"type": "enabled", "budget_tokens": budget}, None
        return {"type": "adaptive"}, "low" if effort == "minimal" else effort

    def _slots(self, messages: Sequence[Message]) -> Iterator[Json]:
        """The slots of this model's layouts, the latest reply's first."""
        for message in reversed(messages):
            if message.provider_data:
                yield from self.own_data(message) or ()

    def _with_binding(self, request: ModelRequest, thinking: Json | None) -> Json | None:
        """Thinking is bound to the conversation before it. If that changed, let it be dropped."""
        kind = dig(thinking or dig(request.settings.extra, "thinking"), "type")
        slots = self._slots(request.messages)
        if kind == "disabled" or not any(slot.get("type") in THINKING for slot in slots):
            return thinking
        if not kind and _TAKES_BUDGET.search(self.model):
            return None  # It no longer thinks, and would refuse `adaptive`.
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return {"type": "adaptive", **(thinking or {}), **binding}

    def _container(self, request: ModelRequest) -> Json | str | None:
        """The sandbox that holds the files which the model's code has written."""
        ids = (s["id"] for s in self._slots(request.messages) if s.get("type") == "container")
        id: str | None = next(ids, None)
        if id is None or id in self._lost_containers:
            return None
        return {"id": id} if isinstance(dig(request.settings.extra, "container"), dict) else id

    def recovers_from(self, error: ModelError, sent: Json) -> bool:
        """A container expires, and a run that has waited that long goes on with a new one."""
        id = dig(sent, "container", "id") or text_or_none(sent.get("container"))
        is_lost = error.kind == "bad_request" and "container" in error.message.lower()
        if not (id and is_lost) or id in self._lost_containers:
            return False
        self._lost_containers.add(id)
        return True

    def extra_headers(self, body: Json) -> Sequence[tuple[str, str]]:
        return [("anthropic-beta", _BINDING_BETA)] if dig(body, "thinking", "block_binding") else ()

    def tool(self, tool: ToolSpec) -> list[Json]:
        schema = self.parameters_of(tool)
        return [{"name": tool.id, "description": tool.description, "input_schema": schema}]

    def message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return assistant_blocks(message, self.own_data(message) or [])
        return [result_block(message)] if message.role == "tool" else user_blocks(message)

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        reason = reply.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise ReportedFailure({"error": f"stop reason {reason}"})
        text, layout = read_blocks(reply)
        if reason == "refusal" and not text.content:
            text = evolve(text, content=dig(reply, "stop_details", "explanation") or "")
        calls = [
            read_call(block.get("id"), block.get("name"), block.get("input"))
            for block in reply["content"]
            if block["type"] == "tool_use"
        ]
        first, *others = map(_usage, _billed_parts(reply))
        return ModelResponse(
            self.assistant(text, calls, layout),
            sum(others, first),
            request_id or text_or_none(reply.get("id")),
            self.provider,
            text_or_none(reply.get("model")) or self.model,
            _UNUSUAL.get(reason or "") or natural_finish(calls),
            text_or_none(reply.get("id")),
        )

    def charges(self, reply: Json, response: ModelResponse) -> list[Charge]:
        return [
            Charge(
                part.get("model") or response.model or self.model,
                _usage(part),
                hour_long_writes=dig(part, "cache_creation", "ephemeral_1h_input_tokens") or 0,
                web_searches=dig(part, "server_tool_use", "web_search_requests") or 0,
            )
            for part in _billed_parts(reply)
        ]


def _billed_parts(reply: Json) -> list[Json]:
    usage = reply.get("usage") or {}
    return [usage, *(p for p in usage.get("iterations") or () if p.get("type") in _COUNTED_APART)]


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
