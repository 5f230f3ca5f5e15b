import dataclasses
import datetime
import enum
import functools
import json
import socket
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import attrs
import msgspec
import pydantic
import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, results
from turnwheel import (
    AgentDefinition,
    Budget,
    ConfigError,
    ModelSettings,
    RuntimeContext,
    Tool,
    create_agent,
    define_tool,
    open_runs,
)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@attrs.define
class Address:
    city: str
    floor: int = 0


@dataclasses.dataclass
class Item:
    sku: str
    due: datetime.date


class Card(pydantic.BaseModel):
    last4: Annotated[str, pydantic.Field(min_length=4)]


class Payer(pydantic.BaseModel):
    card: Card

    @pydantic.field_validator("card")
    @classmethod
    def not_blocked(cls, card):
        if card.last4 == "0000":
            raise ValueError("that card is blocked")
        return card


def shipping_tool(seen, **options):
    def ship(
        ctx: RuntimeContext,
        to: Address,
        items: list[Item],
        speed: Speed,
        wrap: Literal["box", "bag"] = "box",
        payer: Payer | None = None,
        count: Annotated[int, pydantic.Field(gt=0, description="How many.")] = 1,
        tags: list[str] = [],  # noqa: B006
    ) -> str:
        """Ship an order.

        Args:
            to: Where it goes.
            payer: Who pays.
        """
        seen.append((ctx.agent_id, to, items, speed, wrap, payer, count, tags))
        return "shipped"

    return define_tool(ship, **options)


GOOD = {"to": {"city": "Oslo"}, "items": [{"sku": "a", "due": "2027-01-02"}], "speed": "fast"}


def test_a_typed_function_gives_a_schema_with_descriptions():
    tool = shipping_tool([])
    assert (tool.id, tool.description) == ("ship", "Ship an order.")
    assert tool.parameters["type"] == "object"
    assert tool.parameters["required"] == ["to", "items", "speed"]
    assert tool.parameters["properties"]["to"]["description"] == "Where it goes."
    assert tool.parameters["properties"]["count"]["description"] == "How many."
    assert "ctx" not in tool.parameters["properties"]
    assert define_tool(tool) is tool
    assert define_tool(tool, idempotent=True).idempotent


def test_arguments_arrive_as_their_types(make):
    seen, payer = [], {"card": {"last4": "1234"}}
    make([call("ship", **GOOD, payer=payer), "ok"], shipping_tool(seen)).run("go")
    item = Item("a", datetime.date(2027, 1, 2))
    assert seen == [("support", Address("Oslo"), [item], Speed.FAST, "box", Payer(**payer), 1, [])]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"speed": "warp"}, "speed"),
        ({"count": 0}, "count"),
        ({"surprise": 1}, "surprise"),
        ({"items": [{"sku": "a", "due": "soon"}]}, "date"),
        ({"payer": {"card": {"last4": "0000"}}}, "blocked"),
    ],
)
def test_bad_arguments_reach_neither_gate_nor_tool(make, change, cause):
    seen = []
    tool = shipping_tool(seen, require_approval=lambda input, ctx: seen.append("gate"))
    result = make([call("ship", **{**GOOD, **change}), "ok"], tool).run("go")
    assert seen == []
    assert result.messages[2].is_error
    assert cause in results(result)["c1"]


def test_either_driver_takes_async_tools_and_gates(make):
    async def gate(input, ctx):
        return input["n"] > 10

    @define_tool(require_approval=gate)
    async def double(n: int) -> int:
        return 2 * n

    result = make([[call("double", n=2), call("double", "c2", n=20)]], double).run("go")
    assert results(result) == {"c1": "4"}
    assert result.run.status == "paused"


def noop(input, ctx): ...


def variadic(*ids: str): ...


def generator():
    yield


Positive = Annotated[int, pydantic.Field(gt=0)]


@attrs.define
class Mixed:
    n: Positive


@dataclasses.dataclass
class Line:
    n: Positive


def even(n):
    assert n % 2 == 0
    return n


@pytest.mark.parametrize(
    ("annotation", "good", "value", "bad"),
    [
        (Positive | None, 1, 1, 0),
        (list[Positive], [1], [1], [0]),
        (Mixed, {"n": 1}, Mixed(1), {"n": 0}),
        (Line, {"n": 1}, Line(1), {"n": 0}),
        (Annotated[int, pydantic.AfterValidator(even)], 2, 2, 3),
        (Annotated[int, msgspec.Meta(le=5)] | None, 5, 5, 6),
        (Card | Payer, {"last4": "1234"}, Card(last4="1234"), {}),
        (Decimal, 19.99, Decimal("19.99"), "NaN"),
        (Annotated[Decimal, pydantic.Field(le=100)], "19.99", Decimal("19.99"), "101"),
        (Path, "a/b", Path("a/b"), 3),
    ],
)
def test_rules_hold_at_any_depth_in_arguments_and_outputs(annotation, good, value, bad):
    seen = []

    def take(x: annotation) -> "Unresolvable":  # noqa: F821
        seen.append(x)

    script = [[call("take", x=bad), call("take", "c2", x=good)], json.dumps(bad), json.dumps(good)]
    done = kit.make(script, take, output_type=annotation).run("go")
    assert (seen, done.output, done.run.step_count) == ([value], value, 3)


