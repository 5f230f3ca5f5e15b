import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, recorder, reply
from turnwheel import Budget, ModelError, Price, RunConflict, Tool


def said(result):
    return [m.content for m in result.messages if m.role == "user"]


def test_each_turn_has_a_fresh_allowance_and_happens_once(make):
    agent = make(["one", "two", "three"], max_steps=1)
    first = agent.run("1")
    second = agent.follow_up(first, "2", key="k")
    assert (
        agent.follow_up(first, "2", key="k")
        == agent.follow_up(first.run.id, "2", key="k")
        == second
    )
    with pytest.raises(RunConflict, match="moved on"):
        agent.follow_up(first, "2")
    third = agent.follow_up(second, {"n": 3})
    assert (said(third), third.output) == (["1", "2", '{"n":3}'], "three")
    assert agent.replay(third).divergence is None


def test_only_a_finished_run_is_followed_up_and_a_cancelled_one_is_not_continued(make):
    log = []
    agent = make([call("pay"), "ok"], recorder("pay", log, require_approval=True))
    paused = agent.run("pay")
    with pytest.raises(RunConflict, match="not finished"):
        agent.follow_up(paused, "hello?")
    cancelled = agent.runs.cancel(paused)
    assert agent.runs.cancel(paused) == cancelled
    with pytest.raises(RunConflict, match="cancelled"):
        agent.continue_run(cancelled)
    assert (agent.follow_up(cancelled, "never mind").output, log) == ("ok", [])


def test_storage_is_linear_in_the_conversation(make):
    agent, sizes = make(lambda request: "x" * 100, instructions="i" * 1000), []
    result = agent.run("hello")
    for turn in range(1, 41):
        result = agent.follow_up(result, "y" * 100)
        if turn % 20 == 0:
            sizes.append(len(agent.runs.export(result)))
    assert sizes[1] < 2 * sizes[0]
    assert agent.runs.export(result).count("i" * 1000) == 1


def test_a_message_sent_during_a_tool_comes_before_the_next_request(make):
    def look(input, ctx):
        for text, key in (("also this", "k"), ("also this", "k"), ("and that", None)):
            agent.runs.send(ctx.run_id, text, key=key)

    agent = make([call("look"), "done"], Tool("look", "", ANY_OBJECT, look))
    done = agent.run("go")
    assert [m.content for m in agent.client.requests[1].messages[2:]] == [
        "null",
        "also this",
        "and that",
    ]
    assert agent.replay(done).divergence is None


def test_a_message_sent_during_the_final_answer_is_not_lost(make):
    def answer(request):
        agent.runs.send("r", "wait")
        return "first"

    agent = make([answer, "second"], max_steps=1)
    assert agent.run("go", run_id="r").output == "second"


def test_a_message_sent_to_a_pause_waits_for_the_results(make):
    agent = make([call("pay"), "done"], recorder("pay", [], require_approval=True))
    paused = agent.run("go")
    assert agent.runs.send(paused, "thanks").run.pause.id == paused.run.pause.id
    done = agent.continue_run(paused, approvals=["c1"])
    assert [m.role for m in done.messages] == ["user", "assistant", "tool", "user", "assistant"]


SPENDING = [reply(call("look", f"c{n}"), tokens=100, cost=0.25) for n in range(3)]
LAST = reply("done", tokens=100, cost=0.25)


@pytest.mark.parametrize(
    ("field", "limit", "reason"),
    [("tokens", 200, "max_tokens:200"), ("cost", 0.5, "max_cost:0.5")],
)
def test_a_budget_counts_across_pauses_keeps_the_work_and_can_be_raised(make, field, limit, reason):
    log = []
    look = recorder("look", log, require_approval=lambda input, ctx: ctx.step_index == 0)
    agent = make([*SPENDING, LAST], look, budget=Budget(**{field: limit}))
    stopped = agent.continue_run(agent.run("go"), approvals=["c0"])
    assert (stopped.run.stop_reason, stopped.run.step_count, len(log)) == (reason, 2, 1)
    assert agent.continue_run(stopped).run.stop_reason == reason
    done = agent.continue_run(stopped.run.id, budget=Budget(**{field: 9 * limit}))
    assert (done.output, len(log), done.usage.cost) == ("done", 3, 1.0)
    assert agent.replay(done).divergence is None


