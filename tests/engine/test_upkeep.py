import sqlite3
from contextlib import closing

import msgspec
import pytest

from tests.support import kit
from tests.support.kit import by_step, call, recorder
from turnwheel import ConfigError, RunNotFound, StoreError, open_runs


def family(store, now=None):
    """An agent that asks a child, then pauses if its input says so."""
    child = kit.make(lambda request: request.messages[0].content, id="child")

    def model(request):
        text = request.messages[0].content
        last = call("pay", "c2") if "pause" in text else "done"
        return by_step(call("child", input=text), last)(request)

    setup = {"clock": lambda: now[0]} if now else {}
    return kit.make(
        model, child.as_tool(), recorder("pay", [], require_approval=True), store=store, setup=setup
    )


def test_list_pages_and_prefixes_resolve():
    agent = kit.make([])
    for id in ("a1", "a12", "b1"):
        agent.submit("go", run_id=id)
    first = agent.runs.list(status="running", limit=2)
    rest = agent.runs.list(status="running", limit=2, cursor=first.cursor)
    assert (sorted(run.id for run in first + rest), rest.cursor) == (["a1", "a12", "b1"], None)
    assert [agent.runs.resolve(prefix) for prefix in ("a1", "b")] == ["a1", "b1"]
    with pytest.raises(RunNotFound, match="several"):
        agent.runs.resolve("a")
    with pytest.raises(ConfigError, match="paused"):
        agent.runs.list(status="waiting")


def test_prune_spares_young_runs_open_runs_and_their_children(store_url):
    now = [1_000_000]
    agent = family(store_url, now)
    agent.run("go", run_id="old")
    agent.run("pause", run_id="open")
    now[0] += 100_000
    agent.run("go", run_id="young")
    doomed = agent.runs.prune(60, dry_run=True)
    assert (doomed[0], len(doomed), len(agent.runs.list())) == ("old", 2, 6)
    assert agent.runs.prune(60, status="failed") == []
    assert agent.runs.prune(60) == doomed
    assert {run.parent_id or run.id for run in agent.runs.list()} == {"open", "young"}
    with pytest.raises(ConfigError):
        agent.runs.prune(0, status="paused")


def test_erasure_leaves_nothing_readable_in_the_file(tmp_path):
    agent = family(f"sqlite:///{tmp_path}/runs.db")
    paused = agent.run(
        "pause 4711-private", labels={"customer": "cust-private"}, run_id="id-private"
    )
    agent.fork(paused)
    agent.run("4712-kept", labels={"customer": "other"})
    assert len(agent.runs.erase({"customer": "cust-private"})) == 3
    on_disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"private" in on_disk, b"4712-kept" in on_disk) == (False, True)
    with pytest.raises(ConfigError):
        agent.runs.erase({})


def test_copy_is_whole_and_repeatable(store_url):
    agent = family("memory:")
    paused = agent.run("pause")
    with open_runs(store_url) as target:
        assert agent.runs.copy_to(target) == agent.runs.copy_to(target)
        assert target.export(paused) == agent.runs.export(paused)
        assert sorted(target.list(), key=repr) == sorted(agent.runs.list(), key=repr)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\xff{", "not snapshot JSON"), (b'{"v":99,"seq":0}', "Upgrade")]
)
def test_a_damaged_run_is_named_skipped_by_the_sweep_and_deletable(tmp_path, caplog, data, cause):
    agent = kit.make(["done"], store=f"sqlite:///{tmp_path}/runs.db")
    agent.submit("go", run_id="bad")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
        db.execute("update appends set snapshots = ?", [msgspec.msgpack.encode([data])])
    agent.submit("go", run_id="good")
    with pytest.raises(StoreError, match=cause):
        agent.continue_run("bad")
    assert [run.id for run in agent.recover()] == ["good"]
    assert "'bad'" in caplog.text
    assert agent.runs.delete("bad") == ["bad"]
