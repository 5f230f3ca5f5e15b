"""What the first release stored must open, replay and continue in every later one."""

import pytest

from tests.project.format_1_agents import KEY, build, model
from tests.project.stored_formats import Fixtures, to_the_end
from turnwheel import RunStatus, open_store
from turnwheel_stores.encrypted import EncryptedStore

STORED = Fixtures("format-1")
FOLDER, RESULTS, EXPORTS = STORED.folder, STORED.results, STORED.exports
# How often each run's non-idempotent tools run from here on, if every question gets a yes.
EFFECTS = {
    "approved": 1,
    "awaiting-tools": 1,
    "loaded": 1,
    "paused-approval": 1,
    "paused-in-child": 1,
    "paused-interrupted": 1,
    "paused-mixed": 1,
}


def recovered_model(request):
    return "Back." if request.messages[0].content == "outage" else model(request)


def test_the_fixtures_hold_every_state():
    assert set(STORED.statuses.values()) == set(RunStatus)
    assert len(EXPORTS) == len(RESULTS) - 1  # the sub-agent's run is inside its parent's


@pytest.mark.parametrize("source", ["sqlite", "export"])
@pytest.mark.parametrize("export", EXPORTS, ids=lambda path: path.stem)
def test_a_stored_run_opens_replays_and_continues(tmp_path, source, export):
    run_id, effects = export.stem, []
    store = STORED.copied("runs.db", tmp_path) if source == "sqlite" else "memory:"
    with build(store, lambda input, ctx: effects.append(input), recovered_model) as agent:
        if source == "export":
            agent.runs.load(export.read_bytes())
        STORED.assert_opens_replays_and_continues(agent, run_id)
        assert len(effects) == EFFECTS.get(run_id, 0)


def test_the_index_opens(tmp_path):
    with build(STORED.copied("runs.db", tmp_path)) as agent:
        assert {run.id: run.status for run in agent.runs.list()} == STORED.statuses
        assert [run.id for run in agent.runs.list(labels={"tenant": "acme"}, due=True)] == [
            "running"
        ]


def test_an_encrypted_store_opens(tmp_path):
    store = EncryptedStore(open_store(STORED.copied("encrypted.db", tmp_path)), [KEY])
    with build(store).runs as runs:
        assert to_the_end(build(runs.store), "paused-approval").run.status == "completed"
