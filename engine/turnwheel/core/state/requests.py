"""The latest model request, and the attempts at it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import Factory, define, frozen

from turnwheel.records.model import (
    DEFAULT_SETTINGS,
    NO_USAGE,
    Message,
    ModelSettings,
    ToolSpec,
    UsageSummary,
)


@define
class RequestOptions:
    """The parts of a model request other than its messages. An empty schema means free text."""

    model: str = ""
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    settings: ModelSettings = DEFAULT_SETTINGS
    output_schema: dict[str, Any] = Factory(dict)


@frozen
class ViewPart:
    """A range of the conversation, or one message that was made for the request."""

    start: int = 0
    stop: int = 0
    message: Message | None = None


@frozen
class SummaryRequest:
    """A request to summarise the first `through` messages, each clipped to `clip` characters."""

    model: str
    instructions: str
    through: int
    clip: int


@define
class PointInRun:
    """How far the run had come at some point."""

    message_count: int = 0
    step_index: int = 0
    usage: UsageSummary = NO_USAGE
    context: Any = None


@define
class Attempts:
    """The failures at one step: `failed` in all, `retries` with this model, and `fallbacks`."""

    failed: int = 0
    retries: int = 0
    fallbacks: int = 0
    delay: float = 0.0


@define
class Request:
    """`view` is what the model is shown, unless that is the whole conversation.

    Each entry of it is the index of a message, or a message that is not in the conversation.
    """

    options: RequestOptions = Factory(RequestOptions)
    view: list[int | Message] | None = None
    made_at: PointInRun = Factory(PointInRun)
    attempts: Attempts = Factory(Attempts)
    invalid_outputs: int = 0
    summarising: SummaryRequest | None = None
    counted_tokens: int = 0  # The provider counted this many for the first `counted_messages`.
    counted_messages: int = 0
    has_overflowed: bool = False
    fitting_tokens: int | None = None

    @property
    def model(self) -> str:
        return self.summarising.model if self.summarising else self.options.model
