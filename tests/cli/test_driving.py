import re
import shlex

import pytest


def suggested(result, verb):
    """The command that the output offers for `verb`."""
    lines = (line.removeprefix("  $ turnwheel ") for line in result.output.splitlines())
    return next(line for line in lines if line.startswith(verb))


def test_a_pipe_gets_only_the_output(cli):
    result = cli("run @parrot -", input=b"\xef\xbb\xbftwo\r\nlines\r\n")
    assert result.stdout == "Heard: two\nlines\n"
    assert "completed" in result.stderr


def test_the_printed_command_approves_once(cli, paid):
    paused = cli("run @shop hi --store sqlite:///my.db", code=3)
    assert paused.stdout == "" and '"amount": 49' in paused.stderr and paid() == []
    assert cli(suggested(paused, "approve")).stdout == "Heard: paid\n"
    assert "waits for no answer" in cli(suggested(paused, "approve"), code=1).stderr
    assert paid() == ["49"]


def test_an_answer_without_code_is_left_for_recover(cli, paid):
    cli("run @shop hi --id order-1", code=3)
    answered = cli("""approve ord c2 --by lead --input '{"amount": 20}'""")
    assert "turnwheel recover AGENT order-1" in answered.stdout and paid() == []
    assert [run["id"] for run in cli("runs --due --json").data] == ["order-1"]
    assert [run["status"] for run in cli("recover @shop --json").data] == ["completed"]
    assert paid() == ["20"]
    assert "approved c2 by lead" in cli("show ord").stdout
    assert cli("recover @shop --json").data == []


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("approve a", 2, "whole id"),
        ("approve a c", 1, "Pending: c2"),
        ("approve a c2 --input null", 2, "JSON object"),
        ('approve a c2 --input \'{"amount": "x"}\'', 1, "amount"),
        ("approve a c2 --pause old", 1, "another pause"),
        ("answer a", 2, "--output"),
        ("answer a --accept", 1, "`answer --output`"),
        ("answer a --output c2 paid", 1, "needs a decision"),
        ("follow-up @shop a more", 1, "`turnwheel send`"),
        ("continue @parrot a --approve c2", 1, "belongs to agent 'shop'"),
    ],
)
def test_a_wrong_answer_changes_nothing(cli, paid, line, code, says):
    before = cli("run @shop hi --id a --json", code=3).data
    assert says in cli(line, code=code).stderr
    assert cli("show a --json").data["seq"] == before["seq"] and paid() == []


def test_a_rejection_reaches_the_model(cli, paid):
    cli("run @shop hi --id a", code=3)
    assert "too much" in cli("reject a c2 --reason 'too much' --agent @shop").stdout
    assert paid() == []


def test_an_output_is_supplied_without_code(cli):
    cli("run @asker hi --id a", code=3)
    cli("answer a --output c1 -", input="blue\n")
    assert cli("continue @asker a").stdout == "Heard: blue\n"


def test_a_review_is_answered_without_code(cli):
    assert "Check the tone" in cli("run @reviewed hi --id a", code=3).stderr
    cli("answer a --reply warmer")
    cli("recover @reviewed a", code=3)
    assert "--accept must name the pause" in cli("answer a --accept", code=1).stderr
    cli(suggested(cli("show a"), "answer a --accept"))
    assert cli("show a --json").data["output"] == "Heard: warmer"


def test_a_second_try_must_name_its_pause(cli, paid):
    paused = cli("run @bank hi --id a", code=3)
    assert "asks whether it ran" in paused.stderr
    assert "Pass --pause" in cli("approve a c1 --agent @bank", code=1).stderr
    assert paid() == ["5"]
    assert cli(suggested(paused, "approve")).stdout == "Heard: wired\n"


def test_a_sub_agent_is_answered_through_its_parent(cli, paid):
    paused = cli("run @boss hi --id a", code=3)
    assert "c1/c2" in shlex.split(suggested(paused, "approve"))
    cli(suggested(paused, "approve"))
    assert paid() == ["49"] and "sub-agent" in cli("show a").stdout


def test_a_limit_fails_the_run_until_it_is_raised(cli):
    assert "max_tokens:1000" in cli("run @shop hi --id a --budget-tokens 1000", code=4).stderr
    cli("continue @shop a --budget-tokens 9000", code=3)


def test_a_model_failure_is_a_failed_run(cli):
    assert "No credit left." in cli("run @broken hi", code=4).stderr
    assert cli("run @broken hi --json", code=4).data["run"]["error"]["message"] == "No credit left."
    assert "No run was driven" in cli("recover @broken --retry-failed").output


