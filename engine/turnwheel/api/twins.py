"""Makes the sync and async methods, and the two streams, from one operation."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from turnwheel.errors import AgentError
from turnwheel.records.runs import AgentEvent
from turnwheel.runtime.io import BLOCKING, IO, Operation, finish
from turnwheel.runtime.observers import Audience

Owner = TypeVar("Owner")
P = ParamSpec("P")
T = TypeVar("T")


def blocking(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], T]:
    def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(operation(self, BLOCKING, *args, **kwargs))

    return _like(operation, method, "")


def awaitable(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], Operation[T]]:
    async def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        from turnwheel.runtime.aio import AsyncIO

        return await operation(self, AsyncIO(), *args, **kwargs)

    return _like(operation, method, "a")


def _like(operation: Callable[..., Any], method: T, prefix: str) -> T:
    """Give `method` the operation's docstring, and its signature less the `IO`."""
    wrapper: Any = wraps(operation)(method)  # type: ignore[arg-type]
    signature = inspect.signature(operation)
    owner, _, *parameters = signature.parameters.values()
    wrapper.__signature__ = signature.replace(parameters=[owner, *parameters])
    wrapper.__name__ = prefix + operation.__name__.lstrip("_")
    return method


def sync_stream(
    start: Callable[[IO], Operation[T]], audience: Audience
) -> Generator[AgentEvent | T, None, None]:
    """The operation runs only while the consumer waits for its next event."""
    operation, context = start(BLOCKING), copy_context()
    while True:
        try:
            event = context.run(operation.send, None)
        except StopIteration as end:
            result = end.value
            break
        try:
            yield event
        except BaseException:
            audience.left = True
            with suppress(AgentError):  # it is saved with the run, and nobody is left to tell
                context.run(finish, operation)
            raise
    yield result


def async_stream(
    start: Callable[[IO], Operation[T]], audience: Audience
) -> AsyncGenerator[AgentEvent | T, None]:
    """As `sync_stream`: the operation, a task, waits at each event until the next is asked for."""
    import asyncio

    from turnwheel.runtime.aio import AsyncIO, dropped_streams

    queue: asyncio.Queue[AgentEvent | None] = asyncio.Queue()
    running: dict[str, asyncio.Task[T]] = {}

    async def publish(event: AgentEvent) -> None:
        queue.put_nowait(event)
        await queue.join()

    async def events() -> AsyncGenerator[AgentEvent | T, None]:
        task = asyncio.create_task(start(AsyncIO(publish)))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                running[event.run_id] = task
                try:
                    yield event
                finally:
                    queue.task_done()
        except BaseException as error:
            audience.left = True
            if not isinstance(error, GeneratorExit):
                task.cancel()
            while not queue.empty():
                queue.get_nowait()
                queue.task_done()
            await asyncio.gather(task, return_exceptions=True)
            raise
        finally:
            for run_id in running:
                dropped_streams.pop(run_id, None)
            running.clear()
        yield task.result()

    stream = events()
    weakref.finalize(stream, dropped_streams.update, running)
    return stream
