import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from turnwheel import ConfigError, Message, ModelError, ModelRequest, ModelResponse, ToolCall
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
