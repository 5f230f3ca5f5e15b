import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.mcp import typed_server
from tests.support.kit import by_step, call, make, pending, results
from turnwheel import AgentError, ConfigError, File, Image, OutcomeUnknown, Steps, define_program
from turnwheel.declared import load_agent, load_definition
from turnwheel.integrations.mcp import MCPServer
from turnwheel.testing import tool_context

BARE = ["-IS", str(Path(__file__).with_name("bare_server.py"))]
SECRET = "correct-horse-battery"
pid_script = by_step(call("pid"), "done")


@pytest.fixture
def server():
    with MCPServer.stdio(sys.executable, BARE, env={"SHOP_CREDENTIAL": SECRET}) as server:
        yield server


def effects():
    return Path("effects.txt").read_text().split() if Path("effects.txt").exists() else []


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_gated_call_survives_a_restart_and_replays(server, driven, sqlite_url):
    def agent():
        tools = server.tools(require_approval=["pay"])
        return driven(make(by_step(call("pay"), "done"), *tools, store=sqlite_url))

    paused = agent().run("go")
    assert pending(paused) == [("c1", "approval")] and effects() == []
    server.close()
    done = agent().continue_run(paused.run.id, approvals=["c1"])
    assert results(done) == {"c1": "pay done"}
    assert agent().replay(done).divergence is None and effects() == ["pay"]


def test_only_names_set_gates_and_idempotency(server):
    assert not any(t.read_only or t.idempotent or t.require_approval for t in server.tools())
    assert all(tool.require_approval for tool in server.tools(require_approval=True))
    assert [tool.id for tool in server.tools(read_only=["pid"]) if tool.read_only] == ["pid"]
    tools = server.tools(
        only=["pay", "pid"], require_approval={"pay": max}, idempotent=["pid"], prefix="x_"
    )
    assert [(t.id, t.require_approval, t.idempotent) for t in tools] == [
        ("x_pay", max, False),
        ("x_pid", False, True),
    ]


def test_a_choice_that_fits_no_tool_is_an_error(server):
    for option in ("require_approval", "read_only", "idempotent", "only"):
        with pytest.raises(ConfigError, match=f"{option} names 'payy'.*Its tools: pay, pid"):
            server.tools(**{option: ["payy"]})
        with pytest.raises(ConfigError, match="must be a list"):
            server.tools(**{option: "pay"})
    with pytest.raises(ConfigError, match="no option 'requires_approval'"):
        server.tools(requires_approval=True)


def test_names_that_providers_refuse_are_mapped_both_ways(server):
    names = ["a.b", "a/b", "long" * 20]
    tools = server.tools(only=names)
    calls = [call(tool.id, f"c{index}") for index, tool in enumerate(tools)]
    done = make([calls, "done"], *tools, max_parallel_tools=3).run("go")
    assert list(results(done).values()) == [f"{name} done" for name in names]


def test_errors_reach_the_model_as_errors_without_secrets(server, driven):
    calls = [call("fail"), call("refuse", "c2")]
    agent = make([calls, "done"], *server.tools())
    done = driven(agent).run("go")
    assert [(m.is_error, m.content) for m in done.messages[2:4]] == [
        (True, '{"error":"[redacted] is not allowed"}'),
        (True, '{"error":"bad arguments for [redacted]"}'),
    ]
    assert SECRET not in agent.runs.export(done)


def echo(server, **reply):
    """What a tool gives when the server sends `reply`."""
    (tool,) = server.tools(only=["echo"])
    return asyncio.run(tool.execute(reply, tool_context()))


def test_nothing_in_a_result_is_dropped(server):
    def text(value):
        return {"type": "text", "text": value}

    def blob(uri, media_type):
        return {
            "type": "resource",
            "resource": {"uri": uri, "mimeType": media_type, "blob": "aGk="},
        }

    for content, structured, expected in [
        ([text("Found 1.")], {"ids": [7]}, 'Found 1.\n{"ids":[7]}'),
        ([text('{"ids": [7]}')], {"ids": [7]}, '{"ids": [7]}'),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([], {"ids": []}, '{"ids":[]}'),
        ([blob("file:///a.txt", "text/plain")], None, "hi"),
        (
            [text("See"), {"type": "image", "data": "aGk=", "mimeType": "image/png"}],
            None,
            ["See", Image.from_bytes(b"hi", "image/png")],
        ),
        (
            [blob("file:///x/a.pdf", "application/pdf")],
            None,
            [File.from_bytes(b"hi", "application/pdf", "a.pdf")],
        ),
        (
            [{"type": "audio", "data": "aGk=", "mimeType": "audio/wav"}],
            None,
            "[audio audio/wav, which cannot be shown]",
        ),
    ]:
        assert (
            echo(server, result={"content": content, "structuredContent": structured}) == expected
        )


@pytest.mark.parametrize("code", [-32000, -32001, -32700, -32603, 7])
def test_a_servers_own_error_is_a_known_failure(server, code):
    with pytest.raises(AgentError, match="no funds") as caught:
        echo(server, error={"code": code, "message": "no funds"})
    assert not isinstance(caught.value, OutcomeUnknown)


