"""An agent with one gated tool. As a script: `orders.py STORE`, then `orders.py STORE RUN CALL`."""

import json
import os
import sys

from turnwheel import AgentDefinition, ModelSettings, create_agent, define_tool

MODEL = os.environ.get("TURNWHEEL_LIVE_MODEL", "smollm2")
QUESTION = "Where is my order A-1042?"
looked_up = []


@define_tool(require_approval=True)
def get_order(order_id: str) -> str:
    """Look up where an order is."""
    looked_up.append(order_id)
    return f"Order {order_id} is in Reykjavik."


def support(model):
    return AgentDefinition(
        "support",
        model,
        instructions="Use the tool to look up the order, then tell the customer where it is.",
        tools=[get_order],
        max_steps=3,
        model_retries=0,
        settings=ModelSettings(temperature=0, max_tokens=100),
    )


def main(store, run_id=None, call_id=None):
    agent = create_agent(support(MODEL), store=store)
    result = agent.continue_run(run_id, approvals=[call_id]) if run_id else agent.run(QUESTION)
    pending = result.run.pause.pending_tool_calls if result.run.pause else ()
    report = {
        "pid": os.getpid(),
        "run": result.run.id,
        "status": result.run.status,
        "pending": [[item.call.id, item.call.name, item.call.input] for item in pending],
        "looked_up": looked_up,
        "output": result.output,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
