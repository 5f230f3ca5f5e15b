"""A shop's chat app, for real processes: `uvicorn --factory tests.web.shop:create_app`.

Its model acts on the user's first word. Each effect is a line in the file `$SHOP_EFFECTS`.
"""

import asyncio
import os
import time

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from turnwheel import (
    AgentDefinition,
    Blocked,
    Citation,
    Message,
    ModelDelta,
    ModelError,
    ModelResponse,
    RuntimeContext,
    Tool,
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


@define_tool(require_approval=True, background=True)
def credit(order: str) -> str:
    """Credit an order, once staff agree."""
    note(f"credited {order}")
    return "Credited."


local_time = Tool("local_time", "Ask the page for its time.", {"type": "object"}, None)


def check_input(message, view):
    if "forbidden" in message.content:
        raise Blocked("Not that, please.")
    return message


@define_tool
def ship(order: str, ctx: RuntimeContext) -> dict:
    """Charge for an order, and ship it."""
    note(f"charged {order}")
    ctx.progress("Packing")
    time.sleep(0.4)
    # Progress reaches only those who already listen, so a test of it holds the call with a file.
    while os.path.exists(f"{os.environ['SHOP_EFFECTS']}.hold-{order}"):
        ctx.progress("Packing")
        time.sleep(0.1)
    note(f"shipped {order}")
    return {"parcel": order}


class Model:
    def __init__(self):
        self.has_failed = set()

    def generate(self, request):
        last = request.messages[-1]
        verb, _, rest = last.content.partition(" ")
        if last.background:
            reply = Message.assistant(
                f"The credit: {'asked' if last.role == 'tool' else last.outcome}."
            )
        elif last.role == "tool":
            reply = Message.assistant("That was refused." if last.is_error else "It is done.")
        elif verb in ("refund", "ship", "credit"):
            call = ToolCall(f"call{len(request.messages)}", verb, {"order": rest})
            reply = Message.assistant("One moment.", [call])
        elif verb == "time":
            reply = Message.assistant(
                "", [ToolCall(f"call{len(request.messages)}", "local_time", {})]
            )
        elif verb == "think":
            cited = [Citation("https://example.com/hours", "Hours")]
            reply = Message("assistant", "At nine.", reasoning="They ask when.", citations=cited)
        elif verb == "dice":
            reply = Message.assistant(os.urandom(8).hex())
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
        if response.message.reasoning:
            yield ModelDelta("reasoning", response.message.reasoning)
        for at, word in enumerate(response.message.content.split(" ")):
            yield ModelDelta("text", " " * bool(at) + word)
            await asyncio.sleep(0.02 if response.message.content == STORY else 0)
        if asked == "endless":  # Only a cancel ends it, so a test of one cannot come too late.
            await asyncio.Event().wait()
        yield response


definition = AgentDefinition(
    "shop",
    "openai:none",
    tools=[refund, ship, credit, local_time],
    check_input=check_input,
    retry_backoff=0,
)
agent = create_agent(
    definition, client=Model(), lease_seconds=float(os.environ.get("SHOP_LEASE_SECONDS", 30))
)


def identify(request):
    user = request.headers.get("x-user")
    return Caller(user, may_approve=["refund"], may_answer=["local_time"]) if user else None


def create_app():
    app = FastAPI()
    shown = {"show_tools": ["ship", "credit"], "show_reasoning": True, "show_sources": True}
    app.mount("/api", create_chat_app(agent, identify=identify, **shown))
    if page := os.environ.get("SHOP_PAGE"):
        app.mount("/", StaticFiles(directory=page, html=True))
    return app
