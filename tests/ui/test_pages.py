import json
import re
import signal
import subprocess
import sys
import time
from html import unescape
from pathlib import Path

import httpx
import pytest

from tests.support.kit import Clock, by_step, call, make, recorder, reply, tool
from tests.ui.conftest import words
from turnwheel import (
    AgentError,
    Compaction,
    File,
    Interval,
    Message,
    ModelDelta,
    RunStatus,
    Sleep,
    ToolOutput,
    create_agent,
    open_runs,
)
from turnwheel.cli import shop, showcase
from turnwheel.declared import load_agent
from turnwheel.kernel.machine import RUN_TABLE
from turnwheel.ui import excerpts, pages, site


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
    for query in (
        "status=paused",
        "label=tenant%3Dacme",
        "id_prefix=+r&agent_id=support+&status=",
        "label=+tenant+%3D+acme",
    ):
        assert ids(client.get(f"/?{query}").text) == ["r1"]
    assert "No runs match" in client.get("/?agent_id=other").text


def test_the_inbox_pages_past_sub_agents(connect, agent, monkeypatch):
    monkeypatch.setattr(pages, "QUESTIONS_PER_PAGE", 1)
    calls = reply(call("support", input="Refund."))
    make([calls], agent.as_tool(), id="boss", store=agent.runs.store).run("Go.", run_id="root")
    client = connect(agent.runs)
    first = client.get("/inbox").text
    assert (ids(first), ids(follow(client, first, "Later"))) == (["r1"], ["root"])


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
        ("/?cursor=x", 400, "not the cursor"),
        ("/?since=soon", 400, "not a date"),
        ("/overview?days=5", 400, "days must be"),
        ("/compare?a=r1&b=r2", 404, "no run"),
        ("/attachment?id=r1&row=9", 404, "no such attachment"),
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
    agent.run("x" * site.CHARACTERS_SHOWN + "tail", run_id="long")
    client = connect(agent.runs)
    page = client.get("/run?id=long").text
    assert "52–81 of 81" in page and page.count('class="message ') == excerpts.ROWS_PER_PAGE
    assert "22–51 of 81" in follow(client, page, "← Earlier")
    first = follow(client, page, "First")
    assert "xtail" not in first and "xtail" in client.get("/run?id=long&end=0&whole=1").text

    seqs, page = [], client.get("/run?id=long&tab=timeline").text
    for each in (follow(client, page, "← Earlier"), page):
        seqs.append({int(seq) for seq in re.findall(r'id="interval-(\d+)', each)})
        assert 0 < len(seqs[-1]) < 80 and "…<" not in each
    assert sorted(seqs[0] | seqs[1]) == [each.seq for each in agent.runs.timeline("long")]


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
    page = connect(agent.runs, agent=agent).get("/replay?id=r1").text
    assert "loaded at the start does what the record shows" in page and "Today" not in page
    changed = make([], *agent.definition.tools, instructions="Be <curt>.", store=agent.runs.store)
    page = connect(agent.runs, agent=changed).get("/replay?id=r1").text
    assert "<b>instructions</b>" in page and "Be &lt;curt&gt;." in page


@pytest.mark.parametrize(
    "char", "\x00\x1b\x7f\x85\xa0\xad\u034f\u061c\u200d\u2028\u2066\u3164\ufe0f\ufeff\U000e0041"
)
def test_arguments_spell_out_what_cannot_be_seen(char):
    value = {f"k{char}": [f"a{char}b", 2**70, "é \\u202e"]}
    shown = unescape(re.sub("<.*?>", "", site.exact(site.pretty(value))))
    assert shown == site.source(value)
    assert char not in shown and "é" in shown
    assert json.loads(shown) == value


def test_prose_spells_out_controls_and_keeps_emoji():
    assert site.prose("<a\u202e\n⚠\ufe0f") == "&lt;a<mark>\\u202e</mark>\n⚠\ufe0f"


def test_a_long_wait_does_not_hide_the_work():
    intervals = [Interval("model", "m", 0, 0, 0, 500), Interval("waiting", "w", 0, 1, 500)]
    bars = [excerpts.Bar(each, ms) for each, ms in zip(intervals, (500, 86_400_000), strict=True)]
    excerpts.place(bars)
    assert [(bar.left, bar.width) for bar in bars] == [(0, 49.5), (49.5, 49.5)]


