"""Makes a tool from a typed function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Unpack, get_args, get_origin, get_type_hints, overload

import msgspec
from attrs import evolve

from turnwheel.definition.annotations import enforced, shape_of, unsupported, unwrapped
from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.tools import Tool, ToolOptions
from turnwheel.errors import ConfigError
from turnwheel.records.values import to_json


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
        injected = [p.name for p in parameters if _is_context(p.annotation)]
        fields = [_field(p, notes.get(p.name)) for p in parameters if p.name not in injected]
    except (TypeError, RuntimeError) as error:
        raise unsupported(what, error) from None
    except NameError as error:
        raise ConfigError(
            f"An annotation of tool {name!r} cannot be resolved: {error}. "
            "Define or import that type at the top level of the module."
        ) from None
    arguments = msgspec.defstruct("arguments", fields, kw_only=True, forbid_unknown_fields=True)
    shape = shape_of(arguments, what)
    convert = shape.convert
    assert convert

    def call(input: Any, ctx: RuntimeContext) -> Any:
        converted, values = convert(input), dict.fromkeys(injected, ctx)
        for given in input:  # the rest keep the function's own defaults
            values[given] = unwrapped(getattr(converted, given))
        return function(**values)

    async def acall(input: Any, ctx: RuntimeContext) -> Any:
        return await call(input, ctx)

    settings: dict[str, Any] = {"id": name, "description": summary, **options}
    return Tool(
        parameters={key: value for key, value in shape.schema.items() if key != "title"},
        execute=acall if inspect.iscoroutinefunction(function) else call,
        function=function,
        convert=convert,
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
            (type(p.default).__name__ == "FieldInfo", "put its Field inside Annotated[...]"),
        ):
            if wrong:
                raise ConfigError(f"Tool {name!r} cannot take the parameter {p.name!r}: {remedy}.")
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    scope = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
    hints = get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)
    return [p.replace(annotation=hints.get(p.name, Any)) for p in parameters]


def _is_context(annotation: Any) -> bool:
    return annotation is RuntimeContext or RuntimeContext in get_args(annotation)


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[str, Any, Any]:
    annotation, default = parameter.annotation, parameter.default
    marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    description = next((mark for mark in marks if isinstance(mark, str)), description)
    shown: dict[str, Any] = {"description": description} if description else {}
    if isinstance(default, str | int | float | Enum):
        shown["default"] = to_json(default, "A default")
    annotation = enforced(annotation)
    if shown:
        annotation = Annotated[annotation, msgspec.Meta(extra_json_schema=shown)]
    return (
        parameter.name,
        annotation,
        msgspec.NODEFAULT if default is parameter.empty else msgspec.UNSET,
    )


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description for parameter in parsed.params}
    return (parsed.description or "").strip(), notes
