"""What passes between the engine and a model client."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from attrs import field, frozen

from turnwheel.errors import InvalidValue

CallOutcome = Literal["ok", "error", "refused", "rejected", "expired", "cancelled", "unknown"]
_PLUGIN_PREFIX = re.compile(r"([A-Za-z][\w-]*):(.*)", re.DOTALL)


def as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """`tuple` as a converter. mypy cannot read the builtin as one, and attrs does so slowly."""
    return tuple(items)


def split_model(model: str) -> tuple[str, str]:
    """The plugin that a model string names, and the model's name within it."""
    match = _PLUGIN_PREFIX.fullmatch(model)
    return (match[1], match[2]) if match else ("phaseo", model)


@frozen
class ToolCall:
    """A call that the model asked for. `input` is the raw text if that was not a JSON object."""

    id: str
    name: str
    input: Any

    @classmethod
    def parse(cls, id: str, name: str, arguments: str) -> ToolCall:
        """Build a call from arguments as JSON text. Blank text means no arguments."""
        try:
            input = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            input = None
        return cls(id, name, input if isinstance(input, dict) else arguments)


@frozen
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    id: str
    description: str
    parameters: dict[str, Any]


@frozen
class Image:
    """An image attached to a user message or a tool's result, as an `https:` or `data:` URL."""

    url: str
    name: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Image:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | Path) -> Image:
        import mimetypes

        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith("image/"):
            raise InvalidValue(f"{path} is not named like an image. Use Image.from_bytes.")
        return cls.from_bytes(Path(path).read_bytes(), media_type)


@frozen
class File:
    """A document, such as a PDF, as an `https:` or `data:` URL. The model is told its `name`."""

    url: str
    name: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str, name: str | None = None) -> File:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}", name)

    @classmethod
    def from_file(cls, path: str | Path) -> File:
        import mimetypes

        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        return cls.from_bytes(Path(path).read_bytes(), media_type, Path(path).name)


@frozen
class Citation:
    """A source that a reply cites, for the part of its text from `start` up to `end`."""

    url: str | None = None
    title: str | None = None
    quote: str | None = None
    start: int | None = None
    end: int | None = None


@frozen
class ProviderData:
    """Opaque JSON, such as signed reasoning, that goes back only to the client that made it."""

    producer: str
    data: Any


@frozen(slots=False)  # With this many fields, one without slots is made twice as fast.
class Message:
    """One entry of a conversation.

    `narration` is what the model said on the way to `content`, such as "Let me search for that."
    `reasoning` is as much of its thinking as the provider shows. It is never sent to a model.
    Never show the end user a `hidden` message: it is a draft that has not passed its review or
    check, or the note that answered one. A `partial` reply was cut short by a cancel.

    With `background`, a result says only that its call has begun, and a hidden message in the
    user's role is data about earlier calls, such as how a background call ended.

    A tool's result has an `outcome`: `ok`, `error`, `refused` (it was never fit to run),
    `rejected`, `expired`, `cancelled` or `unknown` (it may have had its effect). An `error` is
    `partial` if a sub-agent or a program failed after some of its effects. If a person edited the
    call, `edited_input` has the arguments that it ran with.
    """

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: Sequence[ToolCall] = field(default=(), converter=as_tuple)
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    images: Sequence[Image] = field(default=(), converter=as_tuple)
    provider_data: ProviderData | None = None
    files: Sequence[File] = field(default=(), converter=as_tuple)
    citations: Sequence[Citation] = field(default=(), converter=as_tuple)
    narration: str = ""
    hidden: bool = False
    partial: bool = False
    outcome: CallOutcome | None = None
    reasoning: str = ""
    id: str | None = None  # Whoever sends a user's message may name it. No model sees this.
    background: bool = False
    edited_input: Any = field(default=None, eq=False)  # Formats 1 and 2 have it only in `content`.

    def __attrs_post_init__(self) -> None:
        if type(self.content) is list:  # type: ignore[comparison-overlap]
            raise InvalidValue(
                "A Message's content is text, not a list of blocks. Attach the rest, as in "
                "Message.user(text, images=[Image(url)], files=[File(url)])."
            )
        if self.outcome is None and self.role == "tool":
            object.__setattr__(self, "outcome", "error" if self.is_error else "ok")

    @classmethod
    def user(cls, text: str, images: Iterable[Image] = (), files: Iterable[File] = ()) -> Message:
        return cls("user", text, images=tuple(images), files=tuple(files))

    @classmethod
    def assistant(cls, text: str = "", tool_calls: Iterable[ToolCall] = ()) -> Message:
        return cls("assistant", text, tuple(tool_calls))

    def input_of(self, call: ToolCall) -> Any:
        """The arguments that `call` had when it gave this result."""
        return call.input if self.edited_input is None else self.edited_input


