"""The chat app on loopback, with one caller who may do everything."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from turnwheel.api.agent import Agent
from turnwheel.web.app import create_chat_app
from turnwheel.web.callers import Caller

_HOST = "127.0.0.1"
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1)(:\d+)?"


class _EveryTool:
    def __contains__(self, name: object) -> bool:
        return True


def serve(agent: Agent[Any], port: int) -> None:
    """Only pages on this machine get in: the two middlewares keep out every other site."""
    developer = Caller("developer", may_approve=_EveryTool())
    app = create_chat_app(agent, identify=lambda request: developer, show_tools=_EveryTool())
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=_LOCAL_PAGES, allow_methods=["*"], allow_headers=["*"]
    )
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])
    with socket.create_server((_HOST, port)) as listener, suppress(KeyboardInterrupt):
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        print(f"useChat: {url}/chat\nAG-UI:   {url}/ag-ui", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
