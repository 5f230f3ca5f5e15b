"""The SQLite store's file: privacy, trouble, erasure, size and indexes."""

import os
import pwd
import random
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from attrs import evolve

from tests.stores.commits import FORK, commit, in_processes
from turnwheel import ConfigError, InvalidValue, Query, RunStatus, StoreError, open_runs
from turnwheel_stores.sqlite import SQLiteStore, open_store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def store(path):
    with closing(SQLiteStore(path, timeout=0.05)) as store:
        store.append(commit("run", 0, b"0"))
        yield store


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def execute(store, statement):
    """Run SQL on the store's own connection."""
    return store._file.run(lambda db: db.execute(statement).fetchall())


def test_files_are_private_and_commits_are_synced(tmp_path):
    folder = tmp_path / "new" / "50% #1 注文"
    with closing(open_store(f"sqlite:///{folder}/runs.db")) as store:
        store.append(commit("run", 0, b"0"))
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}
        assert modes == {"runs.db": 0o600, "runs.db-wal": 0o600, "runs.db-shm": 0o600}
        settings = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
        assert execute(store, settings) == [("wal", 2)]
        assert (
            execute(store, "PRAGMA fullfsync") == execute(store, "PRAGMA secure_delete") == [(1,)]
        )


def test_a_relative_path_is_fixed_when_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("sqlite:///runs.db?timeout=1.5")
    store.close()
    monkeypatch.chdir(tmp_path.parent)
    with closing(store):
        assert execute(store, "PRAGMA busy_timeout") == [(1500,)]
    assert store.path == tmp_path / "runs.db"


@pytest.mark.parametrize(
    "url", ["sqlite:", "sqlite://runs.db", "sqlite:///:memory:", "sqlite:///runs.db?mode=ro"]
)
def test_a_malformed_url_shows_the_right_form(url):
    with pytest.raises(ConfigError, match=r"sqlite:///relative\.db"):
        open_store(url)


def test_reading_creates_no_file_or_folder(tmp_path):
    with pytest.raises(StoreError, match="There is no store"):
        SQLiteStore(tmp_path / "folder" / "runs.db", create=False)
    assert list(tmp_path.iterdir()) == []


