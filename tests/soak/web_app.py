"""A small shop for `web.py`, as a WSGI and as an ASGI app. A path is `/ACTION/RUN_ID`."""

import asyncio
import gc
import json
import os
import threading
from contextlib import suppress
from itertools import islice
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from tests.guarantees.desk import Ledger
from tests.support.kit import by_step, call, reply
from turnwheel import AgentDefinition, AgentError, RunConflict, create_agent, open_store

STORE, FOLDER = os.environ["SOAK_STORE"], os.environ["SOAK_FOLDER"]
ledger, store = Ledger(FOLDER), open_store(STORE)


class Model:
    """Unlike `ScriptedClient`, it keeps no requests, which would look like a leak."""

    def __init__(self, *replies):
        self.generate = by_step(*replies)


def make(id, tools, *replies):
    definition = AgentDefinition(id, "test/model", tools=tools, max_parallel_tools=2)
    return create_agent(definition, store=store, client=Model(*replies), lease_seconds=3)


async def rest() -> None:
    await asyncio.sleep(0.001)


async def consult() -> str:
    return expert.run("Advise.").output


expert = make("expert", [rest], reply(call("rest")), reply("Go ahead."))
shop = make(
    "shop",
    [
        ledger.tool("lookup", 0.002, idempotent=True, timeout=20),
        ledger.tool("email", 0.002),
        consult,
    ],
    reply(call("email", "email1"), call("lookup", "lookup1")),
    reply(call("consult", "consult1"), call("email", "email2")),
    reply("Done."),
)


def act(action, run_id):
    if action == "run":
        shop.run("Help.", run_id=run_id)
    elif action == "drop":  # The stream is left in a reference cycle, for the collector.
        cycle = [shop.stream("Help.", run_id=run_id)]
        cycle.append(cycle)
        list(islice(cycle[0], 1 + int(run_id) % 9))
    elif action == "cancel":
        for number, _ in enumerate(shop.stream("Help.", run_id=run_id)):
            if number == int(run_id) % 9:
                shop.runs.cancel(run_id)
    elif action == "sweep":
        gc.collect()
        shop.recover()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGE_SIZE") // 2**20
    return json.dumps({"threads": threading.active_count(), "MB": megabytes})


def wsgi(environ, start_response):
    _, action, run_id = environ["PATH_INFO"].split("/")
    start_response("200 OK", [])
    with suppress(RunConflict):  # The process was held up for longer than the lease.
        if action == "stream":
            yield from (b"." for _ in shop.stream("Help.", run_id=run_id))
        else:
            yield act(action, run_id).encode()


async def respond(request):
    action, run_id = request.path_params.values()
    if action == "stream":
        return StreamingResponse("." async for _ in shop.astream("Help.", run_id=run_id))
    if action == "cancel" and int(run_id) % 2:
        with suppress(TimeoutError, AgentError):
            await asyncio.wait_for(shop.arun("Help.", run_id=run_id), int(run_id) % 9 / 100)
        return PlainTextResponse("")
    return PlainTextResponse(await asyncio.to_thread(act, action, run_id))


asgi = Starlette(routes=[Route("/{action}/{run_id}", respond)])
