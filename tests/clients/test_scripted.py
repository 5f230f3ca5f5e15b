import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from turnwheel import (
    AgentDefinition,
    ConfigError,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCall,
    create_agent,
)
from turnwheel_clients import ScriptedClient
from turnwheel_clients.scripted import open_client

REQUEST = ModelRequest("agent", "scripted:x")
CALL = ToolCall("c1", "look_up", {"id": 1})
SCRIPT = ["imported"]


def test_serves_every_kind_of_reply_in_order_then_runs_out():
    whole = ModelResponse(Message.assistant("whole"), request_id="r")
    script = ["text", CALL, [CALL, CALL], Message.assistant("message"), lambda r: r.agent_id]
    client = ScriptedClient([*script, whole, KeyError("boom")])
    messages = [client.generate(REQUEST).message for _ in script]
    assert [message.content for message in messages] == ["text", "", "", "message", "agent"]
    assert [len(message.tool_calls) for message in messages] == [0, 1, 2, 0, 0]
    assert client.generate(REQUEST) is whole
    with pytest.raises(KeyError):
        client.generate(REQUEST)
    with pytest.raises(ModelError, match="no reply for request 8") as caught:
        client.generate(REQUEST)
    assert not caught.value.retryable
    assert client.requests == [REQUEST] * 8


def test_threads_never_share_a_reply():
    client = ScriptedClient([str(n) for n in range(200)])
    with ThreadPoolExecutor(4) as pool:
        texts = [r.message.content for r in pool.map(client.generate, [REQUEST] * 200)]
    assert sorted(map(int, texts)) == list(range(200))


def test_streams_words_then_calls():
    *deltas, _ = ScriptedClient([Message.assistant("one two", [CALL])]).stream(REQUEST)
    assert [(d.text, d.name) for d in deltas] == [
        ("one ", None),
        ("two", None),
        ('{"id":1}', "look_up"),
    ]


def test_bad_scripts_say_what_is_expected():
    with pytest.raises(ConfigError, match="list of replies"):
        ScriptedClient("hello")
    with pytest.raises(ModelError, match="cannot reply with this dict"):
        ScriptedClient([{}]).generate(REQUEST)
    with pytest.raises(ConfigError, match="scripted:MODULE:NAME"):
        open_client("json:missing")


def test_a_model_string_imports_nothing_and_names_only_scripts(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("script = ['hello']")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("unimported:script", "sys:exit"):
        with pytest.raises(ConfigError, match="already imported"):
            open_client(name)


def test_the_entry_point_finds_a_script():
    assert open_client(f"{__name__}:SCRIPT").generate(REQUEST).message.content == "imported"


def test_importing_the_package_does_not_import_httpx():
    code = "import sys; from turnwheel_clients import ScriptedClient; exit('httpx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


WAYS = {
    "run": lambda agent: agent.run("Hi"),
    "arun": lambda agent: asyncio.run(agent.arun("Hi")),
    "stream": lambda agent: list(agent.stream("Hi")),
    "recover": lambda agent: (agent.submit("Hi"), list(agent.recover())),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_sub_agent", [False, True])
def test_a_failed_assert_in_a_reply_reaches_the_test(way, is_sub_agent):
    def check(request):
        assert request.instructions == "other", "wrong instructions"

    client = ScriptedClient([check, "A retry would pass."])
    agent = create_agent(AgentDefinition("a", "m"), store="memory:", client=client)
    if is_sub_agent:
        definition = AgentDefinition("boss", "m", tools=[agent.as_tool("a", description="A.")])
        boss = ScriptedClient([ToolCall("c1", "a", {"input": "Go"}), "Done"])
        agent = create_agent(definition, store="memory:", client=boss)
    with pytest.raises(AssertionError, match="wrong instructions"):
        WAYS[way](agent)
    assert len(client.requests) == 1


@pytest.mark.parametrize("check", [None, lambda output, run: output])
def test_reasoning_is_streamed_and_stored_unless_text_must_pass_a_check(check):
    client = ScriptedClient([Message("assistant", "Hi", reasoning="Hmm")])
    definition = AgentDefinition("a", "m", check_output=check)
    agent = create_agent(definition, store="memory:", client=client)
    *events, result = agent.stream("Hi")
    shown = "".join(e.details["text"] for e in events if e.event_type == "model.reasoning.delta")
    assert shown == agent.runs.get(result.run.id).messages[-1].reasoning == ("" if check else "Hmm")
