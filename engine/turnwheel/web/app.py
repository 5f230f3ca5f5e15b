"""The chat app: its routes, the limits on them, and the worker inside it."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import signal
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any
from urllib.parse import urlsplit

import msgspec
import uvicorn
from attrs import Factory, frozen
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from turnwheel.api.agent import Agent
from turnwheel.errors import AgentError, Blocked, ConfigError, InvalidValue, RunNotFound
from turnwheel.records.runs import AgentEvent
from turnwheel.records.secrets import describe
from turnwheel.runtime.channels import open_channels
from turnwheel.web import agui, ai_sdk, mirror
from turnwheel.web.chats import CHAT_LABELS, Caller, Chat, Incoming, tool_names, well_formed
from turnwheel.web.replies import ReplyStream, Writer
from turnwheel.web.transcript import Rights, Transcript

Identify = Callable[[Request], Caller | Awaitable[Caller | None] | None]
log = logging.getLogger("turnwheel")
_PRIVATE = {"Cache-Control": "no-store, no-transform", "X-Content-Type-Options": "nosniff"}
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_HOST = "127.0.0.1"
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1)(:\d+)?"
_TRY_AGAIN = {"Retry-After": "1"}


def create_chat_app(
    agent: Agent[Any],
    *,
    identify: Identify,
    show_tools: Container[str] = (),
    show_reasoning: bool = False,
    show_sources: bool = False,
    on_event: Callable[[AgentEvent], object] | None = None,
    concurrency: int = 1000,
    grace_seconds: float = 25,
    max_request_bytes: int = 16 * 2**20,
    max_streams: int = 10_000,
    max_streams_per_caller: int = 500,
) -> Starlette:
    """An ASGI app that serves chats with `agent`, to the AI SDK's `useChat` and over AG-UI.

    `identify(request)`, sync or async, returns the `Caller`, or `None` for a 401. Callers see the
    arguments and results of the tools in `show_tools`. The app drives up to `concurrency` chats
    itself, and gives their events to `on_event`; with 0 it leaves them to your workers.
    """
    if not isinstance(agent, Agent) or not callable(identify):
        raise ConfigError("create_chat_app takes an Agent, and a function of the request.")
    limits = max_request_bytes, max_streams, max_streams_per_caller
    if min(concurrency, grace_seconds) < 0 or min(limits) < 1:
        raise ConfigError("concurrency and grace_seconds must be 0 or more, and limits 1 or more.")

    async def work() -> None:
        if not concurrency:
            await asyncio.Event().wait()  # A signal must still end the open streams.
        await agent.awork(
            concurrency=concurrency,
            labels=CHAT_LABELS,
            on_event=on_event,
            grace_seconds=grace_seconds,
        )

    shown, worker = Rights(tool_names(show_tools), show_reasoning, show_sources), _Worker(work)
    site = _Site(agent, identify, shown, worker, *limits)
    routes = [
        Route("/chat", _Endpoint(site, partial(_post, ai_sdk.read_request)), methods=["POST"]),
        Route("/ag-ui", _Endpoint(site, partial(_post, agui.read_request)), methods=["POST"]),
        Route("/chat/{id}", _Endpoint(site, _history), methods=["GET"]),
        Route("/chat/{id}/live", _Endpoint(site, _live), methods=["GET"]),
        Route("/chat/{id}/stream", _Endpoint(site, _resume), methods=["GET"]),
        Route("/chat/{id}/cancel", _Endpoint(site, _cancel), methods=["POST"]),
    ]
    return Starlette(routes=routes, lifespan=worker.lifespan)


@frozen
class _Site:
    agent: Agent[Any]
    identify: Identify
    shown: Rights
    worker: _Worker
    max_request_bytes: int
    max_streams: int
    max_streams_per_caller: int
    streams: list[str] = Factory(list)  # Each open stream is here as the id of its caller.

    async def caller_of(self, request: Request) -> Caller:
        identify, is_async = self.identify, iscoroutinefunction(self.identify)
        found = identify(request) if is_async else await run_in_threadpool(identify, request)
        caller = await found if isawaitable(found) else found
        if caller is None:
            raise HTTPException(401, "Please sign in first.")
        if not isinstance(caller, Caller):
            raise ConfigError(f"identify gave a {type(caller).__name__}, not a Caller or None.")
        return caller


@frozen
class _Visit:
    """One request of a known caller. `held` is let go once the response has been sent."""

    site: _Site
    request: Request
    caller: Caller
    held: AsyncExitStack

    def chat(self, id: str | None = None) -> Chat:
        id = self.request.path_params["id"] if id is None else id
        return Chat(self.site.agent, self.caller, id, self.site.shown)

    def must_end(self) -> bool:
        return self.site.worker.has_stopped

    def take_stream_slot(self) -> None:
        site, id = self.site, self.caller.id
        if site.streams.count(id) >= site.max_streams_per_caller:
            raise HTTPException(429, "You have too many chats open. Please close one.", _TRY_AGAIN)
        if len(site.streams) >= site.max_streams or self.must_end():
            raise HTTPException(503, "We are busy. Please try again in a moment.", _TRY_AGAIN)
        site.streams.append(id)
        self.held.callback(site.streams.remove, id)

    def require_json(self) -> None:
        """A page of another site can post any other type with the user's cookies, unasked."""
        if self.request.headers.get("content-type", "").split(";")[0].lower() != "application/json":
            raise HTTPException(415, "Send the request as application/json.")

    async def body(self) -> bytes:
        self.require_json()
        body, announced = bytearray(), int(self.request.headers.get("content-length", 0))
        async for chunk in self.request.stream():
            body += chunk
            if max(announced, len(body)) > self.site.max_request_bytes:
                raise HTTPException(413, "Your message is too large. Please send less at a time.")
        return bytes(body)

    def reply(self, transcript: Transcript, key: str | None, writer: Writer) -> Response:
        reply = ReplyStream(self.site.agent.runs.host, transcript, self.must_end, key, writer)
        response = self.stream(reply.chunks(), writer.broken_off())
        response.headers.update(writer.headers)
        return response

    def stream(self, chunks: AsyncGenerator[str, None], if_broken: str = "") -> Response:
        body = _unless_broken(chunks, if_broken)
        self.held.push_async_callback(body.aclose)
        headers = {"X-Accel-Buffering": "no"}
        return StreamingResponse(body, headers=headers, media_type="text/event-stream")


