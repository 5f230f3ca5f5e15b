"""Drives the runs that have work to do and no live owner."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping

from attrs import evolve

from turnwheel.core.state import RunState
from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.runs import RunStatus
from turnwheel.records.secrets import describe
from turnwheel.records.storage import Query, RunSummary
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import IO, on_store
from turnwheel.runtime.journal import load
from turnwheel.runtime.observers import Audience, OnEvent
from turnwheel.runtime.setting import Setting

log = logging.getLogger("turnwheel")


class Sweep:
    """One call of `recover`."""

    def __init__(
        self, io: IO, setting: Setting, retry_failed: bool, on_event: OnEvent | None
    ) -> None:
        self.io, self.setting, self.retry_failed = io, setting, retry_failed
        self.audience = Audience(on_event)
        self.driven: list[RunSummary] = []
        self.suspects: list[str] = []

    async def one(self, run_id: str, alone: bool = True) -> None:
        state = await self.io.offload(load, self.setting.store, run_id)
        journal = self.setting.journal(state)
        if not self._wanted(state):
            return
        if state.owned and state.crashes and not alone:
            self.suspects.append(run_id)  # it may be what kills the process, and its neighbours
            return
        try:
            await Driver(self.io, self.setting, journal, self.audience).drive(None)
        except RunConflict:
            return
        self.driven.append(state.summary())

    def _wanted(self, state: RunState) -> bool:
        retry = self.retry_failed and state.status is RunStatus.FAILED and state.error is not None
        return state.parent_id is None and (state.has_work or retry)

    async def all(self, labels: Mapping[str, str], concurrency: int, limit: float) -> None:
        mine = Query(agent_id=self.setting.definition.id, labels=labels)
        # Failed runs first, so that one which fails in this sweep is not tried again in it.
        queries = [evolve(mine, status=[RunStatus.FAILED])] if self.retry_failed else []
        for query in (*queries, evolve(mine, due=True)):
            await self._pages(query, concurrency, limit)
        for run_id in self.suspects:
            if len(self.driven) < limit:
                await self._guarded(run_id, alone=True)

    async def _pages(self, query: Query | None, concurrency: int, limit: float) -> None:
        waiting: deque[RunSummary] = deque()
        group, running = self.io.group(), 0
        try:
            while running or ((waiting or query) and len(self.driven) < limit):
                if running >= min(concurrency, limit - len(self.driven)) or not (waiting or query):
                    await group.next()
                    running -= 1
                elif not waiting and query:
                    page = await self.io.offload(on_store, self.setting.store.list, query)
                    waiting += page
                    query = evolve(query, cursor=page.cursor) if page.cursor else None
                elif concurrency == 1:
                    await self._guarded(waiting.popleft().id, alone=True)
                else:
                    group.spawn(self._guarded(waiting.popleft().id, alone=False))
                    running += 1
        except BaseException:
            self.audience.left = True  # runs in other threads stop at their next commit
            await group.abort()
            raise

    async def _guarded(self, run_id: str, alone: bool) -> None:
        try:
            await self.one(run_id, alone)
        except RunNotFound:
            pass
        except Exception as error:
            log.error("Run %r could not be recovered: %s", run_id, describe(error))
