"""What every page shares: the store, the agent, URLs, templates, and text that hides nothing."""

from __future__ import annotations

import cmath
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from html import escape
from inspect import getattr_static
from math import inf
from typing import Any
from urllib.parse import urlencode

import msgspec
from attrs import frozen
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from turnwheel import (
    Agent,
    AgentError,
    InvalidValue,
    RunConflict,
    RunNotFound,
    Runs,
    RunStatus,
    Store,
    StoreError,
)
from turnwheel.history.text import word_diff
from turnwheel.kernel.codec import converter
from turnwheel.kernel.machine import RUN_TABLE
from turnwheel.kernel.state import RunState
from turnwheel.records import wording
from turnwheel.records.values import to_json
from turnwheel.records.wording import reveal
from turnwheel.runtime.process import now_ms
from turnwheel.runtime.reading import load

CHARACTERS_SHOWN = 3000  # This applies to a message or a snapshot, but never to what is approved.
_HTTP_STATUS: dict[type, int] = {RunNotFound: 404, RunConflict: 409, StoreError: 503}
_NOT_FOR_LINKS = ("token", "keep", "shown", "call", "words")


def url(path: str, query: Mapping[str, object] | None = None, /, **changed: object) -> str:
    """A relative URL. Ids go in the query, because they may hold slashes and dots."""
    pairs = {k: v for k, v in {**(query or {}), **changed}.items() if v not in (None, "")}
    return f"{path}?{urlencode(pairs)}" if pairs else path


def number(fields: Mapping[str, str], name: str) -> int | None:
    text = fields.get(name)
    if text and not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidValue(f"{name} must be a whole number from 0 up, not {text!r:.40}.")
    return int(text) if text else None


_FOREIGN = re.compile(r"[^\n -~]+(?: +[^\n -~]+)*")
_PIECE = re.compile(r".{1,5000}(?:\n|\Z)|[ -~]{5000,}\n?|.{1,5000}", re.DOTALL)
_MARKED = "<mark>{}</mark>"
_WRAPPERS = {"same": "{}", "removed": "<del>{}</del>", "added": "<ins>{}</ins>"}
_CONTEXT = 200  # This many characters are shown on each side of a difference.


def pretty(value: Any) -> str:
    return json.dumps(converter.unstructure(value), indent=2, ensure_ascii=False)


def prose(text: str) -> Markup:
    """Text, with control and invisible characters spelled out."""
    return Markup(reveal(escape(text), _MARKED, keep=f"\n\r\t{wording.PART_OF_PROSE}"))


def source(value: Any) -> str:
    """JSON that reads back as `value`, with every invisible character as an escape."""
    return reveal(pretty(value), keep="\n")


def exact(text: str) -> Markup:
    """JSON text as HTML. What is not ASCII is set apart, so it can neither pose nor reorder."""
    html = _FOREIGN.sub(r"<bdi>\g<0></bdi>", escape(text))
    return Markup(reveal(html, _MARKED, keep="\n"))


def pieces(text: str) -> list[str]:
    """Long text in parts that a browser lays out one at a time. Most end where a line does.

    In one part, a megabyte that mixes directions or marks would freeze the tab for a minute.
    """
    return _PIECE.findall(text)


def changed(before: str, after: str, side: str, as_json: bool, most: float = inf) -> Markup:
    """One of two texts, with the words marked that were `removed` from it, or `added` to it.

    What is the same in both is shortened, and it stops after about `most` characters.
    """
    show, html, length = exact if as_json else prose, [], 0
    for kind, text in word_diff(before, after):
        if length > most:
            html.append(Markup("<i>… The rest is on the run's page.</i>"))
            break
        if kind == "same" and len(text) > 3 * _CONTEXT:
            skipped = Markup(f"<i>… {len(text) - 2 * _CONTEXT:,} characters are the same …</i>")
            html += [show(text[:_CONTEXT]), skipped, show(text[-_CONTEXT:])]
            length += 2 * _CONTEXT
        elif kind in ("same", side):
            shown = show(text if len(text) <= most else f"{text[: int(most)]}…")
            html.append(Markup(_WRAPPERS[kind]).format(shown))
            length += len(text)
    return Markup().join(html)


def digest(*values: object) -> str:
    """A short name for some content, by which a page can tell that it has not changed."""
    return sha256(repr(values).encode()).hexdigest()[:16]


def readable(result: str, only_error: bool = False) -> str:
    """A tool's result with its JSON indented. An error that is only a message is that message."""
    try:
        value = to_json(msgspec.json.decode(result), "A result")  # This bounds the nesting.
    except (msgspec.DecodeError, RecursionError, InvalidValue):
        return result
    error = value.get("error") if isinstance(value, dict) else None
    if isinstance(error, str) and (only_error or len(value) == 1):
        return error
    return msgspec.json.format(result)


