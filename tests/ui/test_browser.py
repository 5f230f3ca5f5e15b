"""The inspector as an approver and as a developer use it, in Chromium."""

import re
from contextlib import ExitStack
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call, recorder, reply, results, tool
from turnwheel import File, HumanReviewRequest, Image, Message, OutcomeUnknown, Tool
from turnwheel.toolkits import code_tool
from turnwheel.ui import pages

pytestmark = pytest.mark.slow

SQUARE = b'<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"/>'


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def make(store):
    """Makes agents on the store under test, and closes them afterwards."""
    with ExitStack() as agents:
        yield lambda *args, **options: agents.enter_context(kit.make(*args, store=store, **options))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, run_id):
    return page.locator(f".question[data-run={run_id}]")


def next_polls(page):
    """Wait until a whole update has come and gone."""
    for _ in range(2):
        page.wait_for_event("response", lambda response: "shown=" in response.url)


def test_an_answered_card_stays_and_no_other_takes_its_place(visit, agent, refunds):
    agent.run("Me too.", run_id="r2")
    page = visit(agent.runs, "/inbox", agent=agent)
    assert "token" not in page.url
    top, below = page.locator(".question").all()
    spot, place = button(top, "Approve").bounding_box(), below.bounding_box()
    page.mouse.click(spot["x"] + 9, spot["y"] + 9)
    expect(top.get_by_role("status")).to_contain_text("Approved by inspector. refund ran.")
    expect(page.locator("#count")).to_have_text("1 question waits for you.")
    page.mouse.click(spot["x"] + 9, spot["y"] + 9)
    assert below.bounding_box() == place
    top.get_by_role("link", name="Open run").click()
    expect(page.locator("h1 .badge")).to_have_text("completed")
    assert refunds == [{"amount": 49}]


def test_an_edit_turns_approve_off_and_outlives_other_answers(visit, agent, refunds):
    agent.run("Me too.", run_id="r2")
    page = visit(agent.runs, "/inbox")
    edited, other = card(page, "r1"), card(page, "r2")
    edited.get_by_text("Edit…").click()
    edited.get_by_label("Arguments").fill('{\n"amount": 5,\n}')
    expect(button(edited, "Approve")).to_be_disabled()
    button(edited, "Approve as edited").click()
    expect(edited.get_by_role("alert")).to_contain_text(re.compile("JSON object.* line 3"))

    other.get_by_text("Reject…").click()
    other.get_by_label("Reason").fill("Too much")
    button(other, "Reject").click()
    expect(other.get_by_role("status")).to_contain_text("Rejected")
    assert "rejected this call: Too much" in results(agent.runs.get("r2"))["c1"]
    expect(edited.get_by_label("Arguments")).to_have_value('{\n"amount": 5,\n}')

    edited.get_by_label("Arguments").fill('{"amount": 5}')
    button(edited, "Approve as edited").click()
    expect(edited.get_by_role("status")).to_contain_text("refund has not run. The run is ready")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    agent.recover()
    assert refunds == [{"amount": 5}]


def test_a_second_question_stays_while_the_first_call_runs(visit, make, refunds):
    finish = Event()
    slow = Tool("slow", "Wait.", ANY_OBJECT, lambda *_: finish.wait(30), require_approval=True)
    script = by_step(reply(call("slow"), call("refund", "c2", amount=1)), "Done.")
    with make(script, slow, recorder("refund", refunds, require_approval=True)) as agent:
        agent.run("Go.", run_id="r1")
        page = visit(agent.runs, "/run?id=r1", agent=agent)
        first, second = page.locator(".question").all()
        button(first, "Approve").click()
        expect(page.locator("h1 .badge")).to_have_text("awaiting tools")
        button(second, "Approve").click()
        next_polls(page)
        assert refunds == []
        finish.set()
        expect(page.locator("h1 .badge")).to_have_text("completed")
        expect(page.locator(".outcome b")).to_have_text(["Approved by inspector."] * 2)
        assert refunds == [{"amount": 1}]


