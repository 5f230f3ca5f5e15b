import dataclasses
import enum
import functools
import json
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Generic, Literal, Self, TypeVar

import attrs
import msgspec
import pydantic
import pytest
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Sentinel, TypeAliasType, TypedDict
from typing_extensions import TypeVar as TypeVarWithDefault

from tests.support.kit import call, results
from turnwheel import AgentDefinition, ConfigError, RuntimeContext, define_tool

T = TypeVar("T")


class Flight(pydantic.BaseModel):
    flight_number: str
    price: float


class NoFlightFound(pydantic.BaseModel): ...


@dataclasses.dataclass
class Refund:
    kind: Literal["refund"]
    amount: int


@dataclasses.dataclass
class Repair:
    kind: Literal["repair"]
    amount: int


class Line(TypedDict):
    count: Annotated[int, pydantic.Field(gt=0)]


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]
    next: "Page[T] | None" = None


@attrs.define
class Box:
    size: int = pydantic.Field(10, le=20)


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: int


class Dog(msgspec.Struct, tag=True): ...


@dataclasses.dataclass
class Seat:
    row: int

    @pydantic.field_validator("row")
    @classmethod
    def not_unlucky(cls, row):
        assert row != 13
        return row


class Topic(pydantic.BaseModel):
    parts: list[Self] = []


@dataclasses.dataclass
class Chain:
    next: Self | None


class Person(pydantic.BaseModel):
    first: str = pydantic.Field("", validation_alias=pydantic.AliasPath("names", 0))


class Price(pydantic.BaseModel):
    amount: Decimal


class Days(TypedDict, extra_items=date): ...


class NamedDays(Days):
    name: str


Tree = TypeAliasType("Tree", "int | list[Tree]")
Id = TypeAliasType("Id", int)
Boxes = TypeAliasType("Boxes", list[Box])
Warm = TypeAliasType("Warm", Literal["red"])
LONG = "1234567890.123456789012"


@pytest.mark.parametrize(
    ("annotation", "good", "value", "bad"),
    [
        (Flight | NoFlightFound, {}, NoFlightFound(), {"flight_number": "AK123", "price": "$350"}),
        (Refund | Repair, {"kind": "repair", "amount": 3.0}, Repair("repair", 3), {"amount": 3}),
        (Cat | Dog, {"type": "Cat", "livesLeft": 9}, Cat(9), {"type": "Dog", "livesLeft": 9}),
        (Line, {"count": 1}, {"count": 1}, {"count": -5}),
        (str | date, "soon", "soon", 3),
        (date | str, "2027-01-04", date(2027, 1, 4), 3),
        (date | str, "20270104", "20270104", 3),
        (datetime | date, "2027-01-04", date(2027, 1, 4), "soon"),
        (Topic, {"parts": [{}]}, Topic(parts=[Topic()]), {"parts": [1]}),
        (Chain, {"next": {"next": None}}, Chain(Chain(None)), {"next": {}}),
        (int | SkipJsonSchema[None], 1, 1, None),
        (Annotated[timedelta, pydantic.Field(description="Wait.")], "P1D", timedelta(1), "P1M"),
        (float | int, 3, 3, "3"),
        (datetime, "2027-01-04T10:00", datetime(2027, 1, 4, 10), "10:00"),
        (Page[date], {"items": ["2027-01-04"]}, Page([date(2027, 1, 4)]), {"items": [1]}),
        (Box, {}, Box(10), {"size": 21}),
        (Annotated[list[Box], pydantic.Field(min_length=1)], [{}], [Box(10)], []),
        (Tree, [1, [2]], [1, [2]], [["a"]]),
        (Seat, {"row": 1}, Seat(1), {"row": 13}),
        (list[pydantic.JsonValue], [1], [1], 1),
        (time, "19:30", time(19, 30), "19.30"),
        (timedelta, "P1W", timedelta(7), "P1M"),
        (
            Annotated[Refund | Repair, pydantic.Field(discriminator="kind")],
            {"kind": "repair", "amount": 3},
            Repair("repair", 3),
            {"amount": 3},
        ),
        (Person, {"first": "Al"}, Person(names=["Al"]), {"first": 1}),
        (Decimal, LONG, Decimal(LONG), float(LONG)),
        (list[Decimal], [1234567890123.45], [Decimal("1234567890123.45")], [float(LONG)]),
        (Price, {"amount": LONG}, Price(amount=LONG), {"amount": float(LONG)}),
        (float | Decimal, float(LONG), float(LONG), "x"),
        (dict[Id, str], {"1": "a"}, {1: "a"}, {"a": "a"}),
        (Annotated[Id, msgspec.Meta(gt=0)], 1, 1, 0),
        (Annotated[Boxes, pydantic.Field(min_length=1)], [{}], [Box(10)], []),
        (Literal[Warm, "blue"], "red", "red", "green"),
        (list[TypeVarWithDefault("D", default=date)], ["2027-01-04"], [date(2027, 1, 4)], [1]),
        (int | Sentinel("UNSET"), 1, 1, None),
        (
            NamedDays,
            {"name": "a", "due": "2027-01-04"},
            {"name": "a", "due": date(2027, 1, 4)},
            {"name": "a", "due": 1},
        ),
        (set[int], [2, 1], {1, 2}, [1, 1]),
        (pydantic.FutureDate, "2999-01-01", date(2999, 1, 1), "1999-01-01"),
    ],
)
def test_arguments_and_outputs_mean_what_the_type_says(make, annotation, good, value, bad):
    seen = []

    def take(x: annotation):
        seen.append(x)

    script = [[call("take", x=bad), call("take", "c2", x=good)], json.dumps(bad), json.dumps(good)]
    done = make(script, take, output_type=annotation).run("go")
    assert (repr(seen), repr(done.output), done.run.step_count) == (repr([value]), repr(value), 3)


