"""Changes to a run as a whole: it begins, changes hands, is spoken to, ends or is copied."""

from collections.abc import Sequence
from typing import Any

from attrs import Factory, define, evolve

from turnwheel.core.changes.base import Change
from turnwheel.core.context_edits import ContextEdit, apply_edits
from turnwheel.core.machine import Phase
from turnwheel.core.state.calls import Arguments
from turnwheel.core.state.run import NO_OVERRIDES, Origin, Overrides, RunState
from turnwheel.core.state.stops import Stop
from turnwheel.records.model import Message
from turnwheel.records.runs import ForkOrigin


@define
class Created(Change):
    """The run is saved. `input` is left out when it is the message's text.

    `history` is a conversation that came before the run.
    """

    trigger = "create"

    agent_id: str
    nonce: str
    model: str
    max_steps: int
    message: Message
    input: Sequence[Any] = ()  # This holds one value or none, because null is a valid input.
    context: Any = None
    labels: dict[str, str] = Factory(dict)
    overrides: Overrides = NO_OVERRIDES
    parent_id: str | None = None
    live_tools: Sequence[str] | None = None
    copied_through: int = 0
    history: Sequence[Message] = ()
    start_at_ms: int | None = None
    checks_input: bool = False

    def apply(self, state: RunState) -> None:
        state.origin = Origin(
            self.agent_id,
            self.nonce,
            self.at,
            self.input[0] if self.input else self.message.content,
            self.labels,
            self.parent_id,
            live_tools=self.live_tools,
            copied_through=self.copied_through,
        )
        driving, conversation = state.driving, state.conversation
        driving.model, driving.max_steps = self.model, self.max_steps
        driving.overrides, driving.start_at_ms = self.overrides, self.start_at_ms
        driving.checks_input, state.context = self.checks_input, self.context
        for message in self.history:
            conversation.add(message)
            for call in message.tool_calls:
                conversation.call_ids.add(call.id)
        conversation.begin_turn()
        conversation.add(self.message)


@define
class Driven(Change):
    """A driver takes the run, with its definition's version and any new overrides or context."""

    trigger = "drive"

    model: str
    max_steps: int
    version: str | None = None
    overrides: Overrides | None = None
    own_deps: bool = False
    trace: str | None = None
    edits: Sequence[ContextEdit] = ()
    checks_input: bool = False

    def apply(self, state: RunState) -> None:
        driving, attempts, lost = state.driving, state.request.attempts, state.calls_in_flight
        # A sub-agent counts the crashes that happen within it, so its parent does not.
        was_in_sub_agents = lost and all(call.child for call in lost)
        driving.crashes = driving.crashes + 1 if driving.is_owned and not was_in_sub_agents else 0
        state.let_go()
        if state.has_stopped:
            state.reopen()
        attempts.retries = attempts.fallbacks = 0
        driving.is_owned, driving.start_at_ms, driving.counted_to_ms = True, None, self.at
        driving.drives += 1
        driving.model, driving.max_steps, driving.version = self.model, self.max_steps, self.version
        # A sub-agent has no overrides of its own, and gets its parent's afresh at each drive.
        kept = NO_OVERRIDES if state.origin.parent_id else driving.overrides
        driving.overrides = kept | self.overrides
        driving.checks_input = self.checks_input
        driving.has_own_deps |= self.own_deps
        driving.trace = self.trace or driving.trace
        state.context = apply_edits(state.context, self.edits)


@define
class Suspended(Change):
    """The driver lets go of a run that has work left."""

    trigger = "suspend"
    ends_active_time = True

    def apply(self, state: RunState) -> None:
        state.let_go()


@define
class Received(Change):
    """A user message arrives from `runs.send`. After a final answer, it begins a turn."""

    trigger = "receive"

    message: Message
    key: str | None = None
    edits: Sequence[ContextEdit] = ()

    def apply(self, state: RunState) -> None:
        conversation = state.conversation
        state.context = apply_edits(state.context, self.edits)
        state.has_next_turn = state.is_cancelling
        if state.has_output:
            conversation.begin_turn()
            state.request.invalid_outputs = 0
        if self.key:
            conversation.keys.add(self.key)
        state.add_user_message(self.message)


@define
class CancelReceived(Change):
    """A cancel arrives. Nothing more starts, not even for a message that came before it."""

    trigger = "cancel"

    def apply(self, state: RunState) -> None:
        state.is_cancelling, state.has_next_turn = True, False


