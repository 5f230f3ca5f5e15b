"""Makes the attempts at a run's model request."""

from __future__ import annotations

from random import random
from traceback import format_exception
from typing import Any

from attrs import evolve

from turnwheel.errors import ModelError
from turnwheel.kernel import replies
from turnwheel.kernel.admission import admit
from turnwheel.kernel.changes import ReplyCut, Retried
from turnwheel.kernel.results import event, request_of
from turnwheel.kernel.state import RunState
from turnwheel.records.model import ModelClient, ModelDelta, ModelRequest
from turnwheel.records.runs import AgentEvent
from turnwheel.records.secrets import scrub
from turnwheel.records.values import clean_text
from turnwheel.runtime.channels import Delta
from turnwheel.runtime.drive import Drive
from turnwheel.runtime.io import Interrupt, Parts, resolve
from turnwheel.runtime.observers import UNTRACED
from turnwheel.runtime.signals import is_being_cancelled

_POLL_SECONDS = 1.0


class ModelCalls:
    """The model requests of one drive."""

    def __init__(self, drive: Drive) -> None:
        self.drive = drive
        self._clients: dict[str, ModelClient] = {}
        self._backoff = 0.0  # This many seconds must still pass before the next attempt.
        self._cause: Exception | None = None
        self._has_told_deltas = False  # The stream's consumer has seen some of this attempt.

    async def client_for(self, state: RunState, model: str) -> ModelClient:
        if model not in self._clients:
            drive = self.drive
            self._clients[model] = await drive.agent.client_for(drive.io, state, model)
            drive.facts.client_secrets.update(getattr(self._clients[model], "secrets", ()))
        return self._clients[model]

    async def attempt(self) -> None:
        """Record the reply or the failure; or nothing, if a signal comes or the caller leaves."""
        if self._backoff and not await self._wait_out_backoff():
            return
        drive, tracer = self.drive, self.drive.tracer
        io, state, facts = drive.io, drive.state, drive.facts
        request, self._has_told_deltas = request_of(state), False
        try:
            client = self._clients.get(request.model) or await self.client_for(state, request.model)
            with tracer.model(request) if tracer else UNTRACED as span:
                reply, shown = await self._ask_until_cancelled(client, request)
                if shown is not None:
                    if shown.strip() and is_being_cancelled(drive.journal):
                        drive.journal.record(ReplyCut(shown))
                    return
                response = admit(reply, state.conversation.call_ids, state.origin.nonce)
                span.record(response)
        except Exception as error:
            failure = replies.after_failure(state, facts, replies.as_data(facts, error), random())
            self._cause, self._backoff = error, failure.delay if type(failure) is Retried else 0
            drive.journal.record(failure)
            return
        if state.request.summarising:
            drive.journal.record(replies.judge_summary(state, facts, response))
            return
        replied = await resolve(io, replies.judge(state, facts, response))
        if replied.error or replied.feedback or replied.replacement:
            await self._discard_deltas()
        drive.journal.record(replied)

    def safe_cause(self) -> Exception | None:
        """The client's last exception, unless printing it would show a secret."""
        if self._cause is None or isinstance(self._cause, ModelError):
            return None
        printed = "".join(format_exception(self._cause))
        return self._cause if scrub(printed, self.drive.facts.secrets()) == printed else None

    async def _ask_until_cancelled(
        self, client: ModelClient, request: ModelRequest
    ) -> tuple[Any, str | None]:
        """What the client returned; or, if the request was given up, the text shown so far."""
        drive, interrupt = self.drive, Interrupt()
        shown: list[str] = []

        async def ask() -> tuple[Any] | None:
            parts = drive.io.stream(client, request) if self._wants_deltas() else None
            if parts is None:
                return (await drive.io.generate(client, request),)
            return await self._stream(parts, interrupt, shown)

        def on_signals() -> None:
            if is_being_cancelled(drive.journal):
                interrupt.set()

        returned = None
        drive.journal.lease.listen(on_signals)
        try:
            is_thread_safe = getattr(client, "thread_safe", False)
            returned = await drive.io.interruptible(ask(), interrupt, is_thread_safe)
        finally:
            # A stream in another thread sees this at its next delta, and closes.
            drive.journal.lease.on_signals, interrupt.is_set = None, True
            if not returned and hasattr(client, "hang_up"):
                client.hang_up(request)
        return (returned[0], None) if returned else (None, "".join(shown))

    def _wants_deltas(self) -> bool:
        drive = self.drive
        if drive.state.request.summarising or drive.agent.definition.holds_text:
            return False
        is_watched = drive.audience.feeds_watchers and not drive.parent
        return is_watched or self._tells_consumer() or drive.journal.feed.is_watched

    def _tells_consumer(self) -> bool:
        consumer = self.drive.io.consumer
        return consumer is not None and (not self.drive.parent or consumer.wants_sub_agent_deltas)

    async def tell_held_text(self, reply: AgentEvent) -> None:
        """Text that was held until it passed its checks reaches a stream as one delta."""
        if (
            self.drive.agent.definition.holds_text
            and self._tells_consumer()
            and reply.details["text"]
        ):
            details = {
                "text": reply.details["text"],
                "name": None,
                "step_index": reply.details["step_index"],
            }
            delta = evolve(reply, event_type="model.text.delta", details=details, position=None)
            await self.drive.audience.tell(delta, self.drive.facts.describe)

    async def _wait_out_backoff(self) -> bool:
        """False if a signal came meanwhile, or the caller left."""
        drive = self.drive
        while self._backoff > 0:
            await drive.io.sleep(min(self._backoff, _POLL_SECONDS))
            self._backoff = max(self._backoff - _POLL_SECONDS, 0)
            await drive.journal.renew(drive.io)
            if drive.journal.lease.signals or drive.must_leave:
                return False
        return True

    async def _stream(
        self, parts: Parts, interrupt: Interrupt, shown: list[str]
    ) -> tuple[Any] | None:
        """The whole reply, or `None` if it was interrupted or the consumer left."""
        feed, consumer = self.drive.journal.feed, self.drive.io.consumer
        tells_consumer = self._tells_consumer()
        try:
            while isinstance(part := await parts.next(), ModelDelta):
                if interrupt.is_set:
                    return None
                text = clean_text(part.text)
                feed.add_delta(Delta(part.kind, text, part.name))
                if part.kind == "text":
                    shown.append(text)
                if tells_consumer:
                    self._has_told_deltas = True
                    await self._tell(f"model.{part.kind}.delta", text=text, name=part.name)
                if consumer and consumer.has_left:
                    return None
            if part is None:
                raise ModelError("The stream ended before the reply did.", kind="connection")
            await parts.next()  # This lets the client finish, and keep its connection.
            return (part,)
        except Exception:
            if not interrupt.is_set:
                await self._discard_deltas()
            raise
        finally:
            await parts.close()

    async def _discard_deltas(self) -> None:
        if self._has_told_deltas:
            await self._tell("model.deltas.discarded")

    async def _tell(self, event_type: str, **details: Any) -> None:
        drive = self.drive
        details["step_index"] = drive.state.conversation.step_count
        unsaved = event(drive.state, drive.journal.clock(), event_type, details)
        await drive.audience.tell(unsaved, drive.facts.describe)
