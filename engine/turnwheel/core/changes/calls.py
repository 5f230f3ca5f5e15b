"""Changes to the calls of one turn, and to the pause that waits on them."""

from collections.abc import Sequence
from typing import Any

from attrs import Factory, define, evolve

from turnwheel.core.changes.base import Change
from turnwheel.core.state import Answers, Child, Mark, RunState, awaiting_output
from turnwheel.records.model import Message, UsageSummary
from turnwheel.records.runs import PendingToolCall, ToolDecision


@define
class CallStarted(Change):
    """A call is about to be dispatched. This spends its approval."""

    trigger = "start_call"
    timed = True

    call_id: str
    idempotent: bool = False
    child: bool = False

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        if call.started or call.approved:
            call.before_start = Mark(call.started, call.idempotent, call.approved)
        call.started = call.in_flight = True
        call.idempotent, call.approved = self.idempotent, None
        if self.child and not call.child:
            call.child = Child()


@define
class CallWithdrawn(Change):
    """The owner marked a call as started, then stopped before dispatching it."""

    trigger = "withdraw_call"

    call_id: str

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        call.started, call.idempotent, call.approved = call.before_start
        call.in_flight = False


@define
class CallHeld(Change):
    """A call needs an approval or an output, or its outcome is unknown."""

    trigger = "hold_call"
    timed = True

    pending: PendingToolCall

    def apply(self, state: RunState) -> None:
        call = state.calls[self.pending.call.id]
        call.waits, call.in_flight, call.approved = (self.pending,), False, None
        if call.started or call.decision:
            state.pause_id = None  # the first answer, sent again, must not fit this question


@define
class ChildReported(Change):
    """A sub-agent came back: what it has used in all, and what it waits for, if anything."""

    trigger = "report_child"
    timed = True

    call_id: str
    usage: UsageSummary
    pending: Sequence[PendingToolCall] = ()
    pause_id: str | None = None

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        before = call.child or Child()
        new, old = self.usage, before.usage
        if new != old:
            spent = UsageSummary(
                new.input_tokens - old.input_tokens,
                new.output_tokens - old.output_tokens,
                new.cached_tokens - old.cached_tokens,
                new.total_tokens - old.total_tokens,
                None if new.cost is None else new.cost - (old.cost or 0),
            )
            state.spend(spent, "a sub-agent")
            state.steps[-1] = evolve(state.steps[-1], usage=state.steps[-1].usage + spent)
        if self.pending and self.pause_id != before.pause_id:
            state.pause_id = None
        call.child = Child(new, self.pause_id)
        call.waits, call.in_flight = self.pending, False


@define
class CallRefused(Change):
    """A call will not run, and the model is told why."""

    trigger = "refuse_call"

    result: Message

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)


@define
class CallFinished(Change):
    """A tool returned or raised. `context` holds the keys that it set."""

    trigger = "finish_call"
    timed = True

    result: Message
    context: dict[str, Any] | None = None
    traceback: str | None = None

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)
        state.crashes = 0
        if self.context:
            state.context = {**(state.context or {}), **self.context}


@define
class Paused(Change):
    """Every open call waits for an answer."""

    trigger = "pause"

    def apply(self, state: RunState) -> None:
        state.name_pause()


@define
class Answered(Change):
    """A person or the application answered some or all of a pause.

    `results` close the calls that were rejected, given an output or overtaken by a review.
    `forwarded` holds, by the parent's call, the answers that are meant for a sub-agent, and
    `settled` their ids as the parent showed them.
    """

    trigger = "answer"

    approvals: Sequence[ToolDecision] = ()
    rejections: Sequence[ToolDecision] = ()
    results: Sequence[Message] = ()
    message: Message | None = None
    forwarded: dict[str, Answers] = Factory(dict)
    settled: Sequence[str] = ()
    key: str | None = None

    def apply(self, state: RunState) -> None:
        if state.review:
            state.review = state.pause_id = None
        for decision in self.approvals:
            self._approve(state, decision)
        for call_id, answers in self.forwarded.items():
            call = state.calls[call_id]
            assert call.child
            call.child.answers += (answers,)
            call.waits = tuple(p for p in call.waits if p.call.id not in self.settled)
        for result in self.results:
            state.close_call(result)
        if self.message:
            state.last_human_input = self.message.content
            state.say(self.message)
        if self.key:
            state.keys.add(self.key)
        state.deliver()

    @staticmethod
    def _approve(state: RunState, decision: ToolDecision) -> None:
        call = state.calls[decision.tool_call_id]
        (call.approved,), call.waits, call.decision = call.waits, (), decision
        if decision.input is not None:
            call.call = evolve(call.call, input=decision.input)
        if call.approved.needs_output:
            call.waits = (awaiting_output(call.call),)


@define
class Proceeded(Change):
    """The answered calls of a pause go ahead while the rest still wait."""

    trigger = "proceed"
