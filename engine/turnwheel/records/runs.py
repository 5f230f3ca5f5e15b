"""A run as its users see it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Generic, Literal

from attrs import Factory, field, frozen
from typing_extensions import TypeVar

from turnwheel.errors import ConfigError
from turnwheel.records.model import NO_USAGE, Message, ToolCall, UsageSummary, as_tuple

Duration = float | timedelta
Moment = datetime | Duration
_MAX_SECONDS = 1000 * 365 * 86_400


def _seconds(duration: object) -> float | None:
    """A length of time in seconds, or `None` if this is not one."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        return None
    return float(duration) if abs(duration) < _MAX_SECONDS else None


def optional_seconds(duration: Duration | None) -> float | None:
    seconds = _seconds(duration)
    if duration is not None and (seconds is None or seconds <= 0):
        raise ConfigError(f"expires_after takes seconds above 0 or a timedelta, not {duration!r}.")
    return seconds


def check_moment(moment: Moment) -> Moment:
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise ConfigError(f"{moment!r} has no time zone. Give it one, such as tzinfo=UTC.")
    elif _seconds(moment) is None:
        raise ConfigError(
            f"A time is an aware datetime, a timedelta or seconds from now, not {moment!r}."
        )
    return moment


def unix_ms(moment: Moment, now_ms: int) -> int:
    """A moment in Unix milliseconds, from now up to a thousand years on."""
    if isinstance(moment, datetime):
        return min(max(round(moment.timestamp() * 1000), now_ms), now_ms + _MAX_SECONDS * 1000)
    return now_ms + max(round((_seconds(moment) or 0) * 1000), 0)


@frozen
class Sleep:
    """Returned by a tool, to pause the run with no worker. The model then gets `output`.

    `until` is an aware `datetime`, a `timedelta` or seconds from now.
    """

    until: Moment = field(converter=check_moment)
    output: Any = None


Output = TypeVar("Output", default=Any)
PendingKind = Literal["approval", "external_output", "interrupted", "timer", "input"]
PauseKind = Literal[
    "human_review", "tool_approval", "external_output", "tool_input", "interrupted", "timer"
]


class RunStatus(StrEnum):
    """The six states of a run."""

    RUNNING = "running"
    AWAITING_MODEL = "awaiting_model"
    AWAITING_TOOLS = "awaiting_tools"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"


RUNNING, AWAITING_MODEL, AWAITING_TOOLS, PAUSED, COMPLETED, FAILED = RunStatus
ACTIVE = frozenset({RUNNING, AWAITING_MODEL, AWAITING_TOOLS})
FINISHED = frozenset({COMPLETED, FAILED})


@frozen
class HumanReviewRequest:
    """Returned by a review callback or a gate, to tell a person why they are asked.

    After `expires_after`, in seconds or as a `timedelta`, the question counts as refused.
    """

    reason: str
    payload: Any = None
    expires_after: float | None = field(default=None, converter=optional_seconds)


@frozen
class PendingToolCall:
    """A call that waits for an answer. With `needs_output`, an output must follow its approval.

    `made_by` is the call of the program that asks, if one does. In code mode it holds the code.
    `due_at_ms` is when the wait ends by itself: a timer's time, or a question's deadline. A
    deadline comes `expires_after` seconds after the root run first pauses with the question.
    """

    call: ToolCall
    kind: PendingKind
    reason: str
    payload: Any = None
    needs_output: bool = False
    due_at_ms: int | None = None
    made_by: ToolCall | None = None
    expires_after: float | None = None


@frozen
class ForkOrigin:
    """The snapshot that a fork started from."""

    run_id: str
    seq: int


@frozen
class HumanPause:
    """Why a run waits, and for what.

    Show `waiting_messages` to whoever answers: the user sent them meanwhile, and the model has
    not seen them. `forked_from` is set in a fork. `due_at_ms` is the earliest timer or deadline.
    """

    id: str
    reason: str
    payload: Any
    kind: PauseKind
    pending_tool_calls: Sequence[PendingToolCall] = ()
    waiting_messages: Sequence[Message] = ()
    forked_from: ForkOrigin | None = None
    due_at_ms: int | None = None


@frozen
class ToolDecision:
    """An approval or a rejection of one call. `input` replaces an approved call's arguments."""

    tool_call_id: str
    reason: str | None = None
    input: Any = None
    by: str | None = None


@frozen
class ToolOutput:
    """The result of an external or interrupted call, supplied by the application."""

    tool_call_id: str
    output: Any


@frozen
class RunError:
    """A failure, as data. `status` is the HTTP status, if there was one."""

    kind: str
    message: str
    status: int | None = None
    retryable: bool = False
    request_id: str | None = None
    retry_after: float | None = None


@frozen(slots=False)
class RunStep:
    """One model turn. Its `usage` includes the sub-agents that it called."""

    index: int
    status: Literal["completed", "failed"]
    model_attempts: int
    tool_calls: Sequence[ToolCall] = field(default=(), converter=as_tuple)
    request_id: str | None = None
    provider: str | None = None
    model: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    usage: UsageSummary = NO_USAGE


@frozen(kw_only=True)
class RunRecord:
    """Where a run stands. `version` is that of the definition that last drove it.

    `due_at_ms` is when a run that waits for a time will next be due.
    """

    id: str
    agent_id: str
    model: str
    max_steps: int
    status: RunStatus
    input: Any
    context: Any
    step_count: int
    pause: HumanPause | None
    stop_reason: str | None
    created_at_ms: int
    updated_at_ms: int
    labels: dict[str, str] = Factory(dict)
    error: RunError | None = None
    version: str | None = None
    parent_id: str | None = None
    forked_from: ForkOrigin | None = None
    due_at_ms: int | None = None


class _ListedOnFirstUse:
    """A long run's messages and steps arrive packed, and most callers read none of them."""

    @property
    def messages(self) -> list[Message]:
        return self._listed("messages")

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        vars(self)["messages"] = messages

    @property
    def steps(self) -> list[RunStep]:
        return self._listed("steps")

    @steps.setter
    def steps(self, steps: list[RunStep]) -> None:
        vars(self)["steps"] = steps

    def _listed(self, name: str) -> list[Any]:
        if type(items := vars(self)[name]) is not list:
            items = vars(self)[name] = list(items)
        return items

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "messages": self.messages, "steps": self.steps}


@frozen(kw_only=True, slots=False)
class RunResult(_ListedOnFirstUse, Generic[Output]):
    """A whole snapshot of a run. `output` is `None` until the run completes.

    `waiting_messages` were sent to the run, and join `messages` once its open calls have results.
    `background` has the ids of the runs of the conversation's open background calls.
    """

    run: RunRecord
    steps: list[RunStep]
    output: Output | None
    messages: list[Message]
    usage: UsageSummary
    seq: int
    waiting_messages: list[Message] = Factory(list)
    background: list[str] = Factory(list)

    @property
    def last_message(self) -> Message:
        """`messages[-1]`, without unpacking the rest of a long conversation."""
        return vars(self)["messages"][-1]  # type: ignore[no-any-return]


@frozen
class AgentEvent:
    """Something that happened to a run, heard after it was saved as snapshot `seq`.

    Pass `position` to `runs.watch` as `after` to resume from here. It is `None` for deltas and
    progress, which are not stored.
    """

    event_type: str
    run_id: str
    agent_id: str
    timestamp_ms: int
    details: dict[str, Any]
    seq: int
    position: int | None = None
