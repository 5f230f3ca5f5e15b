"""The SDK's own server on loopback, behind a front that checks a token and can fail."""

import socket
import threading
from types import SimpleNamespace

import pytest

from tests.support.kit import by_step, call, make, pending, results
from turnwheel import ConfigError
from turnwheel.integrations.mcp import MCPServer

TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def site():
    import uvicorn
    from mcp.server.mcpserver import MCPServer as SDKServer
    from mcp.server.mcpserver.exceptions import ToolError
    from starlette.responses import JSONResponse

    sdk, site = SDKServer("sums", log_level="CRITICAL"), SimpleNamespace(trouble=None)

    @sdk.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        if a < 0:
            raise ToolError(f"{TOKEN} may not subtract")
        return a + b

    app = sdk.streamable_http_app()

    async def front(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            await JSONResponse({}, 401)(scope, receive, send)
        elif not site.trouble or headers.get(b"mcp-method") != b"tools/call":
            await app(scope, receive, send)
        elif site.trouble == "gateway":
            await JSONResponse({"message": "timed out"}, 504)(scope, receive, send)
        else:
            for connection in list(server.server_state.connections):
                connection.transport.abort()

    server = uvicorn.Server(uvicorn.Config(front, log_config=None, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield site
        server.should_exit = True
        thread.join()


@pytest.fixture
def server(site, monkeypatch):
    site.trouble = None
    monkeypatch.setenv("SUMS", TOKEN)
    with MCPServer.http(site.url, headers={"Authorization": "Bearer ${SUMS}"}) as server:
        yield server


def test_results_and_errors(server, driven):
    calls = [call("add", a=2, b=3), call("add", "c2", a=-1, b=0), call("add", "c3", a="x", b=0)]
    agent = make([calls, "done"], *server.tools())
    done = driven(agent).run("go")
    assert agent.client.requests[0].tools[0].description == "Add two numbers."
    assert [m.is_error for m in done.messages[2:5]] == [False, True, True]
    assert results(done)["c1"] == "5" and "[redacted] may not subtract" in results(done)["c2"]
    assert TOKEN not in agent.runs.export(done)


@pytest.mark.parametrize("trouble", ["gateway", "dropped"])
def test_a_lost_answer_interrupts(site, server, trouble):
    agent = make(by_step(call("add", a=2, b=3), "done"), *server.tools())
    site.trouble = trouble
    paused = agent.run("go")
    assert pending(paused) == [("c1", "interrupted")]
    site.trouble = None
    assert results(agent.continue_run(paused, approvals=["c1"])) == {"c1": "5"}


@pytest.mark.parametrize(
    ("value", "says"), [("Bearer wrong-password", "HTTP 401"), ("wrong-password\nx", "one line")]
)
def test_a_refused_header_is_not_repeated(site, value, says):
    with pytest.raises(ConfigError, match=says) as caught:
        MCPServer.http(f"{site.url}?key=wrong-password", headers={"Authorization": value}).tools()
    assert "wrong-password" not in caught.value.message
