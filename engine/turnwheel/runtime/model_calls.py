"""Makes the attempts at a run's model request."""

from __future__ import annotations

from random import random
from traceback import format_exception
from typing import Any

from turnwheel.core import replies
from turnwheel.core.admission import admit
from turnwheel.core.changes import Retried
from turnwheel.core.events import event
from turnwheel.core.reports import request_of
from turnwheel.errors import ModelError
from turnwheel.records.model import ModelClient, ModelDelta
from turnwheel.records.secrets import scrub
from turnwheel.records.values import clean_text
from turnwheel.runtime.drive import Drive
from turnwheel.runtime.io import Parts, resolve
from turnwheel.runtime.observers import UNTRACED

_POLL_SECONDS = 1.0


class ModelCalls:
    """The model requests of one drive."""

    def __init__(self, drive: Drive) -> None:
        self.drive = drive
        self._clients: dict[str, ModelClient] = {}
        self._backoff = 0.0  # This many seconds must still pass before the next attempt.
        self._cause: Exception | None = None

    async def client_for(self, model: str) -> ModelClient:
        if model not in self._clients:
            drive = self.drive
            self._clients[model] = await drive.agent.client_for(drive.io, drive.state, model)
            drive.facts.client_secrets.update(getattr(self._clients[model], "secrets", ()))
        return self._clients[model]

    async def attempt(self) -> None:
        """Record the reply or the failure; or nothing, if a signal comes or the caller leaves."""
        if self._backoff and not await self._wait_out_backoff():
            return
        drive, tracer = self.drive, self.drive.tracer
        io, state, facts = drive.io, drive.state, drive.facts
        request = request_of(state)
        try:
            client = await self.client_for(request.model)
            with tracer.model(request) if tracer else UNTRACED as span:
                parts = io.stream(client, request) if self._wants_deltas() else None
                reply = await (self._stream(parts) if parts else io.generate(client, request))
                if reply is None and drive.must_leave:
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
        else:
            drive.journal.record(await resolve(io, replies.judge(state, facts, response)))

    def safe_cause(self) -> Exception | None:
        """The client's last exception, unless printing it would show a secret."""
        if self._cause is None or isinstance(self._cause, ModelError):
            return None
        printed = "".join(format_exception(self._cause))
        return self._cause if scrub(printed, self.drive.facts.secrets()) == printed else None

    def _wants_deltas(self) -> bool:
        consumer = self.drive.io.consumer
        if consumer is None or self.drive.state.request.summarising:
            return False
        return not self.drive.parent or consumer.wants_sub_agent_deltas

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

    async def _stream(self, parts: Parts) -> Any:
        """The whole reply, or `None` if the consumer left."""
        has_told = False
        try:
            while isinstance(part := await parts.next(), ModelDelta):
                has_told = True
                await self._tell(
                    f"model.{part.kind}.delta", text=clean_text(part.text), name=part.name
                )
                if self.drive.must_leave:
                    return None
            if part is None:
                raise ModelError("The stream ended before the reply did.", kind="connection")
            await parts.next()  # This lets the client finish, and keep its connection.
            return part
        except Exception:
            if has_told:
                await self._tell("model.deltas.discarded")
            raise
        finally:
            await parts.close()

    async def _tell(self, event_type: str, **details: Any) -> None:
        drive = self.drive
        details["step_index"] = drive.state.conversation.step_count
        unsaved = event(drive.state, drive.journal.clock(), event_type, details)
        await drive.audience.tell(unsaved, drive.facts.describe)
