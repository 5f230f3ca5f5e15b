"""One process's connections to a database."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool

Values = Sequence[object] | Mapping[str, object]


class Connections:
    """A first connection, and a pool for the calls that find it busy.

    A trip through the pool adds a tenth to a commit, which a lone caller need not pay.
    """

    def __init__(self, conninfo: str, size: int) -> None:
        self._conninfo, self._has_pool = conninfo, size > 1
        self._first: psycopg.Connection | None = None
        self._first_lock = threading.Lock()
        # Short timeouts leave the waiting to the caller's retries, in place of a long backoff.
        self._pool: ConnectionPool = ConnectionPool(
            conninfo,
            configure=_configure,
            min_size=1,
            max_size=max(size - 1, 1),
            open=False,
            timeout=1,
            reconnect_timeout=0.5,
            num_workers=1,
        )

    def rows(self, statement: str, values: Values, prepare: bool) -> list[Any]:
        if self._first_lock.acquire(blocking=not self._has_pool):
            try:
                return self._on_first(statement, values, prepare)
            finally:
                self._first_lock.release()
        self._pool.open()
        connection = self._pool.getconn()
        try:
            return connection.execute(statement, values, binary=True, prepare=prepare).fetchall()
        finally:
            broken = connection.broken
            self._pool.putconn(connection)
            if broken:
                self._pool.check()  # the idle ones have most likely gone the same way

    def close(self) -> None:
        with self._first_lock:
            if self._first:
                self._first.close()
        self._pool.close()

    def _on_first(self, statement: str, values: Values, prepare: bool) -> list[Any]:
        try:
            if self._first is None or self._first.closed:
                self._first = psycopg.connect(self._conninfo)
                _configure(self._first)
            return self._first.execute(statement, values, binary=True, prepare=prepare).fetchall()
        except BaseException:
            if self._first:  # an interrupt can leave it in the middle of a statement
                self._first.close()
            raise


def is_direct(connection: psycopg.Connection) -> bool:
    """Whether the session is this connection's alone. A pooler makes up its own process id."""
    [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
    return bool(pid == connection.info.backend_pid)


def _configure(connection: psycopg.Connection) -> None:
    """Allow prepared statements only where the session is ours."""
    connection.autocommit = True
    connection.prepare_threshold = sys.maxsize if is_direct(connection) else None
