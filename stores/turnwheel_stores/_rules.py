"""The protocol's rules and refusals, worded once for every store."""

from collections.abc import Sequence
from typing import Protocol

from turnwheel import Commit, RunConflict, RunNotFound


class Head(Protocol):
    """Where a run stands. `token` is its latest writer's; `lease_until` is `None` when free."""

    @property
    def length(self) -> int: ...
    @property
    def token(self) -> str: ...
    @property
    def lease_until(self) -> float | None: ...


def admits(head: Head, commit: Commit, now: float) -> bool:
    """Whether `commit` is at the run's end and the lease lets it in."""
    if commit.seq != head.length:
        return False
    if head.lease_until is None:
        return commit.take is not None
    return head.token == commit.token or (commit.take is not None and head.lease_until <= now)


def is_step(commit: Commit) -> bool:
    """Whether this is the usual append: by an owner in mid-run, who keeps the lease."""
    return commit.take is None and not commit.release and len(commit.snapshots) > 0


def repeats(head: Head, commit: Commit, tail: Sequence[bytes]) -> bool:
    """Whether `commit`, though not admitted, is already stored as `tail`, the run's end."""
    return (
        head.token == commit.token
        and commit.seq + len(commit.snapshots) == head.length
        and list(commit.snapshots) == list(tail)
        # Any other empty commit is admitted for as long as its writer holds the lease.
        and bool(commit.snapshots or commit.release)
    )


def conflict(commit: Commit, length: int) -> RunConflict:
    """Why a run of `length` snapshots refused `commit`."""
    if commit.seq == 0:
        return RunConflict(f"Run {commit.run_id!r} already exists.")
    if commit.seq != length:
        return RunConflict(
            f"Run {commit.run_id!r} has moved on: it holds {length} snapshots, not {commit.seq}."
        )
    if commit.take is None:
        return lease_lost(commit.run_id)
    return RunConflict(f"Run {commit.run_id!r} has another owner, whose lease has not expired.")


def lease_lost(run_id: str) -> RunConflict:
    return RunConflict(f"The lease on run {run_id!r} was released or taken over.")


def not_found(run_id: str) -> RunNotFound:
    return RunNotFound(f"The store has no run {run_id!r}.")
