import asyncio
import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.guarantees.crashes import FORK, running, wait_for
from tests.support import kit
from tests.support.kit import ANY_OBJECT, call, recorder, reply
from turnwheel import (
    AgentDefinition,
    InvalidValue,
    ModelDelta,
    ModelError,
    RunNotFound,
    Tool,
    create_agent,
    open_runs,
)
from turnwheel_clients import HttpClient

DELTA = "model.text.delta"


class Talker:
    """Says "one two", waits for `go_on`, then says "three". After a failure it waits again."""

    def __init__(self, events=threading):
        self.halfway, self.go_on, self.failures = events.Event(), events.Event(), 0

    def generate(self, request):
        return reply("one two three")

    def stream(self, request):
        yield from (ModelDelta("text", word) for word in ("one ", "two "))
        self.halfway.set()
        assert self.go_on.wait(30)
        if self.failures:
            self.failures -= 1
            self.go_on.clear()
            raise ModelError("Cut.", kind="connection")
        yield ModelDelta("text", "three")
        yield self.generate(request)


def talking(store, client):
    return create_agent(AgentDefinition("a", "m", retry_backoff=0), store=store, client=client)


def text_as_shown(events, then, shown=""):
    for event in events:
        if event.event_type == DELTA:
            shown += event.details["text"]
            if shown == "one two ":
                then()
        elif event.event_type == "model.deltas.discarded":
            shown = ""
    return shown


def test_stored_events_are_the_live_ones_and_resume_from_any_position(store_url):
    live, script = [], [ModelError("Busy."), [call("pay"), call("look", "c2")], "Done."]
    tools = recorder("pay", [], require_approval=True), recorder("look", [])
    agent = kit.make(script, *tools, store=store_url)
    paused = agent.run("Go.", on_event=live.append)
    with open_runs(store_url) as runs:
        assert list(runs.watch(paused)) == live and live[-1].event_type == "run.paused"
        agent.continue_run(paused, approvals=["c1"], on_event=live.append)
        for index, event in enumerate(live):
            assert list(runs.watch(paused, after=event.position)) == live[index + 1 :]
        with pytest.raises(InvalidValue, match="position"):
            next(runs.watch(paused, after="3"))


@pytest.mark.parametrize("turns", [0, 3])
def test_a_watcher_never_follows_a_new_run_with_the_same_id(turns):
    agent = kit.make(lambda _: "Private.")
    agent.run("Hello", run_id="run")
    agent.runs.send("run", "Go on")
    watch = agent.runs.watch("run")
    next(watch)
    agent.runs.delete("run")
    agent.submit("Another person's", run_id="run")
    for _ in range(turns):
        agent.runs.send("run", "More")
        agent.recover()
    with pytest.raises(RunNotFound, match="was deleted"):
        list(watch)


def test_a_long_history_is_watched_whole():
    script = lambda r: call("look", "") if len(r.messages) < 600 else "Done."  # noqa: E731
    agent = kit.make(script, recorder("look", []), max_steps=1000)
    kinds = [event.event_type for event in agent.runs.watch(agent.run("Go."))]
    assert kinds.count("tool.completed") == 300 and kinds[-1] == "run.completed"


@pytest.mark.parametrize("failures", [0, 1])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_late_joiner_in_this_process_gets_the_reply_so_far(sqlite_url, is_async, failures):
    async def watch_async(runs):
        shown = ""
        async for event in runs.awatch("r"):
            shown = text_as_shown([event], talker.go_on.set, shown)
        return shown

    talker = Talker()
    talker.failures, agent = failures, talking(sqlite_url, talker)
    agent.submit("Go.", run_id="r")
    with ThreadPoolExecutor() as pool, open_runs(sqlite_url) as runs:
        pool.submit(agent.recover)
        assert talker.halfway.wait(30)
        if is_async:
            assert asyncio.run(watch_async(runs)) == "one two three"
        else:
            assert text_as_shown(runs.watch("r"), talker.go_on.set) == "one two three"


@pytest.mark.parametrize("wrapper", ["", "encrypted+"])
@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_a_late_joiner_in_another_process_does_too(request, monkeypatch, kind, wrapper):
    monkeypatch.setenv("TURNWHEEL_KEYS", base64.b64encode(bytes(32)).decode())
    url, talker = wrapper + request.getfixturevalue(f"{kind}_url"), Talker(FORK)
    with talking(url, talker) as agent:
        agent.submit("Go.", run_id="r")
        with running(lambda: talking(url, talker).recover()):
            assert talker.halfway.wait(30)
            assert text_as_shown(agent.runs.watch("r"), talker.go_on.set) == "one two three"


