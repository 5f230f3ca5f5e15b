"""Makes a tool from a typed function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypedDict, Unpack, get_args, get_origin, overload

import msgspec
from attrs import evolve

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.schemas import shape_of
from turnwheel.definition.tools import Gate, Tool
from turnwheel.errors import ConfigError

_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length")


class ToolOptions(TypedDict, total=False):
    id: str
    description: str
    require_approval: Gate
    idempotent: bool
    timeout: float | None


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
    name = options.get("id") or getattr(function, "__name__", repr(function))
    summary, notes = _read_docstring(function)
    parameters = _parameters(function, name)
    injected = [p.name for p in parameters if _is_context(p.annotation)]
    fields = [_field(p, notes.get(p.name)) for p in parameters if p.name not in injected]
    arguments = msgspec.defstruct("arguments", fields, kw_only=True, forbid_unknown_fields=True)
    shape = shape_of(arguments, f"An argument of tool {name!r}")
    convert = shape.convert
    assert convert

    def call(input: Any, ctx: RuntimeContext) -> Any:
        values = msgspec.structs.asdict(convert(input))
        for parameter in injected:
            values[parameter] = ctx
        return function(**values)

    async def acall(input: Any, ctx: RuntimeContext) -> Any:
        return await call(input, ctx)

    settings: dict[str, Any] = {"id": name, "description": summary, **options}
    return Tool(
        parameters={key: value for key, value in shape.schema.items() if key != "title"},
        execute=acall if inspect.iscoroutinefunction(function) else call,
        convert=convert,
        **settings,
    )


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError as error:
        raise ConfigError(
            f"An annotation of tool {name!r} cannot be resolved: {error}. "
            "Define or import that type at the top level of the module."
        ) from None
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(
                f"The model passes arguments by name, so tool {name!r} cannot take the "
                f"{parameter.kind.description} parameter {parameter.name!r}. Make it a plain one."
            )
    return parameters


def _is_context(annotation: Any) -> bool:
    return annotation is RuntimeContext or RuntimeContext in get_args(annotation)


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[str, Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    rules: dict[str, Any] = {"description": description}
    if get_origin(annotation) is Annotated:
        annotation, *marks = get_args(annotation)
        for mark in marks:
            rules.update(_rules_of(mark))
    rules = {name: value for name, value in rules.items() if value is not None}
    if rules:
        annotation = _constrain(annotation, msgspec.Meta(**rules))
    if parameter.default is parameter.empty:
        return parameter.name, annotation, msgspec.NODEFAULT
    if isinstance(parameter.default, list | dict | set):
        return parameter.name, annotation, msgspec.field(default_factory=parameter.default.copy)
    return parameter.name, annotation, parameter.default


def _constrain(annotation: Any, meta: msgspec.Meta) -> Any:
    members = get_args(annotation)
    if len(members) == 2 and members[1] is type(None):  # bounds apply to the value, not to None
        return Annotated[members[0], meta] | None
    return Annotated[annotation, meta]


def _rules_of(mark: Any) -> dict[str, Any]:
    """Bounds and descriptions from text, `msgspec.Meta`, pydantic's `Field` or annotated-types."""
    if isinstance(mark, str):
        return {"description": mark}
    return {
        name: value
        for source in (mark, *getattr(mark, "metadata", ()))
        for name in (*_CONSTRAINTS, "description")
        if (value := getattr(source, name, None)) is not None
    }


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    text = inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description for parameter in parsed.params}
    return (parsed.description or "").strip(), notes
