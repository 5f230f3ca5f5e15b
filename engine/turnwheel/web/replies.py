"""Follows a chat, and tells a client whatever it does not hold yet."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Protocol

from attrs import evolve

from turnwheel.kernel.changes import Change
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.journal import Host
from turnwheel.services.live import Follower
from turnwheel.web.transcript import Call, Said, Status, Step, Transcript

_KEEP_ALIVE_SECONDS = 15  # Proxies close a connection that is silent for long.


class Writer(Protocol):
    """Puts what happens into one protocol's server-sent events. An `index` names a message."""

    headers: Mapping[str, str] = {}
    # This is the index of the message whose reply the client asks to go on with.
    continues: int | None = None
    # Whether one stream may hold the replies to several messages.
    spans_replies: bool = False

    def opening(self) -> Iterable[str]:
        return ()

    def held(self, steps: Sequence[Step]) -> tuple[Sequence[Step], Iterable[str]]:
        """The client's version of the first `steps`, and the events that drop anything else."""
        return steps, ()

    def begin_step(self, index: int) -> Iterable[str]:
        return ()

    def begin_reply(self, transcript: Transcript, index: int) -> Iterable[str]: ...
    def begin_text(self, index: int) -> str: ...
    def text(self, index: int, text: str) -> str: ...
    def end_text(self, index: int) -> str: ...
    def take_back(self, transcript: Transcript, index: int) -> Iterable[str]: ...
    def call(self, index: int, call: Call, before: Call | None) -> Iterable[str]: ...
    def progress(self, call_id: str, text: str) -> str: ...
    def ending(self, transcript: Transcript, status: Status) -> Iterable[str]: ...
    def broken_off(self) -> str: ...


class ReplyStream(Follower[str]):
    """The reply to the message `key`, or with no key, to the latest message."""

    def __init__(
        self,
        host: Host,
        transcript: Transcript,
        key: str | None,
        writer: Writer,
        must_end: Callable[[], bool],
    ) -> None:
        super().__init__(AsyncIO(), host, transcript.state)
        self._transcript, self._key = transcript, key
        self._writer, self._must_end = writer, must_end
        self._next: int | None = None  # The messages from this index on may still change.
        self._shown_through = -1
        self._calls: dict[str, Call] = {}
        self._draft: list[str] = []
        self._draft_index = -1
        self._is_overtaken = False

    async def chunks(self) -> AsyncGenerator[str, None]:
        writer, sent_at = self._writer, time.monotonic()
        if first := "".join([*writer.opening(), *self._catch_up()]):
            yield first
        with ExitStack() as joined:
            await self.join(joined)
            while (events := await self.next_items()) is not None:
                if events or time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                    yield "".join(events) or ":\n\n"
                    sent_at = time.monotonic()
                elif self._must_end():
                    yield writer.broken_off()
                    return
        yield "".join(self._ending())

    @property
    def is_done(self) -> bool:
        if self._is_overtaken:
            return True
        is_at_rest = self._transcript.status != "running" and not self.state.is_due(
            self.host.clock()
        )
        return is_at_rest and self._is_saved

    @property
    def _is_saved(self) -> bool:
        """A message sent to a run with an owner is saved at that owner's next commit."""
        return self._key is None or self._key in self.state.conversation.keys

    def after_change(self, change: Change) -> Iterator[str]:
        return self._catch_up()

    def live_items(self) -> Iterator[str]:
        progress, deltas = self.new_progress(), self.new_deltas()
        if self._next is None or self._is_overtaken:
            return
        for report in progress:
            id = report["tool_call_id"]
            if id in self._calls and self._calls[id].name in self._transcript.show_tools:
                yield self._writer.progress(id, report["text"])
        index = len(self.state.conversation.messages)
        for kind, text, _ in deltas:
            if kind == "text" and text:
                yield from self._say(index, text)

    def _catch_up(self) -> Iterator[str]:
        if self._is_overtaken:
            return
        if self._next is None:
            if not self._is_saved or (self._key and self._transcript.queued()):
                return
            continued = None if self._key else self._writer.continues
            latest = self._transcript.latest_said
            yield from self._begin(latest if continued is None else min(continued, latest))
        standing: set[str] = set()
        for entry in self._transcript.entries(self._next or 0):
            if isinstance(entry, Step):
                yield from self._show(entry)
                standing.update(call.id for call in entry.calls)
                continue
            yield from self._take_back()
            self._is_overtaken = not self._writer.spans_replies
            if not self._is_overtaken:
                yield from self._begin(entry.index)
            break
        yield from self._close_calls_except(standing)
        if not self.state.is_cancelling:  # A cancel goes on to save the text that was shown.
            yield from self._take_back()

    def _begin(self, index: int) -> Iterator[str]:
        self._next = index + 1
        yield from self._writer.begin_reply(self._transcript, index)
        later = takewhile(lambda e: not isinstance(e, Said), self._transcript.entries(index + 1))
        held, events = self._writer.held([step for step in later if isinstance(step, Step)])
        yield from events
        self._calls = {call.id: call for step in held for call in step.calls}
        self._shown_through = max([index, *(step.index for step in held)])

    def _show(self, step: Step) -> Iterator[str]:
        self._next = step.index
        if step.index > self._shown_through:
            if self._draft_index != step.index or not step.text.startswith("".join(self._draft)):
                yield from self._take_back()
            if rest := step.text[sum(map(len, self._draft)) :]:
                yield from self._say(step.index, rest)
            if self._draft:
                yield self._writer.end_text(step.index)
            else:
                yield from self._writer.begin_step(step.index)
            self._draft, self._shown_through = [], step.index
        for call in step.calls:
            if call != (before := self._calls.get(call.id)):
                yield from self._writer.call(step.index, call, before)
                self._calls[call.id] = call

    def _close_calls_except(self, standing: set[str]) -> Iterator[str]:
        """A sub-agent's call is in the transcript only while it asks."""
        for id in self._calls.keys() - standing:
            call = self._calls.pop(id)
            if call.state in ("asking", "answered"):
                yield from self._writer.call(self._shown_through, evolve(call, state="done"), call)

    def _say(self, index: int, text: str) -> Iterator[str]:
        if not self._draft:
            self._draft_index = index
            yield from self._writer.begin_step(index)
            yield self._writer.begin_text(index)
        self._draft.append(text)
        yield self._writer.text(index, text)

    def _take_back(self) -> Iterator[str]:
        if self._draft:
            self._draft = []
            yield self._writer.end_text(self._draft_index)
            yield from self._writer.take_back(self._transcript, self._draft_index)

    def _ending(self) -> Iterator[str]:
        transcript = self._transcript
        status = "overtaken" if self._is_overtaken else transcript.status
        if self._next is None:
            yield from self._writer.begin_reply(transcript, transcript.queued()[-1].index)
            status = "queued"
        yield from self._writer.ending(transcript, status)
