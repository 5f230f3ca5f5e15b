"""The forms: an answer, the preview of an edit, and a fork."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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


class Actions:
    def __init__(self, site: Site) -> None:
        self.site, self.runs = site, site.runs

    async def answer(self, request: Request) -> Response:
        form = await _form(request)
        address = Address.read(form.get("question", ""))
        answers = {**_answers(form, address.call_id), "pause_id": address.pause}
        # Another owner may hold the run for a moment.
        deadline = monotonic() + SECONDS_TO_WAIT
        while not await run_in_threadpool(self._try_answer, address, answers):
            if monotonic() > deadline:
                raise RunConflict("Nothing was changed: the run is still busy. Answer again later.")
            await asyncio.sleep(0.2)
        fate = await run_in_threadpool(fate_of, self.site, address)
        return self.site.show(request, "answered", fate=fate)

    async def preview(self, request: Request) -> Response:
        """What an edit would change."""
        form = await _form(request)
        _, wait = await run_in_threadpool(self._open, Address.read(form.get("question", "")))
        values = {"before": wait.call and wait.call.input, "after": _arguments(form)}
        return await run_in_threadpool(self.site.show, request, "preview", **values)

    async def fork(self, request: Request) -> Response:
        return RedirectResponse(await run_in_threadpool(self._fork, await _form(request)), 303)

    def _open(self, address: Address) -> tuple[RunState, Wait]:
        with suppress(RunNotFound):
            state = load(self.runs.store, address.run_id)
            if wait := open_waits(state, self.runs.host.clock()).get(address):
                return state, wait
        fate = fate_of(self.site, address)
        raise RunConflict(f"Your answer came too late, and changed nothing. {fate.verdict}.")

    def _try_answer(self, address: Address, answers: dict[str, Any]) -> bool:
        """Save the answer, unless the run is busy."""
        state, _ = self._open(address)
        agent = self.site.agent_for(state)
        try:
            if agent and not self.site.why_outdated():
                _start(partial(agent.continue_run, state.id, **answers))
            else:
                self.runs.answer(state.id, **answers)
        except RunConflict:
            return False
        except InvalidAnswer:
            self._open(address)  # Someone else may have got in first.
            raise
        return True

    def _fork(self, form: Form) -> str:
        """The form names the new run, so that sending it twice makes one fork."""
        origin, name = form.get("id", ""), form.get("name", "").strip()
        call, output = form.get("call"), form.get("output", "")
        if not name:
            raise InvalidValue("The new run's id is blank. Give the fork a name.")
        if output.strip() and not call:
            raise InvalidValue("Choose the call whose result this replaces.")
        if outdated := self.site.why_outdated():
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
