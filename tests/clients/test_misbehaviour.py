"""A whole agent against a server that fails in every way."""

import asyncio
import os
import time

import httpx
import pytest

from tests.clients.replies import FORMATS, RECORDED, answer, ask, mocked, sse
from tests.clients.server import KEY, SSE, hang_up, head, reset, respond, stall, stream
from turnwheel import (
    AgentDefinition,
    Message,
    ModelError,
    ModelResponse,
    ToolCall,
    UsageSummary,
    create_agent,
    define_tool,
)

DRIVES = ["run", "arun", "stream", "astream"]
# Every offset takes a minute through the whole stack, so by default that test takes a sample.
CUT_STRIDE = int(os.environ.get("TURNWHEEL_CUT_STRIDE", "23"))
HTML = b"<html><head><title>502 Bad Gateway</title></head><body>nginx</body></html>"


def error(status, **fields):
    return respond({"error": {"message": f"why, with {KEY}", **fields}}, status, x_request_id="r1")


TRANSIENT = {
    "429": (error(429), "rate_limit"),
    "503": (error(503), "server"),
    "HTML error page": (respond(HTML, 502, "text/html"), "server"),
    "HTML in a 200": (respond(HTML, 200, "text/html"), "bad_reply"),
    "error in a 200": (error(200, type="server_error"), "server"),
    "error in a stream": (stream(sse({"error": {"type": "overloaded_error"}})), "server"),
    "reset": (reset, "connection"),
    "short body": (
        lambda s, r: (s.sendall(head(content_length=9) + b"{"), hang_up(s, r)),
        "connection",
    ),
    "stall": (stall, "timeout"),
    "stalled stream": (stream(b": hello\n\n", then=stall), "timeout"),
}
PERMANENT = {
    "auth": error(401),
    "quota": error(429, code="insufficient_quota"),
    "bad_request": error(400),
    "context_overflow": respond((RECORDED / "chat-context-overflow-400.json").read_bytes(), 400),
}


@pytest.fixture
def orders():
    return []


@pytest.fixture
def agent_for(connect, orders):
    @define_tool
    def get_order(order_id: str = "any") -> str:
        """Look up an order. Its argument is optional, so an emptied call would pass the schema."""
        orders.append(order_id)
        return "shipped"

    definition = AgentDefinition("a", "m", tools=[get_order], model_retries=1, retry_backoff=0)
    return lambda provider, **options: create_agent(
        definition, store="memory:", client=connect(provider, **options)
    )


def drive(agent, how):
    """The events, if streamed, then the result."""

    async def collect():
        return [await agent.arun("Hi")] if how == "arun" else [x async for x in agent.astream("Hi")]

    if how.startswith("a"):
        return asyncio.run(collect())
    return list(agent.stream("Hi")) if how == "stream" else [agent.run("Hi")]


@pytest.mark.parametrize("how", DRIVES)
@pytest.mark.parametrize("case", TRANSIENT)
def test_a_transient_failure_is_retried_and_then_raised(case, how, server, agent_for):
    action, kind = TRANSIENT[case]
    agent = agent_for("phaseo", timeout=0.02 if kind == "timeout" else None)
    server.will(action)
    with pytest.raises(ModelError) as caught:
        drive(agent, how)
    run = caught.value.result.run
    assert (caught.value.kind, run.status, run.error.retryable) == (kind, "failed", True)
    assert caught.value.result.steps[0].model_attempts == 2
    assert KEY not in agent.runs.export(run.id)


@pytest.mark.parametrize("how", DRIVES)
@pytest.mark.parametrize("case", [case for case in TRANSIENT if "stall" not in case])
def test_the_retry_completes_the_run(case, how, server, agent_for):
    server.will(TRANSIENT[case][0], answer("Done"))
    result = drive(agent_for("anthropic"), how)[-1]
    assert (result.output, result.steps[0].model_attempts, len(server.requests)) == ("Done", 2, 2)