@frozen
class _Endpoint:
    site: _Site
    handle: Callable[[_Visit], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.site.worker.start()
        request = Request(scope, receive)
        async with AsyncExitStack() as held:
            try:
                caller = await self.site.caller_of(request)
                response = await self.handle(_Visit(self.site, request, caller, held))
            except ClientDisconnect:
                return
            except AgentError as error:
                response = _refusal(error)
            response.headers.update(_PRIVATE)
            await response(scope, receive, send)


def _refusal(error: AgentError) -> Response:
    """Only an error about the caller's own input keeps its words."""
    if isinstance(error, Blocked | InvalidValue):
        return PlainTextResponse(error.message, 422 if isinstance(error, Blocked) else 400)
    if isinstance(error, RunNotFound):
        return PlainTextResponse("You have no chat with this id.", 404)
    log.error("A chat request failed: %s", describe(error))
    return PlainTextResponse("Something went wrong on our side. Please try again.", 500)


async def _unless_broken(chunks: AsyncGenerator[str, None], last: str) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk
    except AgentError as error:
        log.error("A chat's stream broke off: %s", describe(error))
        yield last


async def _post(read: Callable[[bytes], tuple[Incoming, Writer]], visit: _Visit) -> Response:
    visit.take_stream_slot()
    body = await visit.body()
    try:
        incoming, writer = read(well_formed(body))
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request cannot be read: {error!s:.300}.") from None
    transcript, key = await visit.chat(incoming.chat_id).take(incoming)
    if visit.request.headers.get("prefer") == "return=minimal":
        return Response(status_code=204)
    return visit.reply(transcript, key, writer)


async def _live(visit: _Visit) -> Response:
    visit.take_stream_slot()
    return visit.stream(mirror.chunks(visit.chat(), visit.must_end))


async def _history(visit: _Visit) -> Response:
    messages = ai_sdk.history(await visit.chat().read())
    return Response(msgspec.json.encode(messages), media_type="application/json")


async def _resume(visit: _Visit) -> Response:
    """A finished reply is sent too, because the client may hold only its beginning."""
    visit.take_stream_slot()
    if transcript := await visit.chat().read_if_begun():
        return visit.reply(transcript, None, ai_sdk.StreamWriter())
    return Response(status_code=204)


async def _cancel(visit: _Visit) -> Response:
    """It has no body, so our own pages need not name a type."""
    headers = visit.request.headers
    is_ours = "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
    if "content-type" in headers or not (is_ours or headers.get("sec-fetch-site") == "same-origin"):
        visit.require_json()
    await visit.chat().cancel()
    return Response(status_code=204)


class _Worker:
    """Starts with the app's lifespan, or with its first request, since a mounted app has none.

    A server that is told to stop waits for requests alone, and then ends the process. So this
    takes the signal first, and passes it on once the calls in flight have finished.
    """

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._task: asyncio.Task[None] | None = None
        self._handlers: dict[int, Any] = {}
        self._signal: int | None = None
        self.has_stopped = False

    def start(self) -> None:
        if self.has_stopped or (self._task and not self._task.done()):
            return
        # The worker serves everyone, so it must not inherit one request's context variables.
        self._task = asyncio.create_task(self._work(), context=contextvars.Context())
        self._task.add_done_callback(self._pass_signal_on)
        if threading.current_thread() is threading.main_thread() and not self._handlers:
            self._handlers = {n: signal.signal(n, self._take_signal) for n in _STOP_SIGNALS}

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        self.start()
        try:
            yield
        finally:
            if self._task:
                if not self._task.cancelling():
                    self._task.cancel()
                await asyncio.wait([self._task])

    def _take_signal(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait. A second SIGTERM does, as supervisors often send two."""
        assert self._task
        if self._signal is None or number == self._signal == signal.SIGINT:
            self._signal = number
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _pass_signal_on(self, task: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._take_signal:
                signal.signal(number, handler)
        self._handlers = {}
        if self._signal is not None:
            self.has_stopped = True
            for channel in [*open_channels.values()]:
                channel.ring()  # Idle streams wake up, and see that they must end.
            signal.raise_signal(self._signal)


class _EveryTool:
    def __contains__(self, name: object) -> bool:
        return True


def serve(agent: Agent[Any], port: int) -> None:
    """Only pages on this machine get in: the two middlewares keep out every other site."""
    developer = Caller("developer", may_approve=_EveryTool(), may_answer=_EveryTool())
    app = create_chat_app(
        agent,
        identify=lambda request: developer,
        show_tools=_EveryTool(),
        show_reasoning=True,
        show_sources=True,
    )
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=_LOCAL_PAGES, allow_methods=["*"], allow_headers=["*"]
    )
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])
    with socket.create_server((_HOST, port)) as listener, suppress(KeyboardInterrupt):
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        print(f"useChat: {url}/chat\nAG-UI:   {url}/ag-ui", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
