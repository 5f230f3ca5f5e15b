"""Generated signatures: a value is accepted exactly when it fits the schema, and arrives whole."""

import dataclasses
import enum
import inspect
import json
import operator
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import UUID

import attrs
import jsonschema_rs
import msgspec
import pydantic
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typing_extensions import TypedDict

from turnwheel import AgentDefinition, define_tool


class Case(NamedTuple):
    """A type, pairs of JSON and the value that it means, and JSON that the type must refuse."""

    annotation: Any
    good: st.SearchStrategy
    bad: st.SearchStrategy
    json_type: str
    needs_ours: bool = False  # pydantic cannot read it


def plain(annotation, good, bad, json_type, needs_ours=False):
    return Case(annotation, good.map(lambda v: (v, v)), st.sampled_from(bad), json_type, needs_ours)


def written(annotation, values, write, bad):
    return Case(annotation, values.map(lambda v: (write(v), v)), st.sampled_from(bad), "string")


def status(*names):
    cls = enum.Enum("Status", {name.upper(): name for name in names})
    return written(cls, st.sampled_from(cls), lambda member: member.value, ["lost", 1])


whole = st.integers(-99, 99)
LEAVES = [
    plain(bool, st.booleans(), ["true", 1], "boolean"),
    plain(str, st.text("aé\n", max_size=3), [1, None], "string"),
    plain(float, st.floats(-9, 9), ["1", True], "number"),
    Case(int, whole.map(lambda n: (float(n), n)), st.sampled_from([1.5, "1", True]), "number"),
    plain(Literal["am", "pm"], st.sampled_from(["am", "pm"]), ["noon", 0], "string"),
    plain(Annotated[int, pydantic.Field(gt=0)], st.integers(1, 9), [0, -5], "number"),
    plain(Annotated[str, msgspec.Meta(max_length=1)], st.just("a"), ["ab"], "string", True),
    status("open", "shut"),
    status("paid", "due"),
    written(UUID, st.uuids(), str, ["a", 1]),
    written(Decimal, st.decimals(-9, 9, places=2), str, ["NaN", True])._replace(json_type="both"),
    written(date, st.dates(), str, ["2027-02-30", 1.5]),
    written(
        datetime,
        st.datetimes(timezones=st.just(UTC)),
        lambda at: at.isoformat(),
        ["noon"],
    ),
]


def listed(item, origin):
    make = tuple if origin is tuple else list
    good = st.lists(item.good, max_size=2).map(
        lambda pairs: ([form for form, _ in pairs], make(value for _, value in pairs))
    )
    annotation = tuple[item.annotation, ...] if origin is tuple else origin[item.annotation]
    return Case(annotation, good, item.bad.map(lambda v: [v]), "array", item.needs_ours)


def mapped(item, origin, key):
    good = item.good.map(lambda pair: ({"1": pair[0]}, {key(1): pair[1]}))
    bad = item.bad.map(lambda v: {"1": v})
    return Case(origin[key, item.annotation], good, bad, "object", item.needs_ours)


def paired(one, other):
    good = st.tuples(one.good, other.good).map(lambda p: ([p[0][0], p[1][0]], (p[0][1], p[1][1])))
    bad = st.tuples(one.good, other.bad).map(lambda p: [p[0][0], p[1]]) | st.just([])
    needs_ours = one.needs_ours or other.needs_ours
    return Case(tuple[one.annotation, other.annotation], good, bad, "array", needs_ours)


def either(cases):
    # Members that JSON could not tell apart have no single right answer, so one of each stays.
    cases = list({case.json_type: case for case in cases if case.json_type != "both"}.values())
    cases = cases or LEAVES[:1]
    annotation = reduce(operator.or_, [case.annotation for case in cases]) | None
    good = st.one_of(st.just((None, None)), *(case.good for case in cases))
    bad = st.just([[[[{"no": "fit"}]]]])
    return Case(annotation, good, bad, "both", any(case.needs_ours for case in cases))


MAKERS = {
    "dataclass": lambda fields: dataclasses.make_dataclass("Thing", fields.items()),
    "attrs": lambda fields: attrs.make_class(
        "Thing", {name: attrs.field(type=each) for name, each in fields.items()}
    ),
    "struct": lambda fields: msgspec.defstruct("Thing", list(fields.items())),
    "typed dict": lambda fields: TypedDict("Thing", {**fields, "z": NotRequired[int]}),
    "model": lambda fields: pydantic.create_model("Thing", **fields),
}


def record(library, one, other):
    needs_ours = one.needs_ours or other.needs_ours
    library = "dataclass" if library == "model" and needs_ours else library
    cls = MAKERS[library]({"a": one.annotation, "b": other.annotation})
    both = st.tuples(one.good, other.good)
    good = both.map(lambda p: ({"a": p[0][0], "b": p[1][0]}, cls(a=p[0][1], b=p[1][1])))
    bad = st.one_of(
        st.tuples(one.good, other.bad).map(lambda p: {"a": p[0][0], "b": p[1]}),
        one.good.map(lambda pair: {"a": pair[0]}),
        both.map(lambda p: {"a": p[0][0], "b": p[1][0], "surprise": 1}),
    )
    return Case(cls, good, bad, "object", needs_ours or library in ("attrs", "struct"))


CASES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.builds(listed, inner, st.sampled_from([list, Sequence, tuple])),
        st.builds(mapped, inner, st.sampled_from([dict, Mapping]), st.sampled_from([str, int])),
        st.builds(paired, inner, inner),
        st.builds(either, st.lists(inner, min_size=1, max_size=3)),
        st.builds(record, st.sampled_from(list(MAKERS)), inner, inner),
        st.builds(record, st.just("model"), inner, inner),
    ),
    max_leaves=6,
)
JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.0, 2.5, "", "am", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab1"), inner),
    max_leaves=4,
)


def tool_of(cases):
    def take(**arguments):
        return arguments

    take.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=case.annotation)
        for name, case in cases.items()
    )
    return define_tool(take)


def accepted(shape, value):
    try:
        return shape.mismatch(value) is None and shape.finalize(value) is not None
    except ValueError:
        return False


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(CASES, CASES, st.data())
def test_a_value_is_accepted_exactly_when_it_fits_the_schema(x, y, data):
    tool = tool_of({"x": x, "y": y})
    (x_json, x_value), (y_json, y_value) = data.draw(x.good), data.draw(y.good)
    good = {"x": x_json, "y": y_json}
    assert tool.shape.mismatch(good) is None
    final = json.loads(json.dumps(tool.shape.finalize(good)))
    assert tool.shape.normalize(final) == final
    assert tool.execute(final, None) == {"x": x_value, "y": y_value}

    seen = jsonschema_rs.validator_for(tool.spec.parameters, validate_formats=True)
    assert seen.is_valid(good)
    bad = {**good, "y": data.draw(y.bad)}
    assert not seen.is_valid(bad) and not accepted(tool.shape, bad)
    junk = {**good, "x": data.draw(JUNK)}
    assert accepted(tool.shape, junk) == seen.is_valid(junk)

    if output := AgentDefinition("a", "m", output_type=y.annotation).output_shape:
        assert (output.problem(y_json), output.convert(y_json)) == (None, y_value)
        assert output.problem(bad["y"])
