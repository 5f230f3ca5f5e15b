"""Reads a function's signature, annotations and docstring into a tool, and a type into a shape."""

from __future__ import annotations

import builtins
import collections
import inspect
import re
import sys
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import date, datetime
from enum import Enum, Flag
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import attrs
import msgspec
import typing_extensions
from typing_extensions import is_typeddict

from turnwheel.definition.contexts import RuntimeContext, RunView
from turnwheel.definition.tools import FunctionTool, Method, Tool, ToolOptions
from turnwheel.errors import ConfigError
from turnwheel.schema.classes import (
    MISSING,
    Field,
    dump,
    extra_items_of,
    fields_of,
    is_alias,
    is_model,
    is_named_tuple,
    value_of_alias,
    with_pydantic_field,
)
from turnwheel.schema.json_schema import Schema
from turnwheel.schema.types import (
    Alias,
    Arguments,
    Choice,
    Definitions,
    Either,
    Entries,
    Items,
    Kind,
    Misfit,
    Noted,
    Record,
    Root,
    Row,
    TypedShape,
    scalar_of,
)

# From Python 3.14, an annotation may name what does not exist yet, or only for type checkers.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature

_WRAPPERS = (typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)
_FROZEN_DICT = getattr(builtins, "frozendict", dict)
_COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{cls: cls for cls in (frozenset, tuple, collections.deque)},
}
_MAPPINGS: dict[Any, Any] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    **{cls: cls for cls in (collections.OrderedDict, collections.Counter, _FROZEN_DICT)},
}
# Pydantic's classes that only stand for a rule about another type.
_STAND_INS: dict[str, Any] = {
    "EmailStr": str,
    **dict.fromkeys(("PastDate", "FutureDate"), date),
    **{f"{rule}Datetime": datetime for rule in ("Past", "Future", "Aware", "Naive")},
}

_HEADING = re.compile(r"((Keyword|Other) )?(Args|Arguments|Param(eter)?s):?", re.IGNORECASE)
_OTHER_HEADING = re.compile(r"[A-Z][\w ]*:")
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE = re.compile(r"([-*] )?`?(?P<names>\w+)`? *(\(.*?\))? *(:| -)(?P<text>.*)")
_NUMPY = re.compile(r"(?P<names>\w+(, *\w+)*)( *:.*)?(?P<text>)")
_REST = re.compile(r"[:@](param|parameter|arg|keyword) ([^:]* )?(?P<names>\w+) *:(?P<text>.*)")
_REST_TYPE = re.compile(r"[:@]type (?P<names>\w+) *:.*(?P<text>)")


def tool_from_function(
    function: Callable[..., Any], options: ToolOptions, steps: type | None = None
) -> Tool:
    """A program is given its `steps` where a tool is given a `RuntimeContext`."""
    if is_model(function):
        return _from_model(function, options)
    source, bound = _source_of(function)
    name = options.get("id") or getattr(source, "__name__", type(source).__name__)
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise ConfigError(f"Tool {name!r} is a generator. Make it return its result.")
    summary, notes = _split_docstring(_docstring(source), _signature(source).parameters)
    what = f"An argument of tool {name!r}"
    try:
        parameters = _parameters(function, source, bound, name)
    except NameError as error:
        raise _unresolved(what, error) from None
    injected = [p.name for p in parameters if _is_context(p.annotation)]
    if steps:
        taken = [p.name for p in parameters if (get_origin(p.annotation) or p.annotation) is steps]
        if injected or not taken:
            raise ConfigError(f"Program {name!r} takes a Steps parameter, and no RuntimeContext.")
        injected = taken
    fields = [
        with_pydantic_field(Field(p.name, p.annotation, p.default, description=notes.get(p.name)))
        for p in parameters
        if p.name not in injected
    ]
    shape = shape_of(fields, what, is_signature=True)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]

    def call(input: Any, ctx: RuntimeContext) -> Any:
        values = shape.kind.read(input, False) | dict.fromkeys(injected, ctx)
        by_position = [values.pop(name) for name in positional]
        return function(*by_position, **values)

    async def acall(input: Any, ctx: RuntimeContext) -> Any:
        return await call(input, ctx)

    settings: dict[str, Any] = {"id": name, "description": summary, **options}
    return FunctionTool(
        parameters=shape.schema,
        execute=acall if inspect.iscoroutinefunction(function) else call,
        function=function,
        typed=shape,
        **settings,
    )


