"""Performs the effects on a run's calls, and records how each came out."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial

from attrs import define

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import AgentError, StoreError
from turnwheel.kernel import outcomes
from turnwheel.kernel.changes import CallFinished, CallSlept, CallWithdrawn, Change
from turnwheel.kernel.plan import CallEffect, Reconcile, RunSubAgent, RunTool
from turnwheel.kernel.results import event
from turnwheel.kernel.state import IN_FLIGHT, OpenCall
from turnwheel.records.values import copy_json
from turnwheel.runtime.children import DriveRun, run_child
from turnwheel.runtime.drive import Drive
from turnwheel.runtime.io import IO, Group, resolve
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import UNTRACED
from turnwheel.runtime.signals import is_being_cancelled
from turnwheel.runtime.user_code import UserCall


@define
class Outcome:
    """How an effect came out. `context` is set if its updates are to be saved with the result.

    `outage` is the store's failure, if a sub-agent met one.
    """

    call_id: str
    changes: Sequence[Change]
    context: RuntimeContext | None = None
    outage: StoreError | None = None


class ToolCalls:
    """`queued` effects are on record as started, and have not been dispatched."""

    def __init__(self, drive: Drive, drive_child: DriveRun) -> None:
        self.drive, self._drive_child = drive, drive_child
        self.queued: list[CallEffect] = []
        self.has_unsaved_result = False
        self._dispatched = 0
        self._group: Group[Outcome] | None = None
        self._tries: dict[str, tuple[UserCall, RuntimeContext]] = {}  # These have no outcome yet.
        self._timed_out: dict[str, list[UserCall]] = {}

    @property
    def any_in_flight(self) -> bool:
        return self._dispatched > 0 or len(self.queued) > 0

    def withdraw_queued(self) -> None:
        while self.queued:
            self.drive.journal.record(CallWithdrawn(self.queued.pop().call_id))

    async def perform(self) -> None:
        """Dispatch the queued effects, and record the first outcome."""
        if len(self.queued) == 1 and not self._dispatched:
            outcome = await self._perform(self.queued.pop())
        else:
            self._group = self._group or self.drive.io.group()
            while self.queued:
                # If no thread can be started, the call stays in doubt, which is the safe side.
                self._group.spawn(self._perform(self.queued.pop(0)))
                self._dispatched += 1
            outcome = await self._group.next()
            self._dispatched -= 1
        await self._record(self.drive.io, self.drive.journal, outcome)
        self._tries.pop(outcome.call_id, None)
        self.drive.children.pop(outcome.call_id, None)
        if outcome.outage:  # The drive ends, but the results in flight could not be had again.
            self.drive.has_failed = True
            await self.record_dispatched()
            raise outcome.outage

    async def record_dispatched(self) -> None:
        """Wait for the effects that run side by side, and start no other."""
        while self._group and self._dispatched:
            self._dispatched -= 1
            await self._record(self.drive.io, self.drive.journal, await self._group.next())

    async def abort(self) -> None:
        if self._group:
            await self._group.abort()

    async def record_returned(self, io: IO, journal: Journal) -> None:
        """After an interrupt, record what tools have returned that the driver had not taken."""
        for call_id, (user_call, context) in list(self._tries.items()):
            call = journal.state.calls.get(call_id)
            if user_call.returned and call and call.phase in IN_FLIGHT:
                change = outcomes.returned(
                    self.drive.facts, call, user_call.returned[0], journal.clock()
                )
                await self._record(io, journal, Outcome(call_id, [change], context))

    async def _record(self, io: IO, journal: Journal, outcome: Outcome) -> None:
        updates = outcome.context and outcome.context.updates
        for change in outcome.changes:
            if isinstance(change, (CallFinished, CallSlept)):
                self.has_unsaved_result = True
                if updates and updates.writes:
                    deciding = outcomes.with_context_updates(
                        journal.state, self.drive.facts, change, updates
                    )
                    change = await resolve(io, deciding)
            journal.record(change)

    async def _perform(self, effect: CallEffect) -> Outcome:
        drive, tracer = self.drive, self.drive.tracer
        call = drive.state.calls[effect.call_id]
        context = drive.facts.context(drive.state, call, call.arguments.shown)
        context.on_progress = partial(
            self._tell_progress, call, drive.state.seq, context.step_index
        )
        with tracer.tool(context) if tracer else UNTRACED as span:
            match effect:
                case RunTool():
                    outcome = await self._run_tool(effect, call, context)
                case Reconcile():
                    outcome = await self._reconcile(effect, call, context)
                case RunSubAgent():
                    outcome = await self._run_sub_agent(effect, call)
            if outcome.changes and isinstance(last := outcome.changes[-1], CallFinished):
                span.record(last.result)
        return outcome

    def _tell_progress(self, call: OpenCall, seq: int, step_index: int, text: str) -> None:
        drive = self.drive
        if call.phase not in IN_FLIGHT:  # The try has timed out, and runs on unheard.
            return
        details = {
            "step_index": step_index,
            "tool_call_id": call.id,
            "name": call.name,
            "text": text,
        }
        drive.journal.feed.add_progress(seq, details)
        if drive.audience.is_listening:
            unsaved = event(drive.state, drive.journal.clock(), "tool.progress", dict(details))
            drive.io.post(drive.audience.tell(unsaved, drive.facts.describe))

    async def _run_tool(self, effect: RunTool, call: OpenCall, context: RuntimeContext) -> Outcome:
        drive, tool, outside = self.drive, effect.tool, sys.exception()
        assert tool.execute
        if effect.delay and not await self._is_wanted_after(effect.delay):
            return Outcome(call.id, [CallWithdrawn(call.id)])
        user_call = UserCall(tool.execute, (copy_json(call.arguments.shown), context), tool.timeout)
        self._tries[call.id] = user_call, context
        try:
            output = await drive.io.execute(user_call)
        except Exception as error:
            if not user_call.has_ended:
                self._timed_out.setdefault(call.id, []).append(user_call)
            return Outcome(call.id, [outcomes.raised(drive.facts, tool, call, error, outside)])
        return Outcome(
            call.id, [outcomes.returned(drive.facts, call, output, drive.journal.clock())], context
        )

    async def _is_wanted_after(self, seconds: float) -> bool:
        """Wait before another try. False if the run was cancelled, lost or left meanwhile."""
        drive = self.drive
        await drive.io.sleep(seconds)
        try:
            await drive.journal.renew(drive.io)
        except AgentError:  # The next commit meets the same trouble, and reports it.
            return False
        return not (drive.must_leave or is_being_cancelled(drive.journal))

    async def _run_sub_agent(self, effect: RunSubAgent, call: OpenCall) -> Outcome:
        try:
            changes = await run_child(self.drive, effect.tool, call, self._drive_child)
        except StoreError as outage:
            return Outcome(call.id, (), outage=outage)
        return Outcome(call.id, changes)

    async def _reconcile(
        self, effect: Reconcile, call: OpenCall, context: RuntimeContext
    ) -> Outcome:
        drive, tool, failure = self.drive, effect.tool, None
        assert tool.reconcile
        # This is read first, because a try that ends during the check may be missed by it.
        is_still_running = not all(each.has_ended for each in self._timed_out.get(call.id, ()))
        arguments = copy_json(call.arguments.shown), context
        try:
            output = await drive.io.execute(UserCall(tool.reconcile, arguments, tool.timeout))
            if output is not None:
                found = outcomes.returned(drive.facts, call, output, drive.journal.clock())
                return Outcome(call.id, [found], context)
        except Exception as error:
            failure = error
        change = outcomes.unreconciled(drive.facts, call, failure, is_still_running)
        return Outcome(call.id, [change])
