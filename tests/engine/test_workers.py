import asyncio
import os
import signal
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import pytest
from starlette.testclient import TestClient

from tests.guarantees.crashes import FORK, Mortal, exit_code, in_process, running, wait_for
from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call
from turnwheel import (
    AgentDefinition,
    ConfigError,
    HumanReviewRequest,
    ModelError,
    Sleep,
    Tool,
    create_agent,
    open_store,
)
from turnwheel.services import workers
from turnwheel.web import Caller, create_chat_app


def script(request):
    first, last = request.messages[0].content, request.messages[-1]
    return call(first) if last.role == "user" and first != "quick" else "Done."


@contextmanager
def working(agent, **options):
    stop = threading.Event()
    thread = threading.Thread(target=agent.work, kwargs={"stop": stop, **options})
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status(agent, run_id):
    return agent.runs.get(run_id).run.status


def test_a_slow_run_holds_up_no_other_and_timers_wake(store_url):
    release = threading.Event()
    slow = Tool("slow", "", ANY_OBJECT, lambda input, ctx: release.wait(30))
    nap = Tool("nap", "", ANY_OBJECT, lambda input, ctx: Sleep(0.05))
    with kit.make(script, slow, nap, store=store_url) as agent, working(agent, concurrency=2):
        for name in ("slow", "quick", "nap"):
            agent.submit(name, run_id=name)
        wait_for(lambda: status(agent, "quick") == status(agent, "nap") == "completed")
        assert status(agent, "slow") == "awaiting_tools"
        release.set()
        wait_for(lambda: status(agent, "slow") == "completed")


def test_runs_start_oldest_first_and_a_broken_one_is_passed_over(caplog):
    order = []

    def deps(run):
        order.append(run.id)
        assert run.id != "b"

    agent = kit.make(script, setup={"deps": deps})
    for id in "abcd":
        agent.submit("quick", run_id=id)
    with working(agent, concurrency=1):
        wait_for(lambda: status(agent, "d") == "completed")
    assert order == list("abcd") and "'b' could not be driven" in caplog.text


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_another_process_wakes_a_worker_with_no_poll(request, monkeypatch, kind):
    monkeypatch.setattr(workers, "_POLL_SECONDS_WHEN_TOLD", 600)
    url = request.getfixturevalue(f"{kind}_url")
    with kit.make(script, store=url) as agent, running(lambda: kit.make(script, store=url).work()):
        for id in "abc":
            agent.submit("quick", run_id=id)
            wait_for(lambda id=id: status(agent, id) == "completed", 20)


@pytest.mark.parametrize("grace", [30, 0.05])
def test_sigterm_lets_calls_finish_starts_nothing_and_frees_leases(sqlite_url, grace):
    started, release, second = FORK.Event(), FORK.Event(), FORK.Event()

    def build():
        def slow(input, ctx):
            started.set()
            return release.wait(30)

        tools = (
            Tool("slow", "", ANY_OBJECT, slow),
            Tool("b", "", ANY_OBJECT, lambda *_: second.set()),
        )
        return kit.make(by_step([call("slow"), call("b", "c2")], "Done."), *tools, store=sqlite_url)

    agent = build()
    agent.submit("Go.", run_id="r")
    with running(lambda: build().work(grace_seconds=grace)) as process:
        assert started.wait(30)
        os.kill(process.pid, signal.SIGTERM)
        if grace > 1:
            process.join(0.3)
            release.set()
        assert exit_code(process) == 0
    assert not second.is_set() and [run.id for run in agent.runs.list(due=True)] == ["r"]
    result = agent.continue_run("r")
    assert result.output == "Done." if grace > 1 else result.run.pause.kind == "interrupted"


def test_cancelling_awork_is_as_gentle():
    async def main():
        started = asyncio.Event()

        async def slow(input, ctx):
            started.set()
            await asyncio.sleep(0.05)
            return "Finished."

        agent = kit.make(script, Tool("slow", "", ANY_OBJECT, slow))
        task = asyncio.create_task(agent.awork())
        await agent.asubmit("slow", run_id="r")
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return agent.runs.get("r")

    assert kit.results(asyncio.run(main())) == {"c1": "Finished."}


def test_bad_options_are_refused():
    with pytest.raises(ConfigError, match="concurrency"):
        kit.make([]).work(concurrency=0)
    with pytest.raises(TypeError, match=r"work\(\) has no argument 'workers'"):
        kit.make([]).work(workers=2)
    with pytest.raises(ConfigError, match="stop must be an event"):
        kit.make([]).work(stop=lambda: True)

    async def in_a_loop():
        kit.make([]).work()

    with pytest.raises(ConfigError, match="awork"):
        asyncio.run(in_a_loop())


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(workers, "_REST_SECONDS", (0.05,))
    monkeypatch.setattr(workers, "_FIRST_RETRY_SECONDS", 0.05)


