"""A run in memory: the sum of its snapshots. Only changes write to it."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from attrs import Factory, define, frozen

from turnwheel.core.machine import INITIAL
from turnwheel.definition.contexts import Prefix
from turnwheel.records.budget import Budget
from turnwheel.records.model import (
    DEFAULT_SETTINGS,
    NO_USAGE,
    Message,
    ModelRequest,
    ModelSettings,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel.records.runs import (
    ACTIVE,
    COMPLETED,
    PAUSED,
    ForkOrigin,
    HumanPause,
    HumanReviewRequest,
    PauseKind,
    PendingToolCall,
    RunError,
    RunRecord,
    RunResult,
    RunStatus,
    RunStep,
    ToolDecision,
    ToolOutput,
)
from turnwheel.records.storage import RunSummary
from turnwheel.records.values import copy_json

CANCELLED = "cancelled"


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


@frozen
class Answers:
    """Answers given together. `key` marks a set that a parent passes on, so that it lands once."""

    approvals: Sequence[ToolDecision] = ()
    rejections: Sequence[ToolDecision] = ()
    tool_outputs: Sequence[ToolOutput] = ()
    human_input: str | None = None
    accept: bool = False
    pause_id: str | None = None
    key: str | None = None

    def __bool__(self) -> bool:
        return bool(self.approvals or self.rejections or self.tool_outputs) or self.for_review

    @property
    def for_review(self) -> bool:
        return self.accept or self.human_input is not None


@frozen
class Setup:
    """The parts of a model request other than its messages. An empty schema means free text."""

    model: str = ""
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    settings: ModelSettings = DEFAULT_SETTINGS
    output_schema: dict[str, Any] = Factory(dict)


@define
class Child:
    """What a parent knows of the sub-agent run behind one of its calls."""

    usage: UsageSummary = NO_USAGE
    pause_id: str | None = None
    answers: tuple[Answers, ...] = ()


class Mark(NamedTuple):
    """What marking a call as started overwrites, in case it is withdrawn."""

    started: bool
    idempotent: bool
    approved: PendingToolCall | None


_UNMARKED = Mark(False, False, None)


@define
class OpenCall:
    """A call with no result yet."""

    asked: ToolCall
    position: int
    call: ToolCall  # as it runs, after any edit
    started: bool = False  # a try is on record, so the effect may have happened
    in_flight: bool = False  # and the present owner is waiting for it
    idempotent: bool = False  # as the tool was declared for that try
    waits: Sequence[PendingToolCall] = ()
    approved: PendingToolCall | None = None  # the question that an unspent approval answered
    decision: ToolDecision | None = None
    before_start: Mark = _UNMARKED
    child: Child | None = None

    @property
    def is_ready(self) -> bool:
        if self.in_flight:
            return False
        return not self.waits or bool(self.child and self.child.answers)


def awaiting_output(call: ToolCall) -> PendingToolCall:
    return PendingToolCall(call, "external_output", "Tool output must be supplied externally")


NO_OVERRIDES = Overrides()
_NO_SETUP = Setup()


@define(eq=False)
class RunState:
    """Everything that the core knows about a run."""

    id: str
    seq: int = -1
    status: RunStatus = INITIAL
    agent_id: str = ""
    nonce: str = ""  # tells this run from any other that has had its id
    input: Any = None
    context: Any = None
    labels: dict[str, str] = Factory(dict)
    own_deps: bool = False
    parent_id: str | None = None
    forked_from: ForkOrigin | None = None
    live_tools: Sequence[str] | None = None  # in a fork, the only tools that may run unasked
    whole_at: int = 0  # a copied history is unusable until it reaches this snapshot
    stored_bytes: int = 0
    created_at_ms: int = 0
    updated_at_ms: int = 0

    model: str = ""
    max_steps: int = 0
    version: str | None = None
    overrides: Overrides = NO_OVERRIDES
    trace: str | None = None
    drives: int = 0
    owned: bool = False  # a driver began, and has not let go
    crashes: int = 0  # owners lost in a row with no progress between
    active_ms: int = 0
    timed_to_ms: int = 0

    messages: list[Message] = Factory(list)
    held_messages: list[Message] = Factory(list)
    steps: list[RunStep] = Factory(list)
    step_count: int = 0
    turn: int = 0
    turn_began_at_step: int = 0
    usage: UsageSummary = NO_USAGE
    unpriced: dict[str, UsageSummary] = Factory(dict)  # by model
    known_cost: float = 0.0
    call_ids: set[str] = Factory(set)
    keys: set[str] = Factory(set)

    setup: Setup = _NO_SETUP
    view: list[Message] | None = None  # what the model sees, if a hook shaped it
    # Message count, step count, usage and context when the latest request was made.
    at_request: tuple[int, int, UsageSummary, Any] = (0, 0, NO_USAGE, None)
    failed_attempts: int = 0
    retries: int = 0
    fallbacks: int = 0
    invalid_outputs: int = 0

    calls: dict[str, OpenCall] = Factory(dict)
    closed_positions: list[int] = Factory(list)
    review: HumanReviewRequest | None = None
    last_human_input: str | None = None
    pause_id: str | None = None

    has_output: bool = False
    output: Any = None
    cancelling: bool = False
    stop_reason: str | None = None
    error: RunError | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop_reason is not None

    @property
    def has_open_calls(self) -> bool:
        return len(self.calls) > 0

    @property
    def needs_person(self) -> bool:
        if self.review:
            return True
        for open_call in self.calls.values():  # noqa: SIM110 - any() is slower, on every reply
            if open_call.waits:
                return True
        return False

    @property
    def has_work(self) -> bool:
        """Whether the run can go on without a person."""
        if self.status is PAUSED:
            ready = not self.review and any(call.is_ready for call in self.calls.values())
            return ready or self.cancelling
        return self.status in ACTIVE

    @property
    def pending(self) -> tuple[PendingToolCall, ...]:
        return tuple(pending for call in self.calls.values() for pending in call.waits)

    def say(self, message: Message) -> None:
        """Add a user message, once nothing must come before it."""
        self.held_messages.append(message)
        self.deliver()

    def deliver(self) -> None:
        if self.held_messages and not self.calls and not self.review:
            self.messages += self.held_messages
            self.held_messages.clear()
            self.has_output = False

    def close_call(self, result: Message) -> None:
        """Results arrive in any order, and stand in call order."""
        position = self.calls.pop(result.tool_call_id or "").position
        closed = self.closed_positions
        rank = bisect(closed, position)
        self.messages.insert(len(self.messages) - len(closed) + rank, result)
        closed.insert(rank, position)
        self.deliver()

    def spend(self, usage: UsageSummary, model: str) -> None:
        self.usage += usage
        if usage.cost is not None:
            self.known_cost += usage.cost
        elif usage.total_tokens:
            self.unpriced[model] = self.unpriced.get(model, NO_USAGE) + usage

    def name_pause(self) -> None:
        self.pause_id = self.pause_id or f"pause_{self.seq}_{self.nonce[:8]}"

    def let_go(self) -> None:
        self.owned = False
        for open_call in self.calls.values():
            open_call.in_flight = False

    def reopen(self) -> None:
        self.stop_reason = self.error = None
        self.invalid_outputs = 0

    def child_id(self, call_id: str) -> str:
        return f"sub_{sha256(f'{self.nonce}/{self.id}/{call_id}'.encode()).hexdigest()[:32]}"

    def request(self) -> ModelRequest:
        """The latest model request."""
        setup = self.setup
        length, _, _, context = self.at_request
        return ModelRequest(
            self.agent_id,
            setup.model,
            setup.instructions,
            Prefix(self.messages, length) if self.view is None else self.view,
            setup.tools,
            context,
            setup.settings,
            setup.output_schema or None,
            self.nonce,
        )

    def pause(self) -> HumanPause | None:
        if self.status is not PAUSED or self.pause_id is None:
            return None
        if self.review:
            return HumanPause(
                self.pause_id, self.review.reason, self.review.payload, "human_review"
            )
        pending = self.pending
        calls = [{"call": copy_json(p.call), "kind": p.kind, "reason": p.reason} for p in pending]
        reason = "Pending tool calls require input"
        return HumanPause(self.pause_id, reason, {"tool_calls": calls}, _kind_of(pending), pending)

    def record(self) -> RunRecord:
        return RunRecord(
            id=self.id,
            agent_id=self.agent_id,
            model=self.model,
            max_steps=self.max_steps,
            status=self.status,
            input=copy_json(self.input),
            context=copy_json(self.context),
            step_count=self.step_count,
            pause=self.pause(),
            stop_reason=self.stop_reason,
            created_at_ms=self.created_at_ms,
            updated_at_ms=self.updated_at_ms,
            labels=dict(self.labels),
            error=self.error,
            version=self.version,
            parent_id=self.parent_id,
            forked_from=self.forked_from,
        )

    def result(self) -> RunResult[Any]:
        return RunResult(
            run=self.record(),
            steps=list(self.steps),
            output=copy_json(self.output) if self.status is COMPLETED else None,
            messages=list(self.messages),
            usage=self.usage,
            seq=self.seq,
        )

    def summary(self) -> RunSummary:
        usage = self.usage
        return RunSummary(
            self.id,
            self.agent_id,
            self.status,
            self.seq,
            self.created_at_ms,
            self.updated_at_ms,
            self.parent_id is None and self.has_work,
            self.step_count,
            usage.total_tokens,
            usage.cost,
            self.labels,
            self.parent_id,
            self.forked_from.run_id if self.forked_from else None,
        )


def _kind_of(pending: Sequence[PendingToolCall]) -> PauseKind:
    kinds = {call.kind for call in pending}
    if "interrupted" in kinds:
        return "interrupted"
    if len(kinds) > 1:
        return "tool_input"
    return "tool_approval" if "approval" in kinds else "external_output"