def test_an_up_to_date_file_opens_without_the_migration_library(store):
    code = """import sys, turnwheel_stores.sqlite as plugin
plugin.SQLiteStore(sys.argv[1]); sys.exit("sqlite_utils" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code, store.path]).returncode == 0


def test_a_failed_migration_leaves_nothing_behind(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sqlite_utils.Migrations._record_applied", interrupt)
        SQLiteStore(path)
    with connect(path) as db:
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == []
    SQLiteStore(path).close()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "not a database"),
        ("CREATE TABLE runs (id)", "another program's database"),
        ("PRAGMA application_id = 7", "another program's database"),
        (f"PRAGMA application_id = {int.from_bytes(b'Turn')}; PRAGMA user_version = 9", "newer"),
    ],
)
def test_a_foreign_file_is_refused_untouched(path, script, cause):
    if script:
        with connect(path) as db:
            db.executescript(script)
    else:
        path.write_text("name,amount\n" * 100)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        SQLiteStore(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_an_impossible_path_is_a_store_error(store):
    for path in (store.path.parent, store.path / "runs.db"):
        with pytest.raises(StoreError, match="failed"):
            SQLiteStore(path)


def test_a_locked_file_fails_writes_until_it_is_free(store):
    with connect(store.path) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            store.append(commit("run", 1, b"1"))
        assert store.read("run") == [b"0"]
    store.append(commit("run", 1, b"1"))


def test_a_full_disk_fails_the_whole_write(store):
    execute(store, "PRAGMA max_page_count = 30")
    large = commit("large", 0, bytes(1_000_000))
    with pytest.raises(StoreError, match="disk is full"):
        store.append_many([commit("run", 1, b"1"), large])
    with pytest.raises(StoreError, match="disk is full"):
        store.append(large)
    assert [(run.id, run.seq) for run in store.list(Query())] == [("run", 0)]
    execute(store, "PRAGMA max_page_count = 1000")
    store.append(large)


def test_a_read_only_file_refuses_writes():
    def work(_):
        if os.geteuid() == 0:  # root may write anything
            os.setuid(pwd.getpwnam("nobody").pw_uid)
        with pytest.raises(StoreError, match="readonly"):
            SQLiteStore(path).append(commit("run", 0, b"0"))

    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, in reach of other users
        SQLiteStore(path := f"{folder}/runs.db").close()
        os.chmod(path, 0o444)
        os.chmod(folder, 0o755)
        assert in_processes(1, work) == [0]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE appends SET snapshots = x'c1' WHERE seq = 1",
        "UPDATE appends SET snapshots = 'text' WHERE seq = 1",
        "DELETE FROM appends WHERE seq = 0",
        "DELETE FROM appends WHERE seq = 1",
    ],
)
def test_a_corrupt_run_is_refused_but_can_be_deleted(store, damage):
    store.append(commit("run", 1, b"1"))
    store.append(commit("run", 2, b"2"))
    execute(store, damage)
    with pytest.raises(StoreError, match="corrupt"):
        store.read("run")
    execute(store, "UPDATE appends SET status = 'nonsense'")
    with pytest.raises(StoreError, match="corrupt"):
        store.list(Query())
    store.delete("run")
    assert store.list(Query()) == []


def test_a_made_up_cursor_is_refused(store):
    with pytest.raises(InvalidValue, match="not a cursor"):
        store.list(Query(cursor="1; DROP TABLE runs"))


def test_a_forked_child_keeps_its_commits_when_the_parent_closes(store):
    opened, parent_closed = FORK.Event(), FORK.Event()

    def child():
        store.append(commit("run", 1, b"1"))
        opened.set()
        parent_closed.wait(30)
        store.append(commit("run", 2, b"2"))

    process = FORK.Process(target=child, daemon=True)
    process.start()
    opened.wait(30)
    store.close()  # were this the last holder of a lock, it would remove the log
    parent_closed.set()
    process.join(30)
    assert store.read("run") == [b"0", b"1", b"2"]


def test_purge_leaves_nothing_of_a_deleted_run(store):
    fields = {"agent_id": "SECRET", "labels": {"SECRET": "SECRET"}, "parent_id": "SECRET"}
    for number in range(30):
        store.append(commit(f"SECRET {number}", 0, b"SECRET" * 2000, **fields))
        store.signal(f"SECRET {number}", b"SECRET")
        store.append(commit(f"SECRET {number}", 1, b"1", checkpoint=b"SECRET", **fields))
    for number in range(30):
        store.delete(f"SECRET {number}")

    def readable():
        store_files = [str(file) for file in store.path.parent.iterdir()]
        # In another process, since closing a file here would drop SQLite's locks on it.
        return subprocess.run(["grep", "-q", "SECRET", *store_files]).returncode == 0

    assert readable()
    with connect(store.path) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(StoreError, match=r"still readable.*long transaction"):
            SQLiteStore(store.path, timeout=1).purge()
    SQLiteStore(store.path).purge()
    assert not readable()
    assert store.read("run") == [b"0"]


def numbers_on_disk(path):
    files = [str(file) for file in path.parent.iterdir()]
    found = subprocess.run(["grep", "-ahoE", "<[0-9]{4}>", *files], capture_output=True).stdout
    return {int(number) for number in re.findall(rb"\d+", found)}


def test_purge_wipes_old_copies_of_rows_while_others_write(path):
    pick, stop = random.Random(0), threading.Event()
    store, other = SQLiteStore(path), SQLiteStore(path)

    def step(number, seq):
        return commit(f"<{number:04}>", seq, b"<%04d>" % number * pick.choice([5, 20, 60, 150]))

    def write():
        seq = 12
        while seq == 12 or not stop.wait(0.002):
            assert not any(other.append_many([step(n, seq) for n in range(1, 400, 20)]))
            seq += 1
        return seq

    with closing(store), closing(other), ThreadPoolExecutor() as pool:
        for seq in range(12):  # runs that grow side by side make SQLite move rows between pages
            store.append_many([step(number, seq) for number in range(400)])
        kept = {number: store.read(f"<{number:04}>") for number in range(3, 400, 4)}
        for number in range(0, 400, 2):
            store.delete(f"<{number:04}>")
        execute(store, "PRAGMA wal_checkpoint(TRUNCATE)")
        assert numbers_on_disk(path) > set(range(1, 400, 2)), "secure_delete alone leaves some"
        writer = pool.submit(write)
        try:
            store.purge()
        finally:
            stop.set()
        assert writer.result() == len(store.read("<0001>"))
        assert numbers_on_disk(path) == set(range(1, 400, 2))
        assert execute(store, "PRAGMA integrity_check") == [("ok",)]
        assert kept == {number: store.read(f"<{number:04}>") for number in kept}


def test_purge_wipes_what_format_1_freed(path):
    shutil.copy(Path(__file__).parents[1] / "project" / "format-1" / "runs.db", path)
    with connect(path) as old:
        old.execute("PRAGMA secure_delete = OFF")  # the default of many builds
        old.execute("INSERT INTO signals VALUES (1, ?)", [b"<1234>" * 5000])
        old.execute("DELETE FROM signals WHERE position = 1")
    with closing(SQLiteStore(path)) as store:
        assert numbers_on_disk(path) == {1234}
        store.purge()
        assert numbers_on_disk(path) == set()


def test_a_file_too_large_to_rewrite_loses_its_runs_and_says_how_to_finish(path):
    with closing(SQLiteStore(path)) as store:
        store.append(commit("<1234>", 0, b"<1234>", labels={"customer": "gone"}))
        store.append_many([commit(f"run {n}", 0, bytes(20_000)) for n in range(500)])
        with (
            open_runs(f"sqlite:///{path}?timeout=0.001") as runs,
            pytest.raises(StoreError, match=r"too large to rewrite.*\?timeout=86400"),
        ):
            runs.erase({"customer": "gone"})
        assert len(store.list(Query(limit=1000))) == 500
        assert numbers_on_disk(path) == {1234}
        with open_runs(f"sqlite:///{path}?timeout=86400") as runs:
            assert runs.erase({"customer": "gone"}) == []
        assert numbers_on_disk(path) == set()
        assert execute(store, "PRAGMA integrity_check") == [("ok",)]


def test_the_log_is_copied_only_under_the_write_lock_and_stays_small(path):
    """Otherwise, before SQLite 3.51.3, another connection's commit could corrupt the file."""
    was_locked = []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            try:
                other.execute("BEGIN IMMEDIATE").execute("ROLLBACK")
                was_locked.append(False)
            except sqlite3.OperationalError:
                was_locked.append(True)

    with closing(SQLiteStore(path)) as store, connect(path) as other:
        other.execute("PRAGMA busy_timeout = 0")
        assert execute(store, "PRAGMA wal_autocheckpoint") == [(0,)]
        store.purge()
        store._file._copier.set_trace_callback(try_to_write)
        for seq in range(150):
            store.append(commit("run", seq, bytes(100_000)))
            assert os.path.getsize(f"{path}-wal") < 6_500_000
        store.purge()
    assert len(was_locked) > 3 and all(was_locked)


