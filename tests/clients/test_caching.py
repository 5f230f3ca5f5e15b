"""Prompt caching, against a stand-in that bills by Anthropic's published rules."""

import hashlib
import json
from unittest.mock import ANY

import httpx
import pytest

from tests.clients.replies import answer, body_for, mocked
from tests.clients.server import respond
from turnwheel import AgentDefinition, Message, ModelSettings, ToolSpec, create_agent, define_tool
from turnwheel_clients import HttpClient

MARK = {"type": "ephemeral"}
RUN = {"tools": [ToolSpec("f", "F.", {})], "instructions": "Be brief.", "cache_key": "run-key"}


class Till:
    """Bills input in units of the base price, at four bytes to a token.

    A mark writes the prompt up to its block, if that has 1,024 tokens, for 1.25 times the price.
    It reads, for a tenth of the price, the longest written prefix within 20 blocks before it.
    """

    def __init__(self, steps, calls):
        self.steps, self.calls = steps, calls
        self.bill, self.written, self.prompts = 0, set(), []

    def __call__(self, request):
        body = json.loads(request.content)
        system = body["system"]
        blocks = [*body["tools"], *([{"text": system}] if isinstance(system, str) else system)]
        blocks += [block for message in body["messages"] for block in message["content"]]
        marks = [at for at, block in enumerate(blocks) if block.pop("cache_control", None)]
        marks += [len(blocks) - 1] if "cache_control" in body else []
        assert len(marks) <= 4
        self.prompts.append([json.dumps(block) for block in blocks])
        digest, size, prefixes = hashlib.sha256(), 0, []
        for text in self.prompts[-1]:
            digest.update(text.encode())
            size += len(text) // 4
            prefixes.append((size, digest.hexdigest()))
        near = {prefix for at in marks for prefix in prefixes[max(at - 19, 0) : at + 1]}
        read = max(near & self.written, default=(0,))[0]
        entries = {prefixes[at] for at in marks if prefixes[at][0] >= 1024}
        wrote = max(entries, default=(read,))[0] - read
        self.written |= entries
        self.bill += 0.1 * read + 1.25 * wrote + size - read - wrote
        usage = {"input_tokens": size - read - wrote, "output_tokens": 9}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": wrote}
        return httpx.Response(200, json={"content": self.content(), "usage": usage})

    def content(self):
        step = len(self.prompts)
        if step == self.steps:
            return [{"type": "text", "text": "Done"}]
        call = {"type": "tool_use", "name": "read", "input": {"page": step, "book": "Ünï"}}
        return [{**call, "id": f"call_{step}_{n}"} for n in range(self.calls)]


@define_tool
def read(page: int, book: str) -> str:
    """Read a page."""
    return f"{page:04}" * 256


def agent_for(till, store="memory:", tool=read, **settings):
    definition = AgentDefinition(
        "reader",
        "anthropic:claude-sonnet-4-5",
        instructions="Read the book.",
        tools=[tool],
        max_steps=50,
        settings=ModelSettings(**settings),
    )
    return create_agent(definition, store=store, client=mocked("anthropic", till))


@pytest.mark.parametrize(("steps", "calls", "saving"), [(50, 1, 4), (20, 12, 3)])
def test_a_long_run_costs_a_fraction_of_one_without_caching(steps, calls, saving):
    cached, plain = Till(steps, calls), Till(steps, calls)
    usage = agent_for(cached).run("Go").usage
    assert agent_for(plain, prompt_cache=False).run("Go").usage.cached_tokens == 0
    assert plain.bill / cached.bill >= saving
    assert usage.estimated
    assert usage.cost == pytest.approx((3 * cached.bill + 15 * usage.output_tokens) / 1e6)


def test_each_prompt_begins_with_the_one_before_across_restarts(tmp_path):
    till, store = Till(4, 1), f"sqlite:///{tmp_path}/runs.db"

    @define_tool(require_approval=True)
    def read(page: int, book: str) -> dict:
        """Read a page."""
        return {"text": book * 2000, "page": page}

    run_id = agent_for(till, store, read).run("Go").run.id
    for step in (1, 2, 3):
        result = agent_for(till, store, read).continue_run(run_id, approvals=[f"call_{step}_0"])
    assert result.output == "Done"
    assert all(prompt == till.prompts[-1][: len(prompt)] for prompt in till.prompts)
    assert result.steps[-1].usage.cached_tokens == result.steps[-2].usage.input_tokens


