import json

import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call, pending, recorder, reply, results
from turnwheel import (
    AgentError,
    Budget,
    ConfigError,
    HumanReviewRequest,
    InvalidAnswer,
    InvalidValue,
    ModelError,
    ModelSettings,
    RunConflict,
    RunNotFound,
    StoreError,
    Tool,
    ToolOutput,
    open_runs,
    window,
)
from turnwheel.testing import assert_replays
from turnwheel_stores.memory import MemoryStore

SCRIPT = by_step(
    reply(call("look", n=1), tokens=10), reply(call("pay", "c2", n=2), tokens=10), "done"
)


def shop(log, store="memory:", look=None, pay=None, make=kit.make, script=SCRIPT, **options):
    look = look or recorder("look", log, "found")
    pay = pay or recorder("pay", log, require_approval=True)
    return make(script, look, pay, store=store, **{"instructions": "Be kind.", **options})


@pytest.fixture
def recorded():
    agent = shop([])
    return agent, agent.continue_run(agent.run("go"), approvals=["c2"])


def test_every_snapshot_and_request_can_be_read_back(recorded):
    agent, done = recorded
    history = agent.runs.history(done)
    assert [t.seq for t in history] == list(range(done.seq + 1))
    assert [agent.runs.get(done, t.seq).run.status for t in history] == [t.status for t in history]
    assert agent.runs.history(done, 3) == history[3:]
    assert [agent.runs.request(done, step) for step in range(3)] == agent.client.requests
    assert [(i.kind, i.step, i.outcome) for i in agent.runs.timeline(done)] == [
        ("model", 0, "reply"),
        ("tool", 0, "finish_call"),
        ("model", 1, "reply"),
        ("waiting", 1, "answer"),
        ("tool", 1, "finish_call"),
        ("model", 2, "reply"),
    ]
    assert '+messages[2].content: "found"' in agent.runs.diff(
        agent.runs.get(done, 4), agent.runs.get(done, 5)
    )
    assert agent.runs.diff(done, done.run.id) == ""
    for missing in (
        lambda: agent.runs.get(done, 99),
        lambda: agent.runs.get(done, -1),
        lambda: agent.runs.request(done, 3),
    ):
        with pytest.raises(RunNotFound):
            missing()


def test_replay_runs_nothing_writes_nothing_and_can_be_stepped(recorded):
    agent, done = recorded
    log, before = [], agent.runs.export(done)
    today = shop(log, agent.runs.store, script=[])
    replay = today.replay_steps(done)
    for transition in agent.runs.history(done):
        assert next(replay) == transition
        assert replay.result == agent.runs.get(done, transition.seq)
    assert (replay.finish().divergence, today.replay(done).result) == (None, done)
    assert (log, today.client.requests, agent.runs.export(done)) == ([], [], before)


def late(run):
    return "Be kind." if run.step_index < 2 else "Be brief."


@pytest.mark.parametrize(
    ("change", "step", "kind", "shown"),
    [
        ({"instructions": "Be brief."}, 0, "instructions", '+"Be brief."'),
        ({"instructions": late}, 2, "instructions", '-"Be kind."'),
        ({"model": "other"}, 0, "model", "other"),
        ({"settings": ModelSettings(top_p=0.5)}, 0, "settings", "top_p"),
        (
            {"look": Tool("look", "The look tool.", {"required": ["n"]}, print)},
            0,
            "tools",
            "tool.look.parameters",
        ),
        ({"look": recorder("look", [], require_approval=True)}, 0, "gate", "approval"),
        ({"pay": recorder("pay", [])}, 1, "gate", "start_call"),
        (
            {"human_review": lambda c: c.step_index == 2 and HumanReviewRequest("Hm")},
            2,
            "review",
            "Hm",
        ),
        ({"output_type": ANY_OBJECT}, 0, "output", "object"),
        ({"max_steps": 2}, 2, "limit", "max_steps:2"),
        ({"budget": Budget(tokens=20)}, 1, "limit", "max_tokens"),
        ({"shape_messages": window(2)}, 2, "messages", "found"),
    ],
)
def test_each_change_is_caught_at_its_step(recorded, change, step, kind, shown):
    agent, done = recorded
    report = shop([], agent.runs.store, **change).replay(done)
    assert (report.divergence.step, report.divergence.kind) == (step, kind)
    assert shown in report.divergence.diff
    assert report.result.seq == report.divergence.seq - 1


def test_a_failed_run_replays_and_a_changed_retry_policy_is_caught():
    agent = shop([], script=[ModelError("down")] * 3)
    with pytest.raises(ModelError) as raised:
        agent.run("go")
    assert agent.replay(raised.value.result).divergence is None
    assert (
        shop([], agent.runs.store, model_retries=1).replay(raised.value.result).divergence.kind
        == "retry"
    )


def test_live_tools_run_with_the_recorded_arguments(recorded):
    agent, done = recorded
    log = []
    assert shop(log, agent.runs.store).replay(done, live_tools=["look"]).divergence is None
    assert log == [{"n": 1}]
    changed = shop(log, agent.runs.store, look=recorder("look", [], "lost"))
    assert changed.replay(done, live_tools=["look"]).divergence.kind == "tool_result"
    with pytest.raises(ConfigError, match="'lok'"):
        agent.replay(done, live_tools=["lok"])


