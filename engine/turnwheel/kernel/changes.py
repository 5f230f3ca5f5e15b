"""One record for each trigger of the run's table."""

from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter, eq
from typing import Any, ClassVar, Literal, Self

from attrs import Factory, asdict, define, evolve, field, fields, frozen

from turnwheel.kernel.machine import RUN_TABLE
from turnwheel.kernel.open_calls import (
    Answers,
    Arguments,
    Child,
    OpenCall,
    Promise,
    Reach,
    SuppliedOutput,
)
from turnwheel.kernel.state import (
    CHARACTERS_PER_TOKEN,
    NO_OVERRIDES,
    Attempts,
    ContextEdit,
    GoingBack,
    Origin,
    Overrides,
    PointInRun,
    RequestOptions,
    Review,
    RunState,
    Stop,
    ViewPart,
    characters_of,
)
from turnwheel.records.model import Message, ModelResponse, ModelSettings, ToolSpec
from turnwheel.records.runs import (
    ACTIVE,
    HumanReviewRequest,
    PendingToolCall,
    RunError,
    RunStatus,
    RunStep,
    ToolDecision,
)
from turnwheel.records.spending import Spending
from turnwheel.records.values import copy_json
from turnwheel.records.wording import (
    count,
    duration,
    error_line,
    joined,
    moment,
    plain,
    result_line,
    said,
)

Described = tuple[str, dict[str, Any]]  # This is an event's type, and its details.
# In a replay, the core must make a `decision` again, and judges a `reply`, a `failure` or a tool's
# `result` again. What came from `outside` is taken as it is.
Role = Literal["decision", "reply", "failure", "result", "outside"]
CHANGES: dict[str, type["Change"]] = {}


@define(repr=False)
class Change:
    """One transition, and the stored form of a snapshot: its difference from the one before.

    A live run and a reloaded one are built by the same `apply`. It never makes up text, so a
    stored run reads the same in every release. A subclass registers itself by its trigger.
    """

    trigger: ClassVar[str]
    role: ClassVar[Role] = "outside"
    # A driver was at work until this change, so the time before it counts towards a budget.
    ends_active_time: ClassVar[bool] = False

    seq: int = field(default=0, kw_only=True, eq=False)
    at: int = field(default=0, kw_only=True, eq=False)
    status: RunStatus = field(default=RUN_TABLE.initial, kw_only=True, eq=False)

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        if "trigger" in vars(cls):
            CHANGES[cls.trigger] = cls

    def apply(self, state: RunState) -> None:
        """Write the difference into `state`. The table sets the status afterwards."""

    def event(self, state: RunState) -> Described | None:
        """What listeners are told, once the change has been applied to `state`."""
        return None

    def line(self) -> str:
        """What the change added to the run, as a history shows it."""
        return ""

    def advance(self, state: RunState) -> None:
        route, driving = RUN_TABLE.route(state.id, state.status, self.trigger), state.driving
        state.seq += 1
        state.updated_at_ms = self.at
        if self.ends_active_time and self.at > driving.counted_to_ms:
            driving.active_ms += self.at - driving.counted_to_ms
            driving.counted_to_ms = self.at
        self.apply(state)
        state.status = route.follow(state)
        if state.status not in ACTIVE:
            driving.is_owned = False

    def later(self, seconds: float | None) -> int | None:
        """The moment that comes `seconds` after this change."""
        return None if seconds is None else self.at + round(seconds * 1000)

    def __repr__(self) -> str:
        """One serves all changes, because attrs compiling one for each slows every start."""
        return f"{type(self).__name__}({asdict(self, recurse=False)})"


@define(repr=False)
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
    is_program: bool = False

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
            is_program=self.is_program,
            first_context=self.context if self.is_program else None,
        )
        driving, conversation = state.driving, state.conversation
        driving.model, driving.max_steps = self.model, self.max_steps
        driving.overrides, driving.start_at_ms = self.overrides, self.start_at_ms
        driving.checks_input, state.context = self.checks_input, self.context
        state.parent_context = self.context if self.parent_id else None
        for message in self.history:
            conversation.add(message)
            for call in message.tool_calls:
                conversation.call_ids.add(call.id)
        conversation.begin_turn()
        conversation.add(self.message)

    def line(self) -> str:
        start = self.start_at_ms and f"starts at {moment(self.start_at_ms)}"
        history = self.history and f"after {count(len(self.history), 'earlier message')}"
        return joined(start, history, said(self.message))


