"""The client for every built-in provider: a sync and an async loop around one `Exchange`."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from threading import Thread
from time import monotonic
from typing import Any, Self, TypeAlias, cast

import httpx

from turnwheel import ConfigError, ModelDelta, ModelError, ModelRequest, ModelResponse
from turnwheel_clients.formats.wire import Wire
from turnwheel_clients.prices import PriceList
from turnwheel_clients.providers import PROVIDERS, Provider, plugin_of
from turnwheel_clients.transport.connections import Connections
from turnwheel_clients.transport.endpoint import find_endpoint, maker_of, secrets_in
from turnwheel_clients.transport.exchange import MALFORMED, Exchange
from turnwheel_clients.transport.failures import printable
from turnwheel_clients.transport.line import Line

Piece: TypeAlias = ModelDelta | ModelResponse

_FAILURES = (ModelError, httpx.HTTPError, OSError, *MALFORMED)
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
_STALE_SECONDS = 1.0
_DRAIN_SECONDS = 0.25
_DRAIN_CHUNKS = 8


class HttpClient:
    """A client for a built-in provider, named as its plugin is: `HttpClient("anthropic")`.

    `api_key` and `base_url` default to the provider's environment variables; `api_key=""` sends
    no key. `auth` takes the place of a key, for credentials that rotate. `timeout` is the longest
    silence, in seconds. `model` serves requests that name none.
    """

    thread_safe = True

    def __init__(
        self,
        provider: str,
        model: str = "",
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = None,
        http_client: httpx.Client | None = None,
        async_http_client: httpx.AsyncClient | None = None,
        auth: httpx.Auth | None = None,
    ) -> None:
        _check_options(provider, timeout, http_client, async_http_client, auth)
        row, limits = PROVIDERS[provider], None if timeout is None else httpx.Timeout(timeout)
        endpoint = find_endpoint(
            row, model, (api_key or "") if auth else api_key, base_url, headers or {}
        )
        self.provider, self.model, self.secrets = provider, model, endpoint.secrets
        self._host = endpoint.url.netloc.decode()
        self._wire_for = lru_cache(maxsize=32)(partial(_open_wire, row))
        self._is_at_maker = bool(row.vendor) and str(endpoint.url).startswith(row.base_url)
        self._prices = PriceList(row.vendor, str(endpoint.url)) if row.needs_key else PriceList()
        self._connections = Connections(endpoint, limits, auth, http_client, async_http_client)
        self._has_idle_connection = False
        self._lines: dict[int, Line] = {}  # Each sync request in flight has one, under its `id`.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.provider}:{self.model} at {self._host}>"

    def serves(self, model: str, /) -> bool:
        """False for a model of another plugin."""
        if plugin := plugin_of(model):
            return plugin == self.provider
        return not (self._is_at_maker and maker_of(model))

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        *_, response = self._run(request, streamed=False)
        return cast(ModelResponse, response)

    async def agenerate(self, request: ModelRequest, /) -> ModelResponse:
        *_, response = [piece async for piece in self._arun(request, streamed=False)]
        return cast(ModelResponse, response)

    def stream(self, request: ModelRequest, /) -> Generator[Piece, None, None]:
        return self._run(request, streamed=True)

    def astream(self, request: ModelRequest, /) -> AsyncGenerator[Piece, None]:
        return self._arun(request, streamed=True)

    def hang_up(self, request: ModelRequest, /) -> None:
        """End the `generate` or `stream` of `request` that another thread is waiting in."""
        if line := self._lines.get(id(request)):
            line.hang_up()

    def close(self) -> None:
        """Close the sync connections. A later request opens new ones."""
        self._has_idle_connection = False
        self._connections.close()

    async def aclose(self) -> None:
        """Close the sync connections, and those of the running event loop."""
        self._has_idle_connection = False
        await self._connections.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _run(self, request: ModelRequest, streamed: bool) -> Generator[Piece, None, None]:
        exchange = response = None
        line = self._lines[id(request)] = Line()
        try:
            exchange = self._exchange(request, streamed)
            response = self._post(exchange, line)
            chunks = response.iter_bytes()
            try:
                _begin(exchange, response)
                while not exchange.done and (chunk := next(chunks, None)):
                    yield from exchange.feed(chunk)
            finally:
                _release(response, chunks, drain=exchange.done)
            self._has_idle_connection = True
            yield from exchange.finish()
        except _FAILURES as error:
            raise self._explain(error, exchange, response) from None
        finally:
            self._lines.pop(id(request), None)

    async def _arun(self, request: ModelRequest, streamed: bool) -> AsyncGenerator[Piece, None]:
        exchange = response = None
        try:
            exchange = self._exchange(request, streamed)
            response = await self._apost(exchange)
            chunks = response.aiter_bytes()
            try:
                _begin(exchange, response)
                while not exchange.done and (chunk := await anext(chunks, None)):
                    for delta in exchange.feed(chunk):
                        yield delta
            finally:
                await _arelease(response, chunks, drain=exchange.done)
            self._has_idle_connection = True
            for piece in exchange.finish():
                yield piece
        except _FAILURES as error:
            raise self._explain(error, exchange, response) from None

    def _exchange(self, request: ModelRequest, streamed: bool) -> Exchange:
        wire = self._wire_for(request.model or self.model)
        return Exchange(wire, request, streamed, self._prices)

    def _post(self, exchange: Exchange, line: Line) -> httpx.Response:
        started = monotonic()
        try:
            return self._connections.post(exchange.content, exchange.extra_headers, line)
        except _DROPPED:
            if line.is_hung_up or not self._was_stale(started):
                raise
        return self._connections.post(exchange.content, exchange.extra_headers, line)

    async def _apost(self, exchange: Exchange) -> httpx.Response:
        started = monotonic()
        try:
            return await self._connections.apost(exchange.content, exchange.extra_headers)
        except _DROPPED:
            if not self._was_stale(started):
                raise
        return await self._connections.apost(exchange.content, exchange.extra_headers)

    def _was_stale(self, started: float) -> bool:
        """A kept-alive connection that drops at once was being closed as we took it."""
        was_kept, self._has_idle_connection = self._has_idle_connection, False
        return was_kept and monotonic() - started < _STALE_SECONDS

    def _explain(
        self, error: Exception, exchange: Exchange | None, response: httpx.Response | None
    ) -> ModelError:
        """The error to raise: it names the server, and holds no key and no control character."""
        failure = _as_model_error(error)
        # Only the request that went out knows the token that `auth` gave it.
        secrets = (*self.secrets, *(secrets_in(response.request.headers) if response else ()))
        status = failure.status or (exchange.status if exchange else None)
        request_id = failure.request_id or (exchange.request_id if exchange else None)
        where = f"{self.provider} at {self._host}" + (f" (HTTP {status})" if status else "")
        return ModelError(
            f"{where}: {printable(failure.message, secrets)}",
            kind=failure.kind,
            status=status,
            retryable=failure.retryable,
            retry_after=failure.retry_after,
            request_id=request_id and printable(request_id, secrets),
        )


class GatewayAgentClient(HttpClient):
    """A client for the Phaseo Gateway. It takes the options of `HttpClient`."""

    def __init__(self, model: str = "", **options: Any) -> None:
        super().__init__("phaseo", model, **options)

    @classmethod
    def from_env(cls, model: str = "") -> Self:
        """A client set up by `PHASEO_API_KEY` and `PHASEO_BASE_URL`."""
        return cls(model)


def create_gateway_agent_client(model: str = "", **options: Any) -> GatewayAgentClient:
    return GatewayAgentClient(model, **options)


def _check_options(
    provider: str, timeout: object, client: object, async_client: object, auth: object
) -> None:
    if provider not in PROVIDERS:
        raise ConfigError(f"No provider is named {provider!r}. Use one of: {', '.join(PROVIDERS)}.")
    is_duration = isinstance(timeout, int | float) and 0 < timeout < 1e9
    if not (is_duration or isinstance(timeout, httpx.Timeout | None)):
        raise ConfigError("timeout must be a positive number of seconds or an httpx.Timeout.")
    if not isinstance(client, httpx.Client | None):
        raise ConfigError("http_client must be an httpx.Client. See also async_http_client.")
    if not isinstance(async_client, httpx.AsyncClient | None):
        raise ConfigError("async_http_client must be an httpx.AsyncClient.")
    if not isinstance(auth, httpx.Auth | None):
        raise ConfigError("auth must be an httpx.Auth. Pass a fixed key as api_key.")


def _open_wire(provider: Provider, model: str) -> Wire:
    return provider.wire(provider.name, model.removeprefix(f"{provider.name}:"))


def _begin(exchange: Exchange, response: httpx.Response) -> None:
    headers = {name.lower().decode(): text.decode("latin-1") for name, text in response.headers.raw}
    exchange.begin(response.status_code, headers, response.request.extensions["timeout"]["read"])


def _as_model_error(error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    detail = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, httpx.TimeoutException):
        return ModelError(f"timed out ({detail})", kind="timeout")
    if isinstance(error, httpx.TransportError | OSError):
        return ModelError(f"the connection failed ({detail})", kind="connection")
    return ModelError(f"the reply is not in the expected format ({detail})", kind="bad_reply")


def _release(response: httpx.Response, chunks: Iterator[bytes], drain: bool) -> None:
    """Close the response. Its connection is reused only if the body was read to its end.

    So read past a stream's last event, without waiting long for a server that holds it open.
    """

    def read_and_close() -> None:
        with suppress(httpx.HTTPError, OSError):
            deque(islice(chunks, _DRAIN_CHUNKS), maxlen=0)
        response.close()

    if drain:
        reader = Thread(target=read_and_close, daemon=True)
        reader.start()
        reader.join(_DRAIN_SECONDS)
    else:
        response.close()


async def _arelease(response: httpx.Response, chunks: AsyncIterator[bytes], drain: bool) -> None:
    import asyncio

    try:
        if drain:
            with suppress(httpx.HTTPError, OSError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in chunks:
                        pass
    finally:
        await response.aclose()
