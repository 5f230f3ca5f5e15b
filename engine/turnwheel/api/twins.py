"""Makes the sync and the async method or stream from one operation."""

from __future__ import annotations

import gc
import inspect
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

from turnwheel.api.inputs import check_keywords
from turnwheel.errors import AgentError
from turnwheel.records.runs import AgentEvent
from turnwheel.runtime.io import BLOCKING, IO, BlockingIO, Consumer, Operation, finish
from turnwheel.runtime.process import stepping_aside

Owner = TypeVar("Owner")
P = ParamSpec("P")
T = TypeVar("T")
_DEFAULTS: dict[str, object] = {
    "accept": False,
    "from_user": False,
    "grace_seconds": 25,
    "concurrency": 10,
    "retry_failed": False,
} | dict.fromkeys(("approvals", "rejections", "tool_outputs", "live_tools"), ())


def blocking(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], T]:
    name, known = operation.__name__.lstrip("_"), keywords_of(operation)

    def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        check_keywords(name, kwargs, known)
        with stepping_aside():
            return finish(operation(self, BLOCKING, *args, **kwargs))

    return _named(name, operation, method)


def awaitable(
    operation: Callable[Concatenate[Owner, IO, P], Operation[T]],
) -> Callable[Concatenate[Owner, P], Operation[T]]:
    name, known = "a" + operation.__name__.lstrip("_"), keywords_of(operation)

    async def method(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        from turnwheel.runtime.aio import AsyncIO

        check_keywords(name, kwargs, known)
        return await operation(self, AsyncIO(), *args, **kwargs)

    return _named(name, operation, method)


def keywords_of(operation: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """An operation's parameters after its `IO`, with those of its `**options` spelled out."""
    found = {}
    for each in list(inspect.signature(operation).parameters.values())[2:]:
        if each.kind is not each.VAR_KEYWORD:
            found[each.name] = each
            continue
        (options,) = get_args(each.annotation)
        for name, annotation in options.__annotations__.items():
            default = _DEFAULTS.get(name)
            found[name] = inspect.Parameter(
                name, each.KEYWORD_ONLY, default=default, annotation=annotation
            )
    return found


def _named(name: str, operation: Callable[..., Any], method: T) -> T:
    """Give `method` the operation's docstring and signature. Python's own errors use the name."""
    operation.__qualname__ = operation.__qualname__.replace("._", ".")
    wrapper: Any = wraps(operation)(method)  # type: ignore[arg-type]
    signature = inspect.signature(operation)
    parameters = [signature.parameters["self"], *keywords_of(operation).values()]
    wrapper.__signature__, wrapper.__name__ = signature.replace(parameters=parameters), name
    return method


_collecting_threads: set[int] = set()


def _note_collection(phase: str, info: dict[str, Any]) -> None:
    note = _collecting_threads.add if phase == "start" else _collecting_threads.discard
    note(threading.get_ident())


def sync_stream(
    start: Callable[[IO], Operation[T]], consumer: Consumer
) -> Generator[AgentEvent | T, None, None]:
    """The operation runs only while the consumer waits for its next event."""
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
    operation, context = start(BlockingIO(consumer)), copy_context()

    while True:
        try:
            with stepping_aside():
                event = context.run(operation.send, None)
        except StopIteration as end:
            result = end.value
            break
        try:
            while consumer.backlog:
                yield consumer.backlog.pop(0)
            yield event
        except BaseException:
            consumer.has_left = True
            # The collector may have closed parts of the operation already. The driver then has
            # another thread make the last commit.
            if threading.get_ident() in _collecting_threads:
                operation.close()
            else:
                with suppress(AgentError):  # It is saved with the run, and nobody is left to tell.
                    context.run(finish, operation)
            raise
    yield result


def async_stream(
    start: Callable[[IO], Operation[T]], consumer: Consumer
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
        task = asyncio.create_task(start(AsyncIO(consumer, publish)))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                running[event.run_id] = task
                try:
                    yield event
                finally:
                    queue.task_done()
        except BaseException as error:
            consumer.has_left = True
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
