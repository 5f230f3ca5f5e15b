"""What every page shares: the store, the agent, URLs and templates."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from attrs import frozen
from jinja2 import Environment, PackageLoader, StrictUndefined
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
    Store,
    StoreError,
)
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load
from turnwheel.ui import diagram, display

CHARACTERS_SHOWN = 3000  # This applies to a message or a snapshot, but never to what is approved.
_HTTP_STATUS: dict[type, int] = {RunNotFound: 404, RunConflict: 409, StoreError: 503}
_NOT_FOR_LINKS = ("token", "keep", "shown")


def url(path: str, query: Mapping[str, object] | None = None, /, **changed: object) -> str:
    """A relative URL. Ids go in the query, because they may hold slashes and dots."""
    pairs = {k: v for k, v in {**(query or {}), **changed}.items() if v not in (None, "")}
    return f"{path}?{urlencode(pairs)}" if pairs else path


def number(fields: Mapping[str, str], name: str) -> int | None:
    text = fields.get(name)
    if text and not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidValue(f"{name} must be a whole number from 0 up, not {text!r:.40}.")
    return int(text) if text else None


_TEMPLATES = Environment(
    loader=PackageLoader("turnwheel.ui"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(display.FILTERS)
_TEMPLATES.globals.update(url=url, diagram=diagram, limit=CHARACTERS_SHOWN)


@frozen
class Site:
    runs: Runs
    agent: Agent[Any] | None
    read_only: bool
    target: str | None
    originals: Runs | None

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
        origin = state.origin
        ours = self.agent and self.agent.definition.id == origin.agent_id and not origin.parent_id
        return self.agent if ours else None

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
        headers = {"ETag": f'"{display.digest(html)}"'}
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
