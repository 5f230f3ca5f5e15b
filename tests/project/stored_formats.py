"""What the tests of each stored format share."""

import json
import shutil
from pathlib import Path

import msgspec
from attrs import asdict

from tests.engine.test_reference_runs import on_the_crates_fields as on_stored_fields
from turnwheel import ToolOutput


class Fixtures:
    """A folder of stores and exports, with the results that their release read from them."""

    def __init__(self, name):
        self.folder = Path(__file__).parent / name
        self.results = json.loads((self.folder / "results.json").read_text(encoding="utf-8"))
        self.exports = sorted((self.folder / "exports").glob("*.json"))
        self.statuses = {id: result["run"]["status"] for id, result in self.results.items()}

    def copied(self, name, folder):
        return f"sqlite:///{shutil.copy(self.folder / name, folder)}"

    def assert_opens_replays_and_continues(self, agent, run_id):
        expected = self.results[run_id]
        opened = json.loads(msgspec.json.encode(asdict(agent.runs.get(run_id, expected["seq"]))))
        assert on_stored_fields(opened, expected) == expected
        assert agent.replay(run_id).divergence is None
        assert to_the_end(agent, run_id).run.status == "completed"
        assert agent.replay(run_id).divergence is None


def to_the_end(agent, run_id):
    """Say yes to every question, and end every sleep."""
    result = agent.runs.get(run_id)
    if result.run.stop_reason == "cancelled":
        return agent.follow_up(result, "Never mind.")
    result = agent.continue_run(result, max_steps=8)
    while pause := result.run.pause:
        pending = pause.pending_tool_calls
        outputs = [p.call.id for p in pending if p.kind in ("external_output", "timer", "input")]
        result = agent.continue_run(
            result,
            accept=pause.kind == "human_review",
            approvals=[p.call.id for p in pending if p.call.id not in outputs],
            tool_outputs=[ToolOutput(id, 2) for id in outputs],
        )
    return result
