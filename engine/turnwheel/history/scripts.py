"""A recorded run as the script for a rerun: what users said, and how each call came out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import Factory, define

from turnwheel.features.compaction import READ_RESULT
from turnwheel.features.forks import Forked
from turnwheel.features.sub_agents import ChildReported
from turnwheel.features.timers import CallSlept, Woken
from turnwheel.kernel.changes import (
    Answered,
    CallFinished,
    CallHeld,
    CallRefused,
    CallStarted,
    Change,
    Created,
    Driven,
    FollowedUp,
    Received,
    Replied,
    Requested,
    Stopped,
)
from turnwheel.kernel.codec import follow
from turnwheel.kernel.state import ContextEdit, RunState, Spending
from turnwheel.records.model import Message
from turnwheel.records.runs import COMPLETED, FINISHED, ToolDecision


@define
class Turn:
    """A user's message, and the keys of the context that were set with it.

    `after_steps` is set if it was sent while the run was at work, that many steps after the
    message before it. `reviews` has what ended each review: an answer, or its deadline.
    `cancelled_after` is set if a cancel ended the turn, that many steps after this message.
    """

    message: Message
    first_step: int
    after_steps: int | None = None
    context: dict[str, Any] = Factory(dict)
    reviews: list[Answered | Woken] = Factory(list)
    cancelled_after: int | None = None

    def is_cancelled_by(self, steps: int) -> bool:
        return self.cancelled_after is not None and steps >= self.cancelled_after


@define
class Call:
    """`inputs` are the arguments as the model gave them, and with their defaults.

    `context` has the keys that the call set, and `was_refused` says that it never reached a tool.
    """

    id: str
    name: str
    turn: int
    inputs: list[Any]
    approval: ToolDecision | None = None
    rejection: ToolDecision | None = None
    was_asked: bool = False
    was_refused: bool = False
    result: Message | None = None
    context: dict[str, Any] = Factory(dict)

    def has_arguments_of(self, other: Call) -> bool:
        return any(input in other.inputs for input in self.inputs)


class Script:
    """`state` is the run as far as it has been read. `spending` leaves out its sub-agents."""

    def __init__(self, run_id: str, snapshots: Sequence[bytes] = ()) -> None:
        self.state = RunState(run_id)
        self.created: Created
        self.turns: list[Turn] = []
        self.calls: dict[str, Call] = {}
        self.answers: list[Any] = []
        self.spending = Spending()
        self.read_on(snapshots)

    def read_on(self, snapshots: Sequence[bytes]) -> None:
        state = self.state
        spent, status, review = state.spending, state.status, state.review
        for change in follow(state, snapshots):
            if review and isinstance(change, Answered | Woken):
                self.turns[-1].reviews.append(change)
            self._take_message(change, was_finished=status in FINISHED)
            self._take_calls(change)
            if not isinstance(change, ChildReported):
                self.spending += state.spending - spent
            if state.status is COMPLETED and status is not COMPLETED:
                self.answers.append(state.output)
            spent, status, review = state.spending, state.status, state.review

    def _take_message(self, change: Change, was_finished: bool) -> None:
        step = self.state.conversation.step_count
        match change:
            case Created():
                self.created = change
                self.turns.append(Turn(change.message, step))
            case FollowedUp() | Received() | Forked() if change.message:
                is_next_turn = was_finished or isinstance(change, FollowedUp)
                after_steps = None if is_next_turn else step - self.turns[-1].first_step
                self.turns.append(Turn(change.message, step, after_steps))
                self.turns[-1].context |= self._keys_set_by(getattr(change, "edits", ()))
            case Stopped() if change.stop.kind == "cancelled" and not change.next_turn:
                self.turns[-1].cancelled_after = step - self.turns[-1].first_step
            case Requested():  # A fork may go on with a turn that was cancelled.
                self.turns[-1].cancelled_after = None
            case Driven():
                self.turns[-1].context |= self._keys_set_by(change.edits)

    def _take_calls(self, change: Change) -> None:
        calls = self.calls
        match change:
            case Replied() if not change.error:
                for asked in change.response.message.tool_calls:
                    calls[asked.id] = Call(asked.id, asked.name, len(self.turns) - 1, [asked.input])
                    if asked.name == READ_RESULT.id:
                        calls[asked.id].inputs.append(self._without_call_id(asked.input))
            case CallHeld():
                call = calls[change.pending.call.id]
                call.was_asked |= change.pending.kind == "approval"
                call.inputs += [] if call.approval else [change.pending.call.input]
            case CallStarted() if change.input and not calls[change.call_id].approval:
                calls[change.call_id].inputs.append(change.input)
            case CallRefused():
                calls[change.result.tool_call_id or ""].was_refused = True
            case CallFinished() | CallSlept():
                call = calls[change.result.tool_call_id or ""]
                call.context = self._keys_set_by(change.edits)
                if isinstance(change, CallFinished):  # A sleep has none until it ends.
                    call.result = change.result
            case Answered():
                for decision in change.approvals:
                    calls[decision.tool_call_id].approval = decision
                for decision in change.rejections:
                    calls[decision.tool_call_id].rejection = decision
        for result in getattr(change, "results", ()):
            if result.tool_call_id in calls:
                calls[result.tool_call_id].result = result

    def _without_call_id(self, input: Any) -> Any:
        """A model makes up new ids each time, so a clipped result is known by its call's place."""
        ids = [*self.calls]
        if isinstance(input, dict) and input.get("tool_call_id") in ids:
            return {**input, "tool_call_id": ids.index(input["tool_call_id"])}
        return input

    def _keys_set_by(self, edits: Sequence[ContextEdit]) -> dict[str, Any]:
        return {edit.path[0]: self.state.context[edit.path[0]] for edit in edits}
