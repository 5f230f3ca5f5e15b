"""The kinds that JSON writes as an object with known keys: classes, and a function's arguments."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from attrs import define, evolve, field
from typing_extensions import is_typeddict

from turnwheel.records.values import to_json
from turnwheel.schema.fields import MISSING, Field, assemble, is_model, tag_of
from turnwheel.schema.final import as_number, dump, rounding, same, stands_for, stays_out
from turnwheel.schema.kinds import (
    Choice,
    Definitions,
    Kind,
    Misfit,
    Scalar,
    Schema,
    described,
    expect,
    read_at,
)


@define(eq=False)
class Keyed(Kind):
    """An object that is read field by field into a dict."""

    members: dict[str, tuple[Field, Kind]] = field(factory=dict, init=False)
    _shown_defaults: dict[str, Any] = field(factory=dict, init=False)

    def add(self, member: Field, kind: Kind) -> None:
        if member.key in self.members:
            raise TypeError(f"two fields are both called {member.key!r}")
        self.members[member.key] = member, kind

    def schema(self, definitions: Definitions) -> Schema:
        given = {key: each for key, each in self.members.items() if each[0].given}
        properties = {key: kind.schema(definitions) for key, (_, kind) in given.items()}
        for key, (member, kind) in given.items():
            properties[key] = described(properties[key], member.description)
            if member.default is not MISSING:
                for written in faithful_default(member, kind, member.default).values():
                    self._shown_defaults[key] = written
                    properties[key] = properties[key] | {"default": written}
        return {
            "type": "object",
            "properties": properties,
            "required": [key for key, (member, _) in given.items() if member.required],
            "additionalProperties": False,
        }

    def read(self, value: Any, validate: bool) -> Any:
        values, others = self.read_fields(value, validate)
        if others:
            raise Misfit(f"{min(others)!r:.80} is not expected")
        return values

    def read_fields(self, value: Any, validate: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields by name, and the entries that belong to no field."""
        expect(value, dict, "an object")
        values = {}
        for key, (member, kind) in self.members.items():
            if key in value:
                values[member.name] = read_field(member, kind, value[key], validate)
            elif member.required and member.kept:
                raise Misfit(f"{key!r} is missing")
            elif member.has_default and member.kept and not (validate and self.makes(member)):
                values[member.name] = member.make_default()
        return values, {key: value[key] for key in value if key not in self.members}

    def makes(self, member: Field) -> bool:
        """Whether a constructor supplies this field's default."""
        return False

    def distance(self, value: Any) -> int:
        if type(value) is not dict:
            return 0
        # Tags are compared here, so that a union need not read a whole value to rule a class out.
        return sum(
            key not in self.members or _is_other_tag(self.members[key][1], item)
            for key, item in value.items()
        )


def _is_other_tag(kind: Kind, value: Any) -> bool:
    return isinstance(kind, Choice) and all(form != value for form, _ in kind.options)


def read_field(member: Field, kind: Kind, value: Any, validate: bool) -> Any:
    try:
        return read_at(member.key, kind, value, validate)
    except Misfit:
        # A default need not have the annotated type, as in `name: str = None`.
        if not validate and same(value, member.default):
            return value
        raise


def faithful_default(member: Field, kind: Kind, default: Any) -> dict[str, Any]:
    """A default as an entry of an object, or nothing if JSON would not give it back."""
    with suppress(Exception):  # A default may be any object at all.
        if not stays_out(evolve(member, default=default, factory=None), default):
            return {member.key: _written(member, kind, default, stands_for)}
    return {}


@define(eq=False)
class Record(Keyed):
    """A dataclass, an attrs class, a msgspec struct, a `TypedDict` or a pydantic model."""

    cls: Any
    description: str | None
    others: Kind | None = None  # This reads the undeclared keys that a TypedDict allows.

    def schema(self, definitions: Definitions) -> Schema:
        return definitions.refer(self, self.cls.__name__, lambda: self._define(definitions))

    def _define(self, definitions: Definitions) -> Schema:
        schema = Keyed.schema(self, definitions)
        for key, tag in tag_of(self.cls).items():
            schema["properties"][key] = Choice([(tag, tag)]).schema(definitions)
            schema["required"].append(key)
        if self.others:
            schema["additionalProperties"] = self.others.schema(definitions) or True
        return described({"title": self.cls.__name__}, self.description) | schema

    def makes(self, member: Field) -> bool:
        return not member.given or not (is_typeddict(self.cls) or member.by_pydantic)

    def read(self, value: Any, validate: bool) -> Any:
        values, others = self.read_fields(value, validate)
        for key, tag in tag_of(self.cls).items():
            if others.pop(key, None) != tag:
                raise Misfit(f"{key!r} is not {tag!r}")
        if is_typeddict(self.cls):
            extra = self.others or Kind()
            return values | {key: read_at(key, extra, v, validate) for key, v in others.items()}
        members = [member for member, _ in self.members.values()]
        if validate:
            return self.cls(**{m.keyword: values[m.name] for m in members if m.name in values})
        if others and is_model(self.cls) and self.cls.model_config.get("extra") != "allow":
            raise Misfit(f"{min(others)!r:.80} is not expected")
        instance = assemble(self.cls, values, others)
        if is_model(self.cls):
            instance.model_fields_set.difference_update(
                m.name for m in members if m.key not in value or _is_filled_in(m, values[m.name])
            )
        return instance


def _is_filled_in(member: Field, value: Any) -> bool:
    """Whether a pydantic field holds its default. A default of `None` is never filled in."""
    if member.factory in (list, dict, set):
        return not value
    return member.default is not None and stands_for(member.default, value)


@define(eq=False)
class Arguments(Keyed):
    """The parameters of a function."""

    def write(self, value: Any, validate: bool) -> dict[str, Any]:
        """`value` as final JSON. A value that JSON would not give back is refused."""
        expect(value, dict, "an object")
        if unknown := value.keys() - self.members.keys():
            raise Misfit(f"{min(unknown)!r:.80} is not expected")
        final = {}
        for key, (member, kind) in self.members.items():
            if key in value:
                result = read_field(member, kind, value[key], validate)
                is_as_given = result is value[key] and type(kind) is Scalar
                if validate and not is_as_given and (problem := rounding(value[key], result)):
                    raise Misfit(problem, (key,))
                final[key] = result if is_as_given else _written(member, kind, result, same)
            elif key in self._shown_defaults:
                final[key] = dump(self._shown_defaults[key])
            elif member.factory:
                final |= faithful_default(member, kind, member.factory())
            elif member.required:
                raise Misfit(f"{key!r} is missing")
        return final


def _written(member: Field, kind: Kind, value: Any, matches: Callable[[Any, Any], bool]) -> Any:
    """The JSON that gives `value` back."""
    # A union with `float` takes a number for a float, so there a decimal has to be text.
    for write_decimal in (as_number, str):
        with suppress(Exception):  # A validator may return any object at all.
            written = to_json(dump(value, write_decimal), "It")
            if matches(value, read_field(member, kind, written, False)):
                return written
    # The error quotes nothing, because a validator may have put a secret in the value.
    raise Misfit(
        "the validated value cannot be saved as JSON and read back the same. The tool's author "
        "must make validators return the annotated types, keep no state in private attributes, "
        "and tag classes that a union cannot tell apart",
        (member.key,),
    )
