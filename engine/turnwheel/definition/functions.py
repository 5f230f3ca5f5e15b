"""Makes a tool from a typed function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Union,
    Unpack,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from attrs import evolve

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.tools import Tool, ToolOptions
from turnwheel.errors import ConfigError
from turnwheel.schema.annotations import shape_of, shape_of_parameters, unresolved
from turnwheel.schema.docstrings import split_docstring
from turnwheel.schema.fields import Field, is_alias, is_model, value_of_alias, with_pydantic_field

# From Python 3.14, an annotation may name what does not exist yet, or only for type checkers.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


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
    if isinstance(function, Method):
        raise function.unbound()
    if isinstance(function, staticmethod):
        return _from_function(function.__func__, options)
    if isinstance(function, Tool):
        return evolve(function, **options) if options else function
    if isinstance(function, classmethod) or (callable(function) and _is_method(function)):
        return cast(Tool, Method(function, options))
    if not callable(function):
        raise ConfigError(f"{function!r} is not a tool. Pass a Tool or a typed function.")
    return (_from_model if is_model(function) else _from_function)(function, options)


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
        options: Any = dict(self._options)
        for name, value in options.items():
            # A gate or `reconcile` may be a method too.
            if inspect.isfunction(value) and _is_method(value, arguments=2):
                options[name] = value.__get__(instance, owner)
        return _from_function(self._method.__get__(instance, owner), options)


def _from_function(function: Callable[..., Any], options: ToolOptions) -> Tool:
    source, bound = _source_of(function)
    name = options.get("id") or getattr(source, "__name__", type(source).__name__)
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise ConfigError(f"Tool {name!r} is a generator. Make it return its result.")
    summary, notes = split_docstring(_docstring(source), _signature(source).parameters)
    what = f"An argument of tool {name!r}"
    try:
        parameters = _parameters(function, source, bound, name)
    except NameError as error:
        raise unresolved(what, error) from None
    injected = [p.name for p in parameters if _is_context(p.annotation)]
    fields = [
        with_pydantic_field(Field(p.name, p.annotation, p.default, description=notes.get(p.name)))
        for p in parameters
        if p.name not in injected
    ]
    shape = shape_of_parameters(fields, what)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]

    def call(input: Any, ctx: RuntimeContext) -> Any:
        assert shape.kind
        values = shape.kind.read(input, validate=False) | dict.fromkeys(injected, ctx)
        return function(*[values.pop(name) for name in positional], **values)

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


def _from_model(model: Any, options: ToolOptions) -> Tool:
    """Building the model is the tool's work, so its validators run then, and not before a gate."""
    shape = shape_of(model, f"Tool {model.__name__!r}")
    schema, convert = dict(shape.schema), cast(Any, shape.convert)
    settings: dict[str, Any] = {"id": model.__name__, "description": schema.pop("description", "")}
    settings |= {"execute": lambda input, ctx: convert(input), **options}
    return Tool(parameters=schema, function=model, **settings)


def _source_of(function: Any) -> tuple[Any, set[str]]:
    """What lies under all decorators and partials, and the keywords that those have bound."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
    if not isinstance(function, partial):
        return function, set()
    source, bound = _source_of(function.func)
    return source, bound | function.keywords.keys()


def _parameters(
    function: Callable[..., Any], source: Any, bound: set[str], name: str
) -> list[inspect.Parameter]:
    """The parameters that are still open, with their annotations resolved."""
    parameters = [p for p in _signature(function).parameters.values() if p.name not in bound]
    for p in parameters:
        for wrong, remedy in (
            (p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD), "the model passes each by name"),
            (p.name == "ctx" and p.annotation is p.empty, "annotate it as RuntimeContext"),
        ):
            if wrong:
                raise ConfigError(f"Tool {name!r} cannot take the parameter {p.name!r}: {remedy}.")
    return [
        p.replace(annotation=Any if p.annotation is p.empty else _resolved(p.annotation, source))
        for p in parameters
    ]


def _resolved(annotation: Any, source: Any) -> Any:
    scope = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
    owners = (*type(getattr(source, "__self__", source)).__mro__, source)
    generics = (getattr(owner, "__type_params__", ()) for owner in owners)
    variables = {each.__name__: each for them in generics if type(them) is tuple for each in them}

    def resolve(written: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"it": written})
        return get_type_hints(holder, scope, variables, include_extras=True)["it"]

    try:
        return resolve(annotation)
    except NameError:
        # The type of `deps` is only for type checkers, so it need not be imported.
        with suppress(NameError, TypeError):
            is_text = isinstance(annotation, str)
            if _is_context(resolve(annotation.partition("[")[0]) if is_text else annotation):
                return RuntimeContext
        raise


def _is_context(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin in (Annotated, Union, UnionType):
        return any(map(_is_context, get_args(annotation)))
    return _is_context(value_of_alias(origin)) if is_alias(origin) else origin is RuntimeContext


def _docstring(source: Any) -> str:
    # Looking for an inherited docstring would read the `Method` again, without end.
    if inspect.ismethod(source) and source.__doc__ is None:
        declared = inspect.getattr_static(source.__self__, source.__name__, None)
        if isinstance(declared, Method):
            return ""
    text = inspect.getdoc(source) or ""
    if inspect.isfunction(call := type(source).__call__) and not isinstance(source, type):
        text += "\n\n" + inspect.cleandoc(call.__doc__ or "")
    return text


def _is_method(function: Callable[..., Any], arguments: int = 0) -> bool:
    """Whether `function` is written in a class, and needs an instance besides its `arguments`."""
    source = inspect.unwrap(function)
    if inspect.ismethod(function) or not inspect.isfunction(source):
        return False
    *owners, name = source.__qualname__.split(".")
    needed = [p for p in _signature(function).parameters.values() if p.default is p.empty]
    if not owners or owners[-1] == "<locals>" or not needed:
        return False
    if needed[0].name in ("self", "cls"):
        return True
    owner = source.__globals__.get(owners[-1])
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    return not is_static and needed[0].annotation is needed[0].empty and len(needed) > arguments
