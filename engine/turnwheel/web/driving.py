"""The worker inside a web process."""

from __future__ import annotations

import asyncio
import contextvars
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class BackgroundWorker:
    """Starts with the app's lifespan, or with its first request, since a mounted app has none.

    A server that is told to stop waits for requests alone, and then ends the process. So this
    takes the signal first, and passes it on once the calls in flight have finished.
    """

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._task: asyncio.Task[None] | None = None
        self._handlers: dict[int, Any] = {}
        self._signal: int | None = None
        self.has_stopped = False

    def start(self) -> None:
        if self.has_stopped or (self._task and not self._task.done()):
            return
        # The worker serves everyone, so it must not inherit one request's context variables.
        self._task = asyncio.create_task(self._work(), context=contextvars.Context())
        self._task.add_done_callback(self._pass_signal_on)
        if threading.current_thread() is threading.main_thread() and not self._handlers:
            self._handlers = {n: signal.signal(n, self._take_signal) for n in _STOP_SIGNALS}

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        self.start()
        try:
            yield
        finally:
            if self._task:
                if not self._task.cancelling():
                    self._task.cancel()
                await asyncio.wait([self._task])

    def _take_signal(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait. A second SIGTERM does, as supervisors often send two."""
        assert self._task
        if self._signal is None or number == self._signal == signal.SIGINT:
            self._signal = number
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _pass_signal_on(self, task: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._take_signal:
                signal.signal(number, handler)
        self._handlers = {}
        if self._signal is not None:
            self.has_stopped = True
            signal.raise_signal(self._signal)
