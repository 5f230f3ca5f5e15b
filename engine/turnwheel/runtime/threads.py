"""The process's background threads. They are daemons, so a hung tool cannot block exit."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_IDLE_SECONDS = 30


class _Pool:
    """Reuses idle threads and never queues: a call that is marked as started must start."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        if not self.idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="turnwheel-worker", daemon=True).start()
        self.jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self.jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self.idle.acquire(blocking=False):
                    return


_pool = cache(_Pool)


def in_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Start `function` at once in another thread, with the caller's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context, pool = copy_context(), _pool()

    def job() -> None:
        outcome: Any
        settle: Callable[[Any], None]
        try:
            outcome, settle = context.run(function, *args), future.set_result
        except BaseException as error:
            outcome, settle = error, future.set_exception
        pool.idle.release()  # first, so that the caller's next job reuses this thread
        settle(outcome)

    pool.submit(job)
    return future


_starting = threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="turnwheel-loop", daemon=True).start()
    return loop


def on_loop(awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None) -> Future[T]:
    """Run `awaitable` on `loop`. The default is one shared loop, so connections outlive a call."""
    import asyncio

    async def finish() -> T:
        try:
            return await awaitable
        except SystemExit as error:  # it would stop the loop
            raise RuntimeError(f"exit({error.code!r}) was called") from error

    with _starting:
        loop = loop or _loop()
    return asyncio.run_coroutine_threadsafe(finish(), loop)


def after_fork(reset: Callable[[], object]) -> None:
    """Threads do not survive a fork, so whatever counts on them starts afresh in the child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


after_fork(_pool.cache_clear)
after_fork(_loop.cache_clear)
