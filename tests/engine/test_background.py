"""A background call goes on in its own run, and its outcome reaches the conversation once."""

import json

import pytest

from tests.engine.test_checkpoints import whole
from tests.support import kit
from tests.support.kit import Clock, call, pending, recorder, reply, results, tool
from turnwheel import (
    AgentError,
    Budget,
    Compaction,
    ConfigError,
    File,
    InvalidAnswer,
    ModelError,
    ModelSettings,
    RunConflict,
    Sleep,
    ToolOutput,
    define_tool,
    open_runs,
)
from turnwheel.kernel.codec import fold
from turnwheel.runtime.reading import load
from turnwheel.toolkits import tool_search


def shop(request):
    """Makes the call that the user names, and repeats any outcome that it is told."""
    last = request.messages[-1]
    if last.role == "tool":
        return "On it."
    if last.background:
        return f"It ended: {last.outcome}."
    name, _, input = last.content.partition(" ")
    if name not in {spec.id for spec in request.tools}:
        return "We open at nine."
    return call(name, f"c{len(request.messages)}", **json.loads(input or "{}"))


def settle(agent):
    while agent.recover():
        pass


def outcomes(result):
    return [(m.tool_call_id, m.outcome) for m in result.messages if m.role == "user" and m.hidden]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    return recorder("refund", refunds, "Refunded.", require_approval=True, background=True)


