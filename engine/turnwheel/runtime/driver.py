"""The one loop, sync or async: decide, commit, then perform what the commit allows."""

from __future__ import annotations

import time
from functools import partial

from turnwheel.errors import AgentError, StoreError
from turnwheel.features.context_edits import edits_for
from turnwheel.kernel.answers import answer, check_in_time
from turnwheel.kernel.changes import Driven, Suspended
from turnwheel.kernel.decide import decide
from turnwheel.kernel.plan import AskModel
from turnwheel.kernel.results import ending_of, result_of
from turnwheel.kernel.screening import check_approvals
from turnwheel.kernel.state import Answers
from turnwheel.kernel.timers import wake
from turnwheel.records.runs import ACTIVE
from turnwheel.runtime import children, signals
from turnwheel.runtime.drive import Drive, Inputs
from turnwheel.runtime.io import resolve
from turnwheel.runtime.model_calls import ModelCalls
from turnwheel.runtime.observers import UNTRACED
from turnwheel.runtime.parts import CHOSEN_PER_TURN
from turnwheel.runtime.salvage import salvage, salvage_elsewhere
from turnwheel.runtime.tool_calls import ToolCalls

_OUTAGE_POLLS_PER_LEASE = 30


async def drive_run(drive: Drive, inputs: Inputs) -> Exception | None:
    """Drive a run until it pauses or ends. Return the client's last exception, if safe to show."""
    driver = Driver(drive)
    try:
        await driver.run(inputs)
    finally:
        drive.journal.feed.close()
    return driver.model.safe_cause()


