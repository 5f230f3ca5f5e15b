"""Writes runs to a SQLite file as plain tables, for SQL and Datasette."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from attrs import define
from sqlite_utils import Database

from turnwheel.errors import InvalidValue, RunNotFound, StoreError
from turnwheel.history.search import TOKENS, stats_of
from turnwheel.history.story import Digest, story_of
from turnwheel.kernel.codec import fold
from turnwheel.kernel.results import summary_of
from turnwheel.kernel.state import RunState
from turnwheel.records.runs import COMPLETED
from turnwheel.records.store import RunSummary
from turnwheel.records.values import json_text
from turnwheel.records.wording import moment

log = logging.getLogger("turnwheel")
Row = dict[str, Any]
_APPLICATION_ID = int.from_bytes(b"TwD1")
_VERSION = 3
# The mark outlasts a dump that is killed before its wipe.
_MARK_FOR_WIPING = "CREATE TABLE IF NOT EXISTS wipe_due (unused)"
_RUNS_PER_TRANSACTION = 200


def _columns(kind: type, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_RUNS = {
    **_columns(str, "id agent_id version status stop_reason request output created updated"),
    **_columns(int, "steps total_tokens tool_errors rejections waited_ms seq"),
    "cost": float,
    **_columns(str, "labels context parent_id forked_from"),
}
_PARTS = {
    "steps": {
        **_columns(str, "model error"),
        **_columns(int, f"step is_compaction took_ms {' '.join(TOKENS)}"),
        "cost": float,
    },
    "messages": {
        **_columns(str, "role content narration tool call_id files"),
        **_columns(int, "position is_error is_waiting"),
    },
    "calls": {
        **_columns(str, "call_id tool outcome input result"),
        **_columns(int, "step took_ms waited_ms"),
    },
}
_SEARCHED = {"messages": ["content", "narration"], "calls": ["input"]}


@define
class Dumped:
    """How many runs were written, were there already, and were dropped."""

    written: int = 0
    unchanged: int = 0
    dropped: int = 0


def dump(
    path: str | Path, runs: Iterable[RunSummary], read: Callable[..., Sequence[bytes]]
) -> Dumped:
    """Bring the file up to date with `runs`, and drop the runs that `read` no longer finds."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    try:
        with closing(sqlite3.connect(path)) as connection:
            return _update(_prepared(Database(connection), path), iter(runs), read)
    except sqlite3.Error as error:
        raise StoreError(f"Cannot write the dump {path}: {error}.") from None


def _prepared(db: Database, path: str | Path) -> Database:
    if db.table_names() and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise InvalidValue(f"{path} is a database, but not a dump. Name a new file.")
    if not db.table_names():
        with db.atomic():
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.table("runs").create(_RUNS, pk="id")
            for name, columns in _PARTS.items():
                table = db.table(name).create(
                    {"id": int, "run_id": str, **columns},
                    pk="id",
                    foreign_keys=[("run_id", "runs", "id")],
                )
                table.create_index(["run_id"])
                if name in _SEARCHED:
                    table.enable_fts(_SEARCHED[name], create_triggers=True)
    if db.execute("PRAGMA user_version").fetchone()[0] != _VERSION:
        with db.atomic():
            db.execute("UPDATE runs SET seq = -1")  # Each run is written again, as it reads today.
            db.execute(_MARK_FOR_WIPING)
            db.execute(f"PRAGMA user_version = {_VERSION}")
    db.execute("CREATE TEMP TABLE seen (id TEXT PRIMARY KEY)")
    return db


