"""A cancel closes the connection of a request whose server is silent."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.clients.replies import HELLO, answer
from tests.clients.server import KEY, stall, stream
from turnwheel import AgentDefinition, ModelError, ModelRequest, create_agent
from turnwheel_clients import HttpClient

PATIENCE = 20
WAYS = {
    "run": lambda agent, _: agent.run("Hi", run_id="run"),
    "stream": lambda agent, _: [*agent.stream("Hi", run_id="run")][-1],
    "arun": lambda agent, loop: loop.run(agent.arun("Hi", run_id="run")),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("silence", ["new connection", "kept connection", "after headers"])
def test_a_cancel_closes_a_silent_connection(server, way, silence):
    returned, closed = threading.Event(), threading.Event()

    def cancel_and_stall(sock, request):
        agent.runs.cancel("run")
        if options and silence == "kept connection":
            # The caller's client does not say which connection it took until the reply begins.
            returned.wait(PATIENCE)
            stream(b"", stall)(sock, request)
        else:
            stall(sock, request)
        closed.set()

    with httpx.Client() as given, asyncio.Runner() as loop:
        options = {"http_client": given} if way == "arun" else {}
        client = HttpClient("openai", api_key=KEY, base_url=server.url, **options)
        agent = create_agent(AgentDefinition("agent", "m"), store="memory:", client=client)
        if silence == "kept connection":
            server.will(answer("Hi"))
            agent.run("Hi")
        server.will(stream(b"", cancel_and_stall) if "headers" in silence else cancel_and_stall)
        assert WAYS[way](agent, loop).run.stop_reason == "cancelled"
        returned.set()
        assert closed.wait(PATIENCE)
        assert [request.connection for request in server.requests] == [0]


def test_hanging_up_spares_other_requests_and_sends_nothing_again(server):
    asked, go_on = threading.Semaphore(0), threading.Event()

    def wait_and_answer(sock, request):
        asked.release()
        go_on.wait(PATIENCE)
        answer("Hi")(sock, request)

    client = HttpClient("openai", api_key=KEY, base_url=server.url)
    ended, dropped, spared = (ModelRequest("agent", "m", messages=HELLO) for _ in range(3))
    server.will(answer("Hi"), wait_and_answer)
    client.generate(ended)
    with client, ThreadPoolExecutor() as pool:
        replies = [pool.submit(client.generate, request) for request in (spared, dropped)]
        assert asked.acquire(timeout=PATIENCE) and asked.acquire(timeout=PATIENCE)
        client.hang_up(ended)
        client.hang_up(dropped)
        assert isinstance(replies[1].exception(PATIENCE), ModelError)
        go_on.set()
        assert replies[0].result().message.content == "Hi"
    assert len(server.requests) == 3
