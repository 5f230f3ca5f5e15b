"""The agent that made the runs in `format-2/`. They replay only while it stays as it is."""

from tests.support.kit import call, reply, tool
from turnwheel import (
    AgentDefinition,
    Budget,
    Citation,
    Compaction,
    File,
    HumanReviewRequest,
    Image,
    Message,
    ModelError,
    ModelResponse,
    ModelSettings,
    NotRun,
    Price,
    ProviderData,
    Retry,
    Sleep,
    Tool,
    UsageSummary,
    create_agent,
)
from turnwheel_clients import ScriptedClient

START_MS, HOUR = 1_800_000_000_000, 3600
TERMS = File.from_bytes(b"%PDF" + bytes(range(256)) * 4, "application/pdf", "terms.pdf")
PHOTO = Image.from_bytes(b"\x89PNG" + bytes(range(255, -1, -1)) * 4, "image/png")
CITED = ModelResponse(
    Message(
        "assistant",
        "It is covered.",
        provider_data=ProviderData("test/model", {"signature": "abc"}),
        citations=[Citation("https://example.com/terms", "Terms", "covered", 6, 13)],
        narration="I will look.",
    ),
    UsageSummary(9, 4, 3, 13, 0.01, cache_write_tokens=2, reasoning_tokens=1, estimated=True),
)


def model(request):
    """Calls the tools that the last message names, or else answers with that message."""
    last = request.messages[-1]
    if request.instructions == "Summarise.":
        return reply("They talked.", tokens=5)
    if last.role == "user" and last.content.startswith("call "):
        names = last.content.split()[1:]
        return reply(*(call(name, f"c-{name}", input="call pay") for name in names), tokens=9)
    if last.content == "cite":
        return CITED
    drafts = {"draft": "DRAFT", "promise": "PROMISE", "secret": "SECRET"}
    return reply(drafts.get(last.content, f"Réponse 🧾 {last.content[:40]}"), tokens=7)


def review(ctx):
    is_draft = ctx.response.message.content == "DRAFT"
    return is_draft and HumanReviewRequest("Check", {"n": 10**30}, expires_after=HOUR)


def check_output(output, view):
    if output == "PROMISE":
        raise Retry("Promise nothing.")
    return output.replace("SECRET", "[hidden]")


def outage(request):
    raise ModelError("overloaded", kind="server", status=503)


def build(store, effect=lambda input, ctx: "ok", client=None, clock=lambda: START_MS, **setup):
    def look(input, ctx):
        ctx.update_context(notes=lambda notes: [*(notes or []), "looked"])
        return {"found": [1.5, None]}

    def fail(input, ctx):
        raise ValueError("backend is down")

    def time_out(input, ctx):
        raise TimeoutError("timed out")

    def not_run(input, ctx):
        raise NotRun

    pay = tool("pay", effect, require_approval=True)
    child = AgentDefinition("clerk", "test/small", tools=[pay])
    clerk = create_agent(child, store="memory:", client=ScriptedClient(model))
    definition = AgentDefinition(
        "support",
        "test/model",
        instructions="Help the customer.",
        tools=[
            pay,
            tool("refund", effect, require_approval=True, expires_after=HOUR),
            tool("look", look, read_only=True),
            tool("fail", fail),
            tool("ship", effect),
            tool("wire", effect, reconcile=not_run),
            tool("charge", time_out, reconcile=lambda input, ctx: "charged"),
            tool("nap", lambda input, ctx: Sleep(HOUR, "rested"), read_only=True),
            tool("scan", lambda input, ctx: ["Scanned.", TERMS, PHOTO], read_only=True),
            Tool.external("ask", "Ask.", {"type": "object"}),
            clerk.as_tool(),
        ],
        version="2",
        model_retries=1,
        retry_backoff=0,
        fallback_models=["test/spare"],
        human_review=review,
        check_output=check_output,
        stream_unchecked=True,
        settings=ModelSettings(temperature=0.5, extra={"seed": 1}, reasoning_effort="low"),
        budget=Budget(tokens=100_000, prices={"test/model": Price(1, 2)}),
        compaction=Compaction(6000, keep=2, instructions="Summarise."),
    )
    client = client or ScriptedClient(model)
    return create_agent(definition, store=store, client=client, clock=clock, **setup)
