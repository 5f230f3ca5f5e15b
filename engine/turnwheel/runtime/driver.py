"""The one loop, sync or async: decide, commit, then perform what the commit allows."""

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from traceback import format_exception
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import (
    AgentError,
    ModelError,
    RunConflict,
    RunNotFound,
    ScriptFailed,
    StoreError,
)
from turnwheel.kernel.answers import answer_pause
from turnwheel.kernel.calls import check_approvals, not_run, returned
from turnwheel.kernel.changes import (
    CallFinished,
    CallResult,
    CallWithdrawn,
    Change,
    Driven,
    Paused,
    Replied,
    Suspended,
    call_details,
)
from turnwheel.kernel.decide import decide, has_room
from turnwheel.kernel.model_turn import admit, judge
from turnwheel.kernel.open_calls import IN_FLIGHT, Answers, OpenCall
from turnwheel.kernel.plan import Dispatch, Errand, Facts, plan_for
from turnwheel.kernel.results import asks_a_person, ending_of, event, request_of, result_of
from turnwheel.kernel.state import RunState
from turnwheel.records.model import ModelClient, ModelRequest
from turnwheel.records.runs import ACTIVE, PAUSED
from turnwheel.records.secrets import scrub
from turnwheel.records.values import copy_json
from turnwheel.runtime.commands import cancel_children, check_answers
from turnwheel.runtime.io import (
    BLOCKING,
    IO,
    BlockingIO,
    Group,
    Interrupt,
    UserCall,
    finish,
    resolve,
)
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.leases import keeper
from turnwheel.runtime.parts import CHOSEN_PER_TURN, UNTRACED, AgentParts, Audience, Inputs, Tracer
from turnwheel.runtime.reading import on_store

if TYPE_CHECKING:
    from turnwheel.features.deltas import ReplyStream

_OUTAGE_POLLS_PER_LEASE = 30
_BACKOFF_POLL_SECONDS = 1.0


class Outcome(NamedTuple):
    """How a dispatch came out. `context` is set if its updates are to be saved with the result.

    `outage` is the store's failure, if a sub-agent met one.
    """

    call_id: str
    changes: Sequence[Change]
    context: RuntimeContext | None = None
    outage: StoreError | None = None


