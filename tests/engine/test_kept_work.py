"""Work that has been done is kept, and budgets count all of it."""

import asyncio
import time

import pytest

from tests.support import kit
from tests.support.kit import Clock, by_step, call, pending, recorder, reply, results, tool
from turnwheel import Budget, HumanReviewRequest, ModelError, Price, StoreError, open_store

PAY = by_step(call("pay"), "Done.")


class Flaky:
    """A store that refuses appends until `back_at`."""

    def __init__(self):
        self.store, self.back_at = open_store("memory:"), 0

    def append(self, commit):
        if time.monotonic() < self.back_at:
            raise StoreError("The database is down.")
        return self.store.append(commit)

    def __getattr__(self, name):
        return getattr(self.store, name)


def through_outage(make, seconds, lease_seconds):
    store = Flaky()

    def pay(input, ctx):
        store.back_at = time.monotonic() + seconds
        return "receipt"

    setup = {"lease_seconds": lease_seconds}
    return make(PAY, tool("pay", pay), store=store, setup=setup).run("Pay")


def test_a_result_waits_out_an_outage_and_then_goes_with_the_error(make):
    assert through_outage(make, 0.1, lease_seconds=5).output == "Done."
    with pytest.raises(StoreError) as caught:
        through_outage(make, 60, lease_seconds=0.1)
    assert results(caught.value.result) == {"c1": "receipt"}


def test_a_cancelled_task_keeps_the_results_that_had_returned(sqlite_url):
    async def main():
        returned, together = [], asyncio.Barrier(4)

        async def pay(input, ctx):
            await together.wait()
            if ctx.tool_call.id == "slow":
                await asyncio.sleep(60)
            returned.append(ctx.tool_call.id)
            if len(returned) == 3:
                task.cancel()
            return "receipt"

        script = [[call("pay", id) for id in ("a", "b", "c", "slow")]]
        with kit.make(script, tool("pay", pay), store=sqlite_url, max_parallel_tools=4) as agent:
            task = asyncio.create_task(agent.arun("Pay", run_id="r"))
            await asyncio.wait([task])
            return await agent.acontinue_run("r")

    paused = asyncio.run(main())
    assert (list(results(paused)), pending(paused)) == (["a", "b", "c"], [("slow", "interrupted")])


def test_an_absurd_usage_fails_no_run(store_url):
    async def main(agent):
        return await asyncio.gather(*(agent.arun(str(n)) for n in range(50)))

    def model(request):
        return reply("Done.", tokens=2**64 - 1 if request.messages[0].content == "7" else 1)

    with kit.make(model, store=store_url) as agent:
        assert {result.output for result in asyncio.run(main(agent))} == {"Done."}


def boss(make, child, calls=1, **options):
    asks = [call(child.definition.id, f"t{n}", input="Go") for n in range(calls)]
    script = by_step(reply(*asks, tokens=1, cost=0), reply("Done.", tokens=1, cost=0))
    return make(script, child.as_tool(), id=f"over-{child.definition.id}", **options)


def test_a_sub_agents_outage_fails_the_root_and_continues_where_it_was(make):
    paid, busy = [], ModelError("Busy.", kind="rate_limit", status=429)
    script = [*(call("pay", f"c{n}") for n in range(5)), *[busy] * 3, "Paid."]
    root = boss(make, boss(kit.make, kit.make(script, recorder("pay", paid))))
    with pytest.raises(ModelError) as caught:
        root.run("Go", run_id="r")
    assert (caught.value.kind, caught.value.retryable) == ("rate_limit", True)
    assert [run.status for run in root.recover(retry_failed=True)] == ["completed"]
    assert (len(paid), len(root.runs.list())) == (5, 3)
    assert root.replay("r").divergence is None


@pytest.mark.parametrize("depth", [90, 97, 98, 99])
@pytest.mark.parametrize("reviewed", [False, True])
def test_deep_arguments_in_a_sub_agent_can_be_answered(make, depth, reviewed):
    deep, paid = [], []
    for _ in range(depth - 1):
        deep = [deep]
    child = kit.make(
        by_step(call("pay", deep=deep), "Paid."),
        recorder("pay", paid, require_approval=not reviewed),
        human_review=lambda ctx: reviewed and not ctx.step_index and HumanReviewRequest("Look."),
    )
    root = boss(make, boss(kit.make, child))
    paused = root.run("Go")
    assert root.continue_run(paused, approvals=[pending(paused)[0][0]]).output == "Done."
    assert paid == [{"deep": deep}]


