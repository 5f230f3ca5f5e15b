"""Checked by mypy in CI, never run: what a user's type checker sees."""

from dataclasses import dataclass
from typing import assert_type

from turnwheel import (
    AgentDefinition,
    AgentEvent,
    Message,
    RunResult,
    RunSummary,
    Tool,
    ToolCall,
    create_agent,
    define_tool,
    window,
)


@dataclass
class Verdict:
    refund: bool


@define_tool(require_approval=lambda input, ctx: input["amount"] > 20)
def refund(amount: float) -> str:
    return "ok"


async def main() -> None:
    assert_type(refund, Tool)
    Message("assistant", tool_calls=[ToolCall("c1", "refund", {})])
    definition = AgentDefinition(
        "support",
        lambda run: "big" if run.step_index else "small",
        tools=[refund],
        output_type=Verdict,
        shape_messages=window(10),
    )
    agent = create_agent(definition)
    result = agent.run("go", max_steps=3)
    assert_type(result.output, Verdict | None)
    assert_type(await agent.acontinue_run(result, approvals=["c1"]), RunResult[Verdict])
    assert_type(next(agent.stream("go")), AgentEvent | RunResult[Verdict])
    assert_type(agent.recover(), list[RunSummary])
    agent.run("go", max_step=3)  # type: ignore[call-arg]
    print(create_agent(AgentDefinition("plain", "model")).run("go").output)