class Driver:
    """Performs the effects that the core decides on, each after the commit that records it."""

    def __init__(self, drive: Drive) -> None:
        self.drive, self.io, self.journal, self.state = drive, drive.io, drive.journal, drive.state
        self.model = ModelCalls(drive)
        self.calls = ToolCalls(drive, drive_run)
        if drive.audience.is_listening:
            self.journal.events = []

    async def run(self, inputs: Inputs) -> None:
        """Nothing is saved unless the answers fit and the deps and the client are at hand."""
        state, tracer = self.state, self.drive.tracer
        has_new_input = bool(inputs.answers or self.journal.unsaved)
        driven = await self._prepare(inputs)
        agent_id, link = state.origin.agent_id, state.driving.trace
        with tracer.drive(state.id, agent_id, link) if tracer else UNTRACED as span:
            driven.trace = span.link
            self.journal.record(driven)
            for answers in inputs.answers:
                await self._answer(answers)
            try:
                await self._claim(has_new_input)
                await self._loop()
            except BaseException as error:
                await self._abandon(error)
                raise
            if tracer:
                span.record(result_of(state))
        if state.is_cancelled and state.calls:
            await self.io.offload(signals.cancel_children, self.journal.host, state)
        if self.journal.events is not None:
            self.journal.events += ending_of(state)
            await self._tell_events()
        if state.due_at_ms is not None and not self.drive.parent:
            self.journal.host.check_keeps_time(f"Run {state.id!r} is saved, but will not wake.")

    async def _prepare(self, inputs: Inputs) -> Driven:
        drive, state, agent = self.drive, self.state, self.drive.agent
        overrides = state.driving.overrides | inputs.overrides
        model = agent.model_for(overrides)
        upcoming = state.with_context(inputs.context)
        if model != CHOSEN_PER_TURN:
            await self.model.client_for(upcoming, model)
        drive.facts.deps = await agent.deps_for(self.io, upcoming, inputs.deps)
        return Driven(
            model,
            overrides.max_steps or agent.definition.max_steps,
            agent.definition.version,
            inputs.overrides,
            own_deps=inputs.deps is not None and not drive.parent,
            edits=edits_for(state.context, inputs.context) if inputs.context else (),
            checks_input=agent.definition.check_input is not None,
        )

    async def _answer(self, answers: Answers) -> None:
        # A child's answers were checked when its parent took them. If one no longer fits, the
        # child asks again, because its parent has moved on.
        is_root = self.drive.parent is None
        if is_root:
            check_in_time(self.state, answers, self.journal.clock())
        change = answer(self.state, answers)
        if is_root:
            await resolve(self.io, check_approvals(self.state, self.drive.facts, answers))
        self.journal.record(change)

    async def _claim(self, has_new_input: bool) -> None:
        """Commit before the first hook runs, so that one which kills the process is counted.

        A caller with a new input or an answer sees such a death, and saves itself the commit.
        """
        is_attended = not self.drive.parent and has_new_input
        if self.drive.agent.definition.has_hooks and not is_attended:
            await self._commit(release=False)

    async def _loop(self) -> None:
        drive, calls = self.drive, self.calls
        while True:
            asks_model = await self._plan()
            is_busy = asks_model or calls.any_in_flight
            must_plan_again = await self._commit(release=not is_busy)
            if self.journal.events:
                await self._tell_events()
            if must_plan_again or ((asks_model or calls.queued) and drive.must_leave):
                continue
            if not is_busy:
                return
            await (self.model.attempt() if asks_model else self._perform_calls())

    async def _perform_calls(self) -> None:
        try:
            await self.calls.perform()
        except StoreError:  # A sub-agent met it, and the other calls have come back since.
            if self.calls.has_unsaved_result:
                await self._commit(release=False)
            raise

    async def _plan(self) -> bool:
        """Record every change that needs no new fact. True if the model is to be asked next."""
        drive, journal, state = self.drive, self.journal, self.state
        if journal.lease.signals:
            signals.record_signals(journal)
        if state.is_cancelling or drive.must_leave:
            self.calls.withdraw_queued()
            if not state.is_cancelling:
                if not self.calls.any_in_flight and state.status in ACTIVE:
                    journal.record(Suspended())
                return False
        if state.is_waiting and (woken := wake(state, journal.clock())):
            journal.record(woken)
        slots = drive.agent.definition.max_parallel_tools
        while True:
            drive.facts.is_family_over_budget = drive.is_family_over_budget()
            decision = await resolve(self.io, decide(state, drive.facts, slots))
            if decision is None:
                return False
            if decision.change:
                journal.record(decision.change)
            if isinstance(decision.effect, AskModel):
                return True
            if decision.effect:
                self.calls.queued.append(decision.effect)

    async def _commit(self, release: bool) -> bool:
        """True if something arrived meanwhile that the plan must take in."""
        is_new_child = self.drive.parent is not None and not self.journal.saved_count
        try:
            has_signals = await self.journal.commit(self.io, release)
        except StoreError:
            if not self.calls.has_unsaved_result:
                raise
            has_signals = await self._commit_through_outage(release)
        self.calls.has_unsaved_result = False
        if is_new_child:
            return await children.catch_up_with_parent(self.drive) or has_signals
        return has_signals

    async def _commit_through_outage(self, release: bool) -> bool:
        """A tool's result cannot be had again, so it is offered for a whole lease's length."""
        seconds = self.journal.lease.seconds
        deadline = time.monotonic() + seconds
        while True:
            await self.io.sleep(seconds / _OUTAGE_POLLS_PER_LEASE)
            try:
                return await self.journal.commit(self.io, release)
            except StoreError:
                if time.monotonic() >= deadline:
                    raise

    async def _abandon(self, error: BaseException) -> None:
        self.drive.has_failed = True
        if isinstance(error, GeneratorExit):
            salvage_elsewhere(self.drive, self.calls, error)
            return
        try:
            await self.calls.abort()
        finally:
            await self.io.offload_shielded(partial(salvage, self.drive, self.calls, error))
        if isinstance(error, AgentError) and self.calls.has_unsaved_result:
            error.result = result_of(self.state)

    async def _tell_events(self) -> None:
        events, self.journal.events = self.journal.events or [], []
        for event in events:
            if event.event_type in ("model.response.completed", "model.response.accepted"):
                await self.model.tell_held_text(event)
            await self.drive.audience.tell(event, self.drive.facts.describe)
