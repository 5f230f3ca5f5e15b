"""The demo's support agent: a small shop, its tools, and a script that stands in for a model."""

import json
import re
from typing import Any

from turnwheel import AgentDefinition, Message, ModelRequest, RuntimeContext, ToolCall, define_tool

REQUEST = "My kettle arrived broken. Please refund order A-1042."
ORDERS = {
    "A-1042": {"item": "Copper kettle", "total": 49.0, "status": "delivered"},
    "A-1077": {"item": "Glass teapot", "total": 32.5, "status": "delivered"},
    "A-1103": {"item": "Coffee grinder", "total": 118.0, "status": "delivered"},
}
REFUNDS: dict[str, float] = {}


@define_tool(read_only=True)
def lookup_order(order_id: str) -> dict[str, Any]:
    """Look up an order's item, total and status."""
    if order_id not in ORDERS:
        raise LookupError(f"There is no order {order_id}.")
    return {"order_id": order_id, **ORDERS[order_id]}


@define_tool(require_approval=True)
def refund(order_id: str, amount: float, ctx: RuntimeContext) -> dict[str, Any]:
    """Refund an order, up to its total."""
    order: dict[str, Any] = ORDERS.get(order_id, {"total": 0})
    if not 0 < amount <= order["total"]:
        raise ValueError(f"Order {order_id} allows a refund of at most {order['total']}.")
    REFUNDS[ctx.idempotency_key] = amount
    return {"refunded": amount, "receipt": f"R-{len(REFUNDS):04}"}


def script(request: ModelRequest) -> Message:
    """Replies as a model would, from what the tools really returned."""
    last = request.messages[-1]
    if last.role == "user":
        named = re.search(r"A-\d+", last.content)
        call = ToolCall("call_1", "lookup_order", {"order_id": named[0] if named else "A-1042"})
        return Message.assistant("Let me look up that order.", [call])
    if last.is_error:
        return Message.assistant("I'm sorry, the refund did not go through.")
    found = json.loads(last.content)
    if last.name == "lookup_order":
        arguments = {"order_id": found["order_id"], "amount": found["total"]}
        call = ToolCall("call_2", "refund", arguments)
        return Message.assistant(
            f"Sorry about the {found['item'].lower()}. I'll refund it.", [call]
        )
    paid = found.get("result", found)  # An edited call's result comes with a note.
    return Message.assistant(
        f"I refunded ${paid['refunded']:.2f}. Your receipt is {paid['receipt']}."
    )


support: AgentDefinition[Any] = AgentDefinition(
    "support",
    f"scripted:{__name__}:script",
    instructions="You are a shop's support agent. Look the order up, then refund its total.",
    tools=[lookup_order, refund],
)
