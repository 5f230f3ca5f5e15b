import sys

import pytest

from tests.support.kit import through_async


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("TURNWHEEL_STORE", raising=False)
    return tmp_path


@pytest.fixture(params=["sync", "async"])
def driven(request):
    return through_async if request.param == "async" else lambda agent: agent