def test_no_fork_moves_money_unasked_or_touches_the_original(recorded, make):
    original, done = recorded
    log, before = [], original.runs.export(done)
    agent = shop(log, original.runs.store, make=make)
    for seq in range(done.seq + 1):
        fork = agent.fork(done, seq)
        assert (fork.run.forked_from.run_id, fork.run.forked_from.seq) == (done.run.id, seq)
        assert (agent.runs.get(fork), agent.replay(fork).divergence) == (fork, None)
        if original.runs.history(done)[seq].trigger == "start_call":
            assert fork.run.pause.kind == "interrupted"
    assert (log, agent.runs.export(done)) == ([], before)
    assert len(agent.runs.list(forked_from=done.run.id)) == done.seq + 1
    assert pending(agent.fork(done, 0, live_tools=["look", "pay"])) == [("c2", "approval")]
    assert log == [{"n": 1}]


def test_a_fork_with_a_fix_replays_under_the_fix(recorded, tmp_path):
    agent, done = recorded
    fixed = shop([], agent.runs.store, script=["sorry"], instructions="Never pay.")
    edit = [ToolOutput("c1", "missing")]
    fork = fixed.fork(done, 5, tool_outputs=edit, message="Check first.", model="better")
    (request,) = fixed.client.requests
    assert (request.model, [m.content for m in request.messages[2:]]) == (
        "better",
        ["missing", "Check first."],
    )
    with pytest.raises(InvalidAnswer, match="no call 'c2'"):
        fixed.fork(done, 5, tool_outputs=[ToolOutput("c2", 1)])
    with pytest.raises(ConfigError, match="earlier snapshot"):
        fixed.fork(done, tool_outputs=edit)
    agent.runs.delete(done)
    (tmp_path / "run.json").write_text(agent.runs.export(fork))
    assert_replays(fixed.definition, tmp_path / "run.json")
    with pytest.raises(AssertionError, match=r"step 1.*instructions"):
        assert_replays(agent.definition, tmp_path / "run.json")


def test_an_export_moves_between_stores_however_it_was_saved(recorded, store_url):
    agent, done = recorded
    text = agent.runs.export(done)
    resaved = json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n")
    with open_runs(store_url) as runs:
        for form in (text, "\ufeff" + text, resaved.encode("utf-8-sig"), text.encode("utf-16")):
            assert runs.load(form) == done
        assert runs.export(done) == text


def test_load_drops_unspent_approvals_and_never_overwrites():
    log = []
    agent = shop(log)
    paused = agent.run("go", run_id="r")
    approved = agent.runs.export(agent.runs.answer(paused, approvals=["c2"]))
    elsewhere = shop(log)
    assert pending(elsewhere.runs.load(approved)) == [("c2", "approval")]
    assert (elsewhere.recover(), len(log)) == ([], 1)
    assert elsewhere.runs.load(approved) == elsewhere.runs.get("r")
    agent.recover()
    with pytest.raises(RunConflict, match="different history"):
        elsewhere.runs.load(agent.runs.export("r"))


def snapshots(document):
    return document["runs"][0]["snapshots"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: snapshots(d).pop(), "snapshots 0 to"),
        (lambda d: snapshots(d).reverse(), "in its place"),
        (lambda d: snapshots(d)[3].update(status="completed"), "says completed"),
        (lambda d: snapshots(d)[4].update(call_id="c9"), "does not fit"),
        (lambda d: snapshots(d)[4].update(callid="c1"), "callid"),
        (lambda d: snapshots(d)[5]["result"].update(content=5), "content"),
        (lambda d: snapshots(d)[5]["result"].update(role="user"), "no result"),
        (lambda d: snapshots(d)[0].update(context=float("nan")), "NaN"),
        (lambda d: snapshots(d)[0].update(context="\ud800"), "surrogate"),
        (lambda d: d.update(turnwheel=99), "Upgrade"),
        (lambda d: d.clear(), "neither"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_cause(recorded, damage, cause):
    document, runs = json.loads(recorded[0].runs.export(recorded[1])), open_runs("memory:")
    damage(document)
    with pytest.raises(InvalidValue, match=cause):
        runs.load(json.dumps(document))
    assert runs.list() == []


@pytest.mark.parametrize("text", ["", '{"turnwheel":1', "[" * 10**6, b"\xff\xfe\xfd"], ids=range(4))
def test_what_is_not_json_is_refused(text):
    with pytest.raises(InvalidValue):
        open_runs("memory:").load(text)


class Flaky(MemoryStore):
    appends_left = 1

    def append(self, commit):
        self.appends_left -= 1
        if self.appends_left < 0:
            raise OSError("disk full")
        return super().append(commit)


def test_a_long_history_that_arrives_in_part_is_never_driven():
    script, log = [*[call("look", "")] * 150, "done"], []
    agent = kit.make(script, recorder("look", log), max_steps=200)
    done = agent.run("go")
    target = kit.make([], recorder("look", log), store=Flaky(), max_steps=200)
    with pytest.raises(StoreError, match="disk full"):
        target.runs.load(agent.runs.export(done))
    assert target.runs.list(due=True) == []
    with pytest.raises(StoreError, match="has not finished"):
        target.continue_run(done)
    target.runs.store.appends_left = 100
    assert target.runs.load(agent.runs.export(done)) == done
    assert results(
        target.fork(done, 4, tool_outputs=[ToolOutput(next(iter(results(done))), "x")], max_steps=1)
    )
    assert len(log) == 150


def test_a_hook_that_fails_as_it_did_in_an_earlier_release_is_no_divergence():
    def agent_failing_with(error):
        def instructions(run):
            raise error

        return kit.make([], instructions=instructions)

    agent = agent_failing_with(ValueError("No template."))
    with pytest.raises(AgentError):
        agent.run("Go.", run_id="r")
    export = agent.runs.export("r").replace("The instructions hook of", "A hook of")
    assert "A hook of" in export
    for text, diverges in (("No template.", False), ("No locale.", True)):
        today = agent_failing_with(ValueError(text))
        today.runs.load(export)
        assert bool(today.replay("r").divergence) == diverges
