"""A call that has no result yet: its arguments, its questions and the answers to them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from attrs import Factory, define, evolve, frozen

from turnwheel.kernel.machine import CALL_TABLE, Phase
from turnwheel.kernel.waits import WAITS, Asked, WaitKind
from turnwheel.records.model import File, Image, Message, ToolCall
from turnwheel.records.runs import PendingToolCall, RunError, ToolDecision
from turnwheel.records.spending import Spending
from turnwheel.records.values import hashable

# The driver decides on a call in the first set, and waits for one in the second.
UNDECIDED = frozenset({Phase.READY, Phase.APPROVED, Phase.UNCERTAIN})
IN_FLIGHT = frozenset({Phase.RUNNING, Phase.RECONCILING})
NO_RESULT = "The call was started and has no result"


class Promise(IntEnum):
    """What a tool's author promises about running it again, from the least to the most."""

    NOTHING = 0
    IDEMPOTENT = 1
    READ_ONLY = 2

    @classmethod
    def of(cls, read_only: bool, idempotent: bool) -> Promise:
        return cls.READ_ONLY if read_only else cls.IDEMPOTENT if idempotent else cls.NOTHING


class Reach(IntEnum):
    """What a call could do to the world. One that delegates can do so and still fail."""

    READS = 0
    WRITES = 1
    DELEGATES = 2


@frozen(repr=False)
class SuppliedOutput:
    """A `ToolOutput` as it is stored: JSON, with its attachments set apart."""

    tool_call_id: str
    output: Any
    images: Sequence[Image] = ()
    files: Sequence[File] = ()


@frozen(repr=False)
class Answers:
    """Answers given together. `key` marks a set that a parent passes on, so that it lands once."""

    approvals: Sequence[ToolDecision] = ()
    rejections: Sequence[ToolDecision] = ()
    tool_outputs: Sequence[SuppliedOutput] = ()
    human_input: str | None = None
    accept: bool = False
    pause_id: str | None = None
    key: str | None = None

    def __bool__(self) -> bool:
        return bool(self.approvals or self.rejections or self.tool_outputs) or self.for_review

    @property
    def for_review(self) -> bool:
        return self.accept or self.human_input is not None

    @property
    def call_ids(self) -> list[str]:
        groups = (self.approvals, self.rejections, self.tool_outputs)
        return [item.tool_call_id for group in groups for item in group]


@define(repr=False)
class Child:
    """What a parent knows of the sub-agent run behind one of its calls.

    `answers` wait to be passed on, as do the ids of the questions whose time has `ended`. `outage`
    is a failure that a later try may get past.
    """

    spending: Spending = Factory(Spending)
    pause_id: str | None = None
    answers: tuple[Answers, ...] = ()
    outage: RunError | None = None
    ended: tuple[str, ...] = ()
    is_in_background: bool = False  # The call only starts a run, and does not wait for it.


@define(repr=False)
class Arguments:
    """A call's arguments as `given` by the model or a person, and as `shown` to an approver.

    Once `is_final`, `shown` has its defaults and has been through its validators, and is what runs.
    """

    given: Any
    shown: Any
    is_final: bool = False
    is_edited: bool = False

    def edited(self, edit: Any) -> Arguments:
        """These arguments after a person changed what was shown into `edit`."""
        if edit is None or edit == self.shown:
            return self
        return Arguments(_carry_over(self.given, self.shown, edit), edit, is_edited=True)


def _carry_over(given: Any, shown: Any, edit: Any) -> Any:
    """`given` with only the parts that the edit changed, so that no validator applies twice."""
    if edit == shown:
        return given
    if type(given) is type(shown) is type(edit) is dict:
        return {
            key: _carry_over(given[key], shown[key], value)
            if key in given and key in shown
            else value
            for key, value in edit.items()
            if key in given or key not in shown or value != shown[key]
        }
    if type(given) is type(shown) is type(edit) is list and len(given) == len(shown):
        first = {hashable(item): at for at, item in reversed([*enumerate(shown)])}
        if len(edit) != len(shown):
            found = ((first.get(hashable(item)), item) for item in edit)
            return [item if at is None else given[at] for at, item in found]
        # An item that has only moved is compared with what stood in its old place.
        places = (
            at if item == shown[at] else first.get(hashable(item), at)
            for at, item in enumerate(edit)
        )
        return [
            _carry_over(given[at], shown[at], item) for at, item in zip(places, edit, strict=True)
        ]
    return edit


@frozen(repr=False)
class Approval:
    """An approval that no try has spent: the question that it answered, and what that showed."""

    question: PendingToolCall
    arguments: Arguments


@frozen(repr=False)
class Doubt:
    """Why an earlier try may have had its effect.

    A call `is_inherited` if that try was made by the run that this one was forked from.
    """

    reason: str
    is_inherited: bool = False


@frozen(repr=False)
class Inquiry:
    """What a tool put by as it asked a question, and the answer once there is one."""

    memo: str
    answer: Any = None


