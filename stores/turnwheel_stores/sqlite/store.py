"""The store protocol in SQLite's SQL. `migrations` describes the tables."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from sqlite3 import Connection
from time import time

from attrs import frozen

from turnwheel import Commit, Page, Query, RunSummary, Signal, StoreError
from turnwheel_stores import _index, _rules, _sql
from turnwheel_stores.sqlite.file import File

LOCK_TIMEOUT = 30.0

# Each run has this many positions in `appends`, `checkpoints` and `signals`.
_SPAN = 1 << 32
_LAST_POSITION = f"(SELECT max(position) FROM appends WHERE position < (r.number + 1) * {_SPAN})"
_DIALECT = _sql.Dialect(
    tags="tags",
    runs=f"runs r LEFT JOIN appends ON position = {_LAST_POSITION}",
    now=":now",
    parameter=":{}",
)
# This appends only if the run needs no other change. Otherwise the position is 0, which fails the
# table's check, so the row is ignored.
_STEP = f"""
    INSERT OR IGNORE INTO appends VALUES (coalesce((
        SELECT number * {_SPAN} + ?1 + ?2 FROM runs r
        WHERE id = ?3 AND token = ?4 AND lease_until NOT NULL AND phase = ?5
        AND wake_at_ms IS NULL
        AND signals_sent = signals_acked AND {_LAST_POSITION} = number * {_SPAN} + ?1
    ), 0), ?6, ?7, ?8, ?9, ?10, ?11, ?12)"""


class SQLiteStore:
    """Keeps runs in the file at `path`. A write waits `timeout` seconds for other processes."""

    def __init__(
        self, path: str | os.PathLike[str], *, create: bool = True, timeout: float = LOCK_TIMEOUT
    ) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self._file = File(self.path, create=create, timeout=timeout)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        return self._file.run(_append, commit)

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        """Append to several runs with one sync. Each gets its signals or its refusal."""
        return _rules.send_batch(lambda batch: self._file.run(_append_many, batch), commits)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        return self._file.run(_read, run_id, start, stop)

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        return self._file.run(_read_many, run_ids)

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        return self._file.run(_read_checkpointed, run_id, stop)

    def list(self, query: Query, /) -> Page:
        return self._file.run(_list, query, None)

    def list_due(self, query: Query, now_ms: int) -> Page:
        return self._file.run(_list, query, now_ms)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        return _rules.single_outcome(self.renew_many([(run_id, token, seconds)]))

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        return _rules.send_batch(lambda batch: self._file.run(_renew_many, batch), leases)

    def release(self, run_id: str, token: str) -> None:
        free = "UPDATE runs SET lease_until = NULL WHERE id = ? AND token = ?"
        self._file.run(lambda db: db.execute(free, (run_id, token)).close())

    def signal(self, run_id: str, data: bytes) -> None:
        self._file.run(_signal, run_id, data)

    def delete(self, run_id: str) -> None:
        self._file.run(_delete, run_id)

    def purge(self) -> None:
        """Wipe the file's unused space and empty its log, so that nothing deleted can be read."""
        if not self._file.purge():
            raise StoreError(
                f"Deleted runs are still readable in {self.path}, because another process is"
                " in a long transaction. End that, then purge again."
            )

    def close(self) -> None:
        self._file.close()


@frozen
class _Head:
    number: int
    length: int
    phase: int
    token: str
    lease_until: float | None
    signals_sent: int
    signals_acked: int
    created_at_ms: int
    wake_at_ms: int | None

    @property
    def base(self) -> int:
        return self.number * _SPAN

    @property
    def places(self) -> set[_index.Place]:
        return _index.places(self.phase, self.created_at_ms, self.wake_at_ms)


def _head(db: Connection, run_id: str) -> _Head | None:
    row = db.execute(
        f"""SELECT number, max(coalesce({_LAST_POSITION}, 0) - number * {_SPAN}, 0), phase, token,
        lease_until, signals_sent, signals_acked, created_at_ms, wake_at_ms
        FROM runs r WHERE id = ?""",
        (run_id,),
    ).fetchone()
    return _Head(*row) if row else None


def _find(db: Connection, run_id: str) -> _Head:
    if head := _head(db, run_id):
        return head
    raise _rules.not_found(run_id)


