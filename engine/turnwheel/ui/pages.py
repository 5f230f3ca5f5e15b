"""The pages that only read: about many runs, one run, or two."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from base64 import b64decode
from datetime import date, timedelta
from itertools import groupby, islice
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from turnwheel import (
    ConfigError,
    InvalidValue,
    Message,
    Question,
    RunNotFound,
    RunStatus,
)
from turnwheel.history.search import Found, Tally, find
from turnwheel.history.story import transitions
from turnwheel.kernel.codec import converter
from turnwheel.kernel.results import record_of, waits_of
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load, on_store
from turnwheel.ui.excerpts import (
    ROWS_PER_PAGE,
    SNAPSHOTS_PER_PAGE,
    Excerpt,
    annotated,
    bars,
    latest_request,
    looking_back,
    messages_in,
    opening_of,
    page_of,
    row_of,
)
from turnwheel.ui.questions import Address, cards_and_fates, is_mid_step, open_waits
from turnwheel.ui.site import Site, digest, number

RUNS_PER_PAGE = 50
QUESTIONS_PER_PAGE = 20
QUESTIONS_COUNTED = 200
DAY_CHOICES = (7, 30, 90)
RELATIVES_SHOWN = 8
SECONDS_FOR_A_REPLAY = 300
_TABS = {"conversation": "Conversation", "timeline": "Timeline", "request": "Model request"}
_REPORT = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)

_INDEX_FILTERS = ("status", "agent_id", "id_prefix", "parent_id", "forked_from", "since", "cursor")
# These may have to look at every run, so their results are not asked for again each second.
_SEARCH_FILTERS = ("text", "tool", "errored", "until")
_UNDER_WAY = (RunStatus.AWAITING_MODEL, RunStatus.AWAITING_TOOLS)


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


def _shown(request: Request) -> list[Address]:
    """An open page names the questions that it shows, to be told what has become of each."""
    return [*map(Address.read, request.query_params.getlist("shown"))]


def run_list(site: Site, request: Request) -> Response:
    found, problem, is_search = list[Found](), None, True
    try:
        filters, only_roots = _filters(request), request.query_params.get("roots")
        is_search = not filters.keys().isdisjoint(_SEARCH_FILTERS)
        every = find(site.runs.host, filters, with_digests=is_search)
        matching = (each for each in every if not (only_roots and each.run.parent_id))
        found = list(islice(matching, RUNS_PER_PAGE + 1))
    except (ConfigError, InvalidValue) as error:  # The form stays, to be corrected.
        problem = error.message
    rows = found[:RUNS_PER_PAGE]
    under_way = (each.run for each in rows if each.run.status in _UNDER_WAY)
    return site.show(
        request,
        "list",
        400 if problem else 200,
        rows=[(each, opening_of(site.runs.store, each.run)) for each in rows],
        abandoned={run.id for run in under_way if site.is_unattended(run.id)},
        next_cursor=rows[-1].cursor if len(found) > len(rows) else None,
        problem=problem,
        is_live=not (is_search or problem),
        statuses=RunStatus,
    )


def overview(site: Site, request: Request) -> Response:
    day_count = number(request.query_params, "days") or 30
    if day_count not in DAY_CHOICES:
        raise InvalidValue(f"days must be one of {DAY_CHOICES}, not {day_count}.")
    agent_id = _filters(request).get("agent_id")
    today = date.fromtimestamp(site.runs.host.clock() / 1000)
    dates = [today - timedelta(back) for back in reversed(range(day_count))]
    by_day, by_tool = Tally("day"), Tally("tool")
    for each in site.runs.digests(since=dates[0], until=today, agent_id=agent_id):
        by_day.add(each)
        by_tool.add(each)
    rows = {row.key: row for row in by_day.rows()}
    while len(dates) > DAY_CHOICES[0] and str(dates[0]) not in rows:
        del dates[0]
    return site.show(
        request,
        "overview",
        dates=dates,
        days=[(at, rows[str(day)]) for at, day in enumerate(dates) if str(day) in rows],
        tools=by_tool.rows(),
        agent_id=agent_id,
        day_count=day_count,
        choices=DAY_CHOICES,
        statuses=list(reversed(RunStatus)),
    )


def inbox(site: Site, request: Request) -> Response:
    """A page begins after a place in the order of asking, so none is skipped or repeated."""
    runs, cursor = site.runs, request.query_params.get("cursor", "")

    def place(question: Question) -> str:
        return f"{question.asked_at_ms:015}-{question.run_id}"

    moments = groupby(runs.questions(), lambda each: each.asked_at_ms)
    ordered = (each for _, together in moments for each in sorted(together, key=place))
    later = list(islice((q for q in ordered if place(q) > cursor), QUESTIONS_COUNTED + 1))
    # What one pause asks stays on one page.
    last = max(map(place, later[:QUESTIONS_PER_PAGE]), default="")
    page = [Address.of(each) for each in later if place(each) <= last]
    return site.show(
        request,
        "inbox",
        **cards_and_fates(site, [*_shown(request), *page]),
        total=min(len(later), QUESTIONS_COUNTED),
        has_more=len(later) > QUESTIONS_COUNTED,
        next_cursor=last if len(later) > len(page) else None,
    )


def run(site: Site, request: Request) -> Response:
    query, store = request.query_params, site.runs.store
    latest, seq = load(store, query.get("id", "")), number(query, "seq")
    state = latest if seq in (None, latest.seq) else load(store, latest.id, seq)
    tab = query["tab"] if query.get("tab") in _TABS else "conversation"
    start = max(state.seq - 1, 0)
    snapshots = on_store(store.read, state.id, start, state.seq + 1)
    *before, change = transitions(state.id, snapshots, start)
    is_unattended = latest.has_work and _is_unattended(site, latest)
    now_ms, is_abandoned = site.runs.host.clock(), is_unattended and is_mid_step(latest)
    # No time passes in an earlier snapshot, or for work that nobody does.
    until_ms = now_ms if state is latest and not is_abandoned else state.updated_at_ms
    asks_a_model = not (latest.origin.is_program or latest.origin.background)
    children = site.runs.list(parent_id=latest.id, limit=RELATIVES_SHOWN)
    forks = site.runs.list(forked_from=latest.id, limit=RELATIVES_SHOWN)
    return site.show(
        request,
        "run",
        run=record_of(latest),
        latest=latest,
        state=state,
        change=change,
        status_before=before[0].status if before else None,
        **cards_and_fates(site, [*_shown(request), *open_waits(latest, now_ms)]),
        is_unattended=is_unattended,
        is_abandoned=is_abandoned,
        failure=next(looking_back(store, latest)).failure if latest.stop else None,
        waits=waits_of(latest),
        tabs={key: label for key, label in _TABS.items() if key != "request" or asks_a_model},
        asks_a_model=asks_a_model,
        tab=tab,
        children=children,
        openings={child.id: opening_of(store, child) for child in children},
        forks=forks,
        has_agent=site.agent_for(latest) is not None,
        fork_name="fork_" + digest(latest.origin.nonce, [fork.id for fork in forks])[:12],
        **_pane(site, tab, state, latest, query, until_ms),
    )


def _is_unattended(site: Site, state: RunState) -> bool:
    """A sub-agent is driven by whoever drives its root."""
    root = state
    while root.origin.is_sub_agent:
        root = load(site.runs.store, root.origin.parent_id or "", 0)
    return site.is_unattended(root.id)


def _pane(
    site: Site, tab: str, state: RunState, latest: RunState, query: QueryParams, now_ms: int
) -> Any:
    """What a tab shows. Each has a `page` of messages, whose calls a fork can replace."""
    end, keep = number(query, "end"), number(query, "keep")
    messages = state.conversation.messages
    if tab == "conversation":
        waiting = state.conversation.waiting
        call_id, words = query.get("call"), query.get("words")
        queued = Excerpt(state, "waiting", waiting, range(len(waiting)))
        queued.found = row_of(waiting, call_id, words)
        found = None if queued.found else row_of(messages, call_id, words)
        rows = page_of(len(messages), found.row + 1 if found and end is None else end, keep)
        page = annotated(site.runs.store, state, latest, rows)
        page.found = found
        return {"page": page, "queued": queued}
    if tab == "request" and (asked := latest_request(site.runs.store, state)):
        rows = page_of(len(asked.messages), end, keep)
        return {"asked": asked, "page": Excerpt(state, "request", asked.messages, rows)}
    pane: dict[str, Any] = {"asked": None}
    if tab == "timeline":
        pane["seqs"] = page_of(state.seq + 1, end, size=SNAPSHOTS_PER_PAGE)
        pane["bars"] = bars(site.runs.store, state, pane["seqs"], now_ms)
    return pane | {"page": Excerpt(state, tab, messages, page_of(len(messages), None))}


def compare(site: Site, request: Request) -> Response:
    query = request.query_params
    ids = [query.get(side, "").strip() for side in "ab"]
    stores = [*map(site.store_with, ids)]
    states = [*map(load, stores, ids)]
    a, b = (state.conversation.messages for state in states)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if _gist(x) != _gist(y))
    shared = next(differences, min(len(a), len(b)))
    total, end = max(len(a), len(b)), number(query, "end")
    rows = page_of(total, end) if end is not None else range(max(shared - 1, 0), total)
    rows = rows[:ROWS_PER_PAGE]
    pages = [annotated(store, run, run, rows) for store, run in zip(stores, states, strict=True)]
    for page, store in zip(pages, stores, strict=True):
        page.has_links = store is site.runs.store
    return site.show(request, "compare", pages=pages, shared=shared, total=total)


def replay(site: Site, request: Request) -> Response:
    run_id = request.query_params.get("id", "")
    agent = site.require_agent(run_id)
    return site.show(
        request,
        "replay",
        report=_replay_afresh(site, run_id, site.target) if site.target else agent.replay(run_id),
        origin_of=lambda child_id: load(site.runs.store, child_id, 0).origin,
        is_fresh=site.target is not None,
    )


def _replay_afresh(site: Site, run_id: str, target: str) -> Any:
    """Python cannot safely import a program twice, so a new process loads `target`."""
    command = [sys.executable, "-m", "turnwheel", "replay", "--json", "--", target, "-"]
    export, seconds = site.runs.export(run_id).encode(), SECONDS_FOR_A_REPLAY
    try:
        done = subprocess.run(command, input=export, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"The replay did not end within {seconds} seconds.") from None
    # A program that the agent's code starts may have printed something before the report.
    reports = _REPORT.findall("\n".join(done.stdout.decode(errors="replace").splitlines()))
    if not reports or done.returncode == 1:
        raise ConfigError(f"The run was not replayed. {done.stderr.decode(errors='replace')}")
    return json.loads(reports[-1])


def model_request(site: Site, request: Request) -> Response:
    query = request.query_params
    asked = site.runs.request(query.get("id", ""), seq=number(query, "seq"))
    data = msgspec.json.encode(converter.unstructure(asked))
    return Response(msgspec.json.format(data), media_type="application/json")


def attachment(site: Site, request: Request) -> Response:
    """An image or a file that the store holds. It is never served as a page or a script."""
    query = request.query_params
    store = site.store_with(run_id := query.get("id", ""))
    state = load(store, run_id, number(query, "seq"))
    messages = messages_in(store, state, query.get("source", ""))
    try:
        message = messages[number(query, "row") or 0]
        item: Any = [*message.images, *message.files][number(query, "item") or 0]
    except IndexError:
        raise RunNotFound(f"Run {state.id!r} has no such attachment.") from None
    header, _, data = item.url.partition(",")
    if not header.startswith("data:"):
        raise RunNotFound("This attachment is not in the store, and the inspector fetches nothing.")
    try:
        body = b64decode(data) if header.endswith(";base64") else unquote_to_bytes(data)
    except ValueError as error:
        raise InvalidValue(f"This attachment is damaged: {error}.") from None
    image = re.match(r"data:(image/[a-z0-9.+-]+)", header)
    return _download(
        body, item.name or "attachment", image[1] if image else "application/octet-stream"
    )


def export(site: Site, request: Request) -> Response:
    run_id = request.query_params.get("id", "")
    name = re.sub("[^A-Za-z0-9_-]", "_", run_id)
    return _download(site.runs.export(run_id), f"{name}.json", "application/json")


def _gist(message: Message) -> object:
    """What a message says, without the ids that differ between any two runs."""
    calls = [(call.name, call.input) for call in message.tool_calls]
    return message.role, message.content, message.is_error, calls, message.images, message.files


def _download(body: str | bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    return Response(body, headers=headers, media_type=media_type)