@define(repr=False)
class OpenCall:
    """A call with no result yet. `position` is its place among the calls of its reply."""

    id: str
    name: str
    position: int
    asked: Any
    arguments: Arguments
    phase: Phase = CALL_TABLE.initial
    questions: Sequence[PendingToolCall] = ()
    first_asked: dict[str, Asked] | None = None  # This is keyed by the ids of the questions.
    approval: Approval | None = None
    decision: ToolDecision | None = None
    tries: int = 0
    promise: Promise = Promise.READ_ONLY  # This is the weakest promise of any try.
    doubt: Doubt | None = None
    is_in_program: bool = False  # A function reads its result, and not a model.
    is_abandoned: bool = False  # The user turn that asked for it is over.
    child: Child | None = None
    held_result: Message | None = None  # The model gets this when the call's timer ends.
    inquiry: Inquiry | None = None

    @property
    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.arguments.shown)

    @property
    def wait_kind(self) -> WaitKind | None:
        """What the call itself waits for. Its other questions are its sub-agent's."""
        is_own = self.questions and self.questions[0].call.id == self.id
        return WAITS[self.questions[0].kind] if is_own else None

    @property
    def has_approval(self) -> bool:
        return self.approval is not None

    @property
    def has_questions(self) -> bool:
        return len(self.questions) > 0

    @property
    def has_sub_agent(self) -> bool:
        return self.child is not None

    @property
    def is_in_doubt(self) -> bool:
        return self.doubt is not None

    @property
    def needs_output(self) -> bool:
        return self.approval is not None and self.approval.question.needs_output

    @property
    def may_have_run(self) -> bool:
        """Whether the call's outcome is open, so that nobody may be told that it did not run."""
        if self.doubt or (self.child and self.tries):
            return True
        return self.phase is Phase.RUNNING

    def when_asked(self, question: PendingToolCall) -> Asked | None:
        return self.first_asked.get(question.call.id) if self.first_asked else None

    def start_deadlines(self) -> None:
        """A question's time runs from the pause that first let someone answer it."""
        self.questions = tuple(
            each if each.due_at_ms else evolve(each, due_at_ms=self._deadline_of(each))
            for each in self.questions
        )

    def _deadline_of(self, question: PendingToolCall) -> int | None:
        if not (question.expires_after and (asked := self.when_asked(question))):
            return None
        return asked.at_ms + asked.failed_ms + round(question.expires_after * 1000)

    def extend_deadlines(self, failed_ms: int) -> None:
        """Give back the time in which nobody could answer."""
        self.first_asked = {
            id: evolve(asked, failed_ms=asked.failed_ms + failed_ms)
            for id, asked in (self.first_asked or {}).items()
        }
        self.questions = tuple(
            evolve(each, due_at_ms=each.due_at_ms + failed_ms)
            if each.due_at_ms and each.expires_after
            else each
            for each in self.questions
        )

    def move(self, trigger: str) -> None:
        self.phase = CALL_TABLE.route(self.id, self.phase, trigger).follow(self)

    def ask(self, question: PendingToolCall) -> None:
        if question.kind == "interrupted" and not self.child:
            self.doubt = self.doubt or Doubt(NO_RESULT)
        self.questions, self.approval, self.first_asked = (question,), None, None
        self.move(WAITS[question.kind].move)

    def approve(self, decision: ToolDecision) -> None:
        (question,) = self.questions
        self.approval, self.decision = Approval(question, self.arguments), decision
        self.arguments = self.arguments.edited(decision.input)
        self.questions = ()
        if self.child:  # The sub-agent is wanted again, even if its turn is over.
            self.is_abandoned = False
        if question.needs_output:
            self.questions = (
                evolve(
                    awaiting_output(self.call),
                    due_at_ms=question.due_at_ms,
                    expires_after=question.expires_after,
                ),
            )
        self.move("approve")

    def supply(self, answer: Any) -> None:
        """An answer lets the call go on, so it is spent, and lost in a copy, as an approval is."""
        assert self.inquiry
        self.inquiry = Inquiry(self.inquiry.memo, answer)
        self.approve(evolve(self.decision, input=None) if self.decision else ToolDecision(self.id))

    def start(self, promise: Promise) -> None:
        self.tries += 1
        self.promise = min(self.promise, promise)
        self.move("start")

    def withdraw(self) -> None:
        self.tries -= self.phase is Phase.RUNNING
        self.move("withdraw")

    def lose(self, reason: str = NO_RESULT) -> None:
        """Nobody waits for the try any longer. It has spent its approval."""
        if self.phase is Phase.RUNNING and not self.child:
            self.doubt = Doubt(reason)
        self.approval = None
        self.move("lose")

    def reset(self) -> None:
        """Forget the questions, and any answers that have not been acted on."""
        self.questions, self.approval, self.first_asked = (), None, None
        if self.child:
            self.child.answers = ()
        self.inquiry = None
        self.move("reset")


def awaiting_output(call: ToolCall) -> PendingToolCall:
    return PendingToolCall(call, "external_output", "Tool output must be supplied externally")
