"""One thread and one connection for all of a process's subscriptions to a server."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from typing import Protocol

Receive = Callable[[bytes], None]

# The thread looks this often for what was closed or unsubscribed, and reconnects this often.
_POLL_SECONDS = 0.2
# A caller waits this long for the thread while the server does not answer.
_WAIT_SECONDS = 5.0

_log = logging.getLogger("turnwheel")


class Link(Protocol):
    """A connection that listens. Only the listener's thread uses it."""

    def listen(self, channels: Collection[str]) -> None:
        """Return once the server has confirmed them."""

    def unlisten(self, channels: Collection[str]) -> None: ...

    def receive(self, timeout: float) -> Iterable[tuple[str, bytes]]:
        """The next few messages with their channels, or none after `timeout` seconds."""

    def close(self) -> None: ...


class Listener:
    """Delivers messages until it is closed. What is sent while it reconnects is lost.

    `send(channel, data)` publishes from any thread. It is how a subscriber wakes the listener.
    """

    def __init__(self, connect: Callable[[], Link], send: Callable[[str, bytes], None]) -> None:
        self._connect, self._send = connect, send
        self._wake_channel = f"turnwheel:{secrets.token_hex(16)}"
        self._changed = threading.Condition()
        self._receivers: dict[str, dict[object, Receive]] = {}
        self._active: set[str] = set()  # The server has confirmed these channels.
        self._pending: set[str] = set()  # These channels may need to be added or dropped.
        self._failures = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def subscribe(self, channel: str, receive: Receive) -> Callable[[], None]:
        key = object()

        def unsubscribe() -> None:
            with self._changed:
                if self._receivers.get(channel, {}).pop(key, None) is None:
                    return
                if not self._receivers[channel]:
                    del self._receivers[channel]
                    self._pending.add(channel)

        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="turnwheel-listen", daemon=True)
                thread.start()
                self._thread = thread
            self._receivers.setdefault(channel, {})[key] = receive
            if channel in self._active:
                return unsubscribe
            self._pending.add(channel)
            failures, connected = self._failures, self._wake_channel in self._active
        if threading.current_thread() is not self._thread:
            if connected:
                self._send(self._wake_channel, b"")
            with self._changed:
                self._changed.wait_for(
                    lambda: channel in self._active or self._failures > failures + 1, _WAIT_SECONDS
                )
        return unsubscribe

    def close(self) -> None:
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_WAIT_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                with closing(self._connect()) as link:
                    self._serve(link)
            except Exception as error:
                _log.debug("The store's listener will reconnect after %s.", type(error).__name__)
            with self._changed:
                self._active.clear()
                self._failures += 1
                self._changed.notify_all()
            self._closed.wait(_POLL_SECONDS)

    def _serve(self, link: Link) -> None:
        link.listen([self._wake_channel])
        with self._changed:
            self._active, self._pending = {self._wake_channel}, set(self._receivers)
        while not self._closed.is_set():
            self._update(link)
            for channel, data in link.receive(_POLL_SECONDS):
                self._deliver(channel, data)

    def _update(self, link: Link) -> None:
        """Make the server's channels match the subscriptions."""
        with self._changed:
            pending, self._pending = self._pending, set()
            wanted = {channel for channel in pending if channel in self._receivers}
            added, dropped = wanted - self._active, (pending - wanted) & self._active
            self._active -= dropped
        if dropped:
            link.unlisten(dropped)
        if added:
            link.listen(added)
            with self._changed:
                self._active |= added
                self._changed.notify_all()

    def _deliver(self, channel: str, data: bytes) -> None:
        with self._changed:
            receivers = list(self._receivers.get(channel, {}).values())
        for receive in receivers:
            try:
                receive(data)
            except Exception as error:  # One subscriber's fault must not affect the others.
                _log.warning("A subscriber to the store raised %s.", type(error).__name__)
