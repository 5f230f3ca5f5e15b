"""A supervisor with two sub-agents, one of which needs approval. Its models are scripted."""

import asyncio

from turnwheel import AgentDefinition, Budget, ToolCall, create_agent, define_tool
from turnwheel_clients import ScriptedClient

MODEL = "openai:gpt-5-nano"


@define_tool(read_only=True)
async def stock(sku: str) -> int:
    """Count the items in the warehouse."""
    return 2


@define_tool(require_approval=True)
async def reorder(sku: str, count: int) -> str:
    """Order more items from the supplier."""
    return f"Ordered {count} of {sku}."


def repeat_results(request):
    return " ".join(message.content for message in request.messages if message.role == "tool")


def agent(id, tools, calls, **options):
    definition = AgentDefinition(id, MODEL, tools=tools, **options)
    return create_agent(definition, client=ScriptedClient([calls, repeat_results]))


counter = agent("counter", [stock], ToolCall("s", "stock", {"sku": "lamp"}))
buyer = agent("buyer", [reorder], ToolCall("r", "reorder", {"sku": "lamp", "count": 50}))
supervisor = agent(
    "supervisor",
    [counter.as_tool(description="Counts stock."), buyer.as_tool(description="Buys stock.")],
    [
        ToolCall("c1", "counter", {"input": "How many lamps are left?"}),
        ToolCall("c2", "buyer", {"input": "Order 50 lamps."}),
    ],
    max_parallel_tools=2,
    budget=Budget(tokens=200_000),
)


async def main():
    result = await supervisor.arun("Count the lamps, and order more.")
    while pause := result.run.pause:
        calls = [pending.call for pending in pause.pending_tool_calls]
        for call in calls:
            print(f"Approving {call.id}: {call.name}({call.input})")
        result = await supervisor.acontinue_run(result, approvals=[call.id for call in calls])
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
