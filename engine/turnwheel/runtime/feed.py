"""What one drive tells the watchers of its run, besides what it stores."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from turnwheel.core.state.run import RunState
from turnwheel.runtime.channels import Channel, Delta, Draft, channels, run_topic
from turnwheel.runtime.relay import Relay, Update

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