def test_without_notifications_whole_messages_arrive(sqlite_url):
    talker = Talker(FORK)
    talker.go_on.set()
    agent = talking(sqlite_url, talker)
    agent.submit("Go.", run_id="r")
    with running(lambda: talking(sqlite_url, talker).recover()):
        *_, said, end = agent.runs.watch("r")
    assert (said.details["text"], end.event_type) == ("one two three", "run.completed")


def test_a_stalled_watcher_does_not_hold_the_run():
    agent = kit.make(["word " * 5000])
    agent.submit("Go.", run_id="r")
    with ThreadPoolExecutor() as pool:
        watcher = agent.runs.watch("r")
        first = pool.submit(next, watcher)
        assert agent.recover()[0].status == "completed"
        assert [first.result(), *watcher][-1].event_type == "run.completed"


@pytest.mark.parametrize("is_async", [False, True])
def test_progress_reaches_streams_and_watchers_and_is_not_stored(is_async):
    seen = threading.Event()

    def work(input, ctx):
        ctx.progress("Halfway.")
        return seen.wait(30)

    def watch():
        wait_for(agent.runs.list)
        for event in agent.runs.watch("r"):
            if event.event_type == "tool.progress":
                seen.set()
                return event.details["text"]
        return None

    async def collect():
        return [item async for item in agent.astream("Go.", run_id="r")]

    agent = kit.make([call("work"), "Done."], Tool("work", "", ANY_OBJECT, work))
    with ThreadPoolExecutor() as pool:
        watched = pool.submit(watch)
        *events, _ = asyncio.run(collect()) if is_async else agent.stream("Go.", run_id="r")
    kinds = [event.event_type for event in events if event.event_type.startswith("tool.")]
    assert kinds == ["tool.started", "tool.progress", "tool.completed"]
    assert watched.result() == "Halfway." and "Halfway" not in agent.runs.export("r")


@pytest.fixture
def endless_model():
    """A server that streams a word every 20 ms for ever, or that says nothing at all."""
    asked, closed = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if b'"stream":true' not in body.replace(b" ", b""):
                asked.set()
                self.rfile.read(1)
                return closed.set()
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            try:
                for count in range(1500):
                    self.wfile.write(b'data: {"choices":[{"delta":{"content":"la "}}]}\n\n')
                    time.sleep(0.02)
                    if count == 5:
                        asked.set()
            except OSError:
                closed.set()

        def log_message(self, *args): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield HttpClient("openai-chat", api_key="", base_url=url), asked, closed
        server.shutdown()


@pytest.mark.parametrize("way", ["recover", "arecover", "continue_run", "acontinue_run"])
def test_a_cancel_stops_the_request_and_keeps_what_was_shown(sqlite_url, endless_model, way):
    client, asked, closed = endless_model
    agent = talking(sqlite_url, client)
    agent.submit("Go.", run_id="r")
    method = getattr(agent, way)
    with ThreadPoolExecutor() as pool, open_runs(sqlite_url) as runs:
        drive = pool.submit(lambda: asyncio.run(method("r")) if way[0] == "a" else method("r"))
        assert asked.wait(30)
        runs.cancel("r")
        drive.result(10)
        result = runs.get("r")
    assert result.run.stop_reason == "cancelled"
    assert way == "continue_run" or closed.wait(10)
    if "recover" in way:
        assert result.messages[-1].partial and result.messages[-1].content.startswith("la la ")
    else:
        assert len(result.messages) == 1
    assert agent.replay("r").divergence is None


def test_a_message_after_a_cancel_begins_the_next_turn(make):
    def slow(input, ctx):
        agent.runs.cancel("r")
        agent.runs.send("r", "Do this instead.", context={"n": 2})

    paid = []
    tools = Tool("slow", "", ANY_OBJECT, slow), recorder("pay", paid)
    agent = make([[call("slow"), call("pay", "c2")], "Done."], *tools, max_steps=1)
    done = agent.run("Go.", run_id="r")
    assert (done.output, done.run.context, paid) == ("Done.", {"n": 2}, [])
    assert [m.role for m in done.messages[-3:]] == ["tool", "user", "assistant"]
    assert agent.replay("r").divergence is None


def test_a_message_before_a_cancel_does_not_undo_it_and_one_after_the_end_does(make):
    def slow(input, ctx):
        agent.runs.send("r", "Also this.")
        agent.runs.cancel("r")

    agent = make([call("slow"), "Done."], Tool("slow", "", ANY_OBJECT, slow))
    assert agent.run("Go.", run_id="r").run.stop_reason == "cancelled"
    assert agent.runs.send("r", "Go on.").run.status == "running"
    assert agent.runs.get(agent.recover()[0]).output == "Done."
