"""Clips a result that is too large to show, and lets the model page through the rest."""

from __future__ import annotations

from turnwheel.kernel.changes import CallFinished
from turnwheel.kernel.state import OpenCall, RunState
from turnwheel.kernel.tool_results import failure, result
from turnwheel.records.model import Message, ToolSpec

READ_RESULT = ToolSpec(
    "read_clipped_result",
    "Read on in a tool result that was shown clipped.",
    {
        "type": "object",
        "properties": {
            "tool_call_id": {"type": "string"},
            "offset": {"type": "integer", "description": "The first character to read."},
        },
        "required": ["tool_call_id", "offset"],
        "additionalProperties": False,
    },
)
_NOTE_CHARACTERS = 250  # This leaves room for the note, so that a page is never clipped in turn.


def clip_length(token_limit: int) -> int:
    """The most characters of one result that are shown: about a quarter of the limit."""
    return max(token_limit, 2 * _NOTE_CHARACTERS)


def clip(message: Message, most: int, offset: int = 0) -> str:
    """The part of a result from `offset` on, with directions to the next."""
    text, end = message.content, offset + most - _NOTE_CHARACTERS
    if end >= len(text):
        return text[offset:]
    return (
        f"{text[offset:end]}\n[Clipped at character {end} of {len(text)}. To read on, call "
        f"{READ_RESULT.id} with tool_call_id {message.tool_call_id!r} and offset {end}.]"
    )


def read_result(state: RunState, call: OpenCall, most: int) -> CallFinished:
    """Answers the model from the record, so no tool runs."""
    asked = call.asked if isinstance(call.asked, dict) else {}
    call_id, offset = asked.get("tool_call_id"), asked.get("offset")
    results = (
        message for message in reversed(state.conversation.messages) if message.role == "tool"
    )
    found = next((message for message in results if message.tool_call_id == call_id), None)
    if found is None:
        return CallFinished(failure(call, f"No result has the tool_call_id {call_id!r:.80}."))
    if not isinstance(offset, int | float) or not 0 <= offset < len(found.content):
        return CallFinished(failure(call, f"offset must be from 0 to {len(found.content) - 1}."))
    return CallFinished(result(call, clip(found, most, int(offset))))
