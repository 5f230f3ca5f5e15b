"""The tutorial's plugin, installed as its author's users would install it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.server import respond

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "ollama-native-client"
PROGRAM = """
import sys, pytest
from turnwheel import AgentDefinition, create_agent, define_tool

@define_tool
def double(n: int) -> int:
    "Double a number."
    return 2 * n

definition = AgentDefinition("sums", "ollama-native:llama3:8b", tools=[double])
print(create_agent(definition, store="memory:").run("Double 21").output)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--import-mode=importlib", sys.argv[1]]))
"""


@pytest.mark.slow
def test_the_plugin_installs_runs_an_agent_and_passes_the_contract(server, tmp_path):
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path, EXAMPLE], check=True)
    call = {"function": {"name": "double", "arguments": {"n": 21}}}
    server.will(
        respond({"message": {"content": "", "tool_calls": [call]}}),
        respond({"message": {"content": "It is 42."}}),
    )
    env = {
        **os.environ,
        "PYTHONPATH": str(tmp_path),
        "OLLAMA_NATIVE_URL": server.url.removesuffix("/v1"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-B", "-c", PROGRAM, EXAMPLE]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("It is 42.\n")
    body = server.requests[1].body
    assert (body["model"], body["messages"][-1]["content"]) == ("llama3:8b", "42")
