"""Answers and forks, sent as the forms that the pages hold."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from threading import Event

import pytest

from tests.support.kit import ANY_OBJECT, by_step, call, make, pending, recorder, reply, results
from turnwheel import HumanReviewRequest, OutcomeUnknown, Retry, Tool
from turnwheel.declared import load_agent

TOOLS = """
from turnwheel import ToolCall
script = lambda request: ToolCall("c1", "refund", {})
def refund() -> None: "Refund."
"""
AGENT = """
id = "a"
model = "scripted:edited_tools:script"
tools = [{use = "edited_tools:refund", require_approval = true}]
"""


def forms(client, path="/inbox"):
    """The fields of a page's answer forms, by action."""
    found = re.findall('action="answer">(.*?)</form>', client.get(path).text, re.DOTALL)
    fields = [dict(re.findall(r'name="(\w+)" value="(.*?)"', form)) for form in found]
    return {each["action"]: {k: unescape(v) for k, v in each.items()} for each in fields}


def send(client, action, /, **fields):
    return client.post("/answer", data=forms(client)[action] | fields)


def test_clicks_that_race_answer_once(connect, agent):
    client = connect(agent.runs, agent=agent)
    form = forms(client)["approve"]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: client.post("/answer", data=form), range(4)))
    assert sorted(response.is_success for response in responses) == [False, False, False, True]
    assert [each.trigger for each in agent.runs.history("r1")].count("answer") == 1


def test_a_stale_form_does_not_fit_the_next_pause(connect):
    tries = []

    def charge(input, ctx):
        tries.append(input)
        raise OutcomeUnknown("No reply")

    agent = make([reply(call("charge")), "Done."], Tool("charge", "Pay.", ANY_OBJECT, charge))
    agent.run("Go.", run_id="r1")
    client = connect(agent.runs)
    again = forms(client)["approve"]
    client.post("/answer", data=again).raise_for_status()
    agent.recover()
    assert pending(agent.runs.get("r1")) == [("c1", "interrupted")]

    response = client.post("/answer", data=again)
    assert response.status_code == 409
    assert "Nothing was changed: this was already answered" in response.text
    send(client, "output", text="charged\r\nonce").raise_for_status()
    agent.recover()
    assert results(agent.runs.get("r1")) == {"c1": "charged\nonce"}
    assert len(tries) == 2


@pytest.mark.parametrize(
    "fields",
    [{"text": text} for text in ("null", "[]", " ", '{"amount": NaN}', "x" * (2**20 + 1))]
    + [{"text": "{}", "pause": ""}, {"action": "shrug"}],
)
def test_a_bad_answer_changes_nothing(connect, agent, fields):
    before = agent.runs.get("r1")
    response = send(connect(agent.runs, agent=agent), "edit", **fields)
    assert response.status_code == 400 and 'role="alert"' in response.text
    assert agent.runs.get("r1") == before


def test_a_gated_external_call_takes_an_approval_and_then_an_output(connect):
    agent = make(
        [reply(call("ship"))], Tool.external("ship", "Ship.", ANY_OBJECT, require_approval=True)
    )
    agent.run("Go.", run_id="r1")
    client = connect(agent.runs)
    assert "ready for a worker" not in send(client, "approve").text
    assert forms(client).keys() == {"output", "reject"}
    assert "ready for a worker" in send(client, "output", text="shipped").text
    assert results(agent.runs.get("r1")) == {"c1": "shipped"}


def test_a_review_is_answered_and_then_accepted(connect):
    agent = make(["Draft one", "Draft two"], human_review=lambda _: HumanReviewRequest("Tone"))
    agent.run("Write.", run_id="r1")
    client = connect(agent.runs)
    assert "Draft one" in client.get("/inbox").text
    send(client, "reply", text="Be kinder").raise_for_status()
    agent.recover()
    assert agent.client.requests[-1].messages[-1].content == "Be kinder"
    assert "Be kinder" not in client.get("/inbox").text
    send(client, "accept").raise_for_status()
    assert client.get("/run?id=r1").text.count("hidden from the user") == 2
    assert agent.runs.get("r1").output == "Draft two"


