"""`kill -9` before and after every commit of a program and of its parent, then recovery."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

from tests.guarantees.crashes import KILLED, Mortal, at_every_moment, in_process, kill_self
from tests.guarantees.sizes import spread
from tests.guarantees.test_crashes import family
from tests.support import kit
from tests.support.kit import by_step, call, results, through_async
from turnwheel import Steps, ToolOutput, define_program, open_store
from turnwheel.toolkits import code_tool

CODE = "import random\n[email(luck=random.random()), email(), refund(), email()]"


async def settle(steps: Steps) -> dict:
    first = await steps.gather(steps.call("email", luck=steps.random.random()), steps.call("email"))
    return {"result": [*first, await steps.call("refund"), await steps.call("email")]}


def office(store, ledger, kind):
    tools = [ledger.tool("email", parallel=True), ledger.tool("refund", require_approval=True)]
    if kind == "code":
        return kit.make(
            by_step(call("run_code", code=CODE), "Done."), code_tool(tools), store=store
        )
    return kit.make(
        by_step(call("settle"), "Done."), define_program(settle, tools=tools), store=store
    )


def receipts(agent, ledger, run_id):
    _, program = family(agent.runs, run_id)
    return ledger.entries(program, "effect")


def check_every_moment(store_url, ledger, is_async, kind):
    """This process only forks, because the sandbox cannot be used on both sides of a fork."""
    store, via = open_store(store_url), through_async if is_async else lambda agent: agent

    # What is loaded here need not be loaded again in every fork.
    office(store, ledger, kind)
    import_module("turnwheel.history.replay")

    def work(mortal, run_id):
        agent = via(office(mortal, ledger, kind))
        agent.continue_run(agent.run("Help.", run_id=run_id), approvals=["c1/call_3"])

    def recover(run_id):
        agent = via(office(store, ledger, kind))
        agent.submit("Help.", run_id=run_id)
        result = agent.continue_run(run_id)
        while result.run.pause:
            answers = decide(ledger, result, receipts(agent, ledger, run_id))
            result = agent.continue_run(result, **answers)
        given = json.loads(results(result)["c1"])["result"]
        assert receipts(agent, ledger, run_id) == {
            f"call_{number}": [receipt] for number, receipt in enumerate(given, 1)
        }
        assert len(given) == 4 and agent.replay(run_id).divergence is None

    for run_id in at_every_moment(store, work):
        assert in_process(recover, run_id) == 0, run_id
    assert ledger.entries("person", "found done") and ledger.entries("person", "second try")


def decide(ledger, paused, done):
    """A careful person tries an interrupted call again only if it left no trace."""
    approvals, outputs = [], []
    for each in paused.run.pause.pending_tool_calls:
        found = done.get(each.call.id.removeprefix("c1/"))
        if each.kind == "interrupted":
            ledger.add("person", "found done" if found else "second try")
        if found:
            assert each.kind == "interrupted"
            outputs.append(ToolOutput(each.call.id, found[0]))
        else:
            approvals.append(each.call.id)
    return {"approvals": approvals, "tool_outputs": outputs}


def test_no_inner_effect_repeats_and_no_result_is_lost(store_url, ledger, via):
    check_every_moment(store_url, ledger, via is through_async, "function")


@spread()
def test_nor_in_code_mode(store_url, ledger, via):
    """Other tests may have used the sandbox in this process, so a fresh one does the forking."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(check_every_moment, store_url, ledger, via is through_async, "code").result()


def test_a_program_that_kills_its_process_is_given_up_on(sqlite, ledger):
    def make(store, die):
        async def deadly(steps: Steps):
            await steps.call("email")
            die()

        program = define_program(deadly, tools=[ledger.tool("email")])
        return kit.make(by_step(call("deadly"), "Done."), program, store=store)

    def work():
        mortal = Mortal(sqlite)
        make(mortal, mortal.crash).continue_run("run")

    agent = make(sqlite, kill_self)
    agent.submit("Help.", run_id="run")
    assert [in_process(work) for _ in range(5)] == [KILLED] * 4 + [0]
    assert "max_recoveries" in results(agent.runs.get("run"))["c1"]
    assert "do not repeat them:\\nemail" in results(agent.runs.get("run"))["c1"]
    assert ledger.effects() == {"call_1": 1}
