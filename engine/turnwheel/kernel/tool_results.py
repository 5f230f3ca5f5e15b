"""The tool messages that the model reads, and the question about a call that may have run."""

from collections.abc import Sequence
from typing import Any

from turnwheel.kernel.changes import CallHeld
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.state import NO_RESULT, OpenCall, RunState, SuppliedOutput
from turnwheel.records.model import File, Image, Message, ToolCall
from turnwheel.records.runs import PendingToolCall
from turnwheel.records.values import set_attachments_apart, to_text

TURN_WAS_OVER = "Not run: its turn was over."
# An error result says one of these if its call had its effect all the same, or may have.
TOOL_RAN = "The tool ran"
MAY_HAVE_RUN = "This call was interrupted and may or may not have run"
_NO_OUTPUT = "No output was supplied, so the outcome is unknown"
_EDITED = "A person edited the arguments before this call ran."


def tool_message(
    call: OpenCall | ToolCall,
    output: Any,
    images: Sequence[Image] = (),
    files: Sequence[File] = (),
    is_error: bool = False,
) -> Message:
    content = to_text(output, f"The result of {call.name!r}")
    return Message("tool", content, (), call.id, call.name, is_error, images, files=files)


def result(call: OpenCall, output: Any, is_error: bool = False) -> Message:
    """The result of a call that ran, which also tells the model of any edit."""
    if isinstance(output, SuppliedOutput):
        output, images, files = output.output, output.images, output.files
    else:
        output, images, files = set_attachments_apart(output)
    if call.arguments.is_edited:
        body = output if is_error else {"result": output}
        output = {"note": _EDITED, "arguments": call.arguments.shown, **body}
    return tool_message(call, output, images, files, is_error)


def failure(call: OpenCall, problem: str, **details: str) -> Message:
    return result(call, {"error": problem, **details}, is_error=True)


def refusal(call: OpenCall, reason: str) -> Message:
    """The result of a call that does not run."""
    return tool_message(call, {"error": reason}, is_error=True)


def may_have_had_effect(message: Message) -> bool:
    """Whether this is the result of a call that is not known to have failed or been refused."""
    signs = (sign in message.content for sign in (TOOL_RAN, MAY_HAVE_RUN, _NO_OUTPUT))
    return message.role == "tool" and (not message.is_error or any(signs))


def interruption(call: OpenCall, finding: str | None = None) -> CallHeld:
    """Ask a person about a call that may have run. `finding` is what came of `reconcile`."""
    cause = call.doubt.reason if call.doubt else NO_RESULT
    advice = finding or "If the tool changes nothing, mark it read_only=True"
    reason = f"{cause}. It may have run, or may still be running. {advice}"
    return CallHeld(PendingToolCall(call.call, "interrupted", reason))


def not_run(call: OpenCall, reason: str) -> Message:
    """Closes a call whose wait was cut short, with what is known of its effect."""
    if call.phase is Phase.AWAITING_OUTPUT:
        return refusal(call, f"{_NO_OUTPUT}: {reason}.")
    if call.phase is Phase.SLEEPING:
        return refusal(call, f"{TOOL_RAN}, but its wait ended early: {reason}.")
    return refusal(call, f"Not run: {reason}.")


def close_unstarted(state: RunState, reason: str) -> tuple[Message, ...]:
    """Results for the open calls whose outcome is not in doubt."""
    return tuple(not_run(call, reason) for call in state.calls.values() if not call.may_have_run)