@pytest.mark.parametrize("way_back", ["go_back", "reload"])
def test_typed_text_never_reaches_another_questions_form(visit, make, refunds, way_back):
    def script(request):
        first, *later = request.messages
        return "Done." if later else call("refund", order=first.content)

    agent = make(script, recorder("refund", refunds, require_approval=True))
    for order in "ABC":
        agent.run(order, run_id=order)
    page = visit(agent.runs, "/inbox", agent=agent)
    upper, middle, lower = (card(page, order) for order in "ABC")
    lower.get_by_text("Reject…").click()
    lower.get_by_label("Reason").fill("Only for C")
    upper.get_by_text("Edit…").click()
    upper.get_by_label("Arguments").fill('{"order": "A2"}')
    expect(upper.locator(".preview :is(del, ins)")).to_have_text(["A", "A2"])
    button(upper, "Approve as edited").click()
    expect(upper.get_by_role("status")).to_contain_text("refund ran")
    if way_back == "go_back":
        upper.get_by_role("link", name="Open run").click()
        expect(page.locator("h1 .id")).to_have_text("A")
    getattr(page, way_back)()

    expect(lower.get_by_label("Reason")).to_have_value("Only for C")
    expect(middle.get_by_label("Reason")).to_have_value("")
    middle.get_by_text("Edit…").click()
    expect(middle.get_by_label("Arguments")).to_have_value('{\n  "order": "B"\n}')
    button(middle, "Approve as edited").click()
    expect(middle.get_by_role("status")).to_contain_text("Approved by inspector. refund ran")
    assert refunds == [{"order": "A2"}, {"order": "B"}]


def test_a_card_being_typed_in_outlives_another_calls_new_question(visit, make, refunds):
    def charge(input, ctx):
        raise OutcomeUnknown("No reply")

    tools = [
        tool("charge", charge, require_approval=True),
        recorder("refund", refunds, require_approval=True),
    ]
    agent = make([reply(call("charge"), call("refund", "c2", amount=49)), "Done."], *tools)
    paused = agent.run("Go.", run_id="r1")
    page = visit(agent.runs, "/inbox", agent=agent)
    first, second = page.locator(".question").all()
    second.get_by_text("Edit…").click()
    second.get_by_label("Arguments").fill('{"amount": 5}')
    agent.continue_run(paused, approvals=["c1"])
    expect(first.get_by_role("status")).to_contain_text("Approved. charge asks whether it ran.")
    expect(second.get_by_label("Arguments")).to_be_focused()
    button(second, "Approve as edited").click()
    expect(second.get_by_role("status")).to_contain_text("refund ran")
    assert refunds == [{"amount": 5}]


def test_on_a_phone_the_last_words_and_the_whole_outcome_are_in_sight(visit, agent):
    agent.runs.send("r1", "More words.\n" * 30 + "STOP, wrong order")
    page = visit(agent.runs, "/inbox")
    page.set_viewport_size({"width": 320, "height": 600})
    button(page, "Approve").click()
    expect(page.locator(".outcome")).to_contain_text("ready for a worker")
    is_cut = "it => it.scrollHeight > it.clientHeight + 1 || it.scrollWidth > it.clientWidth + 1"
    for part in page.locator(".question, .since blockquote, .outcome, .outcome span").all():
        assert not part.evaluate(is_cut)


def test_a_background_refund_is_approved_in_sight_of_later_words(visit, make, refunds):
    refund = recorder("refund", refunds, require_approval=True, background=True)
    agent = make([call("refund", amount=49), "Asked.", "Noted.", "Refunded."], refund)
    agent.run("Refund me.", run_id="r1")
    agent.recover()
    page = visit(agent.runs, "/inbox", agent=agent)
    agent.follow_up("r1", "To my new card, please.")
    expect(page.locator(".since")).to_contain_text("To my new card")
    button(page, "Approve").click()
    expect(page.locator(".outcome")).to_contain_text("refund ran")
    page.get_by_role("link", name="r1", exact=True).click()
    expect(page.locator(".message").last).to_contain_text("Outcome of the background call")
    assert refunds == [{"amount": 49}]


