"""A mounted app under a real server, which is left, stopped and killed."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest

from tests.soak import idle_pages
from tests.web.processes import ROOT, Web, Worker
from turnwheel import open_runs

pytestmark = pytest.mark.slow

ADA = {"x-user": "ada"}


def chat(url, text, **headers):
    body = {
        "id": "c",
        "message": {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]},
    }
    return httpx.stream("POST", f"{url}/chat", json=body, headers=ADA | headers, timeout=60)


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def effects(tmp_path):
    (tmp_path / "effects").touch()
    return tmp_path / "effects"


def test_neither_a_closed_tab_nor_sigterm_interrupts_a_tool(sqlite_url, effects):
    with Web(sqlite_url, effects) as web:
        with chat(web.ready().url, "ship A"):
            until(effects.read_text)
        web.process.terminate()
        assert web.process.wait(30) == -signal.SIGTERM
    assert effects.read_text() == "charged A\nshipped A\n"
    with open_runs(sqlite_url) as runs, Worker(sqlite_url, effects) as worker:
        (run,) = runs.list()
        assert list(runs.watch(run))[-1].details == {"output": "It is done."}
        worker.process.terminate()
        assert worker.process.wait(30) == 0
    assert effects.read_text() == "charged A\nshipped A\n"


def test_a_killed_chat_is_picked_up_with_no_worker_and_no_client(sqlite_url, effects):
    with Web(sqlite_url, effects, 0.5) as first, Web(sqlite_url, effects) as second:
        with chat(first.ready().url, "story") as response:
            next(line for line in response.iter_lines() if "word2" in line)
            first.process.kill()
        second.ready()
        with open_runs(sqlite_url) as runs:
            until(lambda: runs.list(status="completed"))


def test_serve_answers_only_this_machines_pages(postgres_url, effects):
    env = {**os.environ, "TURNWHEEL_STORE": postgres_url, "SHOP_EFFECTS": str(effects)}

    def turnwheel(*words):
        command = [sys.executable, "-m", "turnwheel", *words]
        return subprocess.Popen(command, env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    with turnwheel("serve", "tests.web.shop:agent", "--port", "0") as server:
        try:
            url = server.stdout.readline().split()[1].removesuffix("/chat")
            with chat(url, "refund A", origin="http://localhost:3000") as response:
                assert response.headers["access-control-allow-origin"] == "http://localhost:3000"
                assert b"tool-approval-request" in response.read()
            foreign = {"origin": "https://example.com", "access-control-request-method": "POST"}
            assert httpx.options(f"{url}/chat", headers=foreign).status_code == 400
            assert httpx.get(f"{url}/chat/c", headers={"host": "example.com"}).status_code == 400
            with turnwheel("watch", "chat_", "--through-pauses") as watch:
                next(line for line in watch.stdout if " pause " in line)
                with chat(url, "story"), open_runs(postgres_url) as runs:
                    runs.answer(runs.list()[0], approvals=["call1"])
                assert "\n  word0 word1 " in watch.stdout.read()
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_idle_pages_read_nothing_and_still_hear_of_another_process(postgres_url, tmp_path):
    figures = idle_pages.soak(tmp_path, SimpleNamespace(pages=10, seconds=2))
    assert (figures["pages"], figures["reads at rest"]) == (10, 0)


def test_sigterm_ends_an_idle_page_at_once(postgres_url, effects):
    with Web(postgres_url, effects) as web:
        with chat(web.ready().url, "hello") as response:
            response.read()
        with httpx.stream("GET", f"{web.url}/chat/c/live", headers=ADA, timeout=10) as page:
            lines = page.iter_lines()
            assert "You said hello" in next(lines)
            web.process.terminate()
            list(lines)
        assert web.process.wait(10) == -signal.SIGTERM
