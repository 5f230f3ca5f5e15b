"""The methods of every HTTP client: a sync and an async loop around one `Exchange`."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, suppress
from functools import lru_cache, partial
from itertools import islice
from threading import Thread
from time import monotonic
from typing import Self, TypeAlias, cast

import httpx

from turnwheel import ModelDelta, ModelError, ModelRequest, ModelResponse
from turnwheel_clients.formats.wire import Wire
from turnwheel_clients.prices import PriceList
from turnwheel_clients.transport.connections import Connections, Line
from turnwheel_clients.transport.exchange import MALFORMED, Exchange
from turnwheel_clients.transport.failures import printable

Piece: TypeAlias = ModelDelta | ModelResponse

_FAILURES = (ModelError, httpx.HTTPError, OSError, *MALFORMED)
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")
_STALE_SECONDS = 1.0
_DRAIN_SECONDS = 0.25
_DRAIN_CHUNKS = 8


class Transport:
    """Sends requests in the format that `wire_for` gives for each model."""

    thread_safe = True

    def __init__(
        self,
        provider: str,
        model: str,
        wire_for: Callable[[str, str], Wire],
        connections: Connections,
        prices: PriceList,
    ) -> None:
        self.provider, self.model = provider, model
        self.secrets = _secrets_in(connections.headers)
        self._host = connections.url.netloc.decode()
        # Credentials that rotate do not say whose they are, so such a client shares with no other.
        tenant = os.urandom(16).hex() if connections.has_auth else " ".join(self.secrets)
        self._wire_for = lru_cache(maxsize=32)(lambda model: wire_for(model, tenant))
        self._connections, self._prices = connections, prices
        self._has_idle_connection = False
        self._lines: dict[int, Line] = {}  # Each sync request in flight has one, under its `id`.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.provider}:{self.model} at {self._host}>"

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        *_, response = self._run(request, streamed=False)
        return cast(ModelResponse, response)

    async def agenerate(self, request: ModelRequest, /) -> ModelResponse:
        *_, response = [piece async for piece in self._pieces(request, streamed=False)]
        return cast(ModelResponse, response)

    def stream(self, request: ModelRequest, /) -> Generator[Piece, None, None]:
        return self._run(request, streamed=True)

    def astream(self, request: ModelRequest, /) -> AsyncGenerator[Piece, None]:
        return self._pieces(request, streamed=True)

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

    def _run(
        self, request: ModelRequest, streamed: bool, is_resent: bool = False
    ) -> Generator[Piece, None, None]:
        exchange, response, started = None, None, monotonic()
        line = self._lines[id(request)] = Line()
        try:
            exchange = Exchange(self._wire_for(request.model or self.model), request, streamed)
            response = self._connections.post(exchange.content, exchange.extra_headers, line)
            chunks = response.iter_bytes()
            try:
                _begin(exchange, response)
                while not exchange.done and (chunk := next(chunks, None)):
                    yield from exchange.feed(chunk)
            finally:
                self._release(response, chunks, line, drain=exchange.done)
            self._has_idle_connection = True
            owed, reply = exchange.finish()
            yield from owed
            yield self._prices.priced(reply, exchange.charges)
        except _FAILURES as error:
            if is_resent or line.is_hung_up or not self._may_resend(error, exchange, started):
                raise self._explain(error, exchange, response) from None
            yield from self._run(request, streamed, is_resent=True)
        finally:
            self._lines.pop(id(request), None)
            if response is None and line.own_client:
                line.own_client.close()

    async def _arun(
        self, request: ModelRequest, streamed: bool, is_resent: bool = False
    ) -> AsyncGenerator[Piece, None]:
        import asyncio

        exchange, response, started = None, None, monotonic()
        try:
            exchange = Exchange(self._wire_for(request.model or self.model), request, streamed)
            response = await self._connections.apost(exchange.content, exchange.extra_headers)
            chunks = response.aiter_bytes()
            try:
                _begin(exchange, response)
                while not exchange.done and (chunk := await anext(chunks, None)):
                    for delta in exchange.feed(chunk):
                        yield delta
            finally:
                await _arelease(response, chunks, drain=exchange.done)
            self._has_idle_connection = True
            owed, reply = exchange.finish()
            for delta in owed:
                yield delta
            price = partial(self._prices.priced, reply, exchange.charges)
            yield await asyncio.to_thread(price) if self._prices.may_load(reply) else price()
        except _FAILURES as error:
            if is_resent or not self._may_resend(error, exchange, started):
                raise self._explain(error, exchange, response) from None
            async with aclosing(self._arun(request, streamed, is_resent=True)) as pieces:
                async for piece in pieces:
                    yield piece

    def _pieces(self, request: ModelRequest, streamed: bool) -> AsyncGenerator[Piece, None]:
        run = self._run_in_threads if self._connections.is_sync_only else self._arun
        return run(request, streamed)

    async def _run_in_threads(
        self, request: ModelRequest, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        import asyncio

        pieces = self._run(request, streamed)
        try:
            while piece := await asyncio.to_thread(next, pieces, None):
                yield piece
        finally:
            try:
                pieces.close()
            except ValueError:  # A thread is still waiting in it.
                self.hang_up(request)

    def _release(
        self, response: httpx.Response, chunks: Iterator[bytes], line: Line, drain: bool
    ) -> None:
        """Close the response. Its connection is reused only if the body was read to its end.

        So read past a stream's last event, without waiting long for a server that holds it open.
        """

        def close() -> None:
            with suppress(httpx.HTTPError, OSError):
                deque(islice(chunks, _DRAIN_CHUNKS if drain else 0), maxlen=0)
            self._connections.release(response, line)

        if drain:
            reader = Thread(target=close, daemon=True)
            reader.start()
            reader.join(_DRAIN_SECONDS)
        else:
            close()

    def _may_resend(self, error: Exception, exchange: Exchange | None, started: float) -> bool:
        if exchange is None or exchange.status or not isinstance(error, _DROPPED):
            return bool(exchange and exchange.is_worth_resending)
        # A kept-alive connection that drops at once was being closed as we took it.
        was_kept, self._has_idle_connection = self._has_idle_connection, False
        return was_kept and monotonic() - started < _STALE_SECONDS

    def _explain(
        self, error: Exception, exchange: Exchange | None, response: httpx.Response | None
    ) -> ModelError:
        """The error to raise: it names the server, and holds no key and no control character."""
        failure = _as_model_error(error)
        # Only the request that went out knows the token that `auth` gave it.
        secrets = (*self.secrets, *(_secrets_in(response.request.headers) if response else ()))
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


def _secrets_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    values = (value for name, value in headers.items() if _SECRET_HEADER.search(name))
    return tuple(value.split()[-1] for value in values if value.strip())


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