def age(at_ms: int) -> str:
    """Whole units, so that a page which shows an age seldom changes."""
    minutes = (now_ms() - at_ms) // 60_000
    for unit, size in (("d", 1440), ("h", 60), ("min", 1)):
        if minutes >= size:
            return f"{minutes // size} {unit} ago"
    return "just now"


_FILTERS: dict[str, Callable[..., object]] = {
    **{
        f.__name__: f
        for f in (prose, source, exact, pretty, readable, digest, age, pieces, changed)
    },
    **{f.__name__: f for f in (wording.brief, wording.count, wording.duration, wording.percent)},
    "moment": partial(wording.moment, utc=True),
    "dollars": partial(wording.dollars, unknown="–"),
    "number": "{:,}".format,
    "words": lambda name: name.replace("_", " "),
}

# The geometry of the state diagram, which a template turns into SVG.
_RADIUS = complex(130, 108)
_CLEARANCE = complex(58, 17)  # This is half a state's box, plus a margin.


def _place(index: int) -> complex:
    turn = cmath.rect(1, cmath.tau * (index / len(RunStatus) - 1 / 4))
    return complex(round(turn.real * _RADIUS.real), round(turn.imag * _RADIUS.imag))


def _path(start: complex, end: complex) -> str:
    """From the edge of one box to another's, keeping right so that opposite arrows pass."""
    way = (end - start) / abs(end - start)
    inset = way / max(abs(way.real) / _CLEARANCE.real, abs(way.imag) / _CLEARANCE.imag)
    a, b = start + inset + way * 4j, end - inset + way * 4j
    return f"M{a.real:.0f} {a.imag:.0f}L{b.real:.0f} {b.imag:.0f}"


_STATES = {status: _place(index) for index, status in enumerate(RunStatus)}
_ARROWS = [
    (a, b, triggers, _path(_STATES[a], _STATES[b]))
    for (a, b), triggers in RUN_TABLE.edges().items()
]

_TEMPLATES = Environment(
    loader=PackageLoader("turnwheel.ui"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(_FILTERS)
_TEMPLATES.globals.update(url=url, states=_STATES, arrows=_ARROWS, limit=CHARACTERS_SHOWN)


def source_times(target: str) -> dict[str, int | None]:
    """When the agent's file, if it has one, and the file of each loaded module last changed."""
    # A plain getattr would make a lazy module load.
    found = [getattr_static(module, "__file__", None) for module in [*sys.modules.values()]]
    files = [os.path.abspath(file) for file in (target, *found) if isinstance(file, str)]
    return {file: _changed_at(file) for file in files}


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


@frozen
class Site:
    runs: Runs
    agent: Agent[Any] | None
    read_only: bool
    target: str | None
    originals: Runs | None
    sources: dict[str, int | None]

    def why_outdated(self) -> str | None:
        """A replay checks today's files, so no run may be driven with yesterday's."""
        file = next((file for file, at in self.sources.items() if _changed_at(file) != at), None)
        return file and f"{os.path.basename(file)} has changed since the inspector loaded it."

    def is_unattended(self, root_id: str) -> bool:
        """Whether a run has work and no live lease: it is queued, or its process has died."""
        return any(run.id == root_id for run in self.runs.scan(due=True, id_prefix=root_id))

    def store_with(self, run_id: str) -> Store:
        """Reruns have a store of their own, so a run to compare with may be in another."""
        try:
            load(self.runs.store, run_id, 0)
        except RunNotFound as error:
            if self.originals:
                return self.originals.store
            advice = "If it is the original of a rerun, name its store with --originals."
            raise RunNotFound(f"{error.message} {advice}") from None
        return self.runs.store

    def agent_for(self, state: RunState) -> Agent[Any] | None:
        """The agent, if it can drive this run."""
        is_ours = self.agent and self.agent.definition.id == state.origin.agent_id
        return self.agent if is_ours and not state.origin.is_sub_agent else None

    def require_agent(self, run_id: str) -> Agent[Any]:
        state = load(self.runs.store, run_id)
        if agent := self.agent_for(state):
            return agent
        agent_id = state.origin.agent_id
        raise InvalidValue(f"This needs a root run, and --agent with the agent {agent_id!r}.")

    def show(self, request: Request, name: str, status: int = 200, /, **values: object) -> Response:
        """Draw a page. A browser that has it already gets no body."""
        query = {k: v for k, v in request.query_params.items() if k not in _NOT_FOR_LINKS}
        template = _TEMPLATES.get_template(f"{name}.html")
        html = template.render(values, name=name, query=query, read_only=self.read_only)
        headers = {"ETag": f'"{digest(html)}"'}
        if status == 200 and request.headers.get("if-none-match") == headers["ETag"]:
            return Response(None, 304, headers)
        return HTMLResponse(html, status, headers)

    def error(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, AgentError | HTTPException)
        if isinstance(error, AgentError):
            status, message = _HTTP_STATUS.get(type(error), 400), error.message
        else:
            status, message = error.status_code, error.detail
        return self.show(request, "error", status, message=message, missing=status == 404)
