"""The protocol's rules and refusals, worded once for every store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from turnwheel import (
    AgentError,
    Commit,
    ConfigError,
    RunConflict,
    RunNotFound,
    Signal,
    StoreError,
)

FORMAT = 3  # Each store has a migration from every format to the next.

Lease = tuple[str, str, float]  # It holds a run id, a token and a number of seconds.
Outcome = Sequence[Signal] | AgentError  # Each append or renewal in a batch has one.
Item = TypeVar("Item")


class Unstorable(StoreError):
    """The database works, but it cannot hold a value that it was sent."""


class Head(Protocol):
    """Where a run stands. `token` is its latest writer's; `lease_until` is `None` when free."""

    @property
    def length(self) -> int: ...
    @property
    def token(self) -> str: ...
    @property
    def lease_until(self) -> float | None: ...


def can_append(head: Head, commit: Commit, now: float) -> bool:
    """Whether `commit` is at the run's end and the lease lets it in."""
    if commit.seq != head.length:
        return False
    if head.lease_until is None:
        return commit.take is not None
    return head.token == commit.token or (commit.take is not None and head.lease_until <= now)


def is_step(commit: Commit) -> bool:
    """Whether this is the usual append: by an owner in mid-run, who keeps the lease."""
    has_extras = commit.checkpoint is not None or commit.summary.wake_at_ms is not None
    return commit.take is None and bool(commit.snapshots) and not (commit.release or has_extras)


def is_repeat(head: Head, commit: Commit, tail: Sequence[bytes]) -> bool:
    """Whether `commit`, which cannot be appended, is already stored as the run's `tail`."""
    return (
        head.token == commit.token
        and commit.seq + len(commit.snapshots) == head.length
        and list(commit.snapshots) == list(tail)
        # Any other empty commit is accepted for as long as its writer holds the lease.
        and bool(commit.snapshots or commit.release)
    )


def send_batch(
    send: Callable[[Sequence[Item]], Sequence[Outcome]], batch: Sequence[Item]
) -> Sequence[Outcome]:
    """Send a batch. If a bad value fails it, send it in halves until that item fails alone."""
    try:
        return send(batch) if batch else []
    except (Unstorable, OverflowError, TypeError, UnicodeError) as error:
        if len(batch) == 1:
            known = isinstance(error, Unstorable)
            return [Unstorable(str(error) if known else f"A value cannot be stored: {error}")]
    middle = len(batch) // 2
    return [*send_batch(send, batch[:middle]), *send_batch(send, batch[middle:])]


def outcome_of(call: Callable[..., Sequence[Signal]], *arguments: object) -> Outcome:
    """The signals that `call` returns, or the refusal that it raises before it writes anything."""
    try:
        return call(*arguments)
    except (RunConflict, RunNotFound) as refusal:
        return refusal.with_traceback(None)


def single_outcome(outcomes: Sequence[Outcome]) -> Sequence[Signal]:
    """Return the signals of a batch of one, or raise its error."""
    [outcome] = outcomes
    if isinstance(outcome, AgentError):
        raise outcome
    return outcome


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


def check_format(name: object, found: int, create: bool) -> None:
    """Refuse a store that is newer than this code, or that is missing and may not be made."""
    if not (found or create):
        raise no_store(name)
    if found > FORMAT:
        raise StoreError(
            f"{name} has the newer format {found}, and this version of Turnwheel reads up to"
            f" {FORMAT}. Upgrade Turnwheel."
        )


def no_store(name: object) -> StoreError:
    return StoreError(f"There is no store at {name}. Check the URL, or start a run.")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing optional dependency into advice."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"This store needs the {extra!r} extra: pip install 'turnwheel[{extra}]' ({error})"
        ) from error
