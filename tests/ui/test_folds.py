from types import SimpleNamespace

import pytest

from tests.support.kit import make
from turnwheel import RunNotFound
from turnwheel.ui import folds
from turnwheel.ui.folds import Folds


def counting(store):
    """A cache, and a list that gains each snapshot that it reads."""
    seen = []

    def read(*args):
        seen.extend(found := store.read(*args))
        return found

    return Folds(SimpleNamespace(read=read)), seen


def test_a_view_matches_the_run_whatever_was_viewed_before(agent):
    cache, runs = Folds(agent.runs.store), agent.runs
    paused = cache.view("r1")
    last = agent.continue_run("r1", approvals=["c1"]).seq
    for seq in (None, 2, 3, 7, 7, 4, last, None):
        view = cache.view("r1", seq)
        assert view.result == runs.get("r1", seq)
        assert view.request == runs.request("r1", seq=seq)
        assert view.change == runs.history("r1")[view.result.seq]
    assert list(view.intervals) == runs.timeline("r1")
    assert paused.result == runs.get("r1", paused.result.seq)


def test_another_look_reads_only_what_is_new(agent):
    cache, seen = counting(agent.runs.store)
    before = cache.view("r1").result.seq
    after = agent.continue_run("r1", approvals=["c1"]).seq
    seen.clear()
    cache.view("r1")
    assert len(seen) == after - before + 2  # and two that prove it is the same run


def test_an_id_that_is_used_again_shows_the_new_run():
    agent = make(lambda _: "Hello.", setup={"clock": lambda: 1})  # so the last snapshots are equal
    cache = Folds(agent.runs.store)
    agent.run("Origin.", run_id="origin")
    for text in ("One.", "Two."):
        agent.run(text, run_id="plain")
        agent.fork("origin", message=text, run_id="fork")
        for run_id in ("plain", "fork"):
            assert cache.view(run_id).result == agent.runs.get(run_id)
            agent.runs.delete(run_id)
    with pytest.raises(RunNotFound):
        cache.view("plain")


@pytest.mark.parametrize("bound", ["MAX_RUNS", "MAX_BYTES"])
def test_the_cache_is_bounded(agent, monkeypatch, bound):
    monkeypatch.setattr(folds, bound, 1)
    length = agent.run("Me too.", run_id="r2").seq + 1
    cache, seen = counting(agent.runs.store)
    for run_id in ("r1", "r2", "r2", "r1"):
        cache.view(run_id)
    assert len(seen) == 3 * length + 2
