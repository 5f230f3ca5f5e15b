"""What the stores that outlive a process have in common."""

import subprocess
import sys
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.stores.commits import FORK, commit, in_processes
from turnwheel import Query, RunConflict, StoreError, open_store


def test_eight_processes_set_up_one_new_store_together(store_url):
    def work(number):
        with closing(open_store(store_url)) as store:
            store.append(commit(f"run {number}", 0, b"0"))

    assert in_processes(8, work) == [0] * 8
    with closing(open_store(store_url, create=False)) as store:
        assert len(store.list(Query())) == 8


def test_reading_creates_no_store(store_url):
    for _ in range(2):
        with pytest.raises(StoreError, match="There is no store at"):
            open_store(store_url, create=False)


def test_forked_children_race_on_an_inherited_store(store_url):
    wins = FORK.Value("i", 0)

    def work(number):
        for seq in range(1, 21):
            with suppress(RunConflict):
                token = f"{number}-{seq}"
                store.append(commit("run", seq, b"same", token=token, take=600, release=True))
                with wins.get_lock():
                    wins.value += 1
        store.close()

    with closing(open_store(store_url)) as store:
        store.append(commit("run", 0, b"0", release=True))
        assert in_processes(4, work) == [0] * 4
        assert len(store.read("run")) - 1 == wins.value == 20


@pytest.mark.slow
@pytest.mark.parametrize("patched", ["early", "late"])
def test_a_forked_gevent_worker_uses_a_preloaded_store(store_url, patched):
    if not find_spec("gevent"):
        pytest.skip("gevent is not installed")
    command = [sys.executable, "-m", "tests.stores.under_gevent", store_url, patched]
    ended = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2], timeout=60)
    assert (ended.stdout, ended.stderr) == (b"31\n", b"")


def test_a_store_left_open_lets_its_process_end_quietly(postgres_url):
    code = "import sys, turnwheel as t; s = t.open_store(sys.argv[1]); s.list(t.Query())"
    ended = subprocess.run([sys.executable, "-c", code, postgres_url], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("plugin", "package", "extra"),
    [
        ("postgres", "psycopg", "postgres"),
        ("redis", "redis", "redis"),
        ("encrypted", "cryptography", "crypto"),
    ],
)
def test_a_missing_extra_says_what_to_install(plugin, package, extra):
    code = f"import sys; sys.modules['{package}'] = None; import turnwheel_stores.{plugin}"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    message = ended.stderr.splitlines()[-1]
    assert "ConfigError" in message
    assert f"pip install 'turnwheel[{extra}]'" in message
