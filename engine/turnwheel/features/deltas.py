"""Streams a reply as it is written, to the caller's stream and to whoever watches the run."""

from __future__ import annotations

from typing import Any

from attrs import define, evolve

from turnwheel.errors import ModelError
from turnwheel.kernel.changes import Change, Described, guess_tokens
from turnwheel.kernel.results import event
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message, ModelClient, ModelDelta, ModelRequest
from turnwheel.records.runs import AgentEvent
from turnwheel.records.values import clean_text
from turnwheel.runtime.channels import Delta
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import Interrupt, Parts


@define
class ReplyCut(Change):
    """A cancel stopped the model in mid-reply. `text` is what had been shown of it."""

    trigger = "cut_reply"
    ends_active_time = True

    text: str

    def apply(self, state: RunState) -> None:
        message = Message("assistant", self.text, partial=True)
        guess = state.spending.guessed_tokens + guess_tokens(state, len(self.text))
        state.spending = evolve(state.spending, guessed_tokens=guess)
        state.conversation.add(message)

    def event(self, state: RunState) -> Described:
        return "model.response.cut", {
            "step_index": state.conversation.step_count,
            "text": self.text,
        }


def open_stream(driver: Driver, client: ModelClient, request: ModelRequest) -> ReplyStream | None:
    """The client's stream, if it has one, somebody wants it, and the text may be shown."""
    if driver.state.request.summarising or driver.agent.definition.holds_text:
        return None
    may_be_watched = driver.audience.feeds_watchers and not driver.parent
    is_wanted = may_be_watched or _tells_consumer(driver) or driver.journal.feed.is_watched
    parts = driver.io.stream(client, request) if is_wanted else None
    return ReplyStream(driver, parts) if parts else None


def _tells_consumer(driver: Driver) -> bool:
    consumer = driver.io.consumer
    return consumer is not None and (not driver.parent or consumer.wants_sub_agent_deltas)


class ReplyStream:
    """One streamed attempt at a request."""

    def __init__(self, driver: Driver, parts: Parts) -> None:
        self._driver, self._parts = driver, parts
        self._shown: list[str] = []
        self._has_told_consumer = False

    def keep_if_cancelled(self) -> None:
        """What the user has seen of a reply that they stopped stays in the conversation."""
        journal, text = self._driver.journal, "".join(self._shown)
        if text.strip() and journal.is_being_cancelled:
            journal.record(ReplyCut(text))

    async def read(self, interrupt: Interrupt) -> tuple[Any] | None:
        """The whole reply, or `None` if it was interrupted or the consumer left."""
        feed, consumer = self._driver.journal.feed, self._driver.io.consumer
        tells_consumer = _tells_consumer(self._driver)
        try:
            while isinstance(part := await self._parts.next(), ModelDelta):
                if interrupt.is_set:
                    return None
                text = clean_text(part.text)
                feed.add_delta(Delta(part.kind, text, part.name))
                if part.kind == "text":
                    self._shown.append(text)
                if tells_consumer:
                    self._has_told_consumer = True
                    await self._tell(f"model.{part.kind}.delta", text=text, name=part.name)
                if consumer and consumer.has_left:
                    return None
            if part is None:
                raise ModelError("The stream ended before the reply did.", kind="connection")
            await self._parts.next()  # This lets the client finish, and keep its connection.
            return (part,)
        except Exception:
            if not interrupt.is_set:
                await self.discard()
            raise
        finally:
            await self._parts.close()

    async def discard(self) -> None:
        """Tell the consumer that what it has seen will not be part of the conversation."""
        if self._has_told_consumer:
            await self._tell("model.deltas.discarded")

    async def _tell(self, event_type: str, **details: Any) -> None:
        driver = self._driver
        details["step_index"] = driver.state.conversation.step_count
        unsaved = event(driver.state, driver.journal.clock(), event_type, details)
        await driver.audience.tell(unsaved, driver.facts.describe)


async def tell_held_text(driver: Driver, told: AgentEvent) -> None:
    """Text that was held until it passed its checks reaches a stream as one delta."""
    has_passed = told.event_type in ("model.response.completed", "model.response.accepted")
    if has_passed and _tells_consumer(driver) and (text := told.details["text"]):
        details = {"text": text, "name": None, "step_index": told.details["step_index"]}
        delta = evolve(told, event_type="model.text.delta", details=details, position=None)
        await driver.audience.tell(delta, driver.facts.describe)
