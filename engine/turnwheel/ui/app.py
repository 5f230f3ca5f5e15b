"""Puts the inspector together, decides which requests reach it, and serves it."""

from __future__ import annotations

import secrets
import socket
import webbrowser
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from hashlib import sha256
from secrets import compare_digest
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from turnwheel import Agent, AgentError, ConfigError, Runs
from turnwheel.ui import actions, pages
from turnwheel.ui.site import Site, source_times

_PAGES = {
    "/": pages.run_list,
    "/overview": pages.overview,
    "/inbox": pages.inbox,
    "/run": pages.run,
    "/compare": pages.compare,
    "/replay": pages.replay,
    "/request": pages.model_request,
    "/attachment": pages.attachment,
    "/export": pages.export,
}
_EVERY_INTERFACE = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def create_app(
    runs: Runs,
    *,
    token: str,
    agent: Agent[Any] | None = None,
    read_only: bool = False,
    hosts: Collection[str] = (),
    target: str | None = None,
    originals: Runs | None = None,
) -> Starlette:
    """The inspector as an ASGI app. It answers to loopback names and `hosts`, given `token`.

    `agent`, on the same store as `runs`, carries on its answered runs, replays and forks.
    With `target`, its name as `MODULE:NAME` or a file, each replay loads its code afresh, and
    nothing is driven once that code has been edited.
    If `runs` holds reruns, `originals` holds the runs to compare them with.
    """
    if not token:
        raise ConfigError("The inspector needs a token. Make one with secrets.token_urlsafe().")
    site = Site(runs, agent, read_only, target, originals, source_times(target) if target else {})
    routes = [Route(path, partial(page, site)) for path, page in _PAGES.items()]
    for action in (actions.answer, actions.preview, actions.fork):
        endpoint = partial(actions.posted, action, site)
        routes.append(Route(f"/{action.__name__}", endpoint, methods=["POST"]))
    return Starlette(
        routes=[*routes, Mount("/static", StaticFiles(packages=[("turnwheel.ui", "static")]))],
        middleware=[Middleware(Guard, token, hosts, read_only)],
        exception_handlers={AgentError: site.error, HTTPException: site.error},
    )


def serve(
    runs: Runs,
    agent: Agent[Any] | None = None,
    read_only: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    target: str | None = None,
    originals: Runs | None = None,
    open_browser: bool = False,
) -> None:
    """Print the inspector's URL, with a fresh token, and serve until interrupted.

    Port 0 picks a free one.
    """
    import uvicorn

    token, name = secrets.token_urlsafe(24), _EVERY_INTERFACE.get(host, host)
    app = create_app(
        runs,
        token=token,
        agent=agent,
        read_only=read_only,
        hosts=[name],
        target=target,
        originals=originals,
    )
    # An access log would hold the token.
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        address = f"[{name}]" if ":" in name else name
        url = f"http://{address}:{listener.getsockname()[1]}/?token={token}"
        print(url, flush=True)
        if open_browser:  # A browser in the terminal would block until it is closed.
            Thread(target=webbrowser.open, args=[url], daemon=True).start()
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error}. Choose another host or port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard(BaseHTTPMiddleware):
    """The token comes in a URL once, and from then on in a cookie."""

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str], read_only: bool) -> None:
        super().__init__(app)
        self.token, self.read_only = token, read_only
        self.hosts = {*_LOOPBACK, *(host.lower() for host in hosts)}
        # Ports share their cookies, so each inspector names its own.
        self.cookie = f"turnwheel_{sha256(token.encode()).hexdigest()[:8]}"

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response: Response
        if problem := self._problem(request):
            response = PlainTextResponse(problem, 403)
        else:
            response = await call_next(request)
            if "token" in request.query_params:
                response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
        response.headers.update(_HEADERS)
        return response

    def _problem(self, request: Request) -> str | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        token = request.query_params.get("token", request.cookies.get(self.cookie, ""))
        if _name_of(host) not in self.hosts:
            return "The inspector does not answer to this Host. Use 127.0.0.1 or localhost."
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return "The inspector takes no requests from another Origin."
        if not compare_digest(token.encode(), self.token.encode()):
            return "The token is missing or wrong. Open the URL that the inspector printed."
        if self.read_only and request.method not in ("GET", "HEAD"):
            return "This inspector is read-only. Nothing was changed."
        return None


def _name_of(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
