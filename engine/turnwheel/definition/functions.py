"""Makes a tool from a typed function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, Unpack, get_args, get_origin, get_type_hints, overload

from attrs import evolve

from turnwheel.definition.annotations import shape_of, unresolved
from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.fields import Field, with_pydantic_field
from turnwheel.definition.tools import Tool, ToolOptions
from turnwheel.errors import ConfigError


@overload
def define_tool(function: Tool | Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def define_tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def define_tool(
    function: Tool | Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` from a typed function, sync or async. Use it bare or with `Tool`'s options.

    The schema comes from the annotations and the descriptions from the docstring. A parameter
    annotated `RuntimeContext` is injected. Given a `Tool`, it returns it, with any options changed.
    """
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        known = ", ".join(ToolOptions.__annotations__)
        raise ConfigError(f"define_tool has no option {min(unknown)!r}. It takes {known}.")
    if function is None:
        return partial(define_tool, **options)
    if isinstance(function, Tool):
        return evolve(function, **options) if options else function
    if not callable(function):
        raise ConfigError(f"{function!r} is not a tool. Pass a Tool or a typed function.")
    return _from_function(function, options)


def _from_function(function: Callable[..., Any], options: ToolOptions) -> Tool:
    source = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = options.get("id") or getattr(source, "__name__", type(source).__name__)
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise ConfigError(f"Tool {name!r} is a generator. Make it return its result.")
    summary, notes = _read_docstring(source)
    what = f"An argument of tool {name!r}"
    try:
        parameters = _parameters(function, source, name)
    except NameError as error:
        raise unresolved(what, error) from None
    injected = [p.name for p in parameters if _is_context(p.annotation)]
    fields = [
        with_pydantic_field(Field(p.name, p.annotation, p.default, description=notes.get(p.name)))
        for p in parameters
        if p.name not in injected
    ]
    shape = shape_of(fields, what)

    def call(input: Any, ctx: RuntimeContext) -> Any:
        assert shape.kind
        return function(**shape.kind.read(input, validate=False), **dict.fromkeys(injected, ctx))

    async def acall(input: Any, ctx: RuntimeContext) -> Any:
        return await call(input, ctx)

    settings: dict[str, Any] = {"id": name, "description": summary, **options}
    return Tool(
        parameters=shape.schema,
        execute=acall if inspect.iscoroutinefunction(function) else call,
        function=function,
        typed=shape,
        **settings,
    )


def _parameters(function: Callable[..., Any], source: Any, name: str) -> list[inspect.Parameter]:
    """The parameters that are still open, with their annotations resolved."""
    bound = function.keywords if isinstance(function, partial) else {}  # not the model's to see
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for p in parameters:
        for wrong, remedy in (
            (
                p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY),
                "the model passes each by name",
            ),
            (p.name == "ctx" and p.annotation is p.empty, "annotate it as RuntimeContext"),
        ):
            if wrong:
                raise ConfigError(f"Tool {name!r} cannot take the parameter {p.name!r}: {remedy}.")
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    scope = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
    hints = get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)
    return [p.replace(annotation=hints.get(p.name, Any)) for p in parameters]


def _is_context(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(annotation)))
    return origin is RuntimeContext


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description for parameter in parsed.params}
    return (parsed.description or "").strip(), notes
