"""Redacted exports."""

import re
from datetime import date
from hashlib import sha256
from typing import Literal
from uuid import UUID

import pytest
from attrs import evolve, frozen

from tests.project.format_1_agents import build
from tests.project.test_format_1 import EXPORTS
from tests.support.kit import by_step, call, make, reply
from turnwheel import (
    Citation,
    Compaction,
    File,
    HumanReviewRequest,
    Image,
    Message,
    ModelError,
    ProviderData,
    RuntimeContext,
    Tool,
    ToolDecision,
    create_agent,
    define_tool,
    stand_ins,
)
from turnwheel.history.text import Rewriter, fixed_texts

SECRET = "Zqxjkv"
ID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@frozen
class Answer:
    text: str
    mood: Literal["glad", "sad"]


def book(who: str, seat: Literal["aisle", "window"], day: date, ref: UUID, ctx: RuntimeContext):
    """Book a seat."""
    ctx.update_context(booked={f"{who}@example.com": who})
    return [who, Image.from_bytes(SECRET.encode() * 40, "image/png")]


def fail(who: str):
    raise ValueError(f"No such person: {who}")


def ask(input, ctx):
    return HumanReviewRequest(f"Book for {input['who']}?", {"who": input["who"]})


@pytest.fixture
def recorded():
    """A run with the secret in every place that holds text."""
    booking = call("book", who=SECRET, seat="aisle", day="2026-03-14", ref=ID)
    failing = call("fail", "c2", who=SECRET), call("nope", "c3", x=SECRET)
    first = Message(
        "assistant", SECRET, [booking, *failing],
        provider_data=ProviderData("p", SECRET), citations=[Citation(SECRET, SECRET, SECRET)],
        narration=SECRET,
    )  # fmt: skip
    answer = f'{{"text": "{SECRET}", "mood": "glad"}}'
    replies = [
        ModelError(SECRET),
        first,
        call("helper", "c4", input=SECRET),
        SECRET,
        answer,
        answer,
    ]
    helper = make(lambda request: SECRET, id="helper", instructions="Help out.")
    agent = make(
        replies,
        define_tool(book, require_approval=ask),
        fail,
        helper.as_tool(),
        instructions=lambda view: f"Serve {view.context['name']}.",
        output_type=Answer,
    )
    asked = Message.user(
        f"{SECRET} Иванов 山田", files=[File.from_bytes(b"x", "text/plain", SECRET)]
    )
    options = {"context": {"name": SECRET}, "labels": {"who": SECRET}}
    agent.run(asked, run_id="r", history=[Message.user(SECRET)], **options)
    agent.runs.send("r", SECRET)
    agent.continue_run("r", approvals=[ToolDecision("c1", SECRET, by=SECRET)])
    agent.follow_up("r", {"said": SECRET}, context={"more": SECRET})
    return agent


def loaded(definition, text):
    agent = create_agent(definition, store="memory:")
    agent.runs.load(text)
    return agent


@pytest.mark.parametrize("redact", [stand_ins(), lambda text: text.replace(SECRET, "Nobody")])
def test_nothing_is_left_and_the_run_still_replays(recorded, redact):
    assert "Traceback" in recorded.runs.export("r")
    text = recorded.runs.export("r", redact=redact)
    assert SECRET not in text and not re.search('base64,[^"]|provider_data', text)
    agent = loaded(recorded.definition, text)
    report = agent.replay("r")
    assert (report.divergences, report.result.output["mood"]) == ([], "glad")
    assert "redacted" in report.unchecked[0]
    assert report.result.run.labels["who"] == report.result.run.context["name"] == redact(SECRET)
    ungated = evolve(recorded.definition, tools=[book, *recorded.definition.tools[1:]])
    found = loaded(ungated, text).replay("r").divergences
    assert [each.summary for each in found] == ["book no longer asks for approval"]


def test_stand_ins_cover_every_script_and_keep_a_texts_form():
    redact = stand_ins()
    assert redact("Иванов 山田 मेरा").isascii()
    assert re.fullmatch(r"[A-F]-\d{4}, [A-F]-\d{4}", made := redact("A-1042, A-1042"))
    assert made[:6] == made[8:] != "A-1042"


