"""Posts bytes to one endpoint through httpx clients, the caller's or our own."""

from __future__ import annotations

import os
import ssl
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import httpx

from turnwheel import ModelError
from turnwheel_clients.transport.endpoint import Endpoint
from turnwheel_clients.transport.line import Line

# Importing asyncio takes milliseconds, so it is left to the async methods.
if TYPE_CHECKING:
    import asyncio

Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)
Headers: TypeAlias = Sequence[tuple[str, str]]

DEFAULT_TIMEOUT = httpx.Timeout(600, connect=10)
_HTTPX_TIMEOUT = httpx.Timeout(5)  # This is httpx's default, which is too short for a model.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=30)
_tls_context = cache(httpx.create_ssl_context)  # Loading certificates takes tens of milliseconds.


class Connections:
    """Uses the caller's clients, which the caller closes, or else opens its own.

    A socket can serve only the process and the event loop that opened it, so each gets a client.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        timeout: httpx.Timeout | None,
        auth: httpx.Auth | None,
        client: httpx.Client | None,
        async_client: httpx.AsyncClient | None,
    ) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._auth = auth or httpx.USE_CLIENT_DEFAULT
        # An auth flow may make requests of its own, such as for a token.
        self._uses_tls = endpoint.url.scheme == "https" or auth is not None
        self._given, self._given_async = client, async_client
        self._own: dict[int, httpx.Client] = {}
        self._own_async: dict[
            tuple[int, asyncio.AbstractEventLoop],
            tuple[httpx.AsyncClient, AsyncGenerator[None, None]],
        ] = {}
        weakref.finalize(self, _close_own, self._own)

    def post(self, content: bytes, headers: Headers, line: Line) -> httpx.Response:
        if self._given_async and not self._given:
            message = "this client has only an async_http_client. Pass an http_client too."
            raise ModelError(message, kind="bad_request", retryable=False)
        client = self._given or self._own_client()
        request = self._request(client, content, headers)
        request.extensions["trace"] = line.trace
        response = client.send(request, stream=True, auth=self._auth, follow_redirects=False)
        if response.http_version == "HTTP/1.1" and not response.is_closed:
            # The connection may be one that the caller's client opened for something else.
            line.use(response.extensions.get("network_stream"))
        return response

    async def apost(self, content: bytes, headers: Headers) -> httpx.Response:
        if self._given and not self._given_async:
            return await self._post_in_thread(content, headers)
        client = self._given_async or await self._own_async_client()
        request = self._request(client, content, headers)
        return await client.send(request, stream=True, auth=self._auth, follow_redirects=False)

    def close(self) -> None:
        _close_own(self._own)

    async def aclose(self) -> None:
        import asyncio

        self.close()
        if entry := self._own_async.get((os.getpid(), asyncio.get_running_loop())):
            await entry[1].aclose()

    def _request(
        self, client: httpx.Client | httpx.AsyncClient, content: bytes, extra: Headers
    ) -> httpx.Request:
        theirs = DEFAULT_TIMEOUT if client.timeout == _HTTPX_TIMEOUT else client.timeout
        headers, timeout = [*self._endpoint.headers.items(), *extra], self._timeout or theirs
        return client.build_request(
            "POST", self._endpoint.url, content=content, headers=headers, timeout=timeout
        )

    def _open(self, kind: type[Client]) -> Client:
        try:
            # Plain HTTP gets a context that trusts nobody, and so loads no certificates.
            verify = _tls_context() if self._uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            return kind(verify=verify, limits=_LIMITS)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            message = (
                f"httpx cannot use this environment ({error}). Correct SSL_CERT_FILE or the "
                "_PROXY variables, or pass an http_client."
            )
            raise ModelError(message, kind="bad_request", retryable=False) from None

    def _own_client(self) -> httpx.Client:
        client = self._own.get(os.getpid())
        return client or self._own.setdefault(os.getpid(), self._open(httpx.Client))

    async def _own_async_client(self) -> httpx.AsyncClient:
        import asyncio

        key, clients = (os.getpid(), asyncio.get_running_loop()), self._own_async
        if key not in clients:
            for ended in [other for other in list(clients) if other[1].is_closed()]:
                clients.pop(ended, None)
            # Building the first client reads files, which must not hold up the loop.
            client = await asyncio.to_thread(self._open, httpx.AsyncClient)
            if key not in clients:
                clients[key] = client, _close_with_loop(client, clients, key)
                await anext(clients[key][1])
        return clients[key][0]

    async def _post_in_thread(self, content: bytes, headers: Headers) -> httpx.Response:
        import asyncio

        line = Line()
        posting = asyncio.ensure_future(asyncio.to_thread(self.post, content, headers, line))
        try:
            sent = await asyncio.shield(posting)
        except asyncio.CancelledError:
            line.hang_up()
            posting.add_done_callback(_close_unwanted)
            raise
        plain = [pair for pair in sent.headers.multi_items() if pair[0] != "content-encoding"]
        body = _ReadInThreads(sent, line)
        return httpx.Response(sent.status_code, headers=plain, stream=body, request=sent.request)


def _close_own(clients: dict[int, httpx.Client]) -> None:
    if client := clients.pop(os.getpid(), None):
        client.close()


async def _close_with_loop(
    client: httpx.AsyncClient, clients: dict[Any, Any], key: object
) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators as it shuts down, and so closes the client."""
    try:
        yield
    finally:
        clients.pop(key, None)
        await client.aclose()


def _close_unwanted(posting: asyncio.Future[httpx.Response]) -> None:
    if not posting.cancelled() and not posting.exception():
        posting.result().close()


class _ReadInThreads(httpx.AsyncByteStream):
    """A sync response's body, for a caller who gave no async client."""

    def __init__(self, response: httpx.Response, line: Line) -> None:
        self._response, self._line = response, line

    async def __aiter__(self) -> AsyncIterator[bytes]:
        import asyncio

        chunks = self._response.iter_bytes()
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk

    async def aclose(self) -> None:
        if not self._response.is_closed:
            self._line.hang_up()
        self._response.close()
