import asyncio
import threading
import time

import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, pending, recorder, results
from turnwheel import InvalidAnswer, Tool, ToolOutput
from turnwheel_stores.memory import MemoryStore


def test_by_default_calls_run_one_at_a_time_in_the_callers_thread():
    seen = []

    def look(input, ctx):
        started = [t for t in agent.runs.history(ctx.run_id) if t.trigger == "start_call"]
        seen.append((threading.current_thread(), len(started)))

    agent = kit.make(
        [[call("look", id) for id in "abc"], "done"], Tool("look", "", ANY_OBJECT, look)
    )
    agent.run("go")
    assert seen == [(threading.current_thread(), count) for count in (1, 2, 3)]


def test_parallel_results_commit_on_arrival_and_reach_the_model_in_order(make):
    others_done, finished = threading.Event(), []

    def work(input, ctx):
        assert ctx.tool_call.id != "a" or others_done.wait(10)
        return ctx.tool_call.id

    def on_event(event):
        if event.event_type == "tool.completed":
            finished.append(event.details["tool_call_id"])
            assert finished[-1] in results(agent.runs.get(event.run_id))
            if len(finished) == 3:
                others_done.set()

    tool = Tool("work", "", ANY_OBJECT, work)
    agent = make([[call("work", id) for id in "abcd"], "done"], tool, max_parallel_tools=2)
    done = agent.run("go", on_event=on_event)
    assert finished == list("bcda")
    assert [m.content for m in agent.client.requests[1].messages[2:]] == list("abcd")
    assert agent.replay(done).divergence is None


@pytest.fixture(params=["sync tool", "async tool"])
def slow(request):
    """A tool that hangs on its first try, and the keys of its tries."""
    keys, over = [], threading.Event()

    def blocks(input, ctx):
        keys.append(ctx.idempotency_key)
        return "second" if len(keys) > 1 else over.wait(30)

    async def sleeps(input, ctx):
        keys.append(ctx.idempotency_key)
        return "second" if len(keys) > 1 else await asyncio.sleep(30)

    execute = blocks if request.param == "sync tool" else sleeps
    yield keys, lambda **options: Tool("pay", "", ANY_OBJECT, execute, timeout=0.25, **options)
    over.set()


def test_a_timed_out_read_only_call_is_an_error_result(make, slow):
    done = make([call("pay"), "done"], slow[1](read_only=True)).run("go")
    assert "timed out after 0.25 seconds" in results(done)["c1"]


def test_any_other_timeout_needs_a_person_and_a_named_pause(make, slow):
    keys, tool = slow
    agent = make([call("pay"), "done"], tool(require_approval=True))
    gated = agent.run("go")
    paused = agent.continue_run(gated, approvals=["c1"])
    assert (paused.run.pause.kind, pending(paused)) == ("interrupted", [("c1", "interrupted")])
    for resent in (gated, gated.run.id):
        with pytest.raises(InvalidAnswer, match="pause"):
            agent.continue_run(resent, approvals=["c1"])
    done = agent.continue_run(paused, approvals=["c1"])
    assert (results(done)["c1"], keys) == ("second", [keys[0]] * 2)
    assert agent.replay(done).divergence is None


def test_an_unknown_outcome_is_met_again_after_a_cancel_and_a_follow_up(make, slow):
    agent = make(
        [[call("pay"), call("ship", "c2")], "done"],
        slow[1](),
        recorder("ship", [], require_approval=True),
    )
    cancelled = agent.runs.cancel(agent.run("go"))
    assert (cancelled.run.stop_reason, list(results(cancelled))) == ("cancelled", ["c2"])
    paused = agent.follow_up(cancelled, "And now?")
    assert pending(paused) == [("c1", "interrupted")]
    done = agent.continue_run(paused, tool_outputs=[ToolOutput("c1", "it went through")])
    assert [m.role for m in done.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
        "assistant",
    ]
    assert len(slow[0]) == 1


def test_keys_differ_between_calls_runs_and_forks(make):
    keys = []
    tool = Tool(
        "t", "", ANY_OBJECT, lambda input, ctx: keys.append(ctx.idempotency_key), read_only=True
    )
    agent = make(kit.by_step([call("t"), call("t", "c2")], "done"), tool)
    agent.run("go", run_id="r")
    agent.fork("r", 0)
    agent.runs.delete("r")
    agent.run("go", run_id="r")
    assert len(set(keys)) == 6


class Counting(MemoryStore):
    commits = 0

    def append(self, commit):
        self.commits += 1
        return super().append(commit)


def test_a_plain_step_costs_two_commits(make):
    agent = make([*[call("look", "")] * 4, "done"], recorder("look", []), store=Counting())
    agent.run("go")
    assert agent.runs.store.commits == 2 * 5


def test_the_async_driver_keeps_everything_that_blocks_off_the_loop(tmp_path):
    def off_loop(*args):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        calls.append(1)

    class Client:
        def generate(self, request):
            off_loop()
            return kit.reply("done" if len(request.messages) > 1 else call("t"))

    class Watched(MemoryStore):
        blocking = True

        def __getattribute__(self, name):
            method = super().__getattribute__(name)
            return (
                (lambda *a: off_loop() or method(*a))
                if name in ("append", "read", "list")
                else method
            )

    calls = []
    tool = Tool("t", "", ANY_OBJECT, off_loop, require_approval=off_loop)
    definition = kit.AgentDefinition(
        "a", "m", tools=[tool], human_review=off_loop, stop_when=[off_loop]
    )
    agent = kit.create_agent(definition, store=Watched(), client=Client(), deps=off_loop)

    async def main():
        await agent.asubmit("go")
        return await agent.arecover()

    assert [run.status for run in asyncio.run(main())] == ["completed"]
    assert len(calls) > 12


def test_concurrent_async_runs_share_commits(tmp_path):
    agent = kit.make(
        kit.by_step(call("look"), "done"), recorder("look", []), store=f"sqlite:///{tmp_path}/r.db"
    )
    batches, append_many = [], agent.runs.store.append_many
    agent.runs.store.append_many = lambda commits: (
        batches.append(len(commits)) or append_many(commits)
    )

    async def main():
        return await asyncio.gather(*(agent.arun("go") for _ in range(50)))

    assert all(agent.runs.get(result) == result for result in asyncio.run(main()))
    assert max(batches) > 10


def test_the_sync_driver_works_inside_a_running_loop():
    async def nap(input, ctx):
        await asyncio.sleep(0)
        return time.time() > 0

    async def main():
        return kit.make([call("nap"), "done"], Tool("nap", "", ANY_OBJECT, nap)).run("go")

    assert results(asyncio.run(main())) == {"c1": "true"}
