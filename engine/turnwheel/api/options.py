"""Turns a caller's arguments into what a run stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from turnwheel.core.answers import Decisions
from turnwheel.core.state import Overrides
from turnwheel.definition.agent import check_model, clamp_steps
from turnwheel.errors import ConfigError, InvalidValue
from turnwheel.records.budget import Budget
from turnwheel.records.model import Image, Message
from turnwheel.records.runs import ToolOutput
from turnwheel.records.values import to_json, to_text


class StreamOptions(TypedDict, total=False):
    """The keyword arguments of `run`, `continue_run` and `follow_up`."""

    context: Any
    run_id: str | None
    labels: Mapping[str, str] | None
    human_input: str | None
    accept: bool
    approvals: Decisions
    rejections: Decisions
    tool_outputs: Iterable[ToolOutput]
    pause_id: str | None
    key: str | None
    model: str | None
    max_steps: int | None
    budget: Budget | None
    deps: Any


def overrides_of(
    model: str | None, max_steps: int | None, budget: Budget | None
) -> Overrides | None:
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
        raise InvalidValue("The input is one user turn, not a list of Messages. See follow_up.")
    if not isinstance(input, Message):
        value = to_json(input, "The input")
        return Message("user", to_text(value, "The input")), (value,)
    if input.role != "user" or not all(isinstance(image, Image) for image in input.images):
        raise InvalidValue("A Message as input must be Message.user(text, images=[Image(...)]).")
    images = [Image(to_text(image.url, "An image")) for image in input.images]
    return Message.user(to_text(input.content, "The input"), images), ()
