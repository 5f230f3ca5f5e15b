"""What the stores on a network share: retries, errors that hold no password, and listening."""

from __future__ import annotations

import logging
import random
import secrets
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from functools import partial
from importlib.resources import files
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

import msgspec

from turnwheel import Commit, ConfigError, Signal, StoreError, after_fork, scrub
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


class Driver(NamedTuple):
    """A client library's errors, and the kinds among them."""

    error: type[Exception]
    bad_values: tuple[type[Exception], ...]  # The data can cause these.
    refusal: type[Exception]  # This user may not use channels.
    is_transient: Callable[[Exception], bool]


class ServerStore(ABC, Generic[Resource]):
    """The part of a store on a server that no database changes. A `Resource` holds connections."""

    _driver: ClassVar[Driver]

    def __init__(
        self,
        url: str,
        retry_seconds: float,
        shared: Callable[[], Resource],
        reserved: Callable[[], Resource],
        link: Callable[[], Link],
        send: Callable[[Resource, str, bytes], object],
    ) -> None:
        self._name, self._retry_seconds = without_secrets(url), retry_seconds
        self._format, self._can_listen = 0, True
        pool = self._shared = PerProcess(shared)
        self._reserved = PerProcess(reserved)  # With these, a busy pool cannot cost a lease.
        self._listener = PerProcess(
            partial(Listener, link, lambda *message: send(pool.get(), *message), self._driver)
        )

    @property
    def notifies(self) -> bool:
        return self._can_listen and not self._listener.get().is_refused

    @property
    def indexes_questions(self) -> bool:
        return self._format == _rules.FORMAT

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        """Append to several runs in one round trip. Each gets its signals or its refusal."""
        self._require_current_format()
        return _rules.send_batch(self._append_many, commits)

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        self._require_current_format()
        return _rules.send_batch(self._renew_many, leases)

    def publish(self, topic: str, data: bytes) -> None:
        """Send `data` to the topic's subscribers. If the server is out of reach, it is dropped."""
        self._listener.get().publish(self._channel(topic), data)

    def subscribe(self, topic: str, receive: Receive) -> Callable[[], None]:
        """Call `receive` on the listening thread, until the returned function is called."""
        if not self.notifies:
            return lambda: None
        return self._listener.get().subscribe(self._channel(topic), receive)

    def close(self) -> None:
        for resource in (self._listener, self._shared, self._reserved):
            resource.close()

    @abstractmethod
    def _set_up(self, create: bool) -> None:
        """Learn the store's format. Unless `create` is set, an old store is left as it is."""

    @abstractmethod
    def _append_many(self, commits: Sequence[Commit]) -> Sequence[_rules.Outcome]: ...

    @abstractmethod
    def _renew_many(self, leases: Sequence[_rules.Lease]) -> Sequence[_rules.Outcome]: ...

    @abstractmethod
    def _channel(self, topic: str) -> str: ...

    def _require_current_format(self) -> None:
        if self._format < _rules.FORMAT:
            self._retry(partial(self._set_up, create=True))

    def _retry(self, work: Callable[[], Result], *, once: bool = False) -> Result:
        """Do `work`, which must be safe to repeat: a failed try may have been committed."""
        deadline, cause, pause = None, None, 0.005
        while True:
            try:
                return work()
            except (self._driver.error, UnicodeError) as error:
                if once or not self._driver.is_transient(error):
                    is_bad_value = isinstance(error, (*self._driver.bad_values, UnicodeError))
                    kind = _rules.Unstorable if is_bad_value else StoreError
                    raise kind(f"{self._name} failed: {_first_line(error)}") from error
                cause = cause or _first_line(error)
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() >= deadline:
                    raise StoreError(
                        f"{self._name} was out of reach for {self._retry_seconds:g} seconds:"
                        f" {cause}"
                    ) from error
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 0.5)


def outcome(reply: Sequence[Any], run_id: str, commit: Commit | None = None) -> _rules.Outcome:
    """What a server replied to `commit`, or to a renewal. A length of 0 means no such run."""
    is_accepted, length, numbers, data = reply
    if is_accepted:
        return tuple(map(Signal, numbers, data))
    if not length:
        return _rules.not_found(run_id)
    return _rules.conflict(commit, length) if commit else _rules.lease_lost(run_id)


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
    """Sends messages, and delivers them until it is closed. Either is lost with the connection."""

    def __init__(
        self, connect: Callable[[], Link], send: Callable[[str, bytes], object], driver: Driver
    ) -> None:
        self.is_refused = False
        self._connect, self._send, self._driver = connect, send, driver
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
        except self._driver.refusal as error:
            self._give_up(error)
        except self._driver.error as error:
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
            except self._driver.refusal as error:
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
        for channel in list(self._receivers):
            self._deliver(channel, b"")

    def _deliver(self, channel: str, data: bytes) -> None:
        with self._changed:
            receivers = list(self._receivers.get(channel, {}).values())
        for receive in receivers:
            try:
                receive(data)
            except Exception as error:  # One subscriber's fault must not affect the others.
                _log.warning("A subscriber to the store raised %s.", type(error).__name__)