def test_fixed_prompts_can_be_kept_and_are_then_compared():
    agent = make(by_step(call("fail", who=SECRET), "Sorry."), fail, instructions="Be kind.")
    agent.run(SECRET, run_id="r")
    text = agent.runs.export("r", redact=stand_ins(fixed_texts(agent.definition)))
    assert SECRET not in text and loaded(agent.definition, text).replay("r").divergence is None
    curt = loaded(evolve(agent.definition, instructions="Be curt."), text)
    assert curt.replay("r").divergence.kind == "instructions"


def test_a_summary_is_redacted_and_any_function_gives_a_file_that_loads():
    agent = make(lambda request: reply(f"{SECRET} " * 60), compaction=Compaction(300, keep=2))
    agent.run(SECRET, run_id="r", labels={"who": SECRET})
    for _ in range(6):
        agent.follow_up("r", SECRET)
    assert "compact" in {each.trigger for each in agent.runs.history("r")}
    assert (
        loaded(agent.definition, agent.runs.export("r", redact=stand_ins())).replay("r").divergence
        is None
    )
    for redact in (lambda text: "", lambda text: sha256(text.encode()).hexdigest() * 5 + "\n"):
        text = agent.runs.export("r", redact=redact)
        assert (
            SECRET not in text and loaded(agent.definition, text).runs.get("r").run.step_count == 7
        )


def test_a_field_that_is_added_later_counts_as_text():
    snapshot = {"trigger": "reply", "note": SECRET, "new": {"id": SECRET, "name": [SECRET]}}
    assert Rewriter(str.upper).record(snapshot) == {
        "trigger": "reply",
        "note": "ZQXJKV",
        "new": {"id": "ZQXJKV", "name": ["ZQXJKV"]},
    }


@pytest.mark.parametrize("export", EXPORTS, ids=lambda path: path.stem)
def test_a_run_of_format_1_can_be_redacted_counted_and_rerun(export):
    effects = []
    with (
        build("memory:", lambda input, ctx: effects.append(input)) as agent,
        build("memory:") as other,
    ):
        run = agent.runs.load(export.read_bytes())
        other.runs.load(agent.runs.export(run, redact=stand_ins()))
        # A review that looks for certain words cannot find them among stand-ins.
        assert {each.kind for each in other.replay(run).divergences} <= {"review"}
        total = sum(row.total_tokens for row in agent.runs.stats("model"))
        assert total == agent.runs.digest(run).run.total_tokens
        assert agent.rerun(run).old.run_id == run.run.id and effects == []


def test_a_redacted_run_replays_though_its_summaries_and_pages_depended_on_its_text():
    def model(request):
        last = request.messages[-1]
        if last.content == "Scan it":
            return call("scan", "scan_1")
        if last.name == "scan":
            return call("read_clipped_result", "c2", tool_call_id="scan_1", offset=900)
        return "Done."

    scan = Tool("scan", "Scan.", {"type": "object"}, lambda input, ctx: "word " * 900)
    agent = make(model, scan, compaction=Compaction(1500, keep=1))
    run = agent.run(Message.user("Look", images=[Image.from_bytes(b"png", "image/png")] * 2))
    run = agent.follow_up(run, "Scan it")
    assert "compact" in [each.trigger for each in agent.runs.history(run)]
    elsewhere = make(model, scan, compaction=Compaction(1500, keep=1))
    elsewhere.runs.load(agent.runs.export(run, redact=stand_ins()))
    report = elsewhere.replay(run.run.id)
    assert report.divergences == [] and "summarised" in report.unchecked[-1]


def test_text_that_a_model_wrote_in_place_of_a_tools_name_is_replaced():
    agent = make([call(f"mail(to={SECRET})"), "Sorry."])
    agent.run("Write to me", run_id="it")
    export = agent.runs.export("it", redact=stand_ins())
    assert SECRET not in export
    elsewhere = make([])
    assert elsewhere.replay(elsewhere.runs.load(export).run.id).divergence is None
