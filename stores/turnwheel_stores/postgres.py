"""A store in PostgreSQL, for many machines.

Each write is one call of a function in scripts/postgres_functions.sql, and is safe to repeat.
"""

from __future__ import annotations

import queue
import re
import secrets
import selectors
import sys
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any
from urllib.parse import unquote

from turnwheel import Commit, ConfigError, Page, Query, Signal
from turnwheel_stores import _index, _remote, _rules, _sql

with _rules.needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo
    from psycopg.pq import TransactionStatus

Values = Sequence[object] | Mapping[str, object]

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
_LISTEN_URL = re.compile(r"(?<=[?&])listen_url=([^&]*)&?")
_IDENTITY = "SELECT current_database() || extract(epoch FROM pg_postmaster_start_time())"
_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?:")  # SQLAlchemy's URLs name a driver after a plus.
_PART_SIZE = 7900  # A payload must be under 8,000 bytes.
# One transaction's notifications arrive together and in order. It writes no table, so its commit
# does not wait for the disk.
_NOTIFY = "SELECT count(pg_notify(%s, part)) FROM unnest(%b::text[]) AS part"

_DIALECT = _sql.Dialect(
    tags="turnwheel_tags", runs="turnwheel_runs r", now="turnwheel_now()", parameter="%({})s"
)
_APPEND = "SELECT * FROM turnwheel_append(%s, %b, %b)"
_APPEND_MANY = """
    SELECT reply.* FROM unnest(%b::text[], %b::bytea[], %b::bytea[])
    WITH ORDINALITY AS batch (c, packed, checkpoint, n),
    LATERAL turnwheel_append(c::jsonb, packed, checkpoint) AS reply ORDER BY n"""
_READ = """
    SELECT a.length, a.snapshots FROM turnwheel_runs r LEFT JOIN LATERAL (
        SELECT * FROM turnwheel_appends WHERE number = r.number AND length > %(start)s
        AND length <= coalesce((
            SELECT min(length) FROM turnwheel_appends
            WHERE number = r.number AND length >= %(stop)s
        ), r.length) ORDER BY length
    ) a ON true WHERE id = %(id)s ORDER BY a.length"""
_READ_MANY = """
    SELECT id, a.length, a.snapshots FROM turnwheel_runs r, LATERAL (
        SELECT * FROM turnwheel_appends WHERE number = r.number AND length > 0 ORDER BY length
    ) a WHERE id = ANY(%s::text[]) ORDER BY r.number, a.length"""
_READ_SIGNALS = """
    SELECT signal, data FROM turnwheel_runs JOIN turnwheel_signals USING (number)
    WHERE id = %s AND signal > signals_acked ORDER BY signal"""
_LEASE = "SELECT * FROM turnwheel_lease(%s, %s, %s::float8)"
_RENEW_MANY = "SELECT * FROM turnwheel_renew(%s)"
_READ_CHECKPOINTED = "SELECT * FROM turnwheel_read_checkpointed(%s, %s::bigint)"


def _transient(error: Exception) -> bool:
    return isinstance(error, psycopg.OperationalError) and (
        error.sqlstate is None or error.sqlstate.startswith(_TRANSIENT_STATES)
    )