def _append(db: Connection, commit: Commit) -> Sequence[Signal]:
    if _try_step(db, commit):
        return ()
    db.execute("BEGIN IMMEDIATE")
    return _apply(db, commit)


def _append_many(db: Connection, commits: Sequence[Commit]) -> list[_rules.Outcome]:
    db.execute("BEGIN IMMEDIATE")
    return [
        () if _try_step(db, commit) else _rules.outcome_of(_apply, db, commit) for commit in commits
    ]


def _try_step(db: Connection, commit: Commit) -> bool:
    """Try the usual append, by an owner in mid-run, as a single statement."""
    if not _rules.is_step(commit):
        return False
    run, snapshots = commit.summary, commit.snapshots
    expected = commit.seq, len(snapshots), commit.run_id, commit.token, _index.phase_of(run)
    return db.execute(_STEP, (*expected, *_sql.progress(run), _sql.pack(snapshots))).rowcount == 1


def _apply(db: Connection, commit: Commit) -> Sequence[Signal]:
    """Any append, inside a write transaction."""
    head, now = _head(db, commit.run_id) or _create(db, commit), time()
    if not _rules.can_append(head, commit, now):
        ours = head.token == commit.token
        tail = _snapshots(db, commit.run_id, head, commit.seq, None) if ours else ()
        if not _rules.is_repeat(head, commit, tail):
            raise _rules.conflict(commit, head.length)
        return () if head.lease_until is None else _signals(db, head)

    _write_snapshots(db, head, commit)
    acked = max(head.signals_acked, min(commit.ack, head.signals_sent))
    if acked > head.signals_acked:
        db.execute("DELETE FROM signals WHERE position BETWEEN ?1 AND ?1 + ?2", (head.base, acked))
    lease_until = head.lease_until if commit.take is None else now + commit.take
    if commit.release and acked == head.signals_sent:
        lease_until = None
    run = _rules.summary_after(commit, acked < head.signals_sent)
    db.execute(
        """UPDATE runs SET (phase, wake_at_ms, token, lease_until, signals_acked) = (?, ?, ?, ?, ?)
        WHERE number = ?""",
        (_index.phase_of(run), run.wake_at_ms, commit.token, lease_until, acked, head.number),
    )
    old_places = head.places if head.length else set()
    _move_in_index(db, run, head.number, old_places, _index.places_of(run))
    return _signals(db, head)


