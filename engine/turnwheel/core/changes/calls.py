"""Changes to one call."""

from collections.abc import Sequence
from typing import Any

from attrs import define, evolve

from turnwheel.core.changes.base import Change
from turnwheel.core.context_edits import ContextEdit, apply_edits
from turnwheel.core.state.calls import Arguments, Child, OpenCall, Promise
from turnwheel.core.state.run import RunState
from turnwheel.core.state.spending import Spending
from turnwheel.records.model import Message
from turnwheel.records.runs import PendingToolCall, RunError


def _make_final(call: OpenCall, input: Any) -> None:
    call.arguments = Arguments(call.arguments.given, input, True, call.arguments.is_edited)


@define
class CallStarted(Change):
    """A call is about to be dispatched. `input` is set if its final arguments are not those shown.

    Format 1 stored arguments `raw`: before their defaults and validators.
    """

    trigger = "start_call"
    ends_active_time = True

    call_id: str
    idempotent: bool = False
    child: bool = False
    read_only: bool = False
    input: dict[str, Any] | None = None
    raw: bool = False

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        if not self.raw:
            _make_final(call, call.arguments.shown if self.input is None else self.input)
        if self.child and not call.child:
            call.child = Child()
        call.start(Promise.of(self.read_only, self.idempotent))
        state.conversation.turn.tools.add(call.name)


@define
class CallWithdrawn(Change):
    """The owner marked a call as started, then stopped before dispatching it."""

    trigger = "withdraw_call"

    call_id: str

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].withdraw()


@define
class CallLost(Change):
    """A try ended with no known outcome, as when it timed out or its connection dropped."""

    trigger = "lose_call"
    ends_active_time = True

    call_id: str
    reason: str
    traceback: str | None = None

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].lose(self.reason)


@define
class ReconcileStarted(Change):
    """The tool's `reconcile` function is about to be asked what became of a call."""

    trigger = "reconcile_call"
    ends_active_time = True

    call_id: str

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].move("reconcile")


@define
class CallRuledOut(Change):
    """`reconcile` found that the call did not run, and cannot any more."""

    trigger = "rule_out_call"
    ends_active_time = True

    call_id: str

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        call.doubt = None
        call.move("rule_out")


@define
class CallHeld(Change):
    """A call needs an approval or an output, or a person must say whether it ran.

    With `final`, the question shows the call's final arguments.
    """

    trigger = "hold_call"
    ends_active_time = True

    pending: PendingToolCall
    final: bool = False
    expires_after: float | None = None

    def apply(self, state: RunState) -> None:
        call = state.calls[self.pending.call.id]
        if self.final:
            _make_final(call, self.pending.call.input)
        if call.tries or call.decision:
            state.pause_id = None  # The first answer, sent again, must not fit this question.
        call.ask(evolve(self.pending, due_at_ms=self.later(self.expires_after)))
        state.conversation.turn.tools.add(call.name)


@define
class ChildReported(Change):
    """A sub-agent came back: what it has used in all, and what it waits for, if anything.

    `outage` is a failure of its model, or of its start, that a later try may get past.
    """

    trigger = "report_child"
    ends_active_time = True

    call_id: str
    spending: Spending
    pending: Sequence[PendingToolCall] = ()
    pause_id: str | None = None
    outage: RunError | None = None

    def apply(self, state: RunState) -> None:
        call, conversation = state.calls[self.call_id], state.conversation
        before = call.child or Child()
        spent, step = self.spending - before.spending, conversation.steps[-1]
        state.spending += spent
        conversation.put_step(evolve(step, usage=step.usage + spent.usage))
        if self.pending and self.pause_id != before.pause_id:
            state.pause_id = None
        # A child that could not start has not taken its answers. None of them can land twice.
        answers = before.answers if self.outage else ()
        call.child = Child(self.spending, self.pause_id, answers, self.outage)
        if self.pending and self.pending[0].call.id == call.id:
            call.ask(self.pending[0])
        else:
            call.questions, call.approval = self.pending, None
            call.move("report")


@define
class CallRefused(Change):
    """A call will not run, and the model is told why."""

    trigger = "refuse_call"

    result: Message

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)


@define
class CallFinished(Change):
    """A tool returned or raised. `edits` are what it changed in the context."""

    trigger = "finish_call"
    ends_active_time = True

    result: Message
    edits: Sequence[ContextEdit] = ()
    traceback: str | None = None

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)
        state.driving.crashes = 0
        state.context = apply_edits(state.context, self.edits)


@define
class CallSlept(Change):
    """A tool returned `Sleep`. Its `result` is held back until `until_ms`."""

    trigger = "sleep_call"
    ends_active_time = True

    result: Message
    until_ms: int
    reason: str
    edits: Sequence[ContextEdit] = ()

    def apply(self, state: RunState) -> None:
        call = state.calls[self.result.tool_call_id or ""]
        call.doubt, call.held_result = None, self.result
        call.ask(PendingToolCall(call.call, "timer", self.reason, due_at_ms=self.until_ms))
        state.driving.crashes, state.pause_id = 0, None
        state.context = apply_edits(state.context, self.edits)