def test_processes_that_write_and_copy_the_log_together_lose_nothing(path):
    def work(number):
        with closing(SQLiteStore(path)) as store:
            for seq in range(100):
                store.append(commit(f"run {number}", seq, bytes([seq]) * 50_000))

    assert in_processes(4, work) == [0] * 4
    with closing(SQLiteStore(path)) as store:
        assert execute(store, "PRAGMA integrity_check") == [("ok",)]
        for number in range(4):
            assert [row[0] for row in store.read(f"run {number}")] == [*range(100)]


def test_a_search_for_questions_does_not_grow_with_sleeping_runs(store):
    paused = {"status": RunStatus.PAUSED, "needs_worker": False, "release": True}
    store.append(evolve(commit("asks", 0, b"0", **paused), asks=True))

    def search():
        assert [run.id for run in store.list(Query(agent_id="agent", asking=True))] == ["asks"]

    before = count_instructions(store, search)
    sleepers = [commit(f"run {n}", 0, b"0", wake_at_ms=1001, **paused) for n in range(1000)]
    store.append_many([evolve(each, asks=False) for each in sleepers])
    assert count_instructions(store, search) < before * 1.5


def test_a_step_writes_one_row_and_little_else(store):
    [(before,)] = execute(store, "SELECT total_changes()")
    for seq in range(1, 800, 4):
        result, reply = (bytes(70), bytes(1300)), (bytes(300), bytes(80))
        store.append(commit("run", seq, *result, status=RunStatus.AWAITING_MODEL, cost=0.1))
        store.append(commit("run", seq + 2, *reply, status=RunStatus.AWAITING_TOOLS, cost=0.1))
    assert execute(store, "SELECT total_changes()") == [(before + 400,)]
    store.close()
    assert store.path.stat().st_size <= 470_000


