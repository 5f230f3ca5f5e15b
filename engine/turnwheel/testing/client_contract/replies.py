"""What a client must make of its provider's replies, and its optional members."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from attrs import evolve

from turnwheel.records.model import Message, ModelResponse, ToolCall, UsageSummary
from turnwheel.testing.client_contract.stand_in import (
    ANSWER,
    CALLING,
    CALLS,
    TEXT,
    Ask,
    StandIn,
    method_of,
)


class ReplyChecks(StandIn):
    def test_returns_text_and_usage(self, ask: Ask) -> None:
        response = ask(self.make_client(ANSWER), self.question())
        assert (response.message.role, response.message.content) == ("assistant", TEXT)
        assert not response.message.tool_calls
        assert response.finish_reason in ("stop", None)
        assert (response.usage.input_tokens, response.usage.output_tokens) == (12, 5)
        assert response.usage.total_tokens in (17, 0)  # The engine adds up a missing total.
        assert response.usage.cost != 0, "an unknown cost is None, or a budget would never trip"

    def test_counts_cached_tokens_as_input(self, ask: Ask) -> None:
        self._needs("cached_tokens")
        client = self.make_client(evolve(ANSWER, usage=UsageSummary(12, 5, 8, 17)))
        usage = ask(client, self.question()).usage
        assert (usage.input_tokens, usage.cached_tokens) == (12, 8)

    def test_returns_calls_in_order_with_parsed_input(self, ask: Ask) -> None:
        response = ask(self.make_client(CALLING), self.question())
        received = [(call.name, call.input) for call in response.message.tool_calls]
        assert received == [(call.name, call.input) for call in CALLS]
        assert response.finish_reason in ("tool_calls", "stop", None)

    def test_returns_broken_arguments_as_text(self, ask: Ask) -> None:
        self._needs("broken_arguments")
        message = Message.assistant("", [ToolCall("call_1", "look_up", "{order: A-1}")])
        response = ask(self.make_client(evolve(CALLING, message=message)), self.question())
        assert [call.input for call in response.message.tool_calls] == ["{order: A-1}"]

    @pytest.mark.parametrize("reply", [ANSWER, CALLING], ids=["text", "calls"])
    def test_reports_a_cut_off_reply_as_length(self, ask: Ask, reply: ModelResponse) -> None:
        client = self.make_client(evolve(reply, finish_reason="length"))
        assert ask(client, self.question()).finish_reason == "length"

    @pytest.mark.parametrize("reason", ["refusal", "content_filter", "pause_turn"])
    def test_reports_why_a_reply_is_no_answer(self, ask: Ask, reason: str) -> None:
        self._needs(reason)
        client = self.make_client(evolve(ANSWER, finish_reason=reason))
        assert ask(client, self.question()).finish_reason == reason

    def test_serves_many_threads_and_event_loops(self, ask: Ask) -> None:
        client, request = self.make_client(ANSWER), self.question()
        first = ask(client, request)
        with ThreadPoolExecutor(3) as pool:
            responses = list(pool.map(ask, [client] * 3, [request] * 3))
        assert {response.message.content for response in [first, *responses]} == {TEXT}

    def test_optional_methods_agree_with_generate(self, ask: Ask) -> None:
        reply = evolve(CALLING, message=Message.assistant(TEXT, CALLS))
        client, request = self.make_client(reply), self.question()
        essentials = _essentials(ask(client, request))
        assert essentials == _essentials(client.generate(request))
        assert essentials[0] == TEXT, "text that comes with calls is kept"

    def test_serves_its_own_models_and_no_other_plugins(self) -> None:
        serves = method_of(self.make_client(ANSWER), "serves")
        assert serves(self.model)
        assert not serves("scripted:module:script")

    def test_can_be_closed_twice(self) -> None:
        client: Any = self.make_client(ANSWER)
        assert client.generate(self.question()).message.content == TEXT
        for _ in range(2):
            if hasattr(client, "close"):
                client.close()
            if hasattr(client, "aclose"):
                asyncio.run(client.aclose())


def _essentials(response: ModelResponse) -> tuple[object, ...]:
    """What two replies to one request share. Ids may differ."""
    calls = [(call.name, call.input) for call in response.message.tool_calls]
    return response.message.content, calls, response.usage, response.finish_reason
