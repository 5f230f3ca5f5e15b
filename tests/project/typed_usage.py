"""Checked by mypy in CI, never run: what a user's type checker sees."""

from dataclasses import dataclass
from typing import assert_type

from turnwheel import (
    AgentDefinition,
    AgentEvent,
    Message,
    RunResult,
    RunSummary,
    RuntimeContext,
    Tool,
    ToolCall,
    create_agent,
    define_tool,
    window,
)
from turnwheel.testing import tool_context


@dataclass
class Verdict:
    refund: bool


@define_tool(require_approval=lambda input, ctx: input["amount"] > 20)
def refund(amount: float) -> str:
    return "ok"


async def main() -> None:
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


@dataclass
class Full:
    until: str


class Shop:
    @define_tool(read_only=True)
    def count(self, sku: str) -> int:
        return len(sku)


@define_tool
async def greet(name: str, ctx: RuntimeContext[int]) -> str:
    return name * ctx.deps


async def unit_test() -> None:
    assert_type(refund(5), str)
    refund("5")  # type: ignore[arg-type]
    assert_type(refund.function(amount=5), str)
    assert_type(Shop().count("A-1"), int)
    assert_type(await greet("Kim", tool_context(deps=2)), str)
    tools: list[Tool] = [refund, greet, Shop().count, define_tool(Tool.external("ask", "", {}))]
    either = AgentDefinition("host", "model", tools=tools, output_type=Verdict | Full)
    if isinstance(output := create_agent(either).run("go").output, Full):
        assert_type(output.until, str)
    AgentDefinition("host", "model", tools=[refund, greet], output_type=list[Verdict])
    AgentDefinition("host", "model", output_type={"type": "object"})