def test_replay_checks_the_file_as_it_is_now(connect, tmp_path, monkeypatch):
    file = tmp_path / "agent.toml"
    (tmp_path / "noisy.py").write_text("print('{', end='')\ndef hum() -> None: 'Hum.'")
    text = 'id = "a"\nmodel = "scripted:turnwheel.cli.shop:script"\ninstructions = "Be kind."\n'
    text += 'tools = ["noisy:hum"]\n'
    file.write_text(text)
    monkeypatch.setattr(sys, "path", [*sys.path])
    agent = load_agent(file, store="memory:")
    agent.run("Hello.", run_id="r1")
    client = connect(agent.runs, agent=agent, target=str(file))
    file.write_text(text.replace("kind", "curt"))
    page = words(client.get("/replay?id=r1").text)
    assert "Today's code differs in instructions" in page and "Be curt." in page
    file.write_text("id = ")
    assert "The run was not replayed" in client.get("/replay?id=r1").text


def test_a_divergence_in_a_sub_agent_says_so(connect):
    def boss(instructions, store):
        child = make(["Found."], id="finder", instructions=instructions)
        script = by_step(reply(call("finder", input="Find it.")), "Done.")
        return make(script, child.as_tool(), store=store)

    before = boss("Look.", "memory:")
    before.run("Go.", run_id="r1")
    client = connect(before.runs, agent=boss("Guess.", before.runs.store))
    page = words(client.get("/replay?id=r1").text)
    assert "of the sub-agent finder , whose task was “Find it.”" in page

    before.fork("r1", run_id="r2")
    page = client.get("/replay?id=r2").text
    assert "no decision to check" in page and "Not checked" in page
    for run_id in ("r1", "r2"):
        page = client.get(f"/run?id={run_id}").text
        assert "Found." in follow(client, page, "Open the run of finder")


def test_the_inbox_leaves_out_sleepers_and_what_has_expired(connect):
    now = [1_800_000_000_000]
    tools = (
        recorder("nap", [], Sleep(600)),
        recorder("pay", [], require_approval=True, expires_after=60),
    )
    agent = make([reply(call("nap")), reply(call("pay"))], *tools, setup={"clock": lambda: now[0]})
    agent.run("Sleep.", run_id="asleep")
    agent.run("Pay.", run_id="asking")
    client = connect(agent.runs)
    page = client.get("/inbox").text
    assert ids(page) == ["asking"] and "1 question waits" in page
    assert "counts as refused at 2027-01-15 08:01:00 UTC" in page
    assert "It wakes at 2027-01-15 08:10:00 UTC" in client.get("/run?id=asleep").text
    now[0] += 60_000
    assert "Nothing waits for you" in client.get("/inbox").text


def test_the_inbox_reads_no_sleeper_until_it_asks(connect, monkeypatch):
    pay = recorder("pay", [], require_approval=True, expires_after=600)
    agent = make([call("nap"), call("pay", "c2")], recorder("nap", [], Sleep(600)), pay)
    asleep, client = agent.run("Sleep.", run_id="r1"), connect(agent.runs)
    with monkeypatch.context() as patch:
        for method in ("read", "read_checkpointed"):
            patch.setattr(type(agent.runs.store), method, lambda *_: pytest.fail("It was read."))
        assert "Nothing waits" in client.get("/inbox").text
    agent.continue_run(asleep, tool_outputs=[ToolOutput("c1", "Awake.")])
    assert ids(client.get("/inbox").text) == ["r1"]


@pytest.mark.parametrize(("path", "more"), [("/?status=paused", "Older"), ("/inbox", "Later")])
def test_pages_skip_and_repeat_nothing_while_runs_change(connect, monkeypatch, path, more):
    monkeypatch.setattr(pages, "RUNS_PER_PAGE", 3)
    monkeypatch.setattr(pages, "QUESTIONS_PER_PAGE", 3)
    clock = Clock()
    agent = make(
        lambda _: call("pay"), recorder("pay", [], require_approval=True), setup=clock.setup
    )
    for number in range(9):
        clock.advance(number % 2)
        agent.run("Pay.", run_id=f"r{number}")
    client = connect(agent.runs)
    seen = ids(page := client.get(path).text)
    while more in page:
        clock.advance(1)
        agent.runs.cancel(seen[-2])
        agent.runs.delete(seen[-3])
        if len(seen) == 3:
            agent.run("Pay.", run_id="new")
        seen += ids(page := follow(client, page, more))
    assert sorted(id for id in seen if id != "new") == [f"r{number}" for number in range(9)]