def test_the_approver_sees_the_code_behind_a_call(visit, make, refunds):
    code = "for amount in (1, 2):\n    refund(amount=amount * 10)"
    tools = code_tool([recorder("refund", refunds, require_approval=True)])
    agent = make([call("run_code", code=code), "Done."], tools)
    agent.run("Go.", run_id="r1")
    page = visit(agent.runs, "/run?id=r1", agent=agent)
    for amount in (10, 20):
        asked = page.locator(".question", has_text=f'"amount": {amount}')
        assert asked.locator("pre").last.text_content() == code
        button(asked, "Approve").click()
        expect(asked.get_by_role("status")).to_contain_text("Approved by inspector. refund ran.")
    expect(page.locator(".inner .badge")).to_have_text(["ok", "ok"])


def test_the_keyboard_cannot_approve_past_an_edit(visit, agent):
    page = visit(agent.runs, "/inbox")
    page.get_by_text("Edit…").click()
    page.get_by_label("Arguments").fill('{"amount": 5}')
    for key in ("Shift+Tab", "Shift+Tab"):
        page.keyboard.press(key)
    expect(button(page, "Approve")).not_to_be_focused()
    page.get_by_text("Edit…").click()
    expect(button(page, "Approve")).to_be_enabled()


def test_the_second_half_of_a_double_click_answers_nothing(visit, agent):
    page = visit(agent.runs, "/inbox")
    button(page, "Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    next_polls(page)
    assert agent.runs.get("r1").run.pause.pending_tool_calls


def test_cards_stay_usable_off_their_page_and_the_count_is_true(visit, agent, monkeypatch):
    monkeypatch.setattr(pages, "QUESTIONS_PER_PAGE", 1)
    page = visit(agent.runs, "/inbox")
    page.get_by_text("Reject…").click()
    page.get_by_label("Reason").fill("Half a thou")
    agent.run("Me too.", run_id="r2")
    agent.runs.send("r1", "Stop, I found it!")
    expect(page.locator("#count")).to_have_text("2 questions wait for you.")
    expect(card(page, "r1")).to_contain_text(re.compile("tenant: acme.*Refund me.*found it!", re.S))
    expect(page.get_by_label("Reason").first).to_be_focused()
    expect(page.get_by_label("Reason").first).to_have_value("Half a thou")
    expect(button(card(page, "r1"), "Reject")).to_be_enabled()

    agent.runs.cancel("r1")
    expect(card(page, "r1").get_by_role("status")).to_contain_text("Cancelled. refund did not run.")
    expect(page.locator(".question .id")).to_have_text(["r1", "r2"])
    expect(page.locator("#count")).to_contain_text("1 question waits for you.")


def test_a_card_that_grows_does_not_move_the_one_under_the_pointer(visit, agent):
    for run_id in ("r2", "r3"):
        agent.run("Me too.", run_id=run_id)
    page = visit(agent.runs, "/inbox")
    page.set_viewport_size({"width": 1280, "height": 700})
    top, below, _ = page.locator(".question").all()
    button(below, "Approve").hover()
    place = button(below, "Approve").bounding_box()
    agent.runs.send(top.get_attribute("data-run"), "One more thing.")
    expect(top).to_contain_text("One more thing.")
    assert button(below, "Approve").bounding_box() == pytest.approx(place, abs=1)


def test_a_sub_agents_review_looks_like_a_roots(visit, make):
    writer = make(["Draft one", "Draft two"], human_review=lambda _: HumanReviewRequest("Tone"))
    boss = make([reply(call("support", input="Write.")), "Done."], writer.as_tool(), id="boss")
    boss.run("Go.", run_id="r1")
    page = visit(boss.runs, "/run?id=r1", agent=boss)
    expect(page.locator(".question h2")).to_have_text("Review")
    page.get_by_text("Reply instead…").click()
    expect(button(page, "Accept")).to_be_disabled()
    page.get_by_label("What the model should do").fill("Be kinder")
    button(page, "Send reply").click()
    button(page.locator(".question", has_text="Draft two"), "Accept").click()
    expect(page.locator("h1 .badge")).to_have_text("completed")
    assert writer.client.requests[-1].messages[-1].content == "Be kinder"


def test_scrubbing_keeps_the_fork_form_which_forks_what_is_shown(visit, agent):
    last = agent.continue_run("r1", approvals=["c1"]).seq
    page = visit(agent.runs, "/run?id=r1", agent=agent)
    lit, change = page.locator(".diagram g.lit"), page.locator("#change h2")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("output")).to_have_text(f"Step 1: request ({last - 1} of {last})")
    expect(lit).to_have_text("awaiting model")
    page.get_by_text("Fork this run…").click()
    page.get_by_label("Result to replace").select_option("c1")
    page.get_by_label("Its new output").fill("Declined")

    page.get_by_role("slider").click(position={"x": 2, "y": 8})
    expect(change).to_have_text("Snapshot 0: create")
    expect(page.locator(".message")).to_have_count(1)
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    expect(change).to_have_text("Snapshot 2: request")
    page.get_by_label("Next snapshot").click()
    expect(page.locator("#change .json")).to_contain_text('"amount": 49')
    expect(page).to_have_url(re.compile("seq=3"))

    page.get_by_label("New run's id").fill("r2")
    button(page, "Fork from snapshot 3").click()
    expect(page.locator("#summary")).to_contain_text("r1 @ 3")
    assert results(agent.runs.get("r2")) == {"c1": "Declined"}


