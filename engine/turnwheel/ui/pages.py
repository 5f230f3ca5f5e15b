"""Everything that the inspector shows. Nothing here changes a run."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import msgspec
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
    RunRecord,
    Runs,
    RunStatus,
    StoreError,
)
from turnwheel.core.snapshots import converter
from turnwheel.runtime.clock import now_ms
from turnwheel.ui import display, drawings
from turnwheel.ui.folds import Folds

RUNS_PER_PAGE = 50
PAUSES_PER_PAGE = 20
ROWS_PER_PAGE = 30  # messages or intervals
RELATIVES_SHOWN = 5
CHARACTERS_SHOWN = 3000  # of a message or a snapshot, but never of a question

_FILTERS = ("status", "agent_id", "id_prefix", "parent_id", "forked_from")
_TABS = {"conversation": "Conversation", "timeline": "Timeline", "request": "Model request"}
_HTTP_STATUS: dict[type, int] = {RunNotFound: 404, RunConflict: 409, StoreError: 503}


def url(path: str, query: Mapping[str, object] | None = None, /, **changed: object) -> str:
    """A relative URL. Ids go in the query, because they may hold slashes and dots."""
    pairs = {k: v for k, v in {**(query or {}), **changed}.items() if v not in (None, "")}
    return f"{path}?{urlencode(pairs)}" if pairs else path


def number(fields: Mapping[str, str], name: str) -> int | None:
    text = fields.get(name)
    if text and not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidValue(f"{name} must be a whole number from 0 up, not {text!r:.40}.")
    return int(text) if text else None


def _rows(total: int, end: int | None) -> range:
    """The page that stops before row `end`, by default the last page."""
    stop = total if end is None else min(max(end, ROWS_PER_PAGE), total)
    return range(max(stop - ROWS_PER_PAGE, 0), stop)


_TEMPLATES = Environment(
    loader=PackageLoader("turnwheel.ui"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update({function.__name__: function for function in display.FILTERS})
_TEMPLATES.globals.update(url=url, rows_of=_rows, now=now_ms, drawings=drawings, tabs=_TABS)


class Pages:
    def __init__(self, runs: Runs, agent: Agent[Any] | None, read_only: bool) -> None:
        self.runs, self.agent, self.read_only = runs, agent, read_only
        self.folds = Folds(runs.store)

    def agent_for(self, run: RunRecord) -> Agent[Any] | None:
        """The agent, if it can drive this run."""
        ours = self.agent and self.agent.definition.id == run.agent_id and not run.parent_id
        return self.agent if ours else None

    def require_agent(self, run_id: str) -> Agent[Any]:
        run = self.folds.view(run_id).result.run
        if agent := self.agent_for(run):
            return agent
        raise InvalidValue(f"This needs a root run, and --agent with the agent {run.agent_id!r}.")

    def list(self, request: Request) -> Response:
        query = request.query_params
        filters: dict[str, Any] = {name: query[name] for name in _FILTERS if query.get(name)}
        if label := query.get("label"):
            name, _, value = label.partition("=")
            if not (name and value):
                raise InvalidValue(f"Write a label as name=value, not {label!r:.80}.")
            filters["labels"] = {name: value}
        page = self.runs.list(limit=RUNS_PER_PAGE, cursor=query.get("cursor") or None, **filters)
        return self._show(request, "list", page=page, filtered=bool(filters), statuses=RunStatus)

    def inbox(self, request: Request) -> Response:
        cursor, waiting = request.query_params.get("cursor") or None, []
        while True:  # a page may hold only sub-agents, whose questions their roots ask
            page = self.runs.list(status="paused", limit=PAUSES_PER_PAGE, cursor=cursor)
            for run_id in (run.id for run in page if run.parent_id is None):
                with suppress(RunNotFound):  # the list may lag
                    waiting.append(self.folds.view(run_id).result)
            if not (cursor := page.cursor) or waiting:
                return self._show(request, "inbox", waiting=waiting, cursor=cursor)

    def run(self, request: Request) -> Response:
        query = request.query_params
        run_id, seq = query.get("id", ""), number(query, "seq")
        latest = self.folds.view(run_id)
        return self._show(
            request,
            "run",
            latest=latest,
            view=latest if seq in (None, latest.result.seq) else self.folds.view(run_id, seq),
            tab=query["tab"] if query.get("tab") in _TABS else "conversation",
            end=number(query, "end"),
            limit=None if "whole" in query else CHARACTERS_SHOWN,
            children=self.runs.list(parent_id=run_id, limit=RELATIVES_SHOWN),
            forks=self.runs.list(forked_from=run_id, limit=RELATIVES_SHOWN),
            has_agent=self.agent_for(latest.result.run) is not None,
            fork_name=f"fork_{secrets.token_hex(6)}",
        )

    def replay(self, request: Request) -> Response:
        run_id = request.query_params.get("id", "")
        return self._show(request, "replay", report=self.require_agent(run_id).replay(run_id))

    def request(self, request: Request) -> Response:
        query = request.query_params
        asked = self.runs.request(query.get("id", ""), seq=number(query, "seq"))
        data = msgspec.json.encode(converter.unstructure(asked))
        return Response(msgspec.json.format(data), media_type="application/json")

    def export(self, request: Request) -> Response:
        run_id = request.query_params.get("id", "")
        name = re.sub("[^A-Za-z0-9_-]", "_", run_id)
        headers = {"Content-Disposition": f'attachment; filename="{name}.json"'}
        return Response(self.runs.export(run_id), headers=headers, media_type="application/json")

    def error(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, AgentError | HTTPException)
        if isinstance(error, AgentError):
            status, message = _HTTP_STATUS.get(type(error), 400), error.message
        else:
            status, message = error.status_code, error.detail
        return self._show(request, "error", status, message=message, missing=status == 404)

    def _show(self, request: Request, name: str, status: int = 200, **values: object) -> Response:
        query = dict(request.query_params)
        query.pop("token", None)
        done = query.pop("done", None)
        template = _TEMPLATES.get_template(f"{name}.html")
        html = template.render(values, name=name, query=query, done=done, read_only=self.read_only)
        return HTMLResponse(html, status)