def _from_model(model: Any, options: ToolOptions) -> Tool:
    """Building the model is the tool's work, so its validators run then, and not before a gate."""
    shape = shape_of(model, f"Tool {model.__name__!r}")
    schema = dict(shape.schema)
    settings: dict[str, Any] = {"id": model.__name__, "description": schema.pop("description", "")}
    settings |= {"execute": lambda input, ctx: shape.kind.read(input, True), **options}
    return FunctionTool(parameters=schema, function=model, **settings)


def _source_of(function: Any) -> tuple[Any, set[str]]:
    """What lies under all decorators and partials, and the keywords that those have bound."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial | Tool))
    if isinstance(function, Tool):  # Calling it would go round its gate and its other options.
        raise ConfigError(
            f"Tool {function.id!r} is wrapped in another function. Put define_tool outermost, or "
            "wrap the tool's .function and give the options again."
        )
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
            (p.annotation in (RunView, "RunView"), "a hook that chooses tools is tools= itself"),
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


def is_method(function: Callable[..., Any], arguments: int = 0) -> bool:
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


def _split_docstring(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The prose, and the notes on `parameters`, in Google, NumPy or reST style."""
    lines, prose, notes = text.splitlines(), [], dict[str, str]()
    style, margin = None, 0
    while lines:
        line = lines.pop(0)
        words = line.strip()
        if _HEADING.fullmatch(words):
            is_underlined = bool(lines and _UNDERLINE.fullmatch(lines[0].strip()))
            style, margin = _NUMPY if is_underlined else _GOOGLE, _indent(line)
            del lines[:is_underlined]
            continue
        match = _REST.fullmatch(words) or _REST_TYPE.fullmatch(words)
        match = match or (style.fullmatch(words) if style else None)
        names = re.split(", *", match["names"]) if match else []
        if match and all(name in parameters for name in names):
            note = "\n".join([match["text"], *_take_indented(lines, _indent(line))]).strip()
            notes.update({name: f"{notes.get(name, '')}\n{note}".strip() for name in names})
            continue
        is_dedented = style is _GOOGLE and words and _indent(line) <= margin
        if is_dedented or _UNDERLINE.fullmatch(words) or _OTHER_HEADING.fullmatch(line):
            style = None
        prose.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip(), notes


def _take_indented(lines: list[str], margin: int) -> list[str]:
    """Remove and return the lines that continue an entry."""
    end = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            if _indent(line) <= margin:
                break
            end = number
    return [lines.pop(0).strip() for _ in range(end)]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def shape_of(source: Any, what: str, *, is_signature: bool = False) -> TypedShape:
    """The shape of a Python type, or of a list of a function's parameters."""
    reader = _Reader()
    try:
        kind = reader.arguments(source) if is_signature else reader.kind(source)
        definitions = Definitions()
        schema = _inline_root(kind.schema(definitions), definitions.schemas)
    except NameError as error:
        raise _unresolved(what, error) from None
    except (TypeError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"{what} has no JSON Schema: {str(error).partition(chr(10))[0].rstrip('.')}. Use JSON "
            "types, enums, dates, attrs classes, dataclasses, TypedDicts or pydantic models, or "
            "write the schema."
        ) from None
    return TypedShape(schema, what, kind, reader.met_user_code)


def _unresolved(what: str, error: NameError) -> ConfigError:
    return ConfigError(
        f"{what} has an annotation that cannot be resolved: {error}. "
        "Define or import that type at the top level of the module."
    )


