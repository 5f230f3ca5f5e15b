import os

import pytest

from tests.clients.server import KEY, Server
from turnwheel_clients import HttpClient


@pytest.fixture(autouse=True)
def no_providers_or_proxies(monkeypatch):
    for name in os.environ.copy():
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def connect(server):
    """Builds clients of the test's server."""
    return lambda provider, **options: HttpClient(
        provider, api_key=KEY, base_url=server.url, **options
    )
