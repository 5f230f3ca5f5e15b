"""Deletes, prunes and copies runs, each with its sub-agents' runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from turnwheel.errors import RunConflict, RunNotFound, StoreError
from turnwheel.features.background import resend_outcomes
from turnwheel.features.forks import CopyJournal, Loaded
from turnwheel.kernel.changes import Paused, Proceeded
from turnwheel.kernel.codec import fold
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.open_calls import IN_FLIGHT, UNDECIDED
from turnwheel.records.runs import AWAITING_TOOLS, COMPLETED, FINISHED, PAUSED
from turnwheel.records.store import Commit, Query, Store
from turnwheel.runtime.commands import cancel_children, take_in_signals
from turnwheel.runtime.io import BLOCKING, finish
from turnwheel.runtime.journal import DEFAULT_LEASE_SECONDS, Host, SignalBody
from turnwheel.runtime.process import random_id
from turnwheel.runtime.reading import load, on_store, read
from turnwheel.services.listing import Progress, descendants, scan

log = logging.getLogger("turnwheel")
_POLL_SECONDS = 0.2
_SPENDING = {*IN_FLIGHT, Phase.AWAITING_OUTPUT}  # A call in these has acted on its approval.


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
        raise RunConflict(f"Run {run_id!r} serves a call. Delete its parent, {parent_id!r}.")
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
        # Nothing can continue the sub-agents of a completed run, but its background calls go on.
        if root.status != COMPLETED and any(run.status not in FINISHED for run in family):
            continue
        if any(run.id.startswith("bg_") and run.status != COMPLETED for run in family[1:]):
            continue
        if dry_run:
            pruned += [run.id for run in family]
            continue
        # The list may lag. Taking the lease at the listed snapshot proves the run is still over.
        with suppress(RunConflict, RunNotFound):
            claim = Commit(root.id, root.seq + 1, (), root, random_id(), DEFAULT_LEASE_SECONDS)
            signals = on_store(host.store.append, claim)
            if not any(body.message or body.going_back for body in map(SignalBody.of, signals)):
                pruned += _delete_tree(host, root.id)
            else:  # A message has just come, and begins the next turn.
                on_store(host.store.release, root.id, claim.token)
                finish(take_in_signals(BLOCKING, host, load(host.store, root.id)))
    return pruned


class Copied(list[str]):
    """The ids of the runs that were copied. `skipped` gives the reason for each of the others."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}


def copy_all(source: Host, target: Host, progress: Progress) -> Copied:
    """A family goes whole or not at all, since a parent would start a missing sub-agent again.

    A run that has an owner is waited for, since a dead owner's lease soon runs out.
    """
    copied, deadline = Copied(), time.monotonic() + source.lease_seconds
    parents = {run.id: run.parent_id for run in scan(source, Query())}
    for root in progress([id for id in reversed(parents) if parents[id] not in parents]):
        try:
            with suppress(RunNotFound):  # It was deleted meanwhile.
                _take_in_signals(source, root, deadline)
                # These are listed only now, because the last owner may have made more.
                children = [child.id for child in descendants(source, root)]
                for child in children:
                    _take_in_signals(source, child, deadline)
                bring_in(target, {id: read(source.store, id) for id in (root, *children)})
                copied += root, *children
        except _NotCopyable as reason:
            copied.skipped[root] = str(reason)
            log.warning("Run %r was not copied: %s", root, reason)
    copied.reverse()
    return copied


class _NotCopyable(Exception):
    """A copy of the run, as it stands, could repeat its effects."""


def _take_in_signals(host: Host, run_id: str, deadline: float) -> None:
    """Make any cancel or message that waits for the run part of its history."""
    while True:
        state = fold(run_id, read(host.store, run_id))
        if state.seq < state.origin.copied_through:
            raise _NotCopyable("It is a fork or an import whose copying never finished. Delete it.")
        try:
            finish(take_in_signals(BLOCKING, host, state))
        except RunConflict:
            if time.monotonic() > deadline:
                raise _NotCopyable("It has a live owner. Stop that, then copy again.") from None
            time.sleep(_POLL_SECONDS)
        else:
            if state.is_cancelled:
                cancel_children(host, state)
            return


def bring_in(host: Host, histories: Mapping[str, Sequence[bytes]]) -> None:
    """Save the runs that the store lacks, children first."""
    missing = [id for id, snapshots in histories.items() if not _holds(host.store, id, snapshots)]
    for run_id in reversed(missing):
        journal = CopyJournal(host, run_id, histories[run_id])
        state, calls = journal.state, journal.state.calls.values()
        if state.due_at_ms is not None:
            host.check_keeps_time(f"Run {run_id!r} was not saved, because it would never wake.")
        unspent = (c for c in calls if c.approval and c.phase not in _SPENDING)
        if (
            any(unspent)
            or state.held_answers
            or any(call.child and call.child.answers for call in calls)
        ):
            journal.record(Loaded())
            if state.status is AWAITING_TOOLS and not any(c.phase in UNDECIDED for c in calls):
                journal.record(Paused())
            elif state.status is PAUSED and not state.is_waiting:
                journal.record(Proceeded())  # Its sub-agents will ask their questions again.
        finish(journal.release(BLOCKING))
        finish(resend_outcomes(BLOCKING, host, state))


def _holds(store: Store, run_id: str, snapshots: Sequence[bytes]) -> bool:
    """Whether the store has this history already. Any other run under its id is a conflict."""
    from turnwheel.history.exports import portable

    try:
        stored = read(store, run_id)
    except RunNotFound:
        return False
    held, wanted = portable(run_id, stored), portable(run_id, snapshots)
    if (
        held == wanted[: len(held)]
        and len(stored) <= fold(run_id, stored[:1]).origin.copied_through
    ):
        on_store(store.delete, run_id)  # An earlier copy was cut short.
        return False
    if held[: len(wanted)] != wanted:
        raise RunConflict(
            f"The store holds a different history for run {run_id!r}, and keeps it. "
            "Load into another store, or delete that run first."
        )
    return True
