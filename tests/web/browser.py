"""React's `useChat` in Chromium, on a page that the chat app's own server serves."""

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


@contextmanager
def serving(agent, folder, may_approve):
    """The URL of a new server. Each has its own app, as a second process would."""
    if not (folder / "page.js").exists():
        bundle = ["page.jsx", "--bundle", "--format=esm", "--jsx=automatic", "--log-level=error"]
        esbuild = JS / "node_modules/.bin/esbuild"
        subprocess.run([esbuild, *bundle, f"--outdir={folder}"], cwd=JS, check=True)
        html = '<div id="root"></div><script type="module" src="page.js"></script>'
        (folder / "index.html").write_text(html)
    app, caller = FastAPI(), Caller("ada", may_approve=may_approve)
    app.mount("/api", create_chat_app(agent, identify=lambda request: caller))
    app.mount("/", StaticFiles(directory=folder, html=True))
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
        yield browser.new_page()
