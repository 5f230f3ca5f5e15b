"""Keeps an open page equal to the stored chat, for as long as it stays open.

A `messages` event says how many of its `UIMessage`s the page keeps, and what follows them. A
`delta` adds text to the last part of the message `at` that place.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing

from turnwheel.features.going_back import WentBack
from turnwheel.kernel.changes import CancelReceived, Change
from turnwheel.records.store import Store
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.channels import listening, mirror, notifies
from turnwheel.runtime.journal import Host, read_signals
from turnwheel.services.live import LONGEST_WAIT_SECONDS
from turnwheel.web.ai_sdk import Json, event, history
from turnwheel.web.chats import Chat
from turnwheel.web.replies import KEEP_ALIVE, ChatStream
from turnwheel.web.transcript import Transcript

_POLL_SECONDS = 1.0
_RECHECK_SECONDS = 600.0  # A writer can die between its commit and the news of it.


async def chunks(chat: Chat, must_end: Callable[[], bool]) -> AsyncGenerator[str, None]:
    """A chat that has not begun is empty, until any page sends its first message."""
    io, store, transcript = AsyncIO(), chat.host.store, await chat.read_if_begun()
    if transcript is None:
        yield event("messages", keep=0, messages=[])
        bell, news, quiet_seconds = io.bell(), -1, 0.0
        with listening(chat.birth_topic, bell.ring) as channel:
            await mirror(io, store, channel)
            while not must_end():
                bell.clear()
                if channel.news != news or quiet_seconds >= _rest_seconds(store):
                    news, quiet_seconds = channel.news, 0.0
                    if transcript := await chat.read_if_begun():
                        break
                await bell.wait(seconds := min(_rest_seconds(store), LONGEST_WAIT_SECONDS))
                quiet_seconds += seconds
                yield KEEP_ALIVE
    if transcript:
        async with aclosing(_Mirror(chat.host, transcript, must_end).following()) as following:
            async for chunk in following:
                yield chunk


def _rest_seconds(store: Store) -> float:
    """How long a chat at rest goes unread if there is no news of it."""
    return _RECHECK_SECONDS if notifies(store) else _POLL_SECONDS


class _Mirror(ChatStream):
    def __init__(self, host: Host, transcript: Transcript, must_end: Callable[[], bool]) -> None:
        super().__init__(host, transcript, must_end)
        self._sent: list[Json] = []
        # What comes before this message of the run, and this place on the page, will not change.
        self._open_index = self._open_place = 0
        self._reply_place = 0
        self._draft: list[tuple[str, list[str]]] = []
        self._is_stale = True

    def seconds_between_polls(self) -> float:
        is_at_rest = not (self.state.has_work or self.state.driving.is_owned)
        return _rest_seconds(self.host.store) if is_at_rest else super().seconds_between_polls()

    async def next_snapshots(self) -> Sequence[bytes]:
        if self.state.has_work or self.has_news:
            signals = await self.io.offload(read_signals, self.host.store, self.state.id)
            self._is_stale |= signals != self.transcript.signals
            self.transcript.signals = signals
        return await super().next_snapshots()

    def after_change(self, change: Change) -> Sequence[str]:
        self._is_stale = True
        # A cancel goes on to save the text that was shown.
        if not isinstance(change, CancelReceived):
            self._draft = []
        message = getattr(change, "message", None)
        if isinstance(change, WentBack) or (message and message.background):
            self._open_index = self._open_place = 0
        return ()

    def live_items(self) -> Iterator[str]:
        if self._is_stale:
            yield from self._differences()
        for report in self.shown_progress():
            yield event("data-progress", data=report)
        for kind, text, _ in self.new_deltas():
            if not (text and self.transcript.rights.shows_delta(kind)):
                continue
            if self._draft and self._draft[-1][0] == kind:
                self._draft[-1][1].append(text)
                yield event("delta", at=self._reply_place, text=text)
            else:
                self._draft.append((kind, [text]))
                yield from self._differences()

    def _differences(self) -> Iterator[str]:
        sent, keep, latest = self._sent, self._open_place, next(self.transcript.prompts())
        fresh = history(self.transcript, self._open_index)
        reply = len(fresh) - 1 - len(self.transcript.queued())
        if self._draft:
            drafts = ({"type": k, "text": "".join(t), "state": "streaming"} for k, t in self._draft)
            fresh[reply]["parts"] += [{"type": "step-start"}, *drafts]
        self._reply_place, self._is_stale = keep + reply, False
        self._open_index, self._open_place = latest.index, keep + reply - latest.is_from_user
        same = 0
        while same < min(len(fresh), len(sent) - keep) and fresh[same] == sent[keep + same]:
            same += 1
        if same < len(fresh) or keep + same < len(sent):
            sent[keep + same :] = fresh[same:]
            yield event("messages", keep=keep + same, messages=fresh[same:])