def _update(db: Database, runs: Iterator[RunSummary], read: Callable[..., Any]) -> Dumped:
    done = Dumped()
    while batch := [*islice(runs, _RUNS_PER_TRANSACTION)]:
        with db.atomic():
            for run in batch:
                held = db.execute("SELECT seq, created FROM runs WHERE id = ?", [run.id]).fetchone()
                try:
                    if held == (run.seq, _time(run.created_at_ms)):
                        done.unchanged += 1
                    else:
                        _write(db, run, read(run.id))
                        done.written += 1
                        if held and held[1] != _time(run.created_at_ms):  # Its id was used again.
                            db.execute(_MARK_FOR_WIPING)
                    db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [run.id])
                except RunNotFound:  # It was deleted meanwhile.
                    continue
                except StoreError as error:
                    log.error("Run %r is left out. %s", run.id, error)
    with db.atomic():
        unseen = db.execute("SELECT id, created FROM runs WHERE id NOT IN seen").fetchall()
        for run_id, created in unseen:
            if not _is_stored(run_id, created, read):
                _remove(db, run_id)
                db.execute(_MARK_FOR_WIPING)
                done.dropped += 1
    if db.table("wipe_due").exists():
        # The search index keeps the words of removed rows, and the file keeps their bytes.
        with db.atomic():
            for name in _SEARCHED:
                db.table(name).rebuild_fts()
        db.vacuum()
        db.table("wipe_due").drop()
    return done


def _is_stored(run_id: str, created: str, read: Callable[..., Any]) -> bool:
    """A deleted run's id may have been used again, as a chat's is."""
    try:
        # A fork is created after its first snapshot, so only a mismatch needs the whole run.
        states = (fold(run_id, read(run_id, seq)) for seq in (0, None))
        return any(_time(state.origin.created_at_ms) == created for state in states)
    except RunNotFound:
        return False
    except StoreError as error:
        log.error("Run %r stays as it was last dumped. %s", run_id, error)
        return True


def _remove(db: Database, run_id: str) -> None:
    for name in _PARTS:
        db.execute(f"DELETE FROM {name} WHERE run_id = ?", [run_id])
    db.execute("DELETE FROM runs WHERE id = ?", [run_id])


def _write(db: Database, run: RunSummary, snapshots: Sequence[bytes]) -> None:
    # The run may have moved on since it was listed, and its rows must agree with each other.
    state = fold(run.id, snapshots)
    digest = story_of(run.id, snapshots).digest(summary_of(state))
    tables = {"runs": [_run_row(digest, state)], **_part_rows(digest, state)}
    _remove(db, run.id)
    for name, rows in tables.items():
        if rows:
            marks = ", ".join(f":{column}" for column in rows[0])
            db.conn.executemany(f"INSERT INTO {name} ({', '.join(rows[0])}) VALUES ({marks})", rows)


def _row(columns: Iterable[str], source: object, **given: Any) -> Row:
    """Each column that is not `given` is the attribute of that name."""
    return {name: getattr(source, name) for name in columns if name not in given} | given


def _run_row(digest: Digest, state: RunState) -> Row:
    run, output = digest.run, state.output if state.status is COMPLETED else None
    (own,) = stats_of([digest])  # A summary's totals include children, which have their own rows.
    return _row(
        _RUNS,
        run,
        **_row(("total_tokens", "cost", "tool_errors", "rejections", "waited_ms"), own),
        **_row(("version", "stop_reason", "request"), digest),
        status=run.status.value,
        output=output if isinstance(output, str | None) else json_text(output),
        created=_time(run.created_at_ms),
        updated=_time(run.updated_at_ms),
        steps=run.step_count,
        labels=json_text(run.labels),
        context=json_text(state.context),
    )


def _part_rows(digest: Digest, state: RunState) -> dict[str, list[Row]]:
    conversation, rows = state.conversation, {name: list[Row]() for name in _PARTS}

    def add(table: str, source: object, **given: Any) -> None:
        rows[table].append(_row(_PARTS[table], source, run_id=state.id, **given))

    for attempt in digest.requests:
        tokens = {name: attempt.usage.get(name, 0) for name in TOKENS}
        add("steps", attempt, **tokens, cost=attempt.usage.get("cost"))
    for position, each in enumerate([*conversation.messages, *conversation.waiting]):
        place = {"position": position, "is_waiting": position >= len(conversation.messages)}
        files = json_text([file.name for file in each.files]) if each.files else None
        add("messages", each, **place, tool=each.name, call_id=each.tool_call_id, files=files)
    for call in digest.own_calls:
        add("calls", call, call_id=call.id, tool=call.name, input=json_text(call.input))
    return rows


def _time(ms: int) -> str:
    """UTC, in the form that SQLite's date functions read."""
    return f"{moment(ms, utc=True).removesuffix(' UTC')}.{ms % 1000:03}"
