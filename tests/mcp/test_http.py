"""The SDK's own server on loopback, behind a front that checks a token and can fail."""

import json
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import JSONResponse, Response

from tests.support.kit import by_step, call, make, pending, results
from turnwheel import ConfigError
from turnwheel.integrations.mcp import MCPServer

TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def site():
    import uvicorn
    from mcp.server.mcpserver import MCPServer as SDKServer
    from mcp.server.mcpserver.exceptions import ToolError

    sdk, site = SDKServer("sums", log_level="CRITICAL"), SimpleNamespace(trouble=None)
    site.lister, site.methods = None, []

    @sdk.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        if a < 0:
            raise ToolError(f"{TOKEN} may not subtract")
        return a + b

    app = sdk.streamable_http_app()

    async def front(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        site.methods.append(headers.get(b"mcp-method"))
        if scope.get("path") == "/.well-known/oauth-authorization-server":
            await JSONResponse(site.issuer)(scope, receive, send)
        elif scope.get("path") == "/token":
            await JSONResponse({"access_token": TOKEN, "token_type": "Bearer"})(
                scope, receive, send
            )
        elif scope.get("path", "").startswith("/.well-known"):
            await Response(None, 404)(scope, receive, send)
        elif (
            scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {TOKEN}".encode()
        ):
            await JSONResponse({}, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        elif headers.get(b"mcp-method") == b"tools/list" and site.lister:
            request = json.loads((await receive())["body"])
            await site.lister(request)(scope, receive, send)
        elif not site.trouble or headers.get(b"mcp-method") != b"tools/call":
            await app(scope, receive, send)
        elif site.trouble != "dropped":
            status, media_type, body = site.trouble
            request = json.loads((await receive())["body"])
            body = body.replace("ID", json.dumps(request["id"]))
            await Response(body, status, media_type=media_type)(scope, receive, send)
        else:
            for connection in list(server.server_state.connections):
                connection.transport.abort()

    server = uvicorn.Server(uvicorn.Config(front, log_config=None, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        site.url, site.issuer = f"{root}/mcp", {"issuer": root, "token_endpoint": f"{root}/token"}
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield site
        server.should_exit = True
        thread.join()


@pytest.fixture
def server(site, monkeypatch):
    site.trouble = site.lister = None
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


JSON = "application/json"
ERROR = '{"jsonrpc": "2.0", "id": ID, "error": {"code": -32000, "message": "no funds"}}'


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ((401, JSON, "{}"), "HTTP 401"),
        ((403, "text/html", "<p>"), "HTTP 403"),
        ((429, "text/html", "<p>"), "HTTP 429"),
        ((400, JSON, ERROR), "no funds"),
        ((200, JSON, ERROR), "no funds"),
        ((500, JSON, ERROR), "no funds"),
    ],
)
def test_a_refusal_is_a_known_failure(site, server, trouble, says):
    agent = make(by_step(call("add", a=2, b=3), "done"), *server.tools())
    site.trouble = trouble
    done = agent.run("go")
    assert done.output == "done" and says in results(done)["c1"]


def sdk_oauth(issuer):
    from mcp.client.oauth import ClientCredentialsAuth

    url = issuer["issuer"]
    return ClientCredentialsAuth(
        f"{url}/mcp", issuer=url, client_id="a", client_secret="b", scopes=[]
    )


class Refreshing(httpx.Auth):
    requires_response_body = True

    def __init__(self, issuer):
        self.url = issuer["token_endpoint"]

    def auth_flow(self, request):
        if (yield request).status_code == 401:
            granted = yield httpx.Request("POST", self.url, data={"refresh": "me"})
            request.headers["Authorization"] = f"Bearer {granted.json()['access_token']}"
            yield request


@pytest.mark.parametrize("auth", [sdk_oauth, Refreshing])
def test_auth_gets_a_token_that_stays_out_of_errors(site, auth):
    site.trouble = None
    with MCPServer.http(site.url, auth=auth(site.issuer)) as server:
        calls = [call("add", a=2, b=3), call("add", "c2", a=-1, b=0)]
        told = results(make([calls, "done"], *server.tools()).run("go"))
    assert told["c1"] == "5" and "[redacted] may not subtract" in told["c2"]


class Vault(httpx.Auth):
    fails = None

    def auth_flow(self, request):
        is_call = b"tools/call" in request.content
        if is_call and self.fails == "before":
            raise RuntimeError("the vault is down")
        request.headers.update({"Authorization": f"Bearer {TOKEN}", "X-Key": "second-secret"})
        yield request
        if is_call and self.fails == "after":
            raise RuntimeError("the vault is down")


def test_auth_that_fails_interrupts_only_a_call_that_was_sent(site):
    site.trouble = None
    with MCPServer.http(site.url, auth=(vault := Vault())) as server:
        agent = make(by_step(call("add", a=2, b=3), "done"), *server.tools())
        vault.fails = "before"
        assert "the vault is down" in results(agent.run("go"))["c1"]
        vault.fails = "after"
        assert pending(agent.run("go")) == [("c1", "interrupted")]


def test_every_header_of_an_auth_stays_out_of_errors(site):
    site.trouble = 200, JSON, ERROR.replace("no funds", "bad second-secret")
    with MCPServer.http(site.url, auth=Vault()) as server:
        done = make([call("add", a=2, b=3), "done"], *server.tools()).run("go")
    assert "bad [redacted]" in results(done)["c1"]
    with pytest.raises(ConfigError, match="Put a token in headers"):
        MCPServer.http(site.url, auth=TOKEN)


@pytest.mark.parametrize(
    "trouble",
    [
        "dropped",
        (504, JSON, '{"message": "timed out"}'),
        (500, JSON, ERROR.replace("ID", "null")),
        (202, JSON, ""),
        (204, None, ""),
        (200, "text/html", "<p>Sign in</p>"),
        (200, JSON, "{"),
        (200, "text/event-stream", "data: {\n\n"),
        (200, "text/event-stream", ""),
    ],
    ids=str,
)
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


def test_an_empty_cursor_leads_to_another_page(site, server):
    def lister(request):
        is_first = "cursor" not in request["params"]
        tools = [{"name": "first" if is_first else "second", "inputSchema": {"type": "object"}}]
        page = {"tools": tools, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        page |= {"nextCursor": ""} if is_first else {}
        return JSONResponse({"jsonrpc": "2.0", "id": request["id"], "result": page})

    site.lister = lister
    assert [tool.id for tool in server.tools()] == ["first", "second"]
    site.lister = None


@pytest.mark.parametrize(("status", "connects_again"), [(429, False), (502, True)])
def test_a_rate_limit_proves_life_and_a_bad_gateway_does_not(site, server, status, connects_again):
    agent = make(by_step(call("add", a=2, b=3), "done"), *server.tools())
    site.lister, site.methods = lambda request: Response("<p>", status, media_type="text/html"), []
    assert results(agent.run("go")) == {"c1": "5"}
    assert (b"server/discover" in site.methods) == connects_again
    site.lister = None
