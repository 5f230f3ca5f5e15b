"""An agent with every feature switched on, whose model says whatever it was last told to."""

import itertools
import re
import threading
from collections import Counter, deque
from typing import Annotated

from attrs import evolve, frozen
from pydantic import AfterValidator

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, reply
from turnwheel import (
    Budget,
    HumanReviewRequest,
    ModelError,
    ModelSettings,
    NotRun,
    Sleep,
    Steps,
    Tool,
    ToolFailed,
    define_program,
    define_tool,
    window,
)

HOUR, LIMIT = 3600, 100
TOOLS = (
    *("read", "write", "pay", "charge", "wire", "hang", "raise", "note", "nap"),
    *("ship", "sign", "helper", "missing"),
    *("slow", "lag", "order", "errand", "program"),
)
TROUBLES = ("lost reply", "lost request", "refused")
REPLIES = {
    "answer": lambda: reply('{"total": 1}', tokens=3, cost=0.25),
    "invalid": lambda: reply("One.", tokens=3, cost=0.25),
    "review": lambda: reply('{"total": 99}', tokens=3, cost=0.25),
    "review calls": lambda: reply("99", ask("write"), tokens=3, cost=0.25),
    "cut off": lambda: reply(ask("write"), tokens=3, cost=0.25, finish_reason="length"),
    "busy": lambda: ModelError("Busy.", kind="rate_limit"),
    "down": lambda: ModelError("No key.", kind="auth", retryable=False),
}


_intents = itertools.count()


def ask(name):
    """A call. Its `intent` stands for the one effect that the model wants of it."""
    if name in ("helper", "errand"):
        return call(name, input="Go.")
    number = next(_intents)
    if name == "program":
        return call(name, intent=number)
    return call(name, intent=number, **{"cents": 5} if name == "pay" and number % 2 else {})


def told_failed(request):
    """The calls of the latest reply that the model has been told failed, and no more than that."""
    asked = next((m.tool_calls for m in reversed(request.messages) if m.role == "assistant"), ())
    errors = {m.tool_call_id: m.content for m in request.messages if m.is_error}
    notes = "".join(m.content for m in request.messages if m.background)  # An edit leaves one.
    return [
        evolve(each, id="c1")
        for each in asked
        if each.id in errors
        and each.name in ("write", "pay", "charge", "wire", "hang")
        and not re.search("may or may not have run|cut off", errors[each.id])
        and not re.search(rf'"intent": {each.input["intent"]}\b', notes)
    ]


@define_tool(id="pay", expires_after=HOUR)
def PAY(intent: int, cents: Annotated[int, AfterValidator(lambda n: n * 100)] = 700):
    """Its default and its validator both take it over the limit."""


async def program(intent: int, steps: Steps) -> str:
    """Its calls depend on how earlier ones came out. Each has an intent of its own."""
    intents = itertools.count(-100 * (intent + 1))

    def step(name):
        if name == "helper":
            return steps.call(name, input="Go.")
        return steps.call(name, intent=next(intents))

    plans = ("write", "pay"), ("note", "wire", "ship"), ("charge", "helper"), ("nap", "sign")
    try:
        await steps.gather(*map(step, steps.random.choice(plans)))
    except ToolFailed as failure:
        await step("write" if failure.outcome == "rejected" else "raise")
    return await step("pay")


@frozen
class Total:
    total: int


@frozen
class Features:
    parallel: int | None
    windowed: bool
    per_turn: bool
    typed: bool
    fallback: bool
    tokens: int | None