@pytest.mark.parametrize("how", DRIVES)
@pytest.mark.parametrize("kind", PERMANENT)
def test_a_permanent_failure_is_not_retried(kind, how, server, agent_for):
    server.will(PERMANENT[kind], answer("Done"))
    with pytest.raises(ModelError) as caught:
        drive(agent_for("llamacpp"), how)
    assert (caught.value.kind, caught.value.result.run.status) == (kind, "failed")
    assert len(server.requests) == 1
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("how", ["run", "arun"])
def test_the_retry_waits_as_long_as_it_was_told(how, server, agent_for):
    server.will(respond({}, 429, retry_after="0.1"), answer("Done"))
    started = time.monotonic()
    assert drive(agent_for("openai"), how)[-1].output == "Done"
    assert time.monotonic() - started >= 0.1


@pytest.mark.parametrize("format", FORMATS)
def test_a_recorded_call_runs_and_a_cut_off_one_does_not(format, server, agent_for, orders):
    cut = (RECORDED / f"{format}-cut-at-token-limit.json").read_bytes()
    whole = (RECORDED / f"{format}-tool-call.json").read_bytes()
    server.will(respond(cut), respond(whole), answer("Shipped"))
    result = agent_for(FORMATS[format]).run("Where is A-1042?")
    assert [step.finish_reason for step in result.steps] == ["length", "tool_calls", "stop"]
    assert [m.is_error for m in result.messages if m.role == "tool"] == [True, False]
    assert orders == ["A-1042"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_recorded_stream_cut_at_any_byte_is_whole_or_a_transient_error(format):
    data = (RECORDED / f"{format}-tool-call.sse").read_bytes()
    cuts = (
        httpx.Response(200, content=data[:n], headers={"content-type": SSE})
        for n in range(len(data) + 1)
    )
    client, whole = mocked(FORMATS[format], lambda _: next(cuts)), []
    for offset in range(len(data) + 1):
        try:
            (call,) = ask(client, "stream")[-1].message.tool_calls
        except ModelError as raised:
            assert (raised.kind, raised.retryable) == ("connection", True)
        else:
            assert call.input == {"order_id": "A-1042"}
            whole.append(offset)
    ending = b'"finish_reason":"tool_calls"' if format == "chat" else b"data: {"
    assert whole[0] == data.index(b"\n", data.rindex(ending))
    assert whole[-1] == len(data)


class Tape(bytearray):
    sendall = bytearray.extend


@pytest.mark.parametrize("how", ["stream", "astream"])
@pytest.mark.parametrize("provider", FORMATS.values())
def test_a_connection_cut_anywhere_runs_the_call_once(provider, how, server, agent_for, orders):
    call = ToolCall("c1", "get_order", {"order_id": "A-1"})
    reply = answer(ModelResponse(Message.assistant("Hé", [call]), UsageSummary(3, 2)))
    agent, tape = agent_for(provider), Tape()
    server.will(answer("Done"))
    drive(agent, how)
    reply(tape, server.requests[0])
    for offset in range(0, len(tape), CUT_STRIDE):
        orders.clear()
        server.will(cut_once(tape[:offset], reply))
        *events, result = drive(agent, how)
        assert (result.output, orders) == ("Done", ["A-1"])
        assert shown(events) == "HéDone"


def cut_once(prefix, reply):
    """Cut the first reply, give it whole if asked again, and answer once the tool has run."""
    attempts = []

    def act(sock, request):
        attempts.append(request)
        if len(attempts) == 1:
            sock.sendall(prefix)
            hang_up(sock, request)
        else:
            (answer("Done") if "shipped" in str(request.body) else reply)(sock, request)

    return act


def shown(events):
    """The text on the screen of a consumer that discards deltas when told to."""
    kept = pending = ""
    for event in events:
        if event.event_type == "model.text.delta":
            pending += event.details["text"]
        elif event.event_type == "model.deltas.discarded":
            pending = ""
        elif event.event_type == "model.response.completed":
            kept, pending = kept + pending, ""
    return kept
