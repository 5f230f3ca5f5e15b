"""Carries what is not stored to those who wait for it: deltas, progress and wake-ups.

Within a process, readers share the writer's `Channel`, so a slow one holds nothing up and needs no
buffer of its own. Between processes, a store's `publish` mirrors the channel. All of it is best
effort, because readers also poll the store.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from attrs import Factory, define

from turnwheel.kernel.state import RunState
from turnwheel.runtime.leases import keeper
from turnwheel.runtime.process import PerProcess, in_thread, random_id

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


_CATCH_UP = "catch-up"  # A reader names a topic here to be sent its whole draft.
_GATHER_SECONDS = 0.02  # Deltas wait this long for others to share their message.
_process_id = PerProcess(random_id)


@define
class Update:
    """What has changed on a channel. `deltas` follow the first `start` of the draft at `seq`."""

    sender: str
    seq: int = -1
    start: int = 0
    deltas: list[Delta] = Factory(list)
    progress: list[tuple[int, dict[str, Any]]] = Factory(list)
    has_news: bool = False


class Relay:
    """Sends from a thread of its own, so that no run waits for the network."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._unsent: dict[str, Update] = {}
        self._has_sender = self._answers_catch_ups = False

    @property
    def is_working(self) -> bool:
        return bool(getattr(self._store, "notifies", False))

    def send_news(self, topic: str) -> None:
        """Wake a topic's readers now. It blocks, so that a process which then exits is heard."""
        with suppress(Exception):
            self._store.publish(topic, msgspec.json.encode(Update(_process_id(), has_news=True)))

    def queue(self, topic: str, change: Callable[[Update], object]) -> None:
        """Have `change` add to the topic's next update."""
        if not self.is_working:
            return
        if self._pid != os.getpid():  # The sender did not survive the fork.
            self._reset()
        with self._lock:
            change(self._unsent.setdefault(topic, Update(_process_id())))
            if not self._has_sender:
                with suppress(RuntimeError):  # With no thread to be had, a later call tries again.
                    in_thread(self._send_all)
                    self._has_sender = True

    def queue_draft(self, channel: Channel, start: int) -> None:
        """Send the channel's draft from its delta `start` on."""

        def change(update: Update) -> None:
            draft = channel.draft
            if update.seq != draft.seq or start < update.start:
                update.seq, update.start, update.deltas = draft.seq, start, []
            update.deltas += draft.deltas[update.start + len(update.deltas) :]

        self.queue(channel.topic, change)

    def _send_all(self) -> None:
        with suppress(Exception):
            if not self._answers_catch_ups:
                self._store.subscribe(_CATCH_UP, self._catch_up)
                self._answers_catch_ups = True
        while True:
            with self._lock:
                updates, self._unsent = self._unsent, {}
                self._has_sender = bool(updates)
            if not updates:
                return
            for topic, update in updates.items():
                with suppress(Exception):
                    self._store.publish(topic, msgspec.json.encode(update))
            time.sleep(_GATHER_SECONDS)

    def _catch_up(self, topic: bytes) -> None:
        if (channel := channels().open.get(topic.decode())) and channel.writers:
            self.queue_draft(channel, 0)

    def subscribe(self, channel: Channel) -> None:
        """Keep `channel` up to date with other processes, for as long as it is open."""
        if not self.is_working or channel.close_mirror:
            return
        channel.close_mirror = lambda: None  # The readers of one channel share one subscription.
        with suppress(Exception):
            channel.close_mirror = self._store.subscribe(
                channel.topic, partial(self._receive, channel)
            )
            if not channel.users:  # Its reader left meanwhile.
                channel.close_mirror()
            self._ask_for_draft(channel)

    def _ask_for_draft(self, channel: Channel) -> None:
        with suppress(Exception):
            self._store.publish(_CATCH_UP, channel.topic.encode())

    def _receive(self, channel: Channel, data: bytes) -> None:
        update = msgspec.json.decode(data, type=Update)
        if update.sender == _process_id():
            return
        if update.seq > channel.draft.seq:
            channel.draft = Draft(update.seq)
        if update.seq == channel.draft.seq:
            held = channel.draft.deltas
            if update.start > len(held):  # Some were lost, or came before this reader did.
                in_thread(self._ask_for_draft, channel)
            else:
                held += update.deltas[len(held) - update.start :]
        for seq, details in update.progress:
            channel.add_progress(seq, details)
        channel.announce() if update.has_news else channel.ring()


_UNSENT_PROGRESS = 100


class Feed:
    """It joins the run's channel only once it has something to say there."""

    def __init__(self, state: RunState, relay: Relay) -> None:
        self._state, self._relay = state, relay
        self._channel: Channel | None = None
        self._joined = ExitStack()

    @property
    def is_watched(self) -> bool:
        """Whether this process has a watcher of the run."""
        watched = channels().open
        channel = watched.get(run_topic(self._state)) if watched else None
        return channel is not None and len(channel.bells) > 0

    def open(self) -> Channel:
        if self._channel is None:
            self._channel = self._joined.enter_context(channels().joined(run_topic(self._state)))
        return self._channel

    def close(self) -> None:
        self._joined.close()

    def add_delta(self, delta: Delta) -> None:
        channel = self.open()
        if channel.draft.seq != self._state.seq:
            channel.draft = Draft(self._state.seq)
        channel.draft.deltas.append(delta)
        channel.ring()
        self._relay.queue_draft(channel, len(channel.draft.deltas) - 1)

    def add_progress(self, seq: int, details: dict[str, Any]) -> None:
        """Tools call this from any thread, and may outlive the drive."""
        topic = run_topic(self._state)
        if channel := channels().open.get(topic):
            channel.add_progress(seq, details)

        def change(update: Update) -> None:
            update.progress = [*update.progress[-_UNSENT_PROGRESS:], (seq, details)]

        self._relay.queue(topic, change)

    def announce_commit(self) -> None:
        """Other processes hear of it only from a drive that streams. Otherwise they poll."""
        if self._channel:
            self._relay.queue(self._channel.topic, lambda update: setattr(update, "has_news", True))
        if channels().open and (channel := channels().open.get(run_topic(self._state))):
            channel.announce()
