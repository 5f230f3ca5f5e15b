import json

import pytest

from tests.support.kit import ANY_OBJECT, call, make, pending, recorder, reply, results, tool
from turnwheel import (
    DefinitionMismatch,
    HumanReviewRequest,
    InvalidAnswer,
    OutcomeUnknown,
    RunNotFound,
    RuntimeContext,
    Tool,
    ToolDecision,
    ToolOutput,
    define_tool,
)

WAREHOUSE = Tool.external("warehouse", "", ANY_OBJECT)
COURIER = Tool.external("courier", "", ANY_OBJECT, require_approval=True)


def refund_tool(log):
    @define_tool(require_approval=True)
    def refund(amount: int, ctx: RuntimeContext) -> str:
        log.append((amount, ctx.decision.by))
        return "refunded"

    return refund


@pytest.fixture
def mixed(make):
    log = []
    calls = [call("refund", amount=40), call("warehouse", "c2"), call("courier", "c3")]
    agent = make(
        [[*calls, call("look", "c4")], "done"],
        refund_tool(log),
        WAREHOUSE,
        COURIER,
        recorder("look", []),
    )
    return agent, agent.run("go"), log


def test_ungated_calls_run_before_the_pause(mixed):
    _, paused, log = mixed
    assert paused.run.pause.kind == "tool_input"
    assert pending(paused) == [("c1", "approval"), ("c2", "external_output"), ("c3", "approval")]
    assert (list(results(paused)), log) == (["c4"], [])


def test_partial_answers_proceed_under_the_same_pause(mixed):
    agent, paused, log = mixed
    second = agent.continue_run(paused, approvals=[ToolDecision("c1", by="ops"), "c3"])
    assert log == [(40, "ops")]
    assert second.run.pause.id == paused.run.pause.id
    assert pending(second) == [("c2", "external_output"), ("c3", "external_output")]
    done = agent.continue_run(paused, tool_outputs=[ToolOutput("c3", 3), ToolOutput("c2", None)])
    assert list(results(done).items()) == [
        ("c1", "refunded"),
        ("c2", "null"),
        ("c3", "3"),
        ("c4", "ok"),
    ]
    assert agent.client.requests[-1].messages == done.messages[:-1]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"approvals": ["c1", "c9"]}, "No call 'c9'"),
        ({"approvals": ["c1", "c4"]}, "No call 'c4'"),
        ({"approvals": ["c1", "c1"]}, "more than once"),
        ({"approvals": ["c1"], "rejections": ["c1"]}, "more than once"),
        ({"approvals": ["c1"], "tool_outputs": [ToolOutput("c1", 1)]}, "more than once"),
        ({"approvals": ["c1", "c2"]}, "needs an output"),
        ({"approvals": ["c1"], "tool_outputs": [ToolOutput("c3", 1)]}, "needs a decision"),
        ({"tool_outputs": [ToolOutput("c1", 1)]}, "needs a decision"),
        ({"tool_outputs": [ToolOutput("c2", object())]}, "no JSON form"),
        ({"approvals": [ToolDecision("c1", input={"amount": "all"})]}, "amount"),
        ({"approvals": ["c1"], "pause_id": "pause_0"}, "another pause"),
        ({"approvals": ["c1"], "human_input": "hurry"}, "not on a review"),
        ({"approvals": [ToolDecision("c1", {"amount": 5})]}, "input="),
        ({"approvals": [ToolDecision("c1", False)]}, "rejections="),
        ({"approvals": [ToolDecision(call("refund"))]}, "a call's id"),
        ({"approvals": "c1"}, "must be a list"),
        ({"accept": True}, "not on a review"),
        ({"human_input": " \n"}, "blank"),
    ],
)
def test_one_wrong_answer_changes_nothing(mixed, answers, cause):
    agent, paused, log = mixed
    for give in (agent.continue_run, agent.runs.answer):
        with pytest.raises(InvalidAnswer, match=cause):
            give(paused.run.id, **answers)
    assert (agent.runs.get(paused.run.id), log) == (paused, [])


def test_the_model_is_told_of_edits_and_rejections(mixed):
    agent, paused, log = mixed
    done = agent.continue_run(
        paused,
        approvals=[ToolDecision("c1", input={"amount": 30}), "c3"],
        rejections=[ToolDecision("c2", "closed today")],
        tool_outputs=[ToolOutput("c3", "booked")],
    )
    assert log == [(30, None)]
    told = json.loads(results(done)["c1"])
    assert (told["arguments"], told["result"]) == ({"amount": 30}, "refunded")
    assert "edited" in told["note"]
    assert results(done)["c2"] == '{"error":"A person rejected this call: closed today"}'
    assert done.steps[0].tool_calls[0].input == {"amount": 40}


def test_answers_without_code_leave_the_run_for_a_worker(mixed):
    agent, paused, log = mixed
    due = []
    agent.runs.on_due.append(due.append)
    assert agent.recover() == []
    agent.runs.answer(paused.run.id, approvals=["c1"])
    agent.runs.answer(paused.run.id, rejections=["c2", "c3"])
    assert (log, [run.id for run in due]) == ([], [paused.run.id] * 2)
    assert [run.status for run in agent.recover()] == ["completed"]
    assert (agent.recover(), agent.recover(paused.run.id), len(log)) == ([], [], 1)


def test_overrides_given_to_a_waiting_run_are_kept(mixed):
    agent, paused, _ = mixed
    assert agent.continue_run(paused) == paused
    assert agent.continue_run(paused, model="other").run.pause == paused.run.pause
    agent.continue_run(paused, rejections=["c1", "c2", "c3"])
    assert agent.client.requests[-1].model == "other"


