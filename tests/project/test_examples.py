import io
import runpy
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.support.kit import by_step, call
from turnwheel_clients import ScriptedClient

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TURNWHEEL_STORE", raising=False)


def example(name, **options):
    return runpy.run_path(str(EXAMPLES / name), **options)


def test_the_approval_service_survives_a_restart_and_resent_requests():
    model = ScriptedClient(by_step(call("refund", order_id="A-1", amount=5), "Refunded."))
    first, second = (
        TestClient(example("approval_service.py")["create_app"](client=model)) for _ in "12"
    )
    question = {"request_id": "q1", "text": "Refund A-1"}
    paused = first.post("/runs", json=question).json()
    assert second.post("/runs", json=question).json() == paused
    assert second.get("/inbox").json() == [paused]
    decision = {"pause_id": paused["pause_id"], "call_id": "c1", "approve": True, "by": "lead"}
    assert second.post("/runs/q1/decisions", json=decision).json()["output"] == "Refunded."
    assert second.post("/runs/q1/decisions", json=decision).status_code == 409
    assert second.post("/runs/q2/decisions", json=decision).status_code == 404
    assert '"approved_by":"lead"' in model.requests[-1].messages[-1].content


def test_the_chat_streams_and_resumes(monkeypatch, capsys):
    model = ScriptedClient(lambda request: f"That makes {len(request.messages)} messages.")
    main = example("chat.py")["main"]
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    main("any", client=model)
    *lines, saved = capsys.readouterr().out.splitlines()
    assert lines == ["That makes 1 messages.", "That makes 3 messages."]
    monkeypatch.setattr("sys.stdin", io.StringIO("three\n"))
    main("any", saved.split()[-1], client=model)
    assert "5 messages" in capsys.readouterr().out


def test_the_supervisor_approves_through_its_root(capsys):
    example("supervisor.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Approving c2/r: reorder({'sku': 'lamp', 'count': 50})",
        "2 Ordered 50 of lamp.",
    ]
