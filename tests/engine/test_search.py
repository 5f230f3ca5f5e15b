"""Search, digests and statistics."""

import sqlite3
from contextlib import closing
from datetime import date, datetime, timedelta
from itertools import islice

import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call, make, recorder, reply
from turnwheel import (
    Citation,
    ConfigError,
    File,
    Message,
    ModelError,
    ModelResponse,
    Tool,
    ToolDecision,
    UsageSummary,
    open_store,
)
from turnwheel.history.dates import bound_ms


def ms(*parts):
    return round(datetime(*parts).timestamp() * 1000)


class Clock:
    now = ms(2026, 3, 18, 12)

    def __call__(self):
        return self.now


def ids(agent, **filters):
    return {run.id for run in agent.runs.search(**filters)}


@pytest.fixture
def shop():
    """Four runs: paid, rejected after a minute, with a failed lookup, and out of steps."""
    clock = Clock()

    def look(input, ctx):
        clock.now += 200
        if ctx.run_id == "broken":
            raise LookupError("The warehouse is down")
        return "found"

    def script(request):
        clock.now += 1000
        replies = call("look", order=1042), call("pay", "c2"), "Done."
        message = reply(by_step(*replies)(request)).message
        return ModelResponse(message, UsageSummary(80, 20, 40, 100, 0.25))

    tools = (
        Tool("look", "Look up an order.", ANY_OBJECT, look),
        recorder("pay", [], require_approval=True),
    )
    agent = make(script, *tools, version="7", instructions="Be kind.", setup={"clock": clock})
    agent.continue_run(
        agent.run("Pay up", run_id="paid", labels={"tier": "gold"}), approvals=["c2"]
    )
    paused = agent.run("Pay again", run_id="rejected")
    clock.now += 60_000
    agent.continue_run(paused, rejections=[ToolDecision("c2", "Looks like fraud")])
    clock.now += 86_400_000
    agent.run("Where is it?", run_id="broken")
    agent.run("Quick", run_id="short", max_steps=1)
    return agent


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({"text": "WAREHOUSE is  down"}, {"broken"}),
        ({"text": "fraud"}, {"rejected"}),
        ({"text": "1042", "status": "failed"}, {"short"}),
        ({"text": "Be kind"}, set()),
        ({"text": "assistant"}, set()),
        ({"tool": "pay"}, {"paid", "rejected", "broken"}),
        ({"errored": True}, {"broken"}),
        ({"errored": True, "tool": "pay"}, set()),
        ({"errored": False, "rejected": False}, {"paid", "short"}),
        ({"rejected": True}, {"rejected"}),
        ({"stop_reason": "max_steps"}, {"short"}),
        ({"stop_reason": "max_steps:2"}, set()),
        ({"version": "7", "labels": {"tier": "gold"}}, {"paid"}),
        ({"version": "8"}, set()),
        ({"since": "today"}, {"broken", "short"}),
        ({"until": "yesterday"}, {"paid", "rejected"}),
        ({"since": date(2026, 3, 18), "until": timedelta(hours=1)}, {"paid", "rejected"}),
    ],
)
def test_filters(shop, filters, found):
    assert ids(shop, **filters) == found


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("Hauptstraße", "HAUPTSTRASSE"),
        ("ПОСЫЛКА не пришла", "посылка"),
        ("ΟΔΟΣ", "οδοσ"),
        ("İSTANBUL", "istanbul"),
        ("cafe\N{COMBINING ACUTE ACCENT}", "CAFÉ"),
        ("注文ＡＢＣが届かない", "abcが届"),
        ("मेरा पार्सल", "पार्सल"),
        ('It’s "late",\nagain', 'it\'s "late", again'),
        ('{"name": "Zo\\u00eb \\ud83d\\ude00"}', "ZOË 😀"),
        ("C:\\users\\100%", "c:\\users\\100%"),
    ],
)
def test_text_is_found_in_any_case_and_script(written, typed):
    agent = make(lambda request: "Sorry.")
    agent.run(written, run_id="it")
    agent.run("Something else")
    assert ids(agent, text=typed) == {"it"}