def test_keywords_bound_by_partial_are_not_the_models(make):
    def look(order: str, tenant: str, page: int = 1) -> str:
        return f"{tenant}/{order}/{page}"

    tool = define_tool(functools.partial(look, tenant="acme"))
    assert tool.parameters["properties"] == {
        "order": {"type": "string"},
        "page": {"type": "integer", "default": 1},
    }
    calls = [call("look", order="7"), call("look", "c2", order="7", tenant="other")]
    told = results(make([calls, "done"], tool).run("go"))
    assert (told["c1"], "Invalid arguments" in told["c2"]) == ("acme/7/1", True)
    assert tool.function("8") == "acme/8/1"


def opaque(connection: socket.socket): ...


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Tool("has space", "", ANY_OBJECT, noop), "Providers refuse"),
        (lambda: Tool("x" * 65, "", ANY_OBJECT, noop), "Providers refuse"),
        (lambda: Tool("t", "", {"type": "objekt"}, noop), "not a valid JSON Schema"),
        (lambda: Tool("t", "", {"type": "string"}, noop), "object"),
        (lambda: Tool("t", "", ANY_OBJECT, noop, require_approval="no"), "require_approval"),
        (lambda: Tool("t", "", ANY_OBJECT, noop, timeout=0), "timeout"),
        (lambda: define_tool(variadic), "by name"),
        (lambda: define_tool(opaque), "socket"),
        (lambda: define_tool(noop), "RuntimeContext"),
        (lambda: define_tool(generator), "generator"),
        (lambda: AgentDefinition("a", "m", settings=ModelSettings(top_p="1")), "top_p"),
        (lambda: Budget(prices={"m": {"input": 1, "output": 2}}), "Price"),
        (lambda: open_runs(open_runs("memory:")), "runs.store"),
        (lambda: open_runs("memory:").list(agent="a"), "agent_id"),
        (lambda: open_runs("memory:").prune("30d"), "timedelta"),
        (lambda: define_tool(requires_approval=True), "requires_approval"),
        (lambda: AgentDefinition("a", "m", tools=[shipping_tool([])] * 2), "Two tools"),
        (lambda: AgentDefinition("", "m"), "id"),
        (lambda: AgentDefinition("a", ""), "model"),
        (lambda: AgentDefinition("a", "m", model_retries=-1), "model_retries"),
        (lambda: AgentDefinition("a", "m", fallback_models="other"), "fallback_models"),
        (lambda: AgentDefinition("a", "m", output_type={"type": 3}), "output_type"),
        (lambda: Budget(cost=-1), "from 0 up"),
        (lambda: open_runs("mongo://x"), "'mongo'.*sqlite"),
        (lambda: open_runs("runs.db"), "sqlite:///runs.db"),
    ],
)
def test_mistakes_are_named_when_built(build, cause):
    with pytest.raises(ConfigError, match=cause):
        build()


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        remote = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for reference in (remote, (tmp_path / "schema.json").as_uri()):
            with pytest.raises(ConfigError, match="inside the schema"):
                Tool("t", "", {"properties": {"a": {"$ref": reference}}}, noop)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_max_steps_is_at_least_one():
    assert AgentDefinition("a", "m", max_steps=-3).max_steps == 1


@pytest.mark.parametrize(
    ("model", "cause"),
    [("opnai:gpt", "'opnai'.*anthropic"), ("vendor/model:free", "PHASEO_API_KEY")],
)
def test_a_missing_plugin_or_key_is_named_before_the_run_exists(monkeypatch, model, cause):
    monkeypatch.delenv("PHASEO_API_KEY", raising=False)
    agent = create_agent(AgentDefinition("a", model), store="memory:")
    with pytest.raises(ConfigError, match=cause):
        agent.run("hello")
    assert agent.runs.list() == []


def test_the_default_store_is_private_and_ignored_by_git(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TURNWHEEL_STORE", raising=False)
    with create_agent(AgentDefinition("a", "m")) as agent:
        agent.submit("hello")
    assert (tmp_path / ".turnwheel/.gitignore").read_text() == "*\n"
    assert (tmp_path / ".turnwheel/runs.db").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("TURNWHEEL_STORE", "memory:")
    assert open_runs().list() == []
