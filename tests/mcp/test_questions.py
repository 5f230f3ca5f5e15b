"""A server's questions are pauses, which outlast its process and ours."""

import asyncio
import sys
from pathlib import Path

import pytest
from attrs import evolve
from click.testing import CliRunner

from tests.guarantees.crashes import Mortal, in_process
from tests.mcp.test_stdio import effects
from tests.support.kit import by_step, call, make, pending, results
from turnwheel import InvalidAnswer, ToolOutput, open_runs, open_store, stand_ins
from turnwheel.cli import main
from turnwheel.integrations.mcp import MCPServer

SERVER = str(Path(__file__).with_name("asking_server.py"))
ROW, VEGAN = ToolOutput("c1", {"row": 7}), ToolOutput("c1", {"vegan": True})


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("travel")
    with MCPServer.stdio(sys.executable, [SERVER], cwd=folder, name="travel") as server:
        yield server, folder


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.chdir(running[1])
    Path("effects.txt").write_text("")
    Path("seat.txt").write_text("Which row?")
    return running[0]


def booking(server, tool="book", store="memory:", **choices):
    return make(by_step(call(tool), "Done."), *server.tools(**choices), store=store)


def asked(result):
    (question,) = result.run.pause.pending_tool_calls
    return question


def test_each_question_is_a_pause_and_the_gate_is_passed_once(server, driven):
    agent = driven(booking(server, require_approval=["book"]))
    first = agent.continue_run(agent.run("Go."), approvals=["c1"])
    assert pending(first) == [("c1", "input")] and first.run.pause.kind == "tool_input"
    assert asked(first).reason == "The MCP server 'travel' asks: Which row?"
    assert asked(first).payload["schema"]["required"] == ["row"]
    for wrong in ({"row": "aisle"}, "7", {"row": 7, "more": {}}):
        with pytest.raises(InvalidAnswer, match="fits its form"):
            agent.continue_run(first, tool_outputs=[ToolOutput("c1", wrong)])
    with pytest.raises(InvalidAnswer, match="not an approval"):
        agent.continue_run(first, approvals=["c1"])
    second = agent.continue_run(first, tool_outputs=[ROW])
    assert asked(second).reason.endswith("Vegan?") and effects() == []
    with pytest.raises(InvalidAnswer):
        agent.continue_run(first, tool_outputs=[VEGAN])
    done = agent.continue_run(second, tool_outputs=[VEGAN])
    assert results(done) == {"c1": "Row 7, vegan True"} and effects() == ["book"]
    assert agent.replay(done).divergence is None
    assert [each.outcome for each in agent.runs.digest(done).calls] == ["ok"]
    export = agent.runs.export(done, redact=stand_ins())
    assert "Which row" not in export and open_runs("memory:").load(export).run.status == "completed"


@pytest.mark.parametrize("question", ["Which row?", "Which row, at 90 dollars?"])
def test_another_process_answers_though_the_server_has_forgotten(server, sqlite_url, question):
    agent = booking(server, store=sqlite_url)
    agent.run("Go.", run_id="r")
    agent.continue_run("r", tool_outputs=[ROW])
    arguments = ["answer", "r", "--output", "c1", '{"vegan": true}', "--store", sqlite_url]
    assert not CliRunner().invoke(main, arguments).stderr
    Path("seat.txt").write_text(question)
    assert in_process(lambda: booking(server, store=sqlite_url).recover()) == 0
    result = agent.runs.get("r")
    if question == "Which row?":
        assert results(result) == {"c1": "Row 7, vegan True"} and effects() == ["book"]
    else:  # An answer counts only for the question that the person saw.
        assert asked(result).reason.endswith(question) and effects() == []


def test_a_sub_agent_asks_through_its_parent(server):
    agent = make(
        by_step(call("support", "p", input="Go."), "Done."), booking(server).as_tool(), id="a"
    )
    result = agent.run("Go.")
    for answer in (ROW, VEGAN):
        assert pending(result) == [("p/c1", "input")]
        result = agent.continue_run(result, tool_outputs=[ToolOutput("p/c1", answer.output)])
    assert result.output == "Done." and effects() == ["book"]


def test_a_rejection_a_cancel_a_fork_and_a_copy_spend_no_answer(server):
    agent = booking(server)
    assert agent.continue_run(agent.run("Go."), rejections=["c1"]).messages[2].outcome == "rejected"
    assert agent.runs.cancel(agent.run("Go.")).messages[2].outcome == "cancelled"
    second = agent.continue_run(agent.run("Go."), tool_outputs=[ROW])
    answered = agent.runs.answer(second, tool_outputs=[VEGAN])
    assert asked(open_runs("memory:").load(agent.runs.export(answered))) == asked(second)
    assert asked(agent.fork(answered, live_tools=["book"])).reason.endswith("Which row?")
    assert effects() == []


def test_a_page_to_visit_is_shown_and_never_opened(server):
    agent = booking(server, "connect")
    paused = agent.run("Go.")
    assert asked(paused).payload == {"url": "https://travel.example/login"}
    done = agent.continue_run(paused, tool_outputs=[ToolOutput("c1", "I have signed in")])
    assert results(done) == {"c1": "accept"}


def test_progress_reaches_listeners(server, driven):
    events = []
    driven(booking(server, "search")).run("Go.", on_event=events.append)
    told = [event.details["text"] for event in events if event.event_type == "tool.progress"]
    assert told == ["Asking airlines (1 of 2)", "2"]


def test_a_crash_after_the_last_answer_never_books_twice(server, sqlite_url):
    def die_as_the_result_comes():
        store = Mortal(open_store(sqlite_url))

        def execute(input, ctx):
            asyncio.run(book.execute(input, ctx))
            store.crash()

        make(by_step(call("book")), evolve(book, execute=execute), store=store).recover()

    agent, (book,) = booking(server, store=sqlite_url), server.tools(only=["book"])
    second = agent.continue_run(agent.run("Go.", run_id="r"), tool_outputs=[ROW])
    agent.runs.answer(second, tool_outputs=[VEGAN])
    assert in_process(die_as_the_result_comes) != 0
    assert pending(agent.continue_run("r")) == [("c1", "interrupted")] and effects() == ["book"]