@pytest.fixture(scope="module")
def demo():
    agent = create_agent(shop.support, store="memory:")
    showcase.fill(agent.runs.store)
    return agent


def test_timers_compactions_and_retries_are_shown(connect, demo):
    client = connect(demo.runs)
    page = words(client.get("/run?id=damaged-parcel").text)
    assert "Timer set for" in page and "courier : Collect a parcel." in page
    assert re.search(r"summary of the \d+ messages? above The customer's parcel came", page)
    page = words(client.get("/run?id=damaged-parcel&tab=timeline").text)
    assert "1 retry" in page and "timer 20.0h" in page
    assert re.search(r"compaction \d+ \$0\.00", page)


def test_each_mark_of_the_overview_leads_to_the_runs_that_it_counts(connect, demo):
    client = connect(demo.runs)
    page = client.get("/overview").text
    marks = re.findall(r'href="([^"]*)" aria-label="[\d-]+: (\d+) \w+"', page)
    counted = sum(day.count for day in demo.runs.stats("day"))
    assert sum(int(count) for _, count in marks) == counted < len(demo.runs.list())
    for address, count in marks:
        assert len(ids(client.get(unescape(address)).text)) == int(count)
    address, errors = re.search(r'"meter failed" href="([^"]*)">(\d+)', page).groups()
    assert len(ids(client.get(unescape(address)).text)) == int(errors) > 0
    spent = sum(run.cost for run in demo.runs.list() if not run.parent_id)
    assert f"${spent:.4f} in all" in page


def test_a_search_lists_requests_and_labels(connect, demo):
    page = connect(demo.runs).get("/?text=+KETTLE+arrived&status=paused").text
    assert ids(page) == ["broken-kettle"] and "data-live" not in page
    assert shop.REQUEST in page and "channel: email" in page


def test_a_fork_is_set_beside_its_origin(connect, demo):
    client = connect(demo.runs)
    page = follow(client, client.get("/run?id=with-the-order-found").text, "Compare")
    shared, after = words(page).split("First difference, at message 3")
    assert "Let me look up" in shared
    assert after.index("There is no order") < after.index("Glass teapot") < after.index("I'm sorry")
    assert "are the same" in client.get("/compare?a=broken-kettle&b=broken-kettle").text


def test_a_rerun_is_set_beside_its_original_in_another_store(connect):
    agent, reruns = make(["Kindly.", "Curtly."]), open_runs("memory:")
    agent.run("Hello.", run_id="r1")
    agent.rerun("r1", into=reruns.store)
    (again,) = reruns.list()
    page = connect(reruns).get("/run", params={"id": again.id}).text
    assert "--originals" in follow(connect(reruns), page, "Compare")
    page = follow(connect(reruns, originals=agent.runs), page, "Compare")
    assert "at message 2 Assistant Kindly. Assistant Curtly." in words(page)
    assert ids(page) == [again.id]


def test_queued_and_partial_messages_are_marked(connect, agent):
    def stream(request):
        yield ModelDelta("text", "Hel")
        agent.runs.cancel("r2")
        for _ in range(1000):
            time.sleep(0.01)
            yield ModelDelta("text", "l")

    talker = make([], id="talker", store=agent.runs.store)
    talker.client.stream = stream
    talker.submit("Hi.", run_id="r2")
    talker.recover()
    agent.runs.send("r1", "One more thing.")
    client = connect(agent.runs)
    assert "Assistant cut short Hel" in words(client.get("/run?id=r2").text)
    assert "User queued for the model One more thing." in words(client.get("/run?id=r1").text)


def test_a_file_is_a_download_and_never_a_page(connect):
    agent = make(["Seen."])
    file = File.from_bytes(b"<script>1</script>", "text/html", 'é"\n.html')
    agent.run(Message.user("Read.", files=[file, File("https://files.test/a.pdf")]), run_id="r1")
    client = connect(agent.runs)
    response = client.get("/attachment?id=r1&row=0&item=0")
    assert response.content == b"<script>1</script>"
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].endswith("''%C3%A9%22%0A.html")
    assert client.get("/attachment?id=r1&row=0&item=1").status_code == 404


