"""What a sub-agent takes from its parent, and what becomes of it when a deploy removes it."""

import pytest

from tests.support import kit
from tests.support.kit import Clock, by_step, call, recorder, results
from turnwheel import AgentDefinition, create_agent
from turnwheel_clients import ScriptedClient


def test_a_child_with_no_client_takes_its_parents(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    asked = []

    def client_for(run, model):
        asked.append((run.agent_id, run.labels["tenant"], model))
        replies = {
            "root": (call("mid", input="Go."), "Done."),
            "mid": (call("leaf", input="Go."), "Ok."),
        }
        return ScriptedClient(by_step(*replies.get(run.agent_id, ["Found."])))

    leaf = create_agent(AgentDefinition("leaf", "openai:small"))
    mid = create_agent(AgentDefinition("mid", "openai:medium", tools=[leaf.as_tool()]))
    root = AgentDefinition("root", "openai:large", tools=[mid.as_tool()])
    agent = create_agent(root, store="memory:", client=client_for)
    assert agent.run("Go.", labels={"tenant": "acme"}).output == "Done."
    assert asked == [
        ("root", "acme", "openai:large"),
        ("mid", "acme", "openai:medium"),
        ("leaf", "acme", "openai:small"),
    ]


@pytest.mark.parametrize("ending", ["expiry", "answer"])
def test_a_renamed_sub_agent_is_ended_and_the_model_is_told_that_nothing_ran(make, ending):
    paid, clock, store = [], Clock(), kit.make([]).runs.store
    pay = recorder("pay", paid, require_approval=True, expires_after=60)
    billing = kit.make(by_step(call("pay"), "Paid."), pay, id="billing")

    def deploy(name):
        model = by_step(call("billing", input="Pay."), "Sorry.")
        return make(model, billing.as_tool(name), store=store, setup=clock.setup)

    paused = deploy("billing").run("Pay.")
    agent = deploy("payments")
    clock.advance(61) if ending == "expiry" else agent.runs.answer(paused, approvals=["c1/c1"])
    agent.recover()
    result = agent.runs.get(paused)
    assert (result.output, paid) == ("Sorry.", [])
    assert "Unknown tool 'billing'" in results(result)["c1"]
    assert "may have" not in results(result)["c1"]
    assert [run.status for run in agent.runs.list(parent_id=paused.run.id)] == ["failed"]
