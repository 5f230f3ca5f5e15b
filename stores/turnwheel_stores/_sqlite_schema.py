"""The SQLite schema. Migrations are only ever added, and each one raises `_rules.FORMAT` by one.

This module is apart so that a file that is up to date opens without importing sqlite-utils.
"""

import sqlite3

from sqlite_utils import Database, Migrations

migrations = Migrations("turnwheel")


def migrate(connection: sqlite3.Connection) -> None:
    """Apply what is pending, inside the caller's transaction."""
    migrations.apply(Database(connection, execute_plugins=False))


@migrations()
def format_1(db: Database) -> None:
    # This table holds what a step does not change.
    db.execute("""
        CREATE TABLE runs (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            agent_id TEXT NOT NULL,
            created_at_ms INTEGER NOT NULL,
            labels TEXT NOT NULL,
            parent_id TEXT,
            forked_from TEXT,
            phase INTEGER NOT NULL,
            first_token TEXT NOT NULL,
            token TEXT NOT NULL,
            lease_until REAL,
            signals_sent INTEGER NOT NULL DEFAULT 0,
            signals_acked INTEGER NOT NULL DEFAULT 0
        )""")
    # `position` is (run number << 32) + the run's length after this append. A run's last row
    # holds its changing index fields, so that a step writes one row in one table.
    db.execute("""
        CREATE TABLE appends (
            position INTEGER PRIMARY KEY CHECK (position > 0),
            status TEXT NOT NULL,
            seq INTEGER NOT NULL,
            updated_at_ms INTEGER NOT NULL,
            step_count INTEGER NOT NULL,
            total_tokens INTEGER NOT NULL,
            cost REAL,
            snapshots BLOB NOT NULL
        )""")
    # `position` is (run number << 32) + the signal's number.
    db.execute("CREATE TABLE signals (position INTEGER PRIMARY KEY, data BLOB NOT NULL)")
    db.execute("""
        CREATE TABLE tags (
            tag TEXT, phase INTEGER, created_at_ms INTEGER, number INTEGER,
            PRIMARY KEY (tag, phase, created_at_ms, number)
        ) WITHOUT ROWID""")
    db.execute("CREATE TABLE tombstones (token TEXT PRIMARY KEY) WITHOUT ROWID")


@migrations()
def format_2(db: Database) -> None:
    db.execute("ALTER TABLE runs ADD COLUMN wake_at_ms INTEGER")
    # `position` is (run number << 32) + the number of snapshots that the checkpoint covers.
    db.execute("CREATE TABLE checkpoints (position INTEGER PRIMARY KEY, data BLOB NOT NULL)")


@migrations()
def format_3(db: Database) -> None:
    db.execute("DROP TABLE IF EXISTS chores")
    # A process of release 0.1 that is still connected deletes a run without its checkpoints and
    # its wake time. The next run gets the same number, and must not inherit them.
    db.execute("""
        CREATE TRIGGER forget_checkpoints AFTER DELETE ON runs BEGIN
            DELETE FROM checkpoints
            WHERE position > old.number << 32 AND position < (old.number + 1) << 32;
        END""")
    db.execute("""
        CREATE TRIGGER forget_sleeper AFTER DELETE ON runs WHEN EXISTS (
            SELECT 1 FROM tags WHERE (tag, phase, created_at_ms, number)
            = ('all', 8, max(old.wake_at_ms, 0), old.number)
        ) BEGIN DELETE FROM tags WHERE phase = 8 AND number = old.number; END""")
    # That may have happened already. Checkpoints are derived, so each long run makes them again.
    db.execute("DELETE FROM checkpoints")
    db.execute("""
        DELETE FROM tags WHERE phase = 8 AND created_at_ms IS NOT (
            SELECT max(wake_at_ms, 0) FROM runs WHERE number = tags.number)""")
