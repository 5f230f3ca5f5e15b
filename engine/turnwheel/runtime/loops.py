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
            loop = next(free, None) or self._start(asyncio.new_event_loop())
            return asyncio.run_coroutine_threadsafe(finish(), loop)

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
            with self._lock:
                self._blocked.remove(loop)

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

    So `loop` stops counting as running whenever it gives way to gevent, until it is resumed.
    """
    from asyncio import _get_running_loop, _set_running_loop

    hub, greenlet = sys.modules["gevent"].get_hub(), sys.modules["greenlet"]
    suspended = None

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal suspended
        origin, target = greenlets
        if target is suspended:
            suspended = None
            _set_running_loop(loop)
        elif target is hub and _get_running_loop() is loop:
            suspended = origin
            _set_running_loop(None)
        if earlier_tracer:
            earlier_tracer(event, greenlets)

    earlier_tracer = greenlet.settrace(on_switch)


user_loops = PerProcess(Loops)
_own_loops = PerProcess(Loops)


def on_loop(awaitable: Awaitable[T]) -> Future[T]:
    """Run Turnwheel's own async code, always on one loop, which no tool can hold up."""
    return _own_loops().run(awaitable)
