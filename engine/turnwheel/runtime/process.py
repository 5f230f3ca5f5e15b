"""What belongs to the process: its clock, its worker threads and its background event loops."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from os import urandom
from typing import TYPE_CHECKING, Any, Generic, TypeVar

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
    return urandom(12).hex()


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


if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
_HELD_UP_SECONDS = 5


class Loops:
    """Everything runs on the first loop, so that connections outlive a call.

    An async tool may itself drive a run with the blocking API. That holds up its loop, so the
    next loop stands in until it returns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loops: list[AbstractEventLoop] = []
        self._by_thread: dict[int, AbstractEventLoop] = {}
        self._blocked: list[AbstractEventLoop] = []

    def run(self, awaitable: Awaitable[T]) -> Future[T]:
        return self._submit(awaitable)[1]

    def begin(self, awaitable: Awaitable[T]) -> Future[T]:
        """As `run`, but wait until it has begun, and pass over a loop that stays held up.

        What holds that loop up may be waiting for this very thread.
        """

        async def claim(turn: Future[None]) -> Any:
            if turn.set_running_or_notify_cancel():
                turn.set_result(None)
                return await awaitable
            return None

        while True:
            turn = Future[None]()
            loop, outcome = self._submit(claim(turn))
            try:
                wait([turn], _HELD_UP_SECONDS)
            except BaseException:
                outcome.cancel()
                raise
            if not turn.cancel():
                return outcome
            with self._lock:
                self._blocked.append(loop)
            loop.call_soon_threadsafe(self._unblock, loop)

    def _submit(self, awaitable: Awaitable[T]) -> tuple[AbstractEventLoop, Future[T]]:
        import asyncio

        async def finish() -> T:
            return await awaitable

        with self._lock:
            free = (loop for loop in self._loops if loop not in self._blocked)
            loop = next(free, None) or self._start(asyncio.new_event_loop())
            return loop, asyncio.run_coroutine_threadsafe(finish(), loop)

    def _unblock(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            self._blocked.remove(loop)

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Send new work elsewhere, if the calling thread is one of the loops'."""
        loop = self._by_thread.get(threading.get_ident())
        if loop is None:
            yield
            return
        with self._lock:
            self._blocked.append(loop)
        try:
            yield
        finally:
            self._unblock(loop)

    def _start(self, loop: AbstractEventLoop) -> AbstractEventLoop:
        def serve() -> None:
            self._by_thread[threading.get_ident()] = loop
            if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("_thread"):
                _hide_from_other_greenlets(loop)
            while True:
                # asyncio stops a loop for these. The task that raised one still reports it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        start_thread("loop", serve)
        self._loops.append(loop)
        return loop


def _hide_from_other_greenlets(loop: AbstractEventLoop) -> None:
    """gevent's threads share one real thread, in which asyncio allows only one running loop.

    So `loop` and its task stop counting as running whenever they give way to gevent.
    """
    from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop, current_task

    hub, greenlet = sys.modules["gevent"].get_hub(), sys.modules["greenlet"]
    suspended = task = None

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal suspended, task
        origin, target = greenlets
        if target is suspended:
            suspended = None
            _set_running_loop(loop)
            if task:
                _enter_task(loop, task)
        elif target is hub and _get_running_loop() is loop:
            suspended, task = origin, current_task(loop)
            if task:
                _leave_task(loop, task)
            _set_running_loop(None)
        if earlier_tracer:
            earlier_tracer(event, greenlets)

    earlier_tracer = greenlet.settrace(on_switch)


user_loops = PerProcess(Loops)
_own_loops = PerProcess(Loops)


def on_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Run Turnwheel's own async code, always on one loop, which no tool can hold up."""
    return _own_loops().run(awaitable)
