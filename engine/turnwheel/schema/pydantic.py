"""Leaves the schema and the validation of pydantic's types to pydantic. Imported on first use."""

from __future__ import annotations

import warnings
from copy import copy
from functools import partial
from itertools import count
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, PlainValidator, TypeAdapter, ValidationError, WrapValidator
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError

from turnwheel.schema.classes import config_of, is_field_info
from turnwheel.schema.json_schema import Schema
from turnwheel.schema.types import DECIMAL_TEXT, DURATION, Definitions, Kind, Misfit, Noted


class _Generator(GenerateJsonSchema):
    """Refuses unknown keys, which pydantic would drop, unless a class sets `extra` itself."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Any:
        made = super().default_schema(schema)
        if hasattr(schema.get("default"), "get_secret_value"):
            made.pop("default", None)
        return made

    def tuple_schema(self, schema: Any) -> Any:
        # Providers want `items` on every array, as `Row` gives it.
        return {"items": {}, **super().tuple_schema(schema)}

    def decimal_schema(self, schema: Any) -> Any:
        made = super().decimal_schema(schema)
        for form in made.get("anyOf", ()):
            if form.get("type") == "string":
                form.setdefault("pattern", DECIMAL_TEXT)
        return made

    def timedelta_schema(self, schema: Any) -> Any:
        made = super().timedelta_schema(schema)
        return made | DURATION if made["type"] == "string" else made

    def tagged_union_schema(self, schema: Any) -> Any:
        # `oneOf` would refuse a value that fits two members, where pydantic just picks one.
        made = super().tagged_union_schema(schema)
        members, tag = made.pop("oneOf"), made.pop("discriminator", {}).get("propertyName")
        needs_tag = {"required": [tag]} if tag and not self._all_require(members, tag) else {}
        return {"anyOf": members, **needs_tag, **made}

    def _all_require(self, members: list[Any], key: str) -> bool:
        try:
            return all(key in self.resolve_ref_schema(each).get("required", ()) for each in members)
        except RuntimeError:  # A member that contains the union is not defined yet.
            return False

    def model_schema(self, schema: Any) -> Any:
        made = super().model_schema(schema)
        return made if schema.get("root_model") else _closed(made, schema["cls"])

    def dataclass_schema(self, schema: Any) -> Any:
        return _closed(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Any:
        return _closed(super().typed_dict_schema(schema), schema.get("cls"))


def _closed(schema: Schema, cls: Any) -> Schema:
    if "properties" in schema and not config_of(cls).get("extra"):
        schema.setdefault("additionalProperties", False)
    return schema


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    with warnings.catch_warnings():
        # Pydantic warns that it ignores a Field's default and alias here. `classes` applies them.
        warnings.filterwarnings("ignore", "The .* attribute with value")
        try:
            return TypeAdapter(annotation)
        except SchemaError as error:  # Pydantic refuses some patterns, for one.
            raise TypeError(" ".join(str(error).split())) from None


def _validated(validate: Any, value: Any) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        first, *rest = error.errors(include_url=False)
        more = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in rest[:4])
        raise Misfit("; ".join([first["msg"], *more]), first["loc"]) from None


class Adapted(Kind):
    """A type that pydantic validates. `final` reads it without validators, where that can be."""

    final: Kind | None = None
    by_name = False

    def __init__(self, annotation: Any) -> None:
        self.adapter = _adapter(annotation)

    def schema(self, definitions: Definitions) -> Schema:
        # Classes of the same name may come from another parameter, so these may need a suffix.
        for number in count(1):
            suffix = str(number) if number > 1 else ""
            template = f"#/$defs/{{model}}{suffix}"
            schema = self.adapter.json_schema(ref_template=template, schema_generator=_Generator)
            named = {name + suffix: each for name, each in schema.pop("$defs", {}).items()}
            if all(definitions.schemas.get(name, each) == each for name, each in named.items()):
                break
        definitions.schemas.update(named)
        return schema

    def read(self, value: Any, validate: bool) -> Any:
        if self.final and not validate:
            return self.final.read(value, False)
        # Through JSON text, so that strict models take dates and tuples in their JSON form.
        parse = self.adapter.validate_json
        parse = partial(parse, by_name=True) if self.by_name else parse
        return _validated(parse, msgspec.json.encode(value))

    def distance(self, value: Any) -> int:
        return self.final.distance(value) if self.final else 0


def marked(inner: Kind, outline: Any, marks: list[Any]) -> Kind:
    """Apply pydantic's marks to a value that `inner` has read, of which it knows the `outline`."""
    if any(isinstance(mark, BeforeValidator | WrapValidator | PlainValidator) for mark in marks):
        raise TypeError("only an AfterValidator can apply to a class that pydantic cannot read")
    marks = [copy(mark) for mark in marks]
    for info in filter(is_field_info, marks):
        info.discriminator = None  # `inner` has already chosen the member
    adapter = _adapter(Annotated[outline, *marks])
    bare = _adapter(outline).json_schema()
    keywords = {key: item for key, item in adapter.json_schema().items() if key not in bare}
    return Noted(inner, keywords, lambda value: _validated(adapter.validate_python, value))
