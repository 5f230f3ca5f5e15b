"""The tool messages that the model reads, and the question about a call that may have run."""

from collections.abc import Sequence
from typing import Any

from turnwheel.kernel.changes import CallHeld
from turnwheel.kernel.state import NO_RESULT, OpenCall, RunState, SuppliedOutput
from turnwheel.kernel.waits import APPROVAL
from turnwheel.records.model import CallOutcome, File, Image, Message, ToolCall
from turnwheel.records.runs import PendingToolCall
from turnwheel.records.values import set_attachments_apart, to_text

TURN_WAS_OVER = "Not run: its turn was over."
_EDITED = "A person edited the arguments before this call ran."


def tool_message(
    call: OpenCall | ToolCall,
    output: Any,
    images: Sequence[Image] = (),
    files: Sequence[File] = (),
    outcome: CallOutcome = "ok",
) -> Message:
    content = to_text(output, f"The result of {call.name!r}")
    return Message(
        "tool",
        content,
        (),
        call.id,
        call.name,
        outcome != "ok",
        images,
        files=files,
        outcome=outcome,
    )


def result(call: OpenCall, output: Any, outcome: CallOutcome = "ok") -> Message:
    """The result of a call that ran, which also tells the model of any edit."""
    if isinstance(output, SuppliedOutput):
        output, images, files = output.output, output.images, output.files
    else:
        output, images, files = set_attachments_apart(output)
    if call.arguments.is_edited:
        body = {"result": output} if outcome == "ok" else output
        output = {"note": _EDITED, "arguments": call.arguments.shown, **body}
    return tool_message(call, output, images, files, outcome)


def failure(
    call: OpenCall, problem: str, outcome: CallOutcome = "error", **details: str
) -> Message:
    return result(call, {"error": problem, **details}, outcome)


def refusal(call: OpenCall, reason: str, outcome: CallOutcome = "refused") -> Message:
    """The result of a call that does not run."""
    return tool_message(call, {"error": reason}, outcome=outcome)


def interruption(call: OpenCall, finding: str | None = None) -> CallHeld:
    """Ask a person about a call that may have run. `finding` is what came of `reconcile`."""
    cause = call.doubt.reason if call.doubt else NO_RESULT
    advice = finding or "If the tool changes nothing, mark it read_only=True"
    reason = f"{cause}. It may have run, or may still be running. {advice}"
    return CallHeld(PendingToolCall(call.call, "interrupted", reason))


def not_run(call: OpenCall, reason: str, outcome: CallOutcome) -> Message:
    """Closes a call whose wait was cut short, with what is known of its effect."""
    kind = call.wait_kind or APPROVAL
    return refusal(
        call, f"{kind.cut_short}: {reason}.", "unknown" if kind.may_have_run else outcome
    )


def close_unstarted(state: RunState, reason: str, outcome: CallOutcome) -> tuple[Message, ...]:
    """Results for the open calls whose outcome is not in doubt."""
    calls = state.calls.values()
    return tuple(not_run(call, reason, outcome) for call in calls if not call.may_have_run)
