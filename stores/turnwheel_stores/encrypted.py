"""Encryption at rest, around any other store."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve

import turnwheel
from turnwheel import AgentError, Commit, ConfigError, Page, Query, Signal, Store, StoreError
from turnwheel_stores import _rules

with _rules.needs_extra("crypto"):
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEYS_VARIABLE = "TURNWHEEL_KEYS"

_MARK = b"\xe1"  # Every sealed row starts with this byte, and JSON never does.
_HEADER_BYTES = 5  # A header is the mark and then the key's id.
_SALT_BYTES = 16
_LENGTH_BYTES = 8  # A checkpoint starts with the number of snapshots that it covers.
_MEMBERS_WITH_DATA = (
    "append_many",
    "renew_many",
    "read_many",
    "read_checkpointed",
    "read_signals",
    "publish",
    "subscribe",
)
_OTHER_MEMBERS = ("blocking", "indexes_questions", "list_due", "notifies", "purge")
_HOW_TO_MAKE_A_KEY = "Make one with: openssl rand -base64 32"


def open_store(url: str, *, create: bool = True) -> Store:
    """Open `encrypted+URL` with the comma-separated keys in $TURNWHEEL_KEYS."""
    scheme, _, inner = url.partition("+")
    if scheme.lower() != "encrypted" or not inner:
        raise ConfigError("Name the store to encrypt, as in 'encrypted+sqlite:///runs.db'.")
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    _Keyring(keys)  # This refuses bad keys before a store is created.
    return EncryptedStore(turnwheel.open_store(inner, create=create), keys)


class EncryptedStore:
    """Encrypts all that `store` keeps or sends, except index fields and topics.

    A key is 32 random bytes, or their base64. The first key writes, and all of them read.
    """

    def __init__(self, store: Store, keys: Sequence[str | bytes]) -> None:
        self._store: Any = store
        self._keys = _Keyring(keys)
        # The optional members exist here only if they do there.
        for name in _MEMBERS_WITH_DATA:
            if hasattr(store, name):
                setattr(self, name, getattr(self, f"_{name}"))

    def __getattr__(self, name: str) -> Any:
        if name not in _OTHER_MEMBERS:
            raise AttributeError(name)
        return getattr(self._store, name)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        return self._open_signals(commit.run_id, self._store.append(self._seal(commit)))

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        return self._open_snapshots(run_id, self._store.read(run_id, start, stop), start)

    def list(self, query: Query, /) -> Page:
        page: Page = self._store.list(query)
        return page

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        return self._open_signals(run_id, self._store.renew(run_id, token, seconds))

    def release(self, run_id: str, token: str) -> None:
        self._store.release(run_id, token)

    def signal(self, run_id: str, data: bytes) -> None:
        salted = os.urandom(_SALT_BYTES) + data  # Without it, equal signals would look alike.
        self._store.signal(run_id, self._keys.seal(salted, run_id, "a signal"))

    def delete(self, run_id: str) -> None:
        self._store.delete(run_id)

    def close(self) -> None:
        self._store.close()

    def _append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        outcomes = _rules.send_batch(
            lambda batch: self._store.append_many([*map(self._seal, batch)]), commits
        )
        return [*map(self._open_outcome, (commit.run_id for commit in commits), outcomes)]

    def _renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        outcomes = self._store.renew_many(leases)
        return [*map(self._open_outcome, (run_id for run_id, _, _ in leases), outcomes)]

    def _read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        found = self._store.read_many(run_ids)
        return {run_id: self._open_snapshots(run_id, rows, 0) for run_id, rows in found.items()}

    def _read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        sealed, tail = self._store.read_checkpointed(run_id, stop)
        opened = [self._keys.open(row, run_id, "a checkpoint") for row in sealed]
        covered = [int.from_bytes(each[:_LENGTH_BYTES]) for each in opened]
        if covered != sorted(set(covered)):
            raise StoreError(f"The checkpoints of run {run_id!r} were moved. Restore a backup.")
        snapshots = self._open_snapshots(run_id, tail, max(covered, default=0))
        return [each[_LENGTH_BYTES:] for each in opened], snapshots

    def _read_signals(self, run_id: str) -> Sequence[Signal]:
        return self._open_signals(run_id, self._store.read_signals(run_id))

    def _publish(self, topic: str, data: bytes) -> None:
        salted = os.urandom(_SALT_BYTES) + data
        self._store.publish(topic, self._keys.seal(salted, topic, "a notification"))

    def _subscribe(self, topic: str, receive: Callable[[bytes], None]) -> Callable[[], None]:
        def receive_sealed(sealed: bytes) -> None:
            try:  # An empty message is the store's own, and says that some may have been lost.
                salted = sealed and self._keys.open(sealed, topic, "a notification")
            except StoreError:
                return  # It was not sent by a holder of these keys.
            receive(salted[_SALT_BYTES:])

        unsubscribe: Callable[[], None] = self._store.subscribe(topic, receive_sealed)
        return unsubscribe

    def _seal(self, commit: Commit) -> Commit:
        rows = enumerate(commit.snapshots, commit.seq)
        sealed = [self._keys.seal(row, commit.run_id, f"snapshot {seq}") for seq, row in rows]
        if (checkpoint := commit.checkpoint) is not None:
            covered = (commit.seq + len(sealed)).to_bytes(_LENGTH_BYTES)
            checkpoint = self._keys.seal(covered + checkpoint, commit.run_id, "a checkpoint")
        return evolve(commit, snapshots=sealed, checkpoint=checkpoint)

    def _open_snapshots(self, run_id: str, rows: Sequence[bytes], start: int) -> Sequence[bytes]:
        numbered = enumerate(rows, start)
        return [self._keys.open(row, run_id, f"snapshot {seq}") for seq, row in numbered]

    def _open_outcome(self, run_id: str, outcome: _rules.Outcome) -> _rules.Outcome:
        if isinstance(outcome, AgentError):
            return outcome
        try:
            return self._open_signals(run_id, outcome)
        except StoreError as error:
            return error

    def _open_signals(self, run_id: str, signals: Sequence[Signal]) -> Sequence[Signal]:
        return [
            Signal(each.number, self._keys.open(each.data, run_id, "a signal")[_SALT_BYTES:])
            for each in signals
        ]


class _Keyring:
    """AES-SIV, bound to a row's place. It is deterministic, so a resent append is identical."""

    def __init__(self, keys: Sequence[str | bytes]) -> None:
        if isinstance(keys, str | bytes) or not keys:
            raise ConfigError(
                f"An encrypted store needs a list of keys: pass one, or set {KEYS_VARIABLE}."
                f" {_HOW_TO_MAKE_A_KEY}"
            )
        self._ciphers = dict(_derive(key, place) for place, key in enumerate(keys, 1))
        self._header, self._writer = next(iter(self._ciphers.items()))

    def seal(self, data: bytes, run_id: str, place: str) -> bytes:
        # The mark is also encrypted, as some builds of AES-SIV refuse an empty message.
        return self._header + self._writer.encrypt(_MARK + data, [f"{place}\t{run_id}".encode()])

    def open(self, row: bytes, run_id: str, place: str) -> bytes:
        if not row.startswith(_MARK):
            problem = "it is not encrypted. Copy plain runs in with `turnwheel copy`"
        elif not (cipher := self._ciphers.get(row[:_HEADER_BYTES])):
            problem = f"it was encrypted with another key. Add that key to {KEYS_VARIABLE}"
        else:
            try:
                return cipher.decrypt(row[_HEADER_BYTES:], [f"{place}\t{run_id}".encode()])[1:]
            except (InvalidTag, ValueError):
                problem = "it was altered, or moved here from elsewhere. Restore it from a backup"
        raise StoreError(f"Cannot read {place} of run {run_id!r}: {problem}.")


def _derive(key: str | bytes, place: int) -> tuple[bytes, AESSIV]:
    """A key's row header and cipher."""
    if isinstance(key, str) and re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", key.strip()):
        key = base64.urlsafe_b64decode(key.strip()[:43] + "=")
    if not isinstance(key, bytes) or len(key) != 32:
        raise ConfigError(f"Key {place} is not 32 bytes, or their base64. {_HOW_TO_MAKE_A_KEY}")
    derived = HKDF(SHA256(), 64 + _HEADER_BYTES - 1, None, b"turnwheel store 1").derive(key)
    return _MARK + derived[64:], AESSIV(derived[:64])
