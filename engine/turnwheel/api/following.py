"""Keeps up with a run that anyone drives: its snapshots, and what is live between them."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, Generic, TypeVar

from turnwheel.core.changes import Change
from turnwheel.core.snapshots import follow
from turnwheel.core.state.run import RunState
from turnwheel.errors import RunNotFound
from turnwheel.records.runs import AWAITING_MODEL
from turnwheel.runtime.channels import Channel, Delta, channels, run_topic
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import IO
from turnwheel.runtime.reading import on_store

T = TypeVar("T")
_POLL_SECONDS = 0.2
_POLL_SECONDS_WHEN_TOLD = 10.0  # The run's owner is in this process, and announces its commits.
_REST_PER_READ = 5  # Where reads are slow, polls thin out, so that they do not make things worse.
_LONGEST_POLL_SECONDS = 2.0
_SNAPSHOTS_AT_ONCE = 1000
_DELTAS_BEHIND = 200  # A follower that is further behind gets them joined.


class Follower(ABC, Generic[T]):
    """Holds the run as of the last snapshot that it has read, and its place in the channel.

    A subclass says what items each change, and whatever is live, give rise to.
    """

    def __init__(self, io: IO, host: Host, state: RunState) -> None:
        self.io, self.host, self.state = io, host, state
        self.deltas_seen = 0
        self._bell, self._channel = io.bell(), Channel("")
        self._news, self._progress_seen, self._has_more = -1, 0, False
        self._read_at, self._poll_seconds = 0.0, _POLL_SECONDS
        self._last_hash: int | None = None
        self._check_at = 0.0

    @abstractmethod
    def after_change(self, change: Change) -> Iterable[T]: ...

    @abstractmethod
    def live_items(self) -> Iterable[T]: ...

    @property
    @abstractmethod
    def is_done(self) -> bool: ...

    async def join(self, joined: ExitStack, latest: RunState | None = None) -> None:
        """Listen on the run's channel until `joined` is closed."""
        topic = run_topic(latest or self.state)
        self._channel = joined.enter_context(channels().joined(topic, self._bell.ring))
        if self.host.relay.is_working:
            await self.io.offload(self.host.relay.subscribe, self._channel)

    async def next_items(self) -> list[T] | None:
        """The next items, or none after a short wait. `None` means that no more will come."""
        self._bell.clear()
        items = [*self.live_items()]
        if self._has_more or self._channel.news != self._news or self._seconds_to_poll() <= 0:
            for change in follow(self.state, await self._next_snapshots()):
                items += self.after_change(change)
                self.deltas_seen = 0
            items += self.live_items()
        if items or self._has_more:
            return items
        if self.is_done:
            return None
        await self._bell.wait(min(self._seconds_to_poll(), self._poll_seconds))
        return []

    def _seconds_to_poll(self) -> float:
        seconds = _POLL_SECONDS_WHEN_TOLD if self._channel.writers else self._poll_seconds
        return self._read_at + seconds - time.monotonic()

    async def _next_snapshots(self) -> Sequence[bytes]:
        """Read from the last known snapshot, which shows that the id still names the same run."""
        state, began = self.state, time.monotonic()
        is_poll, self._news = self._channel.news == self._news, self._channel.news
        # That snapshot may be large, so most polls first ask whether anything follows it.
        is_idle = is_poll and began < self._check_at and not await self._read(state.seq + 1, 1)
        snapshots: list[bytes] = []
        if not is_idle:
            known, *snapshots = await self._read(state.seq, 1 + _SNAPSHOTS_AT_ONCE) or [b""]
            if not known or self._last_hash not in (None, hash(known)):
                raise RunNotFound(f"Run {state.id!r} was deleted, and another now has its id.")
            self._last_hash = hash(snapshots[-1] if snapshots else known)
            self._check_at = began + _LONGEST_POLL_SECONDS
        self._read_at, self._has_more = time.monotonic(), len(snapshots) == _SNAPSHOTS_AT_ONCE
        rest = (self._read_at - began) * _REST_PER_READ
        self._poll_seconds = min(max(rest, _POLL_SECONDS), _LONGEST_POLL_SECONDS)
        return snapshots

    async def _read(self, start: int, count: int) -> Sequence[bytes]:
        read = self.host.store.read
        return await self.io.offload(on_store, read, self.state.id, start, start + count)

    def new_deltas(self) -> Iterable[Delta]:
        """What has been added to the reply that the run, as far as it has been read, waits for."""
        state, draft = self.state, self._channel.draft
        if draft.seq != state.seq or state.status is not AWAITING_MODEL:
            return ()
        deltas = draft.deltas[self.deltas_seen :]
        self.deltas_seen += len(deltas)
        return deltas if len(deltas) <= _DELTAS_BEHIND else _joined(deltas)

    def new_progress(self) -> Iterator[dict[str, Any]]:
        """A report is held back until the snapshot that started its call has been read."""
        if self._channel.progress_count == self._progress_seen:
            return
        for number, seq, details in list(self._channel.progress):
            if number > self._progress_seen and seq <= self.state.seq:
                self._progress_seen = number
                if details["tool_call_id"] in self.state.calls:
                    yield details


def _joined(deltas: Sequence[Delta]) -> Iterator[Delta]:
    for (kind, name), run in groupby(deltas, lambda delta: (delta.kind, delta.name)):
        yield Delta(kind, "".join(delta.text for delta in run), name)
