"""Messages over Redis's publish and subscribe."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import redis

from turnwheel_stores._remote import PerProcess

_CONFIRM_SECONDS = 25.0


def channel_of(database: int, topic: str) -> str:
    """Channels are shared by all the databases of one server."""
    return f"turnwheel:{database}:{topic.encode('unicode_escape').decode()}"


def send(clients: PerProcess[redis.Redis], channel: str, data: bytes) -> None:
    with suppress(redis.RedisError):
        clients.get().publish(channel, data)


class Link:
    """The listening connection."""

    def __init__(self, connect: Callable[[], redis.Redis]) -> None:
        self._client = connect()
        self._pubsub: Any = self._client.pubsub()
        self._arrived: list[tuple[str, bytes]] = []

    def listen(self, channels: Collection[str]) -> None:
        self._pubsub.subscribe(*channels)
        unconfirmed = len(channels)
        while unconfirmed:
            if (kind := self._read(_CONFIRM_SECONDS)) is None:
                raise redis.TimeoutError("The server did not confirm a subscription.")
            unconfirmed -= kind == "subscribe"

    def unlisten(self, channels: Collection[str]) -> None:
        self._pubsub.unsubscribe(*channels)

    def receive(self, timeout: float) -> list[tuple[str, bytes]]:
        if not self._arrived:
            self._read(timeout)
        arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        self._pubsub.close()
        self._client.close()

    def _read(self, timeout: float) -> str | None:
        """Read one reply, keep it if it is a message, and return its kind."""
        if not (reply := self._pubsub.get_message(timeout=timeout)):
            return None
        if reply["type"] == "message":
            self._arrived.append((reply["channel"].decode(), reply["data"]))
        return str(reply["type"])