@define
class Stopped(Change):
    """A limit, a cancel or a failure ends the run. `results` close calls that never ran.

    With `next_turn`, a cancel ends only the turn, and a message that came after it begins the next.
    """

    trigger = "stop"

    stop: Stop
    results: Sequence[Message] = ()
    next_turn: bool = False

    def apply(self, state: RunState) -> None:
        was_owned = state.driving.is_owned
        state.let_go()
        state.stop, state.is_cancelling, state.has_next_turn = self.stop, False, False
        state.driving.crashes, state.driving.start_at_ms = 0, None
        for call in state.calls.values():
            if call.child:
                call.child.outage = None
        if self.next_turn:
            state.reopen()
            state.driving.is_owned = was_owned
            state.conversation.begin_turn()
        if self.stop.kind == "cancelled":
            _abandon_turn(state, self.results)


@define
class FollowedUp(Change):
    """The next user turn begins. `results` close calls that never ran.

    The messages at the indexes `refused` are sent without their attachments from now on.
    `is_sent` says that the message came by `runs.send`.
    """

    trigger = "follow_up"

    message: Message
    key: str | None = None
    results: Sequence[Message] = ()
    edits: Sequence[ContextEdit] = ()
    refused: Sequence[int] = ()
    is_sent: bool = False

    def apply(self, state: RunState) -> None:
        conversation = state.conversation
        conversation.refused.update(self.refused)
        state.context = apply_edits(state.context, self.edits)
        state.let_go()
        state.reopen()
        state.request.attempts.retries = state.request.attempts.fallbacks = 0
        conversation.begin_turn()
        conversation.turn.number += not self.is_sent
        if self.key:
            conversation.keys.add(self.key)
        _abandon_turn(state, self.results)
        state.add_user_message(self.message)


@define
class Forked(Change):
    """The history up to here was copied from `origin`. `results` replace or supply tool results."""

    trigger = "fork"

    origin: ForkOrigin
    nonce: str
    live_tools: Sequence[str] = ()
    results: Sequence[Message] = ()
    message: Message | None = None

    def apply(self, state: RunState) -> None:
        state.let_go()
        state.reopen()
        state.origin = evolve(
            state.origin,
            nonce=self.nonce,
            created_at_ms=self.at,
            parent_id=None,
            forked_from=self.origin,
            live_tools=self.live_tools,
            inherited=state.spending,
        )
        state.is_cancelling = state.has_next_turn = False
        state.driving.start_at_ms = None
        self._inherit_calls(state)
        self._replace_results(state)
        if self.message:
            state.conversation.begin_turn()
            state.add_user_message(self.message)
        state.deliver_waiting_messages()
        state.pause_id = None
        if state.is_waiting:
            state.name_pause()

    @staticmethod
    def _inherit_calls(state: RunState) -> None:
        """A fork has no approvals, and its sub-agents begin afresh."""
        for call in state.calls.values():
            if call.phase is Phase.SLEEPING:
                continue
            call.child = call.decision = None
            if call.doubt:
                call.doubt = evolve(call.doubt, is_inherited=True)
            else:
                call.arguments, call.tries = Arguments(call.asked, call.asked), 0
            call.reset()

    def _replace_results(self, state: RunState) -> None:
        results = {result.tool_call_id: result for result in self.results}
        conversation = state.conversation
        conversation.messages = [results.get(m.tool_call_id, m) for m in conversation.messages]
        for call_id in results.keys() & state.calls.keys():
            state.close_call(results[call_id])


@define
class Loaded(Change):
    """The run came from a file. Its unspent approvals may have been spent elsewhere, so they go.

    An external call spent its approval when it asked for its output. Format 1 `asks_again` there.
    """

    trigger = "load"

    asks_again: bool = False

    def apply(self, state: RunState) -> None:
        state.let_go()
        for call in state.calls.values():
            is_spent = call.phase is Phase.AWAITING_OUTPUT and not self.asks_again
            if (approval := call.approval) and not is_spent:
                call.arguments, call.decision = approval.arguments, None
                call.ask(approval.question)
            if call.child and call.child.answers:
                call.child.answers = call.questions = ()


def _abandon_turn(state: RunState, results: Sequence[Message]) -> None:
    """Forget the questions and answers of a turn. Calls that may have run stay open."""
    state.review = state.pause_id = None
    for result in results:
        state.close_call(result)
    for call in state.calls.values():
        call.is_abandoned = True
        call.reset()
    state.deliver_waiting_messages()