def test_a_result_from_an_earlier_pause_is_refused(make):
    log = []
    agent = make([call("pay"), call("pay"), "done"], recorder("pay", log, require_approval=True))
    first = agent.run("go")
    second = agent.continue_run(first, approvals=["c1"])
    ((new_id, _),) = pending(second)
    assert new_id != "c1"  # the model used the id twice
    for run, id in ((first, new_id), (first.run.id, "c1")):
        with pytest.raises(InvalidAnswer):
            agent.continue_run(run, approvals=[id])
    assert len(log) == 1


def test_a_result_from_another_store_is_not_brought_in(mixed, make):
    with pytest.raises(RunNotFound):
        make([]).continue_run(mixed[1], approvals=["c1"])


@pytest.mark.parametrize(
    ("gate", "reason", "payload"),
    [
        (lambda input, ctx: HumanReviewRequest("Large", input), "Large", {"n": 1}),
        (lambda input, ctx: 1 / 0, "The approval gate failed: division by zero", None),
        (lambda input, ctx: "yes", "Tool requires approval", None),
    ],
)
def test_a_gate_says_why_and_never_lets_through_by_failing(make, gate, reason, payload):
    log = []
    paused = make([call("pay", n=1)], recorder("pay", log, require_approval=gate)).run("go")
    (question,) = paused.run.pause.pending_tool_calls
    assert (question.reason, question.payload, log) == (reason, payload, [])


def always(ctx):
    assert ctx.messages[-1] == ctx.response.message
    return HumanReviewRequest("Check", {"step": ctx.step_index})


def test_review_comes_before_tools_and_input_closes_them(make):
    log = []
    agent = make(
        [reply("Paying.", call("pay")), "Fine."], recorder("pay", log), human_review=always
    )
    first = agent.run("go")
    assert (first.run.pause.kind, first.run.pause.payload) == ("human_review", {"step": 0})
    second = agent.continue_run(first.run.id, human_input="Do not pay.")
    assert [m.role for m in second.messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert "Not run" in results(second)["c1"]
    for resent in ({"human_input": "Do not pay."}, {"accept": True}):
        with pytest.raises(InvalidAnswer, match="pause"):
            agent.continue_run(first.run.id, **resent)
    done = agent.continue_run(second, accept=True)
    assert (done.output, log) == ("Fine.", [])
    with pytest.raises(InvalidAnswer, match="completed"):
        agent.continue_run(first.run.id, human_input="Do not pay.")


def test_accepting_a_review_does_not_approve_its_calls(make):
    log = []
    agent = make([call("pay")], recorder("pay", log, require_approval=True), human_review=always)
    reviewed = agent.run("go")
    gated = agent.continue_run(reviewed, accept=True)
    assert (pending(gated), log) == ([("c1", "approval")], [])
    assert gated.run.pause.id != reviewed.run.pause.id


def test_a_review_callback_that_raises_pauses(make):
    log = []
    paused = make([call("pay")], recorder("pay", log), human_review=lambda ctx: 1 / 0).run("go")
    assert (paused.run.pause.kind, log) == ("human_review", [])
    assert "division by zero" in paused.run.pause.reason


class TestDeploys:
    @pytest.fixture
    def old(self, make):
        agent = make([call("refund", amount=40)], refund_tool([]), version="1")
        return agent.runs.store, agent.run("go")

    def test_a_harmless_edit_resumes(self, make, old):
        store, paused = old
        new = make(
            ["done"], refund_tool([]), WAREHOUSE, store=store, instructions="New.", version="2"
        )
        done = new.continue_run(paused, approvals=["c1"])
        assert (done.output, done.run.version) == ("done", "2")
        assert new.runs.get(paused, paused.seq).run.version == "1"
        assert [new.runs.request(done, step).instructions for step in (0, 1)] == ["", "New."]

    @pytest.mark.parametrize("tools", [[], [Tool("refund", "", {"required": ["order"]}, print)]])
    def test_a_call_that_no_longer_fits_stays_answerable(self, make, old, tools):
        store, paused = old
        new = make(["done"], *tools, store=store)
        with pytest.raises(DefinitionMismatch, match="refund"):
            new.continue_run(paused, approvals=["c1"])
        assert new.runs.get(paused) == paused
        new.runs.answer(paused, approvals=["c1"])
        assert [run.status for run in new.recover()] == ["paused"]
        assert new.continue_run(paused.run.id, rejections=["c1"]).output == "done"

    def test_another_agents_run_is_refused(self, make, old):
        store, paused = old
        other = make([], refund_tool([]), store=store, id="billing")
        for use in (other.continue_run, other.replay, other.fork, other.recover):
            with pytest.raises(DefinitionMismatch, match="'support', not 'billing'"):
                use(paused.run.id)


@pytest.mark.parametrize("in_sub_agent", [False, True])
def test_an_answer_outlives_another_calls_new_question(in_sub_agent):
    def charge(input, ctx):
        raise OutcomeUnknown("No reply")

    ran, prefix = [], "s/" if in_sub_agent else ""
    tools = (
        tool("charge", charge, require_approval=True),
        recorder("ship", ran, require_approval=True),
    )
    agent = make([reply(call("charge"), call("ship", "c2")), "Done."], *tools)
    if in_sub_agent:
        agent = make([call("support", "s", input="Go."), "Done."], agent.as_tool(), id="boss")
    first = agent.run("Go.")
    second = agent.continue_run(first, approvals=[f"{prefix}c1"])
    assert second.run.pause.id != first.run.pause.id
    for stale in (["c1"], ["c1", "c2"]):
        with pytest.raises(InvalidAnswer, match="another pause"):
            agent.continue_run(first, approvals=[prefix + id for id in stale])
    third = agent.continue_run(first, approvals=[f"{prefix}c2"])
    assert ran == [{}] and pending(third) == [(f"{prefix}c1", "interrupted")]
