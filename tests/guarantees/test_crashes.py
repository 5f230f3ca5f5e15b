"""`kill -9` before and after every commit, then recovery."""

from contextlib import suppress

import pytest

from tests.guarantees.crashes import KILLED, Mortal, at_every_moment, in_process
from tests.guarantees.desk import audit, decide, desk, faults, see_through
from tests.guarantees.sizes import spread
from tests.support import kit
from tests.support.kit import by_step, call, pending, results
from turnwheel import InvalidAnswer, RunConflict, ToolOutput

ONCE = dict.fromkeys(["email1", "email2", "email3", "refund1"], 1)


def test_no_effect_repeats_and_no_result_is_lost(store, ledger, via):
    def work(mortal, run_id):
        agent = via(desk(mortal, ledger))
        paused = agent.run("Help.", run_id=run_id, on_event=ledger.witness)
        agent.continue_run(paused, **decide(ledger, paused), on_event=ledger.witness)

    agent, run_ids = via(desk(store, ledger)), []
    for run_id in at_every_moment(store, work):
        agent.submit("Help.", run_id=run_id)  # the first crash comes before the run exists
        committed = results(agent.runs.get(run_id))
        result = see_through(agent, ledger, run_id)
        assert result.output == "Done."
        assert results(result).items() >= committed.items()
        assert ledger.effects(run_id).items() >= ONCE.items()
        assert agent.replay(run_id).divergence is None
        run_ids.append(run_id)
    figures = audit(agent.runs, ledger, run_ids)
    assert not faults(figures)
    assert figures["interrupted calls settled"] and figures["idempotent reruns"]


def test_a_queued_call_is_not_marked_as_started(sqlite, ledger, via):
    script = by_step([call("email", f"email{n}") for n in range(4)], "Done.")

    def work():
        agent = desk(Mortal(sqlite, 3), ledger, script, max_parallel_tools=2)
        via(agent).run("Help.", run_id="run")

    assert in_process(work) == KILLED
    paused = via(desk(sqlite, ledger, script)).continue_run("run")
    assert pending(paused) == [("email0", "interrupted"), ("email1", "interrupted")]
    assert ledger.effects() == {"email2": 1, "email3": 1}


@pytest.mark.parametrize(
    ("answer", "effects", "told"),
    [
        ({"approvals": ["c1"]}, 2, ""),
        ({"tool_outputs": [ToolOutput("c1", "It went out.")]}, 1, "It went out."),
        ({"rejections": ["c1"]}, 1, "may or may not have run"),
    ],
)
def test_only_a_person_settles_an_interrupted_call(sqlite, ledger, via, answer, effects, told):
    def make(store, then=None):
        tool = ledger.tool("refund", then=then, require_approval=True)
        return via(kit.make(by_step(call("refund"), "Done."), tool, store=store))

    agent, mortal = make(sqlite), Mortal(sqlite)
    first = agent.run("Help.")
    doomed = make(mortal, then=mortal.crash)
    assert in_process(lambda: doomed.continue_run(first, approvals=["c1"])) == KILLED
    paused = agent.continue_run(first.run.id)
    assert (paused.run.pause.kind, agent.recover()) == ("interrupted", [])
    for resent in (first, first.run.id):
        with pytest.raises(InvalidAnswer):
            agent.continue_run(resent, approvals=["c1"])
    assert ledger.effects() == {"c1": 1}
    assert told in results(agent.continue_run(paused, **answer))["c1"]
    assert ledger.effects() == {"c1": effects}


def chain(store, ledger):
    refund = ledger.tool("refund", require_approval=True)
    agent = kit.make(by_step(call("refund", "refund1"), "Refunded."), refund, id="bottom")
    for name in ("middle", "top"):
        script = by_step(call(agent.definition.id, "down", input="Refund it."), "Done.")
        agent = kit.make(script, agent.as_tool(), id=name, store=store)
    return agent


def family(runs, run_id):
    children = runs.list(parent_id=run_id)
    return [run_id, *(id for child in children for id in family(runs, child.id))]


@spread()
def test_a_three_level_chain_is_approved_once_through_the_top(store, ledger, via):
    deep = "down/down/refund1"

    def work(mortal, run_id):
        agent = via(chain(mortal, ledger))
        agent.continue_run(agent.run("Help.", run_id=run_id), approvals=[deep])

    agent = via(chain(store, ledger))
    for run_id in at_every_moment(store, work):
        agent.submit("Help.", run_id=run_id)
        result = agent.continue_run(run_id)
        if result.run.pause and pending(result) == [(deep, "approval")]:
            assert not ledger.effects(*family(agent.runs, run_id))
            result = agent.continue_run(result, approvals=[deep])
        ids = family(agent.runs, run_id)
        if result.run.pause:
            assert pending(result) == [(deep, "interrupted")]
            done = {"tool_outputs": [ToolOutput(deep, "It went through.")]}
            answer = done if ledger.effects(*ids) else {"approvals": [deep]}
            result = agent.continue_run(result, **answer)
        assert [agent.runs.get(id).output for id in ids] == ["Done.", "Done.", "Refunded."]
        assert ledger.effects(*ids) == {"refund1": 1}


def test_a_fresh_process_approves_the_bottom_of_a_chain(store_url, ledger):
    def approve():
        agent = chain(store_url, ledger)
        with suppress(InvalidAnswer, RunConflict):
            agent.continue_run("run", approvals=["down/down/refund1"])

    assert in_process(lambda: chain(store_url, ledger).run("Help.", run_id="run")) == 0
    assert not ledger.effects()
    assert [in_process(approve), in_process(approve)] == [0, 0]
    assert ledger.effects() == {"refund1": 1}


@spread()
def test_a_cancel_sent_again_after_a_crash_reaches_every_child(store, ledger, via):
    agent = via(chain(store, ledger))

    def work(mortal, run_id):
        chain(mortal, ledger).runs.cancel(run_id)

    for run_id in at_every_moment(store, work, lambda id: agent.run("Help.", run_id=id)):
        agent.runs.cancel(run_id)
        reasons = [agent.runs.get(id).run.stop_reason for id in family(agent.runs, run_id)]
        assert reasons == ["cancelled"] * 3