class Vault:
    """A `deps` function that fails while the vault is shut."""

    def __init__(self, is_open=False):
        self.is_open, self.tries = is_open, 0
        self.setup = {"deps": self.deps}

    def deps(self, run):
        self.tries += 1
        if not self.is_open:
            raise OSError("No route to postgres://app:hunter2hunter2@vault/keys")


def test_a_run_that_cannot_be_set_up_fails_with_its_cause_and_can_go_on(hurried):
    vault, heard = Vault(), []
    agent = kit.make(script, setup=vault.setup)
    agent.submit("quick", run_id="r")
    with working(agent, on_event=heard.append):
        watched = [event.event_type for event in agent.runs.watch("r")]
    error = agent.runs.get("r").run.error
    assert (error.kind, vault.tries, watched[-1]) == ("setup_error", 3, "run.failed")
    assert "No route to" in error.message and "hunter2" not in error.message
    assert [event.event_type for event in heard] == ["run.failed"]
    vault.is_open = True
    assert agent.continue_run("r").output == "Done."
    report = agent.replay("r")
    assert report.divergence is None and not report.unchecked


def test_a_missing_key_fails_the_run_in_one_sweep(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = create_agent(AgentDefinition("a", "openai:gpt-5-nano"), store="memory:")
    agent.submit("Hello", run_id="r")
    assert agent.recover() == [] and not agent.runs.list(due=True)
    assert "OPENAI_API_KEY" in agent.runs.get("r").run.error.message


def test_a_chat_that_cannot_be_set_up_ends_and_keeps_the_cause_to_itself(hurried):
    app = create_chat_app(kit.make(script, setup=Vault().setup), identify=lambda _: Caller("ada"))
    message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "quick"}]}
    with TestClient(app) as web:
        stream = web.post("/chat", json={"id": "help", "message": message}).text
    assert '"type":"error"' in stream and "vault" not in stream


def test_a_background_run_that_failed_to_start_is_retried():
    vault, done = Vault(is_open=True), []
    slow = kit.recorder("slow", done, background=True)
    agent = kit.make(by_step(call("slow"), "On it.", "Done."), slow, setup=vault.setup)
    (run_id,) = agent.run("Go.", run_id="chat").background
    vault.is_open = False
    agent.recover()
    assert agent.runs.get(run_id).run.error.kind == "setup_error"
    vault.is_open = True
    assert {run.id for run in agent.recover(retry_failed=True)} == {run_id, "chat"}
    assert (len(done), agent.runs.get("chat").run.status) == (1, "completed")


def test_a_short_outage_of_deps_fails_nothing(hurried):
    def deps(run):
        tries.append(run.id)
        assert len(tries) > 2

    tries, agent = [], kit.make(script, setup={"deps": deps})
    agent.submit("quick", run_id="r")
    with working(agent):
        wait_for(lambda: status(agent, "r") == "completed")
    assert "stop" not in [each.trigger for each in agent.runs.history("r")]


@pytest.mark.parametrize("wait", ["timer", "approval", "review"])
def test_a_pause_that_was_due_survives_a_failed_setup(wait):
    clock, vault, paid = kit.Clock(), Vault(is_open=True), []
    tools = (
        Tool("timer", "", ANY_OBJECT, lambda *_: Sleep(60)),
        kit.recorder("pay", paid, require_approval=True),
    )
    calls = [call("pay"), call("pay", "c2")] if wait == "approval" else call("timer")
    expiring = HumanReviewRequest("Check it.", expires_after=60)
    agent = kit.make(
        by_step(calls, "Done."),
        *tools,
        human_review=lambda ctx: (wait == "review" and ctx.step_index == 0 and expiring) or None,
        setup=clock.setup | vault.setup,
    )
    agent.run("Go.", run_id="r")
    if wait == "approval":
        agent.runs.answer("r", approvals=["c1"])
    clock.advance(61)
    vault.is_open = False
    with pytest.raises(OSError, match="No route"):
        agent.recover("r")
    assert status(agent, "r") == "failed"
    vault.is_open = True
    agent.recover(retry_failed=True)
    if wait == "approval":
        assert len(paid) == 1
        agent.continue_run("r", rejections=["c2"])
    assert agent.runs.get("r").output == "Done." and agent.replay("r").divergence is None


