"""The default store: one SQLite file, shared safely by threads and processes.

`_sqlite_schema` describes the tables.
"""

from __future__ import annotations

import itertools
import os
import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from sqlite3 import Connection
from time import monotonic, sleep, time
from typing import NamedTuple, TypeVar, TypeVarTuple

import msgspec

from turnwheel import (
    Commit,
    ConfigError,
    Page,
    Query,
    RunSummary,
    Signal,
    Store,
    StoreError,
    after_fork,
)
from turnwheel_stores import _index, _rules, _sql
from turnwheel_stores._rules import FORMAT

APPLICATION_ID = int.from_bytes(b"Turn")
LOCK_TIMEOUT = 30.0
# Only the first quarter or so of a rewrite can be stopped. It gets this share of the lock timeout.
_REWRITE_SHARE = 0.15
# The log is copied into the file, and used again, after this many writes or bytes. A sync takes
# about twice as long while the log grows, so it pays to keep it short.
_LOG_WRITES, _LOG_BYTES = 256, 4 << 20
# The log is measured once in this many writes, because a stat slows the next sync on Linux.
_MEASURE_EVERY = 16

_Places = set[_index.Place]
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_BAD_VALUES = (
    sqlite3.DataError,
    sqlite3.IntegrityError,
    sqlite3.ProgrammingError,
    OverflowError,
    UnicodeError,
)
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "Another process holds its lock. End that, or raise '?timeout=SECONDS'.",
    sqlite3.SQLITE_FULL: "Free some space, then continue the run.",
    sqlite3.SQLITE_READONLY: "Make the file and its folder writable.",
    sqlite3.SQLITE_CANTOPEN: "Check the path, and the permissions of the file and its folder.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
    sqlite3.SQLITE_NOTADB: "Check the path.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
}

# Each run has this many positions in `appends`, `checkpoints` and `signals`.
_SPAN = 1 << 32
_IN_RUN = f"position > number * {_SPAN} AND position < (number + 1) * {_SPAN}"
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


def open_store(url: str, *, create: bool = True) -> Store:
    """Open `sqlite:///relative.db` or `sqlite:////absolute.db`. The path is taken as written."""
    found = re.fullmatch(
        r"sqlite:///(?P<path>[^?]+)(\?timeout=(?P<timeout>[0-9]{1,6}(\.[0-9]+)?))?", url, re.I
    )
    if not found or found["path"] == ":memory:":
        raise ConfigError(
            "A SQLite URL is 'sqlite:///relative.db' or 'sqlite:////absolute.db', optionally with"
            " '?timeout=SECONDS'. For a store in memory, use 'memory:'."
        )
    timeout = float(found["timeout"] or LOCK_TIMEOUT)
    return SQLiteStore(found["path"], create=create, timeout=timeout)


class SQLiteStore:
    """Keeps runs in the file at `path`. A write waits `timeout` seconds for other processes."""

    def __init__(
        self, path: str | os.PathLike[str], *, create: bool = True, timeout: float = LOCK_TIMEOUT
    ) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self._file = _File(self.path, create=create, timeout=timeout)
        self._timeout = timeout

    @property
    def indexes_questions(self) -> bool:
        return self._file.format == FORMAT

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        return self._file.write(_append, commit)

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        """Append to several runs with one sync. Each gets its signals or its refusal."""
        return _rules.send_batch(lambda batch: self._file.write(_append_many, batch), commits)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        return self._file.run(_read, run_id, start, stop)

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        return self._file.run(_read_many, run_ids)

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        if self._file.format < FORMAT:  # Its checkpoints, if it has any, may be another run's.
            return [], self.read(run_id, 0, stop)
        return self._file.run(_read_checkpointed, run_id, stop)

    def list(self, query: Query, /) -> Page:
        return self._file.run(_list, self._file.format, query, None)

    def list_due(self, query: Query, now_ms: int) -> Page:
        return self._file.run(_list, self._file.format, query, now_ms)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        return _rules.single_outcome(self.renew_many([(run_id, token, seconds)]))

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        return _rules.send_batch(lambda batch: self._file.write(_renew_many, batch), leases)

    def release(self, run_id: str, token: str) -> None:
        free = "UPDATE runs SET lease_until = NULL WHERE id = ? AND token = ?"
        self._file.write(lambda db: db.execute(free, (run_id, token)).close())

    def signal(self, run_id: str, data: bytes) -> None:
        self._file.write(_signal, run_id, data)

    def read_signals(self, run_id: str) -> Sequence[Signal]:
        return self._file.run(_signals, run_id)

    def delete(self, run_id: str) -> None:
        self._file.write(_delete, run_id)

    def purge(self) -> None:
        """Rewrite the file and empty its log, so that nothing deleted can be read."""
        # Deleting zeroes a row, but not the old copies that SQLite leaves when it moves rows.
        unfinished = f"The runs are deleted, but parts of them are still readable in {self.path}"
        if not self._file.write(_rewrite, self._timeout * _REWRITE_SHARE):
            raise StoreError(
                f"{unfinished}, which is too large to rewrite within its lock timeout of"
                f" {self._timeout:g} seconds. To finish the wipe, stop the other writers and erase"
                " again with '?timeout=86400' at the end of the store's URL."
            )
        deadline = monotonic() + self._timeout
        while not self._file.run(self._file.empty_log):
            if monotonic() >= deadline:
                raise StoreError(
                    f"{unfinished}, because another process is in a long transaction, as a backup"
                    " or a replicator is. To finish the wipe, stop that and erase again."
                )
            sleep(0.05)

    def close(self) -> None:
        self._file.close()


