"""The scenarios that the Rust crate phaseo-agent 0.1 ran, with what it returned for each."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.support.kit import ANY_OBJECT
from turnwheel import HumanReviewRequest, ModelResponse, Tool, ToolDecision, ToolOutput

SCENARIOS = sorted((Path(__file__).parent / "reference-runs").glob("*.json"))
STATUSES = {"waiting_for_human": "paused", "stopped": "failed"}


def echo(input, ctx):
    return {
        "input": input,
        "step_index": ctx.step_index,
        "context": ctx.context,
        "call": ctx.tool_call.id,
    }


def fail(input, ctx):
    raise RuntimeError("backend is down")


def agent_for(make, scenario, first_reply=0):
    spec = scenario["agent"]
    tools = [
        Tool(
            tool["id"],
            "",
            ANY_OBJECT,
            {"echo": echo, "fail": fail, "external": None}[tool["does"]],
            require_approval=tool["require_approval"],
        )
        for tool in spec["tools"]
    ]

    def review(ctx):
        text = ctx.response.message.content
        if spec.get("review_if_text_has", "\0") in text:
            return HumanReviewRequest("Check the draft", {"draft": text})
        return None

    replies = [
        ConnectionError(each["error"]) if "error" in each else msgspec.convert(each, ModelResponse)
        for each in scenario["replies"][first_reply:]
    ]
    return make(
        replies,
        *tools,
        id=spec["id"],
        model=spec["model"],
        instructions=spec["instructions"],
        model_retries=spec.get("model_retries", 0),
        human_review=review,
    )


def answers_of(given):
    return {
        "human_input": given.get("human_input"),
        "approvals": [ToolDecision(**each) for each in given.get("approvals", ())],
        "tool_outputs": [ToolOutput(**each) for each in given.get("tool_outputs", ())],
    }


def on_the_crates_fields(ours, theirs):
    if isinstance(theirs, dict):
        return {key: on_the_crates_fields(ours[key], value) for key, value in theirs.items()}
    if isinstance(theirs, list):
        return [on_the_crates_fields(a, b) for a, b in zip(ours, theirs, strict=True)]
    return ours


def assert_same(result, theirs):
    run = {k: v for k, v in theirs["run"].items() if k != "id" and not k.endswith("_at_ms")}
    expected = {**theirs, "run": {**run, "status": STATUSES.get(run["status"], run["status"])}}
    assert on_the_crates_fields(msgspec.to_builtins(result), expected) == expected


def test_all_scenarios_are_present():
    assert len(SCENARIOS) == 8


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_gives_the_crates_results_and_events(make, path):
    scenario = json.loads(path.read_text())
    agent, result = agent_for(make, scenario), None
    for step in scenario["calls"]:
        events, expected = [], step["events"]
        if "run" in step:
            result = agent.run(**step["run"], on_event=events.append)
        else:
            result = agent.continue_run(
                result, **answers_of(step["continue"]), on_event=events.append
            )
            if step["continue"].get("approvals"):  # the crate is silent about approved calls
                expected = [expected[0], "tool.started", "tool.completed", *expected[1:]]
        assert_same(result, step["result"])
        assert [
            e.event_type for e in events if e.event_type != "model.request.retrying"
        ] == expected
        assert agent.runs.get(result.run.id) == result
    assert agent.replay(result).divergence is None


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_a_run_from_the_crate_loads_and_continues(make, path):
    scenario = json.loads(path.read_text())
    first, *rest = scenario["calls"]
    agent = agent_for(make, scenario, first_reply=first["result"]["run"]["step_count"])
    result = agent.runs.load(json.dumps(first["result"]))
    assert_same(result, first["result"])
    assert result.run.id == first["result"]["run"]["id"]
    for step in rest:
        result = agent.continue_run(result, **answers_of(step["continue"]))
        assert_same(result, step["result"])
        assert_same(agent_for(make, scenario).runs.load(json.dumps(step["result"])), step["result"])
    assert agent.replay(result).divergence is None