class Driver:
    """One owner's hold on one run, from its first commit until the run pauses or ends.

    `children` are the drivers of the sub-agents in flight, by call id. A driver `has_failed` once
    an exception is ending it, and its sub-agents then start nothing more.
    """

    def __init__(
        self, agent: AgentParts, journal: Journal, audience: Audience, parent: Driver | None = None
    ) -> None:
        self.agent, self.journal, self.audience, self.parent = agent, journal, audience, parent
        self.io, self.state = audience.io, journal.state
        self.facts = Facts(agent.definition, self.state)
        self.tracer: Tracer | None = agent.tracer or (parent.tracer if parent else None)
        self.children: dict[str, Driver] = {}
        self.has_failed = False
        self._clients: dict[str, ModelClient] = {}
        self._backoff = 0.0  # This many seconds must still pass before the next attempt.
        self._cause: Exception | None = None
        self._queued: list[Dispatch] = []  # These are on record as started, and not yet sent off.
        self._group: Group[Outcome] | None = None
        self._in_group = 0
        self._tries: dict[str, tuple[UserCall, RuntimeContext]] = {}  # These have no outcome yet.
        self._interrupts: set[Interrupt] = set()  # A cancel ends each of these waits at once.
        self._has_unsaved_result = False
        self._ended_above: Collection[str] = ()
        if audience.is_listening:
            journal.events = []

    @property
    def must_leave(self) -> bool:
        """Whether to start nothing more, because nobody waits for the result any longer."""
        if self.parent:
            return self.parent.has_failed or self.parent.must_leave
        consumer = self.io.consumer
        return self.audience.is_closing or (consumer is not None and consumer.has_left)

    def ancestors(self) -> Iterator[Driver]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    async def run(self, inputs: Inputs) -> None:
        """Nothing is saved unless the answers fit and the deps and the client are at hand."""
        state, journal, tracer = self.state, self.journal, self.tracer
        # A caller with a new input or an answer sees a hook that kills the process. Otherwise a
        # commit comes before the first hook, so that such a death is counted.
        is_attended = not self.parent and bool(inputs.answers or journal.unsaved)
        driven, self._ended_above = await self._prepare(inputs), inputs.ended
        with tracer.drive(state) if tracer else UNTRACED as span:
            driven.trace = span.link
            journal.record(driven)
            shares_budget = self.parent is not None and self.parent.facts.plan.has_budget
            self.facts.plan = plan_for(self.agent.definition, state, shares_budget)
            for answers in inputs.answers:
                await self._answer(answers)
            try:
                if self.agent.definition.has_hooks and not is_attended:
                    await self._commit(release=False)
                await self._loop()
            except BaseException as error:
                await self._abandon(error)
                raise
            finally:
                journal.feed.close()
            if tracer:
                span.record(result_of(state))
        if state.is_cancelled and state.calls:
            await self.io.offload(cancel_children, journal.host, state)
        if journal.events is not None:
            journal.events += ending_of(state)
            await self._tell_events()
        if state.due_at_ms is not None and not self.parent:
            journal.host.check_keeps_time(f"Run {state.id!r} is saved, but will not wake.")

    async def _prepare(self, inputs: Inputs) -> Driven:
        state, agent = self.state, self.agent
        overrides = state.driving.overrides | inputs.overrides
        background, inherited = state.origin.background, inputs.inherited
        if background and state.calls:
            from turnwheel.features.background import catch_up_with_conversation

            inherited = await self.io.offload(catch_up_with_conversation, self)
        caught_up = state.with_context(inherited)
        model, upcoming = agent.model_for(overrides), caught_up.with_context(inputs.context)
        if state.calls or not background:  # Only to report an outcome, it needs nothing.
            self.facts.deps = await agent.deps_for(self.io, upcoming, inputs.deps)
        # This comes second, so that the secrets to keep out of its error are known.
        if model != CHOSEN_PER_TURN and not background:
            await self._open_client(upcoming, model)
        return Driven(
            model,
            overrides.max_steps or agent.definition.max_steps,
            agent.definition.version,
            inputs.overrides,
            own_deps=inputs.deps is not None and not self.parent,
            inherited=state.edits_for(inherited),
            edits=caught_up.edits_for(inputs.context),
            checks_input=agent.definition.check_input is not None,
        )

    async def _answer(self, answers: Answers) -> None:
        if self.parent:
            # These were checked when the parent took them. If one no longer fits, the child asks
            # again, because its parent has moved on.
            change = answer_pause(self.state, answers)
        else:
            change = await check_answers(self.io, self.journal, answers)
            await resolve(self.io, check_approvals(self.state, self.facts, answers))
        self.journal.record(change)

    async def _loop(self) -> None:
        while True:
            effect = await self._decide()
            is_busy = effect or self._queued or self._in_group
            if not is_busy and self.state.origin.background:
                from turnwheel.features.background import tell_of_failure

                await tell_of_failure(self.io, self.journal)
            has_news = await self._commit(release=not is_busy)
            if self.journal.events:
                await self._tell_events()
            if has_news or ((effect or self._queued) and self.must_leave):
                continue
            if not is_busy:
                return
            if isinstance(effect, Errand):
                await effect.perform(self)
            else:
                await (self._ask_model() if effect else self._dispatch())

    async def _decide(self) -> Errand | Literal["ask_model"] | None:
        """Record every change that needs no new fact. Queue the calls, or return another effect."""
        journal, state, facts = self.journal, self.state, self.facts
        if journal.lease.signals:
            journal.record_signals()
        if state.is_cancelling or self.must_leave:
            self._interrupt_if_cancelled()
            while self._queued:
                journal.record(CallWithdrawn(self._queued.pop().call_id))
            if not state.is_cancelling:
                if not self._in_group and state.status in ACTIVE:
                    journal.record(Suspended())
                return None
        while not (self._queued or self._in_group) or has_room(state, facts, self.io.is_async):
            if state.status is PAUSED:
                await self._end_waits()
            if facts.plan.has_budget:
                from turnwheel.features.budgets import is_family_over_budget

                facts.is_family_over_budget = is_family_over_budget(self)
            if not (decision := await resolve(self.io, decide(state, facts))):
                break
            change, effect = decision
            if type(change) is Paused:
                journal.reset_clock()
            if change:
                journal.record(change)
            if isinstance(effect, Dispatch):
                self._queued.append(effect)
            elif effect:
                return effect
        return None

    async def _end_waits(self) -> None:
        """Apply the answers that came while calls ran, and then the times that have come."""
        from turnwheel.features.held_answers import apply_held_answers
        from turnwheel.features.timers import wake

        journal, state, now_ms = self.journal, self.state, self.journal.host.clock()
        apply_held_answers(journal)
        if not self.parent and asks_a_person(state) and wake(state, now_ms):
            await self._commit(release=False)  # An answer that came in time may wait as a signal.
            journal.record_signals()
            apply_held_answers(journal)
        if woken := wake(state, now_ms, self._ended_above):
            journal.record(woken)

    async def _commit(self, release: bool) -> bool:
        """True if something arrived meanwhile that the next decision must take in."""
        is_new_child = self.parent is not None and not self.journal.saved_count
        try:
            has_signals = await self.journal.commit(self.io, release)
        except StoreError:
            if not self._has_unsaved_result:
                raise
            has_signals = await self._commit_through_outage(release)
        self._has_unsaved_result = False
        if is_new_child:
            from turnwheel.features.sub_agents import catch_up_with_parent

            return await catch_up_with_parent(self) or has_signals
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

    async def _tell_events(self) -> None:
        events, self.journal.events = self.journal.events or [], []
        for each in events:
            if self.agent.definition.holds_text:
                from turnwheel.features.deltas import tell_held_text

                await tell_held_text(self, each)
            await self.audience.tell(each, self.facts.describe)

    async def _open_client(self, state: RunState, model: str) -> ModelClient:
        """A sub-agent with no client of its own takes that of the nearest run above with one."""
        lender = next((each for each in (self, *self.ancestors()) if each.agent.has_client), self)
        client = self._clients[model] = await lender.agent.client_for(self.io, state, model)
        self.facts.client_secrets.update(getattr(client, "secrets", ()))
        return client

    async def _ask_model(self) -> None:
        """Record the reply or the failure; or nothing, if a signal comes or the caller leaves."""
        if self._backoff and not await self._wait_out_backoff():
            return
        state, facts, journal, tracer = self.state, self.facts, self.journal, self.tracer
        request, stream = request_of(state), None
        try:
            model = request.model
            client = self._clients.get(model) or await self._open_client(state, model)
            if self.io.consumer or self.audience.feeds_watchers or journal.feed.is_watched:
                from turnwheel.features.deltas import open_stream

                stream = open_stream(self, client, request)
            with tracer.model(state, request) if tracer else UNTRACED as span:
                if not (reply := await self._await_reply(client, request, stream)):
                    if stream:
                        stream.keep_if_cancelled()
                    return
                response = admit(reply[0], state.conversation.call_ids, state.origin.nonce)
                span.record(response)
        except ScriptFailed:
            raise
        except Exception as error:
            from turnwheel.features.retries import record_failure

            self._cause, self._backoff = error, record_failure(journal, facts, error)
            return
        change = await resolve(self.io, judge(state, facts, response))
        if stream and type(change) is Replied and change.discards_its_text:
            await stream.discard()
        if facts.definition.human_review:
            journal.reset_clock()
        journal.record(change)

    async def _await_reply(
        self, client: ModelClient, request: ModelRequest, stream: ReplyStream | None
    ) -> tuple[Any] | None:
        """What the client returned, or `None` if a cancel came or the consumer left."""
        is_thread_safe = getattr(client, "thread_safe", False)
        if not (stream or is_thread_safe or self.io.is_async):  # Nothing could cut this short.
            return await _generated(self.io, client, request)
        interrupt, reply = Interrupt(), None
        self._end_on_cancel(interrupt)
        try:
            asking = stream.read(interrupt) if stream else _generated(self.io, client, request)
            reply = await self.io.interruptible(asking, interrupt, is_thread_safe)
        finally:
            # A stream in another thread sees this at its next delta, and closes.
            interrupt.is_set = True
            self._stop_listening(interrupt)
            if not reply and hasattr(client, "hang_up"):
                client.hang_up(request)
        return reply

    def _end_on_cancel(self, interrupt: Interrupt) -> None:
        self._interrupts.add(interrupt)
        self.journal.lease.listen(self._interrupt_if_cancelled)

    def _stop_listening(self, interrupt: Interrupt) -> None:
        self._interrupts.discard(interrupt)
        if not self._interrupts:
            self.journal.lease.on_signals = None

    def _interrupt_if_cancelled(self) -> None:
        if self.journal.is_being_cancelled:
            for interrupt in list(self._interrupts):
                interrupt.set()

    async def _wait_out_backoff(self) -> bool:
        """False if a signal came meanwhile, or the caller left."""
        while self._backoff > 0:
            await self.io.sleep(min(self._backoff, _BACKOFF_POLL_SECONDS))
            self._backoff = max(self._backoff - _BACKOFF_POLL_SECONDS, 0)
            await self.journal.renew(self.io)
            if self.journal.lease.signals or self.must_leave:
                return False
        return True

    def safe_cause(self) -> Exception | None:
        """The client's last exception, unless printing it would show a secret."""
        if self._cause is None or isinstance(self._cause, ModelError):
            return None
        printed = "".join(format_exception(self._cause))
        return self._cause if scrub(printed, self.facts.secrets()) == printed else None

    async def _dispatch(self) -> None:
        """Send off the queued calls, and record the first outcome."""
        if len(self._queued) == 1 and not self._in_group:
            outcome = await self._perform(self._queued.pop())
        else:
            self._group = self._group or self.io.group()
            while self._queued:
                # If no thread can be started, the call stays in doubt, which is the safe side.
                self._group.spawn(self._perform(self._queued.pop(0)))
                self._in_group += 1
            outcome = await self._group.next()
            self._in_group -= 1
        await self._record(self.io, self.journal, outcome)
        self._tries.pop(outcome.call_id, None)
        self.children.pop(outcome.call_id, None)
        if outcome.outage:  # The drive ends, but the results in flight could not be had again.
            self.has_failed = True
            await self._record_the_rest()
            if self._has_unsaved_result:
                await self._commit(release=False)
            raise outcome.outage

    async def _perform(self, effect: Dispatch) -> Outcome:
        state, tracer, call = self.state, self.tracer, self.state.calls[effect.call_id]
        if call.child and call.child.is_in_background:  # It is traced where it runs.
            tracer = None
        context = self.facts.context(state, call, call.arguments.shown)
        context.on_progress = partial(self._tell_progress, call, state.seq)
        with tracer.tool(state, context) if tracer else UNTRACED as span:
            if effect.reconciles:
                outcome = await self._reconcile(effect.tool, call, context)
            elif isinstance(effect.tool.execute, Delegate):
                outcome = await effect.tool.execute.drive(self, call)
            elif effect.delay and not await self._is_wanted_after(effect.delay):
                outcome = Outcome(call.id, [CallWithdrawn(call.id)])
            else:
                outcome = await self._run_tool(effect.tool, call, context)
            if tracer and outcome.changes and isinstance(last := outcome.changes[-1], CallFinished):
                span.record(last.result)
        return outcome

    async def _run_tool(self, tool: Tool, call: OpenCall, context: RuntimeContext) -> Outcome:
        assert tool.execute
        user_call = UserCall(tool.execute, (copy_json(call.arguments.shown), context), tool.timeout)
        self._tries[call.id], outside = (user_call, context), sys.exception()
        if tool.reconcile:
            from turnwheel.features.unknown_outcomes import remember_try

            remember_try(context.idempotency_key, user_call)
        if tool.read_only and iscoroutinefunction(tool.execute):
            user_call.interrupt = Interrupt()
            self._end_on_cancel(user_call.interrupt)
        try:
            output = await self.io.execute(user_call)
        except Exception as error:
            from turnwheel.features.unknown_outcomes import raised

            if user_call.interrupt and user_call.interrupt.is_set:
                cancelled = not_run(call, "the run was cancelled", "cancelled")
                return Outcome(call.id, [CallFinished(cancelled)])
            return Outcome(call.id, [raised(self.facts, tool, call, error, outside)])
        finally:
            if user_call.interrupt:
                self._stop_listening(user_call.interrupt)
        return Outcome(
            call.id, [returned(self.facts, call, output, self.journal.host.clock())], context
        )

    async def _reconcile(self, tool: Tool, call: OpenCall, context: RuntimeContext) -> Outcome:
        from turnwheel.features.unknown_outcomes import has_unfinished_try, unreconciled

        assert tool.reconcile
        # This is read first, because a try that ends during the check may be missed by it.
        is_still_running = has_unfinished_try(context.idempotency_key)
        arguments, failure = (copy_json(call.arguments.shown), context), None
        try:
            output = await self.io.execute(UserCall(tool.reconcile, arguments, tool.timeout))
            if output is not None:
                found = returned(self.facts, call, output, self.journal.clock())
                return Outcome(call.id, [found], context)
        except Exception as error:
            failure = error
        return Outcome(call.id, [unreconciled(self.facts, call, failure, is_still_running)])

    async def _is_wanted_after(self, seconds: float) -> bool:
        """Wait before another try. False if the run was cancelled, lost or left meanwhile."""
        await self.io.sleep(seconds)
        try:
            await self.journal.renew(self.io)
        except AgentError:  # The next commit meets the same trouble, and reports it.
            return False
        return not (self.must_leave or self.journal.is_being_cancelled)

    def _tell_progress(self, call: OpenCall, seq: int, text: str) -> None:
        if call.phase not in IN_FLIGHT:  # The try has timed out, and runs on unheard.
            return
        details = {**call_details(self.state, call.id, call.name), "text": text}
        self.journal.feed.add_progress(seq, details)
        if self.audience.is_listening:
            unsaved = event(self.state, self.journal.clock(), "tool.progress", dict(details))
            self.io.post(self.audience.tell(unsaved, self.facts.describe))

    async def _record(self, io: IO, journal: Journal, outcome: Outcome) -> None:
        context = outcome.context
        for change in outcome.changes:
            if isinstance(change, CallResult):
                self._has_unsaved_result = True
                if context and context.writes:
                    from turnwheel.features.context_edits import with_context_updates

                    updating = with_context_updates(journal.state, self.facts, change, context)
                    change = await resolve(io, updating)
            journal.record(change)

    async def _record_the_rest(self) -> None:
        """Wait for the calls that run side by side, and start no other."""
        while self._group and self._in_group:
            self._in_group -= 1
            await self._record(self.io, self.journal, await self._group.next())

    async def _abandon(self, error: BaseException) -> None:
        """After Ctrl-C, a cancelled task or a failure: save what is known, and free the lease."""
        self.has_failed = True
        if isinstance(error, GeneratorExit):
            # The garbage collector can end a drive anywhere, even while the store's lock is held.
            keeper().defer(partial(self._salvage, error))
            return
        try:
            if self._group:
                await self._group.abort()
        finally:
            await self.io.offload_shielded(partial(self._salvage, error))
        if isinstance(error, AgentError) and self._has_unsaved_result:
            error.result = result_of(self.state)

    def _salvage(self, error: BaseException) -> None:
        lease = self.journal.lease
        if isinstance(error, GeneratorExit) and isinstance(self.io, BlockingIO):
            with suppress(Exception):  # Its threads run on, where tasks end with the drive.
                finish(self._record_the_rest())
        lease.drop()
        with suppress(AgentError):
            if isinstance(error, StoreError | RunConflict | RunNotFound):
                # Nothing more can be saved, but the error will carry these results.
                self._record_returned(self.journal)
            else:
                self._save_the_rest(self.journal.rebuilt(), error)
        with suppress(AgentError):
            on_store(lease.store.release, lease.run_id, lease.token)

    def _save_the_rest(self, journal: Journal, error: BaseException) -> None:
        state = journal.state
        self._record_returned(journal)
        for effect in self._queued:
            if effect.call_id in state.calls and state.calls[effect.call_id].phase in IN_FLIGHT:
                journal.record(CallWithdrawn(effect.call_id))
        # An exit or a fault counts as a crash, so that a run which always causes one is stopped.
        if state.status in ACTIVE and not isinstance(error, SystemExit | Exception):
            journal.record(Suspended())
        finish(journal.release(BLOCKING))

    def _record_returned(self, journal: Journal) -> None:
        """Record what tools have returned that the loop had not taken."""
        for call_id, (user_call, context) in list(self._tries.items()):
            call = journal.state.calls.get(call_id)
            if user_call.returned and call and call.phase in IN_FLIGHT:
                change = returned(self.facts, call, user_call.returned[0], journal.clock())
                finish(self._record(BLOCKING, journal, Outcome(call_id, [change], context)))


async def _generated(io: IO, client: ModelClient, request: ModelRequest) -> tuple[Any]:
    return (await io.generate(client, request),)
