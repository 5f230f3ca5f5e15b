"""The commands that search, count, replay and rerun many runs, and the pytest plugin."""

import json
import re
import sqlite3
import subprocess
import sys
from base64 import b64encode
from contextlib import closing

import pytest
from attrs import evolve

from tests.cli import agents
from tests.cli.test_terminal import ROOT, Terminal
from tests.support.kit import call, make, recorder
from turnwheel import Budget, Compaction, ConfigError, Sleep, create_agent, define_tool
from turnwheel.testing import assert_replays

HERE = "tests.cli.test_many_runs"
ungated = evolve(agents.curt, tools=[agents.lookup, agents.pay])
described = evolve(
    agents.curt, tools=[define_tool(agents.lookup, description="Find it."), agents.shop.tools[1]]
)


def lookup(order_id: str) -> dict:
    """Look up an order."""
    return {"total": 50}


def nap():
    return Sleep(3600)


def pry():
    breakpoint()
    return "seen"


def length(result):
    return len(result.output or "")


def no_number(result):
    return float("nan")


dearer = evolve(agents.shop, tools=[lookup, agents.shop.tools[1]])
nap_script = agents.after([call("nap"), call("pay", "c2", amount=1)])
sleepy = evolve(
    agents.shop,
    model=f"scripted:{HERE}:nap_script",
    tools=[nap, define_tool(agents.pay, require_approval=True, expires_after=7200)],
)
pry_script = agents.after(call("pry"))
prying = evolve(agents.shop, model=f"scripted:{HERE}:pry_script", tools=[pry])


@pytest.fixture
def three(cli, folder):
    """Runs that were approved, rejected and cut short, with their exports in `runs`."""
    for id, answer in ("a", "--approve"), ("b", "--reject"):
        cli(f"run @shop 'Order {id}' --id {id}", code=3)
        cli(f"continue @shop {id} {answer} c2")
    cli("run @shop 'Order c' --id c --max-steps 1", code=4)
    for id in "abc":
        cli(f"export {id} -o runs/{id}.json")


def test_runs_and_stats_tell_what_happened(cli, three):
    cli("run @hostile hi --id h", code=3)
    cli("fork @shop a --at 8 --id f", code=3)
    listed = cli("runs").stdout
    for row in ("b .* pay rejected +Order b", "c .* max_steps:1", "h .* echo failed", "f .* fork"):
        assert re.search(f"^{row}", listed, re.M), listed
    (found,) = cli("runs --json --text 'ORDER B' --since today").data
    assert (found["id"], found["rejections"], found["tool_errors"]) == ("b", ["pay"], [])
    assert [run["id"] for run in cli("runs --json --errored").data] == ["h"]
    assert cli("runs --json --until yesterday").data == []
    assert "could be" in cli("runs --since 01/02/2026", code=2).stderr
    assert re.search(r"pay +3 +0 +1 \(33.3%\)", cli("stats --by tool").stdout)
    (row,) = cli("stats --json --agent shop").data
    assert (row["count"], row["total_tokens"], row["unpriced"]) == (4, 6200, 2)


def test_a_dump_follows_the_store(cli, three, folder):
    def rows(sql):
        with closing(sqlite3.connect("tables.db")) as db:
            return db.execute(sql).fetchall()

    cli("run @boss Zanzibar --id z", code=3)
    assert cli("dump tables.db --json").data == {"written": 5, "unchanged": 0, "dropped": 0}
    assert (folder / "tables.db").stat().st_mode & 0o777 == 0o600
    assert rows("SELECT run_id FROM calls WHERE outcome = 'rejected'") == [("b",)]
    for table in ("runs", "steps"):
        assert rows(f"SELECT sum(total_tokens) FROM {table}") == [(8700,)]
    searched = "SELECT run_id FROM messages WHERE id IN (SELECT rowid FROM messages_fts('{}'))"
    assert rows(searched.format("zanzibar")) == [("z",)]
    cli("delete z --yes")
    cli("follow-up @shop a Quince")
    assert cli("dump tables.db --json").data == {"written": 1, "unchanged": 2, "dropped": 2}
    assert rows(searched.format("quince")) == [("a",), ("a",)]
    assert b"zanzibar" not in (folder / "tables.db").read_bytes().lower()
    assert cli("dump tables.db --json --rejected").data["dropped"] == 0
    assert rows("SELECT count(*) FROM runs WHERE date(created) IS NOT NULL") == [(3,)]
    assert "not a dump" in cli("dump .turnwheel/runs.db", code=1).stderr
    assert "not a database" in cli("dump runs/a.json", code=1).stderr