def test_rules_that_cannot_be_checked_spoil_nothing_else(server):
    (odd,) = server.tools(only=["odd"])
    assert odd.parameters["properties"] == {
        "slug": {"type": "string", "pattern": r"^[\w\-.]+$"},
        "name": {"type": "string", "description": 'A name. {"pattern":"("}'},
        "size": {"type": "integer", "maximum": 9, "description": '{"required":true}'},
        "user": {"description": '{"$ref":"user.json"}'},
        "tags": {"type": "array", "items": {}},
    }
    assert odd.shape.mismatch({"slug": "a-b.c"}) is None
    assert odd.shape.mismatch({"slug": "a b"})


def test_the_model_gets_the_servers_instructions_once(server):
    server.tools(listing="tools.json")
    offline = MCPServer.stdio("no-such-program")
    agent = make(["done"], *offline.tools(listing="tools.json"))
    agent.run("go")
    assert repr(agent.client.requests[0]).count("Never pay twice.") == 1
    assert offline.instructions == "Never pay twice."
    assert "twice" not in repr(server.tools(instructions=False))


def test_a_listing_may_be_a_plain_list_of_tools():
    Path("tools.json").write_text('[{"id": "pay", "description": "", "parameters": {}}]')
    assert [tool.id for tool in MCPServer.stdio("none").tools(listing="tools.json")] == ["pay"]


def test_a_death_mid_call_interrupts_and_the_next_call_restarts(server, driven):
    agent = driven(make([call("crash"), call("pay", "c2"), "done"], *server.tools()))
    paused = agent.run("go")
    assert pending(paused) == [("c1", "interrupted")]
    assert "dying with [redacted]" in paused.run.pause.pending_tool_calls[0].reason
    assert agent.continue_run(paused, rejections=["c1"]).output == "done"
    assert effects() == ["crash", "pay"]


def test_a_death_between_calls_interrupts_nothing(server):
    agent = make(pid_script, *server.tools())
    first = int(results(agent.run("go"))["c1"])
    os.kill(first, signal.SIGKILL)
    while is_running(first):
        time.sleep(0.01)
    assert int(results(agent.run("go"))["c1"]) != first


def test_a_call_past_its_timeout_interrupts(server, driven):
    paused = driven(make([call("hang")], *server.tools(timeout=0.1))).run("go")
    assert pending(paused) == [("c1", "interrupted")]


def test_one_process_serves_every_loop_until_it_is_closed(server):
    async def use():
        async with server:
            agent = make(pid_script, *await server.atools())
            runs = await asyncio.gather(*(agent.arun("go") for _ in range(5)))
            runs.append(await asyncio.to_thread(agent.run, "go"))
            return {int(results(run)["c1"]) for run in runs}

    (pid,) = asyncio.run(use())
    assert not is_running(pid)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_starts_its_own_server(server):
    agent = make(pid_script, *server.tools())
    ours = results(agent.run("go"))

    def work():
        with server:
            Path("theirs").write_text(results(agent.run("go"))["c1"])

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert int(Path("theirs").read_text()) != int(ours["c1"])
    assert results(agent.run("go")) == ours


@pytest.mark.parametrize(
    ("command", "args", "says"),
    [
        ("no-such-program", [], "No such file"),
        (sys.executable, ["-ISc", "import sys; sys.exit('bad ${SHOP}')"], r"bad \[redacted\]"),
        (sys.executable, ["${NOT_SET}"], "set the environment variable NOT_SET"),
    ],
)
def test_a_server_that_cannot_start_says_why(monkeypatch, command, args, says):
    monkeypatch.setenv("SHOP", SECRET)
    with pytest.raises(ConfigError, match=f"Cannot connect to the MCP server .*{says}"):
        MCPServer.stdio(command, args).tools()


def test_a_silent_server_is_given_up_on():
    silent = ["-ISc", "import sys; sys.stdin.read()"]
    with pytest.raises(ConfigError, match=r"nothing came within 0\.1 seconds"):
        MCPServer.stdio(sys.executable, silent, connect_timeout=0.1).tools()


def test_a_missing_extra_says_what_to_install(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"pip install 'turnwheel\[mcp\]'"):
        server.tools()


def test_a_listing_replays_with_no_server(server):
    agent = make(pid_script, *server.tools(listing="tools.json"))
    done = agent.run("go")
    gone = MCPServer.stdio("no-such-program").tools(listing="tools.json")
    offline = make(pid_script, *gone, store=agent.runs.store)
    assert offline.replay(done).divergence is None
    assert "Cannot connect" in results(offline.run("go"))["c1"]  # not sent, so not interrupted


def test_paths_and_numbers_are_taken_as_text_and_a_listing_gets_its_folder():
    with MCPServer.stdio(Path(sys.executable), [*map(Path, BARE)], env={"PORT": 80}) as server:
        assert "pid" in [tool.id for tool in server.tools(listing="kept/tools.json")]
    assert Path("kept/tools.json").exists()


