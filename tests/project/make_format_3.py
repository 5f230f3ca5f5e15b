"""Writes `format-3/`. Never run this again once a release has stored format 3.

Usage: python -m tests.project.make_format_3
"""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from traceback import format_exception
from unittest.mock import patch

import attrs
import msgspec

from tests.guarantees.crashes import KILLED, in_process, kill_self, wait_for
from tests.project.format_1_agents import KEY
from tests.project.format_2_agents import HOUR, PHOTO, START_MS, TERMS, model, outage
from tests.project.format_3_agents import build
from turnwheel import Message, ModelDelta, ModelError, ToolDecision, ToolOutput, open_store
from turnwheel_clients import ScriptedClient
from turnwheel_stores.encrypted import EncryptedStore

FOLDER = Path(__file__).parent / "format-3"


def finished_runs(agent):
    history = [Message.user("I am Kim."), Message.assistant("Hello, Kim.")]
    agent.run("call look fail unknown charge", run_id="completed", history=history, context={})
    for turn in ("promise", "secret", "cite"):
        agent.follow_up("completed", turn, key=turn, context={"turn": turn})
    agent.run("call look", run_id="failed-limit", max_steps=1)
    agent.runs.cancel(agent.run("call pay", run_id="failed-cancelled"))


def waiting_runs(agent):
    agent.submit("Hello", run_id="running", labels={"tenant": "acme"})
    agent.submit("Hello", run_id="starts-later", start_at=HOUR)
    for run_id, input in {
        "paused-approval": "call pay",
        "paused-deadline": "call refund",
        "paused-external": "call ask",
        "paused-in-child": "call clerk",
        "paused-mixed": "call pay ask nap",
        "paused-review": "draft",
        "paused-timer": "call nap",
    }.items():
        agent.run(input, run_id=run_id)
    agent.runs.send("paused-approval", "Hurry.", key="hurry")
    edited = ToolDecision("c-pay", input={"input": "less"}, by="lead")
    agent.runs.answer(agent.run("call pay", run_id="approved"), approvals=[edited])
    partly = agent.run("call pay ask refund", run_id="partly-answered")
    agent.continue_run(partly, approvals=["c-pay"], tool_outputs=[ToolOutput("c-ask", TERMS)])
    agent.fork("approved", 2, run_id="fork")
    with build("memory:") as other:
        other.runs.answer(other.run("call pay", run_id="loaded"), approvals=["c-pay"])
        agent.runs.load(other.runs.export("loaded"))


def runs_that_waited(store):
    build(store).run("call nap refund", run_id="woken")
    build(store, clock=lambda: START_MS + HOUR * 1000).continue_run("woken")


def long_run(store):
    """It has checkpoints and summaries, and was sent the same attachments again and again."""
    agent = build(store)
    agent.run(Message.user("call scan", images=[PHOTO], files=[TERMS]), run_id="long", context={})
    for turn in range(24):
        agent.follow_up("long", ("call scan", "call look", "Go on.")[turn % 3])
    script = [ModelError("too long", kind="context_overflow", retryable=False), *[model] * 9]
    build(store, client=ScriptedClient(script)).follow_up("long", "And now?")


def conversations(store):
    """Programs, background calls, edits, and an answer that came while a call ran."""
    agent = build(store)
    agent.run("call settle", run_id="paused-in-program")
    agent.run("call form", run_id="paused-input")
    agent.continue_run(*agent.run("call order", run_id="background-open").background)
    (order,) = agent.run("call order", run_id="background-done").background
    agent.continue_run(agent.continue_run(order), approvals=["c-order"])
    agent.continue_run("background-done")
    agent.follow_up(agent.run("call ship", run_id="edited"), "call order")
    agent.regenerate(agent.follow_up("edited", "Hello", replacing=0))

    def answer_meanwhile(input, ctx):
        return bool(agent.runs.answer(ctx.run_id, approvals=["c-refund"]))

    paused = agent.run("call pay refund", run_id="answer-held")
    effects = iter([answer_meanwhile, lambda input, ctx: "ok"])
    build(store, lambda *args: next(effects)(*args)).continue_run(paused, approvals=["c-pay"])


def troubled_runs(store):
    with suppress(ModelError):
        build(store, client=ScriptedClient(outage)).run("Hello", run_id="failed-model")

    class CutShort:
        generate = staticmethod(model)

        def stream(self, request):
            yield ModelDelta("text", "Half of a")
            agent.runs.cancel("cut-short")
            while True:  # The driver closes this stream once it hears of the cancel.
                time.sleep(0.5)
                yield ModelDelta("text", " long")

    agent = build(store, client=CutShort())
    list(agent.stream("Hello", run_id="cut-short"))
    for event in build(store).stream("call ship", run_id="withdrawn"):
        if event.event_type == "tool.started":
            break


def killed_runs(store):
    def die(run_id, input, **options):
        dying = build(store, lease_seconds=0.1, **options)
        assert in_process(lambda: dying.run(input, run_id=run_id)) == KILLED

    die("reconciled", "call wire", effect=kill_self)
    die("paused-interrupted", "call ship", effect=kill_self)
    die("awaiting-tools", "call ship", effect=kill_self)
    die("awaiting-model", "Hello", client=ScriptedClient(kill_self))
    for run_id in ("reconciled", "paused-interrupted"):
        wait_for(lambda run_id=run_id: build(store).recover(run_id))


def without_the_checkout(*args, **options):
    """A tool's traceback is stored, and must not say where the fixtures were made."""
    return [
        line.replace(f"{FOLDER.parents[2]}/", "") for line in format_exception(*args, **options)
    ]


@patch("turnwheel.kernel.plan.format_exception", without_the_checkout)
def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "exports").mkdir(parents=True)
    store = open_store(f"sqlite:///{FOLDER}/runs.db")
    agent = build(store)
    finished_runs(agent)
    waiting_runs(agent)
    for make in (runs_that_waited, long_run, conversations, troubled_runs, killed_runs):
        make(store)
    lines = []
    for run in sorted(agent.runs.list(), key=lambda run: run.id):
        result = msgspec.json.encode(attrs.asdict(agent.runs.get(run.id))).decode()
        lines.append(f"{json.dumps(run.id)}: {result}")
        if not run.parent_id:
            (FOLDER / f"exports/{run.id}.json").write_text(agent.runs.export(run.id), "utf-8")
    (FOLDER / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    store.close()

    encrypted = EncryptedStore(open_store(f"sqlite:///{FOLDER}/encrypted.db"), [KEY])
    long_run(encrypted)
    build(encrypted).run("call pay", run_id="paused-approval")
    encrypted.close()


if __name__ == "__main__":
    main()
