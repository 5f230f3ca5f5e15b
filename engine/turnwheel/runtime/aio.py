"""The `IO` of the async driver. Nothing here blocks the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import Any, TypeVar

from turnwheel.errors import AgentError, StoreError
from turnwheel.records.model import ModelClient, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent
from turnwheel.records.storage import Commit, Signal, Store
from turnwheel.runtime.io import Group, Operation, Parts, SyncParts, call_user, on_store, timed_out
from turnwheel.runtime.threads import in_thread, on_loop

T = TypeVar("T")
_Waiting = tuple[Commit, "asyncio.Future[Sequence[Signal]]"]
_MAX_BATCH = 256

# Commits that wait, by loop and store, while an earlier batch is being written.
_queued: dict[tuple[int, int], list[_Waiting]] = {}
# By run id. The loop closes a dropped async generator only some turns later.
dropped_streams: dict[str, asyncio.Task[Any]] = {}


class AsyncIO:
    """Waits on the running event loop. `publish` feeds a stream."""

    def __init__(self, publish: Callable[[AgentEvent], Awaitable[None]] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self._publish = publish

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]:
        if not getattr(store, "blocking", True):
            return on_store(store.append, commit)
        key = (id(self.loop), id(store))
        done: asyncio.Future[Sequence[Signal]] = _Uncancellable(loop=self.loop)
        if key in _queued:
            _queued[key].append((commit, done))
        else:
            _queued[key] = []
            self._write(key, store, [(commit, done)])
        return await done

    def _write(self, key: tuple[int, int], store: Store, batch: list[_Waiting]) -> None:
        def write() -> None:
            outcomes = _append_all(store, [commit for commit, _ in batch])
            try:
                self.loop.call_soon_threadsafe(settle, outcomes)
            except RuntimeError:  # the loop was closed under its runs
                del _queued[key]

        def settle(outcomes: Sequence[Sequence[Signal] | BaseException]) -> None:
            if waiting := _queued[key][:_MAX_BATCH]:
                del _queued[key][:_MAX_BATCH]
                self._write(key, store, waiting)
            else:
                del _queued[key]
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, BaseException):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)

        in_thread(write)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(in_thread(call_user, function, args), loop=self.loop)

    async def insist(self, function: Callable[[], None]) -> None:
        done = _Uncancellable(loop=self.loop)
        work = asyncio.wrap_future(in_thread(function), loop=self.loop)
        work.add_done_callback(done.set_result)
        (await done).result()

    async def execute(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        is_async: bool,
        timeout: float | None,
    ) -> Any:
        if timeout is None:
            try:
                value = function(*args) if is_async else await self.offload(function, *args)
                return await value if isawaitable(value) else value
            except asyncio.CancelledError as error:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
                raise RuntimeError("Something that the tool awaited was cancelled") from error
        # Not asyncio.timeout: that waits on a tool that swallows its cancellation.
        task = self.loop.create_task(self.execute(function, args, is_async, None))
        try:
            if not (await asyncio.wait([task], timeout=timeout))[0]:
                raise timed_out(timeout)
            return task.result()
        finally:
            task.cancel()

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse:
        if not getattr(client, "blocking", True):
            await asyncio.sleep(0)  # with an instant client and store, nothing else would yield
        if agenerate := getattr(client, "agenerate", None):
            return await agenerate(request)  # type: ignore[no-any-return]
        return await self.offload(client.generate, request)

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        if hasattr(client, "astream"):
            return _AsyncParts(client.astream(request))
        return SyncParts(self, client.stream(request)) if hasattr(client, "stream") else None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def publish(self, event: AgentEvent) -> None:
        assert self._publish
        await self._publish(event)

    async def after_streams(self, run_id: str) -> None:
        if (task := dropped_streams.get(run_id)) and task.get_loop() is self.loop:
            await asyncio.wait([task])

    def wait(self, awaitable: Awaitable[T]) -> T:
        return on_loop(awaitable, self.loop).result()

    def group(self) -> Group[Any]:
        return _Tasks()


class _Uncancellable(asyncio.Future[Any]):
    """For a write, which cannot be called back: its task is cancelled once it has landed."""

    def cancel(self, msg: Any = None) -> bool:
        return False


def _append_all(store: Any, commits: list[Commit]) -> Sequence[Sequence[Signal] | BaseException]:
    if len(commits) > 1 and hasattr(store, "append_many"):
        try:
            return on_store(store.append_many, commits)  # type: ignore[no-any-return]
        except AgentError as error:
            return [StoreError(error.message) for _ in commits]
    if len(commits) > 1:
        writes = [in_thread(on_store, store.append, commit) for commit in commits]
        return [write.exception() or write.result() for write in writes]
    try:
        return [on_store(store.append, commits[0])]
    except BaseException as error:
        return [error]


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
