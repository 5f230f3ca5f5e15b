"""Configuration, and the life of a connection."""

import asyncio
import os
import subprocess
import sys
import time
from importlib.metadata import entry_points

import httpx
import pytest

from tests.clients.replies import FORMATS, HELLO, answer, ask, delta, sse
from tests.clients.server import KEY, SSE, chunk, hang_up, head, respond, stall, stream
from turnwheel import MAX_VALUE_BYTES, ConfigError, ModelError, ModelRequest
from turnwheel_clients import GatewayAgentClient, HttpClient, create_gateway_agent_client
from turnwheel_clients.providers import PROVIDERS

REQUEST = ModelRequest("agent", "m", messages=HELLO)
STREAMS = ["stream", "astream"]


def all_closed(server):
    deadline = time.monotonic() + 5
    while server.open_connections and time.monotonic() < deadline:
        time.sleep(0.002)
    return not server.open_connections


def connections(server):
    return [request.connection for request in server.requests]


@pytest.mark.parametrize("name", PROVIDERS)
def test_each_plugin_reads_its_own_variables(name, server, monkeypatch):
    factory = entry_points(group="turnwheel.clients")[name].load()
    prefix = name.removesuffix("-chat").upper()
    monkeypatch.setenv(f"{prefix}_BASE_URL", f"{server.url}/\r\n")
    server.will(answer("Hi"))
    if name in ("ollama", "vllm", "llamacpp"):
        ask(factory("m"))
        assert "authorization" not in server.requests[0].headers
    else:
        with pytest.raises(ConfigError, match=f"Set {prefix}_API_KEY"):
            factory("m")
    monkeypatch.setenv(f"{prefix}_API_KEY", f"\ufeff{KEY}\r\n")
    ask(factory("m"))
    assert server.requests[-1].headers["authorization"] == f"Bearer {KEY}"
    assert server.requests[-1].path in ("/v1/responses", "/v1/chat/completions", "/v1/messages")


@pytest.mark.parametrize(
    "build", [GatewayAgentClient, GatewayAgentClient.from_env, create_gateway_agent_client]
)
def test_the_requests_model_wins_over_the_gateway_clients(build, server, monkeypatch):
    monkeypatch.setenv("PHASEO_API_KEY", KEY)
    monkeypatch.setenv("PHASEO_BASE_URL", server.url)
    server.will(answer("Hi"))
    for model in ("", "theirs"):
        build("own").generate(ModelRequest("agent", model, messages=HELLO))
    assert [request.body["model"] for request in server.requests] == ["own", "theirs"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"provider": "opneai"}, "Use one of: phaseo, openai"),
        ({"api_key": f"{KEY}\r\nx-evil: 1"}, "line break"),
        ({"headers": {"x-key": f"{KEY}\nx-evil: 1"}}, "printable ASCII"),
        ({"base_url": "localhost:8000"}, "http or https URL"),
        ({"base_url": "http://localhost:99999"}, "http or https URL"),
        ({"base_url": f"http://me:{KEY}@localhost"}, "holds credentials"),
        ({"timeout": 0}, "positive number"),
        ({"http_client": object()}, "httpx.Client"),
    ],
)
def test_bad_options_are_refused_without_quoting_them(options, advice):
    with pytest.raises(ConfigError, match=advice) as caught:
        HttpClient(**{"provider": "vllm", **options})
    assert KEY not in str(caught.value)


def test_a_key_can_go_in_another_header_and_a_query_is_kept(server):
    server.will(answer("Hi"))
    client = HttpClient(
        "openai", api_key="", base_url=f"{server.url}?v=1", headers={"Api-Key": KEY}
    )
    ask(client)
    (request,) = server.requests
    assert (request.path, request.headers["api-key"]) == ("/v1/responses?v=1", KEY)
    assert "authorization" not in request.headers
    assert client.secrets == (KEY,)