def test_a_sweep_that_passes_over_a_run_is_an_error(cli):
    cli("run @parrot hi --submit --model openai:gpt-5-nano")
    assert "OPENAI_API_KEY" in cli("recover @parrot", code=1).stderr


def test_send_follow_up_and_cancel(cli):
    assert cli("run @parrot hi --id a --submit").stdout == "a\n"
    cli("send a 'one more thing'")
    assert cli("continue @parrot a").stdout == "Heard: one more thing\n"
    for _ in range(2):
        assert cli("follow-up @parrot a again --key k --json").data["run"]["step_count"] == 2
    cli("run @shop hi --id b", code=3)
    assert cli("cancel b --json").data["run"]["stop_reason"] == "cancelled"
    assert cli("send b late --json").data["run"]["status"] == "running"


def test_a_typed_output_prints_as_json(cli):
    assert cli("run @typed hi --json").data["output"] == {"dollars": 49}
    assert '"dollars": 49' in cli("run @typed hi").stdout


def test_an_agent_keeps_its_client_and_takes_the_named_store(cli, folder, monkeypatch):
    assert cli("run @bound hi").stdout == "Heard: hi\n"
    assert list(folder.iterdir()) == []
    monkeypatch.setenv("TURNWHEEL_STORE", "sqlite:///named.db")
    cli("""run @bound hi --id a --context '{"tier": 1}'""")
    assert cli("show a --json").data["run"]["context"] == {"tier": 1}


def test_a_fork_asks_before_it_moves_money(cli, paid):
    cli("run @shop hi --id a", code=3)
    fork = cli("fork @shop a --at 5 --output c1 free --message hurry --json", code=3).data
    assert fork["run"]["forked_from"] == {"run_id": "a", "seq": 5}
    assert [message["content"] for message in fork["messages"][2:4]] == ["free", "hurry"]
    cli("run @bank hi --id b", code=3)
    assert "is a fork" in cli("fork @bank b --at 0", code=3).stderr
    assert paid() == ["5"]
    assert "--live names 'wrie'" in cli("fork @bank b --live wrie", code=1).stderr
    assert cli("fork @bank b --at 0 --live wire").stdout == "Heard: wired\n"


def test_the_demo_needs_no_input_and_leaves_nothing(cli, folder, monkeypatch):
    monkeypatch.setenv("TURNWHEEL_STORE", "sqlite:///production.db")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    shown = cli("demo").stdout
    for part in (
        "model is scripted",
        "refund asks for approval",
        "I refunded $49.00",
        "no divergence",
    ):
        assert part in shown
    assert list(folder.iterdir()) == []


def test_the_demo_takes_a_model_and_a_store(cli):
    model = "scripted:tests.cli.agents:last_script"
    run = cli(f"demo --json --store sqlite:///d.db --model {model}").data
    assert run["output"].startswith("Heard: My kettle")
    assert cli("runs --json --store sqlite:///d.db").data[0]["id"] == run["run"]["id"]
    assert "OPENAI_API_KEY" in cli("demo --model openai:gpt-5-nano", code=1).stderr


def test_a_program_shows_who_asks_and_lists_its_calls(cli, paid):
    assert "Asked by batch, with\n    size: 25" in cli("run @batcher hi --id a", code=3).stderr
    shown = cli("show a").stdout
    assert re.search(r"batch c1\n +↳ +6 earlier calls", shown), shown
    assert re.search(r'↳ +pay \{"amount": 25\} · open', shown)
    assert cli("show a --full").stdout.count("↳") == 26
    cli("approve a c1/call_26 --agent @batcher")
    assert cli("show a --json").data["programs"]["c1"][-1]["outcome"] == "ok" and paid() == ["25"]


def test_a_background_call_is_answered_on_its_own_run(cli, paid):
    started = cli("run @patient hi --id a").stderr
    assert "turnwheel recover tests.cli.agents:patient" in started
    (run_id,) = re.findall(r"in the background: (\w+)", started)
    cli("recover @patient", code=3)
    assert f"turnwheel approve {run_id} c1" in cli("show", run_id).stdout
    cli(f"approve {run_id} c1 --agent @patient")
    assert "pay has ended in the background: ok" in cli("show a").stdout and paid() == ["5"]


def test_a_message_is_edited_and_an_answer_regenerated(cli):
    cli("run @parrot one --id a")
    cli("follow-up @parrot a two")
    assert "2 user\n  two" in cli("show a --messages").stdout
    assert cli("follow-up @parrot a deux --replacing 2").stdout == "Heard: deux\n"
    assert len(cli("regenerate @parrot a --json").data["messages"]) == 4
    cli("send a un --replacing 0")
    assert cli("continue @parrot a").stdout == "Heard: un\n"
