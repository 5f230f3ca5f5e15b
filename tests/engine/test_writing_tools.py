"""What a tool's author meets: calling it, its context, and what it returns."""

import copy
import inspect
import json
import pickle
from collections import namedtuple
from dataclasses import dataclass
from functools import partial, wraps

import pytest

from tests.support.kit import call, recorder, results, tool
from turnwheel import ConfigError, Image, RuntimeContext, Tool, ToolOutput, define_tool
from turnwheel.testing import tool_context


@define_tool(require_approval=True)
def book(seats: int, ctx: RuntimeContext) -> str:
    """Book a table."""
    ctx.update_context(free=lambda free: free - seats, host=ctx.deps)
    ctx.progress("Booking")
    return f"{seats} for {ctx.labels['user']}"


def test_a_tool_is_called_as_its_function_in_a_unit_test():
    ctx = tool_context(context={"free": 10}, deps="Ana", labels={"user": "kim"})
    assert [book(2, ctx), book(seats=3, ctx=ctx)] == ["2 for kim", "3 for kim"]
    assert ctx.updates == {"free": 5, "host": "Ana"} and ctx.context == {"free": 10}
    renamed = define_tool(book, id="reserve")
    assert inspect.signature(renamed) == inspect.signature(book.function)
    assert (renamed.__name__, renamed.__doc__) == ("book", "Book a table.")


def test_a_tool_reads_its_runs_labels(make):
    agent = make([call("book", seats=2), "Done."], define_tool(book, require_approval=False))
    done = agent.run("Go", context={"free": 3}, labels={"user": "kim"})
    assert results(done) == {"c1": "2 for kim"} and done.run.context["free"] == 1


@pytest.mark.parametrize("wrapped", [partial(book, seats=2), wraps(book)(lambda **given: None)])
def test_wrapping_a_tool_cannot_drop_its_gate(wrapped):
    with pytest.raises(ConfigError, match="outermost"):
        define_tool(wrapped)


Row = namedtuple("Row", "sku left")


@dataclass
class Shelf:
    rows: list


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (Row("A", (1, 2)), {"sku": "A", "left": [1, 2]}),
        ({"rows": {Row("A", 2)}}, {"rows": [{"sku": "A", "left": 2}]}),
        (Shelf([Row("A", Row(1, 2))]), {"rows": [{"sku": "A", "left": {"sku": 1, "left": 2}}]}),
        (Row("A", Image("https://example.com/a")), {"sku": "A", "left": "(attached image)"}),
    ],
)
def test_a_named_tuple_keeps_its_field_names(make, output, shown):
    asked = [[call("look"), call("ask", "c2")], "Done."]
    agent = make(asked, recorder("look", [], output), Tool.external("ask", "", {}))
    done = agent.continue_run(agent.run("Go"), tool_outputs=[ToolOutput("c2", output)])
    assert [*map(json.loads, results(done).values())] == [shown, shown]


@pytest.mark.parametrize(
    "reach",
    [
        *("rows[3]", "rows[-1]", "rows[2:4][0]", "next(iter(rows))", "next(reversed(rows))"),
        *("[*rows][0]", "([] + rows)[0]", "(rows + [])[0]", "(rows * 2)[0]", "rows.copy()[0]"),
        *("rows.pop()", "rows.reverse() or rows[0]", "rows.insert(0, 1) or rows[1]"),
        *("sorted(rows, key=str)[0]", "copy.copy(rows)[0]", "pickle.loads(pickle.dumps(rows))[0]"),
        *("ids['3']", "ids.get('3')", "[*ids.values()][0]", "[*ids.items()][0][1]", "ids.pop('3')"),
        *("dict(ids)['3']", "{**ids}['3']", "({} | ids)['3']", "ids.copy()['3']"),
    ],
)
def test_a_large_context_is_a_copy_however_it_is_read(make, reach):
    def stored():
        return {"rows": [[n] for n in range(200)], "ids": {str(n): [n] for n in range(200)}}

    def spoil(input, ctx):
        assert ctx.context == stored()
        ctx.context["ids"]["7"].append("kept")
        eval(reach, {"copy": copy, "pickle": pickle, **ctx.context}).append("spoilt")
        return dict(ctx.context["ids"])["7"]

    done = make([call("spoil"), "Done."], tool("spoil", spoil)).run("Go", context=stored())
    assert results(done) == {"c1": '[7,"kept"]'} and done.run.context == stored()
