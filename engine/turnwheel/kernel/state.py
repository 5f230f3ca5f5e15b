"""A run in memory: the sum of its snapshots. Only changes write to it.

These records are never printed, and having attrs compile a `repr` for each would slow every start.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import MutableSequence, Sequence
from hashlib import sha256
from typing import Any, Literal

import msgspec
from attrs import Factory, define, evolve, frozen

from turnwheel.kernel.machine import RUN_TABLE
from turnwheel.kernel.open_calls import IN_FLIGHT, UNDECIDED, Answers, OpenCall, Reach
from turnwheel.kernel.waits import Asked
from turnwheel.records.model import (
    DEFAULT_SETTINGS,
    NO_USAGE,
    Message,
    ModelSettings,
    ToolSpec,
    UsageSummary,
)
from turnwheel.records.packed import Attachments, Names
from turnwheel.records.runs import (
    ACTIVE,
    COMPLETED,
    PAUSED,
    ForkOrigin,
    HumanReviewRequest,
    PendingToolCall,
    RunError,
    RunStatus,
    RunStep,
)
from turnwheel.records.spending import Budget, Spending

StopKind = Literal[
    "cancelled",
    "condition",
    "error",
    "max_steps",
    "max_tokens",
    "max_cost",
    "max_seconds",
    "max_recoveries",
    "parent_budget",
]
HOOK_ERROR = "hook_error"
SETUP_ERROR = "setup_error"  # A worker could not make the deps or the client.


@frozen(repr=False)
class Stop:
    """A `condition` has the `text` that its hook gave, and a limit has its number."""

    kind: StopKind
    limit: float | None = None
    text: str | None = None
    error: RunError | None = None

    @classmethod
    def failure(cls, error: RunError) -> Stop:
        return cls("error", error=error)

    @property
    def reason(self) -> str:
        """The stop as users read it in `stop_reason`. Nothing in the engine reads it back."""
        if self.error:
            return self.error.kind
        return self.text or (self.kind if self.limit is None else f"{self.kind}:{self.limit:.12g}")


CHARACTERS_PER_TOKEN = 4


def characters_of(message: Message) -> int:
    """About how long a message is, with the arguments of its calls."""
    calls = message.tool_calls
    return len(message.content) + (len(msgspec.json.encode(calls)) if calls else 0)


@define(eq=False, repr=False)
class Turn:
    """One user turn. `requests` are the indexes of its messages, and `tools` the tools called.

    `number` counts the calls of `follow_up`, so that a cancel left over from before one cannot end
    its turn. Sent messages are not counted, because they wait in one queue with the cancels.
    """

    number: int = 0
    first_step: int = 0
    requests: list[int] = Factory(list)
    tools: set[str] = Factory(set)
    retries: int = 0  # The turn has failed and been taken up again this many times.


@frozen(repr=False)
class Summary:
    """`text` stands for the first `through` messages. Those at `requests` are still shown."""

    text: str
    through: int
    requests: Sequence[int] = ()


@define(eq=False, repr=False)
class Conversation:
    """`waiting` messages join `messages` once every open call and review is settled.

    `keys` are those of the requests that must land only once. `refused` has the indexes of the
    messages whose attachments a provider would not take. `endings` says how each earlier turn that
    stopped did so, by the number of messages at its end.

    The messages at `too_long` did not fit a request, and are sent cut short. Those before
    `attachments_from` are sent without their attachments. `tool_reach` has the most that each
    tool's calls could do.
    """

    messages: MutableSequence[Message] = Factory(list)
    waiting: MutableSequence[Message] = Factory(list)
    steps: MutableSequence[RunStep] = Factory(list)
    call_ids: Names = Factory(Names)
    keys: Names = Factory(Names)
    step_count: int = 0
    text_characters: int = 0
    turn: Turn = Factory(Turn)
    closed_positions: list[int] = Factory(list)
    last_human_input: str | None = None
    summary: Summary | None = None
    refused: set[int] = Factory(set)
    too_long: set[int] = Factory(set)
    attachments_from: int = 0
    endings: dict[int, StopKind] = Factory(dict)
    tool_reach: dict[str, Reach] = Factory(dict)

    @property
    def waiting_from_user(self) -> list[Message]:
        """The waiting messages, without any note that sends a draft back."""
        return [message for message in self.waiting if not message.hidden]

    @property
    def open_reply_index(self) -> int:
        """Where the reply with open calls or a review stands. Only its results come after it."""
        return len(self.messages) - len(self.closed_positions) - 1

    def begin_turn(self) -> None:
        self.turn = Turn(self.turn.number, self.step_count)

    def add(self, message: Message, characters: int | None = None) -> None:
        if message.role == "user":
            self.turn.requests.append(len(self.messages))
        self.messages.append(message)
        self.text_characters += characters or characters_of(message)
        self.closed_positions.clear()

    def add_result(self, result: Message, position: int) -> None:
        """Results arrive in any order, and stand in the order of their calls."""
        closed = self.closed_positions
        rank = bisect(closed, position)
        self.messages.insert(len(self.messages) - len(closed) + rank, result)
        self.text_characters += len(result.content)
        closed.insert(rank, position)

    def put_step(self, step: RunStep) -> None:
        """Add a step, in place of an earlier record of the same one."""
        if step.index < len(self.steps):
            self.steps[step.index] = step
        else:
            self.steps.append(step)

    def forget_from(self, index: int) -> None:
        """Drop what is known of the messages from `index` on."""
        self.refused = {at for at in self.refused if at < index}
        self.too_long = {at for at in self.too_long if at < index}
        self.attachments_from = min(self.attachments_from, index)
        self.endings = {at: kind for at, kind in self.endings.items() if at <= index}
        if self.summary and self.summary.through > index:
            self.summary = None


@define(repr=False)
class RequestOptions:
    """The parts of a model request other than its messages. An empty schema means free text."""

    model: str = ""
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    settings: ModelSettings = DEFAULT_SETTINGS
    output_schema: dict[str, Any] = Factory(dict)


@frozen(repr=False)
class ViewPart:
    """A range of the conversation, or one message that was made for the request."""

    start: int = 0
    stop: int = 0
    message: Message | None = None


@frozen(repr=False)
class SummaryRequest:
    """A request to summarise the first `through` messages, each clipped to `clip` characters."""

    model: str
    instructions: str
    through: int
    clip: int
    view: list[int | Message] | None = None


@define(eq=False, repr=False)
class PointInRun:
    """How far the run had come at some point."""

    message_count: int = 0
    step_index: int = 0
    usage: UsageSummary = NO_USAGE
    context: Any = None


@define(eq=False, repr=False)
class Attempts:
    """The failures at one step: `failed` in all, `retries` with this model, and `fallbacks`."""

    failed: int = 0
    retries: int = 0
    fallbacks: int = 0
    delay: float = 0.0
    fitting_tokens: int | None = None  # This is as in `Request`, but only for this step.


@define(eq=False, repr=False)
class Request:
    """`view` is what the model is shown, unless that is the whole conversation.

    Each entry of it is the index of a message, or a message that is not in the conversation.
    """

    options: RequestOptions = Factory(RequestOptions)
    view: list[int | Message] | None = None
    made_at: PointInRun = Factory(PointInRun)
    attempts: Attempts = Factory(Attempts)
    invalid_outputs: int = 0
    summarising: SummaryRequest | None = None
    counted_tokens: int = 0  # The provider counted this many for the first `counted_messages`.
    counted_messages: int = 0
    has_overflowed: bool = False
    fitting_tokens: int | None = None

    @property
    def model(self) -> str:
        return self.summarising.model if self.summarising else self.options.model


@frozen(repr=False)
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


@frozen(repr=False)
class BackgroundOrigin:
    """The call that a background run serves, and how far the conversation had then come."""

    call_id: str
    message_count: int
    seq: int = 0


@frozen(repr=False)
class BackgroundCall:
    """An open background call. `reply_index` is the place of the reply that asked for it."""

    run_id: str
    name: str
    input: Any
    reply_index: int


@frozen(repr=False)
class GoingBack:
    """A request to put `message` at the index `replacing`, or with none, to answer again."""

    message: Message | None = None
    replacing: int = 0


@define(eq=False, repr=False)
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
    background: BackgroundOrigin | None = None  # Its parent is then the conversation.
    is_program: bool = False  # A function stands in for its model.
    first_context: Any = None  # A program began with this.

    @property
    def is_sub_agent(self) -> bool:
        """Whether the run is driven and answered only through its parent."""
        return self.parent_id is not None and self.background is None


@define(eq=False, repr=False)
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


@frozen(repr=False)
class Review:
    """A reply that waits for a person. One that `is_invalid` goes back to the model either way."""

    request: HumanReviewRequest
    due_at_ms: int | None = None
    is_invalid: bool = False


@frozen
class ContextEdit:
    """A change at `path`, which holds dict keys, and list indexes as text.

    `extend` adds `value` to a list or a text. With `splice`, `value` is `[start, stop, items]`.
    With `insert` it is `[place, item]`, for a key that does not come last in its dict.
    """

    path: Sequence[str]
    value: Any
    action: Literal["set", "extend", "splice", "insert", "delete"] = "set"


@define(eq=False, repr=False)
class Checkpointed:
    """How much of each kind the latest checkpoint covers, and the snapshots' bytes since."""

    seq: int = -1
    messages: int = 0
    steps: int = 0
    waiting: int = 0
    call_ids: int = 0
    keys: int = 0
    attachments: int = 0
    attachment_bytes: int = 0
    head_bytes: int = 0
    bytes_since: int = 0


