"""OpenTelemetry spans for drives, model attempts and tool calls, under the GenAI conventions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from attrs import define

from turnwheel import (
    ConfigError,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    RunResult,
    RuntimeContext,
    UsageSummary,
)
from turnwheel.kernel.state import RunState
from turnwheel.records.model import split_model
from turnwheel.records.values import json_text

try:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ConfigError("Tracing needs OpenTelemetry. Install turnwheel[otel].") from None

_W3C = TraceContextTextMapPropagator()
_Attributes = dict[str, Any]
# The conventions' names, where they differ from a plugin's or from a route of LiteLLM's.
_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
}


@define
class _Span:
    span: trace.Span
    describe: Callable[[Any], _Attributes]
    link: str | None

    def record(self, outcome: Any, /) -> None:
        attributes = _present(self.describe(outcome))
        self.span.set_attributes(attributes)
        if "error.type" in attributes:
            self.span.set_status(trace.StatusCode.ERROR)


class OpenTelemetry:
    """A `tracer` for `create_agent`. It uses the global provider unless given one.

    Prompts, replies, arguments and results are recorded only with `content=True`. `labels` names
    the run's labels that go on its spans, or is `True` for all of them.
    """

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        *,
        content: bool = False,
        labels: bool | Collection[str] = False,
    ) -> None:
        if isinstance(labels, str):
            raise ConfigError(f"labels must be a list, as in labels=[{labels!r}].")
        self._tracer = trace.get_tracer("turnwheel", tracer_provider=provider)
        self._content, self._labels = content, labels

    def drive(self, run: RunState) -> AbstractContextManager[_Span]:
        agent_id, link = run.origin.agent_id, run.driving.trace
        attributes = {"gen_ai.agent.name": agent_id, **self._about(run)}
        previous = trace.get_current_span(_W3C.extract({"traceparent": link})) if link else None
        links = [trace.Link(previous.get_span_context())] if previous else []
        return self._span("invoke_agent", agent_id, attributes, _ended, links=links)

    def model(self, run: RunState, request: ModelRequest) -> AbstractContextManager[_Span]:
        (plugin, model), settings = split_model(request.model), request.settings
        attributes: _Attributes = {
            **self._about(run),
            "gen_ai.provider.name": _provider_name(plugin, model),
            "gen_ai.request.model": model,
            "gen_ai.request.temperature": settings.temperature,
            "gen_ai.request.top_p": settings.top_p,
            "gen_ai.request.max_tokens": settings.max_tokens,
            "gen_ai.request.reasoning.level": settings.reasoning_effort,
        }
        if self._content:
            attributes["gen_ai.system_instructions"] = json_text([_text(request.instructions)])
            attributes["gen_ai.input.messages"] = json_text([*map(_message, request.messages)])
        return self._span("chat", model, attributes, self._replied, trace.SpanKind.CLIENT)

    def tool(self, run: RunState, context: RuntimeContext) -> AbstractContextManager[_Span]:
        call = context.tool_call
        attributes = {
            **self._about(run),
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.arguments": json_text(call.input) if self._content else None,
        }
        return self._span("execute_tool", call.name, attributes, self._returned)

    def _about(self, run: RunState) -> _Attributes:
        labels = run.origin.labels
        names = labels if self._labels is True else self._labels or ()
        chosen = {f"turnwheel.label.{name}": labels.get(name) for name in names}
        conversation_id = run.origin.parent_id if run.origin.background else run.id
        return {"gen_ai.conversation.id": conversation_id, **chosen}

    def _replied(self, response: ModelResponse) -> _Attributes:
        reason = response.finish_reason
        output = {**_message(response.message), "finish_reason": reason or "stop"}
        return {
            "gen_ai.response.id": response.response_id,
            "turnwheel.request_id": response.request_id,
            "gen_ai.response.model": response.model,
            "gen_ai.response.finish_reasons": [reason] if reason else None,
            "gen_ai.output.messages": json_text([output]) if self._content else None,
            **_usage(response.usage),
        }

    def _returned(self, result: Message) -> _Attributes:
        return {
            "error.type": "tool_error" if result.is_error else None,
            "gen_ai.tool.call.result": result.content if self._content else None,
        }

    @contextmanager
    def _span(
        self,
        operation: str,
        subject: str,
        attributes: _Attributes,
        describe: Callable[[Any], _Attributes],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        links: Sequence[trace.Link] = (),
    ) -> Iterator[_Span]:
        # An exception's text can quote content or a secret, so only its kind is recorded.
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=kind,
            attributes=_present({"gen_ai.operation.name": operation, **attributes}),
            links=links,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            carrier: dict[str, str] = {}
            _W3C.inject(carrier)
            try:
                yield _Span(span, describe, carrier.get("traceparent"))
            except Exception as error:
                name = error.kind if isinstance(error, ModelError) else type(error).__name__
                span.set_attribute("error.type", name)
                span.set_status(trace.StatusCode.ERROR)
                raise


def _provider_name(plugin: str, model: str) -> str:
    name = model.partition("/")[0] if plugin == "litellm" else plugin
    return _PROVIDER_NAMES.get(name, name)


def _ended(result: RunResult[Any]) -> _Attributes:
    run = result.run
    return {
        "turnwheel.status": run.status.value,
        "turnwheel.stop_reason": run.stop_reason,
        "turnwheel.seq": result.seq,
        "error.type": run.error.kind if run.error else None,
    }


def _usage(usage: UsageSummary) -> _Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "turnwheel.cost": usage.cost,
        "turnwheel.cost_is_estimated": usage.estimated or None,
    }


def _message(message: Message) -> _Attributes:
    parts: list[_Attributes] = [_text(message.content)] if message.content else []
    if message.role == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        ]
    for call in message.tool_calls:
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.input}
        )
    return {"role": message.role, "parts": parts}


def _text(content: str) -> _Attributes:
    return {"type": "text", "content": content}


def _present(attributes: _Attributes) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
