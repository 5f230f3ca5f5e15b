import dataclasses
import enum
import json
import threading
import uuid
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from turnwheel import Tool, define_tool

validated = []


def cents(amount):
    validated.append(amount)
    return amount * 100


Cents = Annotated[int, Field(le=10), AfterValidator(cents)]


def taking(annotation):
    def take(x: annotation):
        return x

    return define_tool(take)


def through(tool, given):
    """The final arguments as a store gives them back, and what the tool then gets."""
    assert tool.shape.mismatch(given) is None
    final = json.loads(json.dumps(tool.shape.finalize(given), sort_keys=True))
    assert tool.shape.normalize(final) == final
    return final, tool.execute(final, None)


class ByModel(BaseModel):
    amount: Cents


class ByHook(BaseModel):
    amount: int

    def model_post_init(self, context):
        self.amount = cents(self.amount)


@attrs.frozen
class ByConverter:
    amount: int = attrs.field(converter=cents)


@dataclasses.dataclass
class ByPostInit:
    amount: int

    def __post_init__(self):
        self.amount = cents(self.amount)


class ByStruct(msgspec.Struct):
    amount: int

    def __post_init__(self):
        self.amount = cents(self.amount)


@pydantic.dataclasses.dataclass
class ByTheirDataclass:
    amount: Cents


class ByTuple(NamedTuple):
    amount: Cents


@pytest.mark.parametrize(
    "cls", [ByModel, ByHook, ByConverter, ByPostInit, ByStruct, ByTheirDataclass, ByTuple]
)
def test_a_validator_applies_once(cls):
    validated.clear()
    tool = taking(list[cls] | None)
    wrap = (lambda n: [n]) if cls is ByTuple else (lambda n: {"amount": n})
    final, (got,) = through(tool, {"x": [wrap(5)]})
    assert (final, type(got), got.amount, validated) == ({"x": [wrap(500)]}, cls, 500, [5])
    assert tool.shape.normalize({"x": [wrap(7)]}) == {"x": [wrap(7)]}
    assert tool.shape.runs_user_code


def test_defaults_with_a_json_form_are_filled_in_and_the_others_still_apply():
    lock = threading.Lock()

    def refund(
        amount: int = 500,
        fee: Decimal = 2,
        note: str = None,  # noqa: RUF013
        day: date = date(2027, 1, 4),
        size: int = Field(10, le=20),
        ticket: uuid.UUID = Field(default_factory=uuid.uuid4),  # noqa: B008
        guard: Any = lock,
        key: SecretStr = SecretStr("hunter2-hunter2"),  # noqa: B008
    ):
        return amount, fee, note, day, size, str(ticket), guard, key.get_secret_value()

    tool = define_tool(refund)
    final, got = through(tool, {})
    ticket = final.pop("ticket")
    assert final == {"amount": 500, "fee": 2, "note": None, "day": "2027-01-04", "size": 10}
    assert got == (500, Decimal(2), None, date(2027, 1, 4), 10, ticket, lock, "hunter2-hunter2")
    assert "hunter2" not in json.dumps(tool.parameters)


def test_a_plain_signature_runs_no_user_code():
    assert not taking(dict[str, list[date | None]]).shape.runs_user_code


class Color(enum.Enum):
    RED = "red"


class Awkward(BaseModel, use_enum_values=True, extra="allow"):
    password: SecretStr
    signing_key: SecretStr = SecretStr("hunter2-hunter2")
    user_name: str = Field(validation_alias="userName", serialization_alias="login")
    hidden: int = Field(exclude=True)
    price: Decimal
    site: pydantic.HttpUrl
    color: Color
    shade: Color = Color.RED
    folder: Path = "out"
    tags: pydantic.RootModel[set[int]]
    when: Annotated[datetime, AfterValidator(lambda at: at.astimezone(ZoneInfo("Europe/Oslo")))]
    _notes: list = pydantic.PrivateAttr(default_factory=list)

    @pydantic.field_serializer("price")
    def rounded(self, price):
        return round(price)


