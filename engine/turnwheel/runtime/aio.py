"""The `IO` of the async driver. Nothing here blocks the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, ClassVar, TypeVar

from turnwheel.errors import StoreError
from turnwheel.records.model import ModelClient, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent
from turnwheel.records.store import Commit, Signal, Store
from turnwheel.runtime.io import (
    Bell,
    Consumer,
    Group,
    Interrupt,
    Operation,
    Parts,
    SyncParts,
    UserCall,
    exited,
    was_cancelled,
)
from turnwheel.runtime.process import PerProcess, in_thread, in_thread_or_here
from turnwheel.runtime.reading import on_store

T = TypeVar("T")
_Written = Sequence[Signal] | BaseException
_Settlement = tuple[asyncio.Future[Any], _Written]
_MAX_BATCH = 256

# These are kept by run id, because the loop closes a dropped async generator only some turns later.
dropped_streams: dict[str, asyncio.Task[Any]] = {}


class AsyncIO:
    """Waits on the running event loop. `publish` feeds the stream of `consumer`."""

    is_async: ClassVar[bool] = True

    def __init__(
        self,
        consumer: Consumer | None = None,
        publish: Callable[[AgentEvent], Awaitable[None]] | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.consumer, self._publish, self._thread = consumer, publish, threading.get_ident()

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]:
        if not getattr(store, "blocking", True):
            return on_store(store.append, commit)
        done: asyncio.Future[Sequence[Signal]] = _Uncancellable(loop=self.loop)
        _group_commit().submit(store, commit, done)
        return await done

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(in_thread_or_here(function, *args), loop=self.loop)

    async def offload_shielded(self, function: Callable[[], None]) -> None:
        done = _Uncancellable(loop=self.loop)
        work = asyncio.wrap_future(in_thread_or_here(function), loop=self.loop)
        work.add_done_callback(done.set_result)
        (await done).result()

    async def execute(self, call: UserCall) -> Any:
        if call.timeout is None and call.interrupt is None:
            return await self._call(call)
        # `asyncio.timeout` would wait on a tool that swallows its cancellation.
        task = self.loop.create_task(self._call(call))
        if call.interrupt:
            call.interrupt.wake = partial(_call_soon, self.loop, task.cancel)
        try:
            if not (await asyncio.wait([task], timeout=call.timeout))[0]:
                raise call.timed_out()
            if task.cancelled():
                raise was_cancelled()
            return task.result()
        finally:
            task.cancel()

    async def _call(self, call: UserCall) -> Any:
        try:
            if iscoroutinefunction(call.function):
                value = call.begin()
            else:
                value = await asyncio.wrap_future(in_thread(call.begin), loop=self.loop)
            return value if call.has_ended else await value
        except asyncio.CancelledError as error:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise was_cancelled() from error
        except SystemExit as error:
            raise exited(error) from error

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse:
        if not getattr(client, "blocking", True):
            await asyncio.sleep(0)  # With an instant client and store, nothing else would yield.
        if agenerate := getattr(client, "agenerate", None):
            return await agenerate(request)  # type: ignore[no-any-return]
        return await self._call(UserCall(client.generate, (request,)))  # type: ignore[no-any-return]

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        if hasattr(client, "astream"):
            return _AsyncParts(client.astream(request))
        return SyncParts(self, client.stream(request)) if hasattr(client, "stream") else None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def interruptible(
        self, operation: Operation[T], interrupt: Interrupt, is_thread_safe: bool
    ) -> T | None:
        def expire() -> None:
            with suppress(RuntimeError):  # The operation has ended meanwhile.
                scope.reschedule(self.loop.time())

        try:
            async with asyncio.timeout(None) as scope:
                interrupt.wake = lambda: _call_soon(self.loop, expire)
                return await operation
        except TimeoutError:
            if not scope.expired():
                raise
        return None

    def bell(self) -> Bell:
        return _LoopBell(self.loop)

    def post(self, operation: Operation[None]) -> None:
        if self.loop.is_closed():
            operation.close()
        elif threading.get_ident() == self._thread:
            # This way it starts before the tool's result is told.
            asyncio.ensure_future(operation)  # noqa: RUF006
        else:
            asyncio.run_coroutine_threadsafe(operation, self.loop)

    async def publish(self, event: AgentEvent) -> None:
        assert self._publish
        await self._publish(event)

    async def after_streams(self, run_id: str) -> None:
        if (task := dropped_streams.get(run_id)) and task.get_loop() is self.loop:
            await asyncio.wait([task])

    def group(self) -> Group[Any]:
        return _Tasks()


def _call_soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop is closed, so nobody waits on it.
        loop.call_soon_threadsafe(function)


class _LoopBell:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._thread = loop, threading.get_ident()
        self._is_rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            is_here = threading.get_ident() == self._thread and not self._loop.is_closed()
            self._wake() if is_here else _call_soon(self._loop, self._wake)

    def clear(self) -> None:
        self._is_rung = False

    async def wait(self, seconds: float) -> None:
        if not self._is_rung:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(seconds, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _Uncancellable(asyncio.Future[Any]):
    """For a write, which cannot be called back: its task is cancelled once it has landed."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class _AsyncParts:
    def __init__(self, parts: Any) -> None:
        self.parts = aiter(parts)

    async def next(self) -> Any:
        return await anext(self.parts, None)

    async def close(self) -> None:
        if hasattr(self.parts, "aclose"):
            await self.parts.aclose()