def test_a_sub_agent_is_answered_through_its_root(connect, agent, refunds):
    boss = make(by_step(reply(call("support", input="Refund.")), "Done."), agent.as_tool(), id="b")
    boss.run("Go.", run_id="root")
    (child,) = boss.runs.list(parent_id="root")
    client = connect(boss.runs, agent=agent)  # not the root's agent, so a worker must carry on
    assert client.get("/inbox").text.count('class="question ') == 1
    assert child.id in client.get("/run?id=root").text
    assert not forms(client, f"/run?id={child.id}")
    assert forms(client)["approve"]["call"] == "c1/c1"
    assert "ready for a worker" in send(client, "approve").text
    boss.recover()
    assert refunds == [{"amount": 49}]


def test_the_page_comes_back_while_the_tool_still_runs(connect):
    started, finish = Event(), Event()

    def slow(input, ctx):
        started.set()
        finish.wait(30)

    tool = Tool("slow", "Wait.", ANY_OBJECT, slow, require_approval=True)
    agent = make([reply(call("slow")), "Done."], tool)
    agent.run("Go.", run_id="r1")
    assert "carries on" in send(connect(agent.runs, agent=agent), "approve").text
    assert started.wait(30) and agent.runs.get("r1").run.status == "awaiting_tools"
    finish.set()


def test_an_agent_that_cannot_run_the_call_says_so(connect, agent):
    changed = make([], recorder("other", []), store=agent.runs.store)
    assert "no longer fits" in send(connect(agent.runs, agent=changed), "approve").text
    assert pending(agent.runs.get("r1")) == [("c1", "approval")]


def test_a_fork_sent_twice_is_made_once_and_needs_the_agent(connect, agent):
    form = {"id": "r1", "seq": "0", "name": "r2", "text": "In euros."}
    assert "--agent" in connect(agent.runs).post("/fork", data=form).text
    client = connect(agent.runs, agent=agent)
    for wrong, says in [({"name": " "}, "id is blank"), ({"output": "paid"}, "Choose the call")]:
        assert says in client.post("/fork", data=form | wrong).text
    assert [client.post("/fork", data=form).status_code for _ in range(2)] == [200, 409]
    assert agent.runs.get("r2").messages[1].content == "In euros."
    assert 'href="run?id=r2"' in client.get("/run?id=r1").text


@pytest.mark.parametrize("edited", ["agent.toml", "edited_tools.py"])
def test_code_that_was_edited_drives_nothing(connect, tmp_path, monkeypatch, edited):
    (tmp_path / "edited_tools.py").write_text(TOOLS)
    (file := tmp_path / "agent.toml").write_text(AGENT)
    monkeypatch.setattr(sys, "path", [*sys.path])
    agent = load_agent(file, store="memory:")
    agent.run("Refund me.", run_id="r1")
    client = connect(agent.runs, agent=agent, target=str(file))
    fork = {"id": "r1", "seq": "0"}
    assert client.post("/fork", data=fork | {"name": "before"}).is_success

    os.utime(tmp_path / edited, (1, 1))
    assert f"{edited} has changed" in client.post("/fork", data=fork | {"name": "after"}).text
    answer = client.post("/answer", data=forms(client, "/run?id=r1")["approve"])
    assert "left for a worker" in answer.text
    assert "r1" in [run.id for run in agent.runs.list(due=True)]


def test_a_card_does_not_show_a_checks_note_as_the_users(connect):
    def check(output, view):
        raise Retry("Promise nothing.")

    agent = make(["We owe you."], check_output=check, human_review=lambda ctx: True)
    agent.runs.send(agent.run("Go"), "Any news?")
    page = connect(agent.runs).get("/inbox").text
    assert "Any news?" in page and "Promise nothing." not in page