@attrs.define(eq=False)
class _Reader:
    """Reads annotations. Within pydantic's types it is `final_only`: pydantic does the rest."""

    final_only: bool = False
    enums_as_values: bool = False
    met_user_code: bool = False
    variables: dict[Any, Kind] = attrs.Factory(dict)
    known: dict[Any, Kind] = attrs.Factory(dict)

    def arguments(self, parameters: list[Field]) -> Kind:
        arguments = Arguments()
        for parameter in parameters:
            if parameter.optional:
                raise TypeError(f"the default_factory of {parameter.name!r} takes an argument")
            self.met_user_code |= parameter.factory is not None
            arguments.add(parameter, self.kind(parameter.annotation))
        return arguments

    def kind(self, annotation: Any) -> Kind:
        annotation = NoneType if annotation is None else annotation
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin in (Any, object):
            return Kind()
        if origin is Annotated:
            return self._annotated(args[0], list(args[1:]))
        if origin in _WRAPPERS:
            return self.kind(args[0])
        if origin in (Union, UnionType):
            return Either([self.kind(arg) for arg in args if not self._leaves_out(arg)])
        if origin in (Literal, typing_extensions.Literal):
            return Choice([(dump(value), value) for value in _literals(annotation)])
        if origin is typing.LiteralString:
            return self.kind(str)
        if origin is typing.Self and origin in self.variables:
            return self.variables[origin]
        if isinstance(origin, TypeVar):
            return self.variables.get(origin) or self._unbound(origin)
        if hasattr(origin, "__supertype__"):  # This is a NewType.
            return self.kind(origin.__supertype__)
        if is_alias(origin):
            return self._named(origin, args, lambda: Alias(origin.__name__))
        if not isinstance(origin, type):
            return self._unknown(annotation)
        if getattr(annotation, "__unpacked__", False):
            raise TypeError(f"{annotation} is unpacked")
        if origin is tuple and annotation in (tuple[()], typing.Tuple[()]):  # noqa: UP006
            return Row([])
        return scalar_of(origin) or self._container(origin, args) or self._class(annotation)

    def _unbound(self, variable: Any) -> Kind:
        if getattr(variable, "has_default", bool)():
            return self.kind(variable.__default__)
        if variable.__constraints__:
            return Either([*map(self.kind, variable.__constraints__)])
        return self.kind(variable.__bound__ or Any)

    def _leaves_out(self, member: Any) -> bool:
        """Whether a union's member is only for a default, and not for the model to write."""
        marks = (type(mark).__name__ for mark in getattr(member, "__metadata__", ()))
        is_sentinel = member is msgspec.UnsetType or type(member).__name__.lower() == "sentinel"
        return is_sentinel or ("SkipJsonSchema" in marks and not self.final_only)

    def _container(self, cls: type, args: tuple[Any, ...]) -> Kind | None:
        if cls is tuple and args and args[-1] is not ...:
            return Row([self.kind(arg) for arg in args])
        if cls in _COLLECTIONS:
            return Items(self.kind(args[0] if args else Any), _COLLECTIONS[cls])
        if cls in _MAPPINGS:
            key, item = (*args, int)[:2] if args else (Any, Any)
            return Entries(self.kind(key), self.kind(item), _MAPPINGS[cls])
        return None

    def _class(self, annotation: Any) -> Kind:
        cls, args = get_origin(annotation) or annotation, get_args(annotation)
        if issubclass(cls, Enum):
            members: list[Any] = list(cls)
            if issubclass(cls, Flag):
                members = list(dict.fromkeys(cls.__members__.values()))
            options = [(dump(m), m.value if self.enums_as_values else m) for m in members]
            return Choice(options, _description(cls))
        if _is_pydantics(cls) and not self.final_only:
            return self._by_pydantic(annotation)
        if cls.__name__ in _STAND_INS and _is_pydantics(cls):
            return self.kind(_STAND_INS[cls.__name__])
        if (fields := fields_of(cls)) is None:
            return self._unknown(annotation)
        self.met_user_code |= not is_typeddict(cls) or any(field.factory for field in fields)
        if is_named_tuple(cls) or getattr(cls, "__pydantic_root_model__", False):
            return self._named(cls, args, lambda: Alias(cls.__name__))
        if getattr(getattr(cls, "__struct_config__", None), "array_like", False):
            raise TypeError(f"{cls.__name__} is array_like")
        return self._named(cls, args, lambda: Record(cls, _description(cls)))

    def _named(self, cls: Any, args: tuple[Any, ...], make: Callable[[], Any]) -> Kind:
        """The kind of a class or an alias. It is known before its parts, which may refer to it."""
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", None)
        as_values = bool(config.get("use_enum_values")) if config else self.enums_as_values
        as_values &= self.final_only and config != {}
        variables = tuple(self.variables.get(part) for arg in args for part in _variables(arg))
        key = (cls, repr(args), args, variables, self.final_only, as_values)
        if key in self.known:
            return self.known[key]
        kind = self.known[key] = make()
        inner = attrs.evolve(self, enums_as_values=as_values, variables={typing.Self: kind})
        inner._bind(cls, [self.kind(arg) for arg in args])
        if isinstance(kind, Record):
            for field in fields_of(cls) or ():
                # A field that the class works out for itself needs no schema.
                reader = inner if field.given else attrs.evolve(inner, final_only=True)
                kind.add(field, reader.kind(field.annotation))
            if (extra := extra_items_of(cls)) is not MISSING:
                kind.others = inner.kind(extra)
        elif not isinstance(cls, type):
            kind.inner = inner.kind(value_of_alias(cls))
        else:
            parts = [inner.kind(field.annotation) for field in fields_of(cls) or ()]
            kind.inner = Row(parts, cls) if is_named_tuple(cls) else Root(cls, parts[0])
        self.met_user_code |= inner.met_user_code
        return self.known[key]

    def _bind(self, cls: Any, kinds: list[Kind]) -> None:
        """Give the type variables of a generic class, and those of its bases, their kinds."""
        self.variables.update(zip(getattr(cls, "__parameters__", ()), kinds, strict=False))
        for base in getattr(cls, "__orig_bases__", ()):
            origin = get_origin(base) or base
            if isinstance(origin, type) and origin is not typing.Generic:
                self._bind(origin, [self.kind(arg) for arg in get_args(base)])

    def _annotated(self, base: Any, marks: list[Any]) -> Kind:
        if self.final_only:
            return self.kind(base)
        theirs = [mark for mark in marks if _is_pydantics(type(mark))]
        metas = [mark for mark in marks if isinstance(mark, msgspec.Meta)]
        if not theirs:
            kind = self.kind(base)
        elif any(map(_is_beyond_pydantic, _parts(base, set()))):
            from turnwheel.schema.pydantic import marked

            self.met_user_code = True
            kind = marked(self.kind(base), _outline(base), theirs)
        else:
            kind = self._by_pydantic(Annotated[base, *theirs])
        for meta in metas:
            kind = _bounded(kind, base, meta)
        for mark in marks:
            if isinstance(text := getattr(mark, "documentation", mark), str):
                kind = Noted(kind, {"description": text})
        return kind

    def _by_pydantic(self, annotation: Any) -> Kind:
        from turnwheel.schema.pydantic import Adapted

        self.met_user_code = True
        adapted = Adapted(annotation)
        adapted.final = attrs.evolve(self, final_only=True).kind(annotation)
        records = (kind for kind in self.known.values() if isinstance(kind, Record))
        adapted.by_name = any(m.by_name for each in records for m, _ in each.members.values())
        return adapted

    def _unknown(self, annotation: Any) -> Kind:
        name = getattr(annotation, "__name__", annotation)
        if not self.final_only:
            raise TypeError(f"{name} has no JSON form")
        try:
            from turnwheel.schema.pydantic import Adapted

            # Only its own parser can make a type such as a URL.
            return Adapted(annotation)
        except (ImportError, TypeError, RuntimeError):
            return Kind()  # A value of this type will fail the round trip, and be refused.