@frozen
class UsageSummary:
    """Tokens and dollars. An unknown cost is `None`.

    Tokens read from a cache or written to one are part of the input, and reasoning tokens are
    part of the output. `estimated` says that some of the cost comes from a table of list prices.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    total_tokens: int = 0
    cost: float | None = None
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False

    def __sub__(self, earlier: UsageSummary) -> UsageSummary:
        """What was used since `earlier`."""
        return UsageSummary(
            self.input_tokens - earlier.input_tokens,
            self.output_tokens - earlier.output_tokens,
            self.cached_tokens - earlier.cached_tokens,
            self.total_tokens - earlier.total_tokens,
            None if self.cost is None else self.cost - (earlier.cost or 0),
            self.cache_write_tokens - earlier.cache_write_tokens,
            self.reasoning_tokens - earlier.reasoning_tokens,
            self.estimated,
        )

    def __add__(self, other: UsageSummary) -> UsageSummary:
        if self.cost is not None and other.cost is not None:
            cost: float | None = self.cost + other.cost
        elif not other.total_tokens and other.cost is None:
            return self
        elif not self.total_tokens and self.cost is None:
            return other
        else:
            cost = None
        return UsageSummary(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.total_tokens + other.total_tokens,
            cost,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            cost is not None and (self.estimated or other.estimated),
        )


NO_USAGE = UsageSummary()


@frozen(kw_only=True)
class ModelSettings:
    """Sampling options. `None` leaves the provider's default.

    `tool_choice` is `auto`, `none`, `required` or a tool's id. `extra` is merged into the
    request body. `reasoning_effort` is `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or
    `max`. With `prompt_cache=False`, the client does not ask the provider to cache the prompt.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    tool_choice: str | None = None
    extra: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    prompt_cache: bool = True


DEFAULT_SETTINGS = ModelSettings()


@frozen(slots=False)
class ModelRequest:
    """One request to a model. A client only reads it, and never sends `context` to a provider.

    `model` is the whole string, plugin prefix included. `cache_key` is the same for all requests
    that have the same instructions. It is `None` if no longer request will follow.
    """

    agent_id: str
    model: str
    instructions: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[ToolSpec] = ()
    context: Any = None
    settings: ModelSettings = DEFAULT_SETTINGS
    output_schema: dict[str, Any] | None = None
    cache_key: str | None = None


@frozen(slots=False)
class ModelResponse:
    """A whole reply.

    The engine acts on these values of `finish_reason`: `length` (cut off), `refusal`,
    `content_filter` and `pause_turn` (ask again). Any other is only recorded. `request_id` is
    what the provider's support asks for, and `response_id` is the id in the reply itself.
    """

    message: Message
    usage: UsageSummary = NO_USAGE
    request_id: str | None = None
    provider: str | None = None
    model: str | None = None
    finish_reason: str | None = None
    response_id: str | None = None


@frozen
class ModelDelta:
    """A fragment of a streamed reply. For `tool_call`, `text` is part of tool `name`'s input."""

    kind: Literal["text", "reasoning", "tool_call"]
    text: str
    name: str | None = None


class ModelClient(Protocol):
    """A way to reach a model. It makes one attempt per call; the engine does the retrying.

    Optional members: `async agenerate(request)`; `stream(request)` and `astream(request)`,
    generators of `ModelDelta`s that end with the `ModelResponse`; `close()` and
    `async aclose()`; `serves(model)`, false for a model of another plugin; and `secrets`,
    strings to keep out of stored errors. With
    `thread_safe = True`, the sync driver calls it from another thread, so a cancel need not wait.
    It then calls `hang_up(request)`, if there is one, to end the request that it gave up.
    """

    def generate(self, request: ModelRequest, /) -> ModelResponse: ...
