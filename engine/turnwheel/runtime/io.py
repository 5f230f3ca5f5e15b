"""The seam between the drivers' one body of logic and the two ways of waiting.

Operations are coroutines that wait only through an `IO`. `BlockingIO` never suspends, except to
hand an event to a stream, so a sync caller runs them with no event loop.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent import futures
from inspect import isawaitable
from queue import SimpleQueue
from types import coroutine
from typing import Any, Protocol, TypeVar

from turnwheel.errors import AgentError, OutcomeUnknown, StoreError
from turnwheel.records.model import ModelClient, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent
from turnwheel.records.secrets import describe
from turnwheel.records.storage import Commit, Signal, Store
from turnwheel.runtime.threads import in_thread, on_loop

T = TypeVar("T")
Operation = Coroutine[Any, Any, T]


class Group(Protocol[T]):
    """Operations that run side by side."""

    def spawn(self, operation: Operation[T]) -> None: ...

    async def next(self) -> T:
        """The result of whichever ends first."""

    async def abort(self) -> None:
        """Stop waiting, and cancel whatever can be cancelled."""


class Parts(Protocol):
    """A client's stream."""

    async def next(self) -> Any:
        """The next part, or `None` at the end."""

    async def close(self) -> None: ...


class IO(Protocol):
    """Every way in which an operation waits."""

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]: ...

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Call something that may block."""

    async def insist(self, function: Callable[[], None]) -> None:
        """As `offload`, but see it through even if the caller is cancelled."""

    async def execute(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        is_async: bool,
        timeout: float | None,
    ) -> Any:
        """Call a tool. Past `timeout`, raise `OutcomeUnknown`."""

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse: ...

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        """The client's stream, if it has one."""

    async def sleep(self, seconds: float) -> None: ...

    async def publish(self, event: AgentEvent) -> None:
        """Hand an event to the stream's consumer, and return when it asks for the next."""

    async def after_streams(self, run_id: str) -> None:
        """Wait until a stream of this run that its consumer dropped has let go."""

    def wait(self, awaitable: Awaitable[T]) -> T:
        """Finish `awaitable` from inside `offload`."""

    def group(self) -> Group[Any]: ...


def on_store(method: Callable[..., T], *args: Any) -> T:
    """Call a store, so that any plugin's trouble is a `StoreError`."""
    try:
        return method(*args)
    except AgentError:
        raise
    except Exception as error:
        raise StoreError(f"The store failed: {type(error).__name__}: {describe(error)}") from error


def timed_out(timeout: float | None) -> OutcomeUnknown:
    return OutcomeUnknown(f"The call timed out after {timeout:g} seconds")


def finish(operation: Operation[T], hear: Callable[[AgentEvent], object] | None = None) -> T:
    """Run an operation to its end on `BLOCKING`."""
    try:
        while True:
            event = operation.send(None)
            if hear:
                hear(event)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


@coroutine
def _suspend(event: AgentEvent) -> Generator[AgentEvent, None, None]:
    yield event


class BlockingIO:
    """Waits in the calling thread."""

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]:
        return on_store(store.append, commit)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def insist(self, function: Callable[[], None]) -> None:
        function()

    async def execute(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        is_async: bool,
        timeout: float | None,
    ) -> Any:
        if is_async:
            return self._result(on_loop(function(*args)), timeout)
        value = (
            self._result(in_thread(function, *args), timeout)
            if timeout
            else call_user(function, args)
        )
        return self._result(on_loop(value), timeout) if isawaitable(value) else value

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse:
        return call_user(client.generate, (request,))

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        return SyncParts(self, client.stream(request)) if hasattr(client, "stream") else None

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def publish(self, event: AgentEvent) -> None:
        await _suspend(event)

    async def after_streams(self, run_id: str) -> None:
        """A dropped generator is closed on the spot."""

    def wait(self, awaitable: Awaitable[T]) -> T:
        return self._result(on_loop(awaitable), None)

    def group(self) -> Group[Any]:
        return _Threads()

    @staticmethod
    def _result(future: futures.Future[T], timeout: float | None) -> T:
        try:
            if not futures.wait([future], timeout).done:
                raise timed_out(timeout)
            return call_user(future.result, ())
        finally:
            future.cancel()


def call_user(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Call user code. Coroutines and futures cannot carry a `StopIteration`."""
    try:
        return function(*args)
    except StopIteration as error:
        raise RuntimeError("StopIteration") from error


BLOCKING = BlockingIO()


class SyncParts:
    """A blocking stream, read through `io`."""

    def __init__(self, io: IO, parts: Any) -> None:
        self.io, self.parts = io, iter(parts)

    async def next(self) -> Any:
        return await self.io.offload(next, self.parts, None)

    async def close(self) -> None:
        # After a cancel, a thread may still be reading. It drops the generator when it returns.
        if hasattr(self.parts, "close") and not getattr(self.parts, "gi_running", False):
            await self.io.offload(self.parts.close)


class _Threads:
    def __init__(self) -> None:
        self.arrivals: SimpleQueue[AgentEvent | futures.Future[Any]] = SimpleQueue()

    def spawn(self, operation: Operation[Any]) -> None:
        in_thread(finish, operation, self.arrivals.put).add_done_callback(self.arrivals.put)

    async def next(self) -> Any:
        while isinstance(arrival := self.arrivals.get(), AgentEvent):
            await _suspend(arrival)
        return arrival.result()

    async def abort(self) -> None:
        """A thread cannot be stopped. Its call stays on record as started."""
