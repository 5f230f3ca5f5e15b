"""Stores of format 1 open whole and continue, however their migration goes.

`format-1/` holds dumps of the PostgreSQL and Redis stores that release 0.1 wrote, with the same
runs as the SQLite file in `tests/project/format-1/`. Never regenerate them.
"""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import msgspec
import psycopg
import pytest
import redis
from attrs import evolve

from tests.engine.test_reference_runs import on_the_crates_fields as on_stored_fields
from tests.project.format_1_agents import KEY, build
from tests.project.test_format_1 import FOLDER, RESULTS, to_the_end
from tests.stores.commits import in_processes
from turnwheel import Commit, Query, open_store
from turnwheel_stores.encrypted import EncryptedStore

DUMPS = Path(__file__).parent / "format-1"


@pytest.fixture(params=["sqlite", "encrypted", "postgres", "pgbouncer", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def reopen(request, kind, tmp_path):
    """Opens a store that is in format 1 until the first call."""
    if kind in ("sqlite", "encrypted"):
        name = "runs.db" if kind == "sqlite" else "encrypted.db"
        url = f"sqlite:///{shutil.copy(FOLDER / name, tmp_path)}"
    else:
        url = request.getfixturevalue(f"{kind}_url")
    if kind in ("postgres", "pgbouncer"):
        with psycopg.connect(request.getfixturevalue("postgres_url")) as connection:
            connection.execute((DUMPS / "postgres.sql").read_bytes())
    if kind == "redis":
        with redis.Redis.from_url(url) as client, client.pipeline() as commands:
            for line in (DUMPS / "redis.jsonl").read_text().splitlines():
                commands.execute_command(*json.loads(line))
            commands.execute()
    if kind == "encrypted":
        return lambda **options: EncryptedStore(open_store(url, **options), [KEY])
    return lambda **options: open_store(url, **options)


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
