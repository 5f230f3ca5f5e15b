"""A loop over an agent's due runs, which fills each free slot at once."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from turnwheel.errors import RunNotFound
from turnwheel.records.secrets import describe
from turnwheel.records.store import Query
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.channels import channels, work_topic
from turnwheel.runtime.host import Host
from turnwheel.runtime.observers import Audience, OnEvent
from turnwheel.runtime.parts import AgentParts
from turnwheel.services.recovery import Sweep
from turnwheel.services.upkeep import list_page

log = logging.getLogger("turnwheel")
_POLL_SECONDS = 0.05
_POLL_SECONDS_WHEN_TOLD = 0.5  # Timers and dead owners send no notification.
_REST_SECONDS = 5.0  # A run that could not be driven is left alone for this long.


class Worker:
    """Drives up to `concurrency` runs at a time, oldest first."""

    def __init__(
        self,
        host: Host,
        agent: AgentParts,
        concurrency: int,
        labels: Mapping[str, str],
        on_event: OnEvent | None,
    ) -> None:
        self._host, self._agent, self._concurrency, self._labels = host, agent, concurrency, labels
        self._io = AsyncIO()
        self._audience = Audience(self._io, on_event, feeds_watchers=True)
        self._bell = self._io.bell()
        self._driving: dict[str, asyncio.Task[None]] = {}
        self._resting: dict[str, float] = {}
        # Each of these has killed its process before, and may again. So it gets the worker alone.
        self._suspects: list[str] = []

    async def run(self, is_stopped: Callable[[], bool], grace_seconds: float) -> None:
        """Work until stopped or cancelled, and then let what is in flight finish."""
        relay = self._host.relay
        seconds = _POLL_SECONDS_WHEN_TOLD if relay.is_working else _POLL_SECONDS
        try:
            with channels().joined(work_topic(self._agent.definition.id), self._bell.ring) as news:
                await self._io.offload(relay.subscribe, news)
                while not is_stopped():
                    self._bell.clear()
                    try:
                        await self._fill_slots()
                    except Exception as error:
                        log.error("The worker could not list due runs: %s", describe(error))
                        await asyncio.sleep(1)
                    await self._bell.wait(seconds)
        finally:
            await self._wind_down(grace_seconds)

    async def _fill_slots(self) -> None:
        if self._suspects:
            if not self._driving:
                self._start(self._suspects[0], alone=True)
            return
        if (free := self._concurrency - len(self._driving)) < 1:
            return
        now = time.monotonic()
        self._resting = {id: until for id, until in self._resting.items() if until > now}
        # A run that was just started may not have taken its lease, and so may be listed again.
        taken = {*self._driving, *self._resting}
        agent_id = self._agent.definition.id
        query = Query(agent_id=agent_id, labels=self._labels, due=True, limit=free + len(taken))
        page = await self._io.offload(list_page, self._host, query)
        for run in [run for run in page if run.id not in taken][:free]:
            self._start(run.id, alone=self._concurrency == 1)

    def _start(self, run_id: str, alone: bool) -> None:
        self._driving[run_id] = asyncio.create_task(self._drive(run_id, alone))

    async def _drive(self, run_id: str, alone: bool) -> None:
        sweep = Sweep(self._audience, self._host, self._agent, retry_failed=False)
        try:
            with suppress(RunNotFound):
                await sweep.one(run_id, alone)
            if not sweep.driven:  # Another worker won it, or the list is behind.
                self._resting[run_id] = time.monotonic() + _POLL_SECONDS
        except Exception as error:
            log.error("Run %r could not be driven: %s", run_id, describe(error))
            self._resting[run_id] = time.monotonic() + _REST_SECONDS
        finally:
            self._suspects = [id for id in self._suspects if id != run_id] + sweep.suspects
            del self._driving[run_id]
            self._bell.ring()

    async def _wind_down(self, grace_seconds: float) -> None:
        self._audience.is_closing = True
        tasks = list(self._driving.values())
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=grace_seconds)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def until_signalled(*workers: Coroutine[Any, Any, None]) -> None:
    """Run workers on a loop in this thread. SIGTERM or Ctrl-C stops them; a second, at once."""

    async def main() -> None:
        tasks = [asyncio.create_task(worker) for worker in workers]

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        loop, before = asyncio.get_running_loop(), {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                before[number] = signal.signal(number, lambda *_: loop.call_soon_threadsafe(cancel))
        try:
            await asyncio.wait(tasks)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        for task in tasks:
            if not task.cancelled():
                task.result()

    asyncio.run(main())
