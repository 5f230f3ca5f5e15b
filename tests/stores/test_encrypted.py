"""Encryption at rest. The contract runs on it in test_contract.py."""

import base64
import os
from contextlib import closing

import pytest

from tests.stores.commits import commit
from turnwheel import ConfigError, Signal, StoreError, open_store
from turnwheel_stores.encrypted import EncryptedStore
from turnwheel_stores.memory import MemoryStore

OLD, NEW = os.urandom(32), b"\xfb\xff" * 16  # the two base64 alphabets differ on this one


@pytest.fixture
def inner():
    return MemoryStore()


@pytest.fixture
def store(inner):
    store = EncryptedStore(inner, [OLD])
    store.append(commit("run", 0, b"zero", b"one"))
    return store


def test_the_url_form_keeps_plain_text_out_of_the_file(tmp_path, sqlite_url, monkeypatch):
    keys = f"{base64.b64encode(NEW).decode()}, {base64.b64encode(OLD).decode()}\r\n"
    monkeypatch.setenv("TURNWHEEL_KEYS", keys)
    with closing(open_store(f"encrypted+{sqlite_url}")) as store:
        store.append(commit("run", 0, b"SECRET", labels={"tenant": "readable"}))
        store.signal("run", b"SECRET")
    stored = (tmp_path / "runs.db").read_bytes()
    assert b"SECRET" not in stored
    assert b"readable" in stored
    url_safe = base64.urlsafe_b64encode(NEW).decode().rstrip("=")
    with closing(EncryptedStore(open_store(sqlite_url), [url_safe])) as store:
        assert store.read("run") == [b"SECRET"]
        assert store.append(commit("run", 1)) == [Signal(1, b"SECRET")]


@pytest.mark.parametrize("keys", ["", "hunter2", "A" * 42, "0" * 64])
def test_bad_keys_are_refused_before_a_store_is_made(tmp_path, sqlite_url, monkeypatch, keys):
    monkeypatch.setenv("TURNWHEEL_KEYS", keys)
    with pytest.raises(ConfigError, match="openssl rand") as caught:
        open_store(f"encrypted+{sqlite_url}")
    assert not keys or keys not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_the_first_key_writes_and_all_read(inner, store):
    both = EncryptedStore(inner, [NEW, OLD])
    both.append(commit("run", 2, b"two"))
    assert both.read("run") == [b"zero", b"one", b"two"]
    only_new = EncryptedStore(inner, [NEW])
    assert only_new.read("run", 2) == [b"two"]
    with pytest.raises(StoreError, match=r"snapshot 0 of run 'run'.*another key"):
        only_new.read("run")


def test_a_plain_altered_or_moved_row_is_refused(inner, store):
    zero, one = inner.read("run")
    store.signal("run", b"stop")
    [signal] = inner.append(commit("run", 2))
    flipped = zero[:-1] + bytes([zero[-1] ^ 1])
    cases = [
        ("run", b'{"plain": 1}', "not encrypted"),
        ("run", b"", "not encrypted"),
        *(("run", row, "altered") for row in (one, flipped, zero[:-1], zero[:5], signal.data)),
        ("other", zero, "altered"),
    ]
    for run_id, row, cause in cases:
        tampered = MemoryStore()
        tampered.append(commit(run_id, 0, row))
        with pytest.raises(StoreError, match=cause):
            EncryptedStore(tampered, [OLD]).read(run_id)


def test_a_signal_from_another_run_fails_only_its_own_commit(sqlite_url):
    with closing(open_store(sqlite_url)) as inner:
        store = EncryptedStore(inner, [OLD])
        store.append_many([commit("a", 0, b"0"), commit("b", 0, b"0")])
        store.signal("a", b"stop")
        store.signal("a", b"stop")
        first, second = inner.append(commit("a", 1))
        assert first.data != second.data
        inner.signal("b", first.data)
        mine, moved = store.append_many([commit("a", 1, ack=1), commit("b", 1)])
        assert (mine, type(moved)) == ([Signal(2, b"stop")], StoreError)


def test_optional_members_follow_the_inner_store(store):
    assert store.blocking is False
    assert not hasattr(store, "append_many")
    assert not hasattr(store, "purge")
