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
from typing import TYPE_CHECKING, Any, NamedTuple

from turnwheel.kernel.state import RunState
from turnwheel.records.store import Store
from turnwheel.runtime.io import IO
from turnwheel.runtime.leases import keeper
from turnwheel.runtime.process import PerProcess, after_fork

if TYPE_CHECKING:
    from turnwheel.services.live import Relay

PROGRESS_KEPT = 100
# Pages stay open on runs with this label, so each writer tells them as it comes and goes.
APP_LABEL = "turnwheel.app"


class Delta(NamedTuple):
    kind: str
    text: str
    name: str | None


class Draft(NamedTuple):
    """The reply so far to the request that stands at snapshot `seq`."""

    seq: int
    deltas: list[Delta]


class Channel:
    """What is live on one topic. `news` counts the commits that its readers should go and read."""

    def __init__(self, topic: str) -> None:
        self.topic, self.draft = topic, Draft(-1, [])
        self.progress: deque[tuple[int, int, dict[str, Any]]] = deque(maxlen=PROGRESS_KEPT)
        self.progress_count = self.news = self.writers = 0
        self.bells: tuple[Callable[[], None], ...] = ()
        self.close_mirror: Callable[[], None] | None = None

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


# These are the channels that something in this process is using.
open_channels: dict[str, Channel] = {}
after_fork(open_channels.clear)
# The garbage collector can close a reader while this is held, so it is reentrant.
_lock = PerProcess(lambda: threading.RLock())


@contextmanager
def listening(topic: str, bell: Callable[[], None]) -> Iterator[Channel]:
    """Join a channel as a reader, whose `bell` is rung from any thread."""
    keeper().start()
    channel = _join(topic, bell)
    try:
        yield channel
    finally:
        _leave(channel, bell)


def _join(topic: str, bell: Callable[[], None] | None) -> Channel:
    """A writer has no bell."""
    with _lock():
        channel = open_channels.setdefault(topic, Channel(topic))
        channel.writers += bell is None
        channel.bells += (bell,) if bell else ()
    return channel


def _leave(channel: Channel, bell: Callable[[], None] | None) -> None:
    with _lock():
        channel.writers -= bell is None
        channel.bells = tuple(other for other in channel.bells if other is not bell)
        if channel.writers or channel.bells:
            return
        open_channels.pop(channel.topic, None)
    if channel.close_mirror:
        keeper().defer(channel.close_mirror)  # It may block, and this may be a finalizer.


def run_topic(state: RunState) -> str:
    """The nonce keeps apart runs of one id in different stores, and the digest hides the id."""
    return "run:" + sha256(f"{state.origin.nonce}/{state.id}".encode()).hexdigest()[:32]


def work_topic(agent_id: str) -> str:
    return "work:" + sha256(agent_id.encode()).hexdigest()[:32]


def notifies(store: Store) -> bool:
    """Whether the store carries messages between processes."""
    return bool(getattr(store, "notifies", False))


def _relay(store: Store) -> Relay:
    from turnwheel.services.live import Relay

    return Relay.of(store)


async def mirror(io: IO, store: Store, channel: Channel) -> None:
    """Keep `channel` up to date with other processes, for as long as it is open."""
    if notifies(store):
        await io.offload(_relay(store).subscribe, channel)


async def announce_everywhere(io: IO, store: Store, topic: str) -> None:
    """Wake a topic's readers, in this process and in the others."""
    if channel := open_channels.get(topic):
        channel.announce()
    if notifies(store):
        await io.offload(_relay(store).send_news, topic)


class Feed:
    """A writer's end of its run's channel, which it joins only once it has something to say."""

    def __init__(self, state: RunState, store: Store) -> None:
        self._state, self._store = state, store
        self._channel: Channel | None = None
        self._relay: Relay | None = None

    @property
    def is_watched(self) -> bool:
        """Whether this process has a watcher of the run."""
        channel = open_channels.get(run_topic(self._state)) if open_channels else None
        return channel is not None and len(channel.bells) > 0

    def add_delta(self, delta: Delta) -> None:
        if self._channel is None:
            self._channel = _join(run_topic(self._state), None)
            self._relay = _relay(self._store) if notifies(self._store) else None
        channel = self._channel
        if channel.draft.seq != self._state.seq:
            channel.draft = Draft(self._state.seq, [])
        channel.draft.deltas.append(delta)
        channel.ring()
        if self._relay:
            self._relay.queue_draft(channel, len(channel.draft.deltas) - 1)

    def add_progress(self, seq: int, details: dict[str, Any]) -> None:
        """Tools call this from any thread, and may outlive the drive."""
        topic = run_topic(self._state)
        if channel := open_channels.get(topic):
            channel.add_progress(seq, details)
        if notifies(self._store):
            _relay(self._store).queue_progress(topic, seq, details)

    def announce_commit(self) -> None:
        """Other processes hear of it only from a drive that streams. Otherwise they poll."""
        if open_channels and (channel := open_channels.get(run_topic(self._state))):
            channel.announce()
            if self._relay:
                self._relay.queue_news(channel.topic)

    def close(self) -> None:
        if self._channel:
            _leave(self._channel, None)
            self._channel = self._relay = None
