"""Opens, checks and guards the connection to one SQLite file."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar, TypeVarTuple

from turnwheel import StoreError
from turnwheel_stores._rules import Unstorable
from turnwheel_stores.sqlite.purge import purge

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"Turn")

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_BAD_VALUES = (
    sqlite3.DataError,
    sqlite3.IntegrityError,
    sqlite3.ProgrammingError,
    OverflowError,
    UnicodeError,
)
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "Another process holds its lock. End that, or raise '?timeout=SECONDS'.",
    sqlite3.SQLITE_FULL: "Free some space, then continue the run.",
    sqlite3.SQLITE_READONLY: "Make the file and its folder writable.",
    sqlite3.SQLITE_CANTOPEN: "Check the path, and the permissions of the file and its folder.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
    sqlite3.SQLITE_NOTADB: "Check the path.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
}


class File:
    """One connection, used by one thread at a time and opened again after `close`."""

    def __init__(self, path: Path, *, create: bool, timeout: float) -> None:
        self.path = path
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        # Closing any descriptor drops all of the process's locks on that file, so no other
        # thread may connect between the creation of the file and the closing of that descriptor.
        with _files_lock:
            _files.add(self)
            try:
                if create:
                    _create_privately(path)
            except (OSError, ValueError) as error:
                raise self._failure(error) from error
        with self._lock:
            self._connection = self._connect(create)

    def run(
        self, work: Callable[[sqlite3.Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `work` with the connection. A transaction that it begins ends with it."""
        with self._lock:
            connection = self._connection = self._connection or self._connect(create=False)
            try:
                with connection:
                    return work(connection, *arguments)
            except (sqlite3.Error, OverflowError, UnicodeError) as error:
                raise self._failure(error) from error

    def purge(self) -> bool:
        """Wipe what was deleted, on connections of its own so that other threads can go on."""
        with _purge_lock:
            try:
                connect = partial(self._connect, create=False)
                return purge(self.path, connect, self._lock, self._timeout)
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _connect(self, create: bool) -> sqlite3.Connection:
        try:
            if not self.path.exists():
                raise self._missing()
            with ExitStack() as on_failure:
                connection = sqlite3.connect(
                    f"{self.path.as_uri()}?mode=rw",
                    uri=True,
                    timeout=self._timeout,
                    isolation_level=None,
                    check_same_thread=False,
                )
                on_failure.callback(connection.close)
                self._prepare(connection, create)
                on_failure.pop_all()
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        return connection

    def _prepare(self, connection: sqlite3.Connection, create: bool) -> None:
        version = self._format(connection)
        if version == 0 and not create:
            raise self._missing()
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the cache.
        connection.execute("PRAGMA secure_delete = ON")
        self._enter_wal_mode(connection)
        if version < FORMAT:
            from turnwheel_stores.sqlite.migrations import migrate

            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if self._format(connection) < FORMAT:
                    migrate(connection)
                    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    connection.execute(f"PRAGMA user_version = {FORMAT}")

    def _format(self, connection: sqlite3.Connection) -> int:
        """The file's format; 0 if it is empty. Refuses a file that this code must not touch."""
        owner, version, tables = connection.execute(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version"""
        ).fetchone()
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(
                f"{self.path} is another program's database. Give Turnwheel a file of its own."
            )
        if version > FORMAT:
            raise StoreError(
                f"{self.path} has the newer format {version}, and this version of Turnwheel reads"
                f" up to {FORMAT}. Upgrade Turnwheel."
            )
        return int(version)

    def _enter_wal_mode(self, connection: sqlite3.Connection) -> None:
        # When several processes make this switch at once, SQLite fails without waiting.
        deadline = monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                    raise
                sleep(0.005)

    def _missing(self) -> StoreError:
        return StoreError(f"There is no store at {self.path}. Check the path, or start a run.")

    def _failure(self, error: Exception) -> StoreError:
        remedy = _REMEDIES.get(_code(error), "")
        kind = Unstorable if isinstance(error, _BAD_VALUES) else StoreError
        return kind(f"The SQLite store {self.path} failed: {error}. {remedy}".rstrip())


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _create_privately(path: Path) -> None:
    """SQLite gives the -wal and -shm files the permissions of the main one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


# A child inherits SQLite's record of the locks that it holds, but not the locks. Even a fresh
# connection there could lose commits, so every connection is closed before a fork.
_files: weakref.WeakSet[File] = weakref.WeakSet()
_files_lock = threading.Lock()
_purge_lock = threading.Lock()
_forking = threading.local()


def _before_fork() -> None:
    held = _forking.held = ExitStack()
    held.enter_context(_purge_lock)
    held.enter_context(_files_lock)
    for file in list(_files):
        held.enter_context(file._lock)
        file._disconnect()


def _after_fork() -> None:
    _forking.held.close()


if os.name == "posix":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
