"""Decides which requests reach the inspector, and what a browser may do with the replies."""

from __future__ import annotations

from collections.abc import Collection
from hashlib import sha256
from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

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
