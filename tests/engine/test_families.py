"""Copying, deleting and pruning keep a run and its sub-agents together, and lose nothing."""

from types import SimpleNamespace

import pytest

from tests.support.kit import Clock, by_step, call, make, recorder, reply
from turnwheel import Budget, Commit, ConfigError, RunNotFound, StoreError, open_runs, open_store
from turnwheel_stores.memory import MemoryStore


def manager(store, **options):
    """Its clerk pays, and then waits for an approval."""
    tools = recorder("pay", []), recorder("file", [], require_approval=True)
    clerk = make(by_step(call("pay"), call("file", "c2"), "Paid."), *tools, id="clerk")
    script = by_step(call("clerk", input="Pay"), "Done.")
    return make(script, clerk.as_tool(), store=store, **options)


class Flaky(MemoryStore):
    """The method named in `fails` does so once, at its second call."""

    def __init__(self, fails):
        super().__init__()
        real, failures = getattr(self, fails), iter([False, True])

        def method(*args):
            if next(failures, False):
                raise StoreError("The connection broke.")
            return real(*args)

        setattr(self, fails, method)


def test_a_copy_skips_the_parent_of_a_sub_agent_that_it_skips():
    agent, target = manager("memory:", setup={"lease_seconds": 0.05}), open_runs("memory:")
    (child,) = agent.runs.list(parent_id=agent.run("Pay", run_id="r").run.id)
    agent.runs.store.append(Commit(child.id, child.seq + 1, (), child, "its owner", take=600))
    assert list(agent.runs.copy_to(target).skipped) == ["r"]
    assert target.list() == []


def test_a_copy_that_is_cut_short_leaves_no_parent_without_its_sub_agent():
    agent, target = manager("memory:"), open_runs(Flaky("append"))
    agent.run("Pay", run_id="r")
    with pytest.raises(StoreError):
        agent.runs.copy_to(target)
    assert [run.parent_id for run in target.list()] == ["r"]
    assert len(agent.runs.copy_to(target)) == len(target.list()) == 2


def test_a_store_that_keeps_no_time_is_not_given_a_sleeper():
    agent, inner = make([]), open_store("memory:")
    names = "append", "read", "list", "renew", "release", "signal", "delete", "close"
    plain = SimpleNamespace(**{name: getattr(inner, name) for name in names})
    agent.submit("Later", start_at=60)
    with pytest.raises(ConfigError, match="list_due"):
        agent.runs.copy_to(plain)


def test_a_second_delete_finishes_one_that_was_cut_short():
    agent = manager(Flaky("delete"))
    agent.run("Pay", run_id="r")
    with pytest.raises(StoreError):
        agent.runs.delete("r")
    agent.runs.delete("r")
    assert agent.runs.list() == []
    with pytest.raises(RunNotFound):
        agent.runs.delete("r")


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda runs: runs.delete(None), RunNotFound),
        (lambda runs: runs.delete(""), RunNotFound),
        (lambda runs: runs.copy_to(None), ConfigError),
        (lambda runs: runs.prune(float("nan")), ConfigError),
        (lambda runs: runs.list(updated_before_ms="2027-01-01"), ConfigError),
    ],
)
def test_a_mistaken_argument_is_refused_and_touches_no_run(sqlite_url, mistake, error):
    with manager(sqlite_url) as agent:
        agent.run("Pay")
        with pytest.raises(error):
            mistake(agent.runs)
        assert len(agent.runs.list()) == 2


def test_prune_takes_a_completed_run_whose_sub_agent_was_left_waiting():
    script = by_step(reply(call("file"), tokens=10))
    ask = make(script, recorder("file", [], require_approval=True))
    calls = [call("ask", "c1", input="File"), call("ask", "c2", input="File")]
    desk = make([calls], ask.as_tool("ask"), id="desk", budget=Budget(tokens=15))
    clock = Clock()
    agent = make([call("desk", input="File"), "Done."], desk.as_tool(), setup=clock.setup)
    assert agent.run("File").output == "Done."
    clock.advance(100)
    agent.runs.prune(60)
    assert agent.runs.list() == []


def test_prune_spares_a_run_that_has_just_been_sent_a_message():
    agent = make(["Hello.", "Welcome back."])
    agent.run("Hi", run_id="r")
    store, signal = agent.runs.store, agent.runs.store.signal

    def signal_then_prune(run_id, data):
        signal(run_id, data)
        assert agent.runs.prune(0) == []

    store.signal = signal_then_prune
    agent.runs.send("r", "Me again")
    assert agent.runs.get(agent.recover()[0]).output == "Welcome back."
