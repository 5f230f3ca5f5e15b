"""The tutorial's store installs as a package, is found by entry point and keeps the contract."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "folder-store"


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.slow
def test_the_installed_example_keeps_the_contract(tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, EXAMPLE)
    shutil.copy(EXAMPLE / "test_folder_store.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTEST_ADDOPTS", None)
    report = python("-m", "pytest", "-q", "--basetemp=tmp", cwd=tmp_path, env=environment)
    assert re.search(r"\d\d passed, \d+ skipped", report)  # it has one optional member
