"""One process's connections to a database."""

from __future__ import annotations

import queue
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

Values = Sequence[object] | Mapping[str, object]


class Connections:
    """Up to `size` connections, each opened when a call finds the others busy.

    psycopg_pool is not used, because its threads deadlock if gevent is patched in after import.
    """

    def __init__(self, conninfo: str, size: int) -> None:
        self._conninfo = conninfo
        self._slots: queue.SimpleQueue[None] = queue.SimpleQueue()  # Each item is a free slot.
        for _ in range(max(size, 1)):
            self._slots.put(None)
        self._idle: list[psycopg.Cursor] = []  # Each connection is kept with a cursor of its own.
        self._closed = False

    def rows(
        self, statement: str, values: Values, prepare: bool, reuse_cursor: bool = False
    ) -> list[Any]:
        """Run one statement.

        A cursor that runs the same statement again takes a quarter less time. It holds on to its
        last result, so reuse is only for a statement whose result is small.
        """
        # A short timeout leaves the waiting to the caller's retries, which have a deadline.
        try:
            self._slots.get(timeout=1)
        except queue.Empty:
            raise psycopg.OperationalError("every connection is busy") from None
        try:
            is_old, kept = bool(self._idle), self._take()
            try:
                cursor = kept if reuse_cursor else kept.connection.cursor()
                return cursor.execute(statement, values, binary=True, prepare=prepare).fetchall()
            except psycopg.errors.ReadOnlySqlTransaction as error:
                # After a failover, a new connection finds the primary at the same name.
                kept.connection.close()
                self._close_idle()
                raise psycopg.OperationalError(*error.args) if is_old else error from None
            finally:
                self._put_back(kept)
        finally:
            self._slots.put(None)

    def close(self) -> None:
        self._closed = True
        self._close_idle()

    def _take(self) -> psycopg.Cursor:
        try:
            return self._idle.pop()
        except IndexError:
            connection = psycopg.connect(self._conninfo, autocommit=True)
        # Prepared statements are allowed only where the session is ours.
        connection.prepare_threshold = sys.maxsize if is_direct(connection) else None
        return connection.cursor()

    def _put_back(self, cursor: psycopg.Cursor) -> None:
        connection = cursor.connection
        if connection.broken:
            self._close_idle()  # The idle ones are most likely broken too.
        # An interrupt can leave a connection in the middle of a statement.
        if connection.pgconn.transaction_status == TransactionStatus.IDLE and not self._closed:
            self._idle.append(cursor)
        else:
            connection.close()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().connection.close()


def is_direct(connection: psycopg.Connection) -> bool:
    """Whether the session is this connection's alone. A pooler makes up its own process id."""
    [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
    return bool(pid == connection.info.backend_pid)
