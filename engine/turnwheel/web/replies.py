"""Follows a chat, and tells a client whatever it does not hold yet."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from itertools import takewhile
from typing import Protocol

from turnwheel.features.going_back import WentBack
from turnwheel.kernel.changes import Change
from turnwheel.records.model import Citation
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.journal import Host
from turnwheel.services.live import LONGEST_WAIT_SECONDS, Follower
from turnwheel.web.transcript import Call, Ending, Prompt, Step, Transcript

_GATHER_SECONDS = 0.01  # A write costs more than a delta, so those that come fast share one.
KEEP_ALIVE = ":\n\n"  # Proxies close a connection that is silent for long.


class ChatStream(Follower[str]):
    """Server-sent events about a chat, until it has no more to say or `must_end` says so."""

    def __init__(self, host: Host, transcript: Transcript, must_end: Callable[[], bool]) -> None:
        super().__init__(AsyncIO(), host, transcript.state)
        self.transcript, self._must_end = transcript, must_end

    @property
    def is_done(self) -> bool:
        return self._must_end()

    async def following(self) -> AsyncGenerator[str, None]:
        sent_at = time.monotonic()
        with ExitStack() as joined:
            await self.join(joined)
            while (events := await self.next_items()) is not None:
                if events or time.monotonic() - sent_at >= LONGEST_WAIT_SECONDS:
                    yield "".join(events) or KEEP_ALIVE
                    sent_at = time.monotonic()
                    await asyncio.sleep(_GATHER_SECONDS)

    def shown_progress(self) -> Iterator[dict[str, str]]:
        for report in self.new_progress():
            id = report["tool_call_id"]
            if self.state.calls[id].name in self.transcript.rights.show_tools:
                yield {"toolCallId": id, "text": report["text"]}


class Writer(Protocol):
    """Puts what happens into one protocol's server-sent events.

    An `index` names a message, and the `kind` of a part is `text` or `reasoning`.
    """

    headers: Mapping[str, str] = {}
    # This is the id of the reply that the client asks to go on with.
    continues: str | None = None
    # Whether one stream may hold the replies to several messages.
    spans_replies: bool = False

    def opening(self) -> Iterable[str]:
        return ()

    def held(self, steps: Sequence[Step]) -> tuple[Sequence[Step], Iterable[str]]:
        """The client's version of the first `steps`, and the events that drop anything else."""
        return steps, ()

    def begin_step(self, index: int) -> Iterable[str]:
        return ()

    def begin_reply(self, transcript: Transcript, prompt: Prompt) -> str: ...
    def begin_part(self, kind: str, index: int) -> str: ...
    def delta(self, kind: str, index: int, text: str) -> str: ...
    def end_part(self, kind: str, index: int, sources: Sequence[Citation]) -> str: ...
    def take_back(self, transcript: Transcript, index: int) -> str: ...
    def call(self, index: int, call: Call, before: Call | None) -> Iterable[str]: ...
    def progress(self, report: dict[str, str]) -> str: ...
    def ending(self, transcript: Transcript, ending: Ending) -> Iterable[str]: ...
    def broken_off(self) -> str: ...