class PostgresStore(_remote.ServerStore["_Connections"]):
    """Keeps runs in tables named `turnwheel_*`, through a pool of `pool_size` connections.

    Renewals and subscriptions have one more each. After a lost connection, a call is tried again
    for `retry_seconds`. Behind a pooler, `listen_url` leads straight to the server. What it leaves
    out is taken from `url`.
    """

    _driver = _remote.Driver(
        psycopg.Error,
        (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded),
        psycopg.errors.InsufficientPrivilege,
        _transient,
    )

    def __init__(
        self,
        url: str,
        *,
        create: bool = True,
        pool_size: int = 10,
        retry_seconds: float = _remote.RETRY_SECONDS,
        listen_url: str | None = None,
    ) -> None:
        if option := _LISTEN_URL.search(url):
            url, listen_url = url.replace(option[0], "").rstrip("?&"), unquote(option[1])
        url = _SCHEME.sub("postgresql:", url)
        self._conninfo = _conninfo(url)
        self._listen_conninfo = _conninfo(url, listen_url) if listen_url else None
        shared, reserved = (partial(_Connections, self._conninfo, size) for size in (pool_size, 1))
        link = partial(_Link, self._listen_conninfo or self._conninfo)
        super().__init__(url, retry_seconds, shared, reserved, link, _notify)
        self._retry(partial(self._set_up, create), once=True)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        self._require_current_format()
        values = _describe(commit), _sql.pack(commit.snapshots), commit.checkpoint
        [reply] = self._rows(_APPEND, values, prepare=True, reuse_cursor=True)
        return _rules.single_outcome([_outcome(commit, reply)])

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        rows = self._rows(_READ, {"id": run_id, "start": start, "stop": stop})
        if not rows:
            raise _rules.not_found(run_id)
        return _sql.snapshots(run_id, (row for row in rows if row[0] is not None), start, stop)

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        return _sql.histories(self._rows(_READ_MANY, [[*run_ids]]))

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        if self._format < _rules.FORMAT:
            return [], self.read(run_id, 0, stop)
        rows = self._rows(_READ_CHECKPOINTED, (run_id, stop), prepare=True)
        if not rows:
            raise _rules.not_found(run_id)
        divide = next(index for index, (_, data) in enumerate(rows) if data is None)
        tail = _sql.snapshots(run_id, rows[divide + 1 :], rows[divide][0], stop)
        return [data for _, data in rows[:divide]], tail

    def list(self, query: Query, /) -> Page:
        return _sql.page(self._rows(*_DIALECT.in_format(self._format).select(query)), query)

    def list_due(self, query: Query, now_ms: int) -> Page:
        return _sql.page(self._rows(*_DIALECT.in_format(self._format).select(query, now_ms)), query)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        [reply] = self._rows(_LEASE, (run_id, token, seconds))
        return _rules.single_outcome([_remote.outcome(reply, run_id)])

    def release(self, run_id: str, token: str) -> None:
        self._rows(_LEASE, (run_id, token, None))

    def signal(self, run_id: str, data: bytes) -> None:
        self._require_current_format()
        values = run_id, secrets.token_hex(16), data
        [(found,)] = self._rows("SELECT turnwheel_signal(%s, %s, %b)", values)
        if not found:
            raise _rules.not_found(run_id)

    def read_signals(self, run_id: str) -> Sequence[Signal]:
        return [Signal(*row) for row in self._rows(_READ_SIGNALS, (run_id,), prepare=True)]

    def delete(self, run_id: str) -> None:
        self._require_current_format()
        for run in self._rows("SELECT id, number FROM turnwheel_runs WHERE id = %s", (run_id,)):
            self._rows("SELECT turnwheel_delete(%s, %s)", run)

    def _set_up(self, create: bool) -> None:
        with _connect(self._conninfo) as connection:
            exists = _value(connection, "SELECT to_regclass('turnwheel_formats')")
            self._format = _format(connection) if exists else 0
            _rules.check_format(self._name, self._format, create)
            if create and self._format < _rules.FORMAT:
                self._format = _migrate(connection)
            # A pooler would hand a listening session to others.
            self._can_listen = _is_direct(connection)
            self._store_id: int = _value(connection, "SELECT to_regclass('turnwheel_runs')::oid")
            if self._listen_conninfo:
                self._check_listener(self._listen_conninfo, _value(connection, _IDENTITY))

    def _check_listener(self, conninfo: str, identity: str) -> None:
        with _connect(conninfo) as connection:
            self._can_listen = _is_direct(connection)
            if not self._can_listen or _value(connection, _IDENTITY) != identity:
                raise ConfigError(
                    f"listen_url must lead to the database of {self._name}, on the same"
                    " server and with no pooler between."
                )

    def _rows(
        self, statement: str, values: Values, *, prepare: bool = False, reuse_cursor: bool = False
    ) -> Sequence[Any]:
        connections = self._shared.get()
        return self._retry(lambda: connections.rows(statement, values, prepare, reuse_cursor))

    def _channel(self, topic: str) -> str:
        """Channels have short names, and are shared by all the stores in one database."""
        digest = sha256(f"{self._store_id} {topic}".encode(errors="surrogatepass")).hexdigest()
        return f"turnwheel:{digest[:40]}"

    def _append_many(self, commits: Sequence[Commit]) -> Sequence[_rules.Outcome]:
        # Every batch locks runs in the order of their ids, so batches cannot deadlock.
        order = sorted(range(len(commits)), key=lambda index: commits[index].run_id)
        columns = (
            [_describe(commits[index]) for index in order],
            [_sql.pack(commits[index].snapshots) for index in order],
            [commits[index].checkpoint for index in order],
        )
        replies = dict(zip(order, self._rows(_APPEND_MANY, columns), strict=True))
        return [_outcome(commit, replies[index]) for index, commit in enumerate(commits)]

    def _renew_many(self, leases: Sequence[_rules.Lease]) -> Sequence[_rules.Outcome]:
        outcomes: list[_rules.Outcome] = [()] * len(leases)
        renew = partial(self._reserved.get().rows, _RENEW_MANY, [_remote.to_json(leases).decode()])
        for index, *reply in self._retry(renew):
            outcomes[index] = _remote.outcome(reply, leases[index][0])
        return outcomes


