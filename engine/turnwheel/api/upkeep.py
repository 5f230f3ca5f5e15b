"""Work on many runs: walking, copying in and deleting."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve

from turnwheel.core.changes import Loaded, Paused
from turnwheel.core.snapshots import fold
from turnwheel.errors import RunConflict, RunNotFound, StoreError
from turnwheel.records.runs import FINISHED, RunStatus
from turnwheel.records.storage import Commit, Query, RunSummary, Store
from turnwheel.runtime.io import BLOCKING, finish, on_store
from turnwheel.runtime.journal import DEFAULT_LEASE_SECONDS, Clock, Journal, random_id, read

# Wraps the list of things to work through, as `rich.progress.track` and `tqdm` do.
Progress = Callable[[Sequence[Any]], Iterable[Any]]
_PAGE = 500


def scan(store: Store, query: Query) -> Iterator[RunSummary]:
    query = evolve(query, limit=_PAGE)
    while True:
        page = on_store(store.list, query)
        yield from page
        if page.cursor is None:
            return
        query = evolve(query, cursor=page.cursor)


def descendants(store: Store, run_id: str) -> Iterator[RunSummary]:
    for child in reversed(list(scan(store, Query(parent_id=run_id)))):
        yield child
        yield from descendants(store, child.id)


def _exists(store: Store, run_id: str | None) -> bool:
    with suppress(RunNotFound):
        return run_id is not None and bool(on_store(store.read, run_id, 0, 1))
    return False


def bring_in(store: Store, histories: Mapping[str, Sequence[bytes]], clock: Clock) -> None:
    """Save the runs that the store lacks, children first."""
    missing = [id for id, snapshots in histories.items() if not _holds(store, id, snapshots)]
    for run_id in reversed(missing):
        journal = Journal.copying(store, run_id, histories[run_id], clock, DEFAULT_LEASE_SECONDS)
        state = journal.state
        if any(c.approved or (c.child and c.child.answers) for c in state.calls.values()):
            journal.record(Loaded())
            waiting = not any(call.is_ready for call in state.calls.values())
            if waiting and state.status is RunStatus.AWAITING_TOOLS:
                journal.record(Paused())
        finish(journal.settle(BLOCKING))


def _holds(store: Store, run_id: str, snapshots: Sequence[bytes]) -> bool:
    """Whether the store has this history already. Any other run under its id is a conflict."""
    from turnwheel.debug.exports import portable

    try:
        stored = read(store, run_id)
    except RunNotFound:
        return False
    held, wanted = portable(run_id, stored), portable(run_id, snapshots)
    if held == wanted[: len(held)] and len(stored) <= fold(run_id, stored[:1]).whole_at:
        on_store(store.delete, run_id)  # an earlier copy was cut short
        return False
    if held[: len(wanted)] != wanted:
        raise RunConflict(
            f"The store holds a different history for run {run_id!r}, and keeps it. "
            "Load into another store, or delete that run first."
        )
    return True


def delete(store: Store, run_id: str) -> list[str]:
    parent_id = None
    with suppress(StoreError):  # a damaged run can still be deleted
        read(store, run_id, 0)
        parent_id = next(
            (r.parent_id for r in scan(store, Query(id_prefix=run_id)) if r.id == run_id), None
        )
    if _exists(store, parent_id):  # which would start the sub-agent again
        raise RunConflict(f"Run {run_id!r} is a sub-agent's. Delete its parent, {parent_id!r}.")
    return _delete_tree(store, run_id)


def _delete_tree(store: Store, run_id: str) -> list[str]:
    on_store(store.delete, run_id)  # first, so that its owner can make no more children
    children = [child.id for child in scan(store, Query(parent_id=run_id))]
    return [run_id, *(id for child in children for id in _delete_tree(store, child))]


def erase(store: Store, query: Query, progress: Progress) -> list[str]:
    """Children and forks inherit labels, so the query finds them all. Parents go first."""
    erased: dict[str, None] = {}
    while found := [run.id for run in scan(store, query) if run.id not in erased]:
        for run_id in progress(found[::-1]):
            if run_id not in erased:
                erased.update(dict.fromkeys(_delete_tree(store, run_id)))
    if purge := getattr(store, "purge", None):
        on_store(purge)
    return list(erased)


def prune(store: Store, query: Query, dry_run: bool, progress: Progress) -> list[str]:
    pruned: list[str] = []
    for root in progress([run for run in scan(store, query) if not _exists(store, run.parent_id)]):
        family = [root, *descendants(store, root.id)]
        if any(run.status not in FINISHED for run in family):
            continue
        if dry_run:
            pruned += [run.id for run in family]
            continue
        # The list may lag. Taking the lease at the listed snapshot proves the run is still over.
        with suppress(RunConflict, RunNotFound):
            claim = Commit(root.id, root.seq + 1, (), root, random_id(), DEFAULT_LEASE_SECONDS)
            on_store(store.append, claim)
            pruned += _delete_tree(store, root.id)
    return pruned
