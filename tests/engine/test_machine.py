import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import pytest

from turnwheel import IllegalTransition, RunStatus
from turnwheel.kernel.codec import all_changes
from turnwheel.kernel.machine import CALL_TABLE, RUN_TABLE, Phase

TABLES = {"run": (RUN_TABLE, RunStatus), "call": (CALL_TABLE, Phase)}


def test_there_are_exactly_six_states_and_one_record_for_each_trigger():
    assert [*RunStatus] == [
        "running",
        "awaiting_model",
        "awaiting_tools",
        "paused",
        "completed",
        "failed",
    ]
    assert {row.trigger for row in RUN_TABLE.rows} == set(all_changes())


@pytest.mark.parametrize("name", TABLES)
def test_each_state_follows_the_first_row_whose_guard_holds_or_refuses(name):
    table, states = TABLES[name]
    assert list(table.states) == list(states)
    assert {row.guard for row in table.rows} == {None, *table.guards}
    for state, trigger in product(states, {row.trigger for row in table.rows}):
        rows = [row for row in table.rows if (row.source, row.trigger) == (state, trigger)]
        if not rows:
            with pytest.raises(IllegalTransition, match=f"'id_7' is {state}.*'{trigger}'"):
                table.route("id_7", state, trigger)
            continue
        for truths in product([False, True], repeat=len(table.guards)):
            guards = dict(zip(table.guards, truths, strict=True))
            expected = next((row.dest for row in rows if guards.get(row.guard, True)), state)
            assert table.route("id_7", state, trigger).follow(SimpleNamespace(**guards)) is expected


def test_a_call_leaves_doubt_only_by_a_new_try_a_finding_or_a_result():
    unguarded = [row for row in CALL_TABLE.rows if row.source is Phase.RECONCILING]
    assert {row.trigger for row in unguarded if row.dest is Phase.READY} == {"rule_out"}
    assert not [r for r in CALL_TABLE.rows if (r.source, r.dest) == (Phase.UNCERTAIN, Phase.READY)]
    assert not [
        r for r in CALL_TABLE.rows if (r.source, r.dest) == (Phase.INTERRUPTED, Phase.RUNNING)
    ]


def test_a_plain_agent_loads_no_feature():
    program = """
import sys
from turnwheel import AgentDefinition, Tool, ToolCall, create_agent
from turnwheel_clients import ScriptedClient

definition = AgentDefinition("plain", "test", tools=[Tool("look", "", {}, lambda input, ctx: "ok")])
client = ScriptedClient([ToolCall("c1", "look", {}), "Done."])
assert create_agent(definition, store="memory:", client=client).run("Go.").output == "Done."
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "turnwheel.runtime.driver" in loaded
    unused = ("turnwheel.features.", "turnwheel.history", "asyncio", "httpx")
    assert [name for name in loaded if name.startswith(unused)] == []
