"""Makes the sync and the async method from one operation."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from turnwheel.api.options import check_keywords
from turnwheel.runtime.io import BLOCKING, IO, Operation, finish
from turnwheel.runtime.loops import user_loops

Owner = TypeVar("Owner")
P = ParamSpec("P")
T = TypeVar("T")
_DEFAULTS: dict[str, object] = {"accept": False} | dict.fromkeys(
    ("approvals", "rejections", "tool_outputs", "live_tools"), ()
)


def blocking(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], T]:
    name, known = operation.__name__.lstrip("_"), keywords_of(operation)

    def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        check_keywords(name, kwargs, known)
        with user_loops().stepping_aside():
            return finish(operation(self, BLOCKING, *args, **kwargs))

    return _named(name, operation, method)


def awaitable(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], Operation[T]]:
    name, known = "a" + operation.__name__.lstrip("_"), keywords_of(operation)

    async def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        from turnwheel.runtime.aio import AsyncIO

        check_keywords(name, kwargs, known)
        return await operation(self, AsyncIO(), *args, **kwargs)

    return _named(name, operation, method)


def keywords_of(operation: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """An operation's parameters after its `IO`, with those of its `**options` spelled out."""
    found = {}
    for each in list(inspect.signature(operation).parameters.values())[2:]:
        if each.kind is not each.VAR_KEYWORD:
            found[each.name] = each
            continue
        (options,) = get_args(each.annotation)
        for name, annotation in options.__annotations__.items():
            default = _DEFAULTS.get(name)
            found[name] = inspect.Parameter(
                name, each.KEYWORD_ONLY, default=default, annotation=annotation
            )
    return found


def _named(name: str, operation: Callable[..., Any], method: T) -> T:
    """Give `method` the operation's docstring and signature. Python's own errors use the name."""
    operation.__qualname__ = operation.__qualname__.replace("._", ".")
    wrapper: Any = wraps(operation)(method)  # type: ignore[arg-type]
    signature = inspect.signature(operation)
    parameters = [signature.parameters["self"], *keywords_of(operation).values()]
    wrapper.__signature__, wrapper.__name__ = signature.replace(parameters=parameters), name
    return method