@define(repr=False)
class Driven(Change):
    """A driver takes the run, with its definition's version and any new overrides or context.

    `inherited` is what a child takes in from its parent's context. It comes before `edits`.
    """

    trigger = "drive"

    model: str
    max_steps: int
    version: str | None = None
    overrides: Overrides | None = None
    own_deps: bool = False
    trace: str | None = None
    edits: Sequence[ContextEdit] = ()
    checks_input: bool = False
    inherited: Sequence[ContextEdit] = ()

    def apply(self, state: RunState) -> None:
        driving, attempts, lost = state.driving, state.request.attempts, state.calls_in_flight
        # A sub-agent counts the crashes that happen within it, so its parent does not.
        was_in_sub_agents = lost and all(call.child for call in lost)
        driving.crashes = driving.crashes + 1 if driving.is_owned and not was_in_sub_agents else 0
        state.let_go()
        if state.has_stopped:
            state.reopen()
            state.conversation.turn.retries += 1
            for call in state.calls.values():
                call.extend_deadlines(max(self.at - driving.counted_to_ms, 0))
        attempts.retries = attempts.fallbacks = 0
        driving.is_owned, driving.start_at_ms, driving.counted_to_ms = True, None, self.at
        driving.drives += 1
        driving.model, driving.max_steps, driving.version = self.model, self.max_steps, self.version
        # A sub-agent has no overrides of its own, and gets its parent's afresh at each drive.
        kept = NO_OVERRIDES if state.origin.is_sub_agent else driving.overrides
        driving.overrides = kept | self.overrides
        driving.checks_input = self.checks_input
        driving.has_own_deps |= self.own_deps
        driving.trace = self.trace or driving.trace
        if self.inherited:
            from turnwheel.features.context_edits import apply_edits

            state.parent_context = apply_edits(state.parent_context, self.inherited)
        state.edit_context([*self.inherited, *self.edits])

    def event(self, state: RunState) -> Described:
        return "run.started" if state.driving.drives == 1 else "run.resumed", {"model": self.model}

    def line(self) -> str:
        return f"version {self.version}" if self.version else ""


@define(repr=False)
class Suspended(Change):
    """The driver lets go of a run that has work left."""

    trigger = "suspend"
    ends_active_time = True

    def apply(self, state: RunState) -> None:
        state.let_go()


@define(repr=False)
class Received(Change):
    """A user message arrives from `runs.send`. After a final answer, it begins a turn.

    With `spending`, it is the outcome of a background call, which used that much.
    """

    trigger = "receive"

    message: Message
    key: str | None = None
    edits: Sequence[ContextEdit] = ()
    spending: Spending | None = None

    def apply(self, state: RunState) -> None:
        conversation = state.conversation
        state.take_outcome(self.message, self.spending)
        state.edit_context(self.edits)
        state.has_next_turn = state.is_cancelling
        if state.has_output:
            conversation.begin_turn()
            state.request.invalid_outputs = 0
        if self.key:
            conversation.keys.add(self.key)
        state.add_user_message(self.message)

    def line(self) -> str:
        return said(self.message)


@define(repr=False)
class CancelReceived(Change):
    """A cancel arrives. Nothing more starts, not even for a message that came before it.

    With `going_back`, the turn is ended for that, and the messages that wait leave with it.
    """

    trigger = "cancel"

    going_back: GoingBack | None = None
    key: str | None = None
    edits: Sequence[ContextEdit] = ()

    def apply(self, state: RunState) -> None:
        state.is_cancelling = True
        # A background run must go on, to tell its conversation of the cancel.
        state.has_next_turn = bool(self.going_back or state.origin.background)
        # Outcomes that waited for a failed turn now begin theirs, as they would have after this.
        waiting = state.conversation.waiting if state.has_stopped else ()
        state.has_next_turn |= len(waiting) > 0 and all(each.background for each in waiting)
        if not (asked := self.going_back):
            return
        conversation, earlier = state.conversation, state.going_back
        state.edit_context(self.edits)
        if self.key:
            conversation.keys.add(self.key)
        if not asked.message:
            state.going_back = earlier or asked
        elif earlier and earlier.message and earlier.replacing < asked.replacing:
            conversation.waiting.append(asked.message)  # The earlier edit drops what it replaces.
        else:
            state.going_back = asked
            state.replace_waiting([each for each in conversation.waiting if each.background])


