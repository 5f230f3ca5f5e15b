"""What 0.2 stored must open, replay and continue in every later release."""

from contextlib import closing

import pytest

from tests.engine.test_checkpoints import whole
from tests.project.format_1_agents import KEY
from tests.project.format_2_agents import HOUR, PHOTO, START_MS, TERMS, build
from tests.project.stored_formats import Fixtures, to_the_end
from turnwheel import RunStatus, open_runs, open_store, stand_ins
from turnwheel.kernel.codec import all_changes, fold
from turnwheel.runtime.reading import load
from turnwheel_stores.encrypted import EncryptedStore

STORED = Fixtures("format-2")
# Each of these has one effect still to come, if every question gets a yes.
WITH_AN_EFFECT = {
    "approved",
    "awaiting-tools",
    "fork",
    "loaded",
    "partly-answered",
    "paused-approval",
    "paused-deadline",
    "paused-in-child",
    "paused-interrupted",
    "paused-mixed",
    "withdrawn",
}


@pytest.fixture(params=["runs.db", "encrypted.db"])
def store(request, tmp_path):
    with closing(open_store(STORED.copied(request.param, tmp_path))) as store:
        yield store if request.param == "runs.db" else EncryptedStore(store, [KEY])


def test_the_fixtures_hold_every_state_and_every_trigger(tmp_path):
    with open_runs(STORED.copied("runs.db", tmp_path)) as runs:
        triggers = {each.trigger for id in STORED.results for each in runs.history(id)}
    assert len(triggers) == 32 and triggers < set(all_changes())  # Those are all that 0.2 had.
    assert set(STORED.statuses.values()) == set(RunStatus)
    assert len(STORED.exports) == len(STORED.results) - 1  # A sub-agent's run has no file.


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
        assert len(effects) == (run_id in WITH_AN_EFFECT)


def test_each_run_equals_its_full_fold(store):
    for run in open_runs(store).list():
        assert whole(load(store, run.id)) == whole(fold(run.id, store.read(run.id)))


def test_a_repeated_attachment_is_stored_once_and_read_each_time(store):
    messages = open_runs(store).get("long").messages
    assert [file for message in messages for file in message.files] == [TERMS] * 10
    assert [image for message in messages for image in message.images] == [PHOTO] * 10
    assert b"".join(store.read("long")).count(TERMS.url.encode()) == 1


def test_long_and_paused_runs_go_on(store):
    agent = build(store)
    assert agent.follow_up("long", "Bye").output == "Réponse 🧾 Bye"
    assert agent.replay("long").divergence is None
    # The checkpoints of 0.2 hold no outcomes, so the first commit has written another.
    assert load(store, "long").checkpointed.seq > 185
    assert whole(load(store, "long")) == whole(fold("long", store.read("long")))
    assert to_the_end(agent, "paused-approval").run.status == "completed"


def test_the_index_knows_what_is_due_and_when(tmp_path):
    url = STORED.copied("runs.db", tmp_path)

    def due_at(now_ms):
        with build(url, clock=lambda: now_ms) as agent:
            assert {run.id: run.status for run in agent.runs.list()} == STORED.statuses
            return {run.id for run in agent.runs.list(due=True)}

    at_once = {"approved", "awaiting-model", "awaiting-tools", "running", "withdrawn"}
    timed = {"paused-deadline", "paused-mixed", "paused-review", "paused-timer"}
    assert due_at(START_MS) == at_once
    assert due_at(START_MS + HOUR * 1000) == {*at_once, *timed, "partly-answered", "starts-later"}


def test_a_redacted_run_with_a_deadline_replays(tmp_path):
    with open_runs(STORED.copied("runs.db", tmp_path)) as runs:
        export = runs.export("paused-deadline", redact=stand_ins())
    with build("memory:", lambda input, ctx: None, clock=lambda: START_MS) as agent:
        assert agent.replay(agent.runs.load(export)).divergences == []