def test_a_run_of_a_real_model_shows_its_usage(connect):
    """`live-run.json` is an export of SmolLM2-1.7B on llama.cpp, with the demo's order lookup."""
    runs = open_runs("memory:")
    result = runs.load(Path(__file__).with_name("live-run.json").read_bytes())
    page = words(connect(runs).get("/run?id=live&tab=timeline").text)
    assert f"Tokens {result.usage.total_tokens:,} " in page and len(result.steps) == 2
    for step in result.steps:
        assert step.usage.total_tokens > 100
        assert f"{step.index} llamacpp:smollm2 {step.usage.total_tokens:,} " in page


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ('{"a":[1.10]}', '{\n  "a": [\n    1.10\n  ]\n}'),
        ('{"error":"One.\\nTwo."}', "One.\nTwo."),
        ("{plain", "{plain"),
        ("[" * 900 + "]" * 900, "[" * 900 + "]" * 900),
    ],
    ids=["json", "error", "text", "deep"],
)
def test_a_result_is_made_readable(result, shown):
    assert site.readable(result) == shown


def test_the_demo_serves_a_temporary_store_with_questions_waiting(tmp_path):
    command = [sys.executable, "-m", "turnwheel", "demo", "--ui"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("http")).strip()
            page = httpx.get(url.replace("/?", "/inbox?"), trust_env=False, timeout=30).text
        finally:
            server.send_signal(signal.SIGINT)
    assert "3 questions wait for you" in page
    assert server.returncode == 0 and not any(tmp_path.iterdir())


def test_a_hit_shows_its_words_and_opens_at_them(connect):
    def broken(input, ctx):
        raise KeyError("no stock")

    script = [
        call("read"),
        call("broken", "c2"),
        *(call("read", f"d{n}") for n in range(40)),
        "Ok.",
    ]
    read = recorder("read", [], "filler " * 1000 + "the Blue Kettle leaks")
    agent = make(script, read, tool("broken", broken), max_steps=50)
    agent.run("Go.", run_id="r1")
    client = connect(agent.runs)
    for query, shown in [("text=blue+kettle", "the Blue Kettle leaks"), ("errored=1", "no stock")]:
        page = client.get(f"/?{query}").text
        assert shown in words(page)
        opened = follow(client, page, '<span class="text match')
        assert shown in words(re.search(' found">(.*?)</article>', opened, re.DOTALL)[1])
    assert ids(client.get("/?text=+r1+").text) == ["r1"]


def test_a_mistyped_filter_keeps_the_form(connect, agent):
    page = connect(agent.runs).get("/?text=kettle&since=soon").text
    assert 'value="kettle"' in page and 'value="soon"' in page and 'role="alert"' in page


def test_compare_marks_late_words_and_other_instructions(connect):
    store = open_runs("memory:").store
    for id, tone, total in (("a", "kind", "49"), ("b", "curt", "94")):
        read = recorder("read", [], f"{'same words ' * 5000}total {total} due")
        script = [call("read", tone=tone), "Ok."]
        make(script, read, instructions=f"Be {tone}.", store=store).run("Go.", run_id=id)
    page = connect(open_runs(store)).get("/compare?a=a&b=b").text
    marked = [("del", "kind"), ("ins", "curt")] * 2 + [("del", "49"), ("ins", "94")]
    assert re.findall("<(del|ins)>(.*?)<", page) == marked
    assert "The instructions differ" in page and len(page) < 10_000


def test_a_run_whose_process_died_says_so(connect):
    def die(input, ctx):
        seen.append(client.get("/run?id=r1").text + client.get("/").text)
        raise SystemExit

    child = make([call("die")], tool("die", die))
    agent, seen = make([call("support", input="Go.")], child.as_tool(), id="boss"), []
    client = connect(agent.runs)
    with pytest.raises(SystemExit):
        agent.run("Go.", run_id="r1")
    assert "obody is driving" not in seen[0] and "nobody is driving it" in client.get("/").text
    for run in agent.runs.list():
        page = client.get(f"/run?id={run.id}&tab=timeline").text
        assert "Nobody is driving this run" in page and "data-active" not in page
        time.sleep(0.01)
        assert client.get(f"/run?id={run.id}&tab=timeline").text == page


