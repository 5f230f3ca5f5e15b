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
_MOST_COPIED_AT_ONCE = 100


def copy_call(call: ToolCall) -> ToolCall:
    return ToolCall(call.id, call.name, copy_json(call.input))


def copy_message(message: Message) -> Message:
    opaque = message.provider_data
    if not (message.tool_calls or opaque or message.edited_input):
        return message
    return evolve(
        message,
        tool_calls=[copy_call(call) for call in message.tool_calls],
        provider_data=opaque and evolve(opaque, data=copy_json(opaque.data)),
        edited_input=copy_json(message.edited_input),
    )


class _CopiedOnRead:
    """A long list or dict, whose members are the run's own until they are first handed out."""

    _originals: Any = None
    _plain: Any

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            self._copy_the_rest()
        item = self._plain.__getitem__(self, key)
        if self._originals is not None and item is self._originals[key]:
            self._plain.__setitem__(self, key, item := copy_json(item))
        return item

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain, (self._plain(self),)

    def _copy_the_rest(self) -> None:
        if (originals := self._originals) is not None:
            copies, self._originals = copy_json(originals), None
            for key in originals if self._plain is dict else range(len(originals)):
                if self._plain.__getitem__(self, key) is originals[key]:
                    self._plain.__setitem__(self, key, copies[key])

    def __init_subclass__(cls, plain: type, after_copying: str) -> None:
        """`after_copying` names the methods that change the members, or hand out several."""

        def copying_first(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda self, *args, **named: (
                self._copy_the_rest() or method(self, *args, **named)
            )

        cls._plain = plain
        for name in f"__iter__ __setitem__ __delitem__ clear copy pop {after_copying}".split():
            setattr(cls, name, copying_first(getattr(plain, name)))


class _LongList(
    _CopiedOnRead,
    list[Any],
    plain=list,
    after_copying="__add__ __iadd__ __mul__ __imul__ __rmul__ __reversed__ append extend insert "
    "remove reverse sort",
):
    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)


class _LongDict(
    _CopiedOnRead,
    dict[str, Any],
    plain=dict,
    after_copying="__or__ __ior__ __ror__ items popitem setdefault update values",
):
    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _copy_context(value: Any, depth: int = 2) -> Any:
    """A copy of a context. A long list or dict near its top costs only as much as is read of it."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return value
    if len(value) > _MOST_COPIED_AT_ONCE:
        copy = _LongDict(value) if kind is dict else _LongList(value)
        copy._originals = value
        return copy
    if kind is list or not depth:
        return copy_json(value)
    return {key: _copy_context(item, depth - 1) for key, item in value.items()}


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


class Selection(Prefix):
    """Messages of a list by their indexes, among others that are given whole."""

    __slots__ = ("_entries",)

    def __init__(self, messages: Sequence[Message], entries: Sequence[int | Message]) -> None:
        super().__init__(messages, len(entries))
        self._entries = entries

    def __iter__(self) -> Iterator[Message]:
        return map(self._at, range(self._length))

    def _at(self, index: int) -> Message:
        entry = self._entries[index]
        return self._messages[entry] if isinstance(entry, int) else entry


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
        return _copy_context(self._context)


@define(eq=False, slots=False)
class RuntimeContext(_Context, Generic[Deps]):
    """What a tool or its gate knows about its call. `RuntimeContext[MyDeps]` types `deps`.

    `idempotency_key` is the same on every try of this call, and no other call has it. `decision`
    is the approval that let the call run, if it needed one. If the call `is_in_program`, code
    reads its result, and not a model.
    """

    _tool_call: ToolCall
    idempotency_key: str = ""
    _decision: ToolDecision | None = None
    deps: Deps = field(default=cast("Any", None), repr=False)
    _labels: Mapping[str, str] = Factory(dict)
    inquiry: Any = field(default=None, repr=False)  # An MCP tool resumes its question from this.
    is_in_program: bool = False
    # Each key that the tool has set, with its new value or with a function of its value.
    writes: list[tuple[str, Any]] = field(factory=list, init=False, repr=False)
    on_progress: Callable[[str], None] | None = field(default=None, init=False, repr=False)

    @cached_property
    def labels(self) -> dict[str, str]:
        """The run's labels."""
        return dict(self._labels)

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
        self.writes += {**to_json(plain, "The context update"), **functions}.items()

    @property
    def updates(self) -> dict[str, Any]:
        """The keys that this call has set so far, with the values that it alone would give them."""
        values: dict[str, Any] = {}
        for key, value in self.writes:
            if callable(value):
                value = value(copy_json(values.get(key, (self._context or {}).get(key))))
            values[key] = to_json(value, "The context update")
        return values

    def context_as_read(self) -> dict[str, Any] | None:
        """The context as the try found it, if the tool has read it."""
        return (self._context or {}) if "context" in vars(self) else None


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
