"""What a run can wait for. Everything that checks, ends or draws a wait reads its kind."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

from attrs import frozen

from turnwheel.records.model import Message, ToolCall
from turnwheel.records.runs import PauseKind

Answer = Literal["approve", "reject", "output"]


class WaitKind(NamedTuple):
    """One kind of wait.

    `label` heads it on a screen, and `phrase` follows a tool's name in a sentence. `move` begins it
    in `calls.toml`. `misfit` is said to any answer that is not among `answers`. If a deadline or a
    cancel ends it, the model is told `cut_short`, and the outcome is unknown if `may_have_run`.
    """

    name: str
    pause_kind: PauseKind
    label: str
    phrase: str
    move: str
    answers: tuple[Answer, ...]
    misfit: str = ""
    cut_short: str = "Not run"
    may_have_run: bool = False
    is_for_a_person: bool = True
    survives_a_fork: bool = False


APPROVAL = WaitKind(
    "approval",
    pause_kind="tool_approval",
    label="Approval",
    phrase="asks for approval",
    move="ask_approval",
    answers=("approve", "reject"),
    misfit="needs a decision, not an output",
)
EXTERNAL_OUTPUT = WaitKind(
    "external_output",
    pause_kind="external_output",
    label="Output needed",
    phrase="waits for an output",
    move="ask_output",
    answers=("output", "reject"),
    misfit="needs an output, not an approval",
    cut_short="No output was supplied, so the outcome is unknown",
    may_have_run=True,
)
INTERRUPTED = WaitKind(
    "interrupted",
    pause_kind="interrupted",
    label="May have run",
    phrase="asks whether it ran",
    move="interrupt",
    answers=("approve", "output", "reject"),
    may_have_run=True,
)
TIMER = WaitKind(
    "timer",
    pause_kind="timer",
    label="Timer",
    phrase="sleeps",
    move="sleep",
    answers=("output",),
    misfit="sleeps. An output or a cancel ends that",
    cut_short="The tool ran, but its wait ended early",
    may_have_run=True,
    is_for_a_person=False,
    survives_a_fork=True,
)
INPUT = WaitKind(
    "input",
    pause_kind="tool_input",
    label="Input needed",
    phrase="asks a question",
    move="ask_input",
    answers=("output", "reject"),
    misfit="needs the answer as its output, not an approval",
    cut_short="The tool asked a question, and got no answer",
)
# A review holds a whole reply, so it moves no call.
REVIEW = WaitKind(
    "review",
    pause_kind="human_review",
    label="Review",
    phrase="waits for a review",
    move="",
    answers=("approve", "reject"),
)
WAITS = {kind.name: kind for kind in (APPROVAL, EXTERNAL_OUTPUT, INTERRUPTED, TIMER, INPUT, REVIEW)}


@frozen
class Asked:
    """The pause that first showed a question: its id, and the snapshot and time of its start.

    For `failed_ms` since then the run was failed, and so took no answer.
    """

    pause_id: str
    seq: int
    at_ms: int
    failed_ms: int = 0


class InputRequest(NamedTuple):
    """Returned by a tool that needs a person's input, which must fit any `schema` in `payload`.

    The tool is then called again, with the answer and its own `memo` in `ctx.inquiry`.
    """

    text: str
    payload: dict[str, Any]
    memo: str


def pause_seq(pause_id: str) -> int | None:
    """The snapshot that began a pause, which its id holds."""
    named = re.match(r"pause_(\d{1,12})_", pause_id)
    return int(named[1]) if named else None


class Wait(NamedTuple):
    """One thing that a run waits for.

    A review has the `reply` to judge. It has a `call` only if a sub-agent asks it, and is then
    answered under that call's id. With `needs_output`, an output must follow the approval.
    `asked` is `None` until the run has paused with it.
    """

    kind: WaitKind
    reason: str
    payload: Any
    due_at_ms: int | None
    call: ToolCall | None = None
    reply: Message | None = None
    needs_output: bool = False
    asked: Asked | None = None
    made_by: ToolCall | None = None