class ReplyStream(ChatStream):
    """The reply to the request `key`, or with no key, to the latest message."""

    def __init__(
        self,
        host: Host,
        transcript: Transcript,
        must_end: Callable[[], bool],
        key: str | None,
        writer: Writer,
    ) -> None:
        super().__init__(host, transcript, must_end)
        self._key, self._writer = key, writer
        self._next: int | None = None  # The messages from this index on may still change.
        self._shown_through = -1
        self._calls: dict[str, Call] = {}
        # These calls of sub-agents ask no more. Only their own runs say how they came out.
        self._inner_calls: dict[str, tuple[int, Call]] = {}
        self._draft: dict[str, list[str]] = {}
        self._draft_index, self._open_kind = -1, ""
        self._is_overtaken = False

    async def chunks(self) -> AsyncGenerator[str, None]:
        if first := "".join([*self._writer.opening(), *self._catch_up()]):
            yield first
        async with aclosing(self.following()) as chunks:
            async for chunk in chunks:
                yield chunk
        if not self._is_whole:
            yield self._writer.broken_off()
            return
        for index, call in self._inner_calls.values():
            ended = await self.io.offload(self.transcript.inner_call, self.host.store, call)
            yield "".join(self._writer.call(index, ended, call))
        yield "".join(self._ending())

    @property
    def is_done(self) -> bool:
        return self._is_whole or super().is_done

    @property
    def _is_whole(self) -> bool:
        if self._is_overtaken:
            return True
        return self._is_saved and not self.state.is_due(self.host.clock())

    @property
    def _is_saved(self) -> bool:
        """A request to a run with an owner is saved at that owner's next commit."""
        if self._key is None:
            return True
        return self._key in self.state.conversation.keys and not self.state.is_cancelling

    def after_change(self, change: Change) -> Iterator[str]:
        if isinstance(change, WentBack) and self._next is not None and not self._is_overtaken:
            yield from self._move_on(next(self.transcript.prompts()))
        yield from self._catch_up()

    def live_items(self) -> Iterator[str]:
        progress, deltas = self.shown_progress(), self.new_deltas()
        if self._next is None or self._is_overtaken:
            return
        yield from map(self._writer.progress, progress)
        index, shows = len(self.state.conversation.messages), self.transcript.rights.shows_delta
        for kind, text, _ in deltas:
            if text and shows(kind):
                yield from self._say(kind, index, text)

    def _catch_up(self) -> Iterator[str]:
        if self._is_overtaken:
            return
        if self._next is None:
            if not self._is_saved or (self._key and self.state.conversation.waiting_from_user):
                return
            wanted, prompts = self._writer.continues, self.transcript.prompts
            continued = (each for each in (prompts() if wanted else ()) if each.reply_id == wanted)
            yield from self._begin(next(continued, None) or next(prompts()))
        standing: set[str] = set()
        for entry in self.transcript.entries(self._next or 0):
            if isinstance(entry, Prompt):
                yield from self._move_on(entry)
                break
            yield from self._show(entry)
            standing.update(call.id for call in entry.calls)
        self._put_by_calls_except(standing)
        if not self.state.is_cancelling:  # A cancel goes on to save the text that was shown.
            yield from self._take_back()

    def _move_on(self, prompt: Prompt) -> Iterator[str]:
        yield from self._take_back()
        self._is_overtaken = not self._writer.spans_replies
        if not self._is_overtaken:
            yield from self._begin(prompt)

    def _begin(self, prompt: Prompt) -> Iterator[str]:
        self._next = prompt.index + 1
        yield self._writer.begin_reply(self.transcript, prompt)
        later = takewhile(lambda e: isinstance(e, Step), self.transcript.entries(self._next))
        held, events = self._writer.held([step for step in later if isinstance(step, Step)])
        yield from events
        self._calls = {call.id: call for step in held for call in step.calls}
        self._shown_through = max([prompt.index, *(step.index for step in held)])

    def _show(self, step: Step) -> Iterator[str]:
        self._next = step.index
        if step.index > self._shown_through:
            yield from self._finish_draft(step)
            self._shown_through = step.index
        for call in step.calls:
            _, put_by = self._inner_calls.pop(call.id, (0, None))
            if call != (before := self._calls.get(call.id)):
                before = before or put_by
                yield from self._writer.call(step.index, call, before)
                self._calls[call.id] = call

    def _finish_draft(self, step: Step) -> Iterator[str]:
        """Say the rest of a saved step, after taking back a draft that it does not begin with."""
        saved = {"reasoning": step.reasoning, "text": step.text}
        fits = all(saved[kind].startswith("".join(said)) for kind, said in self._draft.items())
        if self._draft_index != step.index or not fits:
            yield from self._take_back()
        for kind, text in saved.items():
            if rest := text[sum(map(len, self._draft.get(kind, ()))) :]:
                yield from self._say(kind, step.index, rest)
        if self._draft:
            yield self._writer.end_part(self._open_kind, step.index, step.sources)
        else:
            yield from self._writer.begin_step(step.index)
        self._draft, self._open_kind = {}, ""

    def _put_by_calls_except(self, standing: set[str]) -> None:
        """A sub-agent's call is in the transcript only while it asks."""
        for id in self._calls.keys() - standing:
            call = self._calls.pop(id)
            if call.state in ("asking", "for_the_page", "answered"):
                self._inner_calls[id] = self._shown_through, call

    def _say(self, kind: str, index: int, text: str) -> Iterator[str]:
        if kind != self._open_kind:
            if self._draft:
                yield self._writer.end_part(self._open_kind, index, ())
            else:
                yield from self._writer.begin_step(index)
            yield self._writer.begin_part(kind, index)
            self._draft_index, self._open_kind = index, kind
            self._draft.setdefault(kind, [])
        self._draft[kind].append(text)
        yield self._writer.delta(kind, index, text)

    def _take_back(self) -> Iterator[str]:
        if self._draft:
            yield self._writer.end_part(self._open_kind, self._draft_index, ())
            yield self._writer.take_back(self.transcript, self._draft_index)
            self._draft, self._open_kind = {}, ""

    def _ending(self) -> Iterator[str]:
        ending = Ending("overtaken") if self._is_overtaken else self.transcript.ending
        if self._next is None:
            yield self._writer.begin_reply(self.transcript, self.transcript.queued()[-1])
            ending = Ending("queued")
        yield from self._writer.ending(self.transcript, ending)
