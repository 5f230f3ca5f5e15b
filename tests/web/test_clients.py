"""The real npm clients. `npm install` in tests/web/js gets them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.web.processes import Web

JS = Path(__file__).with_name("js")


@pytest.fixture
def node():
    if not (shutil.which("node") and (JS / "node_modules").is_dir()):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("The npm clients are not installed: run `npm install` in tests/web/js")
    return "node"


def test_the_ai_sdk_and_ag_ui(node, postgres_url, tmp_path):
    effects = tmp_path / "effects"
    with Web(postgres_url, effects) as first, Web(postgres_url, effects) as second:
        env = {**os.environ, "FIRST": first.ready().url, "SECOND": second.ready().url}
        ran = subprocess.run([node, "--test"], cwd=JS, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    lines = ("charged {}", "shipped {}", "refunded {}-true")
    expected = [line.format(client) for line in lines for client in ("ai7", "ai6", "ag-ui")]
    assert sorted(effects.read_text().splitlines()) == sorted(expected)
