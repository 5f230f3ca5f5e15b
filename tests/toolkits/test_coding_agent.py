"""The example, on the published file and git servers. `npm install` in tests/web/js gets one."""

import io
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.kit import by_step, call
from turnwheel import ToolCall
from turnwheel_clients import ScriptedClient

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_coder_edits_and_commits_across_a_restart(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(ROOT / "tests/web/js/node_modules/.bin"), prepend=os.pathsep)
    if not (shutil.which("node") and shutil.which("mcp-server-filesystem")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("The file server is not installed: run `npm install` in tests/web/js")
    monkeypatch.setenv("TURNWHEEL_STORE", f"sqlite:///{tmp_path}/runs.db")
    (repository := tmp_path / "project").mkdir()
    (readme := repository / "README.md").write_text("Helo\n")

    def git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True)

    git("init", "-q"), git("add", "."), git("commit", "-qm", "Begin")
    file, place = {"path": str(readme)}, {"repo_path": str(repository)}
    model = ScriptedClient(
        by_step(
            call("write_todos", "c1", todos=[{"task": "Fix the typo"}]),
            [
                call("read_text_file", "c2", **file),
                ToolCall("c3", "load_skill", {"name": "commit"}),
            ],
            call("write_file", "c4", **file, content="Gone"),
            call("edit_file", "c5", **file, edits=[{"oldText": "Helo", "newText": "Hello"}]),
            call("git_add", "c6", **place, files=["README.md"]),
            call("git_commit", "c7", **place, message="Fix a typo"),
            call("write_todos", "c8", todos=[{"task": "Fix the typo", "status": "done"}]),
            "Fixed.",
        )
    )
    main = runpy.run_path(str(ROOT / "docs/examples/coding-agent/coder.py"))["main"]

    monkeypatch.setattr("sys.stdin", io.StringIO("Edit it instead\ny\n"))
    with pytest.raises(EOFError):
        main(repository, "Fix the typo", model)
    assert (readme.read_text(), git("log", "--format=%s")) == ("Hello\n", "Begin\n")

    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))
    main(repository, "Fix the typo", model)
    assert (git("log", "--format=%s"), git("status", "-s")) == ("Fix a typo\nBegin\n", "")
    assert capsys.readouterr().out.endswith("[done] Fix the typo\nFixed.\n")
    results = {m.tool_call_id: m.content for m in model.requests[-1].messages}
    assert "Helo" in results["c2"] and "imperative" in results["c3"]
    assert "Edit it instead" in results["c4"] and len(model.requests) == 8
