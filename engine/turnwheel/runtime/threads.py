"""The process's worker threads. They are daemons, so a hung tool cannot block exit."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 30


def after_fork(reset: Callable[[], object]) -> None:
    """Threads do not survive a fork, so whatever counts on them starts afresh in the child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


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
        return self._made.get(None) or self._made.setdefault(None, self._make())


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
