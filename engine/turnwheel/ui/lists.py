"""The pages about many runs."""

from __future__ import annotations

from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from turnwheel import InvalidValue, RunStatus
from turnwheel.ui.looking_back import first_message
from turnwheel.ui.overview import gather
from turnwheel.ui.questions import Waiting, for_a_person
from turnwheel.ui.site import Site, number

RUNS_PER_PAGE = 50
PAUSES_PER_PAGE = 20
PAUSES_COUNTED = 1000
DAY_CHOICES = (7, 30, 90)

_INDEX_FILTERS = ("status", "agent_id", "id_prefix", "parent_id", "forked_from", "since")
# These may have to look at every run, so their results are not asked for again each second.
_SEARCH_FILTERS = ("text", "tool", "errored", "until")


def _filters(request: Request) -> dict[str, Any]:
    query = {name: value.strip() for name, value in request.query_params.items()}
    names = (*_INDEX_FILTERS, *_SEARCH_FILTERS)
    filters: dict[str, Any] = {name: query[name] for name in names if query.get(name)}
    if "errored" in filters:
        filters["errored"] = filters["errored"] != "0"
    if label := query.get("label"):
        name, _, value = map(str.strip, label.partition("="))
        if not (name and value):
            raise InvalidValue(f"Write a label as name=value, not {label!r:.80}.")
        filters["labels"] = {name: value}
    return filters


class Lists:
    def __init__(self, site: Site) -> None:
        self.site, self.waiting = site, Waiting(site.runs)

    def runs(self, request: Request) -> Response:
        runs, filters = self.site.runs, _filters(request)
        page = number(request.query_params, "page") or 1
        stop = page * RUNS_PER_PAGE
        found = list(islice(runs.search(**filters), stop - RUNS_PER_PAGE, stop + 1))
        return self.site.show(
            request,
            "list",
            rows=[(run, first_message(runs.store, run.id)) for run in found[:RUNS_PER_PAGE]],
            page=page,
            has_older=len(found) > RUNS_PER_PAGE,
            is_filtered=bool(filters),
            is_live=filters.keys().isdisjoint(_SEARCH_FILTERS),
            statuses=RunStatus,
        )

    def overview(self, request: Request) -> Response:
        day_count = number(request.query_params, "days") or 30
        if day_count not in DAY_CHOICES:
            raise InvalidValue(f"days must be one of {DAY_CHOICES}, not {day_count}.")
        agent_id = _filters(request).get("agent_id")
        days, tools = gather(self.site.runs, day_count, agent_id)
        return self.site.show(
            request,
            "overview",
            days=days,
            tools=tools,
            agent_id=agent_id,
            day_count=day_count,
            choices=DAY_CHOICES,
            statuses=list(reversed(RunStatus)),
        )

    def inbox(self, request: Request) -> Response:
        """An open page names the runs that it has `shown`, which stay wherever they now rank."""
        runs, query = self.site.runs, request.query_params
        page = number(query, "page") or 1
        start, stop = (page - 1) * PAUSES_PER_PAGE, page * PAUSES_PER_PAGE
        most = max(stop, PAUSES_COUNTED)
        waiting = self.waiting.ids(most + 1)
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
