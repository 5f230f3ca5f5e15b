"""Posts bytes to one endpoint through httpx clients, the caller's or our own."""

from __future__ import annotations

import socket
import ssl
import threading
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import httpx

from turnwheel import ModelError, after_fork

# Importing asyncio takes milliseconds, so it is left to the async methods.
if TYPE_CHECKING:
    import asyncio

Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)
Headers: TypeAlias = Sequence[tuple[str, str]]
Network: TypeAlias = Any  # This is what httpx gives as a response's `network_stream`.

DEFAULT_TIMEOUT = httpx.Timeout(600, connect=10)
_HTTPX_TIMEOUT = httpx.Timeout(5)  # This is httpx's default, which is too short for a model.
_MAX_IDLE = 100
_LIMITS = httpx.Limits(
    max_connections=None, max_keepalive_connections=_MAX_IDLE, keepalive_expiry=30
)
_tls_context = cache(httpx.create_ssl_context)  # Loading certificates takes tens of milliseconds.


class Connections:
    """Uses the caller's clients, which the caller closes, or else opens its own.

    A socket can serve only the event loop that opened it, so each loop gets a client. Each sync
    request in flight gets one too. httpx does not say which kept connection it picked until the
    server answers, but a client that serves one request at a time has only one to pick.
    """

    def __init__(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        timeout: httpx.Timeout | None,
        auth: httpx.Auth | None,
        client: httpx.Client | None,
        async_client: httpx.AsyncClient | None,
    ) -> None:
        self.url, self.headers, self._timeout = url, headers, timeout
        self._auth = auth or httpx.USE_CLIENT_DEFAULT
        # An auth flow may make requests of its own, such as for a token.
        self._uses_tls = url.scheme == "https" or auth is not None
        self._given, self._given_async = client, async_client
        self.is_sync_only = bool(client and not async_client)
        self.has_auth = bool(auth or any(given.auth for given in (client, async_client) if given))
        self._idle: list[tuple[httpx.Client, Network]] = []
        self._own_async: dict[
            asyncio.AbstractEventLoop, tuple[httpx.AsyncClient, AsyncGenerator[None, None]]
        ] = {}
        _all_connections.add(self)
        weakref.finalize(self, _close_all, self._idle)

    def post(self, content: bytes, headers: Headers, line: Line) -> httpx.Response:
        """Send a request. Give the response to `release` when done with it."""
        if self._given_async and not self._given:
            message = "this client has only an async_http_client. Pass an http_client too."
            raise ModelError(message, kind="bad_request", retryable=False)
        client = self._given or self._lend_client(line)
        request = self._request(client, content, headers)
        request.extensions["trace"] = line.trace
        response = client.send(request, stream=True, auth=self._auth, follow_redirects=False)
        if response.http_version == "HTTP/1.1" and not response.is_closed:
            line.use(response.extensions.get("network_stream"))
        return response

    def release(self, response: httpx.Response, line: Line) -> None:
        response.close()
        if line.own_client and len(self._idle) < _MAX_IDLE:
            self._idle.append((line.own_client, response.extensions.get("network_stream")))
        elif line.own_client:
            line.own_client.close()

    async def apost(self, content: bytes, headers: Headers) -> httpx.Response:
        client = self._given_async or await self._own_async_client()
        request = self._request(client, content, headers)
        return await client.send(request, stream=True, auth=self._auth, follow_redirects=False)

    def close(self) -> None:
        _close_all(self._idle)

    async def aclose(self) -> None:
        import asyncio

        self.close()
        if entry := self._own_async.get(asyncio.get_running_loop()):
            await entry[1].aclose()

    def _request(
        self, client: httpx.Client | httpx.AsyncClient, content: bytes, extra: Headers
    ) -> httpx.Request:
        theirs = DEFAULT_TIMEOUT if client.timeout == _HTTPX_TIMEOUT else client.timeout
        headers, timeout = [*self.headers.items(), *extra], self._timeout or theirs
        return client.build_request(
            "POST", self.url, content=content, headers=headers, timeout=timeout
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

    def _lend_client(self, line: Line) -> httpx.Client:
        try:
            client, network = self._idle.pop()
        except IndexError:
            client, network = self._open(httpx.Client), None
        line.own_client = client
        line.use(network)
        return client

    async def _own_async_client(self) -> httpx.AsyncClient:
        import asyncio

        key, clients = asyncio.get_running_loop(), self._own_async
        if key not in clients:
            for ended in [other for other in list(clients) if other.is_closed()]:
                clients.pop(ended, None)
            # Building the first client reads files, which must not hold up the loop.
            client = await asyncio.to_thread(self._open, httpx.AsyncClient)
            if key not in clients:
                clients[key] = client, _close_with_loop(client, clients, key)
                await anext(clients[key][1])
        return clients[key][0]


_all_connections: weakref.WeakSet[Connections] = weakref.WeakSet()
_inherited: list[object] = []


def _leave_to_parent() -> None:
    """A forked child must neither use its parent's connections nor close them."""
    for connections in _all_connections:
        _inherited.extend([*connections._idle, *connections._own_async.values()])
        connections._idle.clear()
        connections._own_async.clear()


after_fork(_leave_to_parent)


def _close_all(idle: list[tuple[httpx.Client, Network]]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[0].close()


async def _close_with_loop(
    client: httpx.AsyncClient, clients: dict[Any, Any], key: object
) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators as it shuts down, and so closes the client."""
    try:
        yield
    finally:
        clients.pop(key, None)
        await client.aclose()


class Line:
    """Lets one thread hang up on a sync HTTP/1.1 request that another thread is waiting on.

    A kept connection of the caller's client is not known, and so not closed, until a reply begins.
    """

    def __init__(self) -> None:
        self.is_hung_up = False
        self.own_client: httpx.Client | None = None
        self._lock = threading.Lock()
        self._network: Network = None

    def hang_up(self) -> None:
        self.is_hung_up = True
        with self._lock, suppress(OSError):
            if self._network and (used := self._network.get_extra_info("socket")):
                # Closing a socket does not end it while a thread is waiting to read from it. An
                # SSL socket's own shutdown would take its encryption away from under that thread.
                socket.socket.shutdown(used, socket.SHUT_RDWR)

    def use(self, network: Network) -> None:
        with self._lock:
            self._network = network
        if self.is_hung_up:
            self.hang_up()

    def trace(self, step: str, info: dict[str, Any]) -> None:
        """Follow the request, as its `trace` extension."""
        if step.endswith(("connect_tcp.complete", "start_tls.complete")):
            self.use(info["return_value"])
        elif step == "http11.response_closed.started":
            self.use(None)  # The connection may go on to serve another request.
