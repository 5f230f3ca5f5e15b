"""The store protocol as calls to the functions in format_1.sql."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from turnwheel import AgentError, Commit, Page, Query, Signal
from turnwheel_stores import _index, _remote, _rules, _sql
from turnwheel_stores.postgres.database import Database

_DIALECT = _sql.Dialect(
    tags="turnwheel_tags", runs="turnwheel_runs r", now="turnwheel_now()", parameter="%({})s"
)
_STEP = "SELECT turnwheel_step(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %b)"
_APPEND = "SELECT * FROM turnwheel_append(%s, %b)"
_APPEND_MANY = """
    SELECT reply.* FROM unnest(%b::text[], %b::bytea[]) WITH ORDINALITY AS batch (c, packed, n),
    LATERAL turnwheel_append(c::jsonb, packed) AS reply ORDER BY n"""
_READ = """
    SELECT a.length, a.snapshots FROM turnwheel_runs r LEFT JOIN LATERAL (
        SELECT * FROM turnwheel_appends WHERE number = r.number AND length > %(start)s
        AND length <= coalesce((
            SELECT min(length) FROM turnwheel_appends
            WHERE number = r.number AND length >= %(stop)s
        ), r.length) ORDER BY length
    ) a ON true WHERE id = %(id)s ORDER BY a.length"""
_LEASE = "SELECT * FROM turnwheel_lease(%s, %s, %s::float8)"


class PostgresStore:
    """Keeps runs in tables named `turnwheel_*`, through at most `pool_size` connections.

    After a lost connection, a call is tried again for `retry_seconds`.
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

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        packed = _sql.pack(commit.snapshots)
        if _rules.is_step(commit):
            [(done,)] = self._db.rows(_STEP, (*_step_values(commit), packed), prepare=True)
            if done:
                return ()
        [reply] = self._db.rows(_APPEND, (_describe(commit), packed))
        outcome = _outcome(commit, reply)
        if isinstance(outcome, AgentError):
            raise outcome
        return outcome

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[Sequence[Signal] | AgentError]:
        """Append to several runs in one transaction. Each gets its signals or its refusal."""
        # Every process locks runs in the same order, so batches cannot deadlock.
        order = sorted(range(len(commits)), key=lambda index: commits[index].run_id)
        described = [_describe(commits[index]) for index in order]
        packed = [_sql.pack(commits[index].snapshots) for index in order]
        replies = dict(zip(order, self._db.rows(_APPEND_MANY, (described, packed)), strict=True))
        return [_outcome(commit, replies[index]) for index, commit in enumerate(commits)]

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        rows = self._db.rows(_READ, {"id": run_id, "start": start, "stop": stop})
        if not rows:
            raise _rules.not_found(run_id)
        return _sql.snapshots(run_id, (row for row in rows if row[0] is not None), start, stop)

    def list(self, query: Query, /) -> Page:
        return _sql.page(self._db.rows(*_DIALECT.select(query)), query)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        [(accepted, length, numbers, data)] = self._db.rows(_LEASE, (run_id, token, seconds))
        if not accepted:
            raise _rules.lease_lost(run_id) if length else _rules.not_found(run_id)
        return tuple(map(Signal, numbers, data))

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

    def close(self) -> None:
        self._db.close()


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


def _outcome(commit: Commit, reply: Sequence[Any]) -> Sequence[Signal] | AgentError:
    accepted, length, numbers, data = reply
    return tuple(map(Signal, numbers, data)) if accepted else _remote.refusal(commit, length)