class _Tasks:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()

    def spawn(self, operation: Operation[Any]) -> None:
        task = asyncio.create_task(operation)
        task.add_done_callback(self.ended.put_nowait)
        self.tasks.add(task)

    async def next(self) -> Any:
        task = await self.ended.get()
        self.tasks.remove(task)
        return task.result()

    async def abort(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)


class _GroupCommit:
    """Lets runs share one write to a store, and so one sync.

    While one batch is being written, the commits that arrive wait to form the next. The writer
    thread needs nothing from any loop, so a loop that closes holds up nobody.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A store has an entry here, under its id, for as long as it has a writer.
        self._waiting: dict[int, list[tuple[Commit, asyncio.Future[Any]]]] = {}

    def submit(self, store: Store, commit: Commit, done: asyncio.Future[Any]) -> None:
        """Append `commit`, then settle `done` on its own loop."""
        with self._lock:
            needs_writer = id(store) not in self._waiting
            self._waiting.setdefault(id(store), []).append((commit, done))
        if needs_writer:
            in_thread_or_here(self._write_all, store)

    def _write_all(self, store: Store) -> None:
        while True:
            with self._lock:
                waiting = self._waiting.pop(id(store))
                if not waiting:
                    return
                batch, self._waiting[id(store)] = waiting[:_MAX_BATCH], waiting[_MAX_BATCH:]
            by_loop: dict[asyncio.AbstractEventLoop, list[_Settlement]] = {}
            outcomes = _write(store, [commit for commit, _ in batch])
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                by_loop.setdefault(done.get_loop(), []).append((done, outcome))
            for loop, settled in by_loop.items():
                _call_soon(loop, partial(_settle, settled))


_group_commit = PerProcess(_GroupCommit)


def _write(store: Store, commits: list[Commit]) -> Sequence[_Written]:
    if len(commits) == 1:
        return [_outcome_of(store.append, commits[0])]
    if append_many := getattr(store, "append_many", None):
        outcomes: Any = _outcome_of(append_many, commits)
        if isinstance(outcomes, Sequence) and len(outcomes) == len(commits):
            return outcomes
        # An append is safe to repeat, so each is tried alone unless the store is down.
        if isinstance(outcomes, StoreError):
            return [StoreError(outcomes.message) for _ in commits]
    writes = [in_thread_or_here(_outcome_of, store.append, each) for each in commits]
    return [write.result() for write in writes]


def _outcome_of(append: Callable[[Any], Any], argument: Any) -> _Written:
    try:
        return on_store(append, argument)  # type: ignore[no-any-return]
    except BaseException as error:
        return error


def _settle(settled: Sequence[_Settlement]) -> None:
    for done, outcome in settled:
        if isinstance(outcome, BaseException):
            done.set_exception(outcome)
        else:
            done.set_result(outcome)
