"""Reads the fields of any library's classes, and writes instances as JSON that gives them back."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from typing import Annotated, Any, ClassVar, NotRequired, Required, get_args, get_origin

import attrs
import msgspec
import typing_extensions
from typing_extensions import get_type_hints, is_typeddict

from turnwheel.errors import InvalidValue
from turnwheel.records.values import json_text, to_json

MISSING: Any = inspect.Parameter.empty
PLAIN = (str, int, float, bool, type(None))


@attrs.frozen(eq=False)
class Field:
    """An attribute or a parameter. `key` is its name in JSON, and `keyword` in the constructor."""

    name: str
    annotation: Any
    default: Any = MISSING
    factory: Callable[[], Any] | None = None
    key: str = attrs.Factory(lambda self: self.name, takes_self=True)
    keyword: str = attrs.Factory(lambda self: self.name, takes_self=True)
    optional: bool = False  # It may be left out, even without a default of its own.
    given: bool = True  # The model supplies it, and the class does not work it out.
    kept: bool = True  # The instance holds it, unlike a dataclass's InitVar.
    # Its default is in a pydantic Field, which a constructor does not know.
    by_pydantic: bool = False
    by_name: bool = False  # Pydantic shows its name, but would look for it under an AliasPath.
    description: str | None = None

    @property
    def required(self) -> bool:
        return self.given and not (self.optional or self.has_default)

    @property
    def has_default(self) -> bool:
        return self.default is not MISSING or self.factory is not None

    def make_default(self) -> Any:
        return self.factory() if self.factory else self.default


def is_model(cls: Any) -> bool:
    """Whether `cls` is a pydantic model, found without importing pydantic."""
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def is_field_info(value: Any) -> bool:
    return type(value).__name__ == "FieldInfo" and type(value).__module__.startswith("pydantic")


def is_alias(origin: Any) -> bool:
    """Whether `origin` comes from a `type` statement."""
    return type(origin).__name__ == "TypeAliasType"


def value_of_alias(alias: Any) -> Any:
    holder = type("Holder", (), {"__annotations__": {"it": alias.__value__}})
    holder.__module__ = alias.__module__
    return get_type_hints(holder, None, {alias.__name__: alias}, include_extras=True)["it"]


def with_pydantic_field(field: Field) -> Field:
    """Apply a pydantic `Field(...)` that stands as the default or in `Annotated`."""
    if is_field_info(field.default):
        annotation = Annotated[field.annotation, field.default]  # type: ignore[name-defined]
        field = attrs.evolve(field, annotation=annotation, default=MISSING)
    if get_origin(field.annotation) is Annotated:
        for info in filter(is_field_info, get_args(field.annotation)[1:]):
            field = _apply_info(field, info)
    return field


def _apply_info(field: Field, info: Any) -> Field:
    alias = info.validation_alias
    paths = (getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias]))
    names = [name for name, *rest in paths if isinstance(name, str) and not rest]
    if alias:
        is_named = bool(names) and not hasattr(alias, "path")
        field = attrs.evolve(field, key=names[0] if is_named else field.key, by_name=not is_named)
    if info.is_required() or field.has_default:
        return field
    field = attrs.evolve(field, by_pydantic=True)
    if getattr(info, "default_factory_takes_validated_data", False):
        return attrs.evolve(field, optional=True)
    if info.default_factory:
        return attrs.evolve(field, factory=info.default_factory)
    return attrs.evolve(field, default=info.default)


def _hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)


def _pydantic_fields(cls: Any) -> list[Field]:
    if is_model(cls):
        cls.model_rebuild()  # It may name a class that was defined after it.
    found = [
        _apply_info(Field(name, info.annotation), info)
        for name, info in cls.__pydantic_fields__.items()
    ]
    if config_of(cls).get("validate_by_alias") is False:
        return [attrs.evolve(field, key=field.name) for field in found]
    return found


def config_of(cls: Any) -> Any:
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", None) or {}


def _dataclass_fields(cls: Any) -> list[Field]:
    hints, found = _hints(cls), []
    for name, each in cls.__dataclass_fields__.items():
        hint = hints[name]
        if ClassVar in (hint, get_origin(hint)):
            continue
        kept = not isinstance(hint, dataclasses.InitVar)
        default = MISSING if each.default is dataclasses.MISSING else each.default
        factory = None if each.default_factory is dataclasses.MISSING else each.default_factory
        annotation = hint if kept else hint.type
        field = Field(name, annotation, default, factory, given=each.init, kept=kept)
        found.append(attrs.evolve(field, description=getattr(each, "doc", None)))
    return found


def _attrs_fields(cls: Any) -> list[Field]:
    hints, found = _hints(cls), []
    for each in attrs.fields(cls):
        annotation = hints.get(each.name, each.type or Any)
        field = Field(each.name, annotation, key=each.alias, keyword=each.alias, given=each.init)
        if hasattr(each.default, "takes_self"):
            factory = None if each.default.takes_self else each.default.factory
            field = attrs.evolve(field, factory=factory, optional=True)
        elif each.default is not attrs.NOTHING:
            field = attrs.evolve(field, default=each.default)
        found.append(field)
    return found


def _struct_fields(cls: Any) -> list[Field]:
    return [
        Field(
            each.name,
            each.type,
            MISSING if each.default is msgspec.NODEFAULT else each.default,
            None if each.default_factory is msgspec.NODEFAULT else each.default_factory,
            key=each.encode_name,
        )
        for each in msgspec.structs.fields(cls)
    ]


def _typed_dict_fields(cls: Any) -> list[Field]:
    # `__required_keys__` misses the marks in annotations that are written as text.
    def optional(name: str, hint: Any) -> bool:
        while (origin := get_origin(hint)) not in (Required, NotRequired):
            if origin is not Annotated and getattr(origin, "_name", "") != "ReadOnly":
                return name in cls.__optional_keys__
            hint = get_args(hint)[0]
        return origin is NotRequired

    return [Field(name, hint, optional=optional(name, hint)) for name, hint in _hints(cls).items()]


def extra_items_of(cls: Any) -> Any:
    """The type of a `TypedDict`'s undeclared keys, or `MISSING` if it takes none."""
    if not is_typeddict(cls) or getattr(cls, "__closed__", None):
        return MISSING
    unset = getattr(typing_extensions, "NoExtraItems", MISSING)
    if (extra := getattr(cls, "__extra_items__", unset)) is not unset:
        return MISSING if extra in (None, typing_extensions.Never) else extra
    bases = (get_origin(base) or base for base in getattr(cls, "__orig_bases__", ()))
    return next((each for each in map(extra_items_of, bases) if each is not MISSING), MISSING)


