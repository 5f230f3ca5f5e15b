"""Where the Phaseo Gateway departs from the Responses format."""

from __future__ import annotations

from turnwheel import ModelRequest, UsageSummary
from turnwheel_clients.formats.responses import Responses, ResponsesAssembler
from turnwheel_clients.formats.wire import Json, dig, present, read_usage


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
    keeps_item_ids = False  # the gateway drops the reasoning that the ids would point to

    def body(self, request: ModelRequest, streamed: bool) -> Json:
        body = super().body(request, streamed)
        body["metadata"] = {"phaseo_agent_id": request.agent_id, **body.get("metadata", {})}
        # A stream names its provider only on request.
        return {"meta": True, **body} if streamed else body

    def usage(self, reply: Json) -> UsageSummary:
        usage = reply.get("usage") or {}
        input = usage.get("input_tokens") or 0
        cached = dig(usage, "input_tokens_details", "cached_tokens") or 0
        route = str(reply.get("provider_id") or reply.get("provider") or self.model)
        if route.lower().startswith("anthropic") or cached > input:
            # These routes leave out cache reads, and cache writes, which they list under output.
            input += cached + (dig(usage, "output_tokens_details", "cached_tokens") or 0)
        nanos = dig(usage, "pricing_breakdown", "total_nanos")
        nanos = reply.get("cost_nanos") if nanos is None else nanos
        cost = None if nanos is None else float(nanos) / 1e9
        return read_usage(input, usage.get("output_tokens"), cached, cost)