@pytest.mark.parametrize(
    ("provider", "model", "field", "value"),
    [
        ("anthropic", "claude-opus-4-6", "cache_control", MARK),
        ("openrouter", "anthropic/claude-sonnet-4.5", "cache_control", MARK),
        (
            "phaseo",
            "anthropic/claude-sonnet-4.5",
            "provider_options",
            {"anthropic": {"cache_control": {**MARK, "scope": "agent"}}},
        ),
        ("phaseo", "openai/gpt-5-nano", "prompt_cache_key", ANY),
        ("openai", "gpt-5-nano", "prompt_cache_key", ANY),
        ("openai-chat", "gpt-5-nano", "prompt_cache_key", ANY),
    ],
)
def test_each_route_asks_for_caching_unless_it_is_off(provider, model, field, value):
    assert body_for(provider, model=model, **RUN)[field] == value
    for off in ({"cache_key": None}, {"settings": ModelSettings(prompt_cache=False)}):
        assert "cache" not in json.dumps(body_for(provider, model=model, **RUN | off))


def test_other_servers_get_no_field_that_they_may_refuse():
    assert "cache" not in json.dumps(body_for("openai-chat", model="openai/gpt-oss-120b", **RUN))


def test_a_lone_question_pays_for_no_cache_write():
    assert "cache" not in json.dumps(body_for("anthropic", **RUN | {"tools": ()}))
    chat = Message.user("Hi"), Message.assistant("Hello"), Message.user("More")
    assert "cache_control" in body_for("anthropic", messages=chat, **RUN | {"tools": ()})


def test_every_mark_has_the_lifetime_that_the_user_chose():
    hour = {**MARK, "ttl": "1h"}
    settings = ModelSettings(extra={"cache_control": hour})
    body = body_for("anthropic", settings=settings, **RUN)
    assert body["cache_control"] == body["system"][0]["cache_control"] == hour


def test_the_hour_reaches_claude_on_each_route_and_no_other_model():
    hour = {**MARK, "ttl": "1h"}
    request = RUN | {"settings": ModelSettings(extra={"cache_control": hour})}
    body = body_for("openrouter", model="anthropic/claude-opus-5", **request)
    assert body["cache_control"] == body["messages"][0]["content"][0]["cache_control"] == hour
    body = body_for("phaseo", model="anthropic/claude-opus-5", **request)
    assert body["provider_options"]["anthropic"]["cache_control"] == {**hour, "scope": "agent"}
    assert "cache_control" not in body
    assert "cache_control" not in body_for("openai", model="gpt-5", **request)


def test_runs_share_a_key_unless_their_instructions_or_credentials_differ(server):
    def key_of(instructions="Be brief.", **credentials):
        client = HttpClient("openai", base_url=server.url, **credentials)
        definition = AgentDefinition("a", "openai:gpt-5.6-sol", instructions=instructions)
        create_agent(definition, store="memory:", client=client).run("Hi")
        return server.requests[-1].body["prompt_cache_key"]

    server.will(answer("Hi"))
    assert key_of(api_key="acme") == key_of(api_key="acme")
    keys = [key_of(api_key="acme"), key_of(api_key="globex"), key_of("Other.", api_key="acme")]
    keys += [key_of(auth=httpx.BasicAuth(name, "")) for name in ("acme", "globex")]
    assert len(set(keys)) == 5


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "openrouter"])
@pytest.mark.parametrize("model", ["gpt-5.6-sol", "openai/gpt-6.1-terra"])
@pytest.mark.parametrize(
    ("changes", "marks_instructions", "writes_the_rest"),
    [
        ({}, True, True),
        ({"tools": ()}, True, False),
        ({"cache_key": None}, False, False),
        ({"settings": ModelSettings(prompt_cache=False)}, False, False),
    ],
)
def test_newer_gpts_write_only_what_will_be_read(
    provider, model, changes, marks_instructions, writes_the_rest
):
    body, explicit = body_for(provider, model=model, **RUN | changes), {"mode": "explicit"}
    assert body.get("prompt_cache_options") == (None if writes_the_rest else explicit)
    assert json.dumps(body).count("Be brief.") == 1
    assert ("breakpoint" in json.dumps(body)) == marks_instructions
    if marks_instructions:
        (part,) = (body.get("input") or body["messages"])[0]["content"]
        assert (part["text"], part["prompt_cache_breakpoint"]) == ("Be brief.", explicit)


@pytest.mark.parametrize(
    "model", ["openai:gpt-5.5", "openai:gpt-5-2025-08-07", "phaseo:openai/gpt-6"]
)
def test_no_breakpoint_goes_where_it_is_unknown(model):
    body = body_for(model.partition(":")[0], model=model, **RUN | {"tools": ()})
    assert "prompt_cache_options" not in body and body["instructions"] == "Be brief."


def test_a_server_that_refuses_breakpoints_gets_none(server, connect):
    refusal = {"error": {"message": "Unknown parameter: 'prompt_cache_options'."}}
    server.will(respond(refusal, 400), answer("Hi"))
    definition = AgentDefinition("a", "openai:gpt-6", instructions="Be brief.", model_retries=0)
    agent = create_agent(definition, store="memory:", client=connect("openai"))
    assert [agent.run("Hi").output for _ in range(2)] == ["Hi", "Hi"]
    assert ["explicit" in json.dumps(r.body) for r in server.requests] == [True, False, False]
