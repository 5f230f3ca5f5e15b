import os
import re
import shutil
import socket
from contextlib import ExitStack
from html import unescape
from threading import Thread

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from tests.support.kit import by_step, call, make, recorder, reply
from turnwheel.ui import create_app

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
QUICK_POLLS = """
    const wait = setTimeout;
    setTimeout = (act, ms) => wait(act, act.name === "poll" ? 40 : ms);
"""
expect.set_options(timeout=10_000)


def words(page):
    return " ".join(unescape(re.sub("<[^>]*>", " ", re.sub("</?(ins|del)>", "", page))).split())


@pytest.fixture
def refunds():
    """The input of each refund that really ran."""
    return []


@pytest.fixture
def store():
    return "memory:"


@pytest.fixture
def agent(refunds, store):
    """An agent whose run `r1` waits for the approval of a refund."""
    script = by_step(reply(call("refund", amount=49), tokens=1200, cost=0.25), reply("All done."))
    agent = make(script, recorder("refund", refunds, require_approval=True), store=store)
    agent.run("Refund me.", run_id="r1", labels={"tenant": "acme"})
    with agent:
        yield agent


@pytest.fixture
def connect():
    """Make a client that has opened an inspector's URL."""
    with ExitStack() as clients:

        def connect(runs, **options):
            app = create_app(runs, token="secret", **options)
            client = clients.enter_context(TestClient(app, "http://127.0.0.1:8000"))
            client.get("/static/wheel.svg?token=secret").raise_for_status()
            return client

        yield connect


# Playwright keeps an event loop running in this thread, so it must not outlive its module.
@pytest.fixture(scope="module")
def tab():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("chromium is not on PATH (Debian: chromium)")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=OFFLINE).new_page()
        page.add_init_script(QUICK_POLLS)
        yield page


@pytest.fixture
def visit(tab):
    """Serve an inspector, and open one of its pages. A script error fails the test."""
    page, errors = tab, []
    page.context.clear_cookies()
    page.set_default_timeout(10_000)
    page.set_viewport_size({"width": 1280, "height": 900})

    def note(error):
        errors.append(error)

    with ExitStack() as stack:

        def visit(runs, path, token="secret", **options):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            app = create_app(runs, token="secret", **options)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None))
            Thread(target=server.run, args=([listener.dup()],), daemon=True).start()
            stack.callback(setattr, server, "should_exit", True)
            query = f"{'&' if '?' in path else '?'}token={token}"
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}{path}{query}")
            return page

        page.on("pageerror", note)
        yield visit
        page.remove_listener("pageerror", note)
        page.goto("about:blank")
    assert not errors
