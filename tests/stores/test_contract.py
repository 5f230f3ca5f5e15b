"""Every built-in store keeps the contract."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis

from turnwheel import open_store
from turnwheel.testing import StoreContract
from turnwheel_stores.encrypted import EncryptedStore


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return open_store("memory:")

    @pytest.fixture
    def reopen(self):
        pytest.skip("A store in memory belongs to one process.")


class Reopened(StoreContract):
    @pytest.fixture
    def store(self, reopen):
        with closing(reopen()) as store:
            yield store


class TestSQLite(Reopened):
    one_machine = True

    @pytest.fixture
    def reopen(self, sqlite_url):
        return lambda: open_store(sqlite_url)

    @pytest.fixture
    def break_storage(self, tmp_path):
        with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
            yield lambda: db.execute("DROP TABLE runs")


class TestEncrypted(TestSQLite):
    @pytest.fixture
    def reopen(self, sqlite_url):
        return lambda: EncryptedStore(open_store(sqlite_url), [bytes(32)])


class TestPostgresBehindPgBouncer(Reopened):
    """The harder case: each statement may meet another session."""

    @pytest.fixture
    def reopen(self, pgbouncer_url):
        return lambda: open_store(pgbouncer_url)

    @pytest.fixture
    def break_storage(self, postgres_url):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            yield lambda: connection.execute("DROP TABLE turnwheel_runs CASCADE")


class TestRedis(Reopened):
    @pytest.fixture
    def reopen(self, redis_url):
        return lambda: open_store(redis_url)

    @pytest.fixture
    def break_storage(self, redis_url):
        with redis.Redis.from_url(redis_url) as client:
            yield lambda: client.set("turnwheel:run:run", "not a hash")