def test_untried_runs_go_before_a_second_try_at_a_broken_tenant(hurried):
    def deps(run):
        order.append(run.id)
        time.sleep(0.02)
        assert run.id == "other"

    order, agent = [], kit.make(script, setup={"deps": deps})
    ids = [*(f"broken{n:02}" for n in range(50)), "other"]
    for id in ids:
        agent.submit("quick", run_id=id)
    with working(agent):
        wait_for(lambda: len(agent.runs.list(status="failed")) == 50)
    assert order.index("other") < 60 and status(agent, "other") == "completed"
    assert len(order) == 50 * 3 + 1


def test_work_comes_back_to_an_outage_with_a_growing_wait(hurried):
    def model(request):
        if request.messages[0].content == "bad key":
            refusals.append(request)
            raise ModelError("Who are you?", kind="auth", retryable=False)
        asked_at.append(time.monotonic())
        if len(asked_at) < 5:
            raise ModelError("Overloaded.", kind="server", retryable=True)
        return "Done."

    asked_at, refusals, agent = [], [], kit.make(model, model_retries=0)
    agent.submit("bad key", run_id="bad")
    agent.submit("Go.", run_id="r")
    with working(agent, retry_failed=True):
        wait_for(lambda: status(agent, "r") == "completed")
    waits = [later - earlier for earlier, later in pairwise(asked_at)]
    assert all(wait >= 0.048 * 2**n for n, wait in enumerate(waits)) and len(refusals) == 1


@pytest.mark.parametrize("how", ["work", "recover"])
def test_suspects_that_make_progress_hold_up_nothing(sqlite_url, how):
    """Each run goes on until all of them are at work, which never happens if one is left alone."""
    at_work, in_flight, beside_first_steps = set(), set(), []
    sqlite = open_store(sqlite_url)

    def build(store, model):
        return kit.make(model, kit.recorder("step", []), store=store, max_steps=100_000)

    def model(request):
        name = request.messages[0].content
        in_flight.add(name)
        time.sleep(0.01)
        if name not in at_work and name != "new":
            beside_first_steps.append(in_flight - {name})
        at_work.add(name)
        in_flight.remove(name)
        return "Done." if len(at_work) == 4 else call("step", f"c{len(request.messages)}")

    def die_with_all_in_flight():
        store, all_asked = Mortal(sqlite), threading.Barrier(3)
        build(store, lambda request: (all_asked.wait(), store.crash())).recover(concurrency=3)

    agent = build(sqlite, model)
    for name in "abc":
        agent.submit(name)
    for _ in range(2):
        assert in_process(die_with_all_in_flight) != 0
    agent.submit("new")
    if how == "recover":
        assert len(agent.recover(concurrency=4)) == 4
    with working(agent):
        wait_for(lambda: len(agent.runs.list(status="completed")) == 4)
    assert beside_first_steps == [set()] * 3


def test_a_client_that_cannot_be_made_leaks_nothing_of_deps(caplog):
    def client(run, model):
        raise ValueError(f"Bad key {token}")

    token = "correct-horse-battery"
    definition = AgentDefinition("a", "test/model")
    agent = create_agent(
        definition, store="memory:", client=client, deps=lambda _: {"token": token}
    )
    agent.submit("Go.", run_id="r")
    agent.recover()
    for text in (agent.runs.export("r"), caplog.text):
        assert "Bad key [redacted]" in text and token not in text


@pytest.mark.parametrize("prefix", ["", "job/"])
def test_a_deadline_gives_back_the_time_in_which_the_run_was_failed(prefix):
    def deps(run):
        assert not is_down

    clock, is_down, calls = kit.Clock(), False, [call("pay"), call("pay", "c2")]
    tool = kit.recorder("pay", [], require_approval=True, expires_after=60)
    if prefix:
        tool = kit.make(by_step(calls, "Paid."), tool, id="payer").as_tool()
        calls = call("payer", "job", input="Pay.")
    agent = kit.make(by_step(calls, "Done."), tool, setup={**clock.setup, "deps": deps})
    agent.runs.answer(agent.run("Go.", run_id="r"), approvals=[f"{prefix}c1"])
    clock.advance(10)
    is_down = True
    for _ in range(2):
        agent.recover(retry_failed=True)
        clock.advance(3600)
    is_down = False
    agent.recover(retry_failed=True)
    (question,) = agent.runs.questions()
    assert (question.call.id, question.due_at_ms) == (f"{prefix}c2", clock.ms + 50_000)