def test_proxy_variables_are_honoured(server, connect, monkeypatch):
    server.will(answer("Hi"))
    monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))
    ask(connect("openai"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    ask(connect("openai"))
    assert [r.path for r in server.requests] == [f"{server.url}/responses", "/v1/responses"]


@pytest.mark.parametrize("method", ["generate", "agenerate"])
def test_a_proxy_variable_that_httpx_refuses_is_named(method, server, connect, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http://", "socks://me:hunter2-secret@"))
    with pytest.raises(ModelError, match="_PROXY") as caught:
        ask(connect("openai"), method)
    assert not caught.value.retryable and "hunter2" not in str(caught.value)


def test_a_first_request_loads_only_what_it_needs(server):
    server.will(respond({"output": [], "usage": {"input_tokens": 1}, "cost_nanos": 5}))
    script = f"""
import sys, turnwheel, turnwheel_clients
client = turnwheel_clients.HttpClient("phaseo", api_key="", base_url={server.url!r})
turnwheel_clients.HttpClient("openai", api_key="", base_url={server.url!r})
client.generate(turnwheel.ModelRequest("agent", "m"))
other_formats = {{"turnwheel_clients.formats.chat", "turnwheel_clients.formats.messages"}}
print(sys.modules.keys() & {{"asyncio", "genai_prices", *other_formats}})
"""
    env = {**os.environ, "SSL_CERT_FILE": "no-such-file.pem"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"set()\n"


def test_an_httpx_that_lacks_a_name_is_named_as_the_cause():
    script = "import httpx; del httpx.Timeout; from turnwheel_clients import HttpClient"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "'httpx' has no attribute 'Timeout'" in ran.stderr.splitlines()[-1]


@pytest.mark.parametrize("method", ["generate", "agenerate", *STREAMS])
def test_the_callers_sync_client_carries_every_request_and_stays_open(method, server, connect):
    server.will(answer("Hi"))
    with httpx.Client(headers={"x-mine": "1"}, verify=False) as http:
        with connect("openai", http_client=http) as client:
            assert ask(client, method)[-1].message.content == "Hi"
        assert not http.is_closed
    assert server.requests[0].headers["x-mine"] == "1"


@pytest.mark.parametrize(("theirs", "ours", "used"), [(5, None, 600), (7, None, 7), (7, 9, 9)])
def test_the_callers_async_client_and_timeouts(theirs, ours, used, connect):
    def handle(request):
        text = str(request.extensions["timeout"]["read"])
        return httpx.Response(200, json={"choices": [{"message": {"content": text}}]})

    http = httpx.AsyncClient(transport=httpx.MockTransport(handle), timeout=theirs)
    client = connect("vllm", async_http_client=http, timeout=ours)
    assert ask(client, "agenerate")[-1].message.content == str(used)
    with pytest.raises(ModelError, match="Pass an http_client too"):
        ask(client)


@pytest.mark.parametrize("provider", FORMATS.values())
def test_one_connection_serves_plain_and_streamed_requests(provider, server, connect):
    async def use(client):
        async with client:
            assert [piece async for piece in client.astream(REQUEST)]
            await client.agenerate(REQUEST)
            await client.agenerate(REQUEST)
        assert await asyncio.to_thread(all_closed, server)

    server.will(answer("Hi"))
    with connect(provider) as client:
        for method in ("stream", "generate", "stream"):
            ask(client, method)
    assert all_closed(server)
    asyncio.run(use(client))
    assert connections(server) == [0, 0, 0, 1, 1, 1]


def test_a_loop_that_ends_closes_its_connections(server, connect):
    server.will(answer("Hi"))
    client = connect("openai")
    for _ in range(2):
        ask(client, "agenerate")
        assert all_closed(server)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_its_own_connections(server, connect):
    server.will(answer("Hi"))
    client = connect("openai")
    ask(client)
    if (pid := os.fork()) == 0:
        try:
            ask(client), ask(client, "agenerate"), client.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    ask(client)
    assert connections(server) == [0, 1, 2, 0]


@pytest.mark.parametrize("run_async", [False, True])
def test_a_kept_connection_that_drops_is_replaced_once(run_async, server, connect):
    client = connect("llamacpp")
    with asyncio.Runner() as runner:

        def generate():
            return runner.run(client.agenerate(REQUEST)) if run_async else client.generate(REQUEST)

        server.will(answer("One"), hang_up, answer("Two"), hang_up)
        assert [generate().message.content for _ in range(2)] == ["One", "Two"]
        with pytest.raises(ModelError, match="connection failed"):
            generate()
    assert connections(server) == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("method", STREAMS)
def test_a_stream_held_open_after_its_last_event_still_ends(method, server, connect):
    server.will(stream(sse(delta(content="Hi"), "[DONE]"), then=stall))
    assert ask(connect("vllm"), method)[-1].message.content == "Hi"


def test_leaving_a_stream_closes_its_connection(server, connect):
    async def leave(pieces):
        await anext(pieces)
        await pieces.aclose()
        assert await asyncio.to_thread(all_closed, server)

    server.will(stream(sse(delta(content="Hi")), then=stall))
    client = connect("vllm")
    pieces = client.stream(REQUEST)
    next(pieces)
    pieces.close()
    assert all_closed(server)
    asyncio.run(leave(client.astream(REQUEST)))


def endless(data, media=SSE, status=200, pause=0):
    def act(sock, _):
        sock.sendall(head(status, media, transfer_encoding="chunked"))
        while True:
            sock.sendall(chunk(data))
            time.sleep(pause)

    return act


@pytest.mark.parametrize(
    ("action", "timeout", "kind"),
    [
        (
            lambda sock, _: sock.sendall(head(content_length=MAX_VALUE_BYTES + 1)),
            5,
            "reply_too_large",
        ),
        (endless(b"x" * 2**16, "application/json"), 5, "reply_too_large"),
        (endless(b"x" * 2**16), 5, "reply_too_large"),
        (endless(sse(delta(content="x" * 2**16))), 5, "reply_too_large"),
        (endless(b"x" * 2**16, "text/html", 502), 5, "server"),
        (endless(b": waiting\n\n" + sse(("ping", {})), pause=0.005), 0.05, "timeout"),
        (endless(b"\n", "application/json", pause=0.005), 0.05, "timeout"),
    ],
    ids=["declared", "body", "line", "deltas", "error page", "pings", "blank lines"],
)
def test_a_reply_that_never_ends_is_refused(action, timeout, kind, server, connect):
    server.will(action)
    with pytest.raises(ModelError) as caught:
        ask(connect("vllm", timeout=timeout), "stream")
    assert caught.value.kind == kind


def test_a_redirect_never_takes_the_key_elsewhere(server, connect):
    server.will(respond({}, 307, location=f"{server.url}/elsewhere"))
    with httpx.Client(follow_redirects=True, verify=False) as http:
        for client in (connect("openai"), connect("openai", http_client=http)):
            with pytest.raises(ModelError, match="HTTP 307"):
                ask(client)
    assert [request.path for request in server.requests] == ["/v1/responses"] * 2


def test_even_a_short_key_stays_out_of_errors(server):
    server.will(respond({"error": {"message": "abc is wrong, abcd is not"}}, 401))
    with pytest.raises(ModelError, match=r"\[redacted\] is wrong, abcd is not"):
        ask(HttpClient("openai", api_key="abc", base_url=server.url))


class Rotating(httpx.Auth):
    def auth_flow(self, request):
        for token in ("first-token", "second-token"):
            request.headers["authorization"] = f"Bearer {token}"
            if (yield request).status_code != 401:
                return


@pytest.mark.parametrize("method", ["generate", "astream"])
def test_credentials_can_rotate_and_stay_out_of_errors(method, server):
    client = HttpClient("openai", base_url=server.url, auth=Rotating())
    server.will(respond({}, 401), answer("Hi"), respond({"error": "first-token is banned"}, 403))
    assert ask(client, method)[-1].message.content == "Hi"
    assert server.requests[1].headers["authorization"] == "Bearer second-token"
    with pytest.raises(ModelError, match=r"\[redacted\] is banned"):
        ask(client, method)


@pytest.mark.parametrize(
    ("model", "offer"),
    [
        ("openai/gpt-5-nano", "OPENAI_API_KEY instead, name the model openai:gpt-5-nano"),
        ("anthropic/claude-sonnet-4.5", "anthropic:claude-sonnet-4-5"),
        ("google/gemini-2.5-pro", "gemini:gemini-2.5-pro"),
    ],
)
def test_a_missing_gateway_key_offers_the_direct_route(model, offer):
    with pytest.raises(ConfigError, match=f"Set PHASEO_API_KEY.*{offer}"):
        PROVIDERS["phaseo"](model)


def test_a_client_serves_no_model_of_another_plugin():
    models = "anthropic:claude", "ollama:llama3:8b", "llama3:8b", "openai/gpt-oss"
    claude, ollama = HttpClient("anthropic", api_key=KEY), HttpClient("ollama")
    assert [claude.serves(model) for model in models] == [True, False, True, False]
    assert [ollama.serves(model) for model in models] == [False, True, True, True]


@pytest.mark.parametrize("has_sync_client", [False, True])
def test_cancelling_a_stream_closes_its_connection(has_sync_client, server, connect):
    async def cancel(pieces):
        await anext(pieces)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(pieces), 0.02)
        assert await asyncio.to_thread(all_closed, server)

    server.will(stream(sse(delta(content="Hi")), then=stall))
    with httpx.Client(verify=False) as http:
        client = connect("vllm", http_client=http if has_sync_client else None)
        asyncio.run(cancel(client.astream(REQUEST)))
