"""Puts user messages to `check_input`, and final answers to `check_output`."""

from __future__ import annotations

from typing import Any

import msgspec
from attrs import evolve

from turnwheel.errors import AgentError, Blocked, ConfigError, Retry
from turnwheel.kernel.changes import Replied
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.state import HOOK_ERROR, PointInRun, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import RunError
from turnwheel.records.values import checked_attachments, copy_json, to_json, to_text


def check_input(
    state: RunState, facts: Facts, message: Message, position: int
) -> Deciding[Message]:
    """The message as it may be stored. The hook sees the first `position` messages of the run."""
    hook, conversation = facts.definition.check_input, state.conversation
    assert hook
    point = PointInRun(position, conversation.step_count, state.spending.usage, state.context)
    try:
        checked = yield CallHook(hook, (message, facts.view(state, point)))
        if isinstance(checked, str):
            checked = evolve(message, content=checked)
        if not isinstance(checked, Message) or checked.role != "user":
            raise ConfigError("It must return the message, another user message, or text.")
        attachments = checked_attachments([*checked.images, *checked.files])
        return Message.user(to_text(checked.content, "The input"), *attachments)
    except Blocked:
        raise
    except Exception as error:
        problem = facts.describe(error)
    # This is raised outside the handler, so that it does not carry the unscrubbed error along.
    raise AgentError(f"check_input of agent {facts.definition.id!r} failed: {problem}")


def check_output(state: RunState, facts: Facts, answer: Replied) -> Deciding[Replied]:
    """A final answer as it stands, replaced, sent back or refused."""
    definition, response = facts.definition, answer.response
    assert definition.check_output
    shape, given = definition.output_shape, (answer.output or [response.message.content])[0]
    try:
        output = shape.convert(given) if shape and shape.convert else copy_json(given)
        before = to_json(output, "The output")
        checked = yield CallHook(definition.check_output, (output, facts.view(state)))
        after = to_json(checked, "Its replacement")
        return _passed(facts, answer) if after == before else _replaced(facts, answer, after)
    except Retry as retry:
        why = to_text(retry.message, "The reason")
        if state.request.invalid_outputs < definition.output_retries:
            return Replied(response, feedback=Message.user(f"That answer was not accepted: {why}"))
        error = RunError(
            "invalid_output", f"The answer did not pass check_output: {why}", retryable=True
        )
    except Exception as cause:
        problem = f"check_output of agent {definition.id!r} failed: {facts.describe(cause)}"
        error = RunError(HOOK_ERROR, problem)
    return Replied(response, error=error)


def _passed(facts: Facts, answer: Replied) -> Replied:
    """The hook has not seen the answer's narration, so that is not kept to be shown with it."""
    response = answer.response
    if response.message.narration and facts.definition.holds_text:
        answer.response = evolve(response, message=evolve(response.message, narration=""))
    return answer


def _replaced(facts: Facts, answer: Replied, output: Any) -> Replied:
    shape = facts.definition.output_shape
    if shape is None:
        if not isinstance(output, str) or not output.strip():
            raise ConfigError("It must return the output, or other text that is not blank.")
        return evolve(answer, replacement=output)
    if problem := shape.mismatch(output):
        raise ConfigError(f"It must return the output, or another of its type: {problem}")
    return evolve(answer, output=(output,), replacement=msgspec.json.encode(output).decode())
