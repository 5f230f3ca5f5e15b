import copy
import json
import pickle
import random
from contextlib import suppress

import attrs
import pytest
from click.testing import CliRunner

from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, reply
from turnwheel import (
    File,
    Image,
    Message,
    ModelError,
    RunConflict,
    Sleep,
    Tool,
    open_store,
    window,
)
from turnwheel.cli import main
from turnwheel.definition.agent import Compaction
from turnwheel.features import checkpoints
from turnwheel.kernel.codec import converter, follow
from turnwheel.kernel.state import RunState
from turnwheel.records.values import to_json
from turnwheel.runtime.reading import load, read

PDF = File.from_bytes(random.Random(0).randbytes(50_000), "application/pdf", "terms.pdf")


@pytest.fixture
def often(monkeypatch):
    """Checkpoints wherever one is possible."""
    monkeypatch.setattr(checkpoints, "_SNAPSHOTS_BETWEEN", 3)
    monkeypatch.setattr(checkpoints, "_BLOCK_ITEMS", 2)
    monkeypatch.setattr(checkpoints, "_HEAD_SHARE", 100)
    monkeypatch.setattr(checkpoints, "_LARGE_SNAPSHOT_BYTES", 10**9)


def whole(state):
    """Everything in a state, as plain data."""
    talk = state.conversation
    unpacked = attrs.evolve(
        talk, messages=[*talk.messages], steps=[*talk.steps], waiting=[*talk.waiting]
    )
    plain = converter.unstructure(attrs.evolve(state, conversation=unpacked, checkpointed=None))
    plain["conversation"].get("turn", {})["tools"] = sorted(talk.turn.tools)
    return plain, [*talk.call_ids], [*talk.keys], state.attachments.first_seen


def random_life(seed):
    chance, store, now = random.Random(seed), open_store("memory:"), [10**12]

    def model(request):
        if request.cache_key is None:
            return reply("So far, so good.", tokens=5)
        if chance.random() < 0.1:
            return ModelError("Down.", retryable=chance.random() < 0.5)
        names = chance.choices(["note", "pay", "nap", "scan", "help"], k=chance.randrange(3))
        calls = [call(name, input="Go.") for name in names]
        text = chance.choice(["Fine.", "Check this.", "日本語" * 50])
        return reply(text, *calls, tokens=chance.choice([0, 7]), cost=chance.choice([None, 0.5]))

    def note(input, ctx):
        ctx.update_context(notes=lambda notes: [*(notes or []), ctx.step_index])

    def helper(request):
        return reply(call("nap") if chance.random() < 0.4 else "Helped.", tokens=2)

    nap = Tool("nap", "", ANY_OBJECT, lambda input, ctx: Sleep(5, "Rested."))
    agent = kit.make(
        model,
        Tool("note", "", ANY_OBJECT, note),
        Tool("pay", "", ANY_OBJECT, lambda input, ctx: 1, require_approval=True, expires_after=9),
        nap,
        Tool("scan", "", ANY_OBJECT, lambda input, ctx: ["x" * 900, PDF]),
        kit.make(helper, nap, id="help").as_tool(),
        store=store,
        setup={"clock": lambda: now[0]},
        human_review=lambda ctx: "Check" in ctx.response.message.content,
        shape_messages=chance.choice([None, window(4)]),
        compaction=chance.choice([None, Compaction(800, keep=2)]),
        model_retries=1,
        max_steps=3,
    )
    agent.submit(Message.user("Start.", files=[PDF]), run_id="r", labels={"a": "b"})
    for turn in range(25):
        now[0] += 3000
        pause = agent.runs.get("r").run.pause
        with suppress(ModelError, RunConflict):
            if pause and pause.kind == "human_review":
                agent.continue_run("r", accept=True, pause_id=pause.id)
            elif (dice := chance.random()) < 0.15:
                agent.runs.cancel("r")
            elif dice < 0.3:
                agent.runs.send("r", "Also.", key=f"sent {turn}")
            elif not agent.recover():
                agent.follow_up("r", "More.", key=f"turn {turn}", context={"turn": turn})
    return agent


@pytest.mark.parametrize("seed", range(12))
def test_a_run_from_its_checkpoints_equals_the_full_fold_at_every_snapshot(often, seed):
    agent = random_life(seed)
    store, folded = agent.runs.store, RunState("r")
    assert len(store.read_checkpointed("r")[0]) > 3
    for change in follow(folded, read(store, "r")):
        if change.seq % 2 == seed % 2:
            opened = load(store, "r", change.seq)
            assert whole(opened) == whole(folded)
            assert (opened.calls, opened.review) == (folded.calls, folded.review)
    assert opened.checkpointed.seq > 0
    assert agent.replay("r").divergence is None


