"""Who hears about a drive: an event callback, a stream and a tracer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Protocol

from attrs import define

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.records.model import Message, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent, RunResult
from turnwheel.runtime.io import IO

log = logging.getLogger("turnwheel")
OnEvent = Callable[[AgentEvent], object]


@define
class Audience:
    """Shared by a run and its sub-agents. `left` is set when a stream's consumer goes away."""

    on_event: OnEvent | None = None
    streaming: bool = False
    left: bool = False

    async def tell(self, io: IO, event: AgentEvent, describe: Callable[[Exception], str]) -> None:
        if self.on_event:
            try:
                if iscoroutinefunction(self.on_event):
                    await io.execute(self.on_event, (event,), True, None)
                elif isawaitable(reply := self.on_event(event)):
                    await io.execute(lambda: reply, (), True, None)
            except Exception as error:
                log.warning("on_event raised on %s: %s", event.event_type, describe(error))
        if self.streaming and not self.left:
            await io.publish(event)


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
