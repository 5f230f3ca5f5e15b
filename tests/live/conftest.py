"""These tests need a real model behind a server that speaks all three formats, as llama.cpp does.

Set TURNWHEEL_LIVE_URL to its base URL, and TURNWHEEL_LIVE_MODEL if it serves several models.
"""

import os

import pytest


@pytest.fixture(autouse=True)
def live_server(monkeypatch):
    url = os.environ.get("TURNWHEEL_LIVE_URL")
    if not url:
        pytest.skip("set TURNWHEEL_LIVE_URL to run against a real model")
    for prefix in ("PHASEO", "OPENAI", "LLAMACPP", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_BASE_URL", url)
        monkeypatch.setenv(f"{prefix}_API_KEY", "no-key-needed")
