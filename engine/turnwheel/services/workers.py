"""The worker: one loop over an agent's due runs. `recover` runs it until it is idle."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from attrs import evolve

from turnwheel.errors import ConfigError, RunConflict, RunNotFound, ScriptFailed
from turnwheel.kernel.results import summary_of
from turnwheel.kernel.state import HOOK_ERROR, RunState
from turnwheel.records.runs import FAILED
from turnwheel.records.secrets import describe
from turnwheel.records.store import Query, RunSummary
from turnwheel.records.values import check_labels
from turnwheel.runtime import channels
from turnwheel.runtime.commands import open_run
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts, Audience, Inputs
from turnwheel.services.listing import scan

if TYPE_CHECKING:
    from turnwheel.api.inputs import WorkOptions

log = logging.getLogger("turnwheel")
_POLL_SECONDS = 0.05
_POLL_SECONDS_WHEN_TOLD = 0.5  # Timers and dead owners send no notification.
_REST_SECONDS = 5.0  # A run that could not be driven is left alone for this long.


class Worker:
    """Drives up to `concurrency` runs at a time, oldest first, and fills a free slot at once."""

    def __init__(
        self,
        io: IO,
        host: Host,
        agent: AgentParts,
        options: WorkOptions,
        retry_failed: bool = False,
    ) -> None:
        self._io, self._host, self._agent, self._options = io, host, agent, options
        self._concurrency, self._retry_failed = options.get("concurrency", 10), retry_failed
        if not isinstance(self._concurrency, int) or self._concurrency < 1:
            raise ConfigError(f"concurrency must be 1 or more, not {self._concurrency!r}.")
        labels = check_labels(options.get("labels") or {})
        self._mine = Query(agent_id=agent.definition.id, labels=labels)
        self._audience = Audience(io, options.get("on_event"), feeds_watchers=True)
        self._bell, self._group = io.bell(), io.group()
        self._in_group = 0
        self._in_place = False  # Each run is driven by the loop itself, and not beside it.
        self._driving: set[str] = set()
        self._driven: list[RunSummary] = []
        self._resting: dict[str, float] = {}
        # Each of these has killed its process before, and may again. So it gets the worker alone.
        self._suspects: list[str] = []

    async def recover_one(self, run_id: str) -> list[RunSummary]:
        """Drive one run if it is due, and raise whatever prevents that."""
        await self._io.after_streams(run_id)
        await self._drive(run_id, alone=True, may_have_signals=True)
        return self._driven

    async def recover(self, limit: int | None) -> list[RunSummary]:
        """Go through the due runs once, and return those that were driven."""
        # These are listed first, so that a run which fails in this sweep is not tried again in it.
        failed = await self._io.offload(self._failed_runs) if self._retry_failed else []
        runs = chain(scan(self._host, evolve(self._mine, due=True)), failed)
        self._in_place = self._concurrency == 1

        async def fill_slots() -> bool:
            was_busy = bool(self._driving)
            slots = self._concurrency if limit is None else limit - len(self._driven)
            return await self._fill_slots(runs, min(slots, self._concurrency)) or was_busy

        await self._loop(fill_slots, grace_seconds=0)
        return self._driven

    async def work(self) -> None:
        """Drive due runs until the event `stop` is set, or until this is cancelled."""
        stop, grace_seconds = self._options.get("stop"), self._options.get("grace_seconds", 25)
        if not isinstance(grace_seconds, int | float) or grace_seconds < 0:
            raise ConfigError(f"grace_seconds must be 0 or more, not {grace_seconds!r}.")
        if stop is not None and not hasattr(stop, "is_set"):
            raise ConfigError(
                f"stop must be an event, such as a threading.Event, not {stop!r:.40}."
            )

        async def fill_slots() -> bool:
            if stop is not None and stop.is_set():
                return False
            self._driven.clear()
            try:
                await self._fill_slots(self._oldest_due_runs(), self._concurrency)
            except Exception as error:
                log.error("The worker could not list due runs: %s", describe(error))
                await self._io.sleep(1)
            return True

        topic = channels.work_topic(self._agent.definition.id)
        with channels.listening(topic, self._bell.ring) as news:
            await channels.mirror(self._io, self._host.store, news)
            await self._loop(fill_slots, grace_seconds)

    async def _loop(
        self, fill_slots: Callable[[], Coroutine[Any, Any, bool]], grace_seconds: float
    ) -> None:
        """Go on for as long as `fill_slots` says, and then let what is in flight finish."""
        is_told = channels.notifies(self._host.store)
        try:
            while await fill_slots():
                await self._wait(_POLL_SECONDS_WHEN_TOLD if is_told else _POLL_SECONDS)
            await self._wait(0)
        finally:
            self._audience.is_closing = True  # Every run stops at its next commit.
            deadline = time.monotonic() + grace_seconds
            try:
                while self._driving and (seconds := deadline - time.monotonic()) > 0:
                    await self._wait(seconds)
            finally:
                await self._group.abort()

    async def _wait(self, seconds: float) -> None:
        """Wait for a drive to end, or for news. An exit that ended a drive is raised here."""
        await self._bell.wait(seconds)
        self._bell.clear()
        while self._in_group > len(self._driving):
            self._in_group -= 1
            await self._group.next()

    async def _fill_slots(self, runs: Iterable[RunSummary], slots: int) -> bool:
        """Start as many of `runs` as there are free slots. False if none was started."""
        if self._suspects:
            if self._driving or slots < 1:
                return False
            await self._start(self._suspects[0], alone=True, may_have_signals=True)
            return True
        if (free := slots - len(self._driving)) < 1:
            return False
        # A run that was just started may not have taken its lease, and so may be listed again.
        others = (run for run in runs if run.id not in self._driving)
        chosen: list[RunSummary] = await self._io.offload(list, islice(others, free))
        for run in chosen:
            await self._start(run.id, self._concurrency == 1, run.needs_worker)
        return bool(chosen)

    def _oldest_due_runs(self) -> Iterator[RunSummary]:
        page_size = self._concurrency + len(self._resting)
        due = scan(self._host, evolve(self._mine, due=True), page_size)
        now = time.monotonic()
        self._resting = resting = {id: end for id, end in self._resting.items() if end > now}
        return (run for run in due if run.id not in resting)

    def _failed_runs(self) -> list[RunSummary]:
        """The least recently tried come first, so that with a limit each gets its turn."""
        failed = (
            r for r in scan(self._host, evolve(self._mine, status=[FAILED])) if not r.parent_id
        )
        return sorted(failed, key=lambda run: (run.updated_at_ms, run.id))

    async def _start(self, run_id: str, alone: bool, may_have_signals: bool) -> None:
        self._driving.add(run_id)
        drive = self._drive_or_log(run_id, alone, may_have_signals)
        if self._in_place:
            await drive
        else:
            self._group.spawn(drive)
            self._in_group += 1

    async def _drive_or_log(self, run_id: str, alone: bool, may_have_signals: bool) -> None:
        try:
            with suppress(RunNotFound):
                if not await self._drive(run_id, alone, may_have_signals):
                    # Another worker won it, or the list is behind.
                    self._resting[run_id] = time.monotonic() + _POLL_SECONDS
        except ScriptFailed:
            raise
        except Exception as error:
            log.error("Run %r could not be driven: %s", run_id, describe(error))
            self._resting[run_id] = time.monotonic() + _REST_SECONDS
        finally:
            if alone and run_id in self._suspects:
                self._suspects.remove(run_id)
            self._driving.remove(run_id)
            self._bell.ring()

    async def _drive(self, run_id: str, alone: bool, may_have_signals: bool) -> bool:
        """Whether the run was due, and this worker won it."""
        journal = await open_run(self._io, self._host, run_id)
        self._agent.check_owns(state := journal.state)
        try:
            if may_have_signals and not self._wants(state):
                # Its last owner may have died as it ended, with a cancel or a message waiting.
                await journal.release(self._io)
            if not self._wants(state):
                return False
            if state.driving.is_owned and state.driving.crashes and not alone:
                self._suspects.append(run_id)
                return False
            await Driver(self._agent, journal, self._audience).run(Inputs())
        except RunConflict:
            return False
        self._driven.append(summary_of(state))
        return True

    def _wants(self, state: RunState) -> bool:
        if state.origin.is_sub_agent:
            return False
        error = state.stop.error if state.stop else None
        may_pass = error is not None and (error.retryable or error.kind == HOOK_ERROR)
        return state.is_due(self._host.clock()) or (self._retry_failed and may_pass)


def until_signalled(*workers: Coroutine[Any, Any, None]) -> None:
    """Run workers on a loop in this thread. SIGTERM or Ctrl-C stops them; a second, at once."""
    import asyncio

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

    with suppress(RuntimeError):
        asyncio.get_running_loop()
        for worker in workers:
            worker.close()
        raise ConfigError("work would block the running event loop. Use `await agent.awork()`.")
    asyncio.run(main())
