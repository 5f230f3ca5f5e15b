"""The agent that made the runs in `format-1/`. They replay only while it stays as it is."""

from tests.support.kit import ANY_OBJECT, call, reply
from turnwheel import (
    AgentDefinition,
    Budget,
    HumanReviewRequest,
    ModelError,
    ModelSettings,
    Price,
    Tool,
    create_agent,
    window,
)
from turnwheel_clients import ScriptedClient

KEY = bytes(range(32))


def model(request):
    """Calls the tools that the first message names, then answers with the last message."""
    first, last = request.messages[0].content, request.messages[-1]
    if first == "outage" and len(request.messages) == 1:
        raise ModelError("overloaded", kind="server", status=503)
    if last.content == first and first.startswith("call "):
        names = first.split()[1:]
        return reply(
            *(call(name, f"c{n}", input="call pay") for n, name in enumerate(names)), tokens=9
        )
    return reply("DRAFT" if last.content == "draft" else f"Réponse 🧾 {last.content}", tokens=7)


def review(ctx):
    return ctx.response.message.content == "DRAFT" and HumanReviewRequest("Check", {"n": 10**30})


def build(store, effect=lambda input, ctx: "ok", client=model):
    def look(input, ctx):
        ctx.update_context(looked=True)
        return {"found": [1.5, None]}

    def fail(input, ctx):
        raise ValueError("backend is down")

    pay = Tool("pay", "Pay.", ANY_OBJECT, effect, require_approval=True)
    child = AgentDefinition("clerk", "test/small", tools=[pay])
    clerk = create_agent(child, store="memory:", client=ScriptedClient(model))
    definition = AgentDefinition(
        "support",
        "test/model",
        instructions="Help the customer.",
        tools=[
            pay,
            Tool("look", "Look.", ANY_OBJECT, look, idempotent=True),
            Tool("fail", "Fail.", ANY_OBJECT, fail),
            Tool("ship", "Ship.", ANY_OBJECT, effect),
            Tool.external("ask", "Ask.", ANY_OBJECT),
            clerk.as_tool(),
        ],
        version="1",
        model_retries=1,
        retry_backoff=0,
        fallback_models=["test/spare"],
        human_review=review,
        settings=ModelSettings(temperature=0.5, extra={"seed": 1}),
        budget=Budget(tokens=1000, prices={"test/model": Price(1, 2)}),
        shape_messages=window(4),
    )
    return create_agent(definition, store=store, client=ScriptedClient(client))
