"""`runs.questions` lists what a person can answer, and nothing else."""

import json

import pytest
from click.testing import CliRunner

from tests.support import kit
from tests.support.kit import by_step, call, recorder, tool
from turnwheel import HumanReviewRequest, InvalidValue, OutcomeUnknown, Sleep, ToolOutput
from turnwheel.cli import main
from turnwheel.services import listing


def lose(input, ctx):
    raise OutcomeUnknown("No reply came.")


def desk(store="memory:", clock=None):
    """Its model makes the calls that the request names."""

    def model(request):
        if request.messages[-1].role == "tool":
            return "Done."
        names = request.messages[-1].content.split()
        calls = [call(name, f"c{n}", input="pay") for n, name in enumerate(names)]
        return "A draft." if names == ["review"] else calls

    pay = recorder("pay", [], require_approval=True)
    return kit.make(
        model,
        pay,
        recorder("hurry", [], require_approval=True, expires_after=60),
        tool("sign", None, require_approval=True),
        tool("nap", lambda *_: Sleep(3600)),
        tool("wire", lose),
        kit.make(by_step(call("pay"), "Paid."), pay, id="child").as_tool(),
        human_review=lambda ctx: (
            HumanReviewRequest("Read it.") if ctx.response.message.content == "A draft." else None
        ),
        store=store,
        setup=clock and clock.setup,
    )


def listed(agent, **filters):
    return [(q.run_id, q.kind, q.call and q.call.id) for q in agent.runs.questions(**filters)]


def test_each_kind_is_listed_once_in_the_order_of_asking(store_url):
    clock = kit.Clock()
    with desk(store_url, clock) as agent:
        agent.submit("pay", run_id="oldest")
        for text in ("nap", "nap pay", "child", "wire", "review", "hurry"):
            clock.advance(1)
            agent.run(text, run_id=text, labels={"tenant": text})
        agent.runs.cancel(agent.run("pay"))
        clock.advance(1)
        agent.recover()
        assert listed(agent) == [
            ("nap pay", "approval", "c1"),
            ("child", "approval", "c0/c1"),
            ("wire", "interrupted", "c0"),
            ("review", "review", None),
            ("hurry", "approval", "c0"),
            ("oldest", "approval", "c0"),
        ]
        assert listed(agent, labels={"tenant": "wire"}) == [("wire", "interrupted", "c0")]
        assert listed(agent, agent_id="child") == []
        clock.advance(60)  # The deadline passes, though no worker has come by.
        for each in agent.runs.questions():
            answer = {"rejections": [each.call.id]} if each.call else {"accept": True}
            agent.runs.answer(each.run_id, pause_id=each.pause_id, **answer)
        assert listed(agent) == []


def test_an_id_lasts_as_long_as_its_question():
    agent = desk()

    def ids():
        return {question.call.id: question.id for question in agent.runs.questions()}

    agent.run("pay sign wire", run_id="r")
    first = ids()
    assert len(set(first.values())) == 3
    agent.continue_run(agent.runs.get("r"), approvals=["c1", "c2"])  # Both ask something new.
    second = ids()
    assert [second[id] == first[id] for id in first] == [True, False, False]
    agent.continue_run("r", tool_outputs=[ToolOutput("c1", "Signed.")])
    assert ids() == {"c0": first["c0"], "c2": second["c2"]}
    agent.fork("r")
    assert len({question.id for question in agent.runs.questions()}) == 4


def test_a_background_call_asks_on_its_own_run_with_what_the_user_wrote_since():
    def model(request):
        return call("refund") if request.messages[-1].content == "Refund me." else "Noted."

    agent = kit.make(model, recorder("refund", [], require_approval=True, background=True))
    (run_id,) = agent.run("Refund me.", run_id="chat", labels={"tenant": "a"}).background
    agent.recover()
    agent.follow_up("chat", "Wait, wrong order.")
    (question,) = agent.runs.questions(agent_id="support", labels={"tenant": "a"})
    assert (question.run_id, question.call.name) == (run_id, "refund")
    assert [message.content for message in question.waiting_messages] == ["Wait, wrong order."]


def test_sleepers_are_never_read(store_url, monkeypatch):
    with desk(store_url) as agent:
        for text in ("nap", "pay", "nap"):
            agent.run(text)
        loaded, load = [], listing.load
        monkeypatch.setattr(listing, "load", lambda *given: loaded.append(given) or load(*given))
        assert len(listed(agent)) == len(loaded) == 1


def test_bad_filters_are_refused_at_once():
    with pytest.raises(InvalidValue, match="abel"):
        desk().runs.questions(labels={"tenant": 7})


def test_the_command_line_lists_them(sqlite_url):
    def questions(*more):
        return CliRunner().invoke(main, ["questions", "--store", sqlite_url, *more])

    desk(sqlite_url).run("pay nap", run_id="r", labels={"tenant": "a"})
    assert "pay: Tool requires approval" in questions().stdout
    (question,) = json.loads(questions("--json", "--agent", "support").stdout)
    assert (question["run_id"], question["call"]["input"]) == ("r", {"input": "pay"})
    assert "Nothing waits" in questions("--label", "tenant=b").stderr