def test_a_sweep_retries_only_what_may_pass(make):
    failures = {
        "auth": ModelError("No key.", kind="auth", retryable=False),
        "bad_request": ModelError("No.", kind="bad_request", retryable=False),
        "cut off": reply("It is", finish_reason="length"),
        "busy": ModelError("Busy.", kind="rate_limit"),
    }
    agent = make(lambda request: failures[request.messages[0].content], model_retries=0)
    for name in failures:
        agent.submit(name, run_id=name)
    assert len(agent.recover(retry_failed=True)) == 4
    assert [run.id for run in agent.recover(retry_failed=True)] == ["busy"]


def test_a_limit_starves_no_run(make):
    clock = Clock()

    def busy(request):
        clock.advance(1)
        return ModelError("Busy.", kind="rate_limit")

    agent = make(busy, model_retries=0, setup=clock.setup)
    for run_id in "abc":
        agent.submit("Go", run_id=run_id)
        clock.advance(1)
    order = [agent.recover(limit=1, retry_failed=True)[0].id for _ in range(6)]
    assert "".join(order) == "abcabc"


@pytest.mark.parametrize("parallel", [1, 16])
def test_sub_agents_share_one_budget(make, parallel):
    child = kit.make(
        lambda _: reply(call("look"), tokens=1, cost=0.01), recorder("look", []), max_steps=200
    )
    root = boss(make, child, 16, max_parallel_tools=parallel, budget=Budget(cost=1))
    stopped = root.run("Go")
    assert stopped.run.stop_reason == "max_cost:1"
    assert 100 <= len(child.client.requests) <= 100 + parallel
    assert stopped.usage.cost == pytest.approx(len(child.client.requests) / 100)


@pytest.mark.parametrize("word", ["max_tokens", "max_cost:1", "cancelled"])
def test_the_words_of_a_stop_condition_mean_nothing_to_the_engine(make, word):
    child = kit.make([], stop_when=[lambda run: word])
    assert boss(make, child, budget=Budget(tokens=100)).run("Go").output == "Done."
    stops = [word]
    agent = make(["Hi."], stop_when=[lambda run: stops and stops.pop()])
    assert agent.continue_run(agent.run("Hi")).output == "Hi."


def test_a_retry_is_checked_against_the_budget(make):
    clock = Clock()

    def slow_failure(request):
        clock.advance(6)
        return ModelError("Busy.")

    agent = make(slow_failure, model_retries=9, budget=Budget(seconds=10), setup=clock.setup)
    assert (agent.run("Go").run.stop_reason, len(agent.client.requests)) == ("max_seconds:10", 2)


def test_setting_the_time_of_day_spends_no_seconds(make, monkeypatch):
    def jump(input, ctx, real=time.time_ns):
        monkeypatch.setattr(time, "time_ns", lambda: real() + 3600 * 10**9)

    assert make(PAY, tool("pay", jump), budget=Budget(seconds=60)).run("Go").output == "Done."


def test_replies_with_no_usage_count_and_leave_the_cost_unknown(make):
    look = recorder("look", [], output="x" * 4000)
    endless = make(lambda _: call("look"), look, max_steps=50, budget=Budget(tokens=5000))
    assert endless.run("Go").run.stop_reason == "max_tokens:5000"
    assert make([reply(call("look"), tokens=1, cost=1), "Hi."], look).run("Go").usage.cost is None


def test_a_later_budget_names_the_sub_agents_model(make):
    child = kit.make([reply("Done.", tokens=10**6)], model="test/small")
    root = boss(make, child, max_steps=1)
    with pytest.raises(ModelError, match="'test/small'"):
        root.continue_run(root.run("Go", run_id="r"), max_steps=5, budget=Budget(cost=5))
    priced = Budget(prices={"test/small": Price(1, 1)})
    assert root.continue_run("r", budget=priced).output == "Done."


def test_totals_count_a_forks_copied_cost_once(make):
    agent = make(lambda _: reply("Hi.", tokens=10, cost=1))
    agent.fork(agent.fork(agent.run("Hi"), message="And?"), message="So?")
    assert [(run.cost, run.total_tokens) for run in agent.runs.list()] == [(1, 10)] * 3


def test_a_guessed_token_count_includes_arguments():
    def model(request):
        return call("write", f"c{len(request.messages)}", text="x" * 40_000)

    agent = kit.make(model, recorder("write", []), budget=Budget(tokens=5000))
    run = agent.run("Go").run
    assert (run.stop_reason, run.step_count) == ("max_tokens:5000", 1)
