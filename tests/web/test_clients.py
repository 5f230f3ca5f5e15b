"""The real npm clients. `npm install` in tests/web/js gets them."""

import os
import re
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.soak import pages
from tests.support.servers import HOST, free_port
from tests.web.browser import EXAMPLE, new_page, say, serving
from tests.web.processes import Web
from turnwheel import AgentDefinition, ToolCall, create_agent, define_tool
from turnwheel.web import chat_run_id
from turnwheel_clients import ScriptedClient

pytestmark = pytest.mark.slow

JS = Path(__file__).with_name("js")


@pytest.fixture
def node():
    if not (shutil.which("node") and (JS / "node_modules").is_dir()):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("The npm clients are not installed: run `npm install` in tests/web/js")
    return "node"


def test_the_ai_sdk_and_ag_ui(node, postgres_url, tmp_path):
    effects = tmp_path / "effects"
    with Web(postgres_url, effects) as first, Web(postgres_url, effects) as second:
        urls = {"FIRST": first.ready().url, "SECOND": second.ready().url}
        env = {**os.environ, **urls, "SHOP_EFFECTS": str(effects)}
        ran = subprocess.run([node, "--test"], cwd=JS, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    lines = ("charged {}", "shipped {}", "refunded {}-true")
    expected = [line.format(client) for line in lines for client in ("ai7", "ai6", "ag-ui")]
    expected += [line.format(f"{ai}-again") for line in lines[:2] for ai in ("ai7", "ai6")]
    assert sorted(effects.read_text().splitlines()) == sorted(expected)


@pytest.mark.parametrize("queued", [0, 2])
def test_a_page_catches_up_on_a_pause_that_someone_else_ended(node, tmp_path, queued):
    refund = define_tool(lambda: "Paid.", id="refund", description="Pay.", require_approval=True)

    def script(request):
        last = request.messages[-1].content
        return ToolCall("c1", "refund", {}) if last == "refund" else f"Got {last}"

    definition = AgentDefinition("shop", "openai:none", tools=[refund])
    agent = create_agent(definition, store="memory:", client=ScriptedClient(script))
    with serving(agent, tmp_path, ["refund"]) as url, new_page() as page:

        def send(text, status):
            page.fill("[name=text]", text)
            page.get_by_text("Send").click()
            expect(page.locator(".user").last).to_have_text(text)
            expect(page.locator(".user + .assistant:last-of-type")).to_have_attribute(
                "data-status", status
            )

        page.goto(f"{url}/?chat=help")
        send("refund", "waiting")
        for number in range(queued):
            send(f"hurry {number}", "queued")
        expect(page.get_by_text("Approve")).to_be_visible()
        agent.runs.answer(run_id := chat_run_id(agent, "ada", "help"), approvals=["c1"])
        list(agent.runs.watch(run_id))
        send("thanks", "completed")
        expect(page.get_by_text("Approve")).to_have_count(0)
        expect(page.locator("[data-status=queued], [data-status=waiting]")).to_have_count(0)
        shown = page.locator("p").all_inner_texts()
        page.reload()
        expect(page.locator("p")).to_have_text(shown)


def test_random_histories_leave_each_page_equal_to_a_reload(node, tmp_path):
    options = SimpleNamespace(histories=2, moves=20, seconds=600, seed=0, postgres=0)
    figures = pages.soak(tmp_path, options)
    assert figures["histories"] == 2 and figures["effects"] > 0


@pytest.mark.parametrize("transport", ["hook", "stock"])
def test_assistant_ui_edits_and_regenerates(node, tmp_path, transport):
    numbers = count(1)
    model = ScriptedClient(lambda request: f"{request.messages[-1].content} {next(numbers)}")
    agent = create_agent(AgentDefinition("shop", "openai:none"), store="memory:", client=model)
    with serving(agent, tmp_path, [], JS / "assistant.jsx") as url, new_page() as page:
        page.goto(f"{url}/?chat=help&{transport}")
        for number, text in enumerate("ab", 1):
            say(page, text)
            expect(page.locator("p").last).to_have_text(f"{text} {number}")
        for place, text, after in ((1, "c", ["a", "a 1", "c", "c 3"]), (0, "d", ["d", "d 4"])):
            page.get_by_text("Edit").nth(place).click()
            page.fill("[name=edit]", text)
            page.get_by_text("Save").click()
            expect(page.locator("p")).to_have_text(after)
        page.get_by_text("Regenerate").click()
        expect(page.locator("p")).to_have_text(["d", "d 5"])
    (run,) = agent.runs.list()
    assert [message.content for message in agent.runs.get(run).messages] == ["d", "d 5"]


def test_the_example_confirms_a_refund_that_staff_approve_later(node, tmp_path):
    shop = shutil.copytree(
        EXAMPLE, tmp_path / "shop", ignore=shutil.ignore_patterns("dist", "*.db*")
    )
    env = {**os.environ, "PORT": str(free_port())}
    command = [sys.executable, "-u", shop / "shop.py"]
    with (
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server,
        new_page() as page,
    ):
        try:
            url = next(line for line in server.stdout if line.startswith("Chat:")).split()[1]
            staff_url = server.stdout.readline().split()[1]
            assert url == f"http://{HOST}:{env['PORT']}/"
            page.goto(url)
            say(page, "Please refund order A-1042")
            expect(page.get_by_text("asked my colleagues")).to_be_visible()
            say(page, "When are you open?")
            expect(page.get_by_text("from nine to five")).to_be_visible()
            assert "A-1042" in next(line for line in server.stdout if line.startswith("Notice:"))
            assert page.request.get(f"{url}staff/questions").status == 401
            staff = page.context.new_page()
            staff.goto(staff_url)
            expect(staff.get_by_text("When are you open?")).to_be_visible()
            staff.get_by_text("Approve").click()
            expect(page.get_by_text("Your refund is on its way")).to_be_visible()
            page.get_by_text("Edit").nth(1).click()
            page.fill("[name=text]", "And A-7?")
            page.get_by_text("Save").click()
            expect(page.locator("aside")).to_have_text(
                [re.compile("A-1042.*done"), re.compile("A-7")]
            )
            expect(page.get_by_text("asked my colleagues")).to_have_count(2)
            shown = page.locator("section").inner_text()
            page.reload()
            expect(page.locator("section")).to_have_text(shown, use_inner_text=True)
        finally:
            server.terminate()