def test_the_schema_names_types_and_formats():
    def book(at: datetime, slot: Literal["am", "pm"], size: enum.IntEnum("Size", "S M")): ...

    assert define_tool(book).parameters["properties"] == {
        "at": {"type": "string", "format": "date-time"},
        "slot": {"type": "string", "enum": ["am", "pm"]},
        "size": {"type": "integer", "enum": [1, 2]},
    }


def test_every_description_of_a_parameter_is_kept():
    order_id = Annotated[str, pydantic.Field(description="An id."), "Starts with A."]

    def refund(order: Annotated[order_id, "The one to refund."]): ...

    shown = define_tool(refund).parameters["properties"]["order"]["description"]
    assert shown == "An id.\nStarts with A.\nThe one to refund."


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (dict[tuple[int, int], str], "a key must be text"),
        (tuple[int, *tuple[str, ...]], "(?i)unpack"),
        (Annotated[str, pydantic.Field(pattern="^(?!a)")], "look-around"),
    ],
)
def test_a_type_that_could_take_no_value_is_refused_at_once(annotation, cause):
    def take(x: annotation): ...

    with pytest.raises(ConfigError, match=cause):
        define_tool(take)


def test_a_gate_sees_the_keys_of_the_schema(make):
    class Named(pydantic.BaseModel, validate_by_alias=False, validate_by_name=True):
        first: str = pydantic.Field(alias="First")

    @define_tool(require_approval=lambda input, ctx: input != {"who": {"first": "Al"}})
    def greet(who: Named):
        return who.first

    script = [call("greet", who={"first": "Al"}), "done"]
    assert results(make(script, greet).run("go")) == {"c1": "Al"}


def test_a_pydantic_model_is_a_tool_that_builds_it(make):
    class Order(pydantic.BaseModel):
        """Order it."""

        cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]
        tags: list[str] = pydantic.Field(default_factory=list)

    assert define_tool(Order).description == "Order it."
    done = make([call("Order", cents=5), "done"], Order).run("go")
    assert results(done) == {"c1": '{"cents":500,"tags":[]}'}


@pytest.mark.parametrize(
    "annotation", [TypeAliasType("Ctx", RuntimeContext[dict]), "RuntimeContext[not_imported.Deps]"]
)
def test_the_context_is_known_however_it_is_written(make, annotation):
    def whose(ctx: annotation):
        return ctx.agent_id

    assert results(make([call("whose"), "done"], whose).run("go")) == {"c1": "support"}


