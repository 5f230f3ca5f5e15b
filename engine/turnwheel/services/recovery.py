"""Drives the runs that have work to do and no live owner."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping

from attrs import evolve

from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.kernel.results import summary_of
from turnwheel.kernel.state import HOOK_ERROR, RunState
from turnwheel.records.runs import RunStatus
from turnwheel.records.secrets import describe
from turnwheel.records.store import Query, RunSummary
from turnwheel.runtime.drive import Drive, Inputs
from turnwheel.runtime.driver import drive_run
from turnwheel.runtime.host import Host
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import Audience
from turnwheel.runtime.parts import AgentParts
from turnwheel.runtime.reading import load
from turnwheel.runtime.signals import commit_and_release
from turnwheel.services.upkeep import list_page, scan

log = logging.getLogger("turnwheel")


class Sweep:
    """One call of `recover`."""

    def __init__(
        self, audience: Audience, host: Host, agent: AgentParts, retry_failed: bool
    ) -> None:
        self.audience, self.io, self.host, self.agent = audience, audience.io, host, agent
        self.retry_failed = retry_failed
        self.driven: list[RunSummary] = []
        self.suspects: list[str] = []
        self._failed_before: set[str] = set()

    async def one(self, run_id: str, alone: bool = True) -> None:
        state = await self.io.offload(load, self.host.store, run_id)
        self.agent.check_owns(state)
        if not self._wanted(state) and run_id not in self._failed_before:
            try:  # Its last owner may have died as it ended, with a cancel or a message waiting.
                await commit_and_release(self.io, Journal(self.host, state))
            except RunConflict:
                return
        if not self._wanted(state):
            return
        if state.driving.is_owned and state.driving.crashes and not alone:
            self.suspects.append(run_id)  # It may be what kills the process, and its neighbours.
            return
        try:
            await drive_run(Drive(self.agent, Journal(self.host, state), self.audience), Inputs())
        except RunConflict:
            return
        self.driven.append(summary_of(state))

    def _wanted(self, state: RunState) -> bool:
        if state.origin.parent_id is not None:
            return False
        error = state.stop.error if state.stop else None
        may_pass = error is not None and (error.retryable or error.kind == HOOK_ERROR)
        return state.is_due(self.host.clock()) or (self.retry_failed and may_pass)

    async def all(self, labels: Mapping[str, str], concurrency: int, limit: float) -> None:
        mine = Query(agent_id=self.agent.definition.id, labels=labels)
        # These are listed first, so that a run which fails in this sweep is not tried again in it.
        failed = await self.io.offload(self._failed, mine) if self.retry_failed else []
        await self._drive_all(deque(), evolve(mine, due=True), concurrency, limit)
        self._failed_before = set(failed)
        await self._drive_all(deque(failed), None, concurrency, limit)
        for run_id in self.suspects:
            if len(self.driven) < limit:
                await self._guarded(run_id, alone=True)

    def _failed(self, mine: Query) -> list[str]:
        """The least recently tried come first, so that with a limit each gets its turn."""
        failed = scan(self.host, evolve(mine, status=[RunStatus.FAILED]))
        return [id for _, id in sorted((r.updated_at_ms, r.id) for r in failed if not r.parent_id)]

    async def _drive_all(
        self, waiting: deque[str], query: Query | None, concurrency: int, limit: float
    ) -> None:
        """Drive the runs in `waiting`, then those that `query` finds, a page at a time."""
        group, running = self.io.group(), 0
        try:
            while running or ((waiting or query) and len(self.driven) < limit):
                if running >= min(concurrency, limit - len(self.driven)) or not (waiting or query):
                    await group.next()
                    running -= 1
                elif not waiting and query:
                    page = await self.io.offload(list_page, self.host, query)
                    waiting += (run.id for run in page)
                    query = evolve(query, cursor=page.cursor) if page.cursor else None
                elif concurrency == 1:
                    await self._guarded(waiting.popleft(), alone=True)
                else:
                    group.spawn(self._guarded(waiting.popleft(), alone=False))
                    running += 1
        except BaseException:
            self.audience.is_closing = True  # Runs in other threads stop at their next commit.
            await group.abort()
            raise

    async def _guarded(self, run_id: str, alone: bool) -> None:
        try:
            await self.one(run_id, alone)
        except RunNotFound:
            pass
        except Exception as error:
            log.error("Run %r could not be recovered: %s", run_id, describe(error))
