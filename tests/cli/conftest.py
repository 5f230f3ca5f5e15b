import json
import shlex
import sys

import pytest
from click.testing import CliRunner

from turnwheel.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty current folder. What a test imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("TURNWHEEL_STORE", "PHASEO_API_KEY", "OPENAI_API_KEY", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path
    for file in tmp_path.rglob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture
def cli():
    """Run a command line in this process. `@name` stands for an agent of agents.py."""

    def run(line, *more, code=0, input=None):
        words = [f"tests.cli.agents:{w[1:]}" if w[0] == "@" else w for w in shlex.split(line)]
        result = CliRunner().invoke(main, [*words, *more], input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        if "--json" in words and result.stdout:
            result.data = json.loads(result.stdout)
        return result

    return run


@pytest.fixture
def paid(folder):
    log = folder / "paid.txt"
    return lambda: log.read_text().split() if log.exists() else []
