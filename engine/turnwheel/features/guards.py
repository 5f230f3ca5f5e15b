"""What a user's words and the model's must pass: `check_input`, a type and `check_output`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import msgspec
from attrs import evolve

from turnwheel.errors import AgentError, Blocked, ConfigError, Retry
from turnwheel.kernel.changes import Created, Replied
from turnwheel.kernel.open_calls import Answers, SuppliedOutput
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.state import HOOK_ERROR, PointInRun, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import RunError
from turnwheel.records.values import checked_attachments, copy_json, json_text, to_json, to_text
from turnwheel.runtime.io import IO
from turnwheel.runtime.parts import AgentParts

_ESCAPE = re.compile(r"\\\\|(\\[bfnrt]|\\u00[01][0-9a-f])")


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
        return evolve(
            Message.user(to_text(checked.content, "The input"), *attachments), id=message.id
        )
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


async def check_answers_of_user(
    io: IO, agent: AgentParts | None, state: RunState, answers: Answers, deps: Any = None
) -> Answers:
    """An end user's reasons, outputs and `human_input`, as `check_input` lets them in."""

    async def checked(message: Message) -> Message:
        if agent and agent.definition.id == state.origin.agent_id:
            return await agent.checked_input(io, state, message, deps)
        if state.driving.checks_input:
            raise ConfigError(
                f"Agent {state.origin.agent_id!r} checks its input, so a user's words must go "
                "through its code. Use that agent's runs.answer."
            )
        return message

    async def words(text: str | None) -> str | None:
        return text and (await checked(Message.user(text))).content

    async def output(given: SuppliedOutput) -> SuppliedOutput:
        text = given.output if type(given.output) is str else _readable_json(given.output)
        passed = await checked(Message.user(text, given.images, given.files))
        value = given.output if passed.content == text else _in_place_of(given, passed.content)
        return SuppliedOutput(given.tool_call_id, value, passed.images, passed.files)

    return evolve(
        answers,
        approvals=[evolve(each, reason=await words(each.reason)) for each in answers.approvals],
        rejections=[evolve(each, reason=await words(each.reason)) for each in answers.rejections],
        tool_outputs=[await output(each) for each in answers.tool_outputs],
        human_input=await words(answers.human_input),
    )


def _readable_json(value: Any) -> str:
    """JSON with real line breaks in its strings, since the `n` of an escape could hide a word."""
    text = json_text(value)
    return _ESCAPE.sub(lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text)


def _in_place_of(given: SuppliedOutput, text: str) -> Any:
    """A program reads an output as a value, so JSON stays JSON if the hook has left it whole."""
    if type(given.output) is not str:
        with suppress(ValueError):
            return to_json(json.loads(text, strict=False), "The checked output")
    return text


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
    """Nothing of a reply reaches the user unless the hook has passed it."""
    response = answer.response
    if facts.definition.holds_text:  # The hook never sees the narration.
        message = evolve(response.message, narration="")
        answer.response = evolve(response, message=message)
    if answer.final:
        yield from _check_answer(state, facts, answer)
    elif response.message.content.strip() and not answer.feedback:
        text = yield from _text_on_the_way(state, facts, response.message.content)
        answer.replacement = None if text == response.message.content else text


def _text_on_the_way(state: RunState, facts: Facts, text: str) -> Deciding[str]:
    """What stays of the text that comes with calls. They go ahead, even if it does not pass."""
    definition = facts.definition
    assert definition.check_output
    if definition.output_shape:  # The hook takes only values of that type.
        return "" if definition.holds_text else text
    view = facts.view(state)
    view.is_final = False
    with suppress(Exception):
        checked = yield CallHook(definition.check_output, (text, view))
        if isinstance(checked, str):
            return to_text(checked, "Its replacement")
    return ""


def _check_answer(state: RunState, facts: Facts, answer: Replied) -> Deciding[None]:
    """A final answer stands as it is, or is replaced, sent back or refused."""
    definition = facts.definition
    assert definition.check_output
    shape, given = definition.output_shape, (answer.output or [answer.message.content])[0]
    try:
        output = shape.convert(given) if shape and shape.convert else copy_json(given)
        before = to_json(output, "The output")
        checked = yield CallHook(definition.check_output, (output, facts.view(state)))
        if (after := to_json(checked, "Its replacement")) != before:
            _replace(facts, answer, after)
    except Retry as retry:
        why = to_text(retry.message, "The reason")
        feedback = f"That answer was not accepted: {why}"
        _send_back(state, facts, answer, feedback, f"The answer did not pass check_output: {why}")
    except Exception as cause:
        problem = f"check_output of agent {definition.id!r} failed: {facts.describe(cause)}"
        answer.final, answer.output, answer.traceback = False, (), facts.traceback(cause)
        answer.error = RunError(HOOK_ERROR, problem)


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