def _literals(annotation: Any) -> list[Any]:
    """The values of a `Literal`, which may name others through aliases."""
    if is_alias(annotation):
        return _literals(value_of_alias(annotation))
    parts = get_args(annotation)
    return [value for part in parts for value in _literals(part)] if parts else [annotation]


def _bounded(kind: Kind, base: Any, meta: msgspec.Meta) -> Kind:
    """Apply a `msgspec.Meta`. The schema enforces it, except what JSON Schema cannot say."""
    outline = _outline(base)
    rule: Any = Annotated[outline, meta]
    bare = msgspec.json.schema(outline)
    keywords = {key: item for key, item in msgspec.json.schema(rule).items() if key not in bare}

    def check(value: Any) -> Any:
        try:
            msgspec.convert(value, rule)
        except msgspec.ValidationError as error:
            raise Misfit(str(error)) from None
        return value

    return Noted(kind, keywords, check if meta.tz is not None or outline is bytes else None)


def _outline(annotation: Any) -> Any:
    """A type without its parts, which is all that a bound on it needs to know."""
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType):
        return Union[tuple(map(_outline, get_args(annotation)))]  # noqa: UP007
    if origin is Annotated:
        return _outline(get_args(annotation)[0])
    if hasattr(origin, "__supertype__"):
        return _outline(origin.__supertype__)
    if is_alias(origin):
        return _outline(value_of_alias(origin))
    return (
        _COLLECTIONS.get(origin) or _MAPPINGS.get(origin) or (origin if scalar_of(origin) else Any)
    )