@define(repr=False)
class Stopped(Change):
    """A limit, a cancel or a failure ends the run. `results` close calls that never ran.

    With `next_turn`, a cancel ends only the turn, and a message that came after it begins the next.
    """

    trigger = "stop"
    role = "decision"

    stop: Stop
    results: Sequence[Message] = ()
    next_turn: bool = False
    traceback: str | None = field(default=None, kw_only=True, eq=False)  # A hook raised this.

    def apply(self, state: RunState) -> None:
        was_owned = state.driving.is_owned
        state.let_go()
        state.stop, state.is_cancelling, state.has_next_turn = self.stop, False, False
        state.driving.crashes, state.driving.start_at_ms, state.going_back = 0, None, None
        for call in state.calls.values():
            if call.child:
                call.child.outage = None
        if self.next_turn or (state.is_cancelled and state.conversation.waiting_from_user):
            state.note_ending()
        if self.next_turn:
            state.reopen()
            state.driving.is_owned = was_owned
            state.conversation.begin_turn()
        if self.stop.kind == "cancelled":
            _abandon_turn(state, self.results)

    def line(self) -> str:
        return error_line(self.stop.error) or self.stop.reason


@define(repr=False)
class FollowedUp(Change):
    """The next user turn begins. `results` close calls that never ran.

    The messages at the indexes `refused` are sent without their attachments from now on, and
    those at `too_long` cut short. `is_sent` says that the message came by `runs.send`.
    """

    trigger = "follow_up"

    message: Message
    key: str | None = None
    results: Sequence[Message] = ()
    edits: Sequence[ContextEdit] = ()
    refused: Sequence[int] = ()
    is_sent: bool = False
    spending: Spending | None = field(default=None, kw_only=True)
    too_long: Sequence[int] = ()

    def apply(self, state: RunState) -> None:
        conversation = state.conversation
        conversation.refused.update(self.refused)
        conversation.too_long.update(self.too_long)
        state.edit_context(self.edits)
        state.let_go()
        state.note_ending()
        state.reopen()
        state.request.attempts.retries = state.request.attempts.fallbacks = 0
        conversation.begin_turn()
        conversation.turn.number += not self.is_sent
        if self.key:
            conversation.keys.add(self.key)
        _abandon_turn(state, self.results)
        state.take_outcome(self.message, self.spending)
        state.add_user_message(self.message)

    def line(self) -> str:
        return said(self.message)


def _abandon_turn(state: RunState, results: Sequence[Message]) -> None:
    """Forget the questions and answers of a turn. Calls that may have run stay open."""
    state.review = state.pause_id = None
    state.held_answers = ()
    for result in results:
        state.close_call(result)
    for call in state.calls.values():
        call.is_abandoned = True
        call.reset()
    state.deliver_waiting_messages()


_options_of = attrgetter(*(field.name for field in fields(RequestOptions)))


@frozen
class View:
    """What the model is shown: the first `keep` messages of the previous request, then `parts`."""

    keep: int
    parts: Sequence[ViewPart]

    @classmethod
    def of(cls, entries: list[int | Message], previous: list[int | Message]) -> Self:
        """The entries by reference to the previous ones, so that no message is stored again."""
        keep = len(previous)
        if entries[:keep] != previous:
            keep = sum(takewhile(bool, map(eq, entries, previous)))
        parts: list[ViewPart] = []
        for entry in entries[keep:]:
            if isinstance(entry, Message):
                parts.append(ViewPart(message=entry))
            elif parts and not parts[-1].message and parts[-1].stop == entry:
                parts[-1] = ViewPart(parts[-1].start, entry + 1)
            else:
                parts.append(ViewPart(entry, entry + 1))
        return cls(keep, tuple(parts))

    def entries(self, state: RunState) -> list[int | Message]:
        shown = (state.request.view or [])[: self.keep]
        for part in self.parts:
            shown += [part.message] if part.message else range(part.start, part.stop)
        return shown


