"""Chat pages in Chromium, served beside the chat app."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from playwright.sync_api import sync_playwright

from tests.support.servers import HOST
from tests.ui.conftest import OFFLINE
from turnwheel.web import Caller, create_chat_app

JS = Path(__file__).with_name("js")
EXAMPLE = Path(__file__).parents[2] / "docs/examples/shop"


def built(folder, source=EXAMPLE / "page.jsx"):
    """A folder with the bundle of `source`, built from the packages of these tests."""
    if not (folder / "page.js").exists():
        options = ["--bundle", "--format=esm", "--jsx=automatic", "--log-level=error"]
        command = [
            JS / "node_modules/.bin/esbuild",
            source,
            *options,
            f"--outfile={folder}/page.js",
        ]
        env = {**os.environ, "NODE_PATH": str(JS / "node_modules")}
        subprocess.run(command, env=env, check=True)
        shutil.copy(EXAMPLE / "index.html", folder)
    return folder


@contextmanager
def serving(agent, folder, may_approve, source=JS / "page.jsx"):
    """The URL of a new server. Each has its own app, as a second process would."""
    app, caller = FastAPI(), Caller("ada", may_approve=may_approve)
    app.mount("/api", create_chat_app(agent, identify=lambda request: caller))
    app.mount("/", StaticFiles(directory=built(folder, source), html=True))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def new_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser.new_context(extra_http_headers={"x-user": "ada"}).new_page()


def say(page, text):
    page.fill("[name=text]", text)
    page.press("[name=text]", "Enter")