@pytest.mark.parametrize(
    ("written", "typed", "shown"),
    [
        ("My KETTLE  never\ncame.", "kettle never", ("My ", "KETTLE never", " came.")),
        ("Große Straße 5", "strasse", ("Große ", "Straße", " 5")),
        ("Un cafe\u0301 noir", "café", ("Un ", "cafe\u0301", " noir")),
        ("x" * 500 + " here " + "y" * 500, "here", (f"…{'x' * 59} ", "here", f" {'y' * 59}…")),
    ],
)
def test_a_hit_has_the_words_as_written_and_their_place(written, typed, shown):
    agent = make([call("look"), "Done."], recorder("look", [], written))
    done = agent.run("Look")
    (digest,) = agent.runs.digests(text=typed)
    hit = digest.hit
    assert (hit.before, hit.words, hit.after, hit.call_id) == (*shown, "c1")
    assert agent.runs.history(done)[hit.seq].trigger == "finish_call"


def test_a_hit_is_the_call_that_matched_or_a_pasted_id(shop):
    for filters, tool, result in (("errored", "look", "warehouse"), ("rejected", "pay", "fraud")):
        (digest,) = shop.runs.digests(**{filters: True})
        assert digest.hit.words == tool and result in digest.hit.after
        assert result in shop.runs.history(digest.run)[digest.hit.seq].line()
    assert ids(shop, text=" short ") == {"short"}
    assert next(shop.runs.digests()).hit is None


@pytest.mark.parametrize("runs_a_millisecond", [1, 4])
def test_a_cursor_neither_skips_nor_repeats_while_runs_come_and_go(runs_a_millisecond, monkeypatch):
    monkeypatch.setattr("turnwheel.history.search._RUNS_PER_PAGE", 5)
    clock = Clock()
    agent = make(by_step("Done."), setup={"clock": clock})
    for number in range(20):
        clock.now += number % runs_a_millisecond == 0
        agent.run("Kettle", run_id=f"r{number}")
    wanted, seen, cursor = [run.id for run in agent.runs.scan()], [], None
    while page := [*islice(agent.runs.digests(text="kettle", cursor=cursor), 3)]:
        seen, cursor = seen + [each.run.id for each in page], page[-1].cursor
        agent.runs.delete(page[-1 if runs_a_millisecond == 1 else 0].run)
        clock.now += 1
        for _ in range(6):
            agent.run("Kettle")
    assert seen == wanted
    with pytest.raises(ConfigError, match="not the cursor"):
        next(agent.runs.search(cursor="3"))


def test_text_is_found_wherever_a_run_keeps_it():
    def note(input, ctx):
        ctx.update_context(basket=["quince"])

    cited = Message(
        "assistant", "", [call("note"), call("pay", "c2")],
        citations=[Citation(title="Almanac")], narration="Rummaging",
    )  # fmt: skip
    tools = Tool("note", "", ANY_OBJECT, note), recorder("pay", [], require_approval=True)
    agent = make([cited], *tools)
    asked = Message.user("Hi", files=[File.from_bytes(b"x", "application/pdf", "ledger.pdf")])
    agent.run(asked, run_id="it", history=[Message.user("Earlier"), Message.assistant("Yonder")])
    agent.runs.send("it", "Meanwhile")
    for text in ("quince", "almanac", "rummaging", "ledger.pdf", "yonder", "meanwhile"):
        assert ids(agent, text=text) == {"it"}, text


def test_search_reads_an_encrypted_store_and_reports_one_opened_without_its_key(sqlite_url, caplog):
    from turnwheel_stores.encrypted import EncryptedStore

    agent = make(["Sorry."], store=EncryptedStore(open_store(sqlite_url), [b"k" * 32]))
    agent.run("My parcel", run_id="it")
    assert ids(agent, text="parcel") == {"it"}
    assert ids(make([], store=sqlite_url), text="parcel") == set()
    assert "open it with its key" in caplog.text