def test_a_live_run_is_followed_and_loses_nothing_to_an_update(visit, make):
    agent = make(lambda _: "An answer.")
    agent.run("First.", run_id="r1")
    for turn in range(14):
        agent.follow_up("r1", f"Turn {turn}.")
    agent.runs.send("r1", "Go on.")
    page = visit(agent.runs, "/run?id=r1")
    expect(page.get_by_text("ready for a worker")).to_be_attached()
    expect(page.locator(".message").last).to_be_in_viewport()
    page.get_by_label("Previous snapshot").click()
    expect(page).to_have_url(re.compile("seq="))
    expect(page.locator(".message").last).to_contain_text("An answer.")
    page.get_by_label("Next snapshot").click()
    expect(page.locator(".message").last).to_contain_text("Go on.")
    agent.recover()
    agent.follow_up("r1", "Newest.")
    expect(page.locator(".message", has_text="Newest.")).to_be_in_viewport()

    page.get_by_text("Turn 0.").select_text()
    agent.follow_up("r1", "Later.")
    expect(page.locator(".message", has_text="Later.")).to_be_attached()
    assert page.evaluate("getSelection().toString()") == "Turn 0."


def test_an_update_in_the_middle_of_a_click_does_not_lose_it(visit, agent):
    page = visit(agent.runs, "/")
    page.get_by_text("Refund me.").hover()
    page.wait_for_event("response", lambda response: response.status == 304)
    page.mouse.down()
    agent.run("This pushes the list down.", run_id="r2")
    page.wait_for_timeout(300)  # Several polls would fit in this time.
    page.mouse.up()
    expect(page.locator("h1 .id")).to_have_text("r1")


def test_a_traceback_and_a_long_result_open_and_stay_open(visit, make):
    def broken(input, ctx):
        raise KeyError("the end of it")

    tools = (
        Tool("broken", "Fail.", ANY_OBJECT, broken),
        recorder("big", [], "word " * 200_000 + "tail"),
    )
    agent = make([reply(call("broken"), call("big", "c2")), "Done.", "Again."], *tools)
    agent.run("Go.", run_id="r1")
    page = visit(agent.runs, "/run?id=r1")
    page.wait_for_event("response", lambda response: response.status == 304)
    page.locator(".error").get_by_text("Traceback", exact=True).click()
    page.get_by_text("All 1,000,004 characters").click()
    whole = page.locator(".whole")
    page.wait_for_function(
        "whole => whole.textContent.endsWith('tail')", arg=whole.element_handle()
    )
    agent.follow_up("r1", "More.")
    expect(page.locator(".message").last).to_contain_text("Again.")
    expect(page.locator(".traceback")).to_be_visible()
    assert page.locator(".traceback").inner_text().strip().endswith("\nKeyError: 'the end of it'")
    assert whole.is_visible() and whole.text_content().endswith("tail")
    page.get_by_text("All 1,000,004 characters").click()
    expect(whole).to_be_hidden()


