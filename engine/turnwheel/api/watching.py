"""Follows a run from any process: its stored events, and the deltas and progress between them."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby

from turnwheel.core import changes
from turnwheel.core.events import POSITIONS_PER_SNAPSHOT, ending_of, event, events_of
from turnwheel.core.snapshots import follow
from turnwheel.core.state.run import RunState
from turnwheel.errors import InvalidValue
from turnwheel.records.runs import ACTIVE, AWAITING_MODEL, AgentEvent
from turnwheel.runtime.channels import Channel, Delta, channels, run_topic
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import BLOCKING, IO, finish
from turnwheel.runtime.reading import load, on_store

_POLL_SECONDS = 0.2
_POLL_SECONDS_WHEN_TOLD = 1.0  # The run's owner is in this process, and announces its commits.
_SNAPSHOTS_AT_ONCE = 1000
_DELTAS_BEHIND = 200  # A watcher that is further behind gets them joined.


def watch(host: Host, run_id: str, after: int | None) -> Generator[AgentEvent, None, None]:
    with ExitStack() as joined:
        watcher = finish(Watcher.open(BLOCKING, host, run_id, after, joined))
        while events := finish(watcher.next_events()):
            yield from events


async def awatch(host: Host, run_id: str, after: int | None) -> AsyncGenerator[AgentEvent, None]:
    from turnwheel.runtime.aio import AsyncIO

    with ExitStack() as joined:
        watcher = await Watcher.open(AsyncIO(), host, run_id, after, joined)
        while events := await watcher.next_events():
            for each in events:
                yield each


class Watcher:
    """Holds the run as of the last snapshot that it has read, and its place in the channel."""

    def __init__(self, io: IO, host: Host, state: RunState, after: int) -> None:
        self._io, self._host, self._state, self._after = io, host, state, after
        self._bell, self._channel = io.bell(), Channel("")
        self._news, self._read_again_at = -1, 0.0
        self._progress_seen = self._deltas_seen = self._text_seen = 0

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
        topic = run_topic(state)
        watcher._channel = joined.enter_context(channels().joined(topic, watcher._bell.ring))
        if host.relay.is_working:
            await io.offload(host.relay.subscribe, watcher._channel)
        return watcher

    async def next_events(self) -> list[AgentEvent]:
        """Wait for the next events. There are none once the run has paused or ended."""
        channel = self._channel
        while True:
            self._bell.clear()
            events = [*self._live_events()]
            is_behind = channel.news != self._news
            if not events and (is_behind or time.monotonic() >= self._read_again_at):
                events = await self._read_on()
                events += self._live_events()
            if events:
                return events
            if (
                self._read_again_at
                and not self._state.has_work
                and self._state.status not in ACTIVE
            ):
                return []
            await self._bell.wait(self._read_again_at - time.monotonic())

    async def _read_on(self) -> list[AgentEvent]:
        state, self._news = self._state, self._channel.news
        bounds = state.seq + 1, state.seq + 1 + _SNAPSHOTS_AT_ONCE
        snapshots = await self._io.offload(on_store, self._host.store.read, state.id, *bounds)
        seconds = _POLL_SECONDS_WHEN_TOLD if self._channel.writers else _POLL_SECONDS
        has_more = len(snapshots) == _SNAPSHOTS_AT_ONCE
        self._read_again_at = 0 if has_more else time.monotonic() + seconds
        return [*self._stored_events(snapshots)]

    def _stored_events(self, snapshots: Sequence[bytes]) -> Iterator[AgentEvent]:
        state = self._state
        before = state.status
        for change in follow(state, snapshots):
            if self._deltas_seen:
                yield from self._close_draft(change)
            events = [*events_of(change, state)]
            if state.status is not before or isinstance(change, changes.Stopped):
                events += ending_of(state)
            before = state.status
            yield from (each for each in events if (each.position or 0) > self._after)
            yield from self._progress()

    def _close_draft(self, change: changes.Change) -> Iterator[AgentEvent]:
        """Finish the deltas that were shown of a reply, or take them back."""
        state, seen = self._state, self._text_seen
        self._deltas_seen = self._text_seen = 0
        step = state.conversation.step_count - isinstance(change, changes.Replied)
        is_kept = isinstance(change, changes.ReplyCut) or (
            isinstance(change, changes.Replied) and not (change.error or change.replacement)
        )
        replies = (m for m in reversed(state.conversation.messages) if m.role == "assistant")
        reply = next(replies) if is_kept else None
        if reply is None or reply.hidden:
            yield self._unsaved("model.deltas.discarded", step_index=step)
        elif not reply.narration and len(reply.content) > seen:
            rest = reply.content[seen:]
            yield self._unsaved("model.text.delta", text=rest, name=None, step_index=step)

    def _live_events(self) -> Iterator[AgentEvent]:
        yield from self._progress()
        state, draft = self._state, self._channel.draft
        if draft.seq != state.seq or state.status is not AWAITING_MODEL:
            return
        deltas = draft.deltas[self._deltas_seen :]
        self._deltas_seen += len(deltas)
        step = state.conversation.step_count
        for kind, text, name in deltas if len(deltas) <= _DELTAS_BEHIND else _joined(deltas):
            self._text_seen += len(text) if kind == "text" else 0
            yield self._unsaved(f"model.{kind}.delta", text=text, name=name, step_index=step)

    def _progress(self) -> Iterator[AgentEvent]:
        """A report is held back until the snapshot that started its call has been read."""
        if self._channel.progress_count == self._progress_seen:
            return
        for number, seq, details in list(self._channel.progress):
            if number > self._progress_seen and seq <= self._state.seq:
                self._progress_seen = number
                if details["tool_call_id"] in self._state.calls:
                    yield self._unsaved("tool.progress", **details)

    def _unsaved(self, event_type: str, **details: object) -> AgentEvent:
        return event(self._state, self._host.clock(), event_type, details)


def _joined(deltas: Sequence[Delta]) -> Iterator[Delta]:
    for (kind, name), run in groupby(deltas, lambda delta: (delta.kind, delta.name)):
        yield Delta(kind, "".join(delta.text for delta in run), name)
