"""One PostgreSQL database: its migrations, and statements that outlast a lost connection."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from turnwheel_stores import _remote
from turnwheel_stores._listener import Listener, Receive
from turnwheel_stores.postgres import notifications
from turnwheel_stores.postgres.connections import Connections, Values, is_direct

FORMAT = 2  # Each format has a file, format_N.sql, that migrates from the one before.

_MIGRATION_LOCK = int.from_bytes(b"Turn")
# With these, a server that has vanished is noticed in seconds instead of hours.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "turnwheel",
}
# These mean a lost connection, a deadlock or failed serialization, a full server and a shutdown.
_TRANSIENT_STATES = ("08", "40", "53300", "57P")
_BAD_VALUES = psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded
_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?:")  # SQLAlchemy's URLs name a driver after a plus.


class Database:
    """Runs single statements, each safe to repeat, on connections that belong to this process."""

    def __init__(self, url: str, *, create: bool, pool_size: int, retry_seconds: float) -> None:
        url = _SCHEME.sub("postgresql:", url)
        self._server = _remote.Server(url, psycopg.Error, _transient, _BAD_VALUES, retry_seconds)
        try:
            options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            raise _remote.bad_url() from None
        self._conninfo = make_conninfo(**options | {"client_encoding": "utf8"})
        self._shared = _remote.PerProcess(partial(Connections, self._conninfo, pool_size))
        self._reserved = _remote.PerProcess(partial(Connections, self._conninfo, 1))
        self._send = partial(notifications.send, self._shared)
        connect = partial(notifications.Link, self._conninfo)
        self._listener = _remote.PerProcess(partial(Listener, connect, self._send))
        found = self._server.call(lambda: self._set_up(create), retry=False)
        self._server.check_format(found, FORMAT)

    def rows(
        self, statement: str, values: Values, *, prepare: bool = False, reuse_cursor: bool = False
    ) -> list[Any]:
        connections = self._shared.get()
        return self._server.call(lambda: connections.rows(statement, values, prepare, reuse_cursor))

    def urgent_rows(self, statement: str, values: Values) -> list[Any]:
        """Use a connection that is kept apart, so that a busy pool causes no wait."""
        connections = self._reserved.get()
        return self._server.call(lambda: connections.rows(statement, values, False))

    def publish(self, topic: str, data: bytes) -> None:
        self._send(notifications.channel_of(self._store_id, topic), data)

    def subscribe(self, topic: str, receive: Receive) -> Callable[[], None]:
        if not self.is_direct:  # A pooler would hand the listening session to others.
            return lambda: None
        channel = notifications.channel_of(self._store_id, topic)
        return self._listener.get().subscribe(channel, receive)

    def close(self) -> None:
        self._listener.close()
        self._shared.close()
        self._reserved.close()

    def _set_up(self, create: bool) -> int:
        """Bring the schema up to date, learn what the URL leads to, and return the format."""
        with psycopg.connect(self._conninfo, autocommit=True, prepare_threshold=None) as connection:
            exists = _value(connection, "SELECT to_regclass('turnwheel_formats')")
            found = _format(connection) if exists else 0
            if found < FORMAT and (found or create):
                found = _migrate(connection)
            self.is_direct = is_direct(connection)
            self._store_id: int = _value(connection, "SELECT to_regclass('turnwheel_runs')::oid")
            return found


def _migrate(connection: psycopg.Connection) -> int:
    with connection.transaction():
        # At a stricter level, what the lock's last holder did would stay invisible.
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATION_LOCK,))
        connection.execute("CREATE TABLE IF NOT EXISTS turnwheel_formats (format int PRIMARY KEY)")
        for number in range(_format(connection) + 1, FORMAT + 1):
            connection.execute(files(__package__).joinpath(f"format_{number}.sql").read_bytes())
            connection.execute("INSERT INTO turnwheel_formats VALUES (%s)", (number,))
        return _format(connection)


def _format(connection: psycopg.Connection) -> int:
    return int(_value(connection, "SELECT coalesce(max(format), 0) FROM turnwheel_formats"))


def _value(connection: psycopg.Connection, select: str) -> Any:
    return connection.execute(select).fetchall()[0][0]


def _transient(error: Exception) -> bool:
    return isinstance(error, psycopg.OperationalError) and (
        error.sqlstate is None or error.sqlstate.startswith(_TRANSIENT_STATES)
    )
