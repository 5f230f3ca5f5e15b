"""The inspector as a person uses it, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.kit import call, make, recorder, reply, results

expect.set_options(timeout=10_000)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_approving_carries_the_run_on(visit, agent, refunds):
    page = visit(agent.runs, "/run?id=r1", agent=agent)
    expect(page.locator(".arguments")).to_have_text('{ "amount": 49 }')
    assert "token" not in page.url
    press(page, "Approve")
    expect(page.locator("h1 .badge")).to_have_text("completed")
    expect(page.locator(".message").last).to_contain_text("All done.")
    assert refunds == [{"amount": 49}]


def test_a_bad_edit_is_kept_and_a_good_one_runs(visit, agent, refunds):
    page = visit(agent.runs, "/inbox")
    page.get_by_text("Edit…").click()
    page.get_by_label("Arguments").fill('{"amount": 20')
    press(page, "Approve as edited")
    expect(page.get_by_role("alert")).to_contain_text("must be a JSON object")
    expect(page.get_by_label("Arguments")).to_have_value('{"amount": 20')
    page.get_by_label("Arguments").fill('{"amount": 20}')
    press(page, "Approve as edited")
    expect(page.get_by_text("The run is ready for a worker")).to_be_visible()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert refunds == []
    agent.recover()
    assert refunds == [{"amount": 20}]


def test_rejecting_tells_the_model_why(visit, agent, refunds):
    page = visit(agent.runs, "/run?id=r1", agent=agent)
    page.get_by_text("Reject…").click()
    page.get_by_label("Reason").fill("Too much")
    press(page, "Reject")
    expect(page.locator("h1 .badge")).to_have_text("completed")
    assert "rejected this call: Too much" in results(agent.runs.get("r1"))["c1"]
    assert refunds == []


def test_the_second_half_of_a_double_click_answers_nothing(visit, agent):
    page = visit(agent.runs, "/inbox")
    page.get_by_role("button", name="Approve", exact=True).hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_text("Reject…").click()
    press(page, "Reject")
    expect(page.get_by_text("Answer saved")).to_be_visible()
    assert "rejected" in results(agent.runs.get("r1"))["c1"]


def test_scrubbing_by_keyboard_and_mouse_then_forking(visit, agent):
    last = agent.continue_run("r1", approvals=["c1"]).seq
    page = visit(agent.runs, "/run?id=r1", agent=agent)
    lit, change = page.locator(".diagram g.lit"), page.locator("#change h2")
    expect(lit).to_have_text("completed")
    page.keyboard.press("ArrowLeft")
    expect(change).to_have_text(f"Snapshot {last - 1}: request")
    expect(lit).to_have_text("awaiting model")

    page.get_by_role("slider").click(position={"x": 2, "y": 8})
    expect(change).to_have_text("Snapshot 0: create")
    expect(page.locator(".message")).to_have_count(1)
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(change).to_have_text("Snapshot 3: reply")
    expect(page.locator("#change pre")).to_contain_text('"amount": 49')
    expect(page).to_have_url(re.compile("seq=3"))

    press(page, "Fork")
    expect(page.locator("#summary")).to_contain_text("r1 @ 3")
    expect(page.locator(".question")).to_contain_text("refund")


def test_a_live_run_updates_by_itself(visit, agent):
    agent.submit("Later.", run_id="r2")
    page = visit(agent.runs, "/run?id=r2")
    expect(page.get_by_text("ready for a worker")).to_be_visible()
    agent.recover()
    expect(page.locator("h1 .badge")).to_have_text("paused")
    expect(page.locator(".question")).to_contain_text("refund")
    expect(page.get_by_role("slider")).to_have_value(str(agent.runs.get("r2").seq))


def test_a_live_inbox_moves_no_question_and_keeps_what_was_typed(visit, agent):
    page = visit(agent.runs, "/inbox")
    page.get_by_text("Reject…").click()
    page.get_by_label("Reason").fill("Half a thou")
    agent.run("Me too.", run_id="r2")
    agent.runs.cancel("r1")
    expect(page.locator(".question .id")).to_have_text(["r1", "r2"])
    expect(page.get_by_role("button", name="Approve", exact=True).first).to_be_disabled()
    expect(page.get_by_label("Reason").first).to_have_value("Half a thou")


def test_markup_and_invisible_characters_are_shown_literally(visit):
    markup = '</textarea><img src="x"><script>document.title = "ran"</script><b>bold</b>'
    send = call("send", "c2", to="p\u0430y\u200b\u202eexe", body=markup)
    tools = recorder("read", [], markup), recorder("send", [], require_approval=True)
    agent = make([reply(markup, call("read"), send)], *tools)
    agent.run(markup, run_id="r1")
    page = visit(agent.runs, "/run?id=r1")
    expect(page.locator(".message .text")).to_have_text([markup] * 3)
    expect(page.locator("main").locator("img, script, b")).to_have_count(0)
    expect(page.locator(".arguments")).to_contain_text('"to": "p\u0430y\\u200b\\u202eexe"')
    expect(page.locator(".arguments bdi").first).to_have_text("\u0430")


def test_a_browser_without_the_token_is_refused(visit, agent):
    page = visit(agent.runs, "/run?id=r1", token="")
    expect(page.locator("body")).to_have_text(re.compile("^The token is missing or wrong"))
