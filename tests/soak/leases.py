"""Hold many live runs in one process, with PostgreSQL far away, and count the leases that lapse."""

import asyncio
import time
from contextlib import closing, suppress
from functools import partial
from urllib.parse import urlsplit

from tests.guarantees.crashes import running
from tests.soak import harness
from tests.support import kit
from tests.support.servers import HOST, free_port
from turnwheel import open_runs


def relay(port, target, round_trip_ms):
    """A loopback proxy that delays the bytes in each direction by half of the round trip."""

    async def pass_on(reader, writer):
        later = partial(asyncio.get_running_loop().call_later, round_trip_ms / 2000)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                later(writer.write, data)
        later(writer.close)

    async def connect(reader, writer):
        from_server, to_server = await asyncio.open_connection(HOST, target)
        await asyncio.gather(pass_on(reader, to_server), pass_on(from_server, writer))

    async def serve():
        await (await asyncio.start_server(connect, HOST, port)).serve_forever()

    asyncio.run(serve())


async def hold(far_url, near_url, runs, lease_seconds):
    started, go_on, lapsed = [], asyncio.Event(), set()

    async def wait(input, ctx):
        started.append(ctx.run_id)
        await go_on.wait()

    script, setup = kit.by_step(kit.call("wait"), "Done."), {"lease_seconds": lease_seconds}
    agent = kit.make(script, kit.tool("wait", wait), store=far_url, setup=setup)
    with closing(agent), open_runs(near_url) as watcher:
        ends = asyncio.gather(*(agent.arun("Wait") for _ in range(runs)))
        until = float("inf")
        while time.monotonic() < until and not ends.done():
            if len(started) == runs:
                until = min(until, time.monotonic() + 2 * lease_seconds)
            lapsed.update(run.id for run in await asyncio.to_thread(watcher.list, due=True))
            await asyncio.sleep(0.25)
        go_on.set()
        completed = sum(result.output == "Done." for result in await ends)
    return {"runs": runs, "lapsed leases": len(lapsed), "completed": completed}


def problems(figures):
    return figures["lapsed leases"] or figures["runs"] - figures["completed"]


if __name__ == "__main__":
    options = harness.parser(__doc__, runs=10_000, lease=30, delay=20).parse_args()

    def main(folder):
        with harness.new_store("postgres", folder) as url:
            port, target = free_port(), urlsplit(url).port
            with running(relay, port, target, options.delay):
                far_url = url.replace(f":{target}/", f":{port}/")
                return asyncio.run(hold(far_url, url, options.runs, options.lease))

    harness.report(main, problems)
