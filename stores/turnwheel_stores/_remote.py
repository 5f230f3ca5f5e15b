"""What the stores on a network share: retries, errors that hold no password, and listening."""

from __future__ import annotations

import logging
import random
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from importlib.resources import files
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import urlsplit

import msgspec

from turnwheel import AgentError, Commit, ConfigError, StoreError, after_fork, scrub
from turnwheel_stores import _rules

RETRY_SECONDS = 30.0
# A listener looks this often for what was closed or unsubscribed, and reconnects this often.
_POLL_SECONDS = 0.2
# A caller waits this long for a listener while the server does not answer.
_WAIT_SECONDS = 5.0

_log = logging.getLogger("turnwheel")

to_json = msgspec.json.Encoder(enc_hook=dict).encode  # Labels may be any mapping.


class _Closable(Protocol):
    def close(self) -> None: ...


Receive = Callable[[bytes], None]
Resource = TypeVar("Resource", bound=_Closable)
Result = TypeVar("Result")


def script(name: str) -> bytes:
    """Code that runs on the server."""
    return files(__package__).joinpath("scripts", name).read_bytes()


class PerProcess(Generic[Resource]):
    """Makes a resource on first use in each process. A forked child leaves its parent's alone."""

    def __init__(self, make: Callable[[], Resource]) -> None:
        self._make, self._key = make, object()
        weakref.finalize(self, _close, self._key)

    def get(self) -> Resource:
        resource: Resource = _own.get(self._key) or _own.setdefault(self._key, self._make())
        return resource

    def close(self) -> None:
        _close(self._key)


_own: dict[object, Any] = {}
_inherited: list[object] = []  # Collecting these could close connections that the parent uses.


def _close(key: object) -> None:
    if resource := _own.pop(key, None):
        resource.close()


def _disown() -> None:
    _inherited.extend(_own.values())
    _own.clear()


after_fork(_disown)


class Server:
    """Calls one server.

    `errors` are its driver's. Among them, `transient` picks those worth a retry, and `bad_values`
    are those that the data can cause.
    """

    def __init__(
        self,
        url: str,
        errors: type[Exception],
        transient: Callable[[Exception], bool],
        bad_values: tuple[type[Exception], ...],
        retry_seconds: float,
    ) -> None:
        self.name = without_secrets(url)
        self._errors = errors, UnicodeError
        self._transient = transient
        self._bad_values = *bad_values, UnicodeError
        self._retry_seconds = retry_seconds

    def call(self, work: Callable[[], Result], *, retry: bool = True) -> Result:
        """Do `work`, which must be safe to repeat: a failed try may have been committed."""
        deadline, cause, pause = None, None, 0.005
        while True:
            try:
                return work()
            except self._errors as error:
                if not (retry and self._transient(error)):
                    kind = _rules.Unstorable if isinstance(error, self._bad_values) else StoreError
                    raise kind(f"{self.name} failed: {_first_line(error)}") from error
                cause = cause or _first_line(error)
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() >= deadline:
                    raise StoreError(
                        f"{self.name} was out of reach for {self._retry_seconds:g} seconds: {cause}"
                    ) from error
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 0.5)


def refusal(commit: Commit, length: int) -> AgentError:
    """The error for an append that a server refused, where a length of 0 means no such run."""
    return _rules.conflict(commit, length) if length else _rules.not_found(commit.run_id)


def lease_refusal(run_id: str, length: int) -> AgentError:
    """The same for a renewal."""
    return _rules.lease_lost(run_id) if length else _rules.not_found(run_id)


def bad_url() -> ConfigError:
    """Says nothing of the URL itself, since any part of a malformed one may be its password."""
    return ConfigError(
        "The store URL is malformed. Write SCHEME://USER:PASSWORD@HOST:PORT/DATABASE, check the"
        " names of its options, and percent-encode any of @ / ? # % [ ] in the password."
    )


def without_secrets(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url() from None
    # A driver would take part of such a password for the host, and print it.
    if url.count("@") != int("@" in parts.netloc):
        raise bad_url()
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _first_line(error: Exception) -> str:
    """Later lines can quote a run's data."""
    return scrub(str(error).partition("\n")[0] or type(error).__name__)


class Link(Protocol):
    """A connection that listens. Only the listener's thread uses it."""

    def listen(self, channels: Collection[str]) -> None:
        """Return once the server has confirmed them."""

    def unlisten(self, channels: Collection[str]) -> None: ...

    def receive(self, timeout: float) -> Iterable[tuple[str, bytes]]:
        """The next few messages with their channels, or none after `timeout` seconds."""

    def close(self) -> None: ...


class Listener:
    """Sends messages, and delivers them until it is closed. Either is lost with the connection.

    `errors` are the driver's. Among them, `refusal` means that this user may not use channels.
    """

    def __init__(
        self,
        connect: Callable[[], Link],
        send: Callable[[str, bytes], None],
        errors: type[Exception],
        refusal: type[Exception],
    ) -> None:
        self.is_refused = False
        self._connect, self._send = connect, send
        self._errors, self._refusal = errors, refusal
        self._wake_channel = f"turnwheel:{secrets.token_hex(16)}"
        self._changed = threading.Condition()
        self._receivers: dict[str, dict[object, Receive]] = {}
        self._active: set[str] = set()  # The server has confirmed these channels.
        self._pending: set[str] = set()  # These channels may need to be added or dropped.
        self._failures = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def publish(self, channel: str, data: bytes) -> None:
        try:
            self._send(channel, data)
        except self._refusal as error:
            self._give_up(error)
        except self._errors as error:
            _log.debug("A notification was lost to %s.", type(error).__name__)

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
                self.publish(self._wake_channel, b"")
            with self._changed:
                self._changed.wait_for(
                    lambda: (
                        channel in self._active or self.is_refused or self._failures > failures + 1
                    ),
                    _WAIT_SECONDS,
                )
        return unsubscribe

    def close(self) -> None:
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_WAIT_SECONDS)

    def _run(self) -> None:
        while not (self._closed.is_set() or self.is_refused):
            try:
                with closing(self._connect()) as link:
                    self._serve(link)
            except self._refusal as error:
                self._give_up(error)
                self._announce_gap()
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
        if self._failures:
            self._update(link)
            self._announce_gap()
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

    def _give_up(self, error: Exception) -> None:
        with self._changed:
            is_news, self.is_refused = not self.is_refused, True
        if is_news:
            _log.warning(
                "The store's user may not use the channels named turnwheel:*, so this process polls"
                " for news and streams no text to or from others: %s",
                _first_line(error),
            )

    def _announce_gap(self) -> None:
        """An empty message tells each subscriber that it may have missed some."""
        with self._changed:
            channels = [*self._receivers]
        for channel in channels:
            self._deliver(channel, b"")

    def _deliver(self, channel: str, data: bytes) -> None:
        with self._changed:
            receivers = list(self._receivers.get(channel, {}).values())
        for receive in receivers:
            try:
                receive(data)
            except Exception as error:  # One subscriber's fault must not affect the others.
                _log.warning("A subscriber to the store raised %s.", type(error).__name__)