def test_the_tool_gets_what_was_validated_whatever_the_class_would_serialize():
    given = {"password": "pw", "userName": "ada", "hidden": 3, "price": "19.90", "color": "red"}
    given |= {"site": "https://example.com/", "tags": [2, 1], "when": "2027-01-04T10:00Z", "z": 1}
    final, got = through(taking(Awkward), {"x": given})
    assert got == Awkward(**given, shade="red").model_copy(update={"folder": Path("out")})
    assert (str(got.price), got.when.tzinfo) == ("19.90", ZoneInfo("Europe/Oslo"))
    assert got.model_fields_set == Awkward(**given).model_fields_set
    assert final["x"]["userName"] == "ada"
    assert "hunter2" not in json.dumps(final)


class Priced(BaseModel):
    price: float | Decimal
    later: "Later"


class Later(BaseModel):
    key: pydantic.SecretBytes


def test_a_decimal_is_a_number_for_the_gate_unless_it_would_come_back_as_a_float():
    assert through(taking(Decimal), {"x": "2.5"}) == ({"x": 2.5}, Decimal("2.5"))
    given = {"price": "2.5", "later": {"key": "k"}}
    final, got = through(taking(Priced), {"x": given})
    assert (final["x"], type(got.price), got) == (given, Decimal, Priced(**given))


def test_a_partial_update_still_tells_null_from_not_given():
    class Patch(BaseModel):
        name: str | None = None
        phone: str | None = None
        notify: bool = True

    final, got = through(taking(Patch), {"x": {"phone": None}})
    assert final == {"x": {"phone": None, "notify": True}}
    assert got.model_dump(exclude_unset=True) == {"phone": None}


@dataclasses.dataclass
class Order:
    count: int
    price: dataclasses.InitVar[int]
    ticket: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    total: int = dataclasses.field(init=False)

    def __post_init__(self, price):
        self.total, self.label = self.count * price, f"{self.count} items"


def test_what_a_class_works_out_is_shown_and_kept():
    final, got = through(taking(Order), {"x": {"count": 2, "price": 3}})
    assert final["x"] == {"count": 2, "ticket": str(got.ticket), "total": 6, "label": "2 items"}
    assert (got.total, got.label) == (6, "2 items")


@dataclasses.dataclass
class KeepsPrivateState:
    name: str

    def __post_init__(self):
        self._token = "hunter2-hunter2"


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (Annotated[str, AfterValidator(lambda text: Path(text))], "a"),
        (Annotated[int, AfterValidator(lambda n: n / 2)], 3),
        (Annotated[Any, AfterValidator(lambda n: object())], 3),
        (KeepsPrivateState, {"name": "a"}),
    ],
)
def test_a_value_that_json_would_change_is_refused(annotation, given):
    with pytest.raises(ValueError, match=r"x: the validated value cannot be saved") as caught:
        taking(annotation).shape.finalize({"x": given})
    assert "hunter2" not in str(caught.value)


def test_the_defaults_of_a_written_schema_are_filled_in():
    def tagged(tag, **more):
        return {"properties": {"kind": {"const": tag}, **more}, "required": ["kind"]}

    schema = {
        "properties": {
            "amount": {"type": "integer", "default": 500},
            "misfit": {"type": "string", "default": None},
            "a/b c": {"$ref": "#/$defs/line", "default": {}},
            "lines": {"items": {"$ref": "#/$defs/line"}},
            "pay": {
                "oneOf": [tagged("card", cvc={"default": 1}), tagged("cash", n={"default": 2})]
            },
        },
        "$defs": {"line": {"allOf": [{"properties": {"count": {"default": 1}}}]}},
    }
    given = {"lines": [{}, {"count": 3}], "pay": {"kind": "cash"}}
    final, _ = through(Tool("t", "", schema, lambda input, ctx: None), given)
    assert final == {
        "amount": 500,
        "a/b c": {"count": 1},
        "lines": [{"count": 1}, {"count": 3}],
        "pay": {"kind": "cash", "n": 2},
    }
    assert given == {"lines": [{}, {"count": 3}], "pay": {"kind": "cash"}}
