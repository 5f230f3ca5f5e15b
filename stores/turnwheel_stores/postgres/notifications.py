"""Messages of any size over LISTEN and NOTIFY, whose payloads are short text."""

from __future__ import annotations

import selectors
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator
from contextlib import suppress
from hashlib import sha256

import psycopg

from turnwheel_stores._remote import PerProcess
from turnwheel_stores.postgres.connections import Connections

_PART_SIZE = 7900  # A payload must be under 8,000 bytes.
# One transaction's notifications arrive together and in order. It writes no table, so its commit
# does not wait for the disk.
_NOTIFY = "SELECT count(pg_notify(%s, part)) FROM unnest(%b::text[]) AS part"


def channel_of(store_id: int, topic: str) -> str:
    """Channels have short names, and are shared by all the stores in one database."""
    digest = sha256(f"{store_id} {topic}".encode(errors="surrogatepass")).hexdigest()
    return f"turnwheel:{digest[:40]}"


def send(connections: PerProcess[Connections], channel: str, data: bytes) -> None:
    """Each part starts with the number still to come, so no two are merged as duplicates."""
    text = b64encode(data).decode()
    parts = [text[at : at + _PART_SIZE] for at in range(0, len(text) or 1, _PART_SIZE)]
    payloads = [f"{len(parts) - number} {part}" for number, part in enumerate(parts, 1)]
    with suppress(psycopg.Error):
        connections.get().rows(_NOTIFY, (channel, payloads), prepare=True)


class Link:
    """The listening connection."""

    def __init__(self, conninfo: str) -> None:
        self._connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
        self._parts: list[str] = []

    def listen(self, channels: Collection[str]) -> None:
        self._connection.execute("".join(f'LISTEN "{each}";' for each in channels))

    def unlisten(self, channels: Collection[str]) -> None:
        self._connection.execute("".join(f'UNLISTEN "{each}";' for each in channels))

    def receive(self, timeout: float) -> Iterator[tuple[str, bytes]]:
        if not (arrived := list(self._connection.notifies(timeout=0))):
            # psycopg's own wait would stop every greenlet if gevent is patched in after import.
            with selectors.DefaultSelector() as selector:
                selector.register(self._connection.fileno(), selectors.EVENT_READ)
                selector.select(timeout)
        for notification in arrived:
            to_come, _, part = notification.payload.partition(" ")
            self._parts.append(part)
            if to_come == "0":
                text, self._parts = "".join(self._parts), []
                yield notification.channel, b64decode(text)

    def close(self) -> None:
        self._connection.close()
