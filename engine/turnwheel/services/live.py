"""Keeps up with a run that anyone drives, and relays what is live in it between processes."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec
from attrs import Factory, define

from turnwheel.errors import InvalidValue, RunNotFound
from turnwheel.features.deltas import ReplyCut
from turnwheel.kernel.changes import Change, Replied, Stopped
from turnwheel.kernel.codec import follow
from turnwheel.kernel.results import POSITIONS_PER_SNAPSHOT, ending_of, event, events_of
from turnwheel.kernel.state import RunState
from turnwheel.records.runs import ACTIVE, AWAITING_MODEL, AgentEvent
from turnwheel.records.store import Store
from turnwheel.runtime.channels import (
    PROGRESS_KEPT,
    Channel,
    Delta,
    Draft,
    listening,
    mirror,
    open_channels,
    run_topic,
)
from turnwheel.runtime.io import BLOCKING, IO, finish
from turnwheel.runtime.journal import Host
from turnwheel.runtime.process import PerProcess, in_thread, random_id
from turnwheel.runtime.reading import load, on_store

T = TypeVar("T")
LONGEST_WAIT_SECONDS = 15.0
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
        self._channel = joined.enter_context(listening(topic, self._bell.ring))
        await mirror(self.io, self.host.store, self._channel)

    async def next_items(self) -> list[T] | None:
        """The next items, or none after a short wait. `None` means that no more will come."""
        self._bell.clear()
        items = [*self.live_items()]
        if self._has_more or self.has_news or self._seconds_to_poll() <= 0:
            for change in follow(self.state, await self.next_snapshots()):
                items += self.after_change(change)
                self.deltas_seen = 0
            items += self.live_items()
        if items or self._has_more:
            return items
        if self.is_done:
            return None
        # A writer leaves without a word, and then polls must begin again.
        longest = self._poll_seconds if self._channel.writers else LONGEST_WAIT_SECONDS
        await self._bell.wait(min(self._seconds_to_poll(), longest))
        return []

    @property
    def has_news(self) -> bool:
        return self._channel.news != self._news

    def seconds_between_polls(self) -> float:
        return _POLL_SECONDS_WHEN_TOLD if self._channel.writers else self._poll_seconds

    def _seconds_to_poll(self) -> float:
        return self._read_at + self.seconds_between_polls() - time.monotonic()

    async def next_snapshots(self) -> Sequence[bytes]:
        """Read from the last known snapshot, which shows that the id still names the same run."""
        state, began = self.state, time.monotonic()
        is_poll, self._news = not self.has_news, self._channel.news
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


def watch(host: Host, run_id: str, after: int | None) -> Generator[AgentEvent, None, None]:
    with ExitStack() as joined:
        watcher = finish(Watcher.open(BLOCKING, host, run_id, after, joined))
        while (events := finish(watcher.next_items())) is not None:
            yield from events


async def awatch(host: Host, run_id: str, after: int | None) -> AsyncGenerator[AgentEvent, None]:
    from turnwheel.runtime.aio import AsyncIO

    with ExitStack() as joined:
        watcher = await Watcher.open(AsyncIO(), host, run_id, after, joined)
        while (events := await watcher.next_items()) is not None:
            for each in events:
                yield each


class Watcher(Follower[AgentEvent]):
    """Gives the events that come after the position `after`, until the run pauses or ends."""

    def __init__(self, io: IO, host: Host, state: RunState, after: int) -> None:
        super().__init__(io, host, state)
        self._after, self._status, self._text_seen = after, state.status, 0

    @classmethod
    async def open(
        cls, io: IO, host: Host, run_id: str, after: int | None, joined: ExitStack
    ) -> Watcher:
        if after is not None and (type(after) is not int or after < 0):
            raise InvalidValue(f"after must be the position of an event, not {after!r:.40}.")
        seq = max((after or 0) // POSITIONS_PER_SNAPSHOT - 1, 0)
        state = await io.offload(load, host.store, run_id, seq)
        watcher = cls(io, host, state, -1 if after is None else after)
        # A fork takes its nonce, and so its channel, after the history that it copied.
        if seq <= state.origin.copied_through > 0:
            state = await io.offload(load, host.store, run_id)
        await watcher.join(joined, state)
        return watcher

    @property
    def is_done(self) -> bool:
        return not self.state.has_work and self.state.status not in ACTIVE

    def after_change(self, change: Change) -> Iterator[AgentEvent]:
        state = self.state
        if self.deltas_seen:
            yield from self._close_draft(change)
        events = [*events_of(change, state)]
        if state.status is not self._status or isinstance(change, Stopped):
            events += ending_of(state)
        self._status = state.status
        yield from (each for each in events if (each.position or 0) > self._after)
        yield from self._progress()

    def _close_draft(self, change: Change) -> Iterator[AgentEvent]:
        """Finish the deltas that were shown of a reply, or take them back."""
        state, seen, self._text_seen = self.state, self._text_seen, 0
        step = state.conversation.step_count - isinstance(change, Replied)
        is_kept = isinstance(change, ReplyCut) or (
            isinstance(change, Replied) and not change.discards_its_text
        )
        replies = (m for m in reversed(state.conversation.messages) if m.role == "assistant")
        reply = next(replies) if is_kept else None
        if reply is None or reply.hidden:
            yield self._unsaved("model.deltas.discarded", step_index=step)
        elif not reply.narration and len(reply.content) > seen:
            rest = reply.content[seen:]
            yield self._unsaved("model.text.delta", text=rest, name=None, step_index=step)

    def live_items(self) -> Iterator[AgentEvent]:
        yield from self._progress()
        step = self.state.conversation.step_count
        for kind, text, name in self.new_deltas():
            self._text_seen += len(text) if kind == "text" else 0
            yield self._unsaved(f"model.{kind}.delta", text=text, name=name, step_index=step)

    def _progress(self) -> Iterator[AgentEvent]:
        return (self._unsaved("tool.progress", **details) for details in self.new_progress())

    def _unsaved(self, event_type: str, **details: object) -> AgentEvent:
        return event(self.state, self.host.clock(), event_type, details)


_CATCH_UP = "catch-up"  # A reader names a topic here to be sent its whole draft.
_GATHER_SECONDS = 0.02  # Deltas wait this long for others to share their message.
_process_id = PerProcess(random_id)
_relays: PerProcess[WeakValueDictionary[int, Relay]] = PerProcess(WeakValueDictionary)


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
        self._store, self._lock = store, threading.Lock()
        self._unsent: dict[str, Update] = {}
        self._has_sender = self._answers_catch_ups = False

    @classmethod
    def of(cls, store: Store) -> Relay:
        """The store's one relay. Once that has sent anything, its subscription keeps it alive."""
        return _relays().get(id(store)) or _relays().setdefault(id(store), cls(store))

    def send_news(self, topic: str) -> None:
        """Wake a topic's readers now. It blocks, so that a process which then exits is heard."""
        with suppress(Exception):
            self._store.publish(topic, msgspec.json.encode(Update(_process_id(), has_news=True)))

    @contextmanager
    def _next_update(self, topic: str) -> Iterator[Update]:
        with self._lock:
            yield self._unsent.setdefault(topic, Update(_process_id()))
            if not self._has_sender:
                with suppress(RuntimeError):  # With no thread to be had, a later call tries again.
                    in_thread(self._send_all)
                    self._has_sender = True

    def queue_draft(self, channel: Channel, start: int) -> None:
        """Send the channel's draft from its delta `start` on."""
        with self._next_update(channel.topic) as update:
            draft = channel.draft
            if update.seq != draft.seq or start < update.start:
                update.seq, update.start, update.deltas = draft.seq, start, []
            update.deltas += draft.deltas[update.start + len(update.deltas) :]

    def queue_progress(self, topic: str, seq: int, details: dict[str, Any]) -> None:
        with self._next_update(topic) as update:
            update.progress = [*update.progress[-PROGRESS_KEPT:], (seq, details)]

    def queue_news(self, topic: str) -> None:
        with self._next_update(topic) as update:
            update.has_news = True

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
        if (channel := open_channels.get(topic.decode())) and channel.writers:
            self.queue_draft(channel, 0)

    def subscribe(self, channel: Channel) -> None:
        """Keep `channel` up to date with other processes, for as long as it is open."""
        if channel.close_mirror:
            return
        channel.close_mirror = lambda: None  # The readers of one channel share one subscription.
        with suppress(Exception):
            channel.close_mirror = self._store.subscribe(
                channel.topic, partial(self._receive, channel)
            )
            if open_channels.get(channel.topic) is not channel:  # Its reader left meanwhile.
                channel.close_mirror()
            channel.announce()  # A second reader did not wait for this, and may have missed news.
            self._ask_for_draft(channel)

    def _ask_for_draft(self, channel: Channel) -> None:
        with suppress(Exception):
            self._store.publish(_CATCH_UP, channel.topic.encode())

    def _receive(self, channel: Channel, data: bytes) -> None:
        if not data:  # The store has reconnected, and news may have been lost meanwhile.
            channel.announce()
            return
        update = msgspec.json.decode(data, type=Update)
        if update.sender == _process_id():
            return
        if update.seq > channel.draft.seq:
            channel.draft = Draft(update.seq, [])
        if update.seq == channel.draft.seq:
            held = channel.draft.deltas
            if update.start > len(held):  # Some were lost, or came before this reader did.
                in_thread(self._ask_for_draft, channel)
            else:
                held += update.deltas[len(held) - update.start :]
        for seq, details in update.progress:
            channel.add_progress(seq, details)
        channel.announce() if update.has_news else channel.ring()
