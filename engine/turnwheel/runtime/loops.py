"""Event loops in background threads, on which the sync driver runs async code."""

import asyncio
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from turnwheel.runtime.process import PerProcess, loop_threads, start_thread

T = TypeVar("T")
_HELD_UP_SECONDS = 5


class Loops:
    """Everything runs on the first loop, so that connections outlive a call.

    An async tool may itself drive a run with the blocking API. That holds up its loop, so the
    next loop stands in until it returns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loops: list[AbstractEventLoop] = []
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
    def _passing_over(self, loop: AbstractEventLoop) -> Iterator[None]:
        with self._lock:
            self._blocked.append(loop)
        try:
            yield
        finally:
            self._unblock(loop)

    def _start(self, loop: AbstractEventLoop) -> AbstractEventLoop:
        def serve() -> None:
            loop_threads[threading.get_ident()] = partial(self._passing_over, loop)
            if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("_thread"):
                from turnwheel.runtime.greenlets import hide_from_other_greenlets

                hide_from_other_greenlets(loop)
            while True:
                # asyncio stops a loop for these. The task that raised one still reports it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        start_thread("loop", serve)
        self._loops.append(loop)
        return loop


user_loops = PerProcess(Loops)
_own_loops = PerProcess(Loops)


def on_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Run Turnwheel's own async code, always on one loop, which no tool can hold up."""
    return _own_loops().run(awaitable)
