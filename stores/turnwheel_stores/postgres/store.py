"""The store protocol as calls to the functions in the format_N.sql files."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from turnwheel import Commit, Page, Query, Signal
from turnwheel_stores import _index, _remote, _rules, _sql
from turnwheel_stores.postgres.database import Database

_DIALECT = _sql.Dialect(
    tags="turnwheel_tags", runs="turnwheel_runs r", now="turnwheel_now()", parameter="%({})s"
)
_STEP = "SELECT turnwheel_step(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %b)"
_APPEND = "SELECT * FROM turnwheel_append(%s, %b, %b)"
_APPEND_MANY = """
    SELECT reply.* FROM unnest(%b::text[], %b::bytea[], %b::bytea[])
    WITH ORDINALITY AS batch (c, packed, checkpoint, n),
    LATERAL turnwheel_append(c::jsonb, packed, checkpoint) AS reply ORDER BY n"""
_READ = """
    SELECT a.length, a.snapshots FROM turnwheel_runs r LEFT JOIN LATERAL (
        SELECT * FROM turnwheel_appends WHERE number = r.number AND length > %(start)s
        AND length <= coalesce((
            SELECT min(length) FROM turnwheel_appends
            WHERE number = r.number AND length >= %(stop)s
        ), r.length) ORDER BY length
    ) a ON true WHERE id = %(id)s ORDER BY a.length"""
_READ_MANY = """
    SELECT id, a.length, a.snapshots FROM turnwheel_runs r, LATERAL (
        SELECT * FROM turnwheel_appends WHERE number = r.number ORDER BY length
    ) a WHERE id = ANY(%s::text[]) ORDER BY r.number, a.length"""
_LEASE = "SELECT * FROM turnwheel_lease(%s, %s, %s::float8)"
_RENEW_MANY = "SELECT * FROM turnwheel_renew(%s)"
_READ_CHECKPOINTED = "SELECT * FROM turnwheel_read_checkpointed(%s, %s::bigint)"


class PostgresStore:
    """Keeps runs in tables named `turnwheel_*`, through a pool of `pool_size` connections.

    Renewals and subscriptions have one more each. After a lost connection, a call is tried again
    for `retry_seconds`.
    """

    def __init__(
        self,
        url: str,
        *,
        create: bool = True,
        pool_size: int = 10,
        retry_seconds: float = _remote.RETRY_SECONDS,
    ) -> None:
        self._db = Database(url, create=create, pool_size=pool_size, retry_seconds=retry_seconds)
        self.notifies = self._db.is_direct

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        packed = _sql.pack(commit.snapshots)
        if _rules.is_step(commit):
            step = *_step_values(commit), packed
            [(done,)] = self._db.rows(_STEP, step, prepare=True, reuse_cursor=True)
            if done:
                return ()
        values = _describe(commit), packed, commit.checkpoint
        [reply] = self._db.rows(_APPEND, values, prepare=True)
        return _rules.single_outcome([_outcome(commit, reply)])

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        """Append to several runs in one transaction. Each gets its signals or its refusal."""
        return _rules.send_batch(self._append_many, commits)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        rows = self._db.rows(_READ, {"id": run_id, "start": start, "stop": stop})
        if not rows:
            raise _rules.not_found(run_id)
        return _sql.snapshots(run_id, (row for row in rows if row[0] is not None), start, stop)

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        return _sql.histories(self._db.rows(_READ_MANY, [[*run_ids]]))

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        rows = self._db.rows(_READ_CHECKPOINTED, (run_id, stop), prepare=True)
        if not rows:
            raise _rules.not_found(run_id)
        divide = next(index for index, (_, data) in enumerate(rows) if data is None)
        tail = _sql.snapshots(run_id, rows[divide + 1 :], rows[divide][0], stop)
        return [data for _, data in rows[:divide]], tail

    def list(self, query: Query, /) -> Page:
        return _sql.page(self._db.rows(*_DIALECT.select(query)), query)

    def list_due(self, query: Query, now_ms: int) -> Page:
        return _sql.page(self._db.rows(*_DIALECT.select(query, now_ms)), query)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        [reply] = self._db.rows(_LEASE, (run_id, token, seconds))
        return _rules.single_outcome([_renewal(run_id, reply)])

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        return _rules.send_batch(self._renew_many, leases)

    def release(self, run_id: str, token: str) -> None:
        self._db.rows(_LEASE, (run_id, token, None))

    def signal(self, run_id: str, data: bytes) -> None:
        values = run_id, secrets.token_hex(16), data
        [(found,)] = self._db.rows("SELECT turnwheel_signal(%s, %s, %b)", values)
        if not found:
            raise _rules.not_found(run_id)

    def delete(self, run_id: str) -> None:
        for run in self._db.rows("SELECT id, number FROM turnwheel_runs WHERE id = %s", (run_id,)):
            self._db.rows("SELECT turnwheel_delete(%s, %s)", run)

    def publish(self, topic: str, data: bytes) -> None:
        """Send `data` to the topic's subscribers. If the server is out of reach, it is dropped."""
        self._db.publish(topic, data)

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> Callable[[], None]:
        """Call `receive` on the listening thread, until the returned function is called."""
        return self._db.subscribe(topic, receive)

    def close(self) -> None:
        self._db.close()

    def _append_many(self, commits: Sequence[Commit]) -> Sequence[_rules.Outcome]:
        # Every batch locks runs in the order of their ids, so batches cannot deadlock.
        order = sorted(range(len(commits)), key=lambda index: commits[index].run_id)
        columns = (
            [_describe(commits[index]) for index in order],
            [_sql.pack(commits[index].snapshots) for index in order],
            [commits[index].checkpoint for index in order],
        )
        replies = dict(zip(order, self._db.rows(_APPEND_MANY, columns), strict=True))
        return [_outcome(commit, replies[index]) for index, commit in enumerate(commits)]

    def _renew_many(self, leases: Sequence[_rules.Lease]) -> Sequence[_rules.Outcome]:
        outcomes: list[_rules.Outcome] = [()] * len(leases)
        for index, *reply in self._db.urgent_rows(_RENEW_MANY, [_remote.to_json(leases).decode()]):
            outcomes[index] = _renewal(leases[index][0], reply)
        return outcomes


def _step_values(commit: Commit) -> tuple[object, ...]:
    run, stop = commit.summary, commit.seq + len(commit.snapshots)
    return commit.run_id, commit.token, commit.seq, stop, _index.phase_of(run), *_sql.progress(run)


def _describe(commit: Commit) -> str:
    """All of a commit but its snapshots, as JSON."""
    fields = {
        "run_id": commit.run_id,
        "seq": commit.seq,
        "stop": commit.seq + len(commit.snapshots),
        "token": commit.token,
        "take": commit.take,
        "release": commit.release,
        "ack": commit.ack,
        "summary": commit.summary,
        "phase": _index.phase_of(commit.summary),
        "tags": None if commit.seq else _index.tags_of(commit.summary),
    }
    return _remote.to_json(fields).decode()


def _outcome(commit: Commit, reply: Sequence[Any]) -> _rules.Outcome:
    accepted, length, numbers, data = reply
    return tuple(map(Signal, numbers, data)) if accepted else _remote.refusal(commit, length)


def _renewal(run_id: str, reply: Sequence[Any]) -> _rules.Outcome:
    accepted, length, numbers, data = reply
    return tuple(map(Signal, numbers, data)) if accepted else _remote.lease_refusal(run_id, length)
