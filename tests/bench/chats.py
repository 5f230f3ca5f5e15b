"""Many chats streaming at once over HTTP.

Each contender is one uvicorn process with a model inside it, which gives way to the event loop
after every word. Turnwheel saves each chat in SQLite, and Pydantic AI's adapter saves nothing.
The figure is the `text-delta` events that clients received, over the time from the first request
to the last byte. Every reply is checked afterwards.
"""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time

from tests.bench.work import require


def words_of(count):
    return [f"word{number} " for number in range(count)]


def turnwheel_app(words, store):
    from turnwheel import AgentDefinition, Message, ModelDelta, ModelResponse, create_agent
    from turnwheel.web import Caller, create_chat_app

    class Model:
        def generate(self, request):
            return ModelResponse(Message.assistant("".join(words)))

        async def astream(self, request):
            for word in words:
                yield ModelDelta("text", word)
                await asyncio.sleep(0)
            yield self.generate(request)

    async def identify(request):
        return Caller(request.headers["x-user"])

    agent = create_agent(AgentDefinition("bench", "openai:bench"), store=store, client=Model())
    return create_chat_app(agent, identify=identify)


def pydantic_ai_app(words, store):
    from pydantic_ai import Agent
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    async def stream(messages, info):
        for word in words:
            yield word
            await asyncio.sleep(0)

    async def chat(request):
        return await VercelAIAdapter.dispatch_request(request, agent=agent, sdk_version=7)

    agent = Agent(FunctionModel(stream_function=stream))
    return Starlette(routes=[Route("/chat", chat, methods=["POST"])])


APPS = {"Turnwheel": turnwheel_app, "Pydantic AI": pydantic_ai_app}


def serve(name, words, store):
    import uvicorn

    app = APPS[name](words_of(words), store)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


async def chat(port, id):
    """A bare socket, so that the clients take as little of the machine as they can."""
    message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Tell a story."}]}
    body = json.dumps({"id": id, "trigger": "submit-message", "messages": [message]})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /chat HTTP/1.1\r\nhost: bench\r\nconnection: close\r\nx-user: {id}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    response = await reader.read()
    writer.close()
    return response


async def timed_round(port, name, chats, words):
    began = time.perf_counter()
    responses = await asyncio.gather(*(chat(port, f"{name}-{n}") for n in range(chats)))
    seconds, count = time.perf_counter() - began, 0
    for response in responses:
        events = [json.loads(x[6:]) for x in response.split(b"\n") if x.startswith(b"data: {")]
        deltas = [event["delta"] for event in events if event["type"] == "text-delta"]
        require("".join(deltas) == "".join(words_of(words)), f"a wrong reply: {response[:300]}")
        count += len(deltas)
    return count / seconds


def deltas_per_second(name, chats, words=200):
    with tempfile.TemporaryDirectory() as folder:
        store = f"sqlite:///{folder}/runs.db"
        program = f"from tests.bench.chats import serve; serve({name!r}, {words}, {store!r})"
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as server:
            try:
                port = int(server.stdout.readline())
                asyncio.run(timed_round(port, "warm", 10, words))
                rate = asyncio.run(timed_round(port, "timed", chats, words))
            finally:
                server.kill()
        if name == "Turnwheel":
            from turnwheel import open_runs

            with open_runs(store) as runs:
                saved = len(runs.list(status="completed"))
            require(saved == 10 + chats, f"only {saved} chats were saved")
    return rate
