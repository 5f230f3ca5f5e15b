"""Lets one thread hang up on a sync request that another thread is waiting on."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

_sending: ContextVar[Line | None] = ContextVar("turnwheel_line", default=None)


class Line:
    """The socket of one HTTP/1.1 request, for as long as that request has it to itself."""

    def __init__(self) -> None:
        self.is_hung_up = False
        self._lock = threading.Lock()
        self._network: Any = None

    def hang_up(self) -> None:
        self.is_hung_up = True
        with self._lock, suppress(OSError):
            if self._network and (used := self._network.get_extra_info("socket")):
                # Closing a socket does not end it while a thread is waiting to read from it. An
                # SSL socket's own shutdown would take its encryption away from under that thread.
                socket.socket.shutdown(used, socket.SHUT_RDWR)

    def use(self, network: Any) -> None:
        with self._lock:
            self._network = network
        if self.is_hung_up:
            self.hang_up()

    def trace(self, step: str, info: dict[str, Any]) -> None:
        """Follow the request, as its `trace` extension."""
        if step.endswith(("connect_tcp.complete", "start_tls.complete")):
            _report_writes(info["return_value"])
        elif step == "http11.send_request_headers.started":
            _sending.set(self)
        elif step.startswith("http11.send_request_headers."):
            _sending.set(None)
        elif step == "http11.response_closed.started":
            self.use(None)  # The connection may go on to serve another request.


def _report_writes(network: Any) -> None:
    """httpx does not say which kept connection it picked for a request until the server answers."""
    write = network.write

    def reporting(*args: Any, **options: Any) -> None:
        if line := _sending.get():
            line.use(network)
        write(*args, **options)

    network.write = reporting
