"""Sleeps, deadlines and later starts."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.guarantees.crashes import at_every_moment
from tests.guarantees.desk import Ledger
from tests.support import kit
from tests.support.kit import ANY_OBJECT, Clock, by_step, call, pending, recorder, results, tool
from turnwheel import (
    ConfigError,
    HumanReviewRequest,
    InvalidAnswer,
    RunConflict,
    Sleep,
    Tool,
    ToolOutput,
    open_store,
)

HOUR = 3600
NAP = by_step(call("nap"), "Awake.")
REFUND = by_step(call("refund"), "Done.")


def nap(until=HOUR):
    return tool("nap", lambda input, ctx: Sleep(until, "rested"), read_only=True)


def refund(paid):
    return recorder("refund", paid, require_approval=True, expires_after=HOUR)


@pytest.fixture
def clock():
    return Clock()


@pytest.mark.parametrize("kind", ["memory", "sqlite", "encrypted", "postgres", "redis"])
def test_each_wait_ends_at_its_time_on_every_store(kind, clock, request, monkeypatch):
    monkeypatch.setenv("TURNWHEEL_KEYS", "A" * 43 + "=")
    plain = {"memory": "memory:", "encrypted": "encrypted+memory:"}
    url, paid = plain.get(kind) or request.getfixturevalue(f"{kind}_url"), []
    scripts = {"Nap": NAP, "Refund": REFUND, "Later": by_step("Hello.")}
    forever = tool("forever", lambda input, ctx: Sleep(datetime.max.replace(tzinfo=UTC)))
    scripts["Forever"] = by_step(call("forever"))

    def model(request):
        return scripts[request.messages[0].content](request)

    with kit.make(model, nap(), refund(paid), forever, store=url, setup=clock.setup) as agent:
        waits = [agent.run("Nap"), agent.run("Refund"), agent.submit("Later", start_at=HOUR)]
        assert {each.run.due_at_ms for each in waits} == {clock.ms + HOUR * 1000}
        assert agent.run("Forever").run.pause.kind == "timer"
        clock.advance(HOUR - 0.001)
        assert agent.recover() == agent.runs.list(due=True) == []
        assert [agent.continue_run(each.run.id) for each in waits] == waits
        clock.advance(0.001)
        assert [run.status for run in agent.recover()] == ["completed"] * 3
        assert results(agent.runs.get(waits[0])) == {"c1": "rested"}
        assert "nobody answered" in results(agent.runs.get(waits[1]))["c1"] and not paid
        assert [agent.replay(each).divergence for each in waits] == [None] * 3


def test_a_moment_is_a_datetime_a_timedelta_or_seconds(make, clock):
    soon = datetime.fromtimestamp(clock.ms / 1000 + 90, UTC)
    for until in (soon, timedelta(seconds=90), 90):
        assert (
            make(NAP, nap(until), setup=clock.setup).run("Nap").run.due_at_ms == clock.ms + 90_000
        )
    for past in (0, -5, datetime.min.replace(tzinfo=UTC)):
        assert make(NAP, nap(past), setup=clock.setup).run("Nap").output == "Awake."
    for wrong in (datetime(2030, 1, 1), "tomorrow", float("nan"), True):
        with pytest.raises(ConfigError):
            make([]).submit("Later", start_at=wrong)


def test_an_output_or_a_cancel_ends_a_sleep_and_a_message_waits(make, clock):
    agent = make(NAP, nap(), setup=clock.setup)
    early, cancelled, told = (agent.run("Nap") for _ in range(3))
    for answers in ({"approvals": ["c1"]}, {"rejections": ["c1"]}):
        with pytest.raises(InvalidAnswer, match="sleeps"):
            agent.continue_run(early, **answers)
    assert results(agent.continue_run(early, tool_outputs=[ToolOutput("c1", "up")])) == {"c1": "up"}
    assert "ended early" in results(agent.runs.cancel(cancelled))["c1"]
    agent.runs.cancel(agent.submit("Later", start_at=HOUR))
    agent.runs.send(told, "Still there?")
    assert agent.recover() == []
    clock.advance(HOUR)
    assert [run.id for run in agent.recover()] == [told.run.id]
    assert [m.content for m in agent.runs.get(told).messages[2:4]] == ["rested", "Still there?"]


def test_the_waits_of_one_turn_end_one_by_one(make, clock):
    ship = Tool.external("ship", "", ANY_OBJECT, expires_after=3 * HOUR)
    script = [[call("nap", "n"), call("refund", "r"), call("ship", "s")], "Done."]
    paid = []
    agent = make(script, nap(2 * HOUR), refund(paid), ship, setup=clock.setup)
    run_id = agent.run("Go").run.id
    for left in (["n", "s"], ["s"]):
        clock.advance(HOUR)
        assert (len(agent.recover()), agent.recover()) == (1, [])
        assert [id for id, _ in pending(agent.runs.get(run_id))] == left
    clock.advance(HOUR)
    assert "outcome is unknown" in results(agent.continue_run(run_id))["s"]
    assert not paid and agent.replay(run_id).divergence is None


def test_an_answer_stands_before_its_deadline_and_is_refused_after(make, clock):
    paid = []
    agent = make(REFUND, refund(paid), setup=clock.setup)
    timely, late = agent.run("Refund"), agent.run("Refund")
    clock.advance(HOUR - 0.001)
    agent.runs.answer(timely, approvals=["c1"])
    clock.advance(0.001)
    for _ in ("before a worker", "after one"):
        for answer in (agent.runs.answer, agent.continue_run):
            with pytest.raises(InvalidAnswer, match="has passed"):
                answer(late, approvals=["c1"])
        agent.recover()
    assert (results(agent.runs.get(timely)), len(paid)) == ({"c1": "ok"}, 1)


def test_an_answer_that_races_its_deadline_has_one_outcome(store_url):
    paid, before, after = [], Clock(), Clock()
    after.advance(HOUR)
    with closing(open_store(store_url)) as store, ThreadPoolExecutor(2) as pool:
        desk, worker = (
            kit.make(REFUND, refund(paid), store=store, setup=c.setup) for c in (before, after)
        )
        for _ in range(10):
            paused = desk.run("Refund")
            paid.clear()
            expiry = pool.submit(worker.recover, paused)
            refusal = pool.submit(desk.runs.answer, paused, approvals=["c1"]).exception()
            expiry.result()
            done = worker.continue_run(paused.run.id)
            assert isinstance(refusal, InvalidAnswer | RunConflict | None)
            assert len(paid) == (refusal is None) == (results(done)["c1"] == "ok")


def test_an_expired_review_is_not_accepted_and_an_interrupted_call_never_expires(make, clock):
    def review(context):
        return HumanReviewRequest("Check.", expires_after=HOUR) if not context.step_index else None

    agent = make(["We owe you.", "Sorry."], human_review=review, setup=clock.setup)
    paused = agent.run("Write")
    clock.advance(HOUR)
    with pytest.raises(InvalidAnswer, match="has passed"):
        agent.continue_run(paused, accept=True)
    assert agent.continue_run(paused.run.id).output == "Sorry."

    def times_out(input, ctx):
        raise TimeoutError

    pay = tool("refund", times_out, require_approval=True, expires_after=HOUR)
    agent = make(REFUND, pay, setup=clock.setup)
    interrupted = agent.continue_run(agent.run("Refund"), approvals=["c1"])
    clock.advance(9 * HOUR)
    assert (agent.recover(), interrupted.run.due_at_ms) == ([], None)


def family(script, *tools, build=kit.make, **options):
    leaf = kit.make(script, *tools, id="leaf")
    middle = kit.make(by_step(call("leaf", "m", input="Go"), "Ok."), leaf.as_tool(), id="middle")
    return build(by_step(call("middle", "r", input="Go"), "Ok."), middle.as_tool(), **options)


def test_waits_in_a_sub_agent_wake_its_root(make, clock):
    paid = []
    script = by_step(call("nap", "n"), [call("refund", "a"), call("refund", "b")], "Done.")
    root = family(script, nap(), refund(paid), build=make, setup=clock.setup)
    asleep = root.run("Go")
    assert (asleep.run.pause.kind, pending(asleep)) == ("timer", [("r/m/n", "timer")])
    clock.advance(HOUR)
    assert [run.id for run in root.recover()] == [asleep.run.id]
    root.runs.answer(asleep.run.id, approvals=["r/m/a"])
    clock.advance(HOUR)
    with pytest.raises(InvalidAnswer, match="has passed"):
        root.runs.answer(asleep.run.id, approvals=["r/m/b"])
    assert [run.status for run in root.recover()] == ["completed"]
    assert len(paid) == 1 and root.replay(asleep).divergence is None


def test_a_fork_of_a_sleeping_run_sleeps_on(make, clock):
    agent = make(NAP, nap(), setup=clock.setup)
    asleep = agent.run("Nap")
    fork = agent.fork(asleep)
    assert (pending(fork), fork.run.due_at_ms) == ([("c1", "timer")], asleep.run.due_at_ms)
    assert agent.continue_run(fork, tool_outputs=[ToolOutput("c1", "up")]).output == "Awake."
    assert agent.replay(fork).divergence is None


def test_a_fork_can_answer_what_expired_in_its_origin(make, clock):
    script = by_step(call("refund"), call("nap", "n"), "Done.")
    root = family(script, nap(), refund([]), build=make, setup=clock.setup)
    run_id = root.run("Go").run.id
    clock.advance(HOUR)
    fork = root.fork(root.continue_run(run_id), live_tools=["middle", "leaf"])
    assert pending(root.continue_run(fork, approvals=["r/m/c1"])) == [("r/m/n", "timer")]


def test_waits_survive_a_kill_at_every_commit(sqlite_url, tmp_path, clock):
    ledger = Ledger(tmp_path)
    tools = nap(), ledger.tool("refund", require_approval=True, expires_after=HOUR)
    script = by_step(call("nap", "n"), call("refund"), "Done.")

    def live(store, run_id):
        agent = kit.make(script, *tools, store=store, setup=clock.setup)
        with suppress(RunConflict):
            agent.submit("Go", run_id=run_id, start_at=HOUR)
        for _ in range(3):
            clock.advance(HOUR)
            agent.recover(run_id)
        return agent

    with closing(open_store(sqlite_url)) as store:
        for run_id in at_every_moment(store, live):
            live(store, run_id)
            agent = live(store, run_id)
            done = agent.runs.get(run_id)
            assert (done.output, results(done)["n"]) == ("Done.", "rested")
            assert agent.replay(run_id).divergence is None
    assert not ledger.effects()


def test_the_command_line_shows_a_sleep(sqlite_url, clock):
    with kit.make(NAP, nap(), store=sqlite_url, setup=clock.setup) as agent:
        agent.run("Nap", run_id="r")
    command = [sys.executable, "-m", "turnwheel", "show", "r", "--store", sqlite_url]
    assert "2027-01-15" in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_store_that_cannot_keep_time_is_refused_by_name(make):
    store = open_store("memory:")
    members = ("append", "read", "list", "renew", "release", "signal", "delete", "close")
    plain = SimpleNamespace(**{name: getattr(store, name) for name in members})
    agent = make(NAP, nap(), store=plain)
    for request in (lambda: agent.submit("Later", start_at=HOUR), lambda: agent.run("Nap")):
        with pytest.raises(ConfigError, match="list_due"):
            request()


def test_settings_for_a_run_that_will_not_be_driven_are_refused():
    agent = kit.make(["Done."])
    later, done = agent.submit("Hi", start_at=100), agent.run("Hi", context={"a": 1})
    for run, options in (later, {"max_steps": 3}), (later, {"context": {"a": 2}}):
        with pytest.raises(RunConflict, match="has not started"):
            agent.continue_run(run, **options)
    with pytest.raises(RunConflict, match="follow_up"):
        agent.continue_run(done, context={"a": 2})
    assert agent.continue_run(done, context={"a": 1}, max_steps=3).output == "Done."


@pytest.mark.parametrize("start_at", [datetime(2100, 1, 1, tzinfo=UTC), 100])
def test_a_resent_submit_must_have_the_same_start(start_at):
    clock = Clock()
    agent = kit.make([], setup=clock.setup)
    first = agent.submit("Hi", run_id="r", start_at=start_at)
    clock.advance(1)
    assert agent.submit("Hi", run_id="r", start_at=start_at) == first
    for other in (datetime(2101, 1, 1, tzinfo=UTC), None):
        with pytest.raises(RunConflict, match="start_at"):
            agent.submit("Hi", run_id="r", start_at=other)