@define(repr=False)
class Requested(Change):
    """The model is about to be asked. Only what differs from the previous request is set."""

    trigger = "request"
    role = "decision"
    ends_active_time = True

    model: str | None = None
    instructions: str | None = None
    tools: Sequence[ToolSpec] | None = None
    settings: ModelSettings | None = None
    output_schema: dict[str, Any] | None = None
    view: View | None = None
    attachments_from: int | None = None

    @classmethod
    def between(cls, before: RequestOptions, after: object) -> Self:
        """`after` has an attribute for each option."""
        was, now = _options_of(before), _options_of(after)
        if was == now:
            return cls()
        return cls(*(None if new == old else new for old, new in zip(was, now, strict=True)))

    def options(self, before: RequestOptions) -> RequestOptions:
        if (given := _options_of(self)).count(None) == len(given):
            return before
        pairs = zip(_options_of(before), given, strict=True)
        return RequestOptions(*(old if new is None else new for old, new in pairs))

    def apply(self, state: RunState) -> None:
        request, conversation = state.request, state.conversation
        request.options = self.options(request.options)
        if not request.attempts.fallbacks:
            state.driving.model = request.options.model
        request.summarising, request.has_overflowed = None, False
        conversation.attachments_from = self.attachments_from or conversation.attachments_from
        request.view = self.view.entries(state) if self.view else None
        request.made_at = PointInRun(
            len(conversation.messages), conversation.step_count, state.spending.usage, state.context
        )

    def event(self, state: RunState) -> Described:
        step, model = state.conversation.step_count, state.request.options.model
        return "model.request.started", {"step_index": step, "model": model}


@define(repr=False)
class Replied(Change):
    """The model answered.

    With `error` the reply is unusable and stays out of the conversation. `feedback` tells the
    model why its output was invalid. `output` holds a typed answer, as one value or none.
    `replacement` is the text that `check_output` put in the place of the model's.
    """

    trigger = "reply"
    role = "reply"
    ends_active_time = True

    response: ModelResponse
    final: bool = False
    output: Sequence[Any] = ()
    feedback: Message | None = None
    review: HumanReviewRequest | None = None
    error: RunError | None = None
    replacement: str | None = None
    traceback: str | None = field(default=None, kw_only=True, eq=False)  # A hook raised this.

    @property
    def message(self) -> Message:
        if self.replacement is None:
            return self.response.message
        if self.final:
            return Message.assistant(self.replacement)
        # The provider needs its signed reasoning back with the calls.
        return evolve(self.response.message, content=self.replacement, citations=())

    @property
    def discards_its_text(self) -> bool:
        return bool(self.error or self.feedback) or self.replacement is not None

    def apply(self, state: RunState) -> None:
        size = characters_of(self.response.message)
        self._count_step(state, size)
        if self.error:
            state.stop = Stop.failure(self.error)
            return
        conversation, message = state.conversation, self.message
        if self.review or self.feedback:
            message = evolve(message, hidden=True)
        conversation.add(message, size if self.replacement is None else None)
        usage = self.response.usage
        state.request.counted_tokens = usage.input_tokens + usage.output_tokens
        state.request.counted_messages = len(conversation.messages)
        for position, call in enumerate(message.tool_calls):
            arguments = Arguments(call.input, call.input)
            state.calls[call.id] = OpenCall(call.id, call.name, position, call.input, arguments)
            state.calls[call.id].is_in_program = state.origin.is_program
            conversation.call_ids.add(call.id)
        state.has_output = self.final
        state.output = self.output[0] if self.output else message.content
        state.pause_id = None
        if self.review:
            due_at_ms = self.later(self.review.expires_after)
            state.review = Review(self.review, due_at_ms, is_invalid=self.feedback is not None)
            state.name_pause()
        if self.feedback:
            state.request.invalid_outputs += 1
            state.add_user_message(evolve(self.feedback, hidden=True))

    def event(self, state: RunState) -> Described:
        step = state.conversation.steps[-1]
        is_shown = not (self.error or self.review or self.feedback)
        return "model.response.completed", {
            "step_index": step.index,
            "attempts": step.model_attempts,
            "text": self.message.content if is_shown else "",
            "tool_calls": list(copy_json(step.tool_calls)),
            "finish_reason": step.finish_reason,
            "usage": copy_json(step.usage),
        }

    def line(self) -> str:
        message, review = self.response.message, self.review and f"review: {self.review.reason}"
        if self.review and self.review.expires_after:
            review = f"{review}, {_deadline(self.review.expires_after)}"
        calls = (f"{call.name} {plain(call.input)}" for call in message.tool_calls)
        return joined(error_line(self.error), review, message.content, *calls)

    def _count_step(self, state: RunState, size: int) -> None:
        response, request, conversation = self.response, state.request, state.conversation
        conversation.put_step(
            RunStep(
                conversation.step_count,
                "failed" if self.error else "completed",
                request.attempts.failed + 1,
                response.message.tool_calls,
                response.request_id,
                response.provider,
                response.model,
                response.finish_reason,
                self.error.message if self.error else None,
                response.usage,
            )
        )
        conversation.step_count += 1
        state.driving.crashes = 0
        if request.attempts.failed:
            request.attempts = Attempts()
        if state.origin.is_program:
            return
        guess = 0 if response.usage.total_tokens else guess_tokens(state, size)
        state.spending = state.spending.after(response.usage, request.options.model, guess)