GENERIC = """
class Diary[T: date]:
    @define_tool
    def take[U: date](self, x: "tuple[T, U]"):
        return repr(x[0])
"""
DEFERRED = """
class Diary:
    @define_tool
    def take(self, x: list[date], ctx: RuntimeContext[NotImported]) -> Diary:
        return repr(x[0])
"""
FROZEN = """
class Diary:
    @define_tool(require_approval=lambda input, ctx: input["y"] != {"a": "2027-01-04"})
    def take(self, x: list, y: frozendict[str, date] = frozendict(a=date(2027, 1, 4))):
        return repr(y["a"])
"""


@pytest.mark.parametrize(("minor", "source"), [(12, GENERIC), (14, DEFERRED), (15, FROZEN)])
def test_the_annotations_of_newer_pythons(make, minor, source):
    if sys.version_info < (3, minor):
        pytest.skip(f"it needs Python 3.{minor}")
    exec(source, names := dict(globals()))
    done = make([call("take", x=["2027-01-04"] * 2), "done"], names["Diary"]().take).run("go")
    assert results(done) == {"c1": repr(date(2027, 1, 4))}


def test_a_partial_hides_its_keywords_under_a_decorator():
    def search(query: str, api_key: str):
        """Search."""

    bound = functools.partial(search, api_key="sk-bound")
    tool = define_tool(functools.wraps(bound)(lambda **given: bound(**given)))
    assert (tool.id, tool.description) == ("search", "Search.")
    assert list(tool.parameters["properties"]) == ["query"]


def test_a_callable_object_is_described_by_its_class_and_its_call():
    class Search:
        """Search."""

        def __call__(self, query: str):
            """Never twice.

            Args:
                query: The words.
            """

    tool = define_tool(Search())
    assert tool.description == "Search.\n\nNever twice."
    assert tool.parameters["properties"]["query"]["description"] == "The words."


class Shop:
    def __init__(self, limit):
        self.limit = limit

    def is_large(self, input, ctx):
        return input["amount"] > self.limit

    @define_tool(require_approval=is_large)
    def refund(self, amount: int, /, ctx: RuntimeContext) -> str:
        return f"{amount} of {self.limit} for {ctx.agent_id}"

    @define_tool
    @classmethod
    def name(cls) -> str:
        return cls.__name__

    @define_tool
    @functools.cache  # noqa: B019
    def ceiling(self) -> int:
        return self.limit


class Stall:
    def is_large(this, input, ctx):
        return input["amount"] > 9

    @define_tool(require_approval=is_large)
    def refund(this, amount: int):
        return f"{amount} from a {type(this).__name__}"

    @staticmethod
    def echo(text):
        return text


def test_a_method_may_have_any_name_for_its_instance(make):
    script = [[call("refund", amount=5), call("echo", "c2", text="hi")], "done"]
    done = make(script, Stall().refund, Stall.echo).run("go")
    assert results(done) == {"c1": "5 from a Stall", "c2": "hi"}


def test_a_method_is_a_tool_of_each_instance(make):
    assert Shop(9).refund.parameters["required"] == ["amount"]
    assert results(make([call("ceiling"), "done"], Shop(9).ceiling).run("go")) == {"c1": "9"}
    script = [[call("name", "c0"), call("refund", amount=5)], "done"]
    done = make(script, Shop(9).refund, Shop.name).run("go")
    assert results(done) == {"c0": "Shop", "c1": "5 of 9 for support"}
    assert make(script, Shop(1).refund, Shop.name).run("go").run.status == "paused"
    for unbound in (Shop.refund, Shop.is_large):
        with pytest.raises(ConfigError, match="from an instance"):
            AgentDefinition("a", "m", tools=[unbound])


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    day (date): When (UTC):\n        any day.\n    ctx: Ours.",
        "Parameters\n----------\nday : date\n    When (UTC):\n    any day.\nctx\n    Ours.",
        ":param date day: When (UTC):\n    any day.\n:type day: date\n:param ctx: Ours.",
    ],
)
@pytest.mark.parametrize("rest", ["Note: never book twice", "Returns:\n    day: The day booked."])
def test_all_of_a_docstring_reaches_the_model(section, rest):
    def book(day: date, ctx: RuntimeContext): ...

    book.__doc__ = f"Book it.\n\n{section}\n\n{rest}"
    tool = define_tool(book)
    assert tool.description == f"Book it.\n\n{rest}"
    assert tool.parameters["properties"]["day"]["description"] == "When (UTC):\nany day."
