"""Mirrors channels between processes, through a store's `publish` and `subscribe`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from attrs import Factory, define

from turnwheel.runtime.channels import Channel, Delta, Draft, channels
from turnwheel.runtime.clock import random_id
from turnwheel.runtime.threads import PerProcess, in_thread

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