def is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _named_tuple_fields(cls: Any) -> list[Field]:
    hints, defaults = _hints(cls), cls._field_defaults
    return [Field(name, hints.get(name, Any), defaults.get(name, MISSING)) for name in cls._fields]


_READERS: list[tuple[Callable[[Any], bool], Callable[[Any], list[Field]]]] = [
    (lambda cls: hasattr(cls, "__pydantic_fields__"), _pydantic_fields),
    (dataclasses.is_dataclass, _dataclass_fields),
    (attrs.has, _attrs_fields),
    (lambda cls: issubclass(cls, msgspec.Struct), _struct_fields),
    (is_typeddict, _typed_dict_fields),
    (is_named_tuple, _named_tuple_fields),
]


def _read_fields(cls: type) -> list[Field] | None:
    """The fields of a class, or `None` if it is not a class with declared fields."""
    for matches, read in _READERS:
        if matches(cls):
            return [with_pydantic_field(field) for field in read(cls)]
    return None


fields_of: Callable[[type], list[Field] | None] = lru_cache(maxsize=1024)(_read_fields)


def tag_of(cls: Any) -> dict[str, Any]:
    """The entry by which a tagged msgspec struct names its class."""
    config = getattr(cls, "__struct_config__", None)
    return {config.tag_field: config.tag} if config and config.tag is not None else {}


