"""Changes to a run as a whole: it begins, changes hands, is spoken to, ends or is copied."""

from collections.abc import Sequence
from typing import Any

from attrs import Factory, define

from turnwheel.core.changes.base import Change
from turnwheel.core.state import CANCELLED, NO_OVERRIDES, OpenCall, Overrides, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import ForkOrigin, RunError


@define
class Created(Change):
    """The run is saved. `input` is left out when it is the message's text."""

    trigger = "create"

    agent_id: str
    nonce: str
    model: str
    max_steps: int
    message: Message
    input: Sequence[Any] = ()  # one value or none, because null is a valid input
    context: Any = None
    labels: dict[str, str] = Factory(dict)
    overrides: Overrides = NO_OVERRIDES
    parent_id: str | None = None
    live_tools: Sequence[str] | None = None
    whole_at: int = 0

    def apply(self, state: RunState) -> None:
        state.agent_id, state.nonce = self.agent_id, self.nonce
        state.model, state.max_steps = self.model, self.max_steps
        state.input = self.input[0] if self.input else self.message.content
        state.context, state.labels = self.context, self.labels
        state.overrides = self.overrides
        state.parent_id, state.live_tools = self.parent_id, self.live_tools
        state.whole_at, state.created_at_ms = self.whole_at, self.at
        state.messages.append(self.message)


@define
class Driven(Change):
    """A driver takes the run, with its definition's version and any new overrides."""

    trigger = "drive"

    model: str
    max_steps: int
    version: str | None = None
    overrides: Overrides | None = None
    own_deps: bool = False
    trace: str | None = None

    def apply(self, state: RunState) -> None:
        lost = [call for call in state.calls.values() if call.in_flight]
        in_sub_agents = lost and all(call.child for call in lost)  # which count their own
        state.crashes = state.crashes + 1 if state.owned and not in_sub_agents else 0
        state.let_go()
        if state.has_stopped:
            state.reopen()
        state.owned = True
        state.drives += 1
        state.retries = state.fallbacks = 0
        state.timed_to_ms = self.at
        state.model, state.max_steps, state.version = self.model, self.max_steps, self.version
        state.overrides |= self.overrides
        state.own_deps |= self.own_deps
        state.trace = self.trace or state.trace


@define
class Suspended(Change):
    """The driver lets go of a run that has work left."""

    trigger = "suspend"
    timed = True

    def apply(self, state: RunState) -> None:
        state.let_go()


@define
class Received(Change):
    """A user message arrives from `runs.send`."""

    trigger = "receive"

    message: Message
    key: str | None = None

    def apply(self, state: RunState) -> None:
        if state.has_output:
            state.turn_began_at_step = state.step_count
        if self.key:
            state.keys.add(self.key)
        state.say(self.message)


@define
class CancelHeard(Change):
    """A cancel arrives. Nothing more starts."""

    trigger = "cancel"

    def apply(self, state: RunState) -> None:
        state.cancelling = True


@define
class Stopped(Change):
    """A limit, a cancel or a failing hook ends the run. `results` close calls that never ran."""

    trigger = "stop"

    reason: str
    error: RunError | None = None
    results: Sequence[Message] = ()

    def apply(self, state: RunState) -> None:
        state.let_go()
        state.stop_reason, state.error = self.reason, self.error
        state.cancelling, state.crashes = False, 0
        if self.reason == CANCELLED:
            _abandon_turn(state, self.results)


@define
class FollowedUp(Change):
    """The next user turn begins. `results` close calls that never ran."""

    trigger = "follow_up"

    message: Message
    key: str | None = None
    results: Sequence[Message] = ()

    def apply(self, state: RunState) -> None:
        state.let_go()
        state.reopen()
        state.turn += 1
        state.turn_began_at_step = state.step_count
        if self.key:
            state.keys.add(self.key)
        _abandon_turn(state, self.results)
        state.say(self.message)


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
        state.nonce, state.forked_from, state.live_tools = self.nonce, self.origin, self.live_tools
        state.created_at_ms, state.parent_id, state.cancelling = self.at, None, False
        for call_id, open_call in state.calls.items():
            # A sub-agent begins afresh: its run belongs to the original.
            started = open_call.started and not open_call.child
            call = open_call.call if started else open_call.asked
            state.calls[call_id] = OpenCall(
                open_call.asked, open_call.position, call, started, idempotent=open_call.idempotent
            )
        self._edit_results(state)
        if self.message:
            state.turn_began_at_step = state.step_count
            state.say(self.message)
        state.pause_id = None
        if state.review:
            state.name_pause()

    def _edit_results(self, state: RunState) -> None:
        edits = {result.tool_call_id: result for result in self.results}
        state.messages = [edits.get(old.tool_call_id, old) for old in state.messages]
        for call_id in edits.keys() & state.calls.keys():
            state.close_call(edits[call_id])


@define
class Loaded(Change):
    """The run came from a file. Its unspent approvals may have been spent elsewhere, so they go."""

    trigger = "load"

    def apply(self, state: RunState) -> None:
        state.let_go()
        for open_call in state.calls.values():
            if question := open_call.approved:
                open_call.waits, open_call.call = (question,), question.call
                open_call.approved = open_call.decision = None
            if open_call.child and open_call.child.answers:
                open_call.child.answers = open_call.waits = ()


def _abandon_turn(state: RunState, results: Sequence[Message]) -> None:
    """Forget the questions and answers of a turn. Calls that may have run stay open."""
    state.review = state.pause_id = None
    for result in results:
        state.close_call(result)
    for open_call in state.calls.values():
        open_call.waits, open_call.approved = (), None
        if open_call.child:
            open_call.child.answers = ()
    state.deliver()
