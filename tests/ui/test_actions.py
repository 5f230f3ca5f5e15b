"""Answers and forks, sent as the forms that the pages hold."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from threading import Event
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.kit import (
    ANY_OBJECT,
    Clock,
    by_step,
    call,
    make,
    pending,
    recorder,
    reply,
    results,
    tool,
)
from tests.ui.conftest import words
from turnwheel import (
    AgentError,
    Compaction,
    HumanReviewRequest,
    OutcomeUnknown,
    Retry,
    Tool,
    ToolDecision,
    define_tool,
    open_runs,
)
from turnwheel.cli import showcase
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
    found = re.findall('action="answer"(.*?)</form>', client.get(path).text, re.DOTALL)
    fields = [dict(re.findall(r'name="(\w+)" value="(.*?)"', form)) for form in found]
    return {each["action"]: {k: unescape(v) for k, v in each.items()} for each in fields}


def send(client, action, /, **fields):
    return client.post("/answer", data=forms(client)[action] | fields)


def fate(client, form):
    """What an open page is told about a card that it shows."""
    page = client.get("/inbox", params={"shown": form["question"]}).text
    return words(re.search("data-for=.*?<span>(.*?)</span>", page)[1])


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
    assert "too late, and changed nothing. Approved by inspector." in response.text
    send(client, "output", text="charged\r\nonce").raise_for_status()
    agent.recover()
    assert results(agent.runs.get("r1")) == {"c1": "charged\nonce"}
    assert len(tries) == 2


@pytest.mark.parametrize(
    "fields",
    [{"text": text} for text in ("null", "[]", " ", '{"amount": NaN}', "x" * (2**20 + 1))]
    + [{"text": "{}", "question": ""}, {"action": "shrug"}],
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
    send(client, "approve").raise_for_status()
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
    assert '"c1/c1"' in forms(client)["approve"]["question"]
    assert "Asked by the sub-agent support , whose task is Refund." in words(
        client.get("/inbox").text
    )
    card = forms(client)["approve"]
    assert "refund has not run. The run is ready for a worker" in send(client, "approve").text
    boss.recover()
    assert fate(client, card) == "Approved by inspector. refund ran. The run has completed."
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


@pytest.mark.parametrize("in_sub_agent", [False, True])
@pytest.mark.parametrize(
    ("ending", "says"),
    [
        ("approve", "Approved by Ann. pay ran. The run has completed."),
        (
            "fail",
            'Approved as edited to {"n": 0}. pay failed: “division by zero” The run has completed.',
        ),
        ("reject", "Rejected by Bo. pay did not run. The run has completed."),
        ("lapse", "Expired. pay has not run."),
        ("expire", "Expired. pay did not run. The run has completed."),
        ("cancel", "Cancelled. pay did not run. The run was cancelled."),
        ("delete", "Deleted. The run is no longer in the store."),
        ("replace", "Deleted. The run is no longer in the store."),
    ],
)
def test_a_card_says_what_became_of_its_question(connect, in_sub_agent, ending, says):
    clock, id = Clock(), "s/c1" if in_sub_agent else "c1"
    pay = tool("pay", lambda input, ctx: 1 / input["n"], require_approval=True, expires_after=60)
    agent = make(by_step(call("pay", n=1), "Done."), pay, setup=clock.setup)
    if in_sub_agent:
        script = by_step(call("support", "s", input="Pay."), "Done.")
        agent = make(script, agent.as_tool(), id="boss", setup=clock.setup)
    paused, client = agent.run("Go.", run_id="r1"), connect(agent.runs)
    card = forms(client)["approve"]
    {
        "approve": lambda: agent.continue_run(paused, approvals=[ToolDecision(id, by="Ann")]),
        "fail": lambda: agent.continue_run(paused, approvals=[ToolDecision(id, input={"n": 0})]),
        "reject": lambda: agent.continue_run(paused, rejections=[ToolDecision(id, by="Bo")]),
        "lapse": lambda: clock.advance(60),
        "expire": lambda: (clock.advance(60), agent.recover()),
        "cancel": lambda: agent.runs.cancel("r1"),
        "delete": lambda: agent.runs.delete("r1"),
        "replace": lambda: (agent.runs.delete("r1"), agent.run("Again.", run_id="r1")),
    }[ending]()
    assert fate(client, card) == says
    late = client.post("/answer", data=card)
    assert late.status_code == 409 and says.partition(".")[0] in unescape(late.text)


def test_an_edit_that_a_validator_alters_says_that_nothing_ran(connect):
    @define_tool(require_approval=True)
    def pay(amount: Annotated[float, AfterValidator(round)]) -> str:
        """Pay."""
        return "paid"

    agent = make([call("pay", amount=49)], pay)
    agent.run("Go.", run_id="r1")
    client = connect(agent.runs)
    card = forms(client)["edit"] | {"text": '{"amount": 5.4}'}
    assert "<del>49" in client.post("/preview", data=card).text
    client.post("/answer", data=card).raise_for_status()
    agent.recover()
    assert fate(client, card).endswith("inspector. Nothing ran: pay asks for approval again.")
    client.post("/answer", data=(card := forms(client)["approve"])).raise_for_status()
    agent.client.generate = lambda request: 1 / 0
    with pytest.raises(AgentError):
        agent.continue_run("r1")
    assert fate(client, card).endswith("pay ran. The run failed: division by zero")


def test_a_card_shows_how_a_long_message_ends(connect, agent):
    agent.runs.send("r1", "Some words. " * 1000 + "STOP, wrong order")
    assert "STOP, wrong order" in connect(agent.runs).get("/inbox").text


def test_each_question_of_the_demo_can_be_answered_to_its_end(connect):
    runs = open_runs("memory:")
    runs.on_due.append(showcase.fill(runs.store))
    client = connect(runs)
    for _ in range(3):
        assert "refund ran. The run has completed." in send(client, "approve").text
    assert runs.get("chat-with-an-edit").output == "Your refund is on its way."


def test_an_answer_given_while_another_call_runs_is_kept(connect, refunds):
    def slow(input, ctx):
        seen.append(words(client.post("/answer", data=second).text))

    tools = (
        tool("slow", slow, require_approval=True),
        recorder("pay", refunds, require_approval=True),
    )
    agent, seen = make([reply(call("slow"), call("pay", "c2")), "Done."], *tools), []
    paused, client = agent.run("Go.", run_id="r1"), connect(agent.runs)
    second = forms(client)["approve"]
    agent.continue_run(paused, approvals=["c1"])
    assert "Answered, and waiting for other calls. pay has not run. The run carries on." in seen[0]
    assert fate(client, second) == "Approved by inspector. pay ran. The run has completed."


def test_a_fork_that_would_change_nothing_is_refused(connect):
    def script(request):
        return call("read", "") if request.tools else "A summary."

    read = recorder("read", [], "word " * 200)
    agent = make(script, read, compaction=Compaction(1000, keep=2), max_steps=10)
    first = agent.run("Go.", run_id="r1").messages[2].tool_call_id
    form = {"id": "r1", "name": "r2", "call": first, "output": "Other."}
    response = connect(agent.runs, agent=agent).post("/fork", data=form)
    assert response.status_code == 400 and "summar" in response.text
    assert [run.id for run in agent.runs.list()] == ["r1"]
