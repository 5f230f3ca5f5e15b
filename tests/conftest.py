"""Database servers and store URLs for every suite. A server starts when a test first needs it."""

import os
from contextlib import ExitStack

import pytest

from tests.support.servers import MissingProgram, PgBouncer, Postgres, Redis


@pytest.fixture(scope="session")
def start_server():
    """Start a server for the rest of the session. A missing program skips, but fails in CI."""
    with ExitStack() as running:

        def start(server):
            try:
                return running.enter_context(server)
            except MissingProgram as missing:
                give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
                give_up(str(missing))

        yield start


@pytest.fixture(scope="session")
def postgres_server(start_server):
    return start_server(Postgres())


@pytest.fixture(scope="session")
def pgbouncer_server(start_server, postgres_server):
    return start_server(PgBouncer(postgres_server))


@pytest.fixture(scope="session")
def redis_server(start_server):
    return start_server(Redis())


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'runs.db'}"


@pytest.fixture
def postgres_url(postgres_server):
    url = postgres_server.new_database()
    yield url
    postgres_server.drop_database(url)


@pytest.fixture
def pgbouncer_url(pgbouncer_server, postgres_url):
    return pgbouncer_server.url_for(postgres_url)


@pytest.fixture
def redis_url(redis_server):
    return redis_server.new_database()


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def store_url(request):
    """The URL of an empty store that other processes can open, once for each kind."""
    return request.getfixturevalue(f"{request.param}_url")