@pytest.mark.parametrize(
    ("typed", "parts"),
    [
        ("90m", (3, 18, 10, 30)),
        ("2 Hours ago", (3, 18, 10)),
        ("yesterday 9:30", (3, 17, 9, 30)),
        ("yesterday at 3pm", (3, 17, 15)),
        ("9:30", (3, 18, 9, 30)),
        ("Monday", (3, 16)),
        ("last wednesday", (3, 11)),
        ("2026-03-04", (3, 4)),
        ("2026-3-4 9:05", (3, 4, 9, 5)),
        ("2026-03-04T09:05:00", (3, 4, 9, 5)),
        ("March 4th, 2026", (3, 4)),
        ("4 mar", (3, 4)),
        ("04.03.2026", (3, 4)),
        ("3/14/2026", (3, 14)),
        ("1 month ago", (2, 18, 12)),
        ("an hour ago", (3, 18, 11)),
        ("last 7 days", (3, 11, 12)),
        ("past week", (3, 11, 12)),
        ("two days ago", (3, 16, 12)),
        ("yesterday at noon", (3, 17, 12)),
        ("now", (3, 18, 12)),
    ],
)
def test_dates_as_people_type_them(typed, parts):
    assert bound_ms(typed, Clock.now) == ms(2026, *parts)


@pytest.mark.parametrize(
    ("typed", "start", "end"),
    [
        ("last week", (2026, 3, 9), (2026, 3, 16)),
        ("This month", (2026, 3, 1), (2026, 4, 1)),
        ("last month", (2026, 2, 1), (2026, 3, 1)),
        ("last year", (2025, 1, 1), (2026, 1, 1)),
        ("December", (2025, 12, 1), (2026, 1, 1)),
        ("Feb 2024", (2024, 2, 1), (2024, 3, 1)),
        ("2026-01", (2026, 1, 1), (2026, 2, 1)),
    ],
)
def test_a_period_reaches_from_its_first_day_to_its_last(typed, start, end):
    assert bound_ms(typed, Clock.now) == ms(*start)
    assert bound_ms(typed, Clock.now, end=True) == ms(*end)


def test_a_month_before_the_31st_is_the_end_of_a_shorter_month():
    assert bound_ms("a month ago", ms(2026, 3, 31, 8)) == ms(2026, 2, 28, 8)


@pytest.mark.parametrize(
    ("filters", "problem"),
    [
        ({"since": "03/04/2026"}, "could be 2026-03-04 or 2026-04-03"),
        ({"until": "soon"}, "not a date"),
        ({"since": "30"}, "not a date"),
        ({"since": "6M"}, "minutes or months"),
        ({"since": "today 25:00"}, "not a date"),
        ({"version": 7}, "must be text"),
        ({"txt": "x"}, "No filter is named 'txt'"),
    ],
)
def test_a_bad_filter_is_refused_before_the_first_result(filters, problem):
    with pytest.raises(ConfigError, match=problem):
        make([]).runs.search(**filters)


def test_a_digest_keeps_a_rejection_apart_from_a_failure(shop):
    rejected, broken = shop.runs.digest("rejected"), shop.runs.digest("broken")
    assert (rejected.request, rejected.tool_errors, rejected.rejections) == (
        "Pay again",
        [],
        ["pay"],
    )
    assert (broken.tool_errors, broken.rejections) == (["look"], [])
    assert shop.runs.digest("short").stop_reason == "max_steps:1"


def test_statistics(shop):
    look, pay = shop.runs.stats("tool")
    assert (look.key, look.count, look.error_rate, look.p95_ms) == ("look", 4, 0.25, 200)
    assert (pay.count, pay.errors, pay.rejections, pay.waited_ms) == (3, 0, 1, 60_000)
    (model,) = shop.runs.stats("model")
    assert (model.count, model.p50_ms, model.total_tokens) == (9, 1000, 900)
    assert (model.cost, model.cache_hit_rate) == (2.25, 0.5)
    days = [(d.key, d.count, d.errors, d.p50_ms, d.waited_ms) for d in shop.runs.stats("day")]
    assert days == [("2026-03-18", 2, 0, 3200, 60_000), ("2026-03-19", 2, 1, 1200, 0)]
    assert [(row.key, row.count) for row in shop.runs.stats("label:tier")] == [
        (None, 3),
        ("gold", 1),
    ]
    with pytest.raises(ConfigError, match="label:NAME"):
        shop.runs.stats("colour")