def agent_file(gates):
    Path("agent.toml").write_text(f"""
id = "a"
model = "scripted:tests.mcp.test_stdio:pid_script"
[mcp.bare]
command = {json.dumps(sys.executable)}
args = {json.dumps(BARE)}
require_approval = {gates}
""")
    return "agent.toml"


def test_an_agent_file_gates_by_name_and_closes_its_server():
    with load_agent(agent_file('["pid"]'), store="memory:") as agent:
        done = agent.continue_run(agent.run("go"), approvals=["c1"])
        pid = int(results(done)["c1"])
        assert is_running(pid)
    assert not is_running(pid)


def test_an_agent_file_cannot_gate_an_unknown_tool():
    with pytest.raises(ConfigError, match=r"mcp\.bare: require_approval names 'pdi'"):
        load_definition(agent_file("{ pdi = true }"))


def test_a_server_that_refuses_to_list_is_alive_and_keeps_its_state(server):
    agent = make(pid_script, *server.tools())
    before = results(agent.run("go"))
    Path("limited").touch()
    assert results(agent.run("go")) == before


def test_an_older_server_is_not_offered_questions_and_is_refused_clearly(server):
    done = make(by_step(call("echo", ask=True), "done"), *server.tools()).run("go")
    assert "Offered []" in results(done)["c1"] and "2026-07-28 or later" in results(done)["c1"]


SHOW = "import json, os, sys; json.dump([sys.argv[1:], os.environ['A']], open('seen.json', 'w'))"


def test_variables_and_their_defaults_are_filled_in(monkeypatch):
    monkeypatch.setenv("SET", "given")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    words = ["${SET:-no}", "${UNSET:-a b}", "${EMPTY:-c}", "${UNSET:-}", "${UNSET:-${SET}}/x"]
    words += ["${env:SET}", "${EMPTY}", "$SET", "${UNSET:-http://h:1/${SET}}"]
    with pytest.raises(ConfigError, match="Cannot connect"):  # It only writes down what it got.
        MCPServer.stdio(sys.executable, ["-c", SHOW, *words], env={"A": "${UNSET:-d}"}).tools()
    expected = ["given", "a b", "c", "", "given/x", "given", "", "$SET", "http://h:1/given"]
    assert json.loads(Path("seen.json").read_text()) == [expected, "d"]
    with pytest.raises(ConfigError, match="only an editor can ask"):
        MCPServer.stdio(sys.executable, ["${input:api-key}"]).tools()


@pytest.mark.parametrize(
    ("key", "encoding"),
    [("mcpServers", "utf-8"), ("mcpServers", "utf-8-sig"), ("servers", "utf-16")],
)
def test_a_server_is_loaded_from_a_file_that_other_programs_share(key, encoding):
    shop = {"command": "${PYTHON:-" + sys.executable + "}", "args": BARE, "env": {"PORT": 80}}
    servers = {"shop": {**shop, "autoApprove": ["pay"]}, "old": {"type": "sse", "url": "x"}}
    Path("app").mkdir()
    text = json.dumps({key: servers}, indent=2).replace("\n", "\r\n\r\n")
    Path("app/.mcp.json").write_text(text, encoding)
    Path("agent.toml").write_text(
        'id = "a"\nmodel = "test/model"\n'
        '[mcp.shop]\nfile = "app/.mcp.json"\nrequire_approval = ["pay"]\nonly = ["pay"]'
    )
    (pay,) = load_definition("agent.toml").tools
    assert pay.require_approval
    with MCPServer.load("app/.mcp.json", "shop") as server:
        make(by_step(call("pay"), "done"), *server.tools()).run("go")
    assert Path("app/effects.txt").read_text() == "pay\n"


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ('{"mcpServers": {"other": {}}}', "It has: other"),
        ('{"mcpServers": {"s": {"command": "x",}}}', "line 1 column"),
        ("[]", "Expected `object`"),
        ({"command": "x", "args": "-v"}, r"Expected `array`.*args"),
        ({"command": "x", "url": "y"}, "either a command or a url"),
        ({"command": "x", "disabled": True}, "is disabled"),
        ({"command": "x", "excludeTools": ["rm"]}, "choose the tools with `only`"),
        ({"command": "x", "envFile": ".env"}, "envFile"),
        ({"type": "sse", "url": "y"}, "old SSE transport"),
    ],
)
def test_a_file_that_cannot_be_followed_says_why(entry, problem):
    text = entry if isinstance(entry, str) else json.dumps({"mcpServers": {"s": entry}})
    Path("mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        MCPServer.load("mcp.json", "s")


def test_a_program_gets_the_values_that_a_servers_functions_returned():
    async def job(steps: Steps):
        return {name: await steps.call(name) for name in typed_server.VALUES}

    with MCPServer.stdio(sys.executable, [typed_server.__file__]) as server:
        agent = make(by_step(call("job"), "done"), define_program(job, tools=server.tools()))
        assert json.loads(results(agent.run("go"))["c1"]) == typed_server.VALUES