def test_lists_do_not_grow_with_the_store(store):
    queries = [
        Query(labels={"tenant": "a"}, status=[RunStatus.PAUSED], limit=10),
        Query(status=[RunStatus.PAUSED], limit=10),
        Query(agent_id="rare", limit=10),
        Query(parent_id="rare", limit=10),
        Query(forked_from="rare", limit=10),
        Query(id_prefix="rare 1", limit=10),
        Query(due=True, limit=10),
        Query(labels={"tenant": "a"}, agent_id="rare", status=[RunStatus.PAUSED], limit=10),
        Query(limit=10),
    ]

    def add(prefix, count, tenant, status, **fields):
        fields |= {"labels": {"tenant": tenant}, "status": status, "release": True}
        store.append_many([commit(f"{prefix} {n}", 0, b"0", **fields) for n in range(count)])

    def add_others(batch, count):
        add(f"done {batch}", count, "a", RunStatus.COMPLETED, needs_worker=False)
        add(f"paused {batch}", count, "b", RunStatus.PAUSED, needs_worker=False)

    def instructions(query):
        counted = []
        store._file.run(lambda db: db.set_progress_handler(lambda: counted.append(1), 1))
        assert len(store.list(query)) == 10
        return len(counted)

    rare = {"agent_id": "rare", "parent_id": "rare", "forked_from": "rare"}
    add("rare", 20, "a", RunStatus.PAUSED, **rare)
    add_others(1, 20)
    few = [instructions(query) for query in queries]
    store.close()
    add_others(2, 1000)
    for query, before in zip(queries, few, strict=True):
        assert instructions(query) < before * 1.5, query


def count_instructions(store, call):
    counted = []
    store._file.run(lambda db: db.set_progress_handler(lambda: counted.append(1), 10))
    call()
    store.close()
    return len(counted)


def test_a_sweep_does_not_grow_with_sleeping_runs(store):
    def sweep():
        assert store.list_due(Query(agent_id="agent", labels={"a": "1"}), 1000) == []

    before = count_instructions(store, sweep)
    fields = {"needs_worker": False, "wake_at_ms": 1001, "labels": {"a": "1"}, "release": True}
    store.append_many([commit(f"run {n}", 0, b"0", **fields) for n in range(1000)])
    assert count_instructions(store, sweep) < before * 1.5


def test_two_labels_are_read_by_the_rarer_in_either_order(store):
    store.append(commit("wanted", 0, b"0", labels={"all": "1", "one": "1"}))
    store.append_many([commit(f"run {n}", 0, b"0", labels={"all": "1"}) for n in range(2000)])

    def cost(**filters):
        return count_instructions(store, lambda: store.list(Query(**filters)))

    in_order, reversed_ = (
        cost(labels={"all": "1", "one": "1"}),
        cost(labels={"one": "1", "all": "1"}),
    )
    assert in_order == pytest.approx(reversed_, rel=0.1)
    assert in_order < cost(labels={"all": "1"}, updated_before_ms=0) / 2  # which visits every run