class _Head(NamedTuple):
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
    def places(self) -> _Places:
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
    expected = commit.seq, len(snapshots), commit.run_id, commit.token, _index.phase_of(commit)
    return db.execute(_STEP, (*expected, *_sql.progress(run), _sql.pack(snapshots))).rowcount == 1


def _apply(db: Connection, commit: Commit) -> Sequence[Signal]:
    """Any append, inside a write transaction."""
    head, now = _head(db, commit.run_id) or _create(db, commit), time()
    if not _rules.can_append(head, commit, now):
        ours = head.token == commit.token
        tail = _snapshots(db, commit.run_id, head.number, commit.seq, None) if ours else ()
        if not _rules.is_repeat(head, commit, tail):
            raise _rules.conflict(commit, head.length)
        return () if head.lease_until is None else _signals(db, commit.run_id)

    _write_snapshots(db, head, commit)
    acked = max(head.signals_acked, min(commit.ack, head.signals_sent))
    if acked > head.signals_acked:
        db.execute("DELETE FROM signals WHERE position BETWEEN ?1 AND ?1 + ?2", (head.base, acked))
    lease_until = head.lease_until if commit.take is None else now + commit.take
    run, phase = commit.summary, _index.phase_of(commit)
    if commit.release and acked < head.signals_sent:
        phase |= 1  # If the writer dies, a worker must take in the signals.
    elif commit.release:
        lease_until = None
    db.execute(
        """UPDATE runs SET (phase, wake_at_ms, token, lease_until, signals_acked) = (?, ?, ?, ?, ?)
        WHERE number = ?""",
        (phase, run.wake_at_ms, commit.token, lease_until, acked, head.number),
    )
    places = _index.places(phase, run.created_at_ms, run.wake_at_ms)
    _move_in_index(db, run, head.number, head.places if head.length else set(), places)
    return _signals(db, commit.run_id) if acked < head.signals_sent else ()


def _create(db: Connection, commit: Commit) -> _Head:
    deleted = "SELECT 1 FROM tombstones WHERE token = ?"
    if commit.seq or db.execute(deleted, (commit.token,)).fetchone():
        raise _rules.not_found(commit.run_id)
    run, phase = commit.summary, _index.phase_of(commit)
    labels = msgspec.json.encode(dict(run.labels)).decode()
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
    db: Connection, run: RunSummary, number: int, old: _Places, new: _Places
) -> None:
    """Move the run in the index, from the `old` places to the `new`."""
    for statement, places in (
        ("DELETE FROM tags WHERE (tag, phase, created_at_ms, number) = (?, ?, ?, ?)", old - new),
        ("INSERT INTO tags VALUES (?, ?, ?, ?)", new - old),
    ):
        for place in places:
            db.executemany(statement, [(tag, *place, number) for tag in _index.tags_of(run)])


