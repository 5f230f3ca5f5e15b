"""Work on many runs: listing and deleting."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import evolve

from turnwheel.errors import RunConflict, RunNotFound, StoreError
from turnwheel.records.runs import COMPLETED, FINISHED
from turnwheel.records.storage import Commit, Page, Query, RunSummary, Store
from turnwheel.runtime.clock import random_id
from turnwheel.runtime.host import DEFAULT_LEASE_SECONDS, Host
from turnwheel.runtime.io import BLOCKING, finish
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.reading import load, on_store
from turnwheel.runtime.signals import SignalBody, commit_and_release

# Wraps the list of things to work through, as `rich.progress.track` and `tqdm` do.
Progress = Callable[[Sequence[Any]], Iterable[Any]]
_PAGE = 500


def list_page(host: Host, query: Query) -> Page:
    """One page of runs: due ones oldest first, and any others newest first."""
    store = host.store
    if not query.due:
        return on_store(store.list, query)
    if list_due := getattr(store, "list_due", None):
        return on_store(list_due, query, host.clock())  # type: ignore[no-any-return]
    # Such a store lists only newest first, so the cursor is the rank of the last run shown.
    after = tuple(json.loads(query.cursor)) if query.cursor else ()
    every = _pages(lambda page: on_store(store.list, page), evolve(query, cursor=None))
    due = sorted((run for run in every if _age(run) > after), key=_age)
    shown = due[: query.limit]
    return Page(shown, json.dumps(_age(shown[-1])) if len(due) > len(shown) else None)


def _age(run: RunSummary) -> tuple[Any, ...]:
    return run.created_at_ms, run.id


def _pages(fetch: Callable[[Query], Page], query: Query) -> Iterator[RunSummary]:
    query = evolve(query, limit=_PAGE)
    while True:
        page = fetch(query)
        yield from page
        if page.cursor is None:
            return
        query = evolve(query, cursor=page.cursor)


def scan(host: Host, query: Query) -> Iterator[RunSummary]:
    return _pages(partial(list_page, host), query)


def descendants(host: Host, run_id: str) -> Iterator[RunSummary]:
    for child in reversed(list(scan(host, Query(parent_id=run_id)))):
        yield child
        yield from descendants(host, child.id)


def _exists(store: Store, run_id: str | None) -> bool:
    with suppress(RunNotFound):
        return run_id is not None and bool(on_store(store.read, run_id, 0, 1))
    return False


def delete(host: Host, run_id: str) -> list[str]:
    parent_id = None
    try:
        # Only a run that began as a sub-agent's needs reading whole: it may be a fork of one.
        if load(host.store, run_id, 0).origin.parent_id:
            parent_id = load(host.store, run_id).origin.parent_id
    except StoreError:
        pass  # A damaged run can still be deleted.
    except RunNotFound:
        if not any(descendants(host, run_id)):  # Otherwise an earlier deletion was cut short.
            raise
    if _exists(host.store, parent_id):  # The parent would start the sub-agent again.
        raise RunConflict(f"Run {run_id!r} is a sub-agent's. Delete its parent, {parent_id!r}.")
    return _delete_tree(host, run_id)


def _delete_tree(host: Host, run_id: str) -> list[str]:
    on_store(host.store.delete, run_id)  # This comes first, so its owner makes no more children.
    children = [child.id for child in scan(host, Query(parent_id=run_id))]
    return [run_id, *(id for child in children for id in _delete_tree(host, child))]


def erase(host: Host, query: Query, progress: Progress) -> list[str]:
    """Children and forks inherit labels, so the query finds them all. Parents go first."""
    erased: dict[str, None] = {}
    while found := [run.id for run in scan(host, query) if run.id not in erased]:
        for run_id in progress(found[::-1]):
            if run_id not in erased:
                erased.update(dict.fromkeys(_delete_tree(host, run_id)))
    if purge := getattr(host.store, "purge", None):
        on_store(purge)
    return list(erased)


def prune(host: Host, query: Query, dry_run: bool, progress: Progress) -> list[str]:
    pruned: list[str] = []
    for root in progress(
        [run for run in scan(host, query) if not _exists(host.store, run.parent_id)]
    ):
        family = [root, *descendants(host, root.id)]
        # Nothing can continue the sub-agents of a completed run, even if they still wait.
        if root.status != COMPLETED and any(run.status not in FINISHED for run in family):
            continue
        if dry_run:
            pruned += [run.id for run in family]
            continue
        # The list may lag. Taking the lease at the listed snapshot proves the run is still over.
        with suppress(RunConflict, RunNotFound):
            claim = Commit(root.id, root.seq + 1, (), root, random_id(), DEFAULT_LEASE_SECONDS)
            signals = on_store(host.store.append, claim)
            if not any(SignalBody.of(signal).text is not None for signal in signals):
                pruned += _delete_tree(host, root.id)
            else:  # A message has just come, and begins the next turn.
                on_store(host.store.release, root.id, claim.token)
                finish(commit_and_release(BLOCKING, Journal(host, load(host.store, root.id))))
    return pruned
