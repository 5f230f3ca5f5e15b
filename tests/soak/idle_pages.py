"""Idle pages on PostgreSQL: how often the store is read for them, and whether news reaches them.

Each page has a chat of its own. After `--seconds` of rest, another process sends a message to
each chat, and every page must show the reply.
"""

import asyncio
import resource
import socket
import sys
import time
from collections import Counter

import uvicorn

from tests.soak.harness import new_store, parser, report
from tests.support.servers import HOST
from turnwheel import AgentDefinition, create_agent
from turnwheel.web import Caller, create_chat_app
from turnwheel_clients import ScriptedClient

SEND_TO_ALL = """
import sys, turnwheel
with turnwheel.open_runs(sys.argv[1]) as runs:
    for run in runs.list():
        runs.send(run, "later")
"""


def count_calls(store, name, calls):
    method = getattr(store, name)

    def counted(*args):
        calls[name] += 1
        return method(*args)

    setattr(store, name, counted)


async def open_page(port, name):
    """A bare socket, so that the pages take little of the process."""
    reader, writer = await asyncio.open_connection(HOST, port)
    headers = f"host: shop\r\nx-user: {name}\r\n"
    writer.write(f"GET /chat/c/live HTTP/1.1\r\n{headers}\r\n".encode())
    await reader.readuntil(b'"messages":[]')
    body = '{"id":"c","message":{"id":"m","role":"user","parts":[{"type":"text","text":"hi"}]}}'
    headers += "content-type: application/json\r\nprefer: return=minimal\r\n"
    posted, poster = await asyncio.open_connection(HOST, port)
    poster.write(
        f"POST /chat HTTP/1.1\r\n{headers}content-length: {len(body)}\r\n\r\n{body}".encode()
    )
    assert b" 204 " in await posted.readline()
    poster.close()
    await reader.readuntil(b'"status":"completed"')
    return reader, writer


async def watch(agent, store, options):
    async def identify(request):
        return Caller(request.headers["x-user"])

    reads, app = Counter(), create_chat_app(agent, identify=identify)
    for name in ("read", "read_checkpointed", "read_signals"):
        count_calls(agent.runs.store, name, reads)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listener = socket.create_server((HOST, 0))
    serving, pages = asyncio.create_task(server.serve([listener])), []
    for first in range(0, options.pages, 50):
        names = range(first, min(first + 50, options.pages))
        pages += await asyncio.gather(*(open_page(listener.getsockname()[1], n) for n in names))
    before = None
    while before != (before := reads.total()):  # The last turns' news is still being read.
        await asyncio.sleep(0.5)
    began = time.process_time()
    await asyncio.sleep(options.seconds)
    figures = {"pages": len(pages), "reads at rest": reads.total() - before}
    figures["CPU ms at rest"] = round((time.process_time() - began) * 1000)
    sender = await asyncio.create_subprocess_exec(sys.executable, "-c", SEND_TO_ALL, store)
    assert await sender.wait() == 0
    async with asyncio.timeout(120):
        for reader, writer in pages:
            await reader.readuntil(b'"Re:later"')
            writer.close()
    server.should_exit = True
    await serving
    return figures


def soak(folder, options):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    model = ScriptedClient(lambda request: f"Re:{request.messages[-1].content}")
    with (
        new_store("postgres", folder) as store,
        create_agent(AgentDefinition("shop", "openai:none"), store=store, client=model) as agent,
    ):
        return asyncio.run(watch(agent, store, options))


if __name__ == "__main__":
    given = parser(__doc__, pages=2000, seconds=30).parse_args()
    report(lambda folder: soak(folder, given), lambda figures: figures["reads at rest"])
