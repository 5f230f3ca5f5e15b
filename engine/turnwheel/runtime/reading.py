"""Reads runs from a store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from turnwheel.core.snapshots import fold
from turnwheel.core.state.run import RunState
from turnwheel.errors import AgentError, RunNotFound, StoreError
from turnwheel.records.secrets import describe
from turnwheel.records.storage import Store
from turnwheel.records.values import check_name

T = TypeVar("T")


def on_store(method: Callable[..., T], *args: Any) -> T:
    """Call a store, so that any plugin's trouble is a `StoreError`."""
    try:
        return method(*args)
    except AgentError:
        raise
    except Exception as error:
        raise StoreError(f"The store failed: {type(error).__name__}: {describe(error)}") from error


def read(store: Store, run_id: str, seq: int | None = None) -> Sequence[bytes]:
    """A run's snapshots up to and including `seq`."""
    check_name(run_id, "A run id", RunNotFound)
    if seq is not None and not (isinstance(seq, int) and seq >= 0):
        raise RunNotFound(f"Run {run_id!r} has no snapshot {seq!r}. They are numbered from 0.")
    snapshots = on_store(store.read, run_id, 0, None if seq is None else seq + 1)
    if not snapshots:
        raise StoreError(f"Run {run_id!r} is in the store, but its snapshots are missing.")
    if seq is not None and len(snapshots) <= seq:
        raise RunNotFound(
            f"Run {run_id!r} has no snapshot {seq}. Its last is {len(snapshots) - 1}."
        )
    return snapshots


def load(store: Store, run_id: str, seq: int | None = None) -> RunState:
    """A run as of snapshot `seq`, by default as it stands now."""
    state = fold(run_id, read(store, run_id, seq))
    if seq is None and state.seq < state.origin.copied_through:
        raise StoreError(f"The copying of run {run_id!r} has not finished. Delete it and repeat.")
    return state
