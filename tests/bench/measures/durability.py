"""Asks each database connection that a contender holds whether its commits are synced."""

import gc
import sqlite3
from contextlib import nullcontext, suppress

from tests.bench.work import require


def check_durability(contender):
    store = contender.work.store
    settings, expected = CHECKS[store]
    found = set(settings(contender))
    require(found == {expected}, f"{store} connections with {found}, not {expected}")


def _instances(kind):
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _sqlite_settings(contender):
    query = "SELECT journal_mode, synchronous FROM pragma_journal_mode, pragma_synchronous"
    for connection in _instances(sqlite3.Connection):
        with suppress(sqlite3.ProgrammingError):  # it is closed
            yield tuple(connection.execute(query).fetchall()[0])


def _postgres_settings(contender):
    import psycopg

    query = b"SELECT current_setting('fsync'), current_setting('synchronous_commit')"
    if hasattr(contender, "ask_postgres"):  # It has a driver other than psycopg.
        yield tuple(text.encode() for text in contender.ask_postgres(query.decode()))
    for connection in _instances(psycopg.BaseConnection):
        if not connection.closed and connection.pgconn.pipeline_status:
            cursor = connection.cursor(row_factory=psycopg.rows.tuple_row)
            yield tuple(text.encode() for text in cursor.execute(query).fetchone())
            continue
        # Another thread may be using a sync connection. The event loop is not running.
        with connection.lock if isinstance(connection, psycopg.Connection) else nullcontext():
            if not connection.closed:
                row = connection.pgconn.exec_(query)
                yield row.get_value(0, 0), row.get_value(0, 1)


def _redis_settings(contender):
    import redis

    with redis.Redis.from_url(contender.database) as client:
        settings = client.config_get("append*")
    yield settings["appendonly"], settings["appendfsync"]


CHECKS = {
    "sqlite": (_sqlite_settings, ("wal", 2)),  # 2 is FULL
    "postgres": (_postgres_settings, (b"on", b"on")),
    "redis": (_redis_settings, ("yes", "always")),
}