def chat(store, turns):
    agent = kit.make(
        lambda r: f"Heard {r.messages[-1].content}.", store=store, shape_messages=window(4)
    )
    agent.run("0", run_id="r")
    for turn in range(1, turns):
        result = agent.follow_up("r", str(turn), key=f"k{turn}")
    return agent, result


def test_a_turn_reads_only_the_tail_and_its_result_outlives_the_store(store_url):
    agent, _ = chat(store_url, 80)
    assert len(agent.runs.store.read_checkpointed("r")[1]) < 70
    assert agent.follow_up("r", "again", key="k3").run.step_count == 80
    results = [agent.runs.get("r") for _ in range(5)]
    agent.runs.delete("r")
    agent.close()
    said = [text for turn in range(80) for text in (str(turn), f"Heard {turn}.")]
    assert results[0].last_message.content == said[-1]
    assert [message.content for message in results[0].messages] == said
    assert [message["content"] for message in attrs.asdict(results[1])["messages"]] == said
    assert len(to_json(results[2], "It")["steps"]) == 80
    assert pickle.loads(pickle.dumps(results[3])) == copy.deepcopy(results[4]) == results[0]


@pytest.mark.parametrize("damage", ["garbage", "a gap", "another layout"])
def test_a_run_opens_without_its_checkpoints_and_gets_new_ones(monkeypatch, damage):
    agent, last = chat("memory:", 80)
    store, real = agent.runs.store, agent.runs.store.read_checkpointed
    count = len(real("r")[0])

    def damaged(run_id, stop=None):
        stored, tail = real(run_id, stop)
        first = {"garbage": [b"\xc1"], "a gap": [], "another layout": stored[:1]}[damage]
        return [*first, *stored[1:]], tail

    store.read_checkpointed = damaged
    monkeypatch.setattr(checkpoints, "LAYOUT", checkpoints.LAYOUT + (damage == "another layout"))
    assert load(store, "r").checkpointed.seq == -1
    assert agent.runs.get("r") == last
    after = agent.follow_up("r", "80")
    assert len(real("r")[0]) == count + 1
    assert load(store, "r").checkpointed.seq > last.seq
    assert agent.runs.get("r") == after


def test_replay_and_export_never_read_a_checkpoint():
    agent, last = chat("memory:", 40)
    agent.runs.store.read_checkpointed = lambda *args: pytest.fail("A checkpoint was read.")
    assert agent.replay("r").result == last


def test_a_deleted_and_remade_run_starts_afresh():
    agent, _ = chat("memory:", 40)
    agent.runs.delete("r")
    agent.run("new", run_id="r")
    assert [message.content for message in agent.follow_up("r", "1").messages][::2] == ["new", "1"]


def test_a_file_is_stored_once_however_often_it_is_sent(often):
    lookalike = {"url": "stored:" + "0" * 64, "more": [{"url": "stored::x"}, {"url": PDF.url}]}
    image = Image.from_bytes(bytes(range(256)) * 10, "image/png")
    scan = Tool("scan", "", ANY_OBJECT, lambda input, ctx: [PDF, image, image])
    agent = kit.make(lambda r: call("scan") if r.messages[-1].role == "user" else "Read.", scan)
    result = agent.run(Message.user("Read it.", files=[PDF]), context=lookalike)
    for _ in range(5):
        result = agent.follow_up(result, Message.user("Again.", files=[PDF]))
    run_id, store = result.run.id, agent.runs.store
    stored = b"".join([*store.read(run_id), *store.read_checkpointed(run_id)[0]])
    assert len(PDF.url) < len(stored) < 1.5 * len(PDF.url)
    export = agent.runs.export(run_id)
    assert export.count(PDF.url) == export.count(image.url) == 1
    elsewhere = kit.make([]).runs.load(export)
    for copied in (agent.runs.get(run_id), elsewhere, agent.fork(run_id)):
        assert copied.messages == result.messages and copied.run.context == lookalike
    assert [m.files for m in agent.client.requests[-1].messages if m.files] == [(PDF,)] * 12


def test_the_command_line_prints_a_packed_run(sqlite_url):
    chat(sqlite_url, 40)
    for command in (["show", "r"], ["cancel", "r"]):
        printed = CliRunner().invoke(main, [*command, "--json", "--store", sqlite_url]).stdout
        assert len(json.loads(printed)["messages"]) == 80
