"""The two forms that change a store: an answer and a fork."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from turnwheel import (
    ConfigError,
    InvalidAnswer,
    InvalidValue,
    RunConflict,
    RunStatus,
    ToolDecision,
    ToolOutput,
)
from turnwheel.records.secrets import describe
from turnwheel.runtime.reading import load
from turnwheel.ui.questions import questions_of
from turnwheel.ui.site import Site, number, url

log = logging.getLogger("turnwheel")
Form = dict[str, str]
SECONDS_TO_WAIT = 60
_TOO_LATE = "Nothing was changed: this was already answered, its time passed, or the run moved on."


def _decision(form: Form, **fields: Any) -> list[ToolDecision]:
    return [ToolDecision(form.get("call", ""), by="inspector", **fields)]


def _text(form: Form) -> str:
    if not form.get("text", "").strip():
        raise InvalidAnswer("The answer is blank. Nothing was changed.")
    return form["text"]


def _arguments(form: Form) -> dict[str, Any]:
    data = _text(form).encode()
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        # The parser counts bytes, and a person counts lines.
        cause, _, byte = str(error).removesuffix(")").partition(" (byte ")
        line = data[: int(byte) + 1 if byte else None].rstrip().count(b"\n") + 1
        where = "" if isinstance(error, msgspec.ValidationError) else f", at line {line}"
        raise InvalidAnswer(f"The arguments must be a JSON object. {cause}{where}.") from None


def _approve(form: Form) -> dict[str, Any]:
    return {"approvals": _decision(form)}


def _edit(form: Form) -> dict[str, Any]:
    return {"approvals": _decision(form, input=_arguments(form))}


def _reject(form: Form) -> dict[str, Any]:
    return {"rejections": _decision(form, reason=form.get("text") or None)}


def _supply(form: Form) -> dict[str, Any]:
    return {"tool_outputs": [ToolOutput(form.get("call", ""), _text(form))]}


def _accept(form: Form) -> dict[str, Any]:
    """A sub-agent's review reaches its root as a call, to approve or to reject with a reply."""
    return _approve(form) if form.get("call") else {"accept": True}


def _reply(form: Form) -> dict[str, Any]:
    text = _text(form)
    return _reject(form) if form.get("call") else {"human_input": text}


# For each button: what it passes to `answer` or `continue_run`, and what its card then says.
_ANSWERS = {
    "approve": (_approve, "Approved"),
    "edit": (_edit, "Approved as edited"),
    "reject": (_reject, "Rejected"),
    "output": (_supply, "Output sent"),
    "accept": (_accept, "Accepted"),
    "reply": (_reply, "Reply sent"),
}


class Actions:
    def __init__(self, site: Site) -> None:
        self.site, self.runs = site, site.runs
        self._sources = Sources(site.target) if site.target else None

    def _why_outdated(self) -> str | None:
        """A replay checks today's files, so no run may be driven with yesterday's."""
        file = self._sources.edited() if self._sources else None
        return file and f"{file} has changed since the inspector loaded it."

    async def answer(self, request: Request) -> Response:
        form = await _form(request)
        if form.get("action") not in _ANSWERS or not form.get("pause"):
            raise InvalidAnswer(f"An answer needs its pause and one of: {', '.join(_ANSWERS)}.")
        read, outcome = _ANSWERS[form["action"]]
        answers = {**read(form), "pause_id": form["pause"]}
        # A run takes no answer while another of its calls is running, so wait for that to end.
        deadline = monotonic() + SECONDS_TO_WAIT
        while not (sequel := await run_in_threadpool(self._try_answer, form, answers)):
            if monotonic() > deadline:
                raise RunConflict("Nothing was changed: the run is still busy. Answer again later.")
            await asyncio.sleep(0.2)
        return self.site.show(request, "answered", outcome=outcome, sequel=sequel, id=form["id"])

    async def fork(self, request: Request) -> Response:
        return RedirectResponse(await run_in_threadpool(self._fork, await _form(request)), 303)

    def _try_answer(self, form: Form, answers: dict[str, Any]) -> str | None:
        """Save the answer and say what comes next, or return `None` if the run is busy."""
        state = load(self.runs.store, form.get("id", ""))
        questions = questions_of(state, self.runs.host.clock())
        asked = {(each.call_id, each.wait.kind.name) for each in questions}
        if state.pause_id != form["pause"] or (form.get("call", ""), form.get("kind")) not in asked:
            raise RunConflict(_TOO_LATE)
        if state.status is not RunStatus.PAUSED:
            return None
        agent = self.site.agent_for(state)
        outdated = self._why_outdated() if agent else None
        try:
            if agent and not outdated:
                _start(partial(agent.continue_run, state.id, **answers))
                return "The run carries on."
            self.runs.answer(state.id, **answers)
        except RunConflict:
            return None
        if not load(self.runs.store, state.id).has_work:
            return "The answer is saved."
        if outdated:
            return f"{outdated} The run is left for a worker, or `turnwheel recover`."
        return "The run is ready for a worker."

    def _fork(self, form: Form) -> str:
        """The form names the new run, so that sending it twice makes one fork."""
        origin, name = form.get("id", ""), form.get("name", "").strip()
        call, output = form.get("call"), form.get("output", "")
        if not name:
            raise InvalidValue("The new run's id is blank. Give the fork a name.")
        if output.strip() and not call:
            raise InvalidValue("Choose the call whose result this replaces.")
        if outdated := self._why_outdated():
            raise ConfigError(f"{outdated} Restart the inspector, or use `turnwheel fork`.")
        fork = partial(
            self.site.require_agent(origin).fork,
            origin,
            number(form, "seq"),
            run_id=name,
            message=form.get("text", "").strip() or None,
            tool_outputs=[ToolOutput(call, output)] if call else [],
        )
        _start(fork)
        return url("run", id=name)


async def _form(request: Request) -> Form:
    async with request.form(max_files=0) as sent:
        return {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}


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


class Sources:
    """The agent's file, if it has one, and the file of each module, as they were at the start."""

    def __init__(self, target: str) -> None:
        # A plain getattr would make a lazy module load.
        found = [getattr_static(module, "__file__", None) for module in [*sys.modules.values()]]
        files = [os.path.abspath(file) for file in (target, *found) if isinstance(file, str)]
        self._times = {file: _changed_at(file) for file in files}

    def edited(self) -> str | None:
        """The name of a file that has changed since."""
        changed = (file for file, at in self._times.items() if _changed_at(file) != at)
        return next(map(os.path.basename, changed), None)


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
