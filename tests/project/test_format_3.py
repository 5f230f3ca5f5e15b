"""What 0.3 stored must open, replay and continue in every later release."""

from contextlib import closing

import pytest

from tests.engine.test_checkpoints import whole
from tests.project import test_format_2
from tests.project.format_1_agents import KEY
from tests.project.format_2_agents import HOUR, START_MS
from tests.project.format_3_agents import build
from tests.project.stored_formats import Fixtures, to_the_end
from turnwheel import RunStatus, open_runs, open_store
from turnwheel.kernel.codec import all_changes, fold
from turnwheel.runtime.reading import load
from turnwheel_stores.encrypted import EncryptedStore

STORED = Fixtures("format-3")
WITH_AN_EFFECT = {*test_format_2.WITH_AN_EFFECT, "paused-in-program", "background-open"}


def test_the_fixtures_hold_every_state_and_every_trigger(tmp_path):
    with open_runs(STORED.copied("runs.db", tmp_path)) as runs:
        triggers = {each.trigger for id in STORED.results for each in runs.history(id)}
    assert triggers == set(all_changes())
    assert set(STORED.statuses.values()) == set(RunStatus)


@pytest.mark.parametrize("source", ["sqlite", "export"])
@pytest.mark.parametrize("export", STORED.exports, ids=lambda path: path.stem)
def test_a_stored_run_opens_replays_and_continues(tmp_path, source, export):
    run_id, effects = export.stem, []
    store = STORED.copied("runs.db", tmp_path) if source == "sqlite" else "memory:"
    now_ms = START_MS + HOUR * 1000 * (run_id == "starts-later")
    with build(store, lambda input, ctx: effects.append(input), clock=lambda: now_ms) as agent:
        if source == "export":
            agent.runs.load(export.read_bytes())
        STORED.assert_opens_replays_and_continues(agent, run_id)
        for background in agent.runs.get(run_id).background:
            to_the_end(agent, background)
        assert to_the_end(agent, run_id).background == []
        assert len(effects) == (run_id in WITH_AN_EFFECT)


@pytest.mark.parametrize("name", ["runs.db", "encrypted.db"])
def test_each_run_equals_its_full_fold(name, tmp_path):
    with closing(open_store(STORED.copied(name, tmp_path))) as opened:
        store = opened if name == "runs.db" else EncryptedStore(opened, [KEY])
        assert load(store, "long").checkpointed.seq > 64, "The run opened without its checkpoints."
        for run in open_runs(store).list():
            assert whole(load(store, run.id)) == whole(fold(run.id, store.read(run.id)))
