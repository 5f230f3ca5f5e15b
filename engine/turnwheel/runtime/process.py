"""What belongs to the process: its clock, its worker threads, and what a fork resets."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any, Generic, TypeVar

Clock = Callable[[], int]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def steady(clock: Clock) -> Clock:
    """A clock for one drive. It starts at the time of day, and does not jump when that is set."""
    if clock is not now_ms:
        return clock
    offset = time.time_ns() - time.monotonic_ns()
    return lambda: (offset + time.monotonic_ns()) // 1_000_000


def random_id() -> str:
    return os.urandom(12).hex()


T = TypeVar("T")
_IDLE_SECONDS = 30


def after_fork(
    reset: Callable[[], object],
    *,
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
) -> None:
    """Call `reset` in the child of each fork, where threads and connections must start afresh.

    The parent calls `before` and `in_parent` on either side of the fork.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=reset)


class PerProcess(Generic[T]):
    """One object for the process, made when it is first needed.

    Its locks and queues are thus made after gevent has patched them, even in a preloaded app.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[None, T] = {}
        after_fork(self._made.clear)

    def __call__(self) -> T:
        # Two threads may both make one, so making one must start nothing.
        return self._made[None] if self._made else self._made.setdefault(None, self._make())


def start_thread(name: str, work: Callable[[], object]) -> None:
    threading.Thread(target=work, name=f"turnwheel-{name}", daemon=True).start()


class _Pool:
    """Reuses idle threads and never queues: a call that is marked as started must start."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        if not self.idle.acquire(blocking=False):
            start_thread("worker", self._work)
        self.jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self.jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self.idle.acquire(blocking=False):
                    return


_pool = PerProcess(_Pool)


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
        pool.idle.release()  # This comes first, so that the caller's next job reuses the thread.
        settle(outcome)

    pool.submit(job)
    return future


def in_thread_or_here(function: Callable[..., T], *args: Any) -> Future[T]:
    """As `in_thread`, for work that must be done even when the process can start no thread."""
    try:
        return in_thread(function, *args)
    except RuntimeError:
        future: Future[T] = Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


# For each thread that runs a background loop, this holds what sends new work elsewhere.
loop_threads: dict[int, Callable[[], AbstractContextManager[None]]] = {}
after_fork(loop_threads.clear)


def stepping_aside() -> AbstractContextManager[None]:
    """Wraps a blocking call, which an async tool may make from the thread of a background loop."""
    return loop_threads.get(threading.get_ident(), nullcontext)()


def on_user_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Start an async tool or hook for the sync driver. Only this loads asyncio."""
    from turnwheel.runtime.loops import user_loops

    return user_loops().begin(awaitable)
