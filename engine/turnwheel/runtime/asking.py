"""Makes the attempts at a run's model request."""

from __future__ import annotations

from random import random
from traceback import format_exception
from typing import Any

from attrs import define

from turnwheel.core import replies
from turnwheel.core.admission import admit
from turnwheel.core.changes import Retried
from turnwheel.core.events import event
from turnwheel.core.hooks import Hooks
from turnwheel.errors import ModelError
from turnwheel.records.model import ModelClient, ModelDelta
from turnwheel.records.secrets import scrub
from turnwheel.records.values import clean_text
from turnwheel.runtime.io import IO, Parts, on_store
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import UNTRACED, Audience
from turnwheel.runtime.setting import Setting

_POLL_SECONDS = 1.0


@define
class Asker:
    """`backoff` is the wait still owed before the next attempt, and `cause` the last exception."""

    io: IO
    setting: Setting
    journal: Journal
    hooks: Hooks
    audience: Audience
    backoff: float = 0.0
    cause: Exception | None = None

    async def client_for(self, model: str) -> ModelClient:
        client = await self.setting.client_for(self.io, model)
        self.hooks.client_secrets.update(getattr(client, "secrets", ()))
        return client

    async def attempt(self) -> None:
        """Record the reply or the failure; or nothing, if a signal comes or the consumer leaves."""
        if self.backoff and not await self._wait_out_backoff():
            return
        io, journal, hooks, tracer = self.io, self.journal, self.hooks, self.setting.tracer
        state = journal.state
        request = state.request()
        try:
            client = self.setting.client or await self.client_for(request.model)
            with tracer.model(request) if tracer else UNTRACED as span:
                parts = io.stream(client, request) if self.audience.streaming else None
                reply = await (self._stream(parts) if parts else io.generate(client, request))
                if reply is None and self.audience.left:
                    return
                response = admit(reply, state.call_ids, state.nonce)
                span.record(response)
        except Exception as error:
            failure = replies.after_failure(state, hooks, replies.as_data(hooks, error), random())
            self.cause, self.backoff = error, failure.delay if type(failure) is Retried else 0
            journal.record(failure)
            return
        if hooks.definition.human_review:
            journal.record(await io.offload(replies.judge, state, hooks, response))
        else:
            journal.record(replies.judge(state, hooks, response))

    def safe_cause(self) -> Exception | None:
        """The client's last exception, unless printing it would show a secret."""
        if self.cause is None or isinstance(self.cause, ModelError):
            return None
        printed = "".join(format_exception(self.cause))
        return self.cause if scrub(printed, self.hooks.secrets()) == printed else None

    async def _wait_out_backoff(self) -> bool:
        """False if a signal came meanwhile."""
        lease = self.journal.lease
        while self.backoff > 0:
            await self.io.sleep(min(self.backoff, _POLL_SECONDS))
            self.backoff = max(self.backoff - _POLL_SECONDS, 0)
            await self.io.offload(on_store, lease.renew)
            if lease.signals:
                return False
        return True

    async def _stream(self, parts: Parts) -> Any:
        """The whole reply, or `None` if the consumer left."""
        told = False
        try:
            while isinstance(part := await parts.next(), ModelDelta):
                told = True
                await self._tell(
                    f"model.{part.kind}.delta", text=clean_text(part.text), name=part.name
                )
                if self.audience.left:
                    return None
            if part is None:
                raise ModelError("The stream ended before the reply did.", kind="connection")
            await parts.next()  # lets the client finish, and keep its connection
            return part
        except Exception:
            if told:
                await self._tell("model.deltas.discarded")
            raise
        finally:
            await parts.close()

    async def _tell(self, event_type: str, **details: Any) -> None:
        state = self.journal.state
        details["step_index"] = state.step_count
        unsaved = event(state, self.setting.clock(), event_type, details)
        await self.audience.tell(self.io, unsaved, self.hooks.describe)
