"""A shop's chat app, for real processes: `uvicorn --factory tests.web.shop:create_app`.

Its model acts on the user's first word. Each effect is a line in the file `$SHOP_EFFECTS`.
"""

import asyncio
import os
import time

from fastapi import FastAPI

from turnwheel import (
    AgentDefinition,
    Message,
    ModelDelta,
    ModelError,
    ModelResponse,
    RuntimeContext,
    ToolCall,
    create_agent,
    define_tool,
)
from turnwheel.web import Caller, create_chat_app

STORY = "".join(f"word{number} " for number in range(40))


def note(line):
    with open(os.environ["SHOP_EFFECTS"], "a") as effects:
        effects.write(line + "\n")


@define_tool(require_approval=True)
def refund(order: str) -> dict:
    """Refund an order."""
    note(f"refunded {order}")
    return {"ledger": "secret-ledger"}


@define_tool
def ship(order: str, ctx: RuntimeContext) -> dict:
    """Charge for an order, and ship it."""
    note(f"charged {order}")
    ctx.progress("Packing")
    time.sleep(0.4)
    note(f"shipped {order}")
    return {"parcel": order}


class Model:
    def __init__(self):
        self.has_failed = set()

    def generate(self, request):
        last = request.messages[-1]
        verb, _, rest = last.content.partition(" ")
        if last.role == "tool":
            reply = Message.assistant("That was refused." if last.is_error else "It is done.")
        elif verb in ("refund", "ship"):
            call = ToolCall(f"call{len(request.messages)}", verb, {"order": rest})
            reply = Message.assistant("One moment.", [call])
        elif verb in ("story", "flaky", "endless"):
            reply = Message.assistant(STORY)
        else:
            reply = Message.assistant(f"You said {last.content}, with {len(last.images)} images.")
        return ModelResponse(reply)

    async def astream(self, request):
        response, asked = self.generate(request), request.messages[-1].content
        if asked.startswith("flaky") and asked not in self.has_failed:
            self.has_failed.add(asked)
            yield ModelDelta("text", "A false start")
            await asyncio.sleep(0.3)
            raise ModelError("The connection dropped.")
        for at, word in enumerate(response.message.content.split(" ")):
            yield ModelDelta("text", " " * bool(at) + word)
            await asyncio.sleep(0.02 if response.message.content == STORY else 0)
        if asked == "endless":  # Only a cancel ends it, so a test of one cannot come too late.
            await asyncio.Event().wait()
        yield response


definition = AgentDefinition("shop", "openai:none", tools=[refund, ship], retry_backoff=0)
agent = create_agent(
    definition, client=Model(), lease_seconds=float(os.environ.get("SHOP_LEASE_SECONDS", 30))
)


def identify(request):
    user = request.headers.get("x-user")
    return Caller(user, may_approve=["refund"]) if user else None


def create_app():
    app = FastAPI()
    app.mount("/api", create_chat_app(agent, identify=identify, show_tools=["ship"]))
    return app
