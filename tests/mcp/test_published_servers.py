"""mcp-server-time and mcp-server-git, as published."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.kit import call, make, pending, results
from turnwheel.declared import load_agent
from turnwheel.integrations.mcp import MCPServer

pytestmark = pytest.mark.slow

SCRIPT = """
from turnwheel import ToolCall

def script(request):
    last = request.messages[-1]
    if last.role == "user":
        return ToolCall("add", "git_add", {"repo_path": last.content, "files": ["note.txt"]})
    if last.name == "git_add":
        repo = request.messages[0].content
        return ToolCall("commit", "git_commit", {"repo_path": repo, "message": "Add a note"})
    return last.content
"""


def needs(found, name):
    if not found:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{name} is not installed")


def test_the_time_server():
    needs(find_spec("mcp_server_time"), "mcp-server-time")
    ask = call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    wrong = call("get_current_time", "c2", timezone="Mars/Olympus")
    with MCPServer.stdio(sys.executable, ["-m", "mcp_server_time"]) as server:
        done = make([[ask, wrong], "done"], *server.tools()).run("go")
    assert "T21:00:00+09:00" in json.loads(results(done)["c1"])["target"]["datetime"]
    assert done.messages[3].is_error and "Mars/Olympus" in done.messages[3].content


def test_a_commit_waits_for_approval_from_a_fresh_process(folder):
    needs(find_spec("mcp_server_git"), "mcp-server-git")
    needs(shutil.which("git"), "git")

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True)

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    Path("note.txt").write_text("hello\n")
    Path("committer.py").write_text(SCRIPT + "def ready(): ...\n")
    Path("agent.toml").write_text(f"""
id = "committer"
model = "scripted:committer:script"
tools = ["committer:ready"]
[mcp.git]
command = {json.dumps(sys.executable)}
args = ["-m", "mcp_server_git", "--repository", "."]
require_approval = ["git_commit"]
listing = "git-tools.json"
""")
    with load_agent("agent.toml") as agent:
        assert pending(agent.run(str(folder), run_id="a")) == [("commit", "approval")]
    assert git("log", "--format=%s") == "Start\n"

    approve = [sys.executable, "-m", "turnwheel", "approve", "a", "commit", "--agent", "agent.toml"]
    said = subprocess.run(approve, capture_output=True, text=True)
    assert said.returncode == 0, said.stderr
    assert git("log", "--format=%s") == "Add a note\nStart\n"
    assert git("rev-parse", "HEAD").strip() in said.stdout
    with load_agent("agent.toml") as agent:
        assert agent.replay("a").divergence is None