def guess_tokens(state: RunState, reply_characters: int) -> int:
    """The size of a request and its reply, for a client that reports no usage."""
    request, characters = state.request, state.conversation.text_characters
    if request.view is not None:  # The messages shown are taken to be of average length.
        characters = characters * len(request.view) // len(state.conversation.messages)
    characters += len(request.options.instructions) + reply_characters
    return 1 + characters // CHARACTERS_PER_TOKEN


def _make_final(call: OpenCall, input: Any) -> None:
    call.arguments = Arguments(call.arguments.given, input, True, call.arguments.is_edited)


@define(repr=False)
class CallStarted(Change):
    """A call is about to be dispatched. `input` is set if its final arguments are not those shown.

    Format 1 stored arguments `raw`: before their defaults and validators.
    """

    trigger = "start_call"
    role = "decision"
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
        conversation = state.conversation
        conversation.turn.tools.add(call.name)
        reach = Reach.DELEGATES if self.child else Reach.READS if self.read_only else Reach.WRITES
        if reach >= conversation.tool_reach.get(call.name, reach):
            conversation.tool_reach[call.name] = reach

    def event(self, state: RunState) -> Described:
        call = state.calls[self.call_id]
        input = copy_json(call.arguments.shown)
        return "tool.started", {**call_details(state, call.id, call.name), "input": input}

    def line(self) -> str:
        return self.call_id


@define(repr=False)
class CallWithdrawn(Change):
    """The owner marked a call as started, then stopped before dispatching it."""

    trigger = "withdraw_call"

    call_id: str

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].withdraw()

    def line(self) -> str:
        return self.call_id


@define(repr=False)
class CallHeld(Change):
    """A call needs an approval or an output, or a person must say whether it ran.

    With `final`, the question shows the call's final arguments. In formats 1 and 2, its time to
    expire `starts_at_once`, and not at the pause.
    """

    trigger = "hold_call"
    role = "decision"
    ends_active_time = True

    pending: PendingToolCall
    final: bool = False
    expires_after: float | None = None
    starts_at_once: bool = field(default=False, eq=False)

    def apply(self, state: RunState) -> None:
        call = state.calls[self.pending.call.id]
        if self.final:
            _make_final(call, self.pending.call.input)
        if call.tries or call.decision:
            state.pause_id = None  # The first answer, sent again, must not fit this question.
        due_at_ms = self.later(self.expires_after) if self.starts_at_once else None
        call.ask(evolve(self.pending, due_at_ms=due_at_ms, expires_after=self.expires_after))
        state.conversation.turn.tools.add(call.name)

    def line(self) -> str:
        deadline = self.expires_after and _deadline(self.expires_after)
        return joined(f"{self.pending.call.name}: {self.pending.reason}", deadline)


