"""Finds runs by their index fields, a page at a time."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from typing import Any, TypedDict

from attrs import evolve

from turnwheel.errors import AgentError, ConfigError, RunNotFound, StoreError
from turnwheel.kernel.results import MAY_ASK, asks_a_person
from turnwheel.kernel.state import RunState
from turnwheel.records.runs import RunStatus
from turnwheel.records.store import Commit, Page, Query, RunSummary
from turnwheel.records.values import check_labels, check_name
from turnwheel.runtime.journal import Host
from turnwheel.runtime.reading import load, on_store

log = logging.getLogger("turnwheel")
Statuses = str | Iterable[str] | None
# Wraps the stream of runs that are looked at, as `tqdm` does.
StreamProgress = Callable[[Iterable[Any]], Iterable[Any]]


class Filters(TypedDict, total=False):
    """Which runs to list. `due` keeps those that need a worker and have no live owner."""

    status: Statuses
    agent_id: str | None
    labels: Mapping[str, str] | None
    parent_id: str | None
    forked_from: str | None
    id_prefix: str | None
    created_after_ms: int | None
    updated_before_ms: int | None
    due: bool


class SearchFilters(Filters, total=False):
    """`since` and `until` are about when a run was created, and include the days that they name.

    `cursor` is that of a `Digest`, and leaves the runs that come after it.
    """

    text: str | None
    tool: str | None
    errored: bool | None
    rejected: bool | None
    stop_reason: str | None
    version: str | None
    since: str | date | timedelta | None
    until: str | date | timedelta | None
    cursor: str | None
    progress: StreamProgress


def query_of(filters: Mapping[str, Any], known: type = Filters) -> Query:
    if unknown := filters.keys() - known.__annotations__.keys():
        raise ConfigError(
            f"No filter is named {min(unknown)!r}. Use {', '.join(known.__annotations__)}."
        )
    fields = {
        name: filters[name] for name in Filters.__annotations__ if filters.get(name) is not None
    }
    names = fields.get("status", ())
    try:
        fields["status"] = tuple(map(RunStatus, [names] if isinstance(names, str) else names))
    except ValueError as error:
        raise ConfigError(f"{error}. The statuses: {', '.join(RunStatus)}.") from None
    fields["labels"] = check_labels(fields.get("labels", {}))
    for name in ("agent_id", "parent_id", "forked_from", "id_prefix"):
        if fields.get(name):
            check_name(fields[name], name)
    for name in ("created_after_ms", "updated_before_ms"):
        if not isinstance(fields.get(name, 0), int | float):
            raise ConfigError(f"{name} takes Unix milliseconds, not {fields[name]!r:.80}.")
    return Query(**fields)


# Wraps the list of things to work through, as `rich.progress.track` and `tqdm` do.
Progress = Callable[[Sequence[Any]], Iterable[Any]]
_PAGE = 500


def list_page(host: Host, query: Query) -> Page:
    """One page of runs: due ones oldest first, and any others newest first."""
    store = host.store
    if not query.due:
        return on_store(store.list, query)
    if list_due := getattr(store, "list_due", None):
        # With `due` set, `query.matches` would pass over the sleepers.
        page: Page = on_store(list_due, evolve(query, due=False), host.clock())
        return page
    # Such a store lists only newest first, so the cursor is the rank of the last run shown.
    after = tuple(json.loads(query.cursor)) if query.cursor else ()
    every = _pages(lambda page: on_store(store.list, page), evolve(query, cursor=None), _PAGE)
    due = sorted((run for run in every if _age(run) > after), key=_age)
    shown = due[: query.limit]
    return Page(shown, json.dumps(_age(shown[-1])) if len(due) > len(shown) else None)


def _age(run: RunSummary) -> tuple[Any, ...]:
    return run.created_at_ms, run.id


def _pages(fetch: Callable[[Query], Page], query: Query, size: int) -> Iterator[RunSummary]:
    query = evolve(query, limit=size)
    while True:
        page = fetch(query)
        yield from page
        if page.cursor is None:
            return
        query = evolve(query, cursor=page.cursor)


def scan(host: Host, query: Query, page_size: int = _PAGE) -> Iterator[RunSummary]:
    return _pages(partial(list_page, host), query, page_size)


def descendants(host: Host, run_id: str) -> Iterator[RunSummary]:
    for child in reversed(list(scan(host, Query(parent_id=run_id)))):
        yield child
        yield from descendants(host, child.id)


def asking(host: Host, query: Query) -> Iterator[RunState]:
    """The matching runs that have a question for a person, from the first created to the last."""
    misfiled: list[RunSummary] = []
    for run in reversed([*scan(host, evolve(query, status=MAY_ASK, asking=True))]):
        try:
            state = load(host.store, run.id)
        except RunNotFound:  # It was deleted meanwhile.
            continue
        except StoreError as error:
            log.error("Any question of run %r is left out. %s", run.id, error)
            continue
        asks = asks_a_person(state)
        if not (asks or run.needs_worker) and run.seq == state.seq:
            misfiled.append(run)
        if asks or len(misfiled) == _PAGE:
            _file_as_not_asking(host, misfiled)
            misfiled = []
        if asks:
            yield state
    _file_as_not_asking(host, misfiled)


def _file_as_not_asking(host: Host, runs: Sequence[RunSummary]) -> None:
    """Earlier releases did not tell the store which paused runs ask. So a sleeper is read once."""
    store: Any = host.store
    if not (runs and getattr(store, "indexes_questions", False)):
        return
    commits = [
        Commit(run.id, run.seq + 1, (), run, host.new_id(), host.lease_seconds, True, asks=False)
        for run in runs
    ]
    with suppress(StoreError):  # A reader may have no right to write.
        for commit, outcome in zip(commits, on_store(store.append_many, commits), strict=True):
            if outcome and not isinstance(outcome, AgentError):  # Signals kept the lease held.
                on_store(store.release, commit.run_id, commit.token)
