"""The options of the calls that make and drive runs. Each is declared here, once."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from turnwheel.core.state.run import Overrides
from turnwheel.definition.agent import check_model, clamp_steps
from turnwheel.errors import ConfigError
from turnwheel.records.budget import Budget
from turnwheel.records.model import Message
from turnwheel.records.runs import RunResult, ToolDecision, ToolOutput
from turnwheel.records.storage import Store
from turnwheel.records.times import Moment
from turnwheel.runtime.observers import OnEvent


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


class RunOptions(NewRunOptions, DriveOptions, total=False): ...


class SubmitOptions(NewRunOptions, total=False):
    start_at: Moment | None


class ContinueOptions(AnswerOptions, DriveOptions, total=False):
    context: Any


class FollowUpOptions(DriveOptions, total=False):
    key: str | None
    context: Any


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