def test_a_long_result_in_two_directions_is_laid_out_only_where_it_is_seen(visit, make):
    text = "שלום, order 12\n" * 10_000 + "שלום, order 12 " * 10_000
    agent = make([call("big"), "Done."], recorder("big", [], text))
    agent.run("Go.", run_id="r1")
    page = visit(agent.runs, "/run?id=r1")
    page.get_by_text("All 300,000 characters").click()
    expect(page.locator(".whole > div").first).to_have_css("content-visibility", "auto")
    pieces = page.locator(".whole > div").all_text_contents()
    assert "".join(pieces) == text and max(map(len, pieces)) < 6000 and pieces[0].endswith("\n")


def test_stored_attachments_are_shown_and_each_paragraph_has_its_direction(visit, make):
    images = [Image.from_bytes(SQUARE, "image/svg+xml"), Image("https://images.test/a.png")]
    agent = make(["Hello!\nשלום!"])
    agent.run(
        Message.user("See.", images, [File.from_bytes(b"a,b", "text/csv", "é.csv")]), run_id="r1"
    )
    page = visit(agent.runs, "/run?id=r1")
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 7)
    expect(page.get_by_text("not fetched: https://images.test/a.png")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_text("é.csv").click()
    assert download.value.path().read_bytes() == b"a,b"
    english, hebrew = page.locator(".assistant .text").evaluate("""text => [0, 7].map(at => {
        const range = new Range();
        range.setStart(text.firstChild, at);
        range.setEnd(text.firstChild, at + 1);
        return range.getBoundingClientRect().x;
    })""")
    assert hebrew > english + 400


def test_nothing_overflows_a_narrow_screen(visit, make):
    long = "W" * 60
    script = by_step(reply(long, call(long, **{long: long}), tokens=10**7, cost=1000.0))
    agent = make(script, recorder(long, [], require_approval=True), id=long)
    agent.run(long, run_id=long, labels={long: long})
    agent.fork(long, run_id="r2")
    page = visit(agent.runs, "/inbox", agent=agent, read_only=False)
    expect(card(page, "r2")).to_contain_text("This run is a fork")
    page.set_viewport_size({"width": 320, "height": 600})
    base = page.url.removesuffix("inbox")
    for path in (
        "inbox",
        "?status=paused",
        "overview",
        "run?id=r2&tab=timeline",
        f"run?id={long}",
        f"compare?a=r2&b={long}",
    ):
        assert page.goto(base + path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 320, path


def test_markup_and_invisible_characters_are_shown_literally(visit, make):
    markup = '</textarea><img src="x"><script>document.title = "ran"</script><b>bold</b>'
    send = call("send", "c2", to="p\u0430y\u200b\u202eexe", body=markup)
    tools = recorder("read", [], markup), recorder("send", [], require_approval=True)
    agent = make([reply(markup, call("read"), send)], *tools)
    agent.run(markup, run_id="r1")
    page = visit(agent.runs, "/run?id=r1")
    expect(page.locator(".message .text:not(.json)")).to_have_text([markup] * 3)
    expect(page.locator(".message, .about").locator("img, script, b")).to_have_count(0)
    expect(page.locator(".arguments")).to_contain_text('"to": "p\u0430y\\u200b\\u202eexe"')
    expect(page.locator(".arguments bdi").first).to_have_text("\u0430")


def test_a_browser_without_the_token_is_refused(visit, agent):
    page = visit(agent.runs, "/run?id=r1", token="")
    expect(page.locator("body")).to_have_text(re.compile("^The token is missing or wrong"))
