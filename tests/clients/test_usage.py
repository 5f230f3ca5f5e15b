"""Counts and dollars, from a client's reply to the run's total."""

import math

import genai_prices
import pytest

from tests.clients.replies import read
from turnwheel import (
    AgentDefinition,
    Citation,
    Message,
    ModelResponse,
    Price,
    ToolCall,
    UsageSummary,
    create_agent,
    define_tool,
)
from turnwheel_clients import ScriptedClient


@define_tool
def wait() -> str:
    """Do nothing."""
    return "done"


@pytest.mark.parametrize(
    ("reported", "tokens", "dollars"),
    [(2**64 - 1, 10**9, 1e6), (1e308, 10**9, 1e6), (math.inf, 10**9, 1e6), (-5, 0, None)],
)
def test_absurd_usage_breaks_no_commit(reported, tokens, dollars, tmp_path):
    usage = UsageSummary(*[reported] * 7)
    call = ModelResponse(Message.assistant("", [ToolCall("", "wait", {})]), usage)
    client = ScriptedClient([call] * 4 + [ModelResponse(Message.assistant("Done"), usage)])
    definition = AgentDefinition("a", "m", tools=[wait])
    agent = create_agent(definition, store=f"sqlite:///{tmp_path}/runs.db", client=client)
    stored = agent.runs.get(agent.run("Go").run.id)
    assert stored.output == "Done"
    assert stored.usage == UsageSummary(*[5 * tokens] * 4, dollars and 5e6, *[5 * tokens] * 2)


def test_citations_and_narration_are_stored(tmp_path):
    cited = Citation("https://example.com", "Title", "Quote", 0, 2)
    reply = Message("assistant", "Hi", citations=[cited], narration="Let me see.")
    store, client = f"sqlite:///{tmp_path}/runs.db", ScriptedClient([reply])
    agent = create_agent(AgentDefinition("a", "m"), store=store, client=client)
    assert agent.runs.get(agent.run("Go").run.id).messages[-1] == reply


def test_sums_keep_every_count_and_the_mark_of_an_estimate():
    billed, guessed = UsageSummary(9, 8, 1, 17, 0.5, 2, 3), UsageSummary(4, 2, 1, 6, 1, 1, 1, True)
    assert billed + guessed == UsageSummary(13, 10, 2, 23, 1.5, 3, 4, True)
    assert billed + guessed - billed == guessed
    assert not (guessed + UsageSummary(total_tokens=1)).estimated


def test_a_price_covers_cache_reads_and_writes():
    usage = UsageSummary(1000, 100, cached_tokens=600, cache_write_tokens=300, reasoning_tokens=50)
    assert Price(4, 10, 1).of(usage) == (400 + 600 + 1500 + 1000) / 1e6
    assert Price(4, 10, 1, cache_write=8).of(usage) == (400 + 600 + 2400 + 1000) / 1e6


def claude(**usage):
    usage = {"input_tokens": 1000, "output_tokens": 100, **usage}
    return read("anthropic", {"model": "claude-opus-4-8", "content": [], "usage": usage}).usage


def test_fast_mode_is_estimated_at_its_own_price():
    assert claude(speed="standard").cost == claude().cost == pytest.approx(0.0075)
    assert claude(speed="fast").cost == pytest.approx(0.015)


@pytest.mark.parametrize(("declined_after", "input_tokens"), [(0, 1000), (40, 1900)])
def test_a_model_that_declined_is_paid_for_if_it_had_begun(declined_after, input_tokens):
    declined = {"model": "claude-fable-5", "input_tokens": 900, "output_tokens": declined_after}
    served = {"model": "claude-opus-4-8", "input_tokens": 1000, "output_tokens": 100}
    usage = claude(
        iterations=[{"type": "message", **declined}, {"type": "fallback_message", **served}]
    )
    assert (usage.input_tokens, usage.output_tokens) == (input_tokens, 100 + declined_after)
    assert usage.cost == pytest.approx(0.0075 + (0.011 if declined_after else 0))


@pytest.mark.parametrize("error", [TypeError, RuntimeError, AssertionError])
def test_a_failed_estimate_never_costs_the_reply(error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(genai_prices, "calc_price", fail)
    assert claude() == UsageSummary(1000, 100, total_tokens=1100)
