"""Schemas in the form that each provider takes and enforces."""

import json
from dataclasses import dataclass, field
from typing import Literal

import httpx
import jsonschema_rs
import pydantic
import pytest

from tests.clients.replies import answer, ask, body_for, delta, mocked, sse
from turnwheel import AgentDefinition, ModelRequest, ToolSpec, create_agent


@dataclass
class Line:
    sku: str
    notes: list[str] = field(default_factory=list)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str | None = pydantic.Field(None, max_length=5)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    first: Cat = pydantic.Field(description="The first.")


class Tree(pydantic.BaseModel):
    children: list["Tree"]


CAT = {"kind": "cat", "lives": 3}
TOOL = ToolSpec("f", "F.", {})
NUMBERS = {"type": "array", "items": {"type": "integer"}}


def nodes(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from nodes(part)


@pytest.mark.parametrize(
    ("provider", "model"), [("openai", "gpt-5"), ("phaseo", "anthropic/claude-opus-4.6")]
)
@pytest.mark.parametrize(
    ("output_type", "sent", "output"),
    [
        (Line, {"sku": "a", "notes": []}, Line("a")),
        (Home, {"pet": CAT, "first": CAT}, Home(pet=CAT, first=CAT)),
        (list[Line], {"final_answer": [{"sku": "}", "notes": []}]}, [Line("}")]),
        (Cat | Dog, {"final_answer": CAT}, Cat(**CAT)),
        (int, {"final_answer": 7}, 7),
    ],
)
def test_ordinary_types_are_enforced(provider, model, output_type, sent, output, server, connect):
    server.will(answer(json.dumps(sent)))
    definition = AgentDefinition("a", model, output_type=output_type)
    agent = create_agent(definition, store="memory:", client=connect(provider))
    assert agent.run("Go").output == output
    format = server.requests[0].body["text"]["format"]
    assert (format["strict"], format["schema"]["type"]) == (True, "object")
    jsonschema_rs.validate(format["schema"], sent)
    for node in nodes(format["schema"]):
        assert node.keys().isdisjoint(("default", "oneOf", "maxLength", "discriminator"))
        assert "$ref" not in node or len(node) == 1
        assert provider == "openai" or "minimum" not in node
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            assert node["required"] == list(node["properties"])


def test_an_ordinary_model_is_closed_as_the_official_sdk_closes_it():
    from openai import pydantic_function_tool

    class Order(pydantic.BaseModel):
        cats: list[Cat]
        note: str | None = None

    theirs = pydantic_function_tool(Order)["function"]["parameters"]
    ours = body_for("openai", output_schema=Order.model_json_schema())["text"]["format"]["schema"]
    for node in [*nodes(theirs), *nodes(ours)]:  # we show a default in the description
        node.pop("default", None), node.pop("description", None)
    assert ours == theirs


@pytest.mark.parametrize(
    "part",
    [{"type": "object"}, {}, {"type": "integer", "enum": list(range(1001))}],
    ids=["map", "anything", "too large"],
)
def test_what_cannot_be_closed_is_not_strict(part):
    schema = {"type": "object", "properties": {"x": part}}
    format = body_for("openai", output_schema=schema)["text"]["format"]
    assert (format["strict"], format["schema"]) == (False, schema)


def test_a_recursive_model_is_enforced_only_where_it_can_be():
    schema = Tree.model_json_schema()
    format = body_for("openai", output_schema=schema)["text"]["format"]
    assert (format["strict"], format["schema"]["required"]) == (True, ["children"])
    for model in ("anthropic/claude-opus-4.6", "google/gemini-3-pro"):
        body = body_for("phaseo", model=model, output_schema=schema)
        assert "text" not in body and "children" in body["instructions"]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (' { "final_answer" : [{"a": {}}, "} "] }\n', '[{"a": {}}, "} "]'),
        ("[1]",) * 2,
        ("x" * 99,) * 2,
    ],
)
def test_a_wrapped_answer_streams_without_its_wrapper(text, content):
    events = sse(*[delta(content=letter) for letter in text], "[DONE]")
    client = mocked("openai-chat", lambda _: httpx.Response(200, content=events))
    *deltas, response = ask(client, "stream", ModelRequest("a", "m", output_schema=NUMBERS))
    assert "".join(piece.text for piece in deltas) == response.message.content == content


@pytest.mark.parametrize(
    ("model", "tools", "is_enforced"),
    [
        ("gemini-2.5-flash", [TOOL], False),
        ("gemini-2.5-flash", [], True),
        ("gemini-3-pro", [TOOL], True),
    ],
)
@pytest.mark.parametrize("provider", ["gemini", "openrouter"])
def test_gemini_2_takes_tools_or_a_schema(provider, model, tools, is_enforced):
    body = body_for(provider, model=model, tools=tools, output_schema=Home.model_json_schema())
    assert "$ref" not in json.dumps(body.get("response_format"))
    assert ("response_format" in body) == is_enforced
    assert ("in this schema" in body["messages"][0]["content"]) != is_enforced


def test_gemini_gets_tools_without_references():
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    huge = {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": doubling}
    schemas = Home.model_json_schema(), Tree.model_json_schema(), huge
    body = body_for("gemini", tools=[ToolSpec("f", "F.", schema) for schema in schemas])
    assert not any({"$ref", "$defs"} & node.keys() for node in nodes(body))
    home, tree, _ = (tool["function"]["parameters"] for tool in body["tools"])
    assert home["properties"]["first"]["properties"]["lives"]["minimum"] == 1
    assert tree["properties"]["children"]["items"] == {"type": "object"}


@pytest.mark.parametrize("union", ["oneOf", "anyOf", "allOf"])
@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_a_tool_has_one_plain_object_at_its_root(provider, union):
    parts = [
        {"properties": {"id": {"type": "integer"}, "tags": {"type": "array"}}, "required": ["id"]},
        {"$ref": "#/$defs/named"},
    ]
    named = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    tools = [ToolSpec("f", "F.", {union: parts, "$defs": {"named": named}})]
    (tool,) = body_for(provider, tools=tools)["tools"]
    schema = tool.get("input_schema") or tool["parameters"]
    assert union not in schema and union in schema["description"]
    assert list(schema["properties"]) == ["id", "tags", "name"]
    assert schema["properties"]["tags"]["items"] == {}
    assert schema.get("required") == (["id", "name"] if union == "allOf" else None)


@pytest.mark.parametrize(
    ("field", "count", "is_enforced"),
    [
        ((int | None, ...), 16, True),
        ((int | None, ...), 17, False),
        ((int, 0), 24, True),
        ((int, 0), 25, False),
    ],
)
def test_claude_is_only_told_of_a_schema_past_its_limits(field, count, is_enforced):
    form = pydantic.create_model("Form", **{f"field_{n}": field for n in range(count)})
    body = body_for("anthropic", output_schema=form.model_json_schema())
    assert ("output_config" in body) == is_enforced
    assert ("field_0" in json.dumps(body.get("system"))) != is_enforced
