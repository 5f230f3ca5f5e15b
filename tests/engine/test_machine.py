from itertools import product
from types import SimpleNamespace

import pytest

from turnwheel import IllegalTransition, RunStatus
from turnwheel.core.machine import GUARDS, ROWS, move
from turnwheel.core.snapshots import CHANGES


def test_there_are_exactly_six_states_and_one_record_for_each_trigger():
    assert [*RunStatus] == [
        "running",
        "awaiting_model",
        "awaiting_tools",
        "paused",
        "completed",
        "failed",
    ]
    assert {row.trigger for row in ROWS} == set(CHANGES)
    assert {row.guard for row in ROWS} == {None, *GUARDS}


@pytest.mark.parametrize("trigger", CHANGES)
def test_each_state_follows_the_first_row_whose_guard_holds_or_refuses(trigger):
    for status, truths in product(RunStatus, product([False, True], repeat=len(GUARDS))):
        guards, applied = dict(zip(GUARDS, truths, strict=True)), []
        state = SimpleNamespace(id="run_7", status=status, **guards)
        rows = [row for row in ROWS if (row.source, row.trigger) == (status, trigger)]
        if rows:
            move(state, trigger, applied.append)
            assert state.status is next(row.dest for row in rows if guards.get(row.guard, True))
        else:
            with pytest.raises(IllegalTransition, match=f"'run_7' is {status}.*'{trigger}'"):
                move(state, trigger, applied.append)
            assert state.status is status
        assert len(applied) == bool(rows)
