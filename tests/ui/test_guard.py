import json
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from turnwheel import ConfigError
from turnwheel.ui import create_app, serve


@pytest.fixture
def approval(agent):
    pause = agent.runs.get("r1").run.pause.id
    return {"question": json.dumps(["r1", pause, "approval", "c1"]), "action": "approve"}


def test_every_route_needs_the_token(connect, agent, approval):
    client = connect(agent.runs, agent=agent)
    client.cookies.clear()
    for route in client.app.routes:
        for method in getattr(route, "methods", ["GET"]):
            for query in ("id=r1", "id=r1&token=", "id=r1&token=sécret"):
                response = client.request(method, f"{route.path}?{query}", data=approval)
                assert response.status_code == 403
                assert "set-cookie" not in response.headers
    assert agent.runs.get("r1").run.status == "paused"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.test:8000"},
        {"Host": "127.0.0.1.other.test"},
        {"Host": "[broken"},
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:9000"},
        {"Origin": "null"},
    ],
)
def test_another_host_or_origin_is_refused(connect, agent, approval, headers):
    response = connect(agent.runs).post("/answer?token=secret", data=approval, headers=headers)
    assert response.status_code == 403
    assert next(iter(headers)) in response.text
    assert agent.runs.get("r1").run.status == "paused"


def test_a_named_host_is_served_under_a_strict_policy(connect, agent):
    client = connect(agent.runs, hosts=["Desk.test"])
    response = client.get("/?token=secret", headers={"Host": "desk.test:8000"})
    assert response.status_code == 200
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert "HttpOnly" in response.headers["set-cookie"]
    assert "secret" not in response.text


def test_read_only_shows_questions_and_takes_no_form(connect, agent, approval):
    client = connect(agent.runs, agent=agent, read_only=True)
    page = client.get("/run?id=r1").text
    assert 'class="question ' in page and 'method="post"' not in page
    assert client.post("/answer", data=approval).status_code == 403
    assert client.post("/fork", data={"id": "r1", "name": "r2"}).status_code == 403
    assert [run.status for run in agent.runs.list()] == ["paused"]


def test_an_empty_token_and_a_taken_port_are_errors(agent):
    with pytest.raises(ConfigError, match="needs a token"):
        create_app(agent.runs, token="")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="port"):
        serve(agent.runs, port=taken.getsockname()[1])


def test_serve_prints_a_loopback_url_and_stops_on_an_interrupt():
    code = "import turnwheel.ui; turnwheel.ui.serve(turnwheel.open_runs('memory:'))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(trust_env=False, timeout=30) as client:
                assert client.get(url.partition("?")[0]).status_code == 403
                assert "No runs yet" in client.get(url).text
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stdout.read(), server.wait()) == ("", 0)
