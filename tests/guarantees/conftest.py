from contextlib import closing

import pytest

from tests.guarantees.desk import Ledger
from tests.support.kit import through_async
from turnwheel import open_store


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def store(store_url):
    """Each kind of store that outlives a process."""
    with closing(open_store(store_url)) as store:
        yield store


@pytest.fixture
def sqlite(sqlite_url):
    with closing(open_store(sqlite_url)) as store:
        yield store


@pytest.fixture(params=["sync", "async"])
def via(request):
    """Wraps an agent so that it uses one of the two drivers."""
    return through_async if request.param == "async" else lambda agent: agent