def test_only_active_time_counts(make):
    now = [0]

    def work(input, ctx):
        now[0] += 6_000

    look = Tool(
        "look", "", ANY_OBJECT, work, require_approval=lambda input, ctx: not ctx.step_index
    )
    agent = make(SPENDING, look, setup={"clock": lambda: now[0]})
    paused = agent.run("go", budget=Budget(seconds=10))
    now[0] += 86_400_000
    stopped = agent.continue_run(paused, approvals=["c0"])
    assert (stopped.run.stop_reason, stopped.run.step_count) == ("max_seconds:10", 2)


def test_a_cost_budget_without_a_cost_is_an_error_until_priced(make):
    agent = make(lambda request: reply("done", tokens=1000), budget=Budget(cost=1))
    with pytest.raises(ModelError, match="reported no cost") as raised:
        agent.run("go")
    priced = Budget(prices={"test/model": Price(2, 8)})
    assert agent.continue_run(raised.value.result, budget=priced).steps[-1].usage.cost == 0.002


def test_a_stop_condition_is_checked_after_tool_turns(make):
    def saw_enough(run):
        return run.usage.total_tokens >= 200

    stopped = make(SPENDING, recorder("look", []), stop_when=[saw_enough]).run("go")
    assert (stopped.run.stop_reason, len(stopped.messages)) == ("stop_when:saw_enough", 5)


def test_a_turn_starts_from_the_store_whatever_a_caller_has_mutated(make):
    def model(request):
        return call("look", "", items=[]) if request.messages[-1].role == "user" else "done"

    agent = make(model, recorder("look", []))
    other = make(model, recorder("look", []), store=agent.runs.store)
    result = agent.follow_up(agent.run("1"), "2")
    result.steps[0].tool_calls[0].input["items"].append("spoiled")
    result = agent.follow_up(result, "3")
    assert result == agent.runs.get(result)
    other.follow_up(result, "4")
    result = agent.follow_up(result.run.id, "5")
    assert said(result) == list("12345")


def test_a_childs_own_budget_ends_it_under_a_parent_with_none(make):
    child = kit.make(SPENDING, recorder("look", []), id="scout", budget=Budget(tokens=150))
    done = make([call("scout", input="go"), "done"], child.as_tool()).run("go")
    assert "max_tokens:150" in done.messages[2].content


@pytest.mark.parametrize(
    ("acts", "max_steps"),
    [("cancel send cancel", 8), ("send cancel", 1), ("cancel send send cancel", 1)],
)
def test_a_cancel_stops_the_turn_of_a_message_sent_before_it(make, acts, max_steps):
    def look(input, ctx):
        for act in acts.split():
            agent.runs.cancel("r") if act == "cancel" else agent.runs.send("r", "Pay")

    paid = []
    tools = kit.tool("look", look), recorder("pay", paid)
    agent = make([call("look"), call("pay", "c2"), "Paid."], *tools, max_steps=max_steps)
    done = agent.run("Look", run_id="r")
    assert (done.run.stop_reason, paid) == ("cancelled", [])
    assert agent.replay("r").divergence is None


def test_a_cancel_during_the_wait_for_a_second_try_prevents_it(make):
    tries = []

    def pay(input, ctx):
        tries.append(input)
        raise TimeoutError

    def cancel_at_the_second_start(event):
        if event.event_type == "tool.started" and tries:
            agent.runs.cancel(event.run_id)

    agent = make([call("pay")], kit.tool("pay", pay, idempotent=True), retry_backoff=0.01)
    done = agent.run("Pay", on_event=cancel_at_the_second_start)
    assert (done.run.stop_reason, len(tries)) == ("cancelled", 1)
    assert agent.replay(done).divergence is None


def test_deps_and_checks_see_the_context_that_comes_with_a_request(make):
    seen = []

    def note(message, view):
        seen.append((view.context["user"], view.deps))
        return message

    pay = kit.tool("pay", lambda input, ctx: ctx.deps, require_approval=True)
    setup = {"deps": lambda run: run.context["user"]}
    agent = make(["Hi.", call("pay"), "Paid.", "Bye."], pay, setup=setup, check_input=note)
    paused = agent.follow_up(agent.run("Hi", context={"user": "a"}), "Pay", context={"user": "b"})
    done = agent.continue_run(paused, approvals=["c1"], context={"user": "c"})
    agent.runs.send(done, "Bye", context={"user": "d"})
    assert (kit.results(done), seen) == ({"c1": "c"}, [("a", "a"), ("b", "b"), ("d", "d")])
