"""Posts bytes to one endpoint, over our own pools or the caller's httpx clients."""

from __future__ import annotations

import asyncio
import os
import ssl
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import cache
from typing import Any, TypeAlias
from urllib.request import getproxies, proxy_bypass

import httpx

from turnwheel import ModelError
from turnwheel_clients.transport.endpoint import Endpoint

Headers: TypeAlias = Sequence[tuple[str, str]]

DEFAULT_TIMEOUT = httpx.Timeout(600, connect=10)
_HTTPX_TIMEOUT = httpx.Timeout(5)  # what a client has when nobody chose; too short for a model
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=30)


class OwnPools:
    """A pool for each process and event loop, as a socket can serve only the one that opened it.

    Requests go straight to httpx's transports, which skips its cookie, auth and redirect layers.
    """

    def __init__(self, endpoint: Endpoint, timeout: httpx.Timeout | None) -> None:
        self._url = endpoint.url
        headers = {"host": self._url.netloc.decode(), **endpoint.headers}
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._extensions = {"timeout": (timeout or DEFAULT_TIMEOUT).as_dict()}
        self._options: dict[str, Any] | None = None
        self._pools: dict[int, httpx.HTTPTransport] = {}
        self._async_pools: dict[
            tuple[int, asyncio.AbstractEventLoop],
            tuple[httpx.AsyncHTTPTransport, AsyncGenerator[None, None]],
        ] = {}
        weakref.finalize(self, _close_own, self._pools)

    def post(self, content: bytes, headers: Headers) -> httpx.Response:
        pool = self._pools.get(os.getpid())
        if pool is None:
            pool = self._pools.setdefault(os.getpid(), httpx.HTTPTransport(**self._load_options()))
        request = self._request(content, headers)
        response = pool.handle_request(request)
        response.request = request
        return response

    async def apost(self, content: bytes, headers: Headers) -> httpx.Response:
        request = self._request(content, headers)
        response = await (await self._async_pool()).handle_async_request(request)
        response.request = request
        return response

    def close(self) -> None:
        _close_own(self._pools)

    async def aclose(self) -> None:
        self.close()
        if entry := self._async_pools.get((os.getpid(), asyncio.get_running_loop())):
            await entry[1].aclose()

    def _request(self, content: bytes, extra: Headers) -> httpx.Request:
        headers = [*self._headers, (b"content-length", b"%d" % len(content))]
        headers += [(name.encode(), value.encode()) for name, value in extra]
        body = httpx.ByteStream(content)
        return httpx.Request(
            "POST", self._url, headers=headers, stream=body, extensions=self._extensions
        )

    def _load_options(self) -> dict[str, Any]:
        if self._options is None:
            import httpcore  # noqa: F401  (slow, so not left for httpx to do on an event loop)

            proxy = _proxy_for(self._url)
            verify = _tls_context(self._url.scheme == "https")
            self._options = {"verify": verify, "proxy": proxy, "limits": _LIMITS}
        return self._options

    async def _async_pool(self) -> httpx.AsyncHTTPTransport:
        options = self._options or await asyncio.to_thread(self._load_options)
        key, pools = (os.getpid(), asyncio.get_running_loop()), self._async_pools
        if key not in pools:
            for ended in [other for other in list(pools) if other[1].is_closed()]:
                pools.pop(ended, None)
            pool = httpx.AsyncHTTPTransport(**options)
            pools[key] = pool, _close_with_loop(pool, pools, key)
            await anext(pools[key][1])
        return pools[key][0]


def _close_own(pools: dict[int, httpx.HTTPTransport]) -> None:
    if pool := pools.pop(os.getpid(), None):
        pool.close()


async def _close_with_loop(
    pool: httpx.AsyncHTTPTransport, pools: dict[Any, Any], key: object
) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators as it shuts down, and so closes the pool."""
    try:
        yield
    finally:
        pools.pop(key, None)
        await pool.aclose()


@cache
def _tls_context(needed: bool) -> ssl.SSLContext:
    """Loading certificates takes tens of milliseconds. Plain HTTP gets a context with none."""
    return httpx.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class CallersClients:
    """The caller's httpx clients, with their hooks, auth and proxies. The caller closes them."""

    def __init__(
        self,
        endpoint: Endpoint,
        timeout: httpx.Timeout | None,
        client: httpx.Client | None,
        async_client: httpx.AsyncClient | None,
    ) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._client, self._async_client = client, async_client

    def post(self, content: bytes, headers: Headers) -> httpx.Response:
        if self._client is None:
            message = "this client has only an async_http_client. Pass an http_client too."
            raise ModelError(message, kind="bad_request", retryable=False)
        request = self._request(self._client, content, headers)
        return self._client.send(request, stream=True, follow_redirects=False)

    async def apost(self, content: bytes, headers: Headers) -> httpx.Response:
        if self._async_client is None:
            sent = await asyncio.to_thread(self.post, content, headers)
            plain = [pair for pair in sent.headers.multi_items() if pair[0] != "content-encoding"]
            body = _ReadInThreads(sent)
            return httpx.Response(
                sent.status_code, headers=plain, stream=body, request=sent.request
            )
        request = self._request(self._async_client, content, headers)
        return await self._async_client.send(request, stream=True, follow_redirects=False)

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    def _request(
        self, client: httpx.Client | httpx.AsyncClient, content: bytes, extra: Headers
    ) -> httpx.Request:
        theirs = DEFAULT_TIMEOUT if client.timeout == _HTTPX_TIMEOUT else client.timeout
        headers, timeout = [*self._endpoint.headers.items(), *extra], self._timeout or theirs
        return client.build_request(
            "POST", self._endpoint.url, content=content, headers=headers, timeout=timeout
        )


class _ReadInThreads(httpx.AsyncByteStream):
    """A sync response's body, for a caller who gave no async client."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._response.iter_bytes()
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk

    async def aclose(self) -> None:
        self._response.close()