def test_totals_count_a_sub_agent_and_a_forks_history_once():
    clock = Clock()
    costly = {"tokens": 10, "cost": 1.0}
    child = make(
        by_step(reply(call("pay"), **costly), reply("Paid.", **costly)),
        recorder("pay", [], require_approval=True),
        id="payer",
    )
    script = by_step(
        reply(call("payer", input="Go"), **costly),
        reply("Done.", **costly),
        reply("Again.", **costly),
    )
    boss = make(script, child.as_tool(), version="1", setup={"clock": clock})
    paused = boss.run("Pay")
    clock.now += 5000
    boss.fork(boss.continue_run(paused, approvals=["c1/c1"]), message="And?")
    (day,) = boss.runs.stats("day")
    assert (day.count, day.calls, day.total_tokens, day.cost, day.waited_ms) == (2, 2, 50, 5, 5000)


def test_failed_attempts_count_against_their_model():
    agent = make([ModelError("Busy"), "Hi"], model_retries=0, fallback_models=["test/spare"])
    agent.run("Hi")
    rows = [(row.key, row.count, row.errors, row.unpriced) for row in agent.runs.stats("model")]
    assert rows == [("test/model", 1, 1, 0), ("test/spare", 1, 0, 1)]


def test_a_pass_over_a_store_reads_in_batches_and_a_corrupt_run_fails_alone(tmp_path):
    agent = kit.make(kit.by_step("Done."), store=f"sqlite:///{tmp_path}/runs.db")
    for number in range(150):
        agent.run(f"Order {number}.", run_id=f"r{number}")
    store, alone = agent.runs.store, []
    store.read = lambda *args, read=store.read: alone.append(args[0]) or read(*args)
    assert [run.id for run in agent.runs.search(text="order 7.")] == ["r7"]
    assert (agent.replay_all().replayed, alone) == (150, [])
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
        db.execute("UPDATE appends SET snapshots = x'00' WHERE position >> 32 = 1")
    summary = agent.replay_all()
    assert (summary.replayed, [*summary.errors]) == (149, ["r0"])


def test_a_message_to_a_waiting_run_does_not_end_its_wait():
    clock, pay = Clock(), recorder("pay", [], require_approval=True)
    agent = make([call("pay", "c1"), "Done."], pay, setup={"clock": clock})
    agent.run("Pay", run_id="it")
    clock.now += 2000
    agent.runs.send("it", "Hurry")
    assert agent.runs.digest("it").waited_ms == 0
    clock.now += 3000
    agent.continue_run("it", approvals=["c1"])
    assert agent.runs.digest("it").waited_ms == 5000


def test_a_runs_time_adds_up_calls_that_ran_one_after_another():
    clock = kit.Clock()
    slow = kit.tool("slow", lambda input, ctx: clock.advance(1))
    agent = make([[call("slow", f"c{n}") for n in range(5)], "Done."], slow, setup=clock.setup)
    agent.run("Go.")
    assert [row.p50_ms for row in agent.runs.stats("agent")] == [5000]


def test_a_copy_of_a_withdrawn_call_waits_for_its_approval_in_the_timeline():
    agent, other = make([call("pay")], recorder("pay", [], require_approval=True)), make([])
    with closing(agent.stream(run=agent.run("Go.", run_id="run"), approvals=["c1"])) as stream:
        next(event for event in stream if event.event_type == "tool.started")
    copy = other.runs.load(agent.runs.export("run"))
    assert other.runs.timeline(copy)[-1].name == copy.run.pause.kind == "tool_approval"
