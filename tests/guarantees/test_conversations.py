"""`kill -9` before and after every commit of a background call, and of going back."""

from tests.engine.test_background import outcomes, settle, shop
from tests.guarantees.crashes import at_every_moment
from tests.guarantees.sizes import spread
from tests.support import kit
from tests.support.kit import pending
from turnwheel import ToolOutput


def desk(store, ledger):
    refund = ledger.tool("refund", require_approval=True, background=True)
    return kit.make(shop, refund, ledger.tool("email"), store=store)


@spread()
def test_a_background_outcome_is_delivered_exactly_once(store, ledger, via):
    def work(mortal, run_id):
        agent = via(desk(mortal, ledger))
        (background,) = agent.run("refund", run_id=run_id).background
        agent.continue_run(agent.continue_run(background), approvals=["c1"])
        agent.recover(run_id)

    agent = via(desk(store, ledger))
    for run_id in at_every_moment(store, work):
        agent.submit("refund", run_id=run_id)
        settle(agent)
        (background,) = agent.runs.list(parent_id=run_id)
        if (asking := agent.runs.get(background)).run.pause:
            is_done = pending(asking) == [("c1", "interrupted")] and ledger.effects(background.id)
            answer = (
                {"tool_outputs": [ToolOutput("c1", "Done.")]} if is_done else {"approvals": ["c1"]}
            )
            agent.continue_run(asking, **answer)
            settle(agent)
        result = agent.runs.get(run_id)
        assert (outcomes(result), result.background) == ([("c1", "ok")], [])
        assert (result.output, ledger.effects(background.id)) == ("It ended: ok.", {"c1": 1})
        assert [agent.replay(id).divergence for id in (run_id, background.id)] == [None, None]


@spread()
def test_an_edit_withdraws_its_questions_and_a_regenerate_repeats_nothing(store, ledger, via):
    agent = via(desk(store, ledger))

    def prepare(run_id):
        agent.follow_up(agent.run("email", run_id=run_id), "refund")
        settle(agent)

    def work(mortal, run_id):
        dying = via(desk(mortal, ledger))
        dying.runs.send(run_id, "Hello", replacing=4, key="edit")
        dying.recover(run_id)
        dying.follow_up(run_id, "email", key="again")
        dying.regenerate(run_id, key="regenerate")

    for run_id in at_every_moment(store, work, prepare):
        agent.runs.send(run_id, "Hello", replacing=4, key="edit")
        settle(agent)
        result = agent.runs.get(run_id)
        assert (result.messages[4].content, outcomes(result)[-1]) == ("Hello", ("c5", "cancelled"))
        assert set(ledger.effects(run_id).values()) == {1} and len(ledger.effects(run_id)) <= 2
        (background,) = agent.runs.list(parent_id=run_id)
        assert (background.status, ledger.effects(background.id)) == ("completed", {})
        assert agent.replay(run_id).divergence is None