def test_a_filtered_dump_drops_a_deleted_run_whose_id_is_in_use_again(cli, folder):
    cli("run @shop Zanzibar --id z", code=3)
    cli("fork @shop z --id kept", code=3)
    cli("dump tables.db")
    cli("delete z --yes")
    cli("run @shop Quince --id z", code=3)
    assert cli("dump tables.db --json --rejected").data["dropped"] == 1
    with closing(sqlite3.connect("tables.db")) as db:
        assert db.execute("SELECT id FROM runs").fetchall() == [("kept",)]


def test_timers_and_deadlines_are_shown(cli):
    cli(f"run {HERE}:sleepy hi --id z", code=3)
    assert re.search(r"due \d{4}-", cli("runs").stdout)
    shown = cli("show z").stdout
    for part in ("nap sleeps until", "It wakes at", "expires after 2.0h", "With no answer by"):
        assert part in shown


def test_replay_all_groups_runs_by_what_changed(cli, three):
    for source in ("--all", "runs"):
        shown = cli(f"replay {HERE}:ungated {source}", code=5).stdout
        assert "3 runs: the instructions changed" in shown
        assert "2 runs: pay no longer asks for approval" in shown
    cli("replay @curt --all --ignore instructions")
    summary = cli(
        f"replay {HERE}:ungated --all --rejected --ignore instructions --json", code=5
    ).data
    assert [(group["kind"], group["runs"]) for group in summary["groups"]] == [("gate", ["b"])]
    cli("replay @shop", code=2)
    cli("replay @shop a --tool pay", code=2)


def test_there_is_no_false_all_clear(cli, three, folder):
    assert "nothing was replayed" in cli("replay @shop --all --text absent", code=1).stderr
    assert "never ran" in cli("replay @shop b --live pay", code=1).stderr
    assert "never ran" in cli("replay @shop --all --rejected --live pay", code=1).stderr
    cli("fork @shop a --at 5 --id f", code=3)
    assert "Not checked: snapshots 0 to 5" in cli("replay @shop f").stdout
    cli("fork @shop a --id whole")
    cli("export whole -o whole.json")
    with pytest.raises(AssertionError, match="no decision to check"):
        assert_replays(agents.curt, "whole.json")
    (folder / "runs/cut.json").write_text("{")
    assert "cut.json was not replayed" in cli("replay @shop runs", code=1).stdout


def test_a_limit_hides_no_other_change_and_a_repeated_one_is_told_once(three):
    today = create_agent(evolve(ungated, budget=Budget(tokens=1)))
    report = today.replay("a")
    assert [each.summary for each in report.divergences if each.kind != "limit"] == [
        "the instructions changed",
        "pay no longer asks for approval",
    ]
    assert "limit" in {each.kind for each in report.divergences}
    assert report.divergence is report.divergences[0]
    with pytest.raises(ConfigError, match="The kinds"):
        today.replay("a", ignore=["prompt"])


def test_compaction_is_replayed_counted_and_shown(cli, sqlite_url):
    more = call("read_result", "c2", tool_call_id="c1", offset=100)
    replies = iter([call("look"), more])
    big, store = recorder("look", [], "x" * 3000), f"--store {sqlite_url}"
    settings = Compaction(500, keep=1, model="test/small")
    agent = make(
        lambda r: (r.cache_key and next(replies, 0)) or "so " * 200,
        big,
        store=sqlite_url,
        compaction=settings,
    )
    agent.run("Go", run_id="r")
    for _ in range(3):
        agent.follow_up("r", "More")
    assert agent.replay("r").divergence is None
    plain = make([], big, store=sqlite_url)
    assert "compaction" in {each.kind for each in plain.replay("r").divergences}
    assert re.search(r"request_summary .* test/small summarises", cli(f"show r {store}").stdout)
    assert "test/small" in cli(f"stats --by model {store}").stdout


def test_rerecord_rewrites_only_what_is_accepted(cli, three, folder):
    def outcomes(line, code=0):
        return [row["outcome"] for row in cli(f"rerecord {line} --json", code=code).data]

    before = (folder / "runs/a.json").read_bytes()
    assert outcomes(f"{HERE}:described runs --accept tools", 5) == ["not_accepted"] * 3
    both = "--accept instructions --accept"
    assert outcomes(f"{HERE}:ungated runs/a.json {both} gate", 5) == ["other_path"]
    assert (folder / "runs/a.json").read_bytes() == before
    assert outcomes(f"{HERE}:described runs {both} tools") == ["rewritten"] * 3
    assert outcomes(f"{HERE}:described runs") == ["unchanged"] * 3
    assert cli("diff a runs/a.json --ids").stdout == ""
    cli("replay @shop runs", code=5)
    outcomes(f"{HERE}:dearer runs {both} tools --accept tool_result --live lookup")
    cli(f"replay {HERE}:dearer runs --live lookup")
    assert '{"total":50}' in cli("show runs/a.json").stdout


