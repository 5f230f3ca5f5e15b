import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.cli import agents
from turnwheel import create_agent, open_runs
from turnwheel.cli import main

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def ids(result):
    return [run["id"] for run in result.data]


def test_runs_are_filtered(cli):
    cli("run @shop hi --id a --label tenant=acme", code=3)
    cli("run @parrot hi --id b --label tenant=zeta")
    assert ids(cli("runs --json")) == ["b", "a"]
    for filter in ("--status paused", "--agent shop", "--label tenant=acme --since 1h"):
        assert ids(cli(f"runs --json {filter}")) == ["a"]
    assert ids(cli("runs --json --older-than 1h")) == []
    assert "newest 1" in cli("runs --limit 1").stderr
    assert re.search(r"a +shop +paused +2 +2,500 +\$0.0250 .* tenant=acme", cli("runs").stdout)


def test_a_prefix_must_be_unique(cli):
    for id in ("ab", "abc", "ad"):
        cli(f"run @parrot hi --id {id}")
    assert "several runs" in cli("show a", code=1).stderr
    assert cli("show ab --json").data["run"]["id"] == "ab"


def test_show_gives_the_timeline_any_snapshot_and_any_request(cli):
    cli("run @shop hi --id a", code=3)
    assert re.search(r"2 +0 +request +[\d.]+m?s +1,200 +\$0.0125", cli("show a").stdout)
    early = cli("show a --at 3 --json").data
    assert (early["run"]["status"], len(early["history"])) == ("awaiting_tools", 4)
    assert [each["kind"] for each in early["timeline"]] == ["model"]
    assert "Paying now." in cli("show a --messages").stdout
    request = cli("show a --request 1").stdout
    assert "Be kind." in request and '{"total":49}' in request and "Paying" not in request
    assert len(cli("show a --request 0 --json").data["messages"]) == 1
    assert "Its last is 9" in cli("show a --at 99", code=1).stderr


def test_diff_tells_same_from_different(cli):
    cli("run @shop hi --id a", code=3)
    assert cli("diff a a@9").stdout == ""
    assert '+run.status: "paused"' in cli("diff a@3 a", code=5).stdout


def test_replay_takes_a_run_or_a_file_and_writes_nothing(cli, folder, paid):
    cli("run @shop hi --id a", code=3)
    cli("approve a c2 --agent @shop")
    assert "no divergence" in cli("replay @shop a").stdout
    assert '+"Be curt."' in cli("replay @curt a", code=5).stdout
    assert "finish_call" in cli("replay @shop a --step").stdout
    cli("export a -o a.json")
    report = cli("replay @curt a.json --json --store sqlite:///new.db", code=5).data
    assert report["divergence"]["kind"] == "instructions"
    assert paid() == ["49"] and not (folder / "new.db").exists()
    cli("replay @shop a.json --live pay")
    assert paid() == ["49", "49"]


def test_watch_follows_another_driver(cli, monkeypatch):
    cli("run @shop hi --id a", code=3)
    assert "hold_call" in cli("watch a", code=3).stdout
    with create_agent(agents.shop) as agent:
        other = threading.Timer(0.1, lambda: agent.continue_run("a", approvals=["c2"]))
        other.start()
        lines = cli("watch a --through-pauses", "--json").stdout.splitlines()
        other.join()
    assert [json.loads(line)["seq"] for line in lines] == list(range(16))


def test_an_export_moves_between_stores(cli, folder):
    cli("run @hostile hi --id a", code=3)
    cli("export a -o a.json")
    assert (folder / "a.json").stat().st_mode & 0o077 == 0
    assert "--force" in cli("export a -o a.json", code=1).stderr
    cli("import - --store sqlite:///b.db", input=cli("export a").stdout)
    with open_runs() as ours, open_runs("sqlite:///b.db") as theirs:
        assert theirs.export("a") == ours.export("a")
    cli("run @parrot hi --id a --store sqlite:///c.db")
    assert "different history" in cli("import a.json --store sqlite:///c.db", code=1).stderr


def test_a_run_of_the_crate_is_imported_and_answered(cli):
    recorded = Path(__file__).parents[1] / "engine/reference-runs/approval.json"
    paused = json.loads(recorded.read_bytes())["calls"][0]["result"]
    run = cli("import - --json", input=json.dumps(paused)).data["run"]
    assert "asks for approval" in cli("show", run["id"]).stdout
    cli("approve", run["id"], run["pause"]["pending_tool_calls"][0]["call"]["id"])
    assert ids(cli("runs --due --json")) == [run["id"]]


