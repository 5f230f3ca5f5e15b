"""The one path from a Python annotation to its kind, which gives the schema and the value."""

from __future__ import annotations

import builtins
import collections
import inspect
import typing
from collections import abc
from collections.abc import Iterator
from datetime import date, datetime
from enum import Enum, Flag
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import attrs
import msgspec
import typing_extensions
from typing_extensions import is_typeddict

from turnwheel.errors import ConfigError
from turnwheel.schema.fields import (
    MISSING,
    Field,
    extra_items_of,
    fields_of,
    is_alias,
    is_named_tuple,
    value_of_alias,
)
from turnwheel.schema.final import dump
from turnwheel.schema.kinds import (
    Alias,
    Choice,
    Definitions,
    Either,
    Entries,
    Items,
    Kind,
    Misfit,
    Noted,
    Row,
    Schema,
)
from turnwheel.schema.objects import Arguments, Record
from turnwheel.schema.scalars import scalar_of
from turnwheel.schema.schemas import Shape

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


def shape_of(annotation: Any, what: str) -> Shape:
    """The shape of a Python type, whose `convert` builds an instance from JSON."""
    return _shape(_Reader.kind, annotation, what)


def shape_of_parameters(parameters: list[Field], what: str) -> Shape:
    return _shape(_Reader.arguments, parameters, what)


def _shape(read: abc.Callable[[_Reader, Any], Kind], source: Any, what: str) -> Shape:
    reader = _Reader()
    try:
        kind = read(reader, source)
        definitions = Definitions()
        schema = _inline_root(kind.schema(definitions), definitions.schemas)
    except NameError as error:
        raise unresolved(what, error) from None
    except (TypeError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"{what} has no JSON Schema: {str(error).partition(chr(10))[0].rstrip('.')}. Use JSON "
            "types, enums, dates, attrs classes, dataclasses, TypedDicts or pydantic models, or "
            "write the schema."
        ) from None
    return Shape(schema, what, kind, runs_user_code=reader.met_user_code)


def unresolved(what: str, error: NameError) -> ConfigError:
    return ConfigError(
        f"{what} has an annotation that cannot be resolved: {error}. "
        "Define or import that type at the top level of the module."
    )


@attrs.define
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

    def _named(self, cls: Any, args: tuple[Any, ...], make: abc.Callable[[], Any]) -> Kind:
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
            kind.inner = Row(parts, cls) if is_named_tuple(cls) else _Root(cls, parts[0])
        self.met_user_code |= inner.met_user_code
        return self.known[key]

    def _bind(self, cls: Any, kinds: list[Kind]) -> None:
        """Give the type variables of a generic class, and those of its bases, their kinds."""
        self.variables.update(zip(getattr(cls, "__parameters__", ()), kinds, strict=False))
        for base in getattr(cls, "__orig_bases__", ()):
            if (
                isinstance(origin := get_origin(base) or base, type)
                and origin is not typing.Generic
            ):
                self._bind(origin, [self.kind(arg) for arg in get_args(base)])

    def _annotated(self, base: Any, marks: list[Any]) -> Kind:
        if self.final_only:
            return self.kind(base)
        theirs = [mark for mark in marks if _is_pydantics(type(mark))]
        metas = [mark for mark in marks if isinstance(mark, msgspec.Meta)]
        if not theirs:
            kind = self.kind(base)
        elif any(map(_is_beyond_pydantic, _parts(base, set()))):
            from turnwheel.schema.pydantic_types import marked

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
        from turnwheel.schema.pydantic_types import Adapted

        self.met_user_code = True
        adapted = Adapted.of(annotation, None)
        adapted.final = attrs.evolve(self, final_only=True).kind(annotation)
        records = (kind for kind in self.known.values() if isinstance(kind, Record))
        adapted.by_name = any(m.by_name for each in records for m, _ in each.members.values())
        return adapted

    def _unknown(self, annotation: Any) -> Kind:
        name = getattr(annotation, "__name__", annotation)
        if not self.final_only:
            raise TypeError(f"{name} has no JSON form")
        try:
            from turnwheel.schema.pydantic_types import Adapted

            # Only its own parser can make a type such as a URL.
            return Adapted.of(annotation, None)
        except (ImportError, TypeError, RuntimeError):
            return Kind()  # A value of this type will fail the round trip, and be refused.


@attrs.define(eq=False)
class _Root(Kind):
    """A pydantic `RootModel`, read as final."""

    cls: Any
    inner: Kind

    def read(self, value: Any, validate: bool) -> Any:
        instance = self.cls.__new__(self.cls)
        state = {"root": self.inner.read(value, False)}
        instance.__setstate__({"__dict__": state, "__pydantic_fields_set__": {"root"}})
        return instance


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
