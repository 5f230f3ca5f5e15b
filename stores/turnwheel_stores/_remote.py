"""What the stores on a network share: retries, and errors that hold no password."""

import os
import random
import time
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from urllib.parse import urlsplit

import msgspec

from turnwheel import AgentError, Commit, ConfigError, StoreError, scrub
from turnwheel_stores import _rules

RETRY_SECONDS = 30.0

Result = TypeVar("Result")

to_json = msgspec.json.Encoder(enc_hook=dict).encode  # Labels may be any mapping.


class _Closable(Protocol):
    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=_Closable)


class PerProcess(Generic[Resource]):
    """Makes a resource on first use in each process. A forked child leaves its parent's alone."""

    def __init__(self, make: Callable[[], Resource]) -> None:
        self._make = make
        self._by_process: dict[int, Resource] = {}
        weakref.finalize(self, _close_own, self._by_process)

    def get(self) -> Resource:
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, self._make())

    def close(self) -> None:
        _close_own(self._by_process)


def _close_own(by_process: dict[int, Resource]) -> None:
    if own := by_process.pop(os.getpid(), None):
        own.close()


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
        self.name = _without_secrets(url)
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

    def check_format(self, found: int, known: int) -> None:
        """Refuse a store that is newer than this code, or that is not there (format 0)."""
        if found == 0:
            raise StoreError(f"There is no store at {self.name}. Check the URL, or start a run.")
        if found > known:
            raise StoreError(
                f"{self.name} has the newer format {found}, and this version of Turnwheel reads"
                f" up to {known}. Upgrade Turnwheel."
            )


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


def _without_secrets(url: str) -> str:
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
