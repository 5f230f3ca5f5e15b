"""Where the Phaseo Gateway departs from the Responses format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from turnwheel import Message, ModelRequest, UsageSummary
from turnwheel_clients.formats.output import Output
from turnwheel_clients.formats.responses import Responses, ResponsesAssembler
from turnwheel_clients.formats.usage import read_usage
from turnwheel_clients.formats.wire import Json, cache_control, dig, present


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
    assembler = PhaseoAssembler
    keeps_item_ids = False  # The gateway drops the reasoning that the ids would point to.

    def body(self, request: ModelRequest, output: Output, streamed: bool) -> Json:
        body = super().body(request, output, streamed)
        if self.family == "claude" and (mark := cache_control(request)):
            # The gateway's other scopes leave tool results out of the cache.
            options = {"anthropic": {"cache_control": {**mark, "scope": "agent"}}}
            body["provider_options"] = options | body.get("provider_options", {})
        body["metadata"] = {"phaseo_agent_id": request.agent_id, **body.get("metadata", {})}
        # A stream names its provider only on request.
        return {"meta": True, **body} if streamed else body

    def input(self, messages: Sequence[Message]) -> list[Any]:
        return self.with_attachments_after_results(messages)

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
