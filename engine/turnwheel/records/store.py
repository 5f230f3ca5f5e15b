"""What passes between the engine and a store."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from attrs import Factory, define, frozen

from turnwheel.records.runs import RunStatus


@frozen(slots=False)
class RunSummary:
    """A run's index fields.

    `id`, `agent_id`, `labels`, `parent_id`, `forked_from` and `created_at_ms` never change.
    `needs_worker` says that the run can go on without a person. A run that does not need one yet
    becomes due at `wake_at_ms`, if that is set.
    """

    id: str
    agent_id: str
    status: RunStatus
    seq: int
    created_at_ms: int
    updated_at_ms: int
    needs_worker: bool = False
    step_count: int = 0
    total_tokens: int = 0
    cost: float | None = None
    labels: Mapping[str, str] = Factory(dict)
    parent_id: str | None = None
    forked_from: str | None = None
    wake_at_ms: int | None = None


@define
class Commit:
    """One atomic append: `snapshots`, numbered from `seq`, and the run's new index fields.

    There may be no snapshots, except at `seq` 0, which creates the run.

    - `token` is the writer's lease token, random and fresh for each taking.
    - `take` takes the lease for that many seconds, if it is free or has expired. It is always
      set at `seq` 0. Without it, the lease must already be `token`'s, expired or not.
    - `ack` drops the signals up to that number.
    - `release` frees the lease, unless signals are still waiting: the writer then keeps it, so
      that a signal always meets either an owner who sees it or a free lease. The summary is then
      stored with `needs_worker` set, in case that writer dies.
    - `checkpoint` is derived data that covers the run up to the end of this commit. Only stores
      with `read_checkpointed` get one. Of two that cover the same snapshots, the first stays.
    - `asks` says whether the run has a question for a person, if the writer knows. A store may
      index it for `Query.asking`.
    """

    run_id: str
    seq: int
    snapshots: Sequence[bytes]
    summary: RunSummary
    token: str
    take: float | None = None
    release: bool = False
    ack: int = 0
    checkpoint: bytes | None = None
    asks: bool | None = None


@frozen
class Signal:
    """Opaque bytes left for a run's owner. Numbers start at 1 and are never reused in a run."""

    number: int
    data: bytes


@frozen(kw_only=True)
class Query:
    """Which runs to list. Every field that is set must match; time bounds are exclusive.

    `due` keeps the runs that need a worker and whose lease is free or has expired. `asking` lets a
    store leave out the runs that have no question, if it can tell from `Commit.asks`.
    """

    status: Collection[RunStatus] = ()
    agent_id: str | None = None
    labels: Mapping[str, str] = Factory(dict)
    parent_id: str | None = None
    forked_from: str | None = None
    id_prefix: str | None = None
    created_after_ms: int | None = None
    updated_before_ms: int | None = None
    due: bool = False
    asking: bool = False
    limit: int = 100
    cursor: str | None = None

    def matches(self, run: RunSummary) -> bool:
        """Whether `run` passes the filters, for stores with no query language. Ignores leases."""
        return (
            (not self.status or run.status in self.status)
            and self.agent_id in (None, run.agent_id)
            and self.labels.items() <= run.labels.items()
            and self.parent_id in (None, run.parent_id)
            and self.forked_from in (None, run.forked_from)
            and run.id.startswith(self.id_prefix or "")
            and (self.created_after_ms is None or run.created_at_ms > self.created_after_ms)
            and (self.updated_before_ms is None or run.updated_at_ms < self.updated_before_ms)
            and (run.needs_worker or not self.due)
        )


class Page(list[RunSummary]):
    """A list of summaries. `cursor` leads to the next page; `None` means the end."""

    def __init__(self, runs: Iterable[RunSummary] = (), cursor: str | None = None) -> None:
        super().__init__(runs)
        self.cursor = cursor


class Store(Protocol):
    """Keeps runs. It is safe across threads, and a write is durable when it returns.

    A missing run raises `RunNotFound`, a lost race `RunConflict`, any other trouble `StoreError`.

    These members are optional:

    - `append_many(commits)` makes appends to different runs durable together. It returns, for
      each, its signals or its `AgentError`, so a commit that cannot be stored fails alone.
    - `renew_many(leases)` does the same for renewals, each a `(run_id, token, seconds)`.
    - `read_many(run_ids)` returns a dict of each run's snapshots, and leaves out missing runs.
    - `list_due(query, now_ms)` gives a page of the matching runs that have no live lease and
      either need a worker or have `wake_at_ms <= now_ms`. The oldest come first: by creation if
      they need a worker, and otherwise by wake time. `query.due` is false.
    - `read_checkpointed(run_id, stop=None)` returns the checkpoints that cover no more than the
      first `stop` snapshots, in order, and the snapshots after the last of them up to `stop`.
    - `read_signals(run_id)` returns the signals that wait, without the lease. A missing run has
      none.
    - `indexes_questions = True`, beside `append_many`, has the engine supply `asks` for old runs.
    - `publish(topic, data)` sends bytes to current subscribers in any process, at most once.
      `subscribe(topic, receive)` returns the function that unsubscribes. Nothing is delivered
      where `notifies` is false. Subscribers get empty data when some may have been lost.
    - `purge()` wipes what deleted runs left in the storage.
    - `blocking = False` lets the async driver call the store without a thread.
    """

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        """Apply all of `commit` or none of it, and return the signals that still wait.

        It succeeds only if the run holds exactly `commit.seq` snapshots and the lease allows it.
        A repeat of the run's latest append, with the same token and bytes, succeeds and writes
        nothing. If the lease is free by then, it returns no signals.
        """

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        """The snapshots from `start` up to but not including `stop`."""

    def list(self, query: Query, /) -> Page:
        """One page of matching runs, newest first by `created_at_ms`. It may lag."""

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        """Extend `token`'s lease to `seconds` from now, and return the signals that wait."""

    def release(self, run_id: str, token: str) -> None:
        """Free the lease if `token` holds it. Otherwise, or with no such run, do nothing."""

    def signal(self, run_id: str, data: bytes) -> None:
        """Leave a signal, without the lease."""

    def delete(self, run_id: str) -> None:
        """Remove the run, if it exists. Late appends are refused, even a repeat of its first.

        Only a new first append, with a fresh token, may use the id again.
        """

    def close(self) -> None:
        """Free connections."""
