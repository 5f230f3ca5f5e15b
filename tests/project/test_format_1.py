"""What the first release stored must open, replay and continue in every later one."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.engine.test_reference_runs import on_the_crates_fields as on_stored_fields
from tests.project.format_1_agents import KEY, build, model
from turnwheel import RunStatus, ToolOutput, open_store
from turnwheel_stores.encrypted import EncryptedStore

FOLDER = Path(__file__).parent / "format-1"
RESULTS = json.loads((FOLDER / "results.json").read_text(encoding="utf-8"))
EXPORTS = sorted((FOLDER / "exports").glob("*.json"))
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


def copied(name, folder):
    return f"sqlite:///{shutil.copy(FOLDER / name, folder)}"


def to_the_end(agent, run_id):
    result = agent.runs.get(run_id)
    if result.run.stop_reason == "cancelled":
        return agent.follow_up(result, "Never mind.")
    result = agent.continue_run(result, max_steps=8)
    while pause := result.run.pause:
        calls = {p.call.id: p.kind == "external_output" for p in pause.pending_tool_calls}
        result = agent.continue_run(
            result,
            accept=pause.kind == "human_review",
            approvals=[id for id, external in calls.items() if not external],
            tool_outputs=[ToolOutput(id, 2) for id, external in calls.items() if external],
        )
    return result


def recovered_model(request):
    return "Back." if request.messages[0].content == "outage" else model(request)


def test_the_fixtures_hold_every_state():
    assert {result["run"]["status"] for result in RESULTS.values()} == set(RunStatus)
    assert len(EXPORTS) == len(RESULTS) - 1  # the sub-agent's run is inside its parent's


@pytest.mark.parametrize("source", ["sqlite", "export"])
@pytest.mark.parametrize("export", EXPORTS, ids=lambda path: path.stem)
def test_a_stored_run_opens_replays_and_continues(tmp_path, source, export):
    run_id, effects = export.stem, []
    store = copied("runs.db", tmp_path) if source == "sqlite" else "memory:"
    with build(store, lambda input, ctx: effects.append(input), recovered_model) as agent:
        if source == "export":
            agent.runs.load(export.read_bytes())
        expected = RESULTS[run_id]
        opened = json.loads(msgspec.json.encode(agent.runs.get(run_id, expected["seq"])))
        assert on_stored_fields(opened, expected) == expected
        assert agent.replay(run_id).divergence is None
        assert to_the_end(agent, run_id).run.status == "completed"
        assert len(effects) == EFFECTS.get(run_id, 0)
        assert agent.replay(run_id).divergence is None


def test_the_index_opens(tmp_path):
    with build(copied("runs.db", tmp_path)) as agent:
        statuses = {id: result["run"]["status"] for id, result in RESULTS.items()}
        assert {run.id: run.status for run in agent.runs.list()} == statuses
        assert [run.id for run in agent.runs.list(labels={"tenant": "acme"}, due=True)] == [
            "running"
        ]


def test_an_encrypted_store_opens(tmp_path):
    with build(EncryptedStore(open_store(copied("encrypted.db", tmp_path)), [KEY])).runs as runs:
        assert to_the_end(build(runs.store), "paused-approval").run.status == "completed"
