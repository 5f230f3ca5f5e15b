"""The Chat Completions format, and the ways its servers differ."""

from __future__ import annotations

from typing import Any, Literal

from attrs import evolve, frozen

from turnwheel import File, Image, Message, ModelRequest, ModelResponse, ToolSpec
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.chat_stream import ChatAssembler, content_text, thinking_text
from turnwheel_clients.formats.output import Output, as_object, unenforced, with_schema
from turnwheel_clients.formats.reply_text import read_annotation
from turnwheel_clients.formats.usage import chat_usage
from turnwheel_clients.formats.wire import (
    TOOL_MODES,
    Json,
    ReportedFailure,
    Wire,
    arguments_of,
    cache_control,
    cache_key,
    dig,
    natural_finish,
    present,
    read_call,
    text_or_none,
    with_extra,
)

_REASONING_FIELDS = ("reasoning_details", "reasoning_content", "reasoning")
_FAILURES = ("error", "insufficient_system_resource")
_UNUSUAL = {"length": "length", "model_length": "length", "content_filter": "content_filter"}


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


class Chat(Wire):
    path = "/chat/completions"
    assembler = ChatAssembler

    def __init__(self, provider: str, model: str, dialect: Dialect) -> None:
        super().__init__(provider, model)
        self.dialect = dialect

    def output(self, request: ModelRequest) -> Output:
        if self.dialect.output == "json_schema":
            return super().output(request)
        output = as_object(request)
        if output.schema is None or (self.dialect.output == "grammar" and request.tools):
            return unenforced(request)
        return evolve(output, instructions=with_schema(output.instructions, output.schema))

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        settings, dialect = request.settings, self.dialect
        system = [{"role": "system", "content": output.instructions}] if output.instructions else []
        format: Json = {"type": "json_schema", "json_schema": output.named()}
        if dialect.output == "json_object":
            format = {"type": "json_object"}
        marks_cache = dialect.passes_cache_control and self.family == "claude"
        # Some servers of other models refuse a field that they do not know.
        is_openai = dialect.has_openai_fields and self.family == "gpt"
        body = {
            "model": self.model,
            "messages": [*system, *self.with_attachments_after_results(request.messages)],
            **self._tools(request),
            "response_format": output.schema and format,
            **self._effort(request),
            "prompt_cache_key": cache_key(request) if self.family == "gpt" else None,
            "cache_control": cache_control(request) if marks_cache else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_completion_tokens" if is_openai else "max_tokens": settings.max_tokens,
            "store": False if is_openai else None,
            **({"stream": True, "stream_options": {"include_usage": True}} if streamed else {}),
        }
        return with_extra(body, settings.extra)

    def _effort(self, request: ModelRequest) -> Json:
        effort = request.settings.reasoning_effort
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
        text: Any = message.content or (None if calls else "")
        if thought := opaque.pop("thinking", None):  # Mistral keeps it among the content's parts
            said = [{"type": "text", "text": text}] if text else []
            text = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, *said]
        return present(
            {"role": "assistant", "content": text, "tool_calls": calls or None, **opaque}
        )

    def parse(self, reply: Json, sent: Json, request_id: str | None) -> ModelResponse:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason")
        # Gemini drops a call that it cannot read. The text before it is no answer.
        if choice.get("error") or reason in _FAILURES or "malformed" in str(reason).lower():
            raise ReportedFailure({"error": choice.get("error") or f"finish reason {reason}"})
        message = choice["message"]
        calls = [
            read_call(
                call.get("id"), call["function"].get("name"), dig(call, "function", "arguments")
            )
            for call in message.get("tool_calls") or ()
        ]
        said = content_text(message.get("content")) + (message.get("refusal") or "")
        citations = filter(None, map(read_annotation, message.get("annotations") or ()))
        text = Message("assistant", said, citations=tuple(citations))
        return ModelResponse(
            self.assistant(text, calls, self._opaque(message)),
            chat_usage(reply.get("usage") or {}),
            request_id or text_or_none(reply.get("id")),
            text_or_none(reply.get("provider")) or self.provider,
            text_or_none(reply.get("model")) or self.model,
            "refusal" if message.get("refusal") else _UNUSUAL.get(reason) or natural_finish(calls),
            text_or_none(reply.get("id")),
        )

    def _opaque(self, message: Json) -> Json:
        # A server that gives its reasoning in several forms wants only the fullest one back.
        forms = (name for name in _REASONING_FIELDS if message.get(name))
        names = [next(forms, ""), "extra_content", "thinking_blocks"]
        opaque = {name: message[name] for name in names if message.get(name)}
        if thought := message.get("thinking") or thinking_text(message.get("content")):
            opaque["thinking"] = thought
        signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
        return {**opaque, "calls": signatures} if any(signatures) else opaque
