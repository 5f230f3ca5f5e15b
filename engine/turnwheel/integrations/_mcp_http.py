"""The HTTP client under the MCP SDK. It tells a refused call from one that got no answer."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from typing import Any

import httpx
import httpx2
import msgspec

from turnwheel.records.secrets import describe

_DENIED = (401, 403)


class NotRunError(httpx2.RequestError):
    """The request was refused or never sent."""


class Client(httpx2.AsyncClient):
    """The SDK reports any odd response as the server's own error, so they are sorted out here.

    This happens in `send`, not in a response hook, so that `auth` sees a 401 first.
    """

    def __init__(self, headers: dict[str, str], auth: Any, hide: Callable[[str], None]) -> None:
        async def hide_token(request: httpx2.Request) -> None:
            hide(request.headers.get("authorization", ""))

        super().__init__(
            headers=headers,
            auth=_HttpxAuth(auth, hide) if isinstance(auth, httpx.Auth) else auth,
            timeout=httpx2.Timeout(30, read=None),  # A tool has its own timeout.
            event_hooks={"request": [hide_token]},
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":  # Such a request may resume the answer to a call that did run.
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout) as error:
            raise NotRunError(str(error) or type(error).__name__, request=request) from None
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        if response.status_code in _DENIED:
            await response.aclose()
            raise NotRunError(status, request=request)
        sent = _message(request.content)
        refusals = {"initialize": response.is_error, "tools/call": response.is_client_error}
        if refusals.get(sent.get("method", "")):
            # Without an error in the body, the SDK would not even name the status.
            if "jsonrpc" not in _message(await response.aread()):
                raise NotRunError(status, request=request)
        elif sent.get("method") == "tools/list" and await _is_gone(response, sent["id"]):
            await response.aclose()
            raise NotRunError(status, request=request)
        elif sent.get("method") == "tools/call" and await _settles_nothing(response, sent["id"]):
            await response.aclose()
            raise httpx2.RequestError(f"{status} came with no result", request=request)
        return response


async def _is_gone(response: httpx2.Response, request_id: Any) -> bool:
    """Whether the server is down, or has lost the session. Many say that with a 400."""
    has_lost_us = response.status_code == 400 and "mcp-session-id" in response.request.headers
    return has_lost_us or await _settles_nothing(response, request_id)


async def _settles_nothing(response: httpx2.Response, request_id: Any) -> bool:
    # It may be a proxy's 504, unless the server answers this very request.
    if response.is_server_error:
        reply = _message(await response.aread())
        return not ("error" in reply and reply.get("id") == request_id)
    content_type = response.headers.get("content-type", "").lower()
    is_answer = content_type.startswith(("application/json", "text/event-stream"))
    if response.status_code in (202, 303):  # Both say that the request was taken.
        return True
    return response.is_success and not is_answer


def _message(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


class _HttpxAuth(httpx2.Auth):
    """Lets an `httpx.Auth` sign the requests of `httpx2`, which is what the SDK uses."""

    def __init__(self, auth: httpx.Auth, hide: Callable[[str], None]) -> None:
        self._auth: Any = auth
        self._hide = hide

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        flow, response = self._auth.async_auth_flow(request), None
        plain, was_taken = set(request.headers.values()), False
        while True:
            try:
                step = await flow.asend(response)
            except StopAsyncIteration:
                return
            except Exception as error:
                if was_taken:
                    raise
                raise NotRunError(f"`auth` failed: {describe(error)}", request=request) from None
            for value in set(request.headers.values()) - plain:
                self._hide(value)
            # The auth flow makes a request of its own, such as for a new token.
            if isinstance(step, httpx.Request):
                step = httpx2.Request(
                    step.method, str(step.url), headers=step.headers.raw, content=step.read()
                )
            response = yield step
            was_taken |= step.url.path == request.url.path and response.status_code not in _DENIED