def test_the_timeline_marks_what_failed_and_leads_to_the_error(connect):
    child = make([reply(call("nothing"))], max_steps=1)
    script = [reply(call("support", input="Go."), call("missing", "c2")), "Done."]
    agent = make(script, child.as_tool(), id="boss")
    agent.run("Go.", run_id="r1")
    client = connect(agent.runs)
    page = client.get("/run?id=r1&tab=timeline").text
    rows = re.findall('class="interval failed" href="(.*?)">(.*?)</a>', page, re.DOTALL)
    assert [words(row).split()[1:3] for _, row in rows] == [
        ["support", "failed"],
        ["missing", "refused"],
    ]
    opened = client.get(unescape(rows[0][0])).text
    assert "The sub-agent failed" in re.search(' found">(.*?)</article>', opened, re.DOTALL)[1]


def test_a_sub_agent_that_pauses_shows_each_reply_once(connect):
    replies = [reply(call("pay", f"c{n}"), tokens=1000) for n in range(3)]
    child = make(
        [*replies, reply("Paid.", tokens=1000)], recorder("pay", [], require_approval=True)
    )
    agent = make([call("support", "s", input="Pay."), "Done."], child.as_tool(), id="boss")
    agent.run("Go.", run_id="r1")
    for n in range(3):
        agent.continue_run("r1", approvals=[f"s/c{n}"])
    page = words(connect(agent.runs).get("/run?id=r1&tab=timeline").text)
    assert re.findall(r"0 support ([\d,]+)", page) == ["1,000"] * 4


def test_a_failed_hook_is_named_with_its_traceback(connect):
    agent = make([], instructions=lambda view: view.context["tier"])
    with pytest.raises(AgentError):
        agent.run("Go.", run_id="r1", context={})
    page = words(connect(agent.runs).get("/run?id=r1&seq=0").text)
    assert "The instructions hook" in page and 'view.context["tier"]' in page


def test_the_request_is_shown_unaltered_and_one_summary_is_in_force(connect):
    def script(request):
        return call("read", "") if request.tools else "A summary."

    read = recorder("read", [], {"error": "word " * 200})
    agent = make(script, read, compaction=Compaction(1000, keep=2), max_steps=10)
    agent.run("Go.", run_id="r1")
    got = agent.runs.request("r1").messages[-1].content
    client = connect(agent.runs)
    assert got.startswith('{"error"') and got in unescape(client.get("/run?id=r1&tab=request").text)
    *earlier, last = re.findall("Compaction: (.*?) summary", client.get("/run?id=r1").text)
    assert set(earlier) == {"an earlier"} and last == "the model now reads a"


def test_a_programs_calls_are_listed_under_it_without_tokens(connect, demo):
    client = connect(demo.runs)
    page = client.get("/run?id=recalled-batch").text
    inner = words(re.search('<ul class="inner">(.*?)</ul>', page, re.DOTALL)[1])
    assert re.findall(r"(\w+) {.*?} (\w+)", inner) == [
        *[("lookup_order", "ok"), ("refund", "ok"), ("lookup_order", "ok"), ("refund", "open")]
    ]
    assert re.search(r'"amount": 118.0.* Called by the program recall , .*"A-1077"', words(page))
    (program,) = demo.runs.list(parent_id="recalled-batch")
    page = words(client.get(f"/run?id={program.id}&tab=timeline").text)
    assert "lookup_order" in page and "Model" not in page and "$" not in page


def test_a_background_call_and_an_edit_are_shown(connect, demo):
    client = connect(demo.runs)
    page = client.get("/run?id=chat-with-an-edit").text
    assert "Began in the background: refund" in words(page) and "Saturday?" not in page
    assert re.search("The user edited the next message .* User Are you open on Sunday", words(page))
    assert "On Saturday we open" in follow(client, page, "see what was dropped")
    card = words(follow(client, page, "Open the background run"))
    assert "The user has since written Are you open on Sunday?" in card
    assert "background call" in client.get("/?parent_id=chat-with-an-edit").text


def test_every_snapshot_of_the_demos_named_runs_is_drawn(connect, demo):
    client = connect(demo.runs)
    for run in demo.runs.scan():
        for seq in range(run.seq + 1) if not run.id.startswith("run_") else ():
            tab = ("conversation", "timeline", "request")[seq % 3]
            assert client.get(f"/run?id={run.id}&seq={seq}&tab={tab}").is_success
