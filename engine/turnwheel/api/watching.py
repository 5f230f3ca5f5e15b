"""A run's events from any process: the stored ones, and the deltas and progress between them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import ExitStack

from turnwheel.api.following import Follower
from turnwheel.core import changes
from turnwheel.core.events import POSITIONS_PER_SNAPSHOT, ending_of, event, events_of
from turnwheel.core.state.run import RunState
from turnwheel.errors import InvalidValue
from turnwheel.records.runs import ACTIVE, AgentEvent
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import BLOCKING, IO, finish
from turnwheel.runtime.reading import load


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

    def after_change(self, change: changes.Change) -> Iterator[AgentEvent]:
        state = self.state
        if self.deltas_seen:
            yield from self._close_draft(change)
        events = [*events_of(change, state)]
        if state.status is not self._status or isinstance(change, changes.Stopped):
            events += ending_of(state)
        self._status = state.status
        yield from (each for each in events if (each.position or 0) > self._after)
        yield from self._progress()

    def _close_draft(self, change: changes.Change) -> Iterator[AgentEvent]:
        """Finish the deltas that were shown of a reply, or take them back."""
        state, seen, self._text_seen = self.state, self._text_seen, 0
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
