"""What is erased from a store leaves the files that were made from it."""

import json
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.kit import by_step, call, make, recorder, reply
from turnwheel import open_runs, stand_ins
from turnwheel.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TURNWHEEL_STORE", raising=False)


def cli(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_a_dump_keeps_no_byte_of_an_erased_run():
    pick = random.Random(0).choice

    def text(number):
        return f"zq{number:03}qz " * pick([5, 20, 60, 150])

    def in_the_dump():
        return {int(each) for each in re.findall(rb"zq(\d{3})qz", Path("dump.db").read_bytes())}

    with make(lambda request: "Noted.", store="sqlite:///runs.db") as agent:
        for number in range(120):
            agent.run(text(number), run_id=f"r{number}", labels={"odd": str(number % 2)})
        for _ in range(2):  # Rows that are written again make SQLite move others between pages.
            cli("dump dump.db --store sqlite:///runs.db")
            for number in random.Random(0).sample(range(120), 60):
                agent.follow_up(f"r{number}", text(number))
        agent.runs.erase({"odd": "1"})
        agent.run("Another customer.", run_id="r1")
    cli("dump dump.db --store sqlite:///runs.db")
    assert in_the_dump() == set(range(0, 120, 2))


@pytest.mark.parametrize("command", ["delete a --yes", "delete --label who=a --yes", "prune"])
def test_the_command_line_erases_its_reruns_too(command):
    cli("run tests.cli.agents:parrot Zanzibar --id a --label who=a")
    cli("run tests.cli.agents:parrot Quince --id b --label who=b")
    cli("rerun tests.cli.agents:parrot")
    cli(command.replace("prune", "prune --older-than 0s --label who=a"))
    stored = b"".join(file.read_bytes() for file in Path(".turnwheel").glob("reruns*"))
    assert b"Zanzibar" not in stored
    with open_runs("sqlite:///.turnwheel/reruns.db") as reruns:
        assert [run.labels["rerun_of"] for run in reruns.list()] == ["b"]


def test_redaction_replaces_numbers_that_say_who_or_where_someone_is():
    arguments = {"phone": 15550123987, "place": [-51.507351, 0.1278], "amount": 1299.95}
    script = by_step(reply(call("text", **arguments)), "Sent.")
    agent = make(script, recorder("text", [], {"account": 987654321}))
    agent.run("Text 15550123987.", run_id="r", context={"customer": 4242424242})
    export = agent.runs.export("r", redact=stand_ins())
    for digits in ("15550123987", "507351", "0.1278", "987654321", "4242424242"):
        assert digits not in export

    other = make(script, recorder("text", []))
    other.runs.load(export)
    asked, called = other.runs.get("r").messages[:2]
    [input] = [each.input for each in called.tool_calls]
    assert input["phone"] == int(re.search(r"\d+", asked.content)[0])
    assert (int(input["place"][0]), input["amount"]) == (-51, 1299.95)
    assert other.replay("r").divergence is None

    masked = agent.runs.export("r", redact=lambda text: re.sub(r"\d{11}", "[phone]", text))
    assert '"phone": "[phone]"' in json.dumps(json.loads(masked))