def test_the_customer_goes_on_while_staff_consider_a_refund(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run('refund {"order": "A-1"}', labels={"customer": "7"})
    (run_id,) = first.background
    assert (first.output, first.messages[2].background) == ("On it.", True)
    settle(agent)
    assert agent.follow_up(first.run.id, "When do you open?").output == "We open at nine."

    waiting = agent.runs.get(run_id)
    assert (pending(waiting), waiting.run.labels) == ([("c1", "approval")], {"customer": "7"})
    assert [each.content for each in waiting.run.pause.waiting_messages] == ["When do you open?"]
    assert [question.run_id for question in agent.runs.questions()] == [run_id]
    assert agent.continue_run(waiting, approvals=["c1"]).output == "Refunded."
    settle(agent)

    result = agent.runs.get(first)
    assert (result.output, result.background, refunds) == ("It ended: ok.", [], [{"order": "A-1"}])
    assert outcomes(result) == [("c1", "ok")]
    assert "not the user's words" in result.messages[-2].content
    assert result.messages[-2].content.endswith("Refunded.")
    assert [agent.replay(id).divergence for id in (result, run_id)] == [None, None]


@pytest.mark.parametrize("outcome", ["rejected", "expired", "cancelled"])
def test_every_ending_is_delivered(make, refunds, outcome):
    clock = Clock()
    refund = recorder("refund", refunds, require_approval=True, background=True, expires_after=60)
    agent = make(shop, refund, setup=clock.setup)
    first = agent.run("refund")
    settle(agent)
    if outcome == "rejected":
        agent.runs.answer(first.background[0], rejections=["c1"])
    elif outcome == "cancelled":
        agent.runs.cancel(first.background[0])
    clock.advance(61)
    settle(agent)
    assert (outcomes(agent.runs.get(first)), refunds) == ([("c1", outcome)], [])


def test_a_reminder_sleeps_in_its_own_run_and_can_set_the_context(make):
    def remind(input, ctx):
        ctx.update_context(reminded=True)
        return Sleep(3600, "Time to water the plants.")

    clock = Clock()
    agent = make(shop, tool("remind", remind, background=True), setup=clock.setup)
    first = agent.run("remind", context={"plan": "free"})
    settle(agent)
    agent.follow_up(first.run.id, "Hello", context={"plan": "paid"})
    clock.advance(3600)
    settle(agent)
    result = agent.runs.get(first)
    assert result.output == "It ended: ok."
    assert result.run.context == {"plan": "paid", "reminded": True}


def test_an_identical_call_starts_nothing_until_the_first_has_ended(make, refund):
    agent = make(shop, refund)
    result = agent.follow_up(agent.run('refund {"order": 1}'), 'refund {"order": 1}')
    assert len(result.background) == 1
    assert "still going on" in results(result)["c5"]
    assert len(agent.follow_up(result, 'refund {"order": 2}').background) == 2


def test_at_most_sixteen_are_open(make, refund):
    agent = make([[call("refund", f"c{n}", order=n) for n in range(17)], "On it."], refund)
    result = agent.run("Refund them all.")
    assert (len(result.background), result.messages[-2].outcome) == (16, "refused")


def test_invalid_arguments_are_refused_at_once(make):
    def wait(days: int) -> str:
        return "Waited."

    result = make(shop, define_tool(wait, background=True)).run('wait {"days": "many"}')
    assert (result.background, result.messages[2].outcome) == ([], "refused")


def test_the_model_can_cancel_it(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run("refund")
    settle(agent)
    result = agent.follow_up(first.run.id, 'cancel_background_call {"tool_call_id": "c1"}')
    assert (result.output, result.background) == ("It ended: cancelled.", [])
    assert (list(agent.runs.questions()), agent.recover(), refunds) == ([], [], [])
    again = agent.follow_up(result, 'cancel_background_call {"tool_call_id": "c1"}')
    assert again.messages[-2].outcome == "refused"
    assert agent.replay(again).divergence is None


def test_it_outlives_a_cancel_and_waits_behind_an_open_question(make, refund):
    agent = make(shop, refund, recorder("pay", [], require_approval=True))
    paused = agent.follow_up(agent.run("refund"), "pay")
    settle(agent)
    agent.continue_run(paused.background[0], approvals=["c1"])
    assert (outcomes(agent.runs.get(paused)), agent.runs.get(paused).waiting_messages) == ([], [])
    cancelled = agent.runs.cancel(paused)
    assert outcomes(cancelled) == [("c1", "ok")]

    paused = agent.follow_up(agent.follow_up(cancelled, 'refund {"order": 2}'), "pay")
    (run_id,) = agent.runs.cancel(paused).background
    settle(agent)
    agent.continue_run(run_id, approvals=[pending(agent.runs.get(run_id))[0][0]])
    settle(agent)
    assert agent.runs.get(paused).output == "It ended: ok."


def test_an_unknown_outcome_waits_for_a_person_even_after_a_cancel(make):
    def wire(input, ctx):
        raise TimeoutError

    agent = make(shop, tool("wire", wire, background=True))
    first = agent.run("wire")
    settle(agent)
    agent.runs.cancel(first.background[0])
    settle(agent)
    asking = agent.runs.get(first.background[0])
    assert pending(asking) == [("c1", "interrupted")]
    agent.continue_run(asking, rejections=["c1"])
    assert outcomes(agent.runs.get(first)) == [("c1", "unknown")]


def test_a_sub_agent_counts_towards_the_budget_and_is_held_to_what_is_left(make):
    def research(request):
        return reply(call("look", f"c{len(request.messages)}"), tokens=40)

    child = kit.make(research, recorder("look", []), id="research", max_steps=50)
    researcher, budget = child.as_tool(background=True), Budget(tokens=100)
    agent = make(lambda request: reply(shop(request), tokens=1), researcher, budget=budget)
    first = agent.run('research {"input": "Go."}')
    settle(agent)
    result = agent.runs.get(first)
    assert (result.usage.total_tokens, result.run.stop_reason) == (122, "max_tokens:100")
    assert [outcome for _, outcome in outcomes(result)] == ["error"]
    assert [run.status for run in agent.runs.list(agent_id="research")] == ["failed"]


def test_in_a_sub_agent_it_is_an_ordinary_call(make):
    done = []
    child = kit.make(shop, recorder("note", done, background=True), id="helper")
    result = make(shop, child.as_tool()).run('helper {"input": "note"}')
    assert (done, result.background) == ([{}], [])


def test_it_goes_with_its_conversation_and_not_with_a_fork(make, refund, refunds):
    agent = make(shop, refund)
    first = agent.run("refund", labels={"customer": "7"}, run_id="chat")
    (run_id,) = first.background
    settle(agent)
    assert agent.fork(first, message="Hello", run_id="fork").background == []
    for refused in (agent.runs.delete, lambda id: agent.runs.send(id, "Hello")):
        with pytest.raises(RunConflict):
            refused(run_id)
    assert agent.runs.prune(0, labels={"customer": "7"}) == ["fork"]

    elsewhere = make(shop, refund)
    elsewhere.runs.load(agent.runs.export(first))
    elsewhere.continue_run(run_id, approvals=["c1"])
    assert outcomes(elsewhere.runs.get("chat")) == [("c1", "ok")]
    assert agent.runs.delete("chat") == ["chat", run_id]
    assert set(elsewhere.runs.erase({"customer": "7"})) == {"chat", run_id}


def test_a_run_with_deps_of_its_own_never_falls_back_on_the_agents(make):
    seen = []
    note = tool("note", lambda input, ctx: seen.append(ctx.deps), background=True)
    agent = make(shop, note, setup={"deps": "everyone's"})
    (run_id,) = agent.run("note", deps="the tenant's").background
    with pytest.raises(ConfigError, match="its own deps"):
        agent.continue_run(run_id)
    agent.continue_run(run_id, deps="the tenant's")
    assert seen == ["the tenant's"]


def test_open_calls_survive_a_checkpoint(refund):
    agent = kit.make(shop, refund)
    result = agent.run("refund", run_id="chat")
    for _ in range(30):
        result = agent.follow_up(result, "Hello")
    state = load(agent.runs.store, "chat")
    assert state.checkpointed.seq > 0 and len(state.background) == 1
    assert whole(state) == whole(fold("chat", agent.runs.store.read("chat")))


def test_one_sweep_goes_from_the_request_to_the_reply_on_its_outcome(make, refunds):
    agent = make(shop, recorder("refund", refunds, background=True))
    saved = agent.submit("refund")
    agent.recover()
    assert (agent.runs.get(saved).output, refunds) == ("It ended: ok.", [{}])


def test_a_tool_that_was_chosen_by_the_messages_runs(refund, refunds):
    agent = kit.make(shop, tools=tool_search([refund]))
    first = agent.follow_up(agent.run('find_tools {"query": "refund"}'), "refund")
    settle(agent)
    agent.continue_run(first.background[0], approvals=["c5"])
    settle(agent)
    assert (outcomes(agent.runs.get(first)), refunds) == ([("c5", "ok")], [{}])
    assert [agent.replay(id).divergence for id in (first, *first.background)] == [None, None]


def test_an_outcome_does_not_force_the_call_again(refunds):
    def model(request):
        return call("refund") if request.settings.tool_choice else "Noted."

    refund = recorder("refund", refunds, background=True)
    agent = kit.make(model, refund, settings=ModelSettings(tool_choice="refund"))
    result = agent.run("Refund me.")
    settle(agent)
    assert (refunds, agent.replay(result).divergence) == ([{}], None)


def test_a_model_cannot_go_on_for_ever_without_the_user(refunds, monkeypatch):
    def model(request):
        return "On it." if request.messages[-1].role == "tool" else call("refund")

    monkeypatch.setattr("turnwheel.features.background.MAX_UNPROMPTED", 3)
    agent = kit.make(model, recorder("refund", refunds, background=True))
    first = agent.run("Refund me.")
    agent.recover(limit=20)
    assert (len(refunds), agent.runs.get(first).messages[-2].outcome) == (3, "refused")
    assert agent.follow_up(first.run.id, "Try again.").background


@pytest.mark.parametrize("broken", ["deps", "sub-agent"])
def test_a_failure_is_told_once_and_the_call_can_be_retried(broken):
    faults = {broken}

    def deps(run):
        if run.parent_id and "deps" in faults:
            raise KeyError("tenant")

    def clerk(request):
        return ModelError("Busy.", retryable=True) if "sub-agent" in faults else "Filed."

    file = kit.make(clerk, retry_backoff=0).as_tool("file", background=True)
    agent = kit.make(shop, file, setup={"deps": deps})
    first = agent.run('file {"input": "it"}')
    agent.recover()
    agent.recover(retry_failed=True)
    held_up = agent.runs.get(first)
    assert (held_up.run.status, held_up.background) == ("completed", first.background)
    assert sum("held up" in message.content for message in held_up.messages) == 1
    faults.clear()
    agent.recover(retry_failed=True)
    assert agent.runs.get(first).output == "It ended: ok."
    assert agent.replay(first).divergence is None


def test_a_count_in_the_context_is_refused_and_not_silently_lost():
    book = tool("book", lambda input, ctx: ctx.update_context(n=lambda n: n + 1), background=True)
    agent = kit.make(shop, book)
    first = agent.run("book", context={"n": 0})
    settle(agent)
    result = agent.runs.get(first)
    assert (outcomes(result), result.run.context) == ([("c1", "unknown")], {"n": 0})
    assert "a plain value" in result.messages[-2].content


def test_a_loaded_call_that_is_due_is_queued(refund):
    agent, queued = kit.make(shop, refund), []
    first = agent.run("refund")
    elsewhere = open_runs("memory:")
    elsewhere.on_due.append(lambda run: queued.append(run.id))
    elsewhere.load(agent.runs.export(first))
    assert queued == first.background


def test_a_long_outcome_is_clipped_under_compaction_and_can_be_paged(refunds):
    report = recorder("report", refunds, "x" * 5000 + "The end.", background=True)
    paging = call("read_clipped_result", "c2", tool_call_id="c1", offset=4900)
    agent = kit.make(
        [call("report"), "On it.", paging, "Read."], report, compaction=Compaction(3000)
    )
    first = agent.run("Report.")
    settle(agent)
    *_, outcome, _, page = agent.client.requests[-1].messages
    assert len(outcome.content) <= 3000 and page.content.endswith("The end.")
    assert agent.replay(first).divergence is None


def test_a_sub_agent_is_not_given_an_outcomes_files_as_the_users():
    report = recorder("report", [], File.from_bytes(b"a,b", "text/csv"), background=True)
    reader = kit.make(["Read."], id="reader")
    agent = kit.make(shop, report, reader.as_tool(attachments=True))
    first = agent.run("report")
    settle(agent)
    assert agent.follow_up(first.run.id, 'reader {"input": "it"}').messages[4].files
    assert not reader.client.requests[0].messages[0].files


@pytest.mark.parametrize(("first", "outcome"), [("pay", "cancelled"), ("note", "error")])
def test_a_cancelled_sub_agent_counts_as_cancelled_only_if_nothing_ran(make, first, outcome):
    tools = recorder("note", []), recorder("pay", [], require_approval=True)
    child = kit.make([call(first), call("pay", "c2")], *tools, id="helper")
    agent = make(shop, child.as_tool(background=True))
    result = agent.run('helper {"input": "Go."}')
    settle(agent)
    agent.runs.cancel(*result.background)
    settle(agent)
    assert outcomes(agent.runs.get(result)) == [("c1", outcome)]


def test_an_outcome_that_is_on_its_way_survives_an_export(make, refund):
    def export(input, ctx):
        agent.continue_run(agent.continue_run(*first.background), approvals=["c1"])
        exports.append(agent.runs.export(ctx.run_id))

    exports, busy = [], tool("export", export, read_only=True)
    agent = kit.make(shop, refund, busy)
    first = agent.run("refund")
    agent.follow_up(first, "export")
    elsewhere = make(shop, refund, recorder("export", [], read_only=True))
    assert elsewhere.runs.load(exports[0]).background == []
    settle(elsewhere)
    assert outcomes(elsewhere.runs.get(first)) == [("c1", "ok")]


def test_an_outcome_waits_for_a_failed_turn_that_can_be_retried(refund):
    def deps(run):
        assert run.parent_id or not is_down

    paid, is_down = [], False
    pay = recorder("pay", paid, require_approval=True)
    agent = kit.make(shop, refund, pay, setup={"deps": deps})
    paused = agent.follow_up(agent.run("refund", run_id="run"), "pay")
    settle(agent)
    agent.runs.answer("run", approvals=[pending(paused)[0][0]])
    is_down = True
    agent.recover()
    agent.continue_run(paused.background[0], approvals=["c1"])
    assert agent.runs.get("run").run.stop_reason == "setup_error"
    is_down = False
    agent.recover(retry_failed=True)
    assert (paid, agent.runs.get("run").output) == ([{}], "It ended: ok.")


def test_pruning_spares_a_call_that_is_held_up(refund):
    def deps(run):
        assert not run.parent_id

    agent = kit.make(shop, refund, setup={"deps": deps})
    agent.run("refund", run_id="run")
    settle(agent)
    assert agent.runs.get("run").background and agent.runs.prune(0) == []


def test_a_default_that_is_spelled_out_makes_no_other_call():
    @define_tool(background=True)
    def pay(amount: int, currency: str = "usd") -> None:
        paid.append((amount, currency))

    paid, same, other = [], {"currency": "usd"}, {"currency": "eur"}
    calls = [call("pay", f"c{n}", amount=1, **more) for n, more in enumerate([{}, same, other])]
    agent = kit.make(lambda request: calls if len(request.messages) == 1 else "Done.", pay)
    agent.run("Pay.")
    settle(agent)
    assert sorted(paid) == [(1, "eur"), (1, "usd")]


def test_a_call_that_waited_reads_and_writes_the_context_as_it_has_become():
    def downgrade(input, ctx):
        ctx.update_context(plan="basic", was=ctx.context["plan"])

    agent = kit.make(shop, tool("downgrade", downgrade, require_approval=True, background=True))
    first = agent.run("downgrade", context={"plan": "basic"})
    settle(agent)
    agent.follow_up(first.run.id, "Hello", context={"plan": "pro"})
    agent.continue_run(first.background[0], approvals=["c1"])
    assert agent.runs.get(first).run.context == {"plan": "basic", "was": "pro"}


def test_an_outcome_names_the_limit_that_ended_its_call():
    looping = kit.make(
        lambda _: reply(call("look", ""), tokens=300), recorder("look", []), id="spend"
    )
    agent = kit.make(shop, looping.as_tool(background=True), budget=Budget(tokens=1000))
    agent.run('spend {"input": "Go."}', run_id="run")
    settle(agent)
    assert '"limit_reached": "max_tokens:' in agent.runs.get("run").messages[-1].content


def test_a_fork_cannot_replace_a_result_that_has_come_as_an_outcome():
    agent = kit.make(shop, recorder("refund", [], background=True))
    agent.run("refund", run_id="run")
    settle(agent)
    with pytest.raises(InvalidAnswer, match="has ended in the background"):
        agent.fork("run", tool_outputs=[ToolOutput("c1", "Other.")], message="And?")


def test_the_cancel_tools_id_is_refused(refund):
    with pytest.raises(AgentError, match="Rename your tool"):
        kit.make(shop, refund, recorder("cancel_background_call", [])).run("Hello")


def test_an_outcome_that_waited_for_a_failed_turn_begins_its_own_after_a_cancel(refund):
    helper = kit.make(lambda _: ModelError("Down."), id="helper", model_retries=0)
    agent = kit.make(shop, refund, helper.as_tool())
    (run_id,) = agent.run("refund", run_id="run").background
    settle(agent)
    with pytest.raises(ModelError):
        agent.follow_up("run", 'helper {"input": "Go."}')
    agent.continue_run(run_id, approvals=["c1"])
    agent.runs.cancel("run")
    settle(agent)
    assert agent.runs.get("run").output == "It ended: ok."
