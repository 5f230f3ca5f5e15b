"""Every built-in store keeps the contract."""

import os
from contextlib import closing

import pytest

from turnwheel.testing import StoreContract
from turnwheel_stores import memory, postgres, redis, sqlite
from turnwheel_stores.encrypted import EncryptedStore


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return memory.open_store("memory:")


class TestSQLite(StoreContract):
    @pytest.fixture
    def store(self, sqlite_url):
        with closing(sqlite.open_store(sqlite_url)) as store:
            yield store


class TestEncrypted(StoreContract):
    @pytest.fixture
    def store(self, sqlite_url):
        with closing(EncryptedStore(sqlite.open_store(sqlite_url), [os.urandom(32)])) as store:
            yield store


class TestPostgresBehindPgBouncer(StoreContract):
    """The harder case: each statement may meet another session."""

    @pytest.fixture
    def store(self, pgbouncer_url):
        with closing(postgres.open_store(pgbouncer_url)) as store:
            yield store


class TestRedis(StoreContract):
    @pytest.fixture
    def store(self, redis_url):
        with closing(redis.open_store(redis_url)) as store:
            yield store
