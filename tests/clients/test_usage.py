"""Counts and dollars, from a client's reply to the run's total."""

import math

import pytest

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
