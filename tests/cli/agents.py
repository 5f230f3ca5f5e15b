"""The agents that the command line's tests name. Tools log their effects to a file."""

import sys
from pathlib import Path

from attrs import evolve, frozen

from tests.support.kit import by_step, call, reply
from turnwheel import (
    AgentDefinition,
    HumanReviewRequest,
    ModelError,
    OutcomeUnknown,
    Steps,
    Tool,
    create_agent,
    define_program,
    define_tool,
)
from turnwheel_clients import ScriptedClient

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\r\u202eevil\u2066 [bold red]x[/] [/nope] :smile:"


def lookup(order_id: str) -> dict:
    """Look up an order."""
    return {"total": 49}


def pay(amount: float) -> str:
    """Pay money out."""
    with Path("paid.txt").open("a") as log:
        print(f"{amount:g}", file=log)
    return "paid"


def wire(amount: float) -> str:
    """Pay, and lose the bank's first answer."""
    pay(amount)
    if len(Path("paid.txt").read_text().split()) == 1:
        raise OutcomeUnknown("The bank hung up")
    return "wired"


def echo(text: str) -> str:
    """Repeat text."""
    raise ValueError(text)


def over_100(input, ctx):
    return input["amount"] > 100


def review_all(ctx):
    return HumanReviewRequest("Check the tone", {"policy": 7})


def last_script(request):
    return f"Heard: {request.messages[-1].content}"


def after(*replies):
    """A script that gives these replies, and then repeats what it last heard."""

    def script(request):
        step = sum(message.role == "assistant" for message in request.messages)
        return by_step(*replies)(request) if step < len(replies) else last_script(request)

    return script


def agent(id, script, *tools, **options):
    setattr(sys.modules[__name__], f"{id}_script", script)
    return AgentDefinition(id, f"scripted:{__name__}:{id}_script", tools=tools, **options)


@frozen
class Total:
    dollars: int


shop = agent(
    "shop",
    after(
        reply(call("lookup", order_id="A-1"), tokens=1200, cost=0.0125),
        reply("Paying now.", call("pay", "c2", amount=49), tokens=1300, cost=0.0125),
    ),
    lookup,
    define_tool(pay, require_approval=True),
    instructions="Be kind.",
)
curt = evolve(shop, instructions="Be curt.")
parrot = agent("parrot", last_script)
bank = agent("bank", after(call("wire", amount=5)), wire)
asker = agent("asker", after(call("ask")), Tool.external("ask", "Ask.", {"type": "object"}))
reviewed = agent("reviewed", last_script, human_review=review_all)
typed = agent("typed", lambda request: '{"dollars": 49}', output_type=Total)
broken = agent("broken", lambda request: ModelError("No credit left.", retryable=False))
boss = agent("boss", after(call("shop", input="Go")), create_agent(shop, store="memory:").as_tool())
hostile = agent(
    "hostile",
    after(
        reply(HOSTILE, call("echo", text=HOSTILE)),
        reply(HOSTILE, call("gated", "c2", text=HOSTILE)),
    ),
    echo,
    define_tool(
        echo, id="gated", require_approval=lambda i, c: HumanReviewRequest(HOSTILE, HOSTILE)
    ),
    instructions=HOSTILE,
)
bound = create_agent(
    AgentDefinition("bound", "no/such-model"), store="memory:", client=ScriptedClient(last_script)
)


@define_program(tools=[lookup, define_tool(pay, require_approval=True)])
async def batch(size: int, steps: Steps) -> str:
    """Look up some orders, and pay for them."""
    for number in range(size):
        await steps.call(lookup, order_id=str(number))
    return await steps.call(pay, amount=size)


batcher = agent("batcher", after(call("batch", size=25)), batch)
patient = agent(
    "patient",
    after(call("pay", amount=5)),
    define_tool(pay, require_approval=True, background=True),
)
