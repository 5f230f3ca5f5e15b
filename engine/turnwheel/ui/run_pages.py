"""The pages about one run, or two. Nothing here changes a run."""

from __future__ import annotations

import re
from base64 import b64decode
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from turnwheel import File, Image, InvalidValue, Message, RunNotFound
from turnwheel.kernel.codec import converter
from turnwheel.kernel.results import record_of
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load
from turnwheel.ui import conversation, replays, timeline
from turnwheel.ui.conversation import ROWS_PER_PAGE, annotated, excerpt, page_of
from turnwheel.ui.display import digest
from turnwheel.ui.looking_back import first_message, latest_request, transitions_before
from turnwheel.ui.questions import questions_of
from turnwheel.ui.site import Site, number

RELATIVES_SHOWN = 8
_TABS = {"conversation": "Conversation", "timeline": "Timeline", "request": "Model request"}


class RunPages:
    def __init__(self, site: Site) -> None:
        self.site, self.runs, self.store = site, site.runs, site.runs.store

    def run(self, request: Request) -> Response:
        query = request.query_params
        latest, seq = load(self.store, query.get("id", "")), number(query, "seq")
        state = latest if seq in (None, latest.seq) else load(self.store, latest.id, seq)
        tab = query["tab"] if query.get("tab") in _TABS else "conversation"
        change, *before = islice(transitions_before(self.store, state), 2)
        children = self.runs.list(parent_id=latest.id, limit=RELATIVES_SHOWN)
        forks = self.runs.list(forked_from=latest.id, limit=RELATIVES_SHOWN)
        return self.site.show(
            request,
            "run",
            run=record_of(latest),
            latest=latest,
            state=state,
            change=change,
            status_before=before[0].status if before else None,
            cards=questions_of(latest, self.runs.host.clock()),
            tabs=_TABS,
            tab=tab,
            children=children,
            tasks={child.id: first_message(self.store, child.id) for child in children},
            forks=forks,
            has_agent=self.site.agent_for(latest) is not None,
            fork_name="fork_" + digest(latest.origin.nonce, [fork.id for fork in forks])[:12],
            **self._pane(tab, state, latest, query),
        )

    def _pane(self, tab: str, state: RunState, latest: RunState, query: QueryParams) -> Any:
        """What a tab shows. Each has a `page` of messages, whose calls a fork can replace."""
        end, keep = number(query, "end"), number(query, "keep")
        messages = state.conversation.messages
        if tab == "conversation":
            waiting = state.conversation.waiting
            return {
                "page": annotated(self.store, state, latest, page_of(len(messages), end, keep)),
                "queued": excerpt(state, "waiting", waiting, range(len(waiting))),
            }
        if tab == "request" and (asked := latest_request(self.store, state)):
            rows = page_of(len(asked.messages), end, keep)
            return {"asked": asked, "page": excerpt(state, "request", asked.messages, rows)}
        pane: dict[str, Any] = {"asked": None}
        if tab == "timeline":
            pane["seqs"] = timeline.stretch(state.seq, end)
            now_ms = self.runs.host.clock() if state is latest else state.updated_at_ms
            pane["bars"] = timeline.bars(self.store, state, pane["seqs"], now_ms)
        return pane | {"page": excerpt(state, tab, messages, page_of(len(messages), None))}

    def compare(self, request: Request) -> Response:
        query = request.query_params
        ids = [query.get(side, "").strip() for side in "ab"]
        stores = [*map(self.site.store_with, ids)]
        states = [*map(load, stores, ids)]
        a, b = (state.conversation.messages for state in states)
        differences = (
            i for i, (x, y) in enumerate(zip(a, b, strict=False)) if _gist(x) != _gist(y)
        )
        shared = next(differences, min(len(a), len(b)))
        total, end = max(len(a), len(b)), number(query, "end")
        rows = page_of(total, end) if end is not None else range(max(shared - 1, 0), total)
        rows = rows[:ROWS_PER_PAGE]
        pages = [
            annotated(store, state, state, rows)
            for store, state in zip(stores, states, strict=True)
        ]
        for page, store in zip(pages, stores, strict=True):
            page.has_links = store is self.store
        return self.site.show(request, "compare", pages=pages, shared=shared, total=total)

    def replay(self, request: Request) -> Response:
        run_id, target = request.query_params.get("id", ""), self.site.target
        found = replays.replay(self.site.require_agent(run_id), run_id, target)
        children = {each.run_id for each in found.divergences} - {run_id}
        return self.site.show(
            request,
            "replay",
            report=found,
            children={id: load(self.store, id, 0).origin for id in children},
            is_fresh=target is not None,
        )

    def request(self, request: Request) -> Response:
        query = request.query_params
        asked = self.runs.request(query.get("id", ""), seq=number(query, "seq"))
        data = msgspec.json.encode(converter.unstructure(asked))
        return Response(msgspec.json.format(data), media_type="application/json")

    def attachment(self, request: Request) -> Response:
        """An image or a file that the store holds. It is never served as a page or a script."""
        query = request.query_params
        store = self.site.store_with(run_id := query.get("id", ""))
        state = load(store, run_id, number(query, "seq"))
        messages = conversation.messages_in(store, state, query.get("source", ""))
        try:
            message = messages[number(query, "row") or 0]
            items: list[Image | File] = [*message.images, *message.files]
            item = items[number(query, "item") or 0]
        except IndexError:
            raise RunNotFound(f"Run {state.id!r} has no such attachment.") from None
        return _stored(item.url, getattr(item, "name", None))

    def export(self, request: Request) -> Response:
        run_id = request.query_params.get("id", "")
        name = re.sub("[^A-Za-z0-9_-]", "_", run_id)
        return _download(self.runs.export(run_id), f"{name}.json", "application/json")


def _gist(message: Message) -> object:
    """What a message says, without the ids that differ between any two runs."""
    calls = [(call.name, call.input) for call in message.tool_calls]
    return message.role, message.content, message.is_error, calls, message.images, message.files


def _stored(url: str, name: str | None) -> Response:
    header, _, data = url.partition(",")
    if not header.startswith("data:"):
        raise RunNotFound("This attachment is not in the store, and the inspector fetches nothing.")
    try:
        body = b64decode(data) if header.endswith(";base64") else unquote_to_bytes(data)
    except ValueError as error:
        raise InvalidValue(f"This attachment is damaged: {error}.") from None
    image = re.match(r"data:(image/[a-z0-9.+-]+)", header)
    return _download(body, name or "attachment", image[1] if image else "application/octet-stream")


def _download(body: str | bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    return Response(body, headers=headers, media_type=media_type)
