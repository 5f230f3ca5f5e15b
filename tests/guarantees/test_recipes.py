"""The recipes that make a promise keep it, as they are printed, under kill -9."""

import os
import random
import signal
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from tests.guarantees.crashes import Mortal, in_process
from tests.project.generate import ROOT
from tests.project.test_docs import BLOCK
from tests.support import kit
from tests.support.kit import by_step, call
from turnwheel import create_agent
from turnwheel.testing import tool_context
from turnwheel.web import Caller, create_chat_app
from turnwheel_clients import ScriptedClient


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup, *sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")

    def load(title):
        names, (section,) = {}, [each for each in sections if each.startswith(title)]
        for _, code in BLOCK.findall(setup + section):
            exec(code, names)
        return SimpleNamespace(**names)

    return load


def test_no_notice_is_lost_or_made_up(recipe, sqlite):
    staff = recipe("Telling staff")
    agent = kit.make(
        by_step(call("pay")), kit.recorder("pay", [], require_approval=True), store=sqlite
    )

    def announce(seed):
        chance = random.Random(seed)

        def maybe_die():
            if chance.random() < 0.05:
                os.kill(os.getpid(), signal.SIGKILL)

        def send(text, key):
            maybe_die()
            staff.sql("INSERT INTO sent VALUES (?)", key)
            maybe_die()

        staff.announce(agent.runs, send)

    staff.sql("CREATE TABLE sent (key)")
    for _ in range(100):
        agent.run("Pay.")
    kills = next(seed for seed in range(100) if in_process(lambda seed=seed: announce(seed)) == 0)
    sent = [key for (key,) in staff.sql("SELECT key FROM sent")]
    assert set(sent) == {question.id for question in agent.runs.questions()}
    assert len(set(sent)) == 100 < len(sent) <= 100 + kills
    staff.announce(agent.runs, lambda *_, key: pytest.fail("It was announced again."))


@pytest.mark.parametrize("moment", ["begin", "commit", "checkin"])
def test_a_credit_is_made_once_wherever_the_kill_falls(recipe, sqlite, moment):
    """SQLAlchemy's `commit` comes just before the commit, and its `checkin` after."""
    from sqlalchemy import event

    bank = recipe("Writing to your database")
    script = by_step(call("credit", amount=5), "Done.")

    def die():
        store = Mortal(sqlite)
        event.listen(bank.database, moment, lambda *_: store.crash())
        kit.make(script, bank.credit, store=store).run("Credit me.", run_id="r")

    assert in_process(die) == -signal.SIGKILL
    assert len(bank.sql("SELECT * FROM credits")) == (moment == "checkin")
    result = kit.make(script, bank.credit, store=sqlite).continue_run("r")
    assert kit.results(result) == {"c1": "Credited."}
    assert bank.sql("SELECT balance FROM account") == [(5,)]


def test_a_late_try_at_a_credit_adds_nothing(recipe):
    bank, ctx = recipe("Writing to your database"), tool_context()
    assert [bank.credit.execute({"amount": 5}, ctx) for _ in range(2)] == ["Credited."] * 2
    assert bank.sql("SELECT balance FROM account") == [(5,)]


def test_a_handoff_outlasts_the_next_message_of_a_chat(recipe):
    client = ScriptedClient([call("hand_to_billing"), "Which invoice?", "Let me see."])
    agent = create_agent(recipe("A handoff").desks, store="memory:", client=client)
    app = create_chat_app(agent, identify=lambda _: Caller("ada", context={"user": "ada"}))
    with TestClient(app) as web:
        for id, text in (("m1", "My invoice is wrong"), ("m2", "Number 7")):
            message = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
            web.post("/chat", json={"id": "help", "message": message}).raise_for_status()
    assert [request.tools[0].id for request in client.requests][1:] == ["find_invoice"] * 2