def test_rerun_sets_old_beside_new(cli, three, paid):
    shown = cli(f"rerun @curt --score {HERE}:length --concurrency 2").stdout
    assert re.search(r"^a +same +3 → 3 +2,500 → 2,500", shown, re.M), shown
    assert "3 runs: 3 same." in shown and paid() == ["49"]
    (report,) = cli(
        "rerun @curt a --model scripted:tests.cli.agents:parrot_script --json", code=5
    ).data
    assert (report["outcome"], report["new"]["answers"]) == ("other_calls", ["Heard: Order a"])
    assert (
        len(cli("runs --json --store sqlite:///.turnwheel/reruns.db --label rerun_of=a").data) == 2
    )
    assert "own" in cli("rerun @curt --into sqlite:///.turnwheel/runs.db", code=1).stderr


def test_a_score_that_json_cannot_hold_is_an_error(cli, three):
    (report,) = cli(f"rerun @curt a --score {HERE}:no_number --json", code=1).data
    assert report["old"]["score"] is report["new"]["score"] is None


def test_unfinished_reruns_do_not_pass_for_a_saving(cli, three):
    shown = cli("rerun @curt b a --max-cost 0", code=1).stdout
    assert re.search(r"^a +unfinished +3 → 0", shown, re.M) and "\nfinished\n" in shown


def test_the_reruns_of_an_encrypted_store_are_encrypted(cli, folder, monkeypatch):
    monkeypatch.setenv("TURNWHEEL_KEYS", b64encode(bytes(32)).decode())
    monkeypatch.setenv("TURNWHEEL_STORE", "encrypted+sqlite:///secret.db")
    cli("run @parrot Zanzibar")
    assert "1 same" in cli("rerun @parrot").stdout
    stored = b"".join(file.read_bytes() for file in folder.glob(".turnwheel/reruns*"))
    assert b"rerun_of" in stored and b"Zanzibar" not in stored


def test_show_and_diff(cli, three, folder):
    cli("run @shop 'Order a' --id twin", code=3)
    assert "turnwheel approve" in cli("show twin").stdout
    cli("export twin -o twin.json")
    for line in ("show twin --at 3", "show a --at 9", "show twin.json"):
        assert "$ turnwheel" not in cli(line).stdout
    assert cli("diff a@9 twin.json").stdout == ""
    assert '+run.id: "twin"' in cli("diff a@9 twin --ids", code=5).stdout
    assert "settings" not in cli("show a --request 0").stdout
    cli("run @hostile hi --id h", code=3)
    assert "raise ValueError(text)" in cli("show h --full").stdout
    assert "Order" not in cli("export a --redact").stdout
    assert "Be kind." in cli("export a --redact --agent @shop").stdout
    (folder / "bad.json").write_text(json.dumps({"turnwheel": 2}))
    cli("import bad.json --store sqlite:///new.db", code=1)
    assert not (folder / "new.db").exists()


def test_the_plugin_collects_a_folder(three, folder):
    (folder / "test_it.py").write_text(f"""
from {HERE} import agents, create_agent, ungated
from turnwheel.testing import ReplaySuite
test_good = ReplaySuite(create_agent(agents.shop), "runs", live_tools=["lookup"])
test_bad = ReplaySuite(ungated, "runs", ignore=["instructions"])
""")
    command = [sys.executable, "-m", "pytest", "-q", "-o", f"pythonpath={ROOT}", "test_it.py"]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    assert "2 failed, 5 passed" in shown and "test_bad::a.json" in shown, shown
    assert "pay no longer asks for approval" in shown


def test_the_spinner_leaves_a_debuggers_prompt_alone():
    with Terminal("run", f"{HERE}:prying", "hi") as terminal:
        terminal.expect("(Pdb) ", then="!import time; time.sleep(0.3); print(6 * 7)")
        start = terminal.position
        terminal.expect("42")
        assert b"running pry" not in terminal.seen[start:]
        terminal.expect("(Pdb) ", then="c")
        terminal.expect("completed")


def test_a_search_shows_what_matched(cli):
    cli("run @shop 'Where is my kettle?' --id a", code=3)
    assert re.search(r"match\n.*@\d+ Paying now\.", cli("runs --text paying").stdout)
    assert cli("runs --text KETTLE --json").data[0]["hit"]["words"] == "kettle"


def test_what_an_agent_prints_stays_out_of_the_json(cli, folder):
    (folder / "noisy.py").write_text("from tests.cli.agents import shop\nprint('Loading...')\n")
    cli("run @shop hi --id a", code=3)
    replayed = cli("replay noisy:shop a --json")
    assert replayed.data["divergence"] is None and "Loading" in replayed.stderr
