"""The real npm clients. `npm install` in tests/web/js gets them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.web.browser import new_page, serving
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
        env = {**os.environ, "FIRST": first.ready().url, "SECOND": second.ready().url}
        ran = subprocess.run([node, "--test"], cwd=JS, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    lines = ("charged {}", "shipped {}", "refunded {}-true")
    expected = [line.format(client) for line in lines for client in ("ai7", "ai6", "ag-ui")]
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

        def say(text, status):
            page.fill("[name=text]", text)
            page.get_by_text("Send").click()
            expect(page.locator(".user").last).to_have_text(text)
            expect(page.locator(".user + .assistant:last-of-type")).to_have_attribute(
                "data-status", status
            )

        page.goto(f"{url}/?chat=help")
        say("refund", "waiting")
        for number in range(queued):
            say(f"hurry {number}", "queued")
        expect(page.get_by_text("Approve")).to_be_visible()
        agent.runs.answer(run_id := chat_run_id(agent, "ada", "help"), approvals=["c1"])
        list(agent.runs.watch(run_id))
        say("thanks", "completed")
        expect(page.get_by_text("Approve")).to_have_count(0)
        expect(page.locator("[data-status=queued], [data-status=waiting]")).to_have_count(0)
        shown = page.locator("p").all_inner_texts()
        page.reload()
        expect(page.locator("p")).to_have_text(shown)
