"""The page of docs/serving.md in a real browser. It needs `npm install` in tests/web/js."""

import re

from attrs import evolve
from playwright.sync_api import expect

from tests.live import orders
from tests.web.browser import new_page, serving
from turnwheel import create_agent
from turnwheel.web import chat_run_id

STORY = "Tell me a long story about a lighthouse."
SOME_WORDS = re.compile(r"\w+ \w+")


def test_use_chat_approves_resumes_and_stops(sqlite_url, tmp_path):
    support = orders.support(f"llamacpp:{orders.MODEL}")
    teller = evolve(support, id="teller", instructions="You tell stories.", tools=[])
    folder = tmp_path / "site"
    expect.set_options(timeout=120_000)

    def send(text):
        page.fill("[name=text]", text)
        page.click("text=Send")

    def stored(agent, chat):
        return agent.runs.get(chat_run_id(agent, "ada", chat)).last_message

    with (
        create_agent(support, store=sqlite_url) as clerk,
        create_agent(teller, store=sqlite_url) as author,
        serving(clerk, folder, ["get_order"]) as shop,
        serving(author, folder, []) as first,
        serving(author, folder, []) as second,
        new_page() as page,
    ):
        reply = page.locator(".assistant").last
        page.goto(f"{shop}/?chat=order")
        send(orders.QUESTION)
        expect(reply).to_have_attribute("data-status", "waiting")
        page.reload()
        page.click("text=Approve")
        expect(reply).to_have_attribute("data-status", "completed")
        assert "Reykjavik" in reply.text_content() == stored(clerk, "order").content

        page.goto(f"{first}/?chat=story")
        send(STORY)
        expect(reply).to_contain_text(SOME_WORDS)
        page.goto(f"{second}/?chat=story")
        expect(reply).to_contain_text(SOME_WORDS)
        page.click("text=Stop")
        expect(reply).to_have_attribute("data-status", "stopped")
        expect(page.locator(".assistant")).to_have_count(1)
        assert stored(author, "story").partial
        assert reply.text_content() == stored(author, "story").content
