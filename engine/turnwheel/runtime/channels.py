"""Carries what is not stored to those who wait for it: deltas, progress and wake-ups.

Within a process, readers share the writer's `Channel`, so a slow one holds nothing up and needs no
buffer of its own. Between processes, a store's `publish` mirrors the channel. All of it is best
effort, because readers also poll the store.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, NamedTuple

from attrs import Factory, define

from turnwheel.core.state.run import RunState
from turnwheel.runtime.leases import keeper
from turnwheel.runtime.threads import PerProcess

_PROGRESS_KEPT = 100


class Delta(NamedTuple):
    kind: str
    text: str
    name: str | None


@define
class Draft:
    """The reply so far to the request that stands at snapshot `seq`."""

    seq: int = -1
    deltas: list[Delta] = Factory(list)


@define(eq=False)
class Channel:
    """What is live on one topic. `news` counts the commits that its readers should go and read."""

    topic: str
    draft: Draft = Factory(Draft)
    progress: deque[tuple[int, int, dict[str, Any]]] = Factory(lambda: deque(maxlen=_PROGRESS_KEPT))
    progress_count: int = 0
    news: int = 0
    bells: tuple[Callable[[], None], ...] = ()
    writers: int = 0
    users: int = 0
    close_mirror: Callable[[], None] | None = None

    def ring(self) -> None:
        for bell in self.bells:
            bell()

    def announce(self) -> None:
        self.news += 1
        self.ring()

    def add_progress(self, seq: int, details: dict[str, Any]) -> None:
        self.progress_count += 1
        self.progress.append((self.progress_count, seq, details))
        self.ring()


class Channels:
    """The channels that something in this process is using."""

    def __init__(self) -> None:
        self.open: dict[str, Channel] = {}
        # The garbage collector can close a reader while this is held.
        self._lock = threading.RLock()

    @contextmanager
    def joined(self, topic: str, bell: Callable[[], None] | None = None) -> Iterator[Channel]:
        """Join as a reader, whose `bell` is rung from any thread, or with none as a writer."""
        keeper().start()
        with self._lock:
            channel = self.open.setdefault(topic, Channel(topic))
            channel.users += 1
            channel.writers += bell is None
            channel.bells += (bell,) if bell else ()
        try:
            yield channel
        finally:
            with self._lock:
                channel.users -= 1
                channel.writers -= bell is None
                channel.bells = tuple(other for other in channel.bells if other is not bell)
                if not channel.users:
                    del self.open[topic]
            if not channel.users and channel.close_mirror:
                keeper().defer(channel.close_mirror)  # It may block, and this may be a finalizer.


channels = PerProcess(Channels)


def run_topic(state: RunState) -> str:
    """The nonce keeps apart runs of one id in different stores, and the digest hides the id."""
    return "run:" + sha256(f"{state.origin.nonce}/{state.id}".encode()).hexdigest()[:32]


def work_topic(agent_id: str) -> str:
    return "work:" + sha256(agent_id.encode()).hexdigest()[:32]
