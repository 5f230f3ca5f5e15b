"""The two forms that change a store: an answer and a fork."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from turnwheel import (
    HumanPause,
    InvalidAnswer,
    RunConflict,
    RunStatus,
    ToolDecision,
    ToolOutput,
)
from turnwheel.records.secrets import describe
from turnwheel.ui.pages import Pages, number, url

log = logging.getLogger("turnwheel")
Form = dict[str, str]


def _decision(form: Form, **fields: Any) -> list[ToolDecision]:
    return [ToolDecision(form.get("call", ""), by="inspector", **fields)]


def _text(form: Form) -> str:
    if not form.get("text", "").strip():
        raise InvalidAnswer("The answer is blank. Nothing was changed.")
    return form["text"]


def _arguments(form: Form) -> dict[str, Any]:
    try:
        return msgspec.json.decode(_text(form), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidAnswer(f"The arguments must be a JSON object: {error}.") from None


# What each button passes to `answer` or `continue_run`.
_ANSWERS: dict[str, Callable[[Form], dict[str, Any]]] = {
    "approve": lambda form: {"approvals": _decision(form)},
    "edit": lambda form: {"approvals": _decision(form, input=_arguments(form))},
    "reject": lambda form: {"rejections": _decision(form, reason=form.get("text") or None)},
    "output": lambda form: {"tool_outputs": [ToolOutput(form.get("call", ""), _text(form))]},
    "accept": lambda form: {"accept": True},
    "reply": lambda form: {"human_input": _text(form)},
}


class Actions:
    def __init__(self, pages: Pages) -> None:
        self.pages = pages

    async def answer(self, request: Request) -> Response:
        return await _submit(request, self._answer)

    async def fork(self, request: Request) -> Response:
        return await _submit(request, self._fork)

    def _answer(self, form: Form) -> str:
        if form.get("action") not in _ANSWERS or not form.get("pause"):
            raise InvalidAnswer(f"An answer needs its pause and one of: {', '.join(_ANSWERS)}.")
        run = self.pages.folds.view(form.get("id", "")).result.run
        if not (run.pause and _still_asks(run.pause, form)):
            raise RunConflict(_too_late(run.status))
        answers = {**_ANSWERS[form["action"]](form), "pause_id": form["pause"]}
        try:
            if agent := self.pages.agent_for(run):
                _start(partial(agent.continue_run, run.id, **answers))
                done = "resumed"
            else:
                self.pages.runs.answer(run.id, **answers)
                done = "ready" if self.pages.folds.view(run.id).awaits_worker else "saved"
        except RunConflict:
            raise RunConflict(_too_late(RunStatus.RUNNING)) from None
        if form.get("back") == "inbox":
            return url("inbox", done=done)
        return url("run", id=run.id, done="saved")  # that page says for itself what comes next

    def _fork(self, form: Form) -> str:
        """The form names the new run, so that sending it twice makes one fork."""
        origin, seq, name = form.get("id", ""), number(form, "seq"), form.get("name", "")
        message = form.get("text", "").strip() or None
        fork = self.pages.require_agent(origin).fork
        _start(partial(fork, origin, seq, message=message, run_id=name))
        return url("run", id=name, done="forked")


async def _submit(request: Request, act: Callable[[Form], str]) -> Response:
    async with request.form(max_files=0) as sent:
        form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
    return RedirectResponse(await run_in_threadpool(act, form), 303)


def _still_asks(pause: HumanPause, form: Form) -> bool:
    """Whether the question on the page still stands. The engine has the last word."""
    asked = {(each.call.id, each.kind) for each in pause.pending_tool_calls}
    stands = "call" not in form or (form["call"], form.get("kind")) in asked
    return stands and pause.id == form["pause"]


def _too_late(status: RunStatus) -> str:
    busy = status not in (RunStatus.PAUSED, RunStatus.COMPLETED, RunStatus.FAILED)
    advice = " If it still needs an answer, it will ask again." if busy else ""
    return f"Nothing was changed: this was already answered, or the run has moved on.{advice}"


def _start(drive: Callable[..., object]) -> None:
    """Drive a run in the background. Return at its first commit, or raise what prevented one."""
    committed = Event()
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def hear(_: object) -> None:
        if not committed.is_set():
            committed.set()
            outcome.put(None)

    def work() -> None:
        try:
            drive(on_event=hear)
        except Exception as error:
            if committed.is_set():
                log.warning("A run that the inspector drove has stopped: %s", describe(error))
            outcome.put(error)
        finally:
            outcome.put(None)

    Thread(target=work, name="turnwheel-inspector", daemon=False).start()
    if error := outcome.get():
        raise error
