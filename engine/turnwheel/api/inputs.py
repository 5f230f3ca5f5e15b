"""The options of the calls that make and drive runs, and what a run stores of them."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict, get_args

from attrs import evolve

from turnwheel.definition.agent import check_model, clamp_steps
from turnwheel.errors import ConfigError, InvalidAnswer, InvalidValue, ModelError
from turnwheel.kernel.calls import tool_message
from turnwheel.kernel.model_turn import admit, unpaired
from turnwheel.kernel.open_calls import Answers, SuppliedOutput
from turnwheel.kernel.state import Overrides
from turnwheel.records.model import CallOutcome, Message, ModelResponse, ToolCall
from turnwheel.records.runs import Moment, RunResult, ToolDecision, ToolOutput
from turnwheel.records.spending import Budget
from turnwheel.records.store import Store
from turnwheel.records.values import (
    check_name,
    checked_attachments,
    set_attachments_apart,
    to_json,
    to_text,
)
from turnwheel.runtime.parts import OnEvent


class OverrideOptions(TypedDict, total=False):
    """These take the place of the definition's for the rest of the run."""

    model: str | None
    max_steps: int | None
    budget: Budget | None


class DriveOptions(OverrideOptions, total=False):
    deps: Any
    on_event: OnEvent | None


class NewRunOptions(OverrideOptions, total=False):
    context: Any
    run_id: str | None
    labels: Mapping[str, str] | None
    history: Sequence[Message] | None


class AnswerOptions(TypedDict, total=False):
    human_input: str | None
    accept: bool
    approvals: Iterable[str | ToolDecision]
    rejections: Iterable[str | ToolDecision]
    tool_outputs: Iterable[ToolOutput]
    pause_id: str | None
    from_user: bool


class RunOptions(NewRunOptions, DriveOptions, total=False): ...


class SubmitOptions(NewRunOptions, total=False):
    start_at: Moment | None


class ContinueOptions(AnswerOptions, DriveOptions, total=False):
    context: Any


class RegenerateOptions(DriveOptions, total=False):
    key: str | None
    context: Any


class FollowUpOptions(RegenerateOptions, total=False):
    replacing: int | None


class Flag(Protocol):
    """An `Event` of `threading` or of `asyncio`."""

    def is_set(self) -> bool: ...


class WorkOptions(TypedDict, total=False):
    concurrency: int
    labels: Mapping[str, str] | None
    retry_failed: bool
    grace_seconds: float
    on_event: OnEvent | None
    stop: Flag | None


class ForkOptions(DriveOptions, total=False):
    tool_outputs: Iterable[ToolOutput]
    message: Any
    live_tools: Collection[str]
    run_id: str | None


class StreamOptions(RunOptions, ContinueOptions, FollowUpOptions, total=False): ...


class RerunOptions(TypedDict, total=False):
    """`into` is a store's URL or a store, by default in memory. `score` rates a `RunResult`."""

    into: str | Store | None
    model: str | None
    live_tools: Collection[str]
    score: Callable[[RunResult[Any]], float | Awaitable[float | None] | None] | None
    max_cost: float | None
    deps: Any


def check_keywords(name: str, given: Collection[str], known: Collection[str]) -> None:
    for keyword in given:
        if keyword not in known:
            raise TypeError(f"{name}() has no argument {keyword!r}. It takes {', '.join(known)}.")


def overrides_of(options: OverrideOptions) -> Overrides | None:
    model, max_steps, budget = options.get("model"), options.get("max_steps"), options.get("budget")
    if model is None and max_steps is None and budget is None:
        return None
    if not isinstance(budget, Budget | None):
        raise ConfigError(f"budget must be a Budget, not {type(budget).__name__}.")
    return Overrides(
        None if model is None else check_model(model),
        None if max_steps is None else clamp_steps(max_steps),
        budget,
    )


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
    message = Message.user(to_text(input.content, "The input"), *attachments)
    return evolve(message, id=input.id and check_name(input.id, "A message's id")), ()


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
            call = calls[message.tool_call_id or ""]
            said, _ = user_turn(evolve(message, role="user"))
            outcome: CallOutcome = "error" if message.is_error else "ok"
            if message.is_error and message.outcome in get_args(CallOutcome)[1:]:
                outcome = message.outcome or outcome
            messages.append(tool_message(call, said.content, said.images, said.files, outcome))
        elif message.role == "user":
            messages.append(user_turn(message)[0])
        else:
            raise InvalidValue(
                f"history has the role {message.role!r:.40}. Use user, assistant and tool, and put "
                "a system prompt in the definition's instructions."
            )
    return tuple(
        evolve(
            checked,
            hidden=bool(given.hidden),
            partial=bool(given.partial),
            edited_input=to_json(given.edited_input, "An edited input"),
        )
        for checked, given in zip(messages, history, strict=True)
    )


def _checked_reply(message: Message, used_ids: set[str]) -> Message:
    if len({call.id for call in message.tool_calls}) < len(message.tool_calls):
        raise InvalidValue("In history, two calls of one message have the same id.")
    try:
        return admit(ModelResponse(message), used_ids, "history").message
    except ModelError as error:
        raise InvalidValue(f"A message of history cannot be used. {error.message}") from None


def answers_of(run: object, options: AnswerOptions) -> Answers:
    """A `RunResult` names the pause that it shows."""
    human_input, accept = options.get("human_input"), options.get("accept", False)
    pause_id = options.get("pause_id")
    if human_input is not None and not (isinstance(human_input, str) and human_input.strip()):
        raise InvalidAnswer("human_input must be text that is not blank.")
    if not isinstance(accept, bool):
        raise InvalidAnswer(f"accept must be True or False, not {accept!r}.")
    if pause_id is None and isinstance(run, RunResult):
        pause_id = run.run.pause.id if run.run.pause else f"none at snapshot {run.seq}"
    try:
        return Answers(
            tuple(map(_decision, _listed(options.get("approvals", ()), "approvals"))),
            tuple(map(_decision, _listed(options.get("rejections", ()), "rejections"))),
            outputs_of(options.get("tool_outputs", ())),
            human_input and to_text(human_input, "human_input"),
            accept,
            pause_id,
        )
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def outputs_of(tool_outputs: Iterable[ToolOutput]) -> tuple[SuppliedOutput, ...]:
    try:
        return tuple(map(_output, _listed(tool_outputs, "tool_outputs")))
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def _listed(items: Iterable[Any], name: str) -> Iterable[Any]:
    if isinstance(items, str | dict) or not isinstance(items, Iterable):
        raise InvalidAnswer(f"{name} must be a list, not {type(items).__name__}.")
    return items


def _decision(item: object) -> ToolDecision:
    if isinstance(item, str):
        return ToolDecision(item)
    if not isinstance(item, ToolDecision) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"A decision is a call's id or a ToolDecision(id), not {item!r:.80}.")
    if not isinstance(item.reason, str | None) or not isinstance(item.by, str | None):
        raise InvalidAnswer(
            "A ToolDecision's reason and by must be text. Edited arguments go in input=, and a "
            "refusal in rejections=."
        )
    reason, by = (None if x is None else to_text(x, "A decision") for x in (item.reason, item.by))
    return ToolDecision(item.tool_call_id, reason, to_json(item.input, "An edited input"), by)


def _output(item: object) -> SuppliedOutput:
    if not isinstance(item, ToolOutput) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"An output is a ToolOutput(tool_call_id, output), not {item!r:.80}.")
    output, images, files = set_attachments_apart(item.output)
    return SuppliedOutput(
        item.tool_call_id, to_json(output, "A tool output", for_model=True), images, files
    )
