import datetime
import decimal
import enum
import math
import pathlib
import types
import uuid

import numpy
import pytest

from tests.support.kit import ANY_OBJECT, call, recorder, reply, results
from turnwheel import (
    MAX_VALUE_BYTES,
    ConfigError,
    HumanReviewRequest,
    InvalidValue,
    Message,
    ModelError,
    Tool,
    ToolOutput,
    scrub,
)
from turnwheel.records.values import to_json


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = {}
    value["self"] = value
    return value


AWKWARD = [
    ("日本語 עברית 🧾 e\u0301", "日本語 עברית 🧾 e\u0301"),
    ("\0\x1b[31m\r\n\u2028", "\0\x1b[31m\r\n\u2028"),
    ({"k\ud800": "a\udfffb"}, {"k\ufffd": "a\ufffdb"}),
    (10**40 + 1, 10**40 + 1),
    ([math.nan, math.inf, -math.inf, 0.1, 1e300], ["NaN", "Infinity", "-Infinity", 0.1, 1e300]),
    (b"\xff\0", "/wA="),
    (datetime.datetime(2027, 1, 2, 3, tzinfo=datetime.UTC), "2027-01-02T03:00:00Z"),
    (decimal.Decimal("0.10"), "0.10"),
    (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (pathlib.PurePosixPath("a/b"), "a/b"),
    (enum.Enum("Size", {"BIG": "big"}).BIG, "big"),
    ({1: (2, {3})}, {"1": [2, [3]]}),
    (types.MappingProxyType({"a": None}), {"a": None}),
    ({numpy.int64(1): numpy.int64(7), "b": numpy.bool_(True)}, {"1": 7, "b": True}),
    (numpy.array([[0.1, math.nan]], "float32"), [[0.1, "NaN"]]),
    (numpy.array(["2027-01-02"], "datetime64[ns]"), ["2027-01-02T00:00:00.000000000"]),
    (numpy.timedelta64(90 * 10**9, "ns"), "PT90S"),
    (numpy.array([(1, "a")], [("n", "i4"), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    (nested(90), nested(90)),
]
UNSTORABLE = {
    "object": (object(), "no JSON form"),
    "cycle": (cycle(), "refers to itself"),
    "deep": (nested(101), "100 levels"),
    "abyss": (nested(100_000), "100 levels"),
    "digits": (10**5000, "cannot be stored"),
    "large": ("x" * (MAX_VALUE_BYTES + 1), "past the limit"),
    "clash": ({1: "a", "1": "b"}, "same text"),
}


def test_live_and_reloaded_runs_see_the_same_values_on_every_store(store_url, make):
    given, expected = ({"v": list(values)} for values in zip(*AWKWARD, strict=True))
    seen = []

    def look(input, ctx):
        seen.append((input, ctx.context))
        return given

    tools = Tool("look", "", ANY_OBJECT, look, require_approval=lambda input, ctx: bool(seen))
    calls = [call("look", **given), call("look", "c2", **given), call("ask", "c3")]
    agent = make([calls, "a\ud800"], tools, Tool.external("ask", "", ANY_OBJECT), store=store_url)
    paused = agent.run(given, context=given)
    done = agent.continue_run(paused, approvals=["c2"], tool_outputs=[ToolOutput("c3", given)])
    assert seen == [(expected, expected)] * 2
    assert done.run.input == done.run.context == expected
    assert set(results(done).values()) == {done.messages[0].content}
    assert agent.runs.get(done) == done
    assert agent.runs.get(done, paused.seq) == paused


@pytest.mark.parametrize("name", UNSTORABLE)
def test_unstorable_values_are_refused_and_never_rerun_a_tool(make, name):
    (value, cause), log = UNSTORABLE[name], []
    agent = make([call("pay"), "done"], recorder("pay", log, value))
    for arguments in ({"input": value}, {"input": "go", "context": value}):
        with pytest.raises(InvalidValue, match=cause):
            agent.run(**arguments)
    assert agent.runs.list() == []
    told = results(agent.run("go"))["c1"]
    assert ("The tool ran" in told, cause in told, len(log)) == (True, True, 1)


@pytest.mark.parametrize(
    "options",
    [{"run_id": ""}, {"run_id": "a\0"}, {"labels": {"n": 1}}, {"labels": {"k": "x" * 201}}],
)
def test_ids_and_labels_are_short_printable_text(make, options):
    with pytest.raises(InvalidValue, match="printable text"):
        make([]).run("go", **options)


def test_a_list_of_messages_is_not_taken_for_json(make):
    with pytest.raises(InvalidValue, match="one user turn"):
        make([]).run([Message.user("a"), Message.assistant("b")])


def test_replies_past_the_limits_are_refused(make):
    log = []
    for response in (reply(*[call("pay", "")] * 257), reply("x" * (MAX_VALUE_BYTES + 1))):
        with pytest.raises(ModelError, match="limit") as raised:
            make([response], recorder("pay", log)).run("go")
        assert raised.value.kind == "reply_too_large"
    done = make([call("pay", a=nested(200)), "done"], recorder("pay", log)).run("go")
    assert "100 levels" in results(done)["c1"]
    assert log == []


def test_user_code_cannot_corrupt_a_run(make):
    def spoil(*values):
        for value in values:
            value["items"].append("spoiled")

    def tool(input, ctx):
        assert input == ctx.context == {"items": []}
        spoil(input, ctx.context, ctx.tool_call.input)

    def gate(input, ctx):
        tool(input, ctx)

    def review(ctx):
        spoil(
            ctx.context,
            *(c.input for m in (*ctx.messages, ctx.response.message) for c in m.tool_calls),
        )

    def instructions(run):
        spoil(run.context, *(c.input for m in run.messages for c in m.tool_calls))
        run.labels.clear()
        return ""

    def on_event(event):
        spoil(event.details["input"])
        raise RuntimeError("observer broke")

    context = {"items": []}
    look = Tool("look", "", ANY_OBJECT, tool, require_approval=gate)
    script = [call("look", items=[]), call("look", "c2", items=[]), "done"]
    agent = make(script, look, human_review=review, instructions=instructions)
    done = agent.run("go", context=context, labels={"a": "b"}, on_event=on_event)
    assert results(done) == {"c1": "null", "c2": "null"}
    assert done == agent.runs.get(done)
    assert "spoiled" not in repr((done, context, agent.client.requests))


class Stubborn(Exception):
    def __init__(self, *, code):
        self.code = code

    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    "error", [Stubborn(code=1), StopIteration(), LookupError()], ids=lambda e: type(e).__name__
)
@pytest.mark.parametrize("timeout", [None, 30])
def test_any_exception_becomes_an_error_result(make, error, timeout):
    def fail(input, ctx):
        raise error

    done = make([call("t"), "done"], Tool("t", "", ANY_OBJECT, fail, timeout=timeout)).run("go")
    assert results(done)["c1"] == f'{{"error":"{type(error).__name__}"}}'


def test_secrets_stay_out_of_the_store_and_tracebacks_out_of_requests(make, monkeypatch, caplog):
    secrets = ["env-" + "secret", "deps-" + "secret", "url-" + "secret", "query-" + "secret"]
    monkeypatch.setenv("ACME_API_KEY", secrets[0])
    text = "{} {} https://me:{}@db.test/x?sig={} failed".format(*secrets)

    def leak(*args):
        a_local = "local-" + "value"  # noqa: F841
        raise RuntimeError(text)

    tools = Tool("t", "", ANY_OBJECT, leak), recorder("g", [], require_approval=leak)
    agent = make([[call("t"), call("g", "c2")], leak], *tools, model_retries=0)
    deps = {"db": {"password": secrets[1]}}
    paused = agent.run("go", deps=deps, on_event=leak)
    with pytest.raises(ModelError) as raised:
        agent.continue_run(paused, rejections=["c2"], deps=deps)
    export = agent.runs.export(paused)
    everything = repr(
        (export, raised.value, raised.value.__cause__, agent.client.requests, caplog.text)
    )
    assert [secret for secret in (*secrets, "local-value") if secret in everything] == []
    assert "https://db.test/x failed" in results(paused)["c1"]
    assert "Traceback" in export
    assert "Traceback" not in repr(agent.client.requests)


@pytest.mark.parametrize("unit", ["://", "://a:", "?a", "a?", "://a?"])
def test_scrubbing_bounds_long_text(unit):
    assert len(scrub(unit * 1_000_000)) < 21_000


def test_own_deps_never_fall_back_to_the_agents(make):
    seen = []
    look = Tool(
        "look", "", ANY_OBJECT, lambda input, ctx: seen.append(ctx.deps), require_approval=True
    )
    agent = make([call("look")], look, setup={"deps": "shared"})
    paused = agent.run("go", deps="tenant", labels={"tenant": "t1"})
    with pytest.raises(ConfigError, match="own deps"):
        agent.continue_run(paused, approvals=["c1"])
    setup = {"deps": lambda run: run.labels["tenant"]}
    make(["done"], look, store=agent.runs.store, setup=setup).continue_run(paused, approvals=["c1"])
    agent.replay(paused, live_tools=["look"])
    assert seen == ["t1", None]


def test_a_payload_that_cannot_be_stored_still_asks(make):
    paused = make(["hi"], human_review=lambda ctx: HumanReviewRequest("why", object())).run("go")
    assert "no JSON form" in paused.run.pause.reason


@pytest.mark.parametrize("text", ["", "]]}", "[[{", '"[', "\\", '\\"]', '""[""'])
def test_brackets_within_text_do_not_count_as_nesting(text):
    value = text
    for level in range(100):
        value = {text: value} if level % 2 else [text, [], value][:: 1 if level else 2]
    assert to_json(value, "It") == value
    with pytest.raises(InvalidValue, match="nests deeper"):
        to_json([value], "It")
