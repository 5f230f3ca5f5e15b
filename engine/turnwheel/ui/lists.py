"""The pages about many runs."""

from __future__ import annotations

from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from turnwheel import InvalidValue, RunStatus
from turnwheel.ui.questions import for_a_person, waiting_ids
from turnwheel.ui.site import Site, number

RUNS_PER_PAGE = 50
PAUSES_PER_PAGE = 20
PAUSES_COUNTED = 1000

_FILTERS = ("status", "agent_id", "id_prefix", "parent_id", "forked_from")


class Lists:
    def __init__(self, site: Site) -> None:
        self.site = site

    def runs(self, request: Request) -> Response:
        query = {name: value.strip() for name, value in request.query_params.items()}
        filters: dict[str, Any] = {name: query[name] for name in _FILTERS if query.get(name)}
        if label := query.get("label"):
            name, _, value = map(str.strip, label.partition("="))
            if not (name and value):
                raise InvalidValue(f"Write a label as name=value, not {label!r:.80}.")
            filters["labels"] = {name: value}
        page = self.site.runs.list(limit=RUNS_PER_PAGE, cursor=query.get("cursor") or None, **filters)
        return self.site.show(request, "list", page=page, filtered=bool(filters), statuses=RunStatus)

    def inbox(self, request: Request) -> Response:
        """An open page names the runs that it has `shown`, and keeps them wherever they now rank."""
        runs, query = self.site.runs, request.query_params
        page = number(query, "page") or 1
        start, stop = (page - 1) * PAUSES_PER_PAGE, page * PAUSES_PER_PAGE
        most = max(stop, PAUSES_COUNTED)
        waiting = list(islice(waiting_ids(runs), most + 1))
        ids = dict.fromkeys([*query.getlist("shown"), *waiting[start:stop]])
        return self.site.show(
            request,
            "inbox",
            cards=[question for run_id in ids for question in for_a_person(runs, run_id)],
            total=min(len(waiting), most),
            has_more=len(waiting) > most,
            page=page,
            has_older=len(waiting) > stop,
        )