@define(eq=False, repr=False)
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
    parent_context: Any = None  # A child has been given this much of its parent's context.
    calls: dict[str, OpenCall] = Factory(dict)
    review: Review | None = None
    pause_id: str | None = None
    latest_pause: Asked | None = None
    held_answers: tuple[Answers, ...] = ()  # These came while other calls ran.
    has_output: bool = False
    output: Any = None
    is_cancelling: bool = False
    has_next_turn: bool = False  # A message came after the cancel that is under way.
    going_back: GoingBack | None = None  # This is what the cancel under way is for.
    dropped_runs: tuple[str, ...] = ()  # Going back left these runs behind, and they must stop.
    background: dict[str, BackgroundCall] = Factory(dict)  # These are open, and keyed by call id.
    stop: Stop | None = None
    # These two concern how the run is stored.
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
        for call in self.calls.values():
            if call.questions:
                return True
        return self.review is not None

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
            can_go_on = self.held_answers or any(c.phase in UNDECIDED for c in self.calls.values())
            return bool(can_go_on) and not self.review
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

    def edits_for(self, keys: dict[str, Any] | None) -> Sequence[ContextEdit]:
        """The edits that give these top-level keys of the context these values."""
        if not keys:
            return ()
        from turnwheel.features.context_edits import edits_for

        return edits_for(self.context, keys)

    def edit_context(self, edits: Sequence[ContextEdit]) -> None:
        if edits:
            from turnwheel.features.context_edits import apply_edits

            self.context = apply_edits(self.context, edits)

    def child_id(self, call_id: str, prefix: str = "sub") -> str:
        digest = sha256(f"{self.origin.nonce}/{self.id}/{call_id}".encode()).hexdigest()
        return f"{prefix}_{digest[:32]}"

    def add_user_message(self, message: Message) -> None:
        self.conversation.waiting.append(message)
        self.deliver_waiting_messages()

    def take_outcome(self, message: Message, spending: Spending | None) -> None:
        """A message that comes with `spending` ends a background call."""
        if spending:
            del self.background[message.tool_call_id or ""]
            self.spending += spending

    def deliver_waiting_messages(self) -> None:
        """A message joins the conversation once no result or review must come before it."""
        conversation = self.conversation
        if conversation.waiting and not (self.calls or self.review or self.is_cancelling):
            for message in conversation.waiting:
                conversation.add(message)
            self.replace_waiting([])
            self.has_output = False

    def replace_waiting(self, messages: list[Message]) -> None:
        self.conversation.waiting = messages
        if self.checkpointed:
            self.checkpointed.waiting = 0

    def close_call(self, result: Message) -> None:
        call = self.calls.pop(result.tool_call_id or "")
        call.move("close")
        if self.background and result.outcome != "ok":  # If it was to begin there, it has not.
            self.background.pop(call.id, None)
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
        """Give the pause an id, unless it has one, and note the questions that are new in it."""
        if not (self.pause_id and self.latest_pause):
            self.pause_id = f"pause_{self.seq}_{self.origin.nonce[:8]}"
            self.latest_pause = Asked(self.pause_id, self.seq, self.updated_at_ms)
        for call in self.calls.values():
            if not call.child and (call.first_asked or not call.questions):
                continue  # Only a sub-agent adds to the questions of a call.
            call.first_asked = {
                question.call.id: call.when_asked(question) or self.latest_pause
                for question in call.questions
            }
            if not self.origin.is_sub_agent:
                call.start_deadlines()

    def let_go(self) -> None:
        """The owner is gone, so nobody waits for the calls in flight."""
        self.driving.is_owned = False
        for call in self.calls_in_flight:
            call.lose()

    def note_ending(self) -> None:
        """A new turn is about to replace the stop. Each open call will still get its result."""
        if self.stop:
            end = len(self.conversation.messages) + len(self.calls)
            self.conversation.endings[end] = self.stop.kind

    def reopen(self) -> None:
        self.stop, self.request.invalid_outputs = None, 0
