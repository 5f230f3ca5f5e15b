"""Stores of formats 1 and 2 open whole and continue, however their migration goes.

`format-1/` and `format-2/` hold dumps of PostgreSQL and Redis stores that releases 0.1 and 0.2
wrote, with the same runs as the SQLite files in `tests/project/`. Never regenerate them.
"""

import json
import lzma
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import msgspec
import psycopg
import pytest
import redis
from attrs import evolve
from click.testing import CliRunner

from tests.engine.test_reference_runs import on_the_crates_fields as on_stored_fields
from tests.project import format_2_agents
from tests.project.format_1_agents import KEY, build
from tests.project.stored_formats import Fixtures
from tests.project.test_format_1 import RESULTS, to_the_end
from tests.stores.commits import commit, in_processes
from turnwheel import Commit, Query, open_runs, open_store
from turnwheel.cli import main
from turnwheel.services.listing import asking
from turnwheel_stores.encrypted import EncryptedStore


def dump(format, name):
    file = Path(__file__).parent / f"format-{format}" / name
    return file.read_bytes() if format == 1 else lzma.decompress(Path(f"{file}.xz").read_bytes())


@pytest.fixture
def format():
    return 1


@pytest.fixture(params=["sqlite", "encrypted", "postgres", "pgbouncer", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def url(request, kind, format, tmp_path):
    """A store as an earlier release left it."""
    if kind in ("sqlite", "encrypted"):
        name = "runs.db" if kind == "sqlite" else "encrypted.db"
        return Fixtures(f"format-{format}").copied(name, tmp_path)
    url = request.getfixturevalue(f"{kind}_url")
    if kind == "redis":
        with redis.Redis.from_url(url, encoding_errors="surrogateescape") as client:
            for line in dump(format, "redis.jsonl").splitlines():
                client.execute_command(*json.loads(line))
    else:
        with psycopg.connect(request.getfixturevalue("postgres_url")) as connection:
            connection.execute(dump(format, "postgres.sql"))
    return url


@pytest.fixture
def reopen(url, kind):
    if kind == "encrypted":
        return lambda **options: EncryptedStore(open_store(url, **options), [KEY])
    return lambda **options: open_store(url, **options)


def stored_format(url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return int(client.get("turnwheel:format"))
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT max(format) FROM turnwheel_formats").fetchone()[0]


PLAIN_KINDS = pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
BOTH_FORMATS = pytest.mark.parametrize("format", [1, 2])


def check_whole_and_continue(store, kind):
    effects = []
    with build(store, lambda input, ctx: effects.append(input)) as agent:
        runs = store.list(Query())
        assert kind == "encrypted" or {run.id for run in runs} == set(RESULTS)
        assert store.list_due(Query(), 0) == store.list(Query(due=True))[::-1]
        for run in runs:
            assert store.read_checkpointed(run.id) == ([], store.read(run.id))
            if kind != "encrypted":
                expected = RESULTS[run.id]
                opened = json.loads(msgspec.json.encode(agent.runs.get(run.id, expected["seq"])))
                assert on_stored_fields(opened, expected) == expected
        assert to_the_end(agent, "paused-approval").run.status == "completed"
        assert len(effects) == 1

        [old] = store.list(Query(id_prefix="paused-approval"))
        asleep = evolve(old, wake_at_ms=5)
        store.append(Commit(old.id, old.seq + 1, [b"x"], asleep, "t", 9, True, checkpoint=b"new"))
        assert store.list_due(Query(limit=1), 5) == [asleep]
        assert store.read_checkpointed(old.id)[0][-1] == b"new"
        for run in runs:
            store.delete(run.id)
        assert store.list(Query()) == store.list_due(Query(), 5) == []
    store.close()


def test_eight_processes_migrate_one_store_together(reopen, kind):
    assert in_processes(8, lambda _: reopen().list_due(Query(), 0)) == [0] * 8
    check_whole_and_continue(reopen(), kind)


@pytest.mark.parametrize("kind", ["sqlite", "encrypted", "postgres", "redis"])
def test_a_migration_that_is_killed_is_done_again(reopen, kind):
    execute = psycopg.Connection.execute

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_at_the_record(connection, statement, *values):
        if "INSERT INTO turnwheel_formats" in str(statement):
            die()
        return execute(connection, statement, *values)

    def migrate(_):
        """Each dies when the schema has changed, but the new format is not yet recorded."""
        with (
            patch("sqlite_utils.Migrations._record_applied", die),
            patch("psycopg.Connection.execute", die_at_the_record),
            patch("redis.Redis.eval", die),
        ):
            reopen()

    assert in_processes(1, migrate) == [-signal.SIGKILL]
    check_whole_and_continue(reopen(), kind)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_role_with_rights_on_the_old_tables_gets_them_on_the_new(reopen, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE ROLE worker")
        connection.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO worker")
    reopen().close()
    store = open_store(f"{postgres_url}?options=-crole%3Dworker")
    assert store.read_checkpointed("completed") == ([], store.read("completed"))
    store.close()


@PLAIN_KINDS
@pytest.mark.parametrize("format", [2])
def test_every_run_of_format_2_opens_replays_and_continues(url):
    stored = Fixtures("format-2")
    for export in stored.exports:
        is_later = export.stem == "starts-later"
        now_ms = format_2_agents.START_MS + format_2_agents.HOUR * 1000 * is_later
        with format_2_agents.build(url, clock=lambda now_ms=now_ms: now_ms) as agent:
            stored.assert_opens_replays_and_continues(agent, export.stem)


def cli(url, line):
    result = CliRunner().invoke(main, [*line.split(), "--store", url], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@PLAIN_KINDS
@BOTH_FORMATS
def test_reading_never_migrates_and_the_first_write_does(url, format):
    lines = ["runs --json", "show paused-mixed --json", "stats --json", "export paused-in-child"]
    before = [cli(url, line) for line in lines]
    with open_runs(url, create=False) as runs:
        assert "paused-mixed" in [state.id for state in asking(runs.host, Query())]
        assert stored_format(url) == format
        runs.store.append(commit("new", 0, b"0"))
        assert stored_format(url) == 3
        runs.store.delete("new")
    assert [cli(url, line) for line in lines] == before


@PLAIN_KINDS
@BOTH_FORMATS
def test_old_questions_are_found_and_old_sleepers_are_read_once(url, format):
    paused = {
        id: result["run"]
        for id, result in Fixtures(f"format-{format}").results.items()
        if result["run"]["status"] == "paused"
    }
    silent = {id for id, run in paused.items() if run["parent_id"] or id == "paused-timer"}
    assert f"with {len(paused) - len(silent)} runs" in cli(url, "migrate")
    with open_runs(url, create=False) as runs:
        asked = {state.id for state in asking(runs.host, Query())}
        assert asked == paused.keys() - silent
        assert silent and not silent & {run.id for run in runs.store.list(Query(asking=True))}
        assert {run.id for run in runs.list(status="paused")} == paused.keys()
        assert format == 1 or "paused-timer" in {r.id for r in runs.store.list_due(Query(), 2**50)}


@pytest.mark.parametrize("kind", ["postgres"])
@BOTH_FORMATS
def test_no_migration_shows_a_role_what_row_security_hid(url, format):
    role = f"visitor_{format}"
    with psycopg.connect(url, autocommit=True) as owner:
        owner.execute(f"CREATE ROLE {role}")
        owner.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
        owner.execute(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}")
        for table in ("runs", "appends", "signals", "tags", "tombstones", "formats"):
            owner.execute(f"ALTER TABLE turnwheel_{table} ENABLE ROW LEVEL SECURITY")
        with closing(open_store(url)) as store:
            store.append(commit("new", 0, b"0", checkpoint=b"secret"))
            assert store.read_checkpointed("new") == ([b"secret"], [])
        tables = owner.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        owner.execute(f"SET ROLE {role}")
        for (table,) in tables.fetchall():
            assert owner.execute(f"SELECT * FROM {table}").fetchall() == [], table
            assert owner.execute(f"DELETE FROM {table}").rowcount == 0, table


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@pytest.mark.parametrize("format", [2])
@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_run_that_release_0_1_deletes_leaves_nothing_to_the_next(url, kind, is_migrated):
    """That release knows nothing of checkpoints or wake times."""
    run_id = "secret" if is_migrated else "long"
    if is_migrated:
        with closing(open_store(url)) as store:
            asleep = {"needs_worker": False, "wake_at_ms": 5, "release": True}
            store.append(commit(run_id, 0, b"0", checkpoint=b"secret", **asleep))
    if kind == "redis":
        with redis.Redis.from_url(url) as client:
            client.delete(f"turnwheel:run:{run_id}", f"turnwheel:snapshots:{run_id}")
    else:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db, db:
            [(number,)] = db.execute("SELECT number FROM runs WHERE id = ?", [run_id])
            db.execute("DELETE FROM tags WHERE number >= ? AND phase < 8", [number])
            db.execute("DELETE FROM appends WHERE position > ? << 32", [number])
            db.execute("DELETE FROM runs WHERE number >= ?", [number])
    with closing(open_store(url)) as store:
        rows = [b"x"] * 500
        store.append(commit(run_id, 0, *rows, token="new", needs_worker=False, release=True))
        assert store.read_checkpointed(run_id) == ([], rows)
        assert kind == "redis" or run_id not in {run.id for run in store.list_due(Query(), 9)}
        store.append(commit(run_id, 500, token="newer", take=9, checkpoint=b"own"))
        assert store.read_checkpointed(run_id) == ([b"own"], [])