def attributes_of(instance: Any) -> dict[str, Any]:
    """All that an instance holds, declared or not, apart from caches and private pydantic state."""
    cls = type(instance)
    declared = (field.name for field in fields_of(cls) or () if field.kept)
    return {
        **(getattr(instance, "__pydantic_extra__", None) or {}),
        **{
            name: getattr(instance, name)
            for name in (*declared, *getattr(instance, "__dict__", ()))
            if hasattr(instance, name)
            and not name.startswith("__")
            and not isinstance(getattr(cls, name, None), cached_property)
        },
    }


def assemble(cls: Any, values: dict[str, Any], others: dict[str, Any]) -> Any:
    """An instance that holds these attributes, made without its constructor and validators."""
    if is_model(cls):
        return _assemble_model(cls, values, others)
    if issubclass(cls, msgspec.Struct):
        return _assemble_struct(cls, values)
    instance = object.__new__(cls)
    for name, value in (values | others).items():
        object.__setattr__(instance, name, value)
    return instance


def _assemble_struct(cls: Any, values: dict[str, Any]) -> Any:
    if not hasattr(cls, "__post_init__"):
        return cls(**values)
    # Only its constructor can make a struct, so a subclass without the hook stands in.
    instance = _without_post_init(cls)(**values)
    vars(object)["__class__"].__set__(instance, cls)
    return instance


@lru_cache(maxsize=1024)
def _without_post_init(cls: Any) -> Any:
    return type(cls)(cls.__name__, (cls,), {"__post_init__": lambda self: None})


def _assemble_model(cls: Any, values: dict[str, Any], others: dict[str, Any]) -> Any:
    # This is `model_construct` without its call of `model_post_init`, which has already run.
    private = {
        name: each.default_factory() if each.default_factory else each.get_default()
        for name, each in cls.__private_attributes__.items()
        if each.default_factory or type(each.default).__name__ != "PydanticUndefinedType"
    }
    state = {
        "__dict__": values,
        "__pydantic_fields_set__": {*values, *others},
        "__pydantic_extra__": others if cls.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if cls.__pydantic_post_init__ else None,
    }
    instance = cls.__new__(cls)
    instance.__setstate__(state)
    return instance


def as_number(value: Decimal) -> Any:
    """A number, which a gate can compare, unless that would change a digit."""
    text = str(value)
    if text.lstrip("-").isdigit() and str(int(text)) == text:
        return int(text)
    return float(text) if value.is_finite() and repr(float(text)) == text else text


def rounding(given: Any, value: Any) -> str | None:
    """A complaint if a `Decimal` in `value` came from a number that JSON may have cut short."""
    decimals: list[Decimal] = []
    if doubtful := set(_long_numbers(given)):
        with suppress(TypeError):
            dump(value, decimals.append)
    if doubtful.isdisjoint(each for each in decimals if each.is_finite()):
        return None
    return f"a number keeps only {sys.float_info.dig} digits. Write a longer decimal as a string"


def _long_numbers(given: Any) -> Iterator[Decimal]:
    if type(given) is float:
        number = Decimal(repr(given))
        if len("".join(map(str, number.as_tuple().digits)).rstrip("0")) > sys.float_info.dig:
            yield number
    elif type(given) in (dict, list):
        for item in given.values() if type(given) is dict else given:
            yield from _long_numbers(item)


def dump(value: Any, write_decimal: Callable[[Decimal], Any] = as_number) -> Any:
    """The JSON form of what `value` holds. A class's own serializers, which may hide, never run."""

    def finish(part: Any) -> Any:
        if type(part) is dict:
            return {key: finish(item) for key, item in part.items()}
        if type(part) is list:
            return [finish(item) for item in part]
        return write_decimal(part) if type(part) is Decimal else part

    return value if type(value) in PLAIN else finish(_dump(value))