def _describe(commit: Commit) -> str:
    """All of a commit but its snapshots, as JSON."""
    fields = {
        "run_id": commit.run_id,
        "seq": commit.seq,
        "stop": commit.seq + len(commit.snapshots),
        "token": commit.token,
        "is_step": _rules.is_step(commit),
        "take": commit.take,
        "release": commit.release,
        "ack": commit.ack,
        "summary": commit.summary,
        "phase": _index.phase_of(commit),
        "tags": None if commit.seq else _index.tags_of(commit.summary),
    }
    return _remote.to_json(fields).decode()


def _outcome(commit: Commit, reply: Sequence[Any]) -> _rules.Outcome:
    return () if reply[0] is None else _remote.outcome(reply, commit.run_id, commit)


open_store = PostgresStore


# Setting up


def _conninfo(*urls: str) -> str:
    """The settings of these URLs, of which a later one overrides an earlier."""
    options: dict[str, Any] = dict(_DEFAULTS)
    for url in urls:
        _remote.without_secrets(url)  # This refuses a URL whose password a driver would print.
        try:
            options |= conninfo_to_dict(_SCHEME.sub("postgresql:", url))
        except (psycopg.Error, UnicodeError):
            raise _remote.bad_url() from None
    return make_conninfo(**options | {"client_encoding": "utf8"})


def _migrate(connection: psycopg.Connection) -> int:
    with connection.transaction():
        # At a stricter level, what the lock's last holder did would stay invisible.
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATION_LOCK,))
        connection.execute("CREATE TABLE IF NOT EXISTS turnwheel_formats (format int PRIMARY KEY)")
        for number in range(_format(connection) + 1, _rules.FORMAT + 1):
            connection.execute(_remote.script(f"postgres_format_{number}.sql"))
            connection.execute("INSERT INTO turnwheel_formats VALUES (%s)", (number,))
            if number == _rules.FORMAT:
                connection.execute(_remote.script("postgres_functions.sql"))
        return _format(connection)


def _format(connection: psycopg.Connection) -> int:
    return int(_value(connection, "SELECT coalesce(max(format), 0) FROM turnwheel_formats"))


def _value(connection: psycopg.Connection, select: str) -> Any:
    return connection.execute(select).fetchall()[0][0]


# Connections


class _Connections:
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
        self, statement: str, values: Values, prepare: bool = False, reuse_cursor: bool = False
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
            connection = _connect(self._conninfo)
        # Prepared statements are allowed only where the session is ours.
        if _is_direct(connection):
            connection.prepare_threshold = sys.maxsize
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


def _connect(conninfo: str) -> psycopg.Connection:
    return psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)


def _is_direct(connection: psycopg.Connection) -> bool:
    """Whether the session is this connection's alone. A pooler makes up its own process id."""
    return bool(_value(connection, "SELECT pg_backend_pid()") == connection.info.backend_pid)


# Messages of any size over LISTEN and NOTIFY, whose payloads are short text


def _notify(connections: _Connections, channel: str, data: bytes) -> None:
    """Each part starts with the number still to come, so no two are merged as duplicates."""
    text = b64encode(data).decode()
    parts = [text[at : at + _PART_SIZE] for at in range(0, len(text) or 1, _PART_SIZE)]
    payloads = [f"{len(parts) - number} {part}" for number, part in enumerate(parts, 1)]
    connections.rows(_NOTIFY, (channel, payloads), prepare=True)


class _Link:
    """The listening connection."""

    def __init__(self, conninfo: str) -> None:
        self._connection = _connect(conninfo)
        self._parts: list[str] = []

    def listen(self, channels: Collection[str]) -> None:
        self._connection.execute("".join(f'LISTEN "{each}";' for each in channels))

    def unlisten(self, channels: Collection[str]) -> None:
        self._connection.execute("".join(f'UNLISTEN "{each}";' for each in channels))

    def receive(self, timeout: float) -> Iterator[tuple[str, bytes]]:
        if not (arrived := list(self._connection.notifies(timeout=0))):
            # psycopg's own wait would stop every greenlet if gevent is patched in after import.
            with selectors.DefaultSelector() as selector:
                selector.register(self._connection.fileno(), selectors.EVENT_READ)
                selector.select(timeout)
        for notification in arrived:
            to_come, _, part = notification.payload.partition(" ")
            self._parts.append(part)
            if to_come == "0":
                text, self._parts = "".join(self._parts), []
                yield notification.channel, b64decode(text)

    def close(self) -> None:
        self._connection.close()
