"""Background event loops, on which blocking callers run async code."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from turnwheel.runtime.threads import PerProcess, start_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")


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
        import asyncio

        async def finish() -> T:
            return await awaitable

        with self._lock:
            free = (loop for loop in self._loops if loop not in self._blocked)
            loop = next(free, None) or self._start(_new_loop())
            return asyncio.run_coroutine_threadsafe(finish(), loop)

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Send new work elsewhere, if the calling thread is one of the loops'."""
        loop = self._by_thread.get(threading.get_ident())
        if loop is None:
            yield
            return
        from asyncio import _get_running_loop, _set_running_loop

        running = _get_running_loop()
        with self._lock:
            self._blocked.append(loop)
        _set_running_loop(None)  # Under gevent, the next loop runs in this same real thread.
        try:
            yield
        finally:
            _set_running_loop(running)
            with self._lock:
                self._blocked.remove(loop)

    def _start(self, loop: AbstractEventLoop) -> AbstractEventLoop:
        def serve() -> None:
            self._by_thread[threading.get_ident()] = loop
            while True:
                # asyncio stops a loop for these. The task that raised one still reports it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        start_thread("loop", serve)
        self._loops.append(loop)
        return loop


def _new_loop() -> AbstractEventLoop:
    import asyncio
    import selectors

    if "gevent.monkey" not in sys.modules:
        return asyncio.new_event_loop()

    # gevent's threads share one real thread, in which asyncio allows only one running loop. So
    # each loop counts as running only from the end of one wait to the start of the next.
    class TakingTurns(selectors.DefaultSelector):  # type: ignore[misc,valid-type,unused-ignore]
        displaced: AbstractEventLoop | None = None

        def select(self, timeout: float | None = None) -> Any:
            asyncio._set_running_loop(self.displaced)
            try:
                return super().select(timeout)
            finally:
                self.displaced = asyncio._get_running_loop()
                asyncio._set_running_loop(loop)

    loop = asyncio.SelectorEventLoop(TakingTurns())
    return loop


user_loops = PerProcess(Loops)
_own_loops = PerProcess(Loops)


def on_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Run Turnwheel's own async code, always on one loop, which no tool can hold up."""
    return _own_loops().run(awaitable)
