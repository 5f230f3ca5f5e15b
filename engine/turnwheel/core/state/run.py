"""Everything that the core knows about a run."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from operator import attrgetter
from typing import Any

from attrs import Factory, define, evolve, frozen

from turnwheel.core.machine import RUN_TABLE
from turnwheel.core.state.attachments import Attachments
from turnwheel.core.state.calls import IN_FLIGHT, UNDECIDED, OpenCall
from turnwheel.core.state.conversation import Conversation
from turnwheel.core.state.requests import Request
from turnwheel.core.state.spending import Spending
from turnwheel.core.state.stops import Stop
from turnwheel.records.budget import Budget
from turnwheel.records.model import Message
from turnwheel.records.runs import (
    ACTIVE,
    COMPLETED,
    PAUSED,
    ForkOrigin,
    HumanReviewRequest,
    PendingToolCall,
    RunStatus,
)


@frozen
class Overrides:
    """What one run sets in place of its definition."""

    model: str | None = None
    max_steps: int | None = None
    budget: Budget | None = None

    def __or__(self, newer: Overrides | None) -> Overrides:
        if newer is None:
            return self
        return Overrides(
            newer.model or self.model,
            newer.max_steps or self.max_steps,
            self.budget | newer.budget if self.budget else newer.budget,
        )


NO_OVERRIDES = Overrides()
_questions_of = attrgetter("questions")


@define
class Origin:
    """Where a run came from. Only a fork changes it."""

    agent_id: str = ""
    nonce: str = ""  # This tells the run from any other that has had its id.
    created_at_ms: int = 0
    input: Any = None
    labels: dict[str, str] = Factory(dict)
    parent_id: str | None = None
    forked_from: ForkOrigin | None = None
    live_tools: Sequence[str] | None = None  # In a fork, these may run without its question.
    inherited: Spending | None = None  # A fork's origin paid for this.
    copied_through: int = 0  # A copied history is unusable until it reaches this snapshot.


@define
class Driving:
    """What the run's drivers brought to it, and how they fared."""

    model: str = ""
    max_steps: int = 0
    version: str | None = None
    overrides: Overrides = NO_OVERRIDES
    has_own_deps: bool = False
    checks_input: bool = False  # The latest definition has a `check_input`.
    trace: str | None = None
    start_at_ms: int | None = None
    drives: int = 0
    is_owned: bool = False  # A driver began, and has not let go.
    crashes: int = 0  # This many owners in a row were lost with no progress between them.
    active_ms: int = 0
    counted_to_ms: int = 0


@frozen
class Review:
    """A reply that waits for a person. One that `is_invalid` goes back to the model either way."""

    request: HumanReviewRequest
    due_at_ms: int | None = None
    is_invalid: bool = False


@define
class Checkpointed:
    """How much of each kind the latest checkpoint covers, and the snapshots' bytes since."""

    seq: int = -1
    messages: int = 0
    steps: int = 0
    call_ids: int = 0
    keys: int = 0
    attachments: int = 0
    attachment_bytes: int = 0
    head_bytes: int = 0
    bytes_since: int = 0


@define(eq=False)
class RunState:
    """A run after snapshot `seq`. The properties that `machine.toml` names are its guards."""

    id: str
    seq: int = -1
    status: RunStatus = RUN_TABLE.initial
    updated_at_ms: int = 0
    origin: Origin = Factory(Origin)
    driving: Driving = Factory(Driving)
    conversation: Conversation = Factory(Conversation)
    request: Request = Factory(Request)
    spending: Spending = Factory(Spending)
    context: Any = None
    calls: dict[str, OpenCall] = Factory(dict)
    review: Review | None = None
    pause_id: str | None = None
    has_output: bool = False
    output: Any = None
    is_cancelling: bool = False
    has_next_turn: bool = False  # A message came after the cancel that is under way.
    stop: Stop | None = None
    # These two concern how the run is stored, so no change writes to them.
    attachments: Attachments = Factory(Attachments)
    checkpointed: Checkpointed | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop is not None

    @property
    def has_open_calls(self) -> bool:
        return len(self.calls) > 0

    @property
    def is_waiting(self) -> bool:
        return self.review is not None or any(map(_questions_of, self.calls.values()))

    @property
    def is_cancelled(self) -> bool:
        return self.stop is not None and self.stop.kind == "cancelled"

    @property
    def can_be_cancelled(self) -> bool:
        return self.status is not COMPLETED and not self.is_cancelled

    @property
    def questions(self) -> list[PendingToolCall]:
        return [question for call in self.calls.values() for question in call.questions]

    @property
    def calls_in_flight(self) -> list[OpenCall]:
        return [call for call in self.calls.values() if call.phase in IN_FLIGHT]

    @property
    def has_work(self) -> bool:
        """Whether the run can go on without waiting for an answer or for a time."""
        if self.is_cancelling:
            return True
        if self.status is PAUSED:
            return not self.review and any(c.phase in UNDECIDED for c in self.calls.values())
        return self.status in ACTIVE and self.driving.start_at_ms is None

    @property
    def due_at_ms(self) -> int | None:
        """When the earliest timer, deadline or later start comes."""
        if self.status is not PAUSED:
            return self.driving.start_at_ms
        waits = [self.review] if self.review else self.questions
        return min((wait.due_at_ms for wait in waits if wait.due_at_ms is not None), default=None)

    def is_due(self, now_ms: int) -> bool:
        return self.has_work or (self.due_at_ms is not None and self.due_at_ms <= now_ms)

    def with_context(self, keys: dict[str, Any] | None) -> RunState:
        """The run as it will be once a request has set these keys. It is only for reading."""
        return evolve(self, context={**(self.context or {}), **keys}) if keys else self

    def child_id(self, call_id: str) -> str:
        digest = sha256(f"{self.origin.nonce}/{self.id}/{call_id}".encode()).hexdigest()
        return f"sub_{digest[:32]}"

    def add_user_message(self, message: Message) -> None:
        self.conversation.waiting.append(message)
        self.deliver_waiting_messages()

    def deliver_waiting_messages(self) -> None:
        """A message joins the conversation once no result or review must come before it."""
        conversation = self.conversation
        if conversation.waiting and not (self.calls or self.review or self.is_cancelling):
            for message in conversation.waiting:
                conversation.add(message)
            conversation.waiting.clear()
            self.has_output = False

    def close_call(self, result: Message) -> None:
        call = self.calls.pop(result.tool_call_id or "")
        call.move("close")
        self.conversation.add_result(result, call.position)
        self.deliver_waiting_messages()

    def end_review(self, is_accepted: bool) -> None:
        """A draft is shown to the user only once it has been accepted."""
        if self.review and is_accepted and not self.review.is_invalid:
            # A fork may have supplied results, which stand after the draft.
            messages, at = self.conversation.messages, self.conversation.open_reply_index
            messages[at] = evolve(messages[at], hidden=False)
        if self.review:
            self.review = self.pause_id = None

    def name_pause(self) -> None:
        self.pause_id = self.pause_id or f"pause_{self.seq}_{self.origin.nonce[:8]}"

    def let_go(self) -> None:
        """The owner is gone, so nobody waits for the calls in flight."""
        self.driving.is_owned = False
        for call in self.calls_in_flight:
            call.lose()

    def reopen(self) -> None:
        self.stop, self.request.invalid_outputs = None, 0
