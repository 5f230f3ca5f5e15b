"""Every result says how its call ended, whatever its text looks like."""

import pytest

from tests.project.stored_formats import Fixtures
from tests.support.kit import ANY_OBJECT, Clock, call, make, recorder, tool
from turnwheel import Tool, open_runs


def outcomes(result):
    return [message.outcome for message in result.messages if message.role == "tool"]


def raises(error):
    def execute(input, ctx):
        raise error

    return execute


def test_calls_that_ran_or_never_could():
    lookalike = tool("loan", raises(ValueError("A person rejected this loan last week")))
    calls = [call("look", "c1"), call("loan", "c2"), call("missing", "c3")]
    result = make([calls, "Done."], recorder("look", []), lookalike).run("Go.")
    assert outcomes(result) == ["ok", "error", "refused"]
    assert [message.outcome for message in result.messages if message.role != "tool"] == [None] * 3


@pytest.mark.parametrize(
    ("name", "ending", "outcome"),
    [
        ("pay", "reject", "rejected"),
        ("pay", "wait", "expired"),
        ("pay", "cancel", "cancelled"),
        ("ship", "wait", "unknown"),
        ("ship", "cancel", "unknown"),
        ("wire", "reject", "unknown"),
    ],
)
def test_calls_whose_wait_ended(name, ending, outcome):
    clock = Clock()
    tools = (
        recorder("pay", [], require_approval=True, expires_after=60),
        Tool.external("ship", "", ANY_OBJECT, expires_after=60),
        tool("wire", raises(TimeoutError())),
    )
    agent = make([call(name), "Done."], *tools, setup=clock.setup)
    paused = agent.run("Go.")
    if ending == "reject":
        agent.continue_run(paused, rejections=["c1"])
    elif ending == "cancel":
        agent.runs.cancel(paused)
    else:
        clock.advance(61)
        agent.recover()
    assert outcomes(agent.runs.get(paused)) == [outcome]


@pytest.mark.parametrize("format", ["format-1", "format-2"])
def test_results_of_earlier_releases_have_outcomes_too(format, tmp_path):
    with open_runs(Fixtures(format).copied("runs.db", tmp_path)) as runs:
        assert set(outcomes(runs.get("completed"))) == {"ok", "error", "refused"}
        assert outcomes(runs.get("failed-cancelled")) == ["cancelled"]
        assert format == "format-1" or "expired" in outcomes(runs.get("woken"))