@define(repr=False)
class CallRefused(Change):
    """A call will not run, and the model is told why."""

    trigger = "refuse_call"
    role = "decision"

    result: Message

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)

    def event(self, state: RunState) -> Described:
        return "tool.refused", _result_details(state, self.result)

    def line(self) -> str:
        return result_line(self.result)


@define(repr=False)
class CallResult(Change):
    """What a tool gave. `edits` are what it changed in the context."""

    role = "result"
    ends_active_time = True

    result: Message
    edits: Sequence[ContextEdit] = ()

    def apply(self, state: RunState) -> None:
        state.driving.crashes = 0
        state.edit_context(self.edits)


@define(repr=False)
class CallFinished(CallResult):
    """A tool returned or raised."""

    trigger = "finish_call"

    traceback: str | None = None

    def apply(self, state: RunState) -> None:
        state.close_call(self.result)
        super().apply(state)

    def event(self, state: RunState) -> Described:
        return "tool.completed", _result_details(state, self.result)

    def line(self) -> str:
        return result_line(self.result)


@define(repr=False)
class Paused(Change):
    """Every open call waits for an answer or for a time."""

    trigger = "pause"
    role = "decision"

    def apply(self, state: RunState) -> None:
        state.name_pause()


@define(repr=False)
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
    inputs: Sequence[SuppliedOutput] = ()  # These answer the questions of tools.

    def apply(self, state: RunState) -> None:
        for decision in self.approvals:
            state.calls[decision.tool_call_id].approve(decision)
        for given in self.inputs:
            state.calls[given.tool_call_id].supply(given.output)
        for call_id, answers in self.forwarded.items():
            child = state.calls[call_id].child
            assert child
            child.answers += (answers,)
        if self.message:
            state.conversation.last_human_input = self.message.content
        if self.key:
            state.conversation.keys.add(self.key)
        settle(state, self.settled, self.results, self.message)

    def event(self, state: RunState) -> Described | None:
        """Accepting a reviewed reply lets its text be shown."""
        if self.message or self.approvals or self.results or self.forwarded or self.inputs:
            return None
        talk = state.conversation
        reply = next(each for each in reversed(talk.messages) if each.role == "assistant")
        text = "" if reply.hidden else reply.content
        return "model.response.accepted", {"step_index": talk.step_count - 1, "text": text}

    def line(self) -> str:
        parts = [_decision_line("approved", each) for each in self.approvals]
        parts += [_decision_line("rejected", each) for each in self.rejections]
        parts += [f"answered {call_id}" for call_id in self.settled]
        parts += [f"answered {each.tool_call_id}: {plain(each.output)}" for each in self.inputs]
        return joined(*parts, said(self.message), *map(result_line, self.results)) or "accepted"


def settle(
    state: RunState, in_sub_agents: Sequence[str], results: Sequence[Message], reply: Message | None
) -> None:
    state.end_review(is_accepted=reply is None)
    for call_id in {id.partition("/")[0] for id in in_sub_agents}:
        call = state.calls[call_id]
        call.questions = tuple(q for q in call.questions if q.call.id not in in_sub_agents)
        call.move("resume")
    for result in results:
        state.close_call(result)
    if reply:
        state.add_user_message(evolve(reply, hidden=True))
    state.deliver_waiting_messages()


@define(repr=False)
class Proceeded(Change):
    """The answered calls of a pause go ahead while the rest still wait."""

    trigger = "proceed"
    role = "decision"


def call_details(state: RunState, id: str | None, name: str | None) -> dict[str, Any]:
    return {"step_index": state.conversation.step_count - 1, "tool_call_id": id, "name": name}


def _result_details(state: RunState, result: Message) -> dict[str, Any]:
    call = call_details(state, result.tool_call_id, result.name)
    return {
        **call,
        "output": result.content,
        "is_error": result.is_error,
        "outcome": result.outcome,
    }


def error_details(error: RunError | None) -> dict[str, Any]:
    return {"error": copy_json(error)} if error else {}


def _decision_line(verb: str, decision: ToolDecision) -> str:
    notes = {"by": decision.by, "with": decision.input, "because:": decision.reason}
    told = "".join(f" {word} {plain(value)}" for word, value in notes.items() if value)
    return f"{verb} {decision.tool_call_id}{told}"


def _deadline(seconds: float) -> str:
    return f"expires after {duration(seconds * 1000)}"