def _dump(value: Any) -> Any:
    cls = type(value)
    if cls in PLAIN or cls is Decimal:
        return value
    if isinstance(value, Enum):
        return _dump(value.value)
    if isinstance(value, Mapping):
        return {_key(dump(key, str)): _dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_dump(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_dump, value), key=msgspec.json.encode)
    if isinstance(value, datetime) and (zone := getattr(value.tzinfo, "key", None)):
        return f"{value.isoformat()}[{zone}]"  # RFC 9557 writes a zone in this way.
    if _is_secret(value):
        secret = value.get_secret_value()
        return secret.decode() if isinstance(secret, bytes) else _dump(secret)
    if getattr(cls, "__pydantic_root_model__", False):
        return _dump(value.root)
    if (fields := fields_of(cls)) is not None:
        return _instance(value, fields)
    return _scalar(value)


def _key(key: Any) -> str:
    return key if isinstance(key, str) else json_text(key)


def _scalar(value: Any) -> Any:
    try:
        return to_json(value, "It")
    except InvalidValue:
        if hasattr(value, "pattern"):
            return value.pattern
        if not any("__str__" in vars(base) for base in type(value).__mro__[:-1]):
            raise TypeError(f"{type(value).__name__} has no JSON form") from None
        return str(value)  # This covers types such as URLs and IP addresses.


def _instance(instance: Any, fields: list[Field]) -> dict[str, Any]:
    held = attributes_of(instance)
    written = tag_of(type(instance))
    # A pydantic model tells "not given" from "null", and partial updates depend on that.
    given = instance.model_fields_set if is_model(type(instance)) else held
    for field in fields:
        if field.name not in held:
            continue
        value = held.pop(field.name)
        if value is None and field.default is None and field.name not in given:
            continue
        if field.given or not field.name.startswith("_"):
            written |= {} if stays_out(field, value) else {field.key: _dump(value)}
    extra = getattr(instance, "__pydantic_extra__", None) or ()
    public = {name: value for name, value in held.items() if name in extra or name[:1] != "_"}
    return {**_dump(public), **written}


def stays_out(field: Field, value: Any) -> bool:
    """Whether a field holds a default that is secret or has no JSON form."""
    return field.has_default and not _can_show(value) and same(value, field.make_default())


def _can_show(value: Any) -> bool:
    if type(value) in PLAIN:
        return not isinstance(value, float) or value - value == 0
    if isinstance(value, Mapping):
        return all(map(_can_show, value.values()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return all(map(_can_show, value))
    if fields_of(type(value)) is not None:
        return _can_show(attributes_of(value))
    try:
        _scalar(value)
    except TypeError:
        return False
    return not _is_secret(value) and value is not msgspec.UNSET


def _is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


def stands_for(default: Any, value: Any) -> bool:
    """Whether a default is `value`, perhaps written loosely, as in `price: Decimal = 0`."""
    is_frozen = isinstance(default, Mapping) and not isinstance(default, MutableMapping)
    is_loose = (is_frozen or isinstance(default, (*PLAIN, tuple, Enum))) and _can_show(default)
    return same(default, value) or (is_loose and dump(default) == dump(value))


def same(one: Any, other: Any) -> bool:
    """Whether `other`, read back from JSON, has the types and contents of `one` throughout."""
    if one is other:
        return True
    if type(one) is not type(other):
        return type(one) is int and type(other) in (float, Decimal) and bool(one == other)
    if isinstance(one, Mapping):
        keys = {key: key for key in other}
        return one.keys() == other.keys() and all(
            same(key, keys[key]) and same(item, other[key]) for key, item in one.items()
        )
    if isinstance(one, list | tuple | deque):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, set | frozenset):
        return same(dict.fromkeys(one), dict.fromkeys(other))
    if (fields := fields_of(type(one))) is not None and not isinstance(one, Enum):
        ours, theirs = attributes_of(one), attributes_of(other)
        for field in fields:
            is_default = field.name in ours and same(ours[field.name], field.default)
            if is_default and stands_for(field.default, theirs.get(field.name)):
                ours[field.name] = theirs.get(field.name)
        private = (getattr(each, "__pydantic_private__", None) or {} for each in (one, other))
        return same(ours, theirs) and same(*private)
    return bool(one == other)