def test_copy_prune_and_delete(cli):
    cli("run @shop hi --id open --label tenant=acme", code=3)
    cli("run @parrot hi --id done --label tenant=acme")
    cli("run @parrot hi --id other")
    assert cli("copy sqlite:///.turnwheel/runs.db sqlite:///b.db").stdout == "Copied 3 runs.\n"
    assert cli("prune --older-than 1d --json").data == []
    assert cli("prune --older-than 0s --dry-run").stdout == "other\ndone\nWould delete 2 runs.\n"
    assert cli("prune --older-than 0s --label tenant=acme --json").data == ["done"]
    assert "--yes" in cli("delete oth", code=2).stderr
    assert cli("delete oth --yes --json").data == ["other"]
    cli("delete --yes --store sqlite:///b.db", code=2)
    cli("delete --label tenant=acme --yes --store sqlite:///b.db")
    assert ids(cli("runs --json --store sqlite:///b.db")) == ["other"]
    assert ids(cli("runs --json")) == ["open"]


@pytest.mark.parametrize(
    "line",
    [
        *("runs", "show a", "watch a", "diff a b", "export a", "replay @shop a", "ui"),
        *("approve a c", "cancel a", "send a hi", "continue @shop a", "recover @shop"),
        *("fork @shop a", "prune --older-than 1d", "delete a -y"),
        "copy sqlite:///missing.db sqlite:///new.db",
    ],
)
def test_a_missing_store_is_not_created(cli, folder, line):
    assert ".db" in cli(line, code=1).stderr
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    "line",
    [
        *("runs", "show a", "show a --full", "show a --messages", "show a --request 1"),
        *("watch a", "diff a@0 a", "replay @hostile a --step", "export a", "show a --json"),
        *("continue @hostile a", "continue @hostile a --reject c2 --json", "cancel a"),
    ],
)
def test_stored_text_stays_text(cli, line):
    with create_agent(agents.hostile) as agent:
        agent.run(agents.HOSTILE, run_id="a", labels={"x": "[bold red]x[/]"})
    code = {"watch a": 3, "diff a@0 a": 5, "continue @hostile a": 3}.get(line, 0)
    shown = cli(line, code=code).output
    assert not CONTROLS.search(shown)
    assert "[bold red]x[/]" in shown or line == "cancel a"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("run nowhere:agent hi", "No module named 'nowhere'"),
        ("run mine.py hi", "MODULE:NAME or FILE.toml"),
        ("run @shopp hi", "Did you mean 'shop'?"),
        ("run @lookup hi", "not an AgentDefinition"),
        ("run mine:agent hi", "mine.py, line 2"),
        ("run missing.toml hi", "missing.toml: No such file"),
        ("run @shop hi --model openai:x", "OPENAI_API_KEY"),
        ("run @shop hi --store mysql://me:hunter2222@db", "sqlite"),
        ("run @shop hi --budget-cost -1", "from 0 up"),
        ("import mine.py", "not valid JSON"),
        ("import missing.json", "No such file"),
        ("replay @shop missing.json", "No such file"),
    ],
)
def test_an_error_is_one_message(cli, folder, line, says):
    (folder / "mine.py").write_text("\n1 / 0\n")
    result = cli(line, code=1)
    assert says in result.stderr and "hunter2222" not in result.stderr
    assert len(result.output.splitlines()) == 1


def test_the_traceback_is_there_on_request(cli):
    with pytest.raises(Exception, match="nowhere"):
        cli("--traceback run nowhere:agent hi")


def test_plugins_and_machine(cli):
    assert "sqlite" in cli("plugins --json").data["stores"]
    assert re.search("client +scripted", cli("plugins").stdout)
    row = {"trigger": "pause", "source": "awaiting_tools", "dest": "paused", "guard": None}
    assert row in cli("machine --json").data["transitions"]
    assert re.search("pause +awaiting_tools +paused", cli("machine").stdout)
    assert cli("machine --mermaid").stdout.startswith("stateDiagram")


def test_ui_hands_over_to_the_server(cli, monkeypatch):
    open_runs().close()
    served = []
    monkeypatch.setattr("turnwheel.ui.serve", lambda runs, **options: served.append(options))
    cli("ui --read-only --port 8123 --agent @shop")
    assert served[0].pop("agent").definition is agents.shop
    assert served[0].pop("target") == "tests.cli.agents:shop"
    assert served == [{"read_only": True, "host": "127.0.0.1", "port": 8123, "originals": None}]
    monkeypatch.setitem(sys.modules, "turnwheel.ui", None)
    assert "pip install 'turnwheel[ui]'" in cli("ui", code=1).stderr


def test_every_option_has_help():
    for command in main.commands.values():
        assert command.help
        for option in command.params:
            assert option.param_type_name == "argument" or option.help or option.hidden


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "turnwheel", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Exit codes" in done.stdout
    assert not re.search(r"\| +(rich|httpx|mcp|sqlite_utils|starlette)$", done.stderr, re.M)
