"""The forms: an answer, the preview of an edit, and a fork."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Thread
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
    RunNotFound,
    ToolDecision,
    ToolOutput,
)
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import Wait
from turnwheel.records.secrets import describe
from turnwheel.runtime.reading import load
from turnwheel.ui.questions import Address, fate_of, open_waits
from turnwheel.ui.site import Site, number, url

log = logging.getLogger("turnwheel")
Form = dict[str, str]
SECONDS_TO_WAIT = 60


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


def _answers(form: Form, call_id: str) -> dict[str, Any]:
    """What a button passes to `answer` or `continue_run`.

    A sub-agent's review reaches its root as a call, to approve or to reject with a reply.
    """
    decision = partial(ToolDecision, call_id, by="inspector")
    match form.get("action"):
        case "approve":
            return {"approvals": [decision()]} if call_id else {"accept": True}
        case "edit":
            return {"approvals": [decision(input=_arguments(form))]}
        case "reject":
            return {"rejections": [decision(reason=form.get("text") or None)]}
        case "reply":
            text = _text(form)
            return {"rejections": [decision(reason=text)]} if call_id else {"human_input": text}
        case "output":
            return {"tool_outputs": [ToolOutput(call_id, _text(form))]}
    raise InvalidAnswer("An answer's action is approve, edit, reject, reply or output.")


def _open(site: Site, address: Address) -> tuple[RunState, Wait]:
    with suppress(RunNotFound):
        state = load(site.runs.store, address.run_id)
        if wait := open_waits(state, site.runs.host.clock()).get(address):
            return state, wait
    verdict = fate_of(site, address).verdict
    raise RunConflict(f"Your answer came too late, and changed nothing. {verdict}.")


def answer(site: Site, request: Request, form: Form) -> Response:
    address = Address.read(form.get("question", ""))
    answers = {**_answers(form, address.call_id), "pause_id": address.pause}
    deadline = time.monotonic() + SECONDS_TO_WAIT
    while time.monotonic() < deadline:
        state, _ = _open(site, address)
        try:
            if (agent := site.agent_for(state)) and not site.why_outdated():
                _start(partial(agent.continue_run, state.id, **answers))
            else:
                site.runs.answer(state.id, **answers)
        except RunConflict:  # Another owner holds the run, usually for a moment.
            time.sleep(0.2)
        except InvalidAnswer:
            _open(site, address)  # Someone else may have got in first.
            raise
        else:
            return site.show(request, "answered", fate=fate_of(site, address))
    raise RunConflict("Nothing was changed: the run is still busy. Answer again later.")


def preview(site: Site, request: Request, form: Form) -> Response:
    """What an edit would change."""
    _, wait = _open(site, Address.read(form.get("question", "")))
    before = wait.call.input if wait.call else None
    return site.show(request, "preview", before=before, after=_arguments(form))


def fork(site: Site, request: Request, form: Form) -> Response:
    """The form names the new run, so that sending it twice makes one fork."""
    origin, name = form.get("id", ""), form.get("name", "").strip()
    call, output = form.get("call"), form.get("output", "")
    if not name:
        raise InvalidValue("The new run's id is blank. Give the fork a name.")
    if output.strip() and not call:
        raise InvalidValue("Choose the call whose result this replaces.")
    if outdated := site.why_outdated():
        raise ConfigError(f"{outdated} Restart the inspector, or use `turnwheel fork`.")
    agent, seq = site.require_agent(origin), number(form, "seq")
    message = form.get("text", "").strip() or None
    outputs = [ToolOutput(call, output)] if call else []
    _start(partial(agent.fork, origin, seq, run_id=name, message=message, tool_outputs=outputs))
    return RedirectResponse(url("run", id=name), 303)


async def posted(action: Callable[..., Response], site: Site, request: Request) -> Response:
    """Read a form, and act on it in a thread."""
    async with request.form(max_files=0) as sent:
        form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
    return await run_in_threadpool(action, site, request, form)


def _start(drive: Callable[..., object]) -> None:
    """Drive a run in the background. Return at its first commit, or raise what prevented one."""
    began: Future[None] = Future()

    def hear(_: object = None) -> None:
        if not began.done():
            began.set_result(None)

    def work() -> None:
        try:
            drive(on_event=hear)
            hear()
        except BaseException as error:
            if began.done():
                log.warning("A run that the inspector drove has stopped: %s", describe(error))
            else:
                began.set_exception(error)

    Thread(target=work, name="turnwheel-inspector", daemon=False).start()
    began.result()
