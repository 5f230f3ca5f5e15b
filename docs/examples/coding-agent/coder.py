"""A coding agent with a todo list, skills, and files and git from MCP servers.

    pip install mcp-server-git  # With a Git before 2.52, add "gitpython<3.3".
    npm install -g @modelcontextprotocol/server-filesystem
    python coder.py REPOSITORY "Fix the typo in README.md and commit it"

It asks before every change. Stop it at any point, and run the same command to go on.
"""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from turnwheel import AgentDefinition, RuntimeContext, ToolDecision, create_agent, define_tool
from turnwheel.integrations.mcp import MCPServer
from turnwheel.toolkits import skills

MODEL = "anthropic:claude-sonnet-5-5"


@dataclass
class Todo:
    task: str
    status: Literal["open", "doing", "done"] = "open"


@define_tool(idempotent=True)
def write_todos(todos: list[Todo], ctx: RuntimeContext) -> str:
    """Replace your todo list. Write it before you begin, and again as you finish each task."""
    ctx.update_context(todos=todos)
    return f"{sum(todo.status != 'done' for todo in todos)} left to do."


def define_coder(repository: Path, files: MCPServer, git: MCPServer) -> AgentDefinition:
    def offer(server, reads, writes):
        return server.tools(only=reads + writes, read_only=reads, require_approval=writes)

    file_reads = ["list_directory", "search_files", "read_text_file"]
    git_reads = ["git_status", "git_diff_unstaged", "git_log"]
    return AgentDefinition(
        "coder",
        MODEL,
        instructions=f"You work in the repository {repository}. Read a file before you edit it.",
        tools=[
            write_todos,
            skills(Path(__file__).with_name("skills")),
            *offer(files, file_reads, ["write_file", "edit_file", "create_directory"]),
            *offer(git, git_reads, ["git_add", "git_commit"]),
        ],
        max_steps=100,
    )


def show(text: str) -> None:
    """A model's text could hold codes that a terminal would obey."""
    print("".join(char for char in text if char.isprintable() or char in "\n\t"))


def ask(pending) -> dict:
    """The arguments of `continue_run` that carry a person's answers."""
    answers = {"approvals": [], "rejections": []}
    for each in pending:
        show(f"{each.call.name} {json.dumps(each.call.input, indent=2)}\n{each.reason}")
        reply = input("Type y to allow it, or say what to do instead: ").strip()
        if reply == "y":
            answers["approvals"].append(each.call.id)
        else:
            answers["rejections"].append(ToolDecision(each.call.id, reason=reply or None))
    return answers


def main(folder: str, task: str, client=None) -> None:
    repository = Path(folder).resolve()
    # The same task in the same place is the same run, so a second start finds the first one.
    run_id = hashlib.sha256(f"{repository} {task}".encode()).hexdigest()[:16]
    with (
        MCPServer.stdio("mcp-server-filesystem", [str(repository)]) as files,
        MCPServer.stdio(sys.executable, ["-m", "mcp_server_git", "-r", str(repository)]) as git,
    ):
        agent = create_agent(define_coder(repository, files, git), client=client)
        agent.submit(task, run_id=run_id, context={"todos": []})
        result = agent.runs.get(run_id)
        if result.run.status not in ("paused", "completed"):
            result = agent.continue_run(run_id)
        while result.run.pause:
            result = agent.continue_run(result, **ask(result.run.pause.pending_tool_calls))
    for todo in result.run.context["todos"]:
        show(f"[{todo['status']}] {todo['task']}")
    show(result.output or result.run.stop_reason)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:3])
    except (EOFError, KeyboardInterrupt):
        sys.exit("\nStopped. Run the same command to go on.")
