"""Reads runs from a store."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from turnwheel.errors import AgentError, RunNotFound, StoreError
from turnwheel.kernel.codec import follow
from turnwheel.kernel.state import Checkpointed, RunState
from turnwheel.records.secrets import describe
from turnwheel.records.store import Store
from turnwheel.records.values import check_name

T = TypeVar("T")
log = logging.getLogger("turnwheel")


def on_store(method: Callable[..., T], *args: Any) -> T:
    """Call a store, so that any plugin's trouble is a `StoreError`."""
    try:
        return method(*args)
    except AgentError:
        raise
    except Exception as error:
        raise StoreError(f"The store failed: {type(error).__name__}: {describe(error)}") from error


def has_checkpoints(store: Store) -> bool:
    return hasattr(store, "read_checkpointed")


def read(store: Store, run_id: str, seq: int | None = None) -> Sequence[bytes]:
    """A run's snapshots up to and including `seq`."""
    snapshots = on_store(store.read, run_id, 0, _stop_for(run_id, seq))
    _check_reaches(run_id, len(snapshots) - 1, seq)
    return snapshots


def load(store: Store, run_id: str, seq: int | None = None) -> RunState:
    """A run as of snapshot `seq`, by default as it stands now."""
    state, tail = _from_checkpoint(store, run_id, seq) or (None, read(store, run_id, seq))
    state = state or RunState(run_id, checkpointed=Checkpointed())
    for _ in follow(state, tail):
        pass
    _check_reaches(run_id, state.seq, seq)
    if seq is None and state.seq < state.origin.copied_through:
        raise StoreError(f"The copying of run {run_id!r} has not finished. Delete it and repeat.")
    assert state.checkpointed
    state.checkpointed.bytes_since = sum(map(len, tail))
    return state


def _from_checkpoint(
    store: Any, run_id: str, seq: int | None
) -> tuple[RunState | None, Sequence[bytes]] | None:
    """The run at its latest checkpoint, if it has one, and the snapshots after that."""
    if not has_checkpoints(store):
        return None
    try:
        stored, tail = on_store(store.read_checkpointed, run_id, _stop_for(run_id, seq))
        if not stored:
            return None, tail
        from turnwheel.features import checkpoints

        return checkpoints.unpack(
            stored, lambda at: on_store(store.read, run_id, at, at + 1)[0]
        ), tail
    except RunNotFound:
        raise
    except Exception as error:  # The snapshots are the record, so they are read instead.
        log.info("Run %r opens without its checkpoints: %s", run_id, describe(error))
        return None


def _stop_for(run_id: str, seq: int | None) -> int | None:
    check_name(run_id, "A run id", RunNotFound)
    if seq is not None and not (isinstance(seq, int) and seq >= 0):
        raise RunNotFound(f"Run {run_id!r} has no snapshot {seq!r}. They are numbered from 0.")
    return None if seq is None else seq + 1


def _check_reaches(run_id: str, last: int, seq: int | None) -> None:
    if last < 0:
        raise StoreError(f"Run {run_id!r} is in the store, but its snapshots are missing.")
    if seq is not None and last < seq:
        raise RunNotFound(f"Run {run_id!r} has no snapshot {seq}. Its last is {last}.")
