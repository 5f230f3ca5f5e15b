"""What a user's message and a final answer must pass: `check_input`, a type and `check_output`."""

from __future__ import annotations

import re
from typing import Any

import msgspec
from attrs import evolve

from turnwheel.errors import AgentError, Blocked, ConfigError, Retry
from turnwheel.kernel.changes import Created, Replied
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


def check_first_turn(draft: RunState, facts: Facts, created: Created) -> Deciding[Created]:
    """Put a new run's user messages to the hook, which sees the run as the `draft` has it."""
    messages = draft.conversation.messages
    for position, message in enumerate(messages):
        if message.role == "user":
            checked = yield from check_input(draft, facts, message, position)
            messages[position] = evolve(checked, hidden=message.hidden)
    *history, message = messages
    input = created.input if message == created.message else ()
    return evolve(created, message=message, history=tuple(history), input=input)


_CODE_FENCE = re.compile(r"\A\s*```\w*\n(.*)```\s*\Z", re.DOTALL)


def check_type(state: RunState, facts: Facts, answer: Replied) -> None:
    """A final answer is read as the agent's `output_type`, sent back or refused."""
    shape = facts.definition.output_shape
    if not (shape and answer.final):
        return
    try:
        value = to_json(msgspec.json.decode(_CODE_FENCE.sub(r"\1", answer.message.content)), "It")
        problem = shape.problem(value)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    if problem is None:
        answer.output = (value,)
        return
    schema = msgspec.json.encode(shape.schema).decode()
    feedback = f"That answer is invalid: {problem}\nReply with only JSON of this schema: {schema}"
    # The problem may quote the answer, and errors reach events and logs.
    detail = "." if facts.definition.holds_text else f": {problem}"
    _send_back(
        state, facts, answer, feedback, f"The model's answer does not fit output_type{detail}"
    )


def _send_back(state: RunState, facts: Facts, answer: Replied, feedback: str, error: str) -> None:
    """The model gets `feedback`, until its retries are spent and the run fails with `error`."""
    answer.final, answer.output = False, ()
    if state.request.invalid_outputs < facts.definition.output_retries:
        answer.feedback = Message.user(feedback)
    else:
        answer.error = RunError("invalid_output", error, retryable=True)


def check_output(state: RunState, facts: Facts, answer: Replied) -> Deciding[None]:
    """A final answer stands as it is, or is replaced, sent back or refused."""
    definition, response = facts.definition, answer.response
    if not (definition.check_output and answer.final):
        return
    shape, given = definition.output_shape, (answer.output or [response.message.content])[0]
    try:
        output = shape.convert(given) if shape and shape.convert else copy_json(given)
        before = to_json(output, "The output")
        checked = yield CallHook(definition.check_output, (output, facts.view(state)))
        if (after := to_json(checked, "Its replacement")) != before:
            _replace(facts, answer, after)
        elif response.message.narration and definition.holds_text:
            # The hook has not seen the narration, so that is not kept to be shown with the answer.
            answer.response = evolve(response, message=evolve(response.message, narration=""))
    except Retry as retry:
        why = to_text(retry.message, "The reason")
        feedback = f"That answer was not accepted: {why}"
        _send_back(state, facts, answer, feedback, f"The answer did not pass check_output: {why}")
    except Exception as cause:
        problem = f"check_output of agent {definition.id!r} failed: {facts.describe(cause)}"
        answer.final, answer.output, answer.error = False, (), RunError(HOOK_ERROR, problem)


def _replace(facts: Facts, answer: Replied, output: Any) -> None:
    shape = facts.definition.output_shape
    if shape is None:
        if not isinstance(output, str) or not output.strip():
            raise ConfigError("It must return the output, or other text that is not blank.")
        answer.replacement = output
    elif problem := shape.mismatch(output):
        raise ConfigError(f"It must return the output, or another of its type: {problem}")
    else:
        answer.output, answer.replacement = (output,), msgspec.json.encode(output).decode()
