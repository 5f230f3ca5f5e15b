"""The one loop, sync or async: decide, commit, then do what the commit allows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from turnwheel.core import calls
from turnwheel.core.answers import answer
from turnwheel.core.changes import (
    CallFinished,
    CallStarted,
    CallWithdrawn,
    Change,
    Driven,
    Suspended,
)
from turnwheel.core.decide import decide
from turnwheel.core.events import ending_of
from turnwheel.core.hooks import Hooks
from turnwheel.core.state import CANCELLED, Answers, Overrides
from turnwheel.records.runs import ACTIVE, AWAITING_MODEL
from turnwheel.runtime import children, signals
from turnwheel.runtime.asking import Asker
from turnwheel.runtime.io import IO, Group
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import UNTRACED, Audience
from turnwheel.runtime.setting import CHOSEN_PER_TURN, Setting


class Driver:
    """Owns one run from its first commit until the run pauses or ends."""

    def __init__(
        self,
        io: IO,
        setting: Setting,
        journal: Journal,
        audience: Audience,
        parent: Driver | None = None,
    ) -> None:
        self.io, self.setting, self.journal = io, setting, journal
        self.audience, self.parent = audience, parent
        self.state = journal.state
        self.hooks = Hooks(setting.definition, None, io.wait)
        self.marked: list[str] = []  # on record as started, and not yet dispatched
        self.in_flight = 0  # marked or dispatched
        self.group: Group[Sequence[Change]] | None = None
        self.abandoned = False
        self.asker = Asker(io, setting, journal, self.hooks, audience)
        if audience.on_event or audience.streaming:
            journal.events = []

    async def drive(
        self, overrides: Overrides | None, answers: Sequence[Answers] = (), deps: Any = None
    ) -> None:
        """Nothing is saved unless `answers` fit and the deps and the client are at hand."""
        state, setting, tracer = self.state, self.setting, self.setting.tracer
        merged = state.overrides | overrides
        model = setting.model_for(merged)
        if setting.client or model != CHOSEN_PER_TURN:
            await self.asker.client_for(model)
        self.hooks.deps = await setting.deps_for(self.io, state, deps)
        max_steps = merged.max_steps or setting.definition.max_steps
        with tracer.drive(state.id, state.agent_id, state.trace) if tracer else UNTRACED as span:
            own_deps = deps is not None and not self.parent
            version = setting.definition.version
            self.journal.record(Driven(model, max_steps, version, overrides, own_deps, span.link))
            for given in answers:
                await self.io.offload(self._answer, given)
            try:
                await self._claim(answered=bool(answers))
                await self._loop()
            except BaseException as error:
                await self._abandon(error)
                raise
            if tracer:
                span.record(state.result())
        if state.stop_reason == CANCELLED and state.calls:
            await self.io.offload(signals.cancel_children, setting.store, state, setting.clock)
        if self.journal.events is not None:
            self.journal.events += ending_of(state)
            await self._tell_events()

    def must_leave(self) -> bool:
        """Whether to start nothing more, because nobody waits for the result any longer."""
        parent = self.parent
        return self.audience.left or (
            parent is not None and (parent.abandoned or parent.must_leave())
        )

    async def _claim(self, answered: bool) -> None:
        """Commit before planning where that is needed. Otherwise the first plan shares it."""
        journal, is_new = self.journal, not self.journal.saved
        # A hook that kills the process must be counted, unless the caller has the only copy.
        unattended = self.parent or not (is_new or answered)
        if unattended and self.hooks.definition.has_hooks:
            await journal.commit(self.io, release=False)
            if is_new and self.parent:
                await children.follow_parent(self, self.parent)

    async def _loop(self) -> None:
        io, journal, state = self.io, self.journal, self.state
        hooked = self.hooks.definition.has_hooks
        while True:
            await io.offload(self._plan) if hooked else self._plan()
            asking = state.status is AWAITING_MODEL and not self.must_leave()
            busy = asking or self.in_flight > 0
            first = not journal.saved
            signalled = await journal.commit(io, release=not busy)
            if journal.events:
                await self._tell_events()
            if first and self.parent and busy:
                signalled |= await children.follow_parent(self, self.parent)
            if signalled or ((asking or self.marked) and self.must_leave()):
                continue
            if not busy:
                return
            await (self.asker.attempt() if asking else self._run_calls())

    def _plan(self) -> None:
        """Record every change that needs no new fact."""
        journal, state = self.journal, self.state
        if journal.lease.signals:
            journal.hear()
        if state.cancelling or self.must_leave():
            while self.marked:
                journal.record(CallWithdrawn(self.marked.pop()))
                self.in_flight -= 1
            if not state.cancelling:
                if not self.in_flight and state.status in ACTIVE:
                    journal.record(Suspended())
                return
        slots = self.hooks.definition.max_parallel_tools
        while change := decide(state, self.hooks, self.in_flight, slots):
            if type(change) is CallStarted:
                self.marked.append(change.call_id)
                self.in_flight += 1
            journal.record(change)

    async def _abandon(self, error: BaseException) -> None:
        self.abandoned = True
        try:
            if self.group:
                await self.group.abort()
        finally:
            await self.io.insist(partial(self.journal.abandon, self.marked, error))

    def _answer(self, answers: Answers) -> None:
        change = answer(self.state, answers)
        if not self.parent:  # a child asks again instead, because its parent has moved on
            calls.check_approvals(self.state, self.hooks, answers)
        self.journal.record(change)

    async def _tell_events(self) -> None:
        events, self.journal.events = self.journal.events or [], []
        for each in events:
            await self.audience.tell(self.io, each, self.hooks.describe)

    async def _run_calls(self) -> None:
        """Dispatch the marked calls, and record the first outcome."""
        if self.in_flight == 1 and self.marked:
            outcome = await self._call(self.marked.pop())
        else:
            self.group = self.group or self.io.group()
            while self.marked:
                self.group.spawn(self._call(self.marked.pop(0)))
            outcome = await self.group.next()
        self.in_flight -= 1
        for change in outcome:
            self.journal.record(change)

    async def _call(self, call_id: str) -> Sequence[Change]:
        state, tracer = self.state, self.setting.tracer
        open_call = state.calls[call_id]
        tool = self.hooks.toolbox(state)[open_call.call.name]
        context = self.hooks.context(state, open_call)
        outcome: Sequence[Change]
        with tracer.tool(context) if tracer else UNTRACED as span:
            if open_call.child:
                outcome = await children.run_child(self, tool, open_call)
            else:
                assert tool.execute
                args = (tool.shape.finalize(open_call.call.input), context)
                try:
                    output = await self.io.execute(tool.execute, args, tool.is_async, tool.timeout)
                except Exception as error:
                    outcome = (calls.raised(self.hooks, open_call, error),)
                else:
                    outcome = (calls.returned(open_call, context, output),)
            if tracer and isinstance(outcome[-1], CallFinished):
                span.record(outcome[-1].result)
        return outcome
