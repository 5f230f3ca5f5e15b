import json
import re
from html import unescape

import pytest

from tests.support.kit import call, make, recorder, reply
from turnwheel import Interval, RunStatus, open_runs
from turnwheel.core.machine import RUN_TABLE
from turnwheel.ui import display, drawings, pages


def ids(page):
    return re.findall('<a class="id" [^>]*>(.*?)</a>', page)


def follow(client, page, text):
    return client.get(unescape(re.search(f'href="([^"]*)">{text}', page)[1])).text


def test_the_list_filters_and_pages(connect, agent):
    for number in range(pages.RUNS_PER_PAGE):
        agent.submit("Later.", run_id=f"q{number}")
    client = connect(agent.runs)
    first = client.get("/").text
    assert len(ids(first)) == pages.RUNS_PER_PAGE
    older = follow(client, first, "Older")
    assert ids(older) == ["r1"] and "1,200" in older and "$0.2500" in older
    for query in ("status=paused", "label=tenant%3Dacme", "id_prefix=r&agent_id=support&status="):
        assert ids(client.get(f"/?{query}").text) == ["r1"]
    assert "No runs match" in client.get("/?agent_id=other").text


def test_the_inbox_pages_past_sub_agents(connect, agent, monkeypatch):
    monkeypatch.setattr(pages, "PAUSES_PER_PAGE", 1)
    calls = reply(call("support", input="Refund."))
    make([calls], agent.as_tool(), id="boss", store=agent.runs.store).run("Go.", run_id="root")
    client = connect(agent.runs)
    first = client.get("/inbox").text
    assert (ids(first), ids(follow(client, first, "Older"))) == (["root"], ["r1"])


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/run?id=r2", 404, "no run"),
        ("/run", 404, "run id"),
        ("/run?id=r1&seq=99", 404, "no snapshot 99"),
        ("/run?id=r1&seq=-1", 400, "whole number"),
        ("/request?id=r1&seq=0", 404, "no model request"),
        ("/replay?id=r1", 400, "--agent"),
        ("/?status=asleep", 400, "The statuses"),
        ("/?label=tenant", 400, "name=value"),
        ("/?cursor=x", 400, "cursor"),
        ("/nowhere", 404, "Not Found"),
    ],
)
def test_a_bad_url_gets_a_page_that_says_why(connect, agent, path, status, says):
    response = connect(agent.runs).get(path)
    assert response.status_code == status and says in response.text


def test_every_tab_draws_every_snapshot(connect, agent):
    agent.continue_run("r1", approvals=["c1"])
    client = connect(agent.runs)
    for each in agent.runs.history("r1"):
        for tab in ("conversation", "timeline", "request"):
            page = client.get(f"/run?id=r1&seq={each.seq}&tab={tab}").text
            assert re.findall(r'<g [^>]*class="(\w+) lit"', page) == [each.status]
    assert page.count("<g ") == len(RunStatus) and page.count("<path ") == len(RUN_TABLE.edges())
    assert "Result of" in page and page.count("All done.") == 1  # in the change, not the request


def test_a_long_run_is_paged_and_long_text_is_clipped(connect):
    agent = make(lambda _: reply(call("echo", "")), recorder("echo", []), max_steps=40)
    agent.run("x" * pages.CHARACTERS_SHOWN + "tail", run_id="long")
    client = connect(agent.runs)
    page = client.get("/run?id=long").text
    assert "52–81 of 81" in page and page.count('class="message ') == pages.ROWS_PER_PAGE
    assert "22–51 of 81" in follow(client, page, "← Earlier")
    first = follow(client, page, "First")
    assert "xtail" not in first and "xtail" in follow(client, first, "Show the other 4 ")
    timeline = follow(client, page.replace('" >', '">'), "Timeline")
    assert timeline.count('class="interval ') == pages.ROWS_PER_PAGE


def test_an_awkward_id_links_exports_and_gives_its_request(connect, agent):
    run_id = '../a b/é?&#"<i>'
    agent.run("Hello.", run_id=run_id)
    client = connect(agent.runs)
    page = follow(client, client.get("/").text, r"\.\./a b")
    assert "<i>" not in page
    assert open_runs("memory:").load(follow(client, page, "Export")).run.id == run_id
    request = client.get("/request", params={"id": run_id}).json()
    assert request["messages"] == [{"role": "user", "content": "Hello."}]


def test_replay_reports_agreement_or_the_first_difference(connect, agent):
    assert (
        "does what the record shows" in connect(agent.runs, agent=agent).get("/replay?id=r1").text
    )
    changed = make([], *agent.definition.tools, instructions="Be <curt>.", store=agent.runs.store)
    page = connect(agent.runs, agent=changed).get("/replay?id=r1").text
    assert "<b>instructions</b>" in page and "Be &lt;curt&gt;." in page


@pytest.mark.parametrize(
    "char", "\x00\x1b\x7f\x85\xa0\xad\u034f\u061c\u200d\u2028\u2066\u3164\ufe0f\ufeff\U000e0041"
)
def test_arguments_spell_out_what_cannot_be_seen(char):
    value = {f"k{char}": [f"a{char}b", 2**70, "é \\u202e"]}
    shown = unescape(re.sub("<.*?>", "", display.exact(value)))
    assert shown == display.source(value)
    assert char not in shown and "é" in shown
    assert json.loads(shown) == value


def test_prose_spells_out_controls_and_keeps_emoji():
    assert display.prose("<a\u202e\n⚠\ufe0f") == "&lt;a<mark>\\u202e</mark>\n⚠\ufe0f"


def test_a_long_wait_does_not_hide_the_work():
    intervals = [Interval("model", "m", 0, 0, 0, 500), Interval("waiting", "w", 0, 1, 500)]
    drawn = [bar[1:] for bar in drawings.bars(intervals, now=86_400_500)]
    assert drawn == [(500, 0, 49.5), (86_400_000, 49.5, 49.5)]
