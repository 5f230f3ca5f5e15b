"""Who hears about a drive: an event callback, a stream and a tracer."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from inspect import isawaitable
from typing import Any, Protocol

from attrs import define

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.records.model import Message, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent, RunResult
from turnwheel.runtime.io import IO
from turnwheel.runtime.user_code import UserCall

log = logging.getLogger("turnwheel")
OnEvent = Callable[[AgentEvent], object]


@define
class Audience:
    """Shared by a run and its sub-agents. With `is_closing`, they start nothing more.

    With `feeds_watchers`, replies are streamed in case anyone watches, in any process.
    """

    io: IO
    on_event: OnEvent | None = None
    feeds_watchers: bool = False
    is_closing: bool = False

    @property
    def is_listening(self) -> bool:
        return self.on_event is not None or self.io.consumer is not None

    @property
    def has_left(self) -> bool:
        consumer = self.io.consumer
        return self.is_closing or (consumer is not None and consumer.has_left)

    async def tell(self, event: AgentEvent, describe: Callable[[Exception], str]) -> None:
        if self.on_event:
            try:
                if isawaitable(reply := self.on_event(event)):
                    await self.io.execute(UserCall(_awaited, (reply,)))
            except Exception as error:
                log.warning("on_event raised on %s: %s", event.event_type, describe(error))
        if self.io.consumer and not self.io.consumer.has_left:
            await self.io.publish(event)


async def _awaited(reply: Awaitable[object]) -> None:
    await reply


class Span(Protocol):
    """One traced piece of work. A drive's `link` is stored, and given to the run's next drive."""

    link: str | None

    def record(self, outcome: RunResult[Any] | ModelResponse | Message, /) -> None: ...


class Tracer(Protocol):
    """Wraps each drive, model attempt and tool call."""

    def drive(
        self, run_id: str, agent_id: str, link: str | None
    ) -> AbstractContextManager[Span]: ...

    def model(self, request: ModelRequest) -> AbstractContextManager[Span]: ...

    def tool(self, context: RuntimeContext) -> AbstractContextManager[Span]: ...


class _Untraced:
    link: str | None = None

    def __enter__(self) -> _Untraced:
        return self

    def __exit__(self, *error: object) -> None: ...

    def record(self, outcome: object) -> None: ...


UNTRACED = _Untraced()