def _create(db: Connection, commit: Commit) -> _Head:
    deleted = "SELECT 1 FROM tombstones WHERE token = ?"
    if commit.seq or db.execute(deleted, (commit.token,)).fetchone():
        raise _rules.not_found(commit.run_id)
    run, phase = commit.summary, _index.phase_of(commit.summary)
    labels = json.dumps(dict(run.labels), ensure_ascii=False)
    fixed = commit.run_id, run.agent_id, run.created_at_ms, labels, run.parent_id, run.forked_from
    number = db.execute(
        """INSERT INTO runs (id, agent_id, created_at_ms, labels, parent_id, forked_from, phase,
        first_token, token) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        (*fixed, phase, commit.token, commit.token),
    ).lastrowid
    assert number is not None
    return _Head(number, 0, phase, commit.token, None, 0, 0, run.created_at_ms, None)


def _write_snapshots(db: Connection, head: _Head, commit: Commit) -> None:
    row = head.base + commit.seq + len(commit.snapshots), *_sql.progress(commit.summary)
    if commit.snapshots:
        packed = _sql.pack(commit.snapshots)
        db.execute("INSERT INTO appends VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, packed))
    else:
        db.execute(
            """UPDATE appends SET (status, seq, updated_at_ms, step_count, total_tokens, cost)
            = (?2, ?3, ?4, ?5, ?6, ?7) WHERE position = ?1""",
            row,
        )
    if commit.checkpoint is not None:
        db.execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?)", (row[0], commit.checkpoint))


def _move_in_index(
    db: Connection,
    run: RunSummary,
    number: int,
    old: set[_index.Place],
    new: set[_index.Place],
) -> None:
    """Move the run in the index, from the `old` places to the `new`."""
    for statement, places in (
        ("DELETE FROM tags WHERE (tag, phase, created_at_ms, number) = (?, ?, ?, ?)", old - new),
        ("INSERT INTO tags VALUES (?, ?, ?, ?)", new - old),
    ):
        for place in places:
            db.executemany(statement, [(tag, *place, number) for tag in _index.tags_of(run)])


def _list(db: Connection, query: Query, due_at_ms: int | None) -> Page:
    select, values = _DIALECT.select(query, due_at_ms)
    return _sql.page(db.execute(select, {**values, "now": time()}).fetchall(), query)


def _read_checkpointed(
    db: Connection, run_id: str, stop: int | None
) -> tuple[list[bytes], list[bytes]]:
    db.execute("BEGIN")
    head = _find(db, run_id)
    rows = db.execute(
        """SELECT position - ?1, data FROM checkpoints
        WHERE position BETWEEN ?1 AND ?1 + ?2 ORDER BY position""",
        (head.base, head.length if stop is None else min(stop, head.length)),
    ).fetchall()
    covered = rows[-1][0] if rows else 0
    return [data for _, data in rows], _snapshots(db, run_id, head, covered, stop)


def _read(db: Connection, run_id: str, start: int, stop: int | None) -> list[bytes]:
    db.execute("BEGIN")
    return _snapshots(db, run_id, _find(db, run_id), start, stop)


def _read_many(db: Connection, run_ids: Sequence[str]) -> dict[str, list[bytes]]:
    select = f"""SELECT id, position - number * {_SPAN}, snapshots FROM runs JOIN appends
        ON position > number * {_SPAN} AND position < (number + 1) * {_SPAN}
        WHERE id IN ({", ".join("?" * len(run_ids))}) ORDER BY id, position"""
    return _sql.histories(db.execute(select, run_ids).fetchall())


def _snapshots(
    db: Connection, run_id: str, head: _Head, start: int, stop: int | None
) -> list[bytes]:
    select = """SELECT position - ?1, snapshots FROM appends
        WHERE position > ?1 + ?2 AND position <= ?1 + ?3 ORDER BY position"""
    with closing(db.execute(select, (head.base, min(start, head.length), head.length))) as rows:
        return _sql.snapshots(run_id, rows, start, stop)


def _signals(db: Connection, head: _Head) -> list[Signal]:
    if head.signals_sent == head.signals_acked:
        return []
    select = """SELECT position - ?1, data FROM signals
        WHERE position BETWEEN ?1 AND ?1 + ?2 ORDER BY position"""
    return [Signal(*row) for row in db.execute(select, (head.base, head.signals_sent))]


def _renew_many(db: Connection, leases: Sequence[_rules.Lease]) -> list[_rules.Outcome]:
    db.execute("BEGIN IMMEDIATE")
    return [_rules.outcome_of(_renew, db, *lease) for lease in leases]


def _renew(db: Connection, run_id: str, token: str, seconds: float) -> list[Signal]:
    head = _find(db, run_id)
    if head.token != token or head.lease_until is None:
        raise _rules.lease_lost(run_id)
    db.execute("UPDATE runs SET lease_until = ? WHERE number = ?", (time() + seconds, head.number))
    return _signals(db, head)


def _signal(db: Connection, run_id: str, data: bytes) -> None:
    db.execute("BEGIN IMMEDIATE")
    head = _find(db, run_id)
    db.execute("UPDATE runs SET signals_sent = signals_sent + 1 WHERE number = ?", (head.number,))
    db.execute("INSERT INTO signals VALUES (?, ?)", (head.base + head.signals_sent + 1, data))


def _delete(db: Connection, run_id: str) -> None:
    db.execute("BEGIN IMMEDIATE")
    if not (head := _head(db, run_id)):
        return
    # Only the fixed fields matter here, so a run whose appends are corrupt can still go.
    select = """SELECT id, agent_id, 'failed', 0, created_at_ms, 0, 0, 0, 0, 0, labels, parent_id,
        forked_from FROM runs WHERE id = ?"""
    run = _sql.summary(db.execute(select, (run_id,)).fetchone())
    _move_in_index(db, run, head.number, head.places, set())
    for statement in (
        "INSERT OR IGNORE INTO tombstones SELECT first_token FROM runs WHERE number = ?1",
        *(
            f"DELETE FROM {table} WHERE position > ?1 * {_SPAN} AND position < (?1 + 1) * {_SPAN}"
            for table in ("appends", "checkpoints", "signals")
        ),
        "DELETE FROM runs WHERE number = ?1",
    ):
        db.execute(statement, (head.number,))
