"""A tool: what the model may call, and the rules for running it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from attrs import evolve, field, frozen

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import ConfigError
from turnwheel.records.model import ToolSpec
from turnwheel.records.runs import Duration, HumanReviewRequest, optional_seconds
from turnwheel.records.values import clean_text
from turnwheel.schema.json_schema import Shape

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R", covariant=True)
Owner = TypeVar("Owner")
Verdict = bool | HumanReviewRequest | None
Gate = bool | Callable[[Any, RuntimeContext], Verdict | Awaitable[Verdict]]

# What every provider accepts as a tool name or a call id.
is_portable_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


class ToolOptions(TypedDict, total=False):
    """What `define_tool` takes besides the function."""

    id: str
    description: str
    require_approval: Gate
    read_only: bool
    idempotent: bool
    reconcile: Callable[[Any, RuntimeContext], Any] | None
    timeout: float | None
    expires_after: Duration | None
    parallel: bool | None
    background: bool


@frozen(eq=False, slots=False)
class Tool:
    """A function that the model may call, as `execute(input, ctx)`, sync or async.

    `require_approval` is a bool or a function `(input, ctx)`. `read_only` promises that the tool
    changes nothing, and `idempotent` that a second try with the same `ctx.idempotency_key` is
    harmless. `reconcile(input, ctx)` is asked about a call whose outcome is unknown. `timeout` is
    in seconds. After `expires_after`, an approval or output that has not come counts as refused.
    `parallel` lets its calls run beside others, or with `False` makes each run alone. With
    `background`, the conversation goes on while the call does. `function` is what `define_tool`
    made it from.
    """

    id: str
    description: str
    parameters: dict[str, Any]
    execute: Callable[[Any, RuntimeContext], Any] | None
    require_approval: Gate = field(default=False, kw_only=True)
    read_only: bool = field(default=False, kw_only=True)
    idempotent: bool = field(default=False, kw_only=True)
    reconcile: Callable[[Any, RuntimeContext], Any] | None = field(default=None, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)
    expires_after: float | None = field(default=None, kw_only=True, converter=optional_seconds)
    parallel: bool | None = field(default=None, kw_only=True)
    background: bool = field(default=False, kw_only=True)
    function: Callable[..., Any] | None = field(default=None, kw_only=True, repr=False)
    _typed: Shape | None = field(default=None, kw_only=True, repr=False)
    shape: Shape = field(init=False, repr=False)
    spec: ToolSpec = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.id, str) or not is_portable_name(self.id):
            raise ConfigError(
                f"Providers refuse the tool id {self.id!r}. Use 1 to 64 letters, digits, _ or -."
            )
        shape, what = self._typed, f"`parameters` of tool {self.id!r}"
        if shape is None:
            shape = Shape(self.parameters, what)
        elif shape.schema != self.parameters:
            shape = shape.with_schema(self.parameters, what)
        for holds, rule in (
            (isinstance(self.description, str), "description must be text"),
            (shape.schema.get("type", "object") == "object", 'parameters must have type "object"'),
            (self.execute is None or callable(self.execute), "execute must be a function"),
            (
                isinstance(self.require_approval, bool) or callable(self.require_approval),
                "require_approval must be True, False or a function (input, ctx)",
            ),
            (isinstance(self.read_only, bool), "read_only must be True or False"),
            (isinstance(self.idempotent, bool), "idempotent must be True or False"),
            (isinstance(self.parallel, bool | None), "parallel must be True or False"),
            (isinstance(self.background, bool), "background must be True or False"),
            (callable(self.reconcile or bool), "reconcile must be a function (input, ctx)"),
            (
                self.timeout is None
                or (isinstance(self.timeout, int | float) and self.timeout > 0),
                "timeout must be above 0 seconds",
            ),
            (
                self.timeout is None or not isinstance(self.execute, Delegate),
                "a sub-agent or a program takes no timeout. Give one to its tools, or use a Budget",
            ),
        ):
            if not holds:
                raise ConfigError(f"Tool {self.id!r}: {rule}.")
        spec = ToolSpec(self.id, clean_text(self.description), shape.schema)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "spec", spec)

    @classmethod
    def external(
        cls,
        id: str,
        description: str,
        parameters: dict[str, Any],
        *,
        require_approval: Gate = False,
        expires_after: Duration | None = None,
    ) -> Tool:
        """A tool whose output the application supplies after a pause."""
        return cls(
            id,
            description,
            parameters,
            None,
            require_approval=require_approval,
            expires_after=expires_after,
        )


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as its function. No gate or validator runs then."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        name = getattr(self.function, "__name__", self.id)
        vars(self).update(__wrapped__=self.function, __name__=name, __doc__=self.function.__doc__)

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        return self.function(*args, **keywords)

    if TYPE_CHECKING:  # At run time a `Method` stands in a class, and binds in this way.
        function: Callable[P, R]

        @overload
        def __get__(
            self: FunctionTool[Concatenate[Owner, Rest], R], instance: Owner, owner: type, /
        ) -> FunctionTool[Rest, R]: ...
        @overload
        def __get__(self, instance: object, owner: type, /) -> FunctionTool[..., R]: ...
        def __get__(self, instance: object, owner: type, /) -> Any: ...


class Delegate:
    """The `execute` of a sub-agent's tool. The driver runs the agent as a child run instead."""

    def __call__(self, input: Any, ctx: RuntimeContext) -> Any:
        raise ConfigError("A sub-agent's tool runs only within a run. Call the agent's run().")

    async def drive(self, parent: Any, call: Any) -> Any:
        """Start or resume the child run behind one of `parent`'s calls, and give its outcome."""
        raise NotImplementedError