class World:
    """What outlives a crash, other than the store."""

    def __init__(self, features):
        self.features = features
        self.replies = deque()
        self.requests = []
        self.troubles = deque()
        self.effects = Counter()  # These are counted by run and intent.
        self.keys, self.applied, self.payments = {}, set(), []
        self.clock = kit.Clock()
        self.late_tries = []  # Each has timed out, and takes its effect when it is let go.

    def land_late_tries(self):
        while self.late_tries:
            may_land, has_landed = self.late_tries.pop()
            may_land.set()
            assert has_landed.wait(30)

    def agent(self, store):
        """The agent of one process, which does nothing more once its `Mortal` store is dead."""
        features = self.features
        leaf = self._make(store, "leaf", self._tools(store), budget=Budget(tokens=12))
        helper = self._make(store, "helper", [*self._tools(store), leaf.as_tool("helper")])
        job = define_program(program, tools=[*self._tools(store), leaf.as_tool("helper")])
        tools = [*self._tools(store), helper.as_tool(), leaf.as_tool("errand", background=True)]
        tools.append(job)
        options = {
            "shape_messages": window(3) if features.windowed else None,
            "output_type": Total if features.typed else None,
            "fallback_models": ["test/spare"] * features.fallback,
            "budget": features.tokens and Budget(tokens=features.tokens),
        }
        if features.per_turn:
            options |= {
                "model": lambda run: f"test/model-{run.step_index % 2}",
                "instructions": lambda run: f"The notes: {run.context}",
                "settings": lambda run: ModelSettings(max_tokens=100 + run.step_index),
            }
        offer = (lambda run: tools[run.step_index % 2 :]) if features.per_turn else tools
        return self._make(store, "root", offer, **options)

    def _make(self, store, id, tools, **options):
        def model(request):
            with store.lock:
                store.check_alive()
                self.requests.append(list(request.messages))
                self.clock.advance(0.001)
                if again := told_failed(request):
                    return reply(*again, tokens=5, cost=0.5)
                plan = self.replies.popleft() if self.replies else "answer"
            if isinstance(plan, str):
                return REPLIES[plan]()
            return reply(*map(ask, plan), tokens=5, cost=0.5)

        def review(context):
            is_large = "99" in context.response.message.content
            return HumanReviewRequest("Large.", expires_after=HOUR) if is_large else None

        return kit.make(
            model,
            id=id,
            store=store,
            setup=self.clock.setup,
            tools=tools,
            human_review=review,
            max_steps=4,
            model_retries=1,
            max_parallel_tools=self.features.parallel,
            **options,
        )

    def _tools(self, store):
        def execute(input, ctx):
            name, call = ctx.tool_call.name, (ctx.run_id, ctx.tool_call.id)
            with store.lock:
                store.check_alive()
                trouble = self.troubles.popleft() if self.troubles else None
                self.keys.setdefault(call, set()).add(ctx.idempotency_key)
                if name == "raise":
                    raise ValueError("No.")
                if name == "slow":
                    self.clock.advance(2 * HOUR)
                elif name not in ("read", "nap") and trouble not in ("lost request", "refused"):
                    self._take_effect(name, input, ctx)
            if trouble or name == "hang":
                raise ConnectionRefusedError if trouble == "refused" else TimeoutError
            if name == "note":
                ctx.update_context(steps=lambda steps: [*(steps or []), ctx.step_index])
            return Sleep(HOUR, "rested") if name == "nap" else "ok"

        async def read(input, ctx):
            return execute(input, ctx)

        def lag(input, ctx):
            self.late_tries.append(events := (threading.Event(), threading.Event()))
            events[0].wait()
            self._take_effect("lag", input, ctx)
            events[1].set()

        def find(input, ctx):
            with store.lock:
                store.check_alive()
                if ctx.idempotency_key not in self.applied:
                    raise NotRun
            return "found"

        def gate(input, ctx):
            return input.get("cents", 0) > LIMIT

        plain = ("write", "hang", "raise", "note")
        return [
            kit.tool("read", read, read_only=True),
            *(kit.tool(name, execute, read_only=True) for name in ("nap", "slow")),
            kit.tool("lag", lag, reconcile=find, timeout=0.02),
            kit.tool("order", execute, require_approval=True, expires_after=HOUR, background=True),
            *(kit.tool(name, execute) for name in plain),
            kit.tool("charge", execute, idempotent=True),
            kit.tool("wire", execute, reconcile=find),
            evolve(PAY, execute=execute, require_approval=gate),
            Tool.external("ship", "", ANY_OBJECT, expires_after=2 * HOUR),
            Tool.external("sign", "", ANY_OBJECT, require_approval=True),
        ]

    def _take_effect(self, name, input, ctx):
        """The outside ledger. Only `charge` dedupes on the key."""
        if name == "charge" and ctx.idempotency_key in self.applied:
            return
        self.applied.add(ctx.idempotency_key)
        self.effects[ctx.run_id, input["intent"]] += 1
        if name == "pay":
            self.payments.append((input["intent"], input["cents"]))
