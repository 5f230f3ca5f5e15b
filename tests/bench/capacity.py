"""How many steps a second one database takes: `python -m tests.bench.capacity [--write]`."""

import asyncio
import multiprocessing
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from os import urandom
from pathlib import Path

from tests.support.servers import Postgres, Redis
from turnwheel import (
    AgentDefinition,
    Message,
    ModelResponse,
    ToolCall,
    create_agent,
    define_tool,
)

PAGE = Path(__file__).parents[2] / "docs/scale.md"
SECONDS, STEPS = 4, 10
LOADS = ((1, 1), (1, 200), (2, 200), (4, 200))  # worker processes, and runs at once in each


@define_tool
async def lookup(n: int) -> str:
    """Return 1 KB of fresh text."""
    return urandom(512).hex()


class Model:
    def generate(self, request):
        step = len(request.messages) // 2
        calls = [ToolCall(f"c{step}", "lookup", {"n": step})] if step < STEPS - 1 else []
        return ModelResponse(Message.assistant("" if calls else "Done.", calls))

    async def agenerate(self, request):
        return self.generate(request)


def work(url, runs, together, results):
    definition = AgentDefinition("bench", "bench", tools=[lookup], max_steps=STEPS)
    finished = count()

    async def one_after_another(agent, until):
        while time.monotonic() < until:
            assert (await agent.arun("go")).output == "Done."
            next(finished)

    async def main():
        async with create_agent(definition, store=url, client=Model()) as agent:
            await agent.arun("warm up")
            together.wait()
            began, cpu = time.monotonic(), time.process_time()
            await asyncio.gather(*(one_after_another(agent, began + SECONDS) for _ in range(runs)))
            results.put(
                (next(finished) * STEPS, began, time.monotonic(), time.process_time() - cpu)
            )

    asyncio.run(main())


def measure(url, processes, runs):
    context = multiprocessing.get_context("spawn")
    together, results = context.Barrier(processes), context.Queue()
    workers = [
        context.Process(target=work, args=(url, runs, together, results)) for _ in range(processes)
    ]
    for worker in workers:
        worker.start()
    steps, began, ended, cpu = zip(*(results.get(timeout=120) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    seconds = max(ended) - min(began)
    return f"{sum(steps) / seconds:,.0f} ({sum(cpu) / seconds:.1f})"


@contextmanager
def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: f"sqlite:///{folder}/{urandom(4).hex()}.db"


@contextmanager
def served(kind):
    with kind() as server:
        yield server.new_database


def table():
    yield "| Processes × runs at once | " + " | ".join(f"{p} × {r}" for p, r in LOADS) + " |"
    yield "| --- |" + " ---: |" * len(LOADS)
    stores = {"SQLite": sqlite(), "PostgreSQL": served(Postgres), "Redis": served(Redis)}
    for name, store in stores.items():
        with store as new_url:
            yield f"| {name} | " + " | ".join(measure(new_url(), *load) for load in LOADS) + " |"


if __name__ == "__main__":
    figures = "\n".join(table())
    print(figures)
    if sys.argv[1:] == ["--write"]:
        block = f"<!-- figures -->\n{figures}\n<!-- /figures -->"
        PAGE.write_text(re.sub(r"(?s)<!-- figures -->.*<!-- /figures -->", block, PAGE.read_text()))
