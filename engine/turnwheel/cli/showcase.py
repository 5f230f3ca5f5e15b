"""Fills a store with two weeks of varied runs, for `turnwheel demo --ui`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from random import Random
from typing import Any

from attrs import evolve

from turnwheel import (
    Agent,
    AgentDefinition,
    Compaction,
    File,
    Image,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    RunSummary,
    Sleep,
    Steps,
    Store,
    ToolCall,
    ToolDecision,
    ToolOutput,
    UsageSummary,
    create_agent,
    define_program,
    define_tool,
)
from turnwheel.cli import shop
from turnwheel.runtime.process import now_ms

_DAY_MS = 86_400_000
_REQUESTS = (
    shop.REQUEST,
    "The lid of my teapot is cracked. Can I get my money back for A-1077?",
    "Order A-1103 never turned on. I would like a refund.",
    "Die Kanne aus Bestellung A-1077 ist undicht. Bitte erstatten Sie den Betrag.",
    "Please refund A-9999, which I ordered by mistake.",
)
_PHOTO = b"""<svg xmlns="http://www.w3.org/2000/svg" width="200" height="130">
<rect width="200" height="130" fill="#e8eef4"/><path d="M45 30h110v80H45z" fill="#c99a5b"/>
<path d="M105 30l-12 24 20 16-14 22" fill="none" stroke="#54391a" stroke-width="4"/></svg>"""


class _Stage:
    """A clock that starts in the past, and a model that takes its time and charges for it."""

    def __init__(self, store: Store) -> None:
        self.store, self.random, self.now_ms = store, Random(0), now_ms() - 14 * _DAY_MS
        self.agents: dict[str, Agent[Any]] = {}
        self.scripts: dict[str, Callable[[ModelRequest], Message]] = {}

    def clock(self) -> int:
        self.now_ms += self.random.randint(10, 120)
        return self.now_ms

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        self.now_ms += self.random.randint(400, 1800)
        reply = self.scripts[request.agent_id](request)
        read, wrote = 300 + 90 * len(request.messages), self.random.randint(20, 70)
        usage = UsageSummary(read, wrote, 0, read + wrote, (read * 2 + wrote * 8) / 1e6)
        return ModelResponse(reply, usage)

    def agent(
        self, definition: AgentDefinition[Any], script: Callable[[ModelRequest], Message]
    ) -> Agent[Any]:
        self.scripts[definition.id] = script
        agent = create_agent(definition, store=self.store, client=self, clock=self.clock)
        return self.agents.setdefault(definition.id, agent)

    def carry_on(self, run: RunSummary) -> None:
        self.now_ms = now_ms()
        while self.agents[run.agent_id].recover():
            pass


def fill(store: Store) -> Callable[[RunSummary], None]:
    """Returns a function for `on_due`, which stands in for a worker."""
    stage = _Stage(store)
    support, random = stage.agent(shop.support, shop.script), stage.random
    for day_ms in range(stage.now_ms, now_ms() - 2 * _DAY_MS, _DAY_MS):
        stage.now_ms = day_ms
        for _ in range(random.randint(1, 5)):
            _refund(stage, support)
    _parcel(stage)
    stage.now_ms = now_ms() - 3 * 3_600_000
    _recall(stage)
    _chat(stage)

    stage.now_ms = now_ms() - 600_000
    origin = support.run(_REQUESTS[-1], run_id="wrong-order-number", labels={"channel": "chat"})
    failed_at = next(
        each.seq for each in support.runs.history(origin) if "traceback" in each.details
    )
    found = ToolOutput("call_1", {"order_id": "A-1077", **shop.ORDERS["A-1077"]})
    fork = support.fork(origin, failed_at, tool_outputs=[found], run_id="with-the-order-found")
    support.continue_run(fork, approvals=["call_2"])
    support.run(shop.REQUEST, run_id="broken-kettle", labels={"channel": "email"})
    return stage.carry_on


def _refund(stage: _Stage, support: Agent[Any]) -> None:
    random = stage.random
    result = support.run(
        random.choice(_REQUESTS), labels={"channel": random.choice(("chat", "email"))}
    )
    stage.now_ms += random.randint(60_000, 1_800_000)
    if not result.run.pause:
        return
    luck = random.random()
    if luck < 0.15:
        support.runs.cancel(result)
    elif luck < 0.35:
        support.continue_run(result, rejections=[ToolDecision("call_2", "It is past 30 days.")])
    else:
        support.continue_run(result, approvals=["call_2"])


@define_tool(read_only=True)
def wait(hours: int) -> Sleep:
    """Wait some hours."""
    return Sleep(timedelta(hours=hours), f"{hours} hours have passed.")


@define_tool(read_only=True)
def return_label() -> list[str | File]:
    """Make a label for sending a parcel back."""
    return ["The label is ready.", File.from_bytes(b"Return R-2210\n", "text/plain", "label.txt")]


def _parcel(stage: _Stage) -> None:
    """One long run, with a photo, a retry, a sub-agent, a timer, a file and a compaction."""
    say = Message.assistant
    replies = [
        None,
        say("I'll ask the courier.", [ToolCall("c1", "courier", {"input": "Collect a parcel."})]),
        say("They come tomorrow. I'll check back then.", [ToolCall("c2", "wait", {"hours": 20})]),
        say("", [ToolCall("c3", "return_label", {})]),
        say("The courier is on the way. Please put this label on the box."),
    ]

    def script(request: ModelRequest) -> Message:
        if not request.tools:
            return say("The customer's parcel came damaged, and the courier will collect it.")
        if reply := replies.pop(0):
            return reply
        raise ModelError("The provider is overloaded.", kind="server", status=529)

    courier = stage.agent(AgentDefinition("courier", "demo"), lambda _: say("Booked for tomorrow."))
    tools = [courier.as_tool(), wait, return_label]
    definition: AgentDefinition[Any] = AgentDefinition(
        "returns", "demo", tools=tools, compaction=Compaction(1000, keep=2), retry_backoff=0
    )
    returns, photo = stage.agent(definition, script), Image.from_bytes(_PHOTO, "image/svg+xml")
    returns.run(Message.user("My parcel came like this.", [photo]), run_id="damaged-parcel")
    stage.now_ms += 20 * 3_600_000
    returns.continue_run("damaged-parcel")


@define_program(tools=[shop.lookup_order, shop.refund])
async def recall(order_ids: list[str], steps: Steps) -> str:
    """Refund each order of a recalled batch in full."""
    for order_id in order_ids:
        order = await steps.call(shop.lookup_order, order_id=order_id)
        await steps.call(shop.refund, order_id=order_id, amount=order["total"])
    return "All were refunded."


def _recall(stage: _Stage) -> None:
    """A program that has made one refund, and waits for the approval of the next."""

    def script(request: ModelRequest) -> Message:
        if request.messages[-1].role == "tool":
            return Message.assistant("The recall is done.")
        call = ToolCall("c1", "recall", {"order_ids": ["A-1077", "A-1103"]})
        return Message.assistant("Two orders are from that batch.", [call])

    agent = stage.agent(AgentDefinition("recalls", "demo", tools=[recall]), script)
    paused = agent.run("Batch 7 is recalled. Refund its orders.", run_id="recalled-batch")
    stage.now_ms += 240_000
    agent.continue_run(paused, approvals=["c1/call_2"])


def _chat(stage: _Stage) -> None:
    """A conversation that goes on, with an edit, while its refund waits in the background."""
    say = Message.assistant
    refund = ToolCall("c1", "refund", {"order_id": "A-1103", "amount": 118.0})
    replies = [
        say("", [refund]),
        say("I have asked our staff to approve the refund."),
        say("On Saturday we open at ten."),
        say("On Sunday we are closed."),
    ]

    def script(request: ModelRequest) -> Message:
        if replies:
            return replies.pop(0)
        is_paid = request.messages[-1].outcome == "ok"
        return say("Your refund is on its way." if is_paid else "Sorry, there will be no refund.")

    tools = [evolve(shop.refund, background=True)]
    agent = stage.agent(AgentDefinition("chat", "demo", tools=tools), script)
    chat = agent.run(_REQUESTS[2], run_id="chat-with-an-edit", labels={"channel": "chat"})
    agent.recover()
    agent.follow_up(chat, "Are you open on Saturday?")
    agent.follow_up(chat.run.id, "Are you open on Sunday?", replacing=len(chat.messages))