def _list(db: Connection, format: int, query: Query, due_at_ms: int | None) -> Page:
    select, values = _DIALECT.in_format(format).select(query, due_at_ms)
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
    return [data for _, data in rows], _snapshots(db, run_id, head.number, covered, stop)


def _read(db: Connection, run_id: str, start: int, stop: int | None) -> list[bytes]:
    db.execute("BEGIN")
    if not (found := db.execute("SELECT number FROM runs WHERE id = ?", (run_id,)).fetchone()):
        raise _rules.not_found(run_id)
    return _snapshots(db, run_id, found[0], start, stop)


def _read_many(db: Connection, run_ids: Sequence[str]) -> dict[str, list[bytes]]:
    select = f"""SELECT id, position - number * {_SPAN}, snapshots FROM runs JOIN appends
        ON {_IN_RUN}
        WHERE id IN ({", ".join("?" * len(run_ids))}) ORDER BY id, position"""
    return _sql.histories(db.execute(select, run_ids).fetchall())


def _snapshots(
    db: Connection, run_id: str, number: int, start: int, stop: int | None
) -> list[bytes]:
    select = f"""SELECT position - ?1, snapshots FROM appends
        WHERE position > ?1 + ?2 AND position < ?1 + {_SPAN} ORDER BY position"""
    with closing(db.execute(select, (number * _SPAN, min(start, _SPAN)))) as rows:
        return _sql.snapshots(run_id, rows, start, stop)


def _signals(db: Connection, run_id: str) -> list[Signal]:
    select = f"""SELECT position - number * {_SPAN}, data FROM runs JOIN signals
        ON {_IN_RUN} WHERE id = ? ORDER BY position"""
    return [Signal(*row) for row in db.execute(select, (run_id,))]


def _renew_many(db: Connection, leases: Sequence[_rules.Lease]) -> list[_rules.Outcome]:
    db.execute("BEGIN IMMEDIATE")
    return [_rules.outcome_of(_renew, db, *lease) for lease in leases]


def _renew(db: Connection, run_id: str, token: str, seconds: float) -> list[Signal]:
    head = _find(db, run_id)
    if head.token != token or head.lease_until is None:
        raise _rules.lease_lost(run_id)
    db.execute("UPDATE runs SET lease_until = ? WHERE number = ?", (time() + seconds, head.number))
    return _signals(db, run_id) if head.signals_acked < head.signals_sent else []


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
            for table in ("appends", "signals")  # A trigger deletes the checkpoints.
        ),
        "DELETE FROM runs WHERE number = ?1",
    ):
        db.execute(statement, (head.number,))


def _rewrite(db: Connection, seconds: float) -> bool:
    """Build the file again from its live rows. Give up if collecting them takes over `seconds`."""
    db.execute("BEGIN IMMEDIATE")  # The time starts once other writers have had their turn.
    db.rollback()
    deadline = monotonic() + seconds
    db.set_progress_handler(lambda: monotonic() > deadline, 200)
    try:
        db.execute("VACUUM")
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_INTERRUPT:
            raise
        return False
    finally:
        db.set_progress_handler(None, 0)
    return True