@overload
def define_tool(
    function: Callable[P, R], /, **options: Unpack[ToolOptions]
) -> FunctionTool[P, R]: ...
@overload
def define_tool(function: Tool, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def define_tool(
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def define_tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a `Tool` from a typed function, sync or async. Use it bare or with `Tool`'s options.

    The schema comes from the annotations and the descriptions from the docstring. A parameter
    annotated `RuntimeContext` is injected. Given a `Tool`, it returns it, with any options changed.
    """
    refuse_unknown_options("define_tool", options, ToolOptions)
    if function is None:
        return partial(define_tool, **options)
    if isinstance(function, Method):
        raise function.unbound()
    if isinstance(function, Tool):
        return evolve(function, **options) if options else function
    from turnwheel.schema.signatures import is_method, tool_from_function

    if isinstance(function, staticmethod):
        return tool_from_function(function.__func__, options)
    if isinstance(function, classmethod) or (callable(function) and is_method(function)):
        return Method(function, options)
    if not callable(function):
        raise ConfigError(f"{function!r} is not a tool. Pass a Tool or a typed function.")
    return tool_from_function(function, options)


class Method:
    """What `define_tool` leaves in a class. Read from an instance, it is that instance's `Tool`."""

    def __init__(self, method: Any, options: ToolOptions) -> None:
        self._method, self._options = method, options

    def unbound(self) -> ConfigError:
        return ConfigError(
            f"{self._method.__qualname__} is a method. Take the tool from an instance of its "
            "class. If it is static, annotate its first parameter."
        )

    def __getattr__(self, name: str) -> Any:
        if name in Tool.__annotations__:
            raise self.unbound()
        raise AttributeError(name)

    def __get__(self, instance: Any, owner: type) -> Tool | Method:
        if instance is None and not isinstance(self._method, classmethod):
            return self
        from turnwheel.schema.signatures import is_method, tool_from_function

        options: Any = dict(self._options)
        for name, value in options.items():
            # A gate or `reconcile` may be a method too.
            if inspect.isfunction(value) and is_method(value, arguments=2):
                options[name] = value.__get__(instance, owner)
        return tool_from_function(self._method.__get__(instance, owner), options)


def refuse_unknown_options(taker: str, options: Mapping[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise ConfigError(f"{taker} has no option {min(unknown)!r}. It takes {names}.")