def _is_pydantics(cls: type) -> bool:
    """Whether a class comes from pydantic, or has rules that only pydantic applies."""
    hooks = ("__get_pydantic_core_schema__", "__pydantic_fields__", "__pydantic_config__")
    decorated = (each for base in cls.__mro__ for each in vars(base).values())
    return (
        any(hasattr(cls, hook) for hook in hooks)
        or any(base.__module__.startswith(("pydantic", "annotated_types")) for base in cls.__mro__)
        or any(type(each).__name__ == "PydanticDescriptorProxy" for each in decorated)
    )


def _is_beyond_pydantic(part: Any) -> bool:
    if not isinstance(part, type):
        return isinstance(part, msgspec.Meta) or _is_variable(part)
    # Before Python 3.12, pydantic reads only the TypedDict of typing_extensions.
    is_theirs = attrs.has(part) or issubclass(part, msgspec.Struct) or typing.is_typeddict(part)
    return is_theirs and not _is_pydantics(part)


def _parts(annotation: Any, seen: set[Any] | None) -> Iterator[Any]:
    """Every type and mark within an annotation, and with `seen` also within its classes."""
    origin, inner = get_origin(annotation) or annotation, list(get_args(annotation))
    yield origin
    if seen is not None and isinstance(origin, type) and origin not in seen:
        seen.add(origin)
        fields = None if _is_pydantics(origin) else fields_of(origin)
        inner += [field.annotation for field in fields or ()]
    elif seen is not None and is_alias(origin) and origin not in seen:
        parts = _parts(value_of_alias(origin), seen | {origin})
        yield from (part for part in parts if not _is_variable(part))
    for each in inner:
        yield from _parts(each, seen)


def _variables(annotation: Any) -> list[Any]:
    return [*filter(_is_variable, _parts(annotation, None))]


def _is_variable(part: Any) -> bool:
    return isinstance(part, TypeVar) or part is typing.Self


def _description(cls: type) -> str | None:
    """A class's own docstring. Dataclasses and named tuples make up one from their signature."""
    text = vars(cls).get("__doc__")
    if not isinstance(text, str) or text.startswith(f"{cls.__name__}("):
        return None
    return None if text == "An enumeration." else inspect.cleandoc(text) or None


def _inline_root(schema: Schema, definitions: dict[str, Any]) -> Schema:
    """Providers want `type: object` at the top, not a reference to it."""
    definitions = dict(definitions)
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = definitions[name] | {key: item for key, item in schema.items() if key != "$ref"}
        if f'"{reference}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema
