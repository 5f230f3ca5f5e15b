"""Turns a caller's messages and context into what a run stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from turnwheel.core.admission import admit
from turnwheel.core.requests import unpaired
from turnwheel.core.state.run import RunState
from turnwheel.errors import InvalidValue, ModelError
from turnwheel.records.attachments import checked_attachments
from turnwheel.records.model import Message, ModelResponse, ToolCall
from turnwheel.records.values import to_json, to_text


def user_turn(input: Any) -> tuple[Message, tuple[Any, ...]]:
    """The message that the model reads, and the input as JSON unless it is that message's text."""
    if isinstance(input, str):
        return Message("user", to_text(input, "The input")), ()
    if isinstance(input, list | tuple) and any(isinstance(item, Message) for item in input):
        raise InvalidValue("The input is one user turn. Pass earlier Messages as history=.")
    if not isinstance(input, Message):
        value = to_json(input, "The input")
        return Message("user", to_text(value, "The input")), (value,)
    if input.role != "user":
        raise InvalidValue("A Message as input must be Message.user(text, images=, files=).")
    attachments = checked_attachments([*input.images, *input.files])
    return Message.user(to_text(input.content, "The input"), *attachments), ()


def checked_history(history: Sequence[Message] | None) -> tuple[Message, ...]:
    """An existing conversation, in which every call has its result. None of them will run."""
    if history is None:
        return ()
    if not isinstance(history, Sequence) or not all(isinstance(m, Message) for m in history):
        raise InvalidValue(
            "history must be a list of Messages, such as an earlier result.messages."
        )
    if not all(
        m.role == "assistant" and isinstance(c, ToolCall) for m in history for c in m.tool_calls
    ):
        raise InvalidValue("In history, tool_calls must be ToolCalls on an assistant's message.")
    if problem := unpaired(history):
        raise InvalidValue(f"In history, {problem}. Each call must be followed by one result.")
    messages: list[Message] = []
    used_ids: set[str] = set()
    calls = {}
    for message in history:
        if message.role == "assistant":
            messages.append(_checked_reply(message, used_ids))
            renamed = zip(message.tool_calls, messages[-1].tool_calls, strict=True)
            calls = {given.id: call for given, call in renamed}
            used_ids.update(call.id for call in calls.values())
        elif message.role == "tool":
            call, said = (
                calls[message.tool_call_id or ""],
                user_turn(evolve(message, role="user"))[0],
            )
            is_error = bool(message.is_error)
            messages.append(
                evolve(said, role="tool", tool_call_id=call.id, name=call.name, is_error=is_error)
            )
        elif message.role == "user":
            messages.append(user_turn(message)[0])
        else:
            raise InvalidValue(
                f"history has the role {message.role!r:.40}. Use user, assistant and tool, and put "
                "a system prompt in the definition's instructions."
            )
    return tuple(
        evolve(checked, hidden=bool(given.hidden), partial=bool(given.partial))
        for checked, given in zip(messages, history, strict=True)
    )


def _checked_reply(message: Message, used_ids: set[str]) -> Message:
    if len({call.id for call in message.tool_calls}) < len(message.tool_calls):
        raise InvalidValue("In history, two calls of one message have the same id.")
    try:
        return admit(ModelResponse(message), used_ids, "history").message
    except ModelError as error:
        raise InvalidValue(f"A message of history cannot be used. {error.message}") from None


def context_keys(state: RunState, context: Any) -> dict[str, Any] | None:
    """The top-level keys that a later turn sets."""
    if context is None:
        return None
    if not isinstance(context, Mapping) or not isinstance(state.context, dict | None):
        raise InvalidValue(
            "On a run that exists, context= sets top-level keys. So it must be a dict, and the "
            "run's context a dict or None."
        )
    return to_json(context, "The context")  # type: ignore[no-any-return]
