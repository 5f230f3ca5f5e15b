"""What tools and hooks are told. Whatever they can mutate is a copy, made when first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Generic, cast, overload

from attrs import Factory, define, evolve, field
from typing_extensions import TypeVar

from turnwheel.errors import InvalidValue
from turnwheel.records.model import Message, ModelResponse, ToolCall, UsageSummary
from turnwheel.records.runs import ToolDecision
from turnwheel.records.values import copy_json, to_json, to_text

Deps = TypeVar("Deps", default=Any)


def copy_call(call: ToolCall) -> ToolCall:
    return ToolCall(call.id, call.name, copy_json(call.input))


def copy_message(message: Message) -> Message:
    opaque = message.provider_data
    if not message.tool_calls and not opaque:
        return message
    return evolve(
        message,
        tool_calls=[copy_call(call) for call in message.tool_calls],
        provider_data=opaque and evolve(opaque, data=copy_json(opaque.data)),
    )


class Prefix(Sequence[Message]):
    """The first messages of a list that only grows. Making one takes no time, however long."""

    __slots__ = ("_length", "_messages")

    def __init__(self, messages: Sequence[Message], length: int) -> None:
        self._messages = messages
        self._length = length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        found = range(len(self))[index]
        return self._at(found) if isinstance(found, int) else [*map(self._at, found)]

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def _at(self, index: int) -> Message:
        return self._messages[index]


class History(Prefix):
    """A `Prefix`, plus any `tail`, that hands out copies and knows where each came from."""

    __slots__ = ("_copies", "_positions", "_tail")

    def __init__(self, messages: Sequence[Message], length: int, *tail: Message) -> None:
        super().__init__(messages, length)
        self._tail = tail
        self._copies: dict[int, Message] = {}
        self._positions: dict[int, int] = {}

    def __len__(self) -> int:
        return self._length + len(self._tail)

    def __iter__(self) -> Iterator[Message]:
        return map(self._at, range(len(self)))

    def position(self, message: Message) -> int | None:
        """The index of a message that was handed out and is unchanged."""
        index = self._positions.get(id(message))
        return index if index is not None and message == self._messages[index] else None

    def _at(self, index: int) -> Message:
        if index not in self._copies:
            past = index - self._length
            copy = copy_message(self._messages[index] if past < 0 else self._tail[past])
            self._copies[index] = copy
            self._positions[id(copy)] = index
        return self._copies[index]


@define(eq=False, slots=False)
class _Context:
    run_id: str
    agent_id: str
    step_index: int
    _context: Any

    @cached_property
    def context(self) -> Any:
        """The run's stored context."""
        return copy_json(self._context)


@define(eq=False, slots=False)
class ContextUpdates:
    """What one try of a call did with the context, which was `before` when the try began."""

    before: Any = None
    was_read: bool = False
    # Each key with its new value, or with a function of its value.
    writes: list[tuple[str, Any | Callable[[Any], Any]]] = Factory(list)


@define(eq=False, slots=False)
class RuntimeContext(_Context, Generic[Deps]):
    """What a tool or its gate knows about its call. `RuntimeContext[MyDeps]` types `deps`.

    `idempotency_key` is the same on every try of this call, and no other call has it. `decision`
    is the approval that let the call run, if it needed one.
    """

    _tool_call: ToolCall
    idempotency_key: str = ""
    _decision: ToolDecision | None = None
    deps: Deps = field(default=cast("Any", None), repr=False)
    updates: ContextUpdates = field(init=False, repr=False)
    on_progress: Callable[[str], None] | None = field(default=None, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.updates = ContextUpdates(self._context)

    @cached_property
    def context(self) -> Any:
        """The run's stored context."""
        self.updates.was_read = True
        return copy_json(self._context)

    @cached_property
    def tool_call(self) -> ToolCall:
        """The call, with its arguments as they run."""
        return copy_call(self._tool_call)

    @cached_property
    def decision(self) -> ToolDecision | None:
        """Who approved the call, and why."""
        return self._decision and evolve(self._decision, input=copy_json(self._decision.input))

    def progress(self, text: str) -> None:
        """Tell streams and watchers how the call is getting on. It is not stored."""
        if self.on_progress:
            self.on_progress(to_text(text, "The progress"))

    def update_context(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set keys of the run's context. They commit with the result, unless the tool raises.

        A function is applied to its key's value at that moment, so parallel calls compose.
        """
        if not isinstance(self._context, dict | None):
            raise InvalidValue("update_context needs the run's context to be a dict or None.")
        given = {**(values or {}), **more}
        functions = {str(key): value for key, value in given.items() if callable(value)}
        plain = {key: value for key, value in given.items() if not callable(value)}
        self.updates.writes += {**to_json(plain, "The context update"), **functions}.items()


@define(eq=False, slots=False)
class HumanReviewContext(_Context, Generic[Deps]):
    """What the review callback sees. `messages` ends with the response's message."""

    messages: Sequence[Message]
    response: ModelResponse
    deps: Deps = field(default=cast("Any", None), repr=False)


@define(eq=False, slots=False)
class RunView(_Context, Generic[Deps]):
    """The run so far, for per-turn choices, stop conditions and `shape_messages`.

    `turn_requests` are the indexes in `messages` of what the user has said in the current turn.
    `is_final` tells `check_output` a final answer from text on the way to one. `for_summary` tells
    `shape_messages` that these messages are about to be summarised.
    """

    messages: Sequence[Message]
    usage: UsageSummary
    labels: dict[str, str]
    deps: Deps = field(default=cast("Any", None), repr=False)
    turn_requests: Sequence[int] = (0,)
    is_final: bool = True
    for_summary: bool = False