class _File:
    """One connection, used by one thread at a time and opened again after `close`."""

    def __init__(self, path: Path, *, create: bool, timeout: float) -> None:
        self.path = path
        self.format = 0
        self._writes = itertools.count(1)
        self._log_path = f"{os.path.realpath(path)}-wal"
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._copier: Connection | None = None  # This one only copies the log into the file.
        # Closing any descriptor drops all of the process's locks on that file, so no other
        # thread may connect between the creation of the file and the closing of that descriptor.
        with _files_lock:
            _files.add(self)
            try:
                if create:
                    _create_privately(path)
            except (OSError, ValueError) as error:
                raise self._failure(error) from error
        with self._lock:
            self._connection = self._connect(create)

    def run(
        self, work: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `work` with the connection. A transaction that it begins ends with it."""
        with self._lock:
            connection = self._connection = self._connection or self._connect(create=False)
            try:
                with connection:
                    return work(connection, *arguments)
            except (sqlite3.Error, OverflowError, UnicodeError) as error:
                raise self._failure(error) from error

    def write(
        self, work: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """The same for work that writes, which needs the current format and room in the log."""
        if self.format < FORMAT:
            self.run(self._migrate)
        writes = next(self._writes)
        is_measured = writes % _MEASURE_EVERY == 1  # So is the first, which may be the only one.
        if writes % _LOG_WRITES == 0 or (is_measured and self._log_size() > _LOG_BYTES):
            self.run(self._copy_log)
        return self.run(work, *arguments)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _copy_log(self, connection: Connection) -> None:
        # Before 3.51.3, a commit by another connection during a checkpoint can corrupt the file
        # (https://sqlite.org/wal.html#walresetbug). So SQLite's own checkpoints are off, and this
        # one runs under the write lock. A connection in a transaction cannot run it itself.
        self._copier = self._copier or self._connect(create=False)
        connection.execute("BEGIN IMMEDIATE")
        self._copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        connection.rollback()

    def empty_log(self, connection: Connection) -> bool:
        """Copy the log into the file, and cut off what it held. A reader can prevent that."""
        # wal_checkpoint(TRUNCATE) goes on without the write lock if it cannot get it. Here, a
        # write that changes nothing starts the log again, and leaves one page in it.
        self._copy_log(connection)
        connection.execute("PRAGMA journal_size_limit = 0").fetchall()
        try:
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        finally:
            connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}").fetchall()
        [(page_size,)] = connection.execute("PRAGMA page_size")
        return bool(self._log_size() < 2 * page_size)

    def _log_size(self) -> int:
        try:
            return os.stat(self._log_path).st_size
        except OSError:  # There is no log while nothing is connected.
            return 0

    def _disconnect(self) -> None:
        for connection in filter(None, (self._copier, self._connection)):
            connection.close()
        self._copier = self._connection = None

    def _connect(self, create: bool) -> Connection:
        try:
            if not self.path.exists():
                raise _rules.no_store(self.path)
            with ExitStack() as on_failure:
                connection = sqlite3.connect(
                    f"{self.path.as_uri()}?mode=rw",
                    uri=True,
                    timeout=self._timeout,
                    isolation_level=None,
                    check_same_thread=False,
                )
                on_failure.callback(connection.close)
                self._prepare(connection, create)
                on_failure.pop_all()
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        return connection

    def _prepare(self, connection: Connection, create: bool) -> None:
        self.format = self._read_format(connection)
        _rules.check_format(self.path, self.format, create)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the cache.
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        self._enter_wal_mode(connection)
        if create and self.format < FORMAT:
            self._migrate(connection)

    def _migrate(self, connection: Connection) -> None:
        from turnwheel_stores._sqlite_schema import migrate

        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if self._read_format(connection) < FORMAT:
                migrate(connection)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {FORMAT}")
        self.format = FORMAT

    def _read_format(self, connection: Connection) -> int:
        """The file's format; 0 if it is empty. Refuses a file that this code must not touch."""
        owner, version, tables = connection.execute(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version"""
        ).fetchone()
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(
                f"{self.path} is another program's database. Give Turnwheel a file of its own."
            )
        return int(version)

    def _enter_wal_mode(self, connection: Connection) -> None:
        # When several processes make this switch at once, SQLite fails without waiting.
        deadline = monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                    raise
                sleep(0.005)

    def _failure(self, error: Exception) -> StoreError:
        remedy = _REMEDIES.get(_code(error), "")
        kind = _rules.Unstorable if isinstance(error, _BAD_VALUES) else StoreError
        return kind(f"The SQLite store {self.path} failed: {error}. {remedy}".rstrip())


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _create_privately(path: Path) -> None:
    """SQLite gives the -wal and -shm files the permissions of the main one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


# A child inherits SQLite's record of the locks that it holds, but not the locks. Even a fresh
# connection there could lose commits, so every connection is closed before a fork.
_files: weakref.WeakSet[_File] = weakref.WeakSet()
_files_lock = threading.Lock()
_forking = threading.local()


def _before_fork() -> None:
    held = _forking.held = ExitStack()
    held.enter_context(_files_lock)
    for file in list(_files):
        held.enter_context(file._lock)
        file._disconnect()


def _after_fork() -> None:
    _forking.held.close()


after_fork(_after_fork, before=_before_fork, in_parent=_after_fork)
