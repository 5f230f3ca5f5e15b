"""The worker: one loop over an agent's due runs. `recover` runs it until it is idle."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from heapq import heappop, heappush
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from attrs import evolve

from turnwheel.errors import AgentError, ConfigError, RunConflict, RunNotFound, ScriptFailed
from turnwheel.features.background import tell_of_failure
from turnwheel.features.timers import wake
from turnwheel.kernel.changes import Driven, Stopped
from turnwheel.kernel.decide import cancellation
from turnwheel.kernel.results import ending_of, summary_of
from turnwheel.kernel.state import HOOK_ERROR, SETUP_ERROR, RunState, Stop
from turnwheel.records.runs import FAILED, RunError
from turnwheel.records.secrets import describe
from turnwheel.records.store import Query, RunSummary
from turnwheel.records.values import check_labels
from turnwheel.runtime import channels
from turnwheel.runtime.commands import open_run
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import IO, Operation
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts, Audience, Inputs
from turnwheel.services.listing import scan

if TYPE_CHECKING:
    from turnwheel.api.inputs import WorkOptions

log = logging.getLogger("turnwheel")
_POLL_SECONDS = 0.05
_POLL_SECONDS_WHEN_TOLD = 0.5  # Timers and dead owners send no notification.
# These are the waits after each try that did not drive a run. The last one repeats.
_REST_SECONDS = (1, 3, 10, 30, 60)
_TRIES_TO_SET_UP = 3
# A failed run waits twice as long after each retry in its turn.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0
_REST_PER_SCAN = 20  # Where many runs have failed, the search for new ones thins out.


class Worker:
    """Drives up to `concurrency` runs at a time, oldest first, and fills a free slot at once."""

    def __init__(self, io: IO, host: Host, agent: AgentParts, options: WorkOptions) -> None:
        self._io, self._host, self._agent, self._options = io, host, agent, options
        self._concurrency = options.get("concurrency", 10)
        if not isinstance(self._concurrency, int) or self._concurrency < 1:
            raise ConfigError(f"concurrency must be 1 or more, not {self._concurrency!r}.")
        labels = check_labels(options.get("labels") or {})
        self._mine = Query(agent_id=agent.definition.id, labels=labels)
        self._retry_failed = options.get("retry_failed", False)
        self._is_sweep = True  # It goes through the due runs once, and comes back to none.
        self._bell, self._group, self._in_group = io.bell(), io.group(), 0
        self._driving: dict[str, Audience] = {}
        self._driven: list[RunSummary] = []
        self._conversations: set[str] = set()  # These, or their background calls, may now be due.
        self._resting: dict[str, float] = {}  # The due runs that are passed over, and until when.
        self._tries: dict[str, int] = {}
        self._later: list[tuple[float, str]] = []  # This is a heap of runs to come back to.
        self._failed: dict[str, int] = {}  # The failed runs that were found, with their `seq`.
        self._scan_failed_at = 0.0
        # A suspect has killed its process before, and may again. So it gets the worker alone,
        # until it makes progress. The runs that made way for it go on afterwards.
        self._suspects: dict[str, RunState] = {}
        self._made_way: list[str] = []

    async def recover_one(self, run_id: str) -> list[RunSummary]:
        """Drive one run if it is due, and raise whatever prevents that."""
        await self._io.after_streams(run_id)
        await self._drive(run_id, self._audience(), is_alone=True)
        return self._driven

    async def recover(self, limit: int | None) -> list[RunSummary]:
        """Go through the due runs once, and then through those that they have made due."""
        # These are listed first, so that a run which fails in this sweep is not tried again in it.
        failed = await self._io.offload(self._newly_failed) if self._retry_failed else []
        due = evolve(self._mine, due=True)
        runs: Iterator[str] = chain((run.id for run in scan(self._host, due)), failed)

        async def fill_slots() -> bool:
            was_busy = bool(self._driving)
            slots = self._concurrency if limit is None else limit - len(self._driven)
            return await self._fill_slots(runs, min(slots, self._concurrency)) or was_busy

        await self._loop(fill_slots, grace_seconds=0)
        while moved := self._conversations:
            self._conversations = set()
            runs = (run.id for run in scan(self._host, due) if moved & {run.id, run.parent_id})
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
        self._is_sweep = False

        async def fill_slots() -> bool:
            if stop is not None and stop.is_set():
                return False
            now = time.monotonic()
            self._resting = {id: until for id, until in self._resting.items() if until > now}
            self._driven.clear()
            try:
                await self._fill_slots(self._next_runs(), self._concurrency)
            except Exception as error:
                log.error("The worker could not list due runs: %s", describe(error))
                await self._io.sleep(1)
            return True

        topic = channels.work_topic(self._agent.definition.id)
        with channels.listening(topic, self._bell.ring) as news:
            await channels.mirror(self._io, self._host.store, news)
            await self._loop(fill_slots, grace_seconds)

    async def _loop(self, fill_slots: Callable[[], Operation[bool]], grace_seconds: float) -> None:
        """Go on for as long as `fill_slots` says, and then let what is in flight finish."""
        try:
            while await fill_slots():
                is_patient = channels.notifies(self._host.store) and not self._suspects
                await self._wait(_POLL_SECONDS_WHEN_TOLD if is_patient else _POLL_SECONDS)
            await self._wait(0)
        finally:
            self._stop_at_next_commit()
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

    def _stop_at_next_commit(self) -> None:
        for audience in list(self._driving.values()):
            audience.is_closing = True

    async def _fill_slots(self, runs: Iterable[str], slots: int) -> bool:
        """Start as many of `runs` as there are free slots. False if none was started."""
        for run_id, state in list(self._suspects.items()):
            if not state.driving.crashes:
                self._suspects.pop(run_id, None)
                continue
            if run_id not in self._driving:
                self._stop_at_next_commit()
            if self._driving or slots < 1:
                return False
            await self._start(run_id, is_alone=True)
            return True
        if (free := slots - len(self._driving)) < 1:
            return False
        if chosen := self._made_way[:free]:
            del self._made_way[: len(chosen)]
        else:
            # A run that was just started may not have taken its lease, and so may be listed again.
            others = (run_id for run_id in runs if run_id not in self._driving)
            chosen = await self._io.offload(list, islice(others, free))
        for run_id in dict.fromkeys(chosen):
            await self._start(run_id, is_alone=self._concurrency == 1)
        return bool(chosen)

    def _next_runs(self) -> Iterator[str]:
        """Due runs that this worker has not tried, and then those whose wait is over."""
        page_size = self._concurrency + len(self._resting)
        for run in scan(self._host, evolve(self._mine, due=True), page_size):
            if run.id not in self._resting:
                yield run.id
        if self._retry_failed and (began := time.monotonic()) >= self._scan_failed_at:
            for run_id in self._newly_failed():
                self._come_back(run_id, 0)
            rest = (time.monotonic() - began) * _REST_PER_SCAN
            self._scan_failed_at = began + max(rest, _FIRST_RETRY_SECONDS)
        while self._later and self._later[0][0] <= time.monotonic():
            yield heappop(self._later)[1]

    def _come_back(self, run_id: str, seconds: float) -> None:
        heappush(self._later, (time.monotonic() + seconds, run_id))

    def _newly_failed(self) -> list[str]:
        """The least recently tried come first, so that with a limit each gets its turn."""
        listed = scan(self._host, evolve(self._mine, status=[FAILED]))
        failed = sorted((r.updated_at_ms, r.id, r.seq) for r in listed if not r.needs_worker)
        known, self._failed = self._failed, {id: seq for _, id, seq in failed}
        return [id for id, seq in self._failed.items() if known.get(id) != seq]

    def _audience(self) -> Audience:
        return Audience(self._io, self._options.get("on_event"), feeds_watchers=True)

    async def _start(self, run_id: str, is_alone: bool) -> None:
        self._driving[run_id] = self._audience()
        if self._is_sweep and self._concurrency == 1:  # Tools stay in the caller's thread.
            await self._try(run_id, is_alone)
        else:
            self._group.spawn(self._try(run_id, is_alone))
            self._in_group += 1

    async def _try(self, run_id: str, is_alone: bool) -> None:
        self._resting.pop(run_id, None)
        try:
            with suppress(RunNotFound):
                if not await self._drive(run_id, self._driving[run_id], is_alone):
                    # Another worker won it, or the list is behind.
                    self._resting[run_id] = time.monotonic() + _POLL_SECONDS
            self._tries.pop(run_id, None)
        except ScriptFailed:
            raise
        except Exception as error:
            log.error("Run %r could not be driven: %s", run_id, describe(error))
            tries = self._tries[run_id] = self._tries.get(run_id, 0) + 1
            self._resting[run_id] = float("inf")
            self._come_back(run_id, _REST_SECONDS[min(tries, len(_REST_SECONDS)) - 1])
        finally:
            if is_alone:
                self._suspects.pop(run_id, None)
            del self._driving[run_id]
            self._bell.ring()

    async def _drive(self, run_id: str, audience: Audience, is_alone: bool) -> bool:
        """Whether the run was due, and this worker won it."""
        journal = await open_run(self._io, self._host, run_id)
        self._agent.check_owns(state := journal.state)
        with suppress(RunConflict):
            if not self._wants(state) and self._failed.get(run_id) != state.seq:
                # Its last owner may have died as it ended, with a cancel or a message waiting.
                await journal.release(self._io)
            if not self._wants(state):
                return False
            if state.has_stopped and (seconds := self._seconds_to_retry(state)) > 0:
                self._come_back(run_id, seconds)
                return False
            if state.driving.is_owned and state.driving.crashes:
                self._suspects[run_id] = state
                if not is_alone:
                    return False
            await self._drive_or_fail(Driver(self._agent, journal, audience))
            if audience.is_closing and state.has_work:
                self._made_way.append(run_id)
            else:
                self._driven.append(summary_of(state))
            return True
        return False

    def _wants(self, state: RunState) -> bool:
        if state.origin.is_sub_agent:
            return False
        error = state.stop.error if state.stop else None
        may_pass = error is not None and (error.retryable or error.kind == HOOK_ERROR)
        return state.is_due(self._host.clock()) or (self._retry_failed and may_pass)

    def _seconds_to_retry(self, state: RunState) -> float:
        if self._is_sweep or state.is_cancelling:
            return 0
        wait = _FIRST_RETRY_SECONDS * 2.0 ** min(state.conversation.turn.retries, 20)
        waited = (self._host.clock() - state.updated_at_ms) / 1000
        return min(wait, _LONGEST_RETRY_SECONDS) - waited

    async def _drive_or_fail(self, driver: Driver) -> None:
        """Without its deps or its client a run fails at the last try, so that somebody hears."""
        state, seq = driver.state, driver.state.seq
        is_last_try = self._is_sweep or self._tries.get(state.id, 0) + 1 >= _TRIES_TO_SET_UP
        try:
            await driver.run(Inputs())
        except Exception as error:
            if state.seq == seq and (is_last_try or state.has_stopped):
                await _fail(driver, error)
            if (scrubbed := driver.facts.describe(error)) != describe(error):  # It will be logged.
                raise AgentError(scrubbed) from None
            raise
        finally:
            has_moved = driver.journal.saved_count > seq + 1
            if self._is_sweep and has_moved and (state.background or state.origin.background):
                self._conversations.add(state.origin.parent_id or state.id)


async def _fail(driver: Driver, error: Exception) -> None:
    """Save a drive that could not begin, with what needs no code: a deadline, or a cancel."""
    journal, state, last = driver.journal, driver.state, driver.state.driving
    problem = f"Agent {state.origin.agent_id!r} cannot run: {driver.facts.describe(error)}"
    journal.record(Driven(last.model, last.max_steps, last.version, checks_input=last.checks_input))
    if woken := wake(state, journal.clock()):
        journal.record(woken)
    failure = Stopped(Stop.failure(RunError(SETUP_ERROR, problem, retryable=True)))
    journal.record(cancellation(state) if state.is_cancelling else failure)
    if state.origin.background:
        await tell_of_failure(driver.io, journal)
    await journal.release(driver.io)
    for event in ending_of(state):
        await driver.audience.tell(event, driver.facts.describe)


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
