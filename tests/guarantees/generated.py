"""An agent with every feature switched on, whose model says whatever it was last told to."""

import itertools
from collections import Counter, deque

from attrs import frozen

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, reply
from turnwheel import (
    Budget,
    HumanReviewRequest,
    ModelError,
    ModelSettings,
    OutcomeUnknown,
    Tool,
    window,
)

TOOLS = ("read", "write", "pay", "ship", "sign", "hang", "raise", "note", "helper", "missing")
REPLIES = {
    "answer": lambda: reply('{"total": 1}', tokens=3, cost=0.25),
    "invalid": lambda: reply("One.", tokens=3, cost=0.25),
    "review": lambda: reply('{"total": 99}', tokens=3, cost=0.25),
    "review calls": lambda: reply("99", call("write"), tokens=3, cost=0.25),
    "cut off": lambda: reply(call("write"), tokens=3, cost=0.25, finish_reason="length"),
    "busy": lambda: ModelError("Busy.", kind="rate_limit"),
    "down": lambda: ModelError("No key.", kind="auth", retryable=False),
}


@frozen
class Total:
    total: int


@frozen
class Features:
    parallel: int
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
        self.effects = Counter()  # of tools that are not idempotent, by run and call
        self.keys = {}
        self.ticks = itertools.count(1_800_000_000_000)

    def agent(self, store):
        """The agent of one process, which does nothing more once its `Mortal` store is dead."""
        features = self.features
        leaf = self._make(store, "leaf", self._tools(store), budget=Budget(tokens=12))
        helper = self._make(store, "helper", [*self._tools(store), leaf.as_tool("helper")])
        tools = [*self._tools(store), helper.as_tool()]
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
                plan = self.replies.popleft() if self.replies else "answer"
            if isinstance(plan, str):
                return REPLIES[plan]()
            return reply(*(call(name, input="Go.") for name in plan), tokens=5, cost=0.5)

        def review(context):
            return (
                HumanReviewRequest("Large.") if "99" in context.response.message.content else None
            )

        return kit.make(
            model,
            id=id,
            store=store,
            setup={"clock": self.ticks.__next__},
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
                self.effects[call] += name != "read"
                self.keys.setdefault(call, set()).add(ctx.idempotency_key)
            if name in ("hang", "raise"):
                raise OutcomeUnknown("No reply.") if name == "hang" else ValueError("No.")
            if name == "note":
                ctx.update_context(step=ctx.step_index)
            return "ok"

        return [
            Tool("read", "", ANY_OBJECT, execute, idempotent=True),
            Tool("pay", "", ANY_OBJECT, execute, require_approval=lambda input, ctx: True),
            *(Tool(name, "", ANY_OBJECT, execute) for name in ("write", "hang", "raise", "note")),
            Tool.external("ship", "", ANY_OBJECT),
            Tool.external("sign", "", ANY_OBJECT, require_approval=True),
        ]
