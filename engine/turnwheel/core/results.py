"""The tool messages that the model reads."""

from typing import Any

from turnwheel.core.state import OpenCall, RunState
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.values import to_text

_EDITED = "A person edited the arguments before this call ran."


def tool_message(call: ToolCall, value: Any, is_error: bool = False) -> Message:
    content = to_text(value, f"The result of {call.name!r}")
    return Message("tool", content, (), call.id, call.name, is_error)


def result_of(open_call: OpenCall, output: Any, is_error: bool = False) -> Message:
    """The result of a call that ran, which also tells the model of any edit."""
    call = open_call.call
    if call is not open_call.asked and call != open_call.asked:
        body = output if is_error else {"result": output}
        output = {"note": _EDITED, "arguments": call.input, **body}
    return tool_message(call, output, is_error)


def failure_of(open_call: OpenCall, problem: str) -> Message:
    return result_of(open_call, {"error": problem}, is_error=True)


def refusal_of(call: ToolCall, reason: str) -> Message:
    """The result of a call that does not run."""
    return tool_message(call, {"error": reason}, is_error=True)


def close_unstarted(state: RunState, reason: str) -> tuple[Message, ...]:
    """Results for the open calls that Turnwheel never dispatched."""
    return tuple(
        refusal_of(
            open_call.call,
            f"No output was supplied, so the outcome is unknown: {reason}."
            if any(pending.kind == "external_output" for pending in open_call.waits)
            else f"Not run: {reason}.",
        )
        for open_call in state.calls.values()
        if not open_call.started
    )
