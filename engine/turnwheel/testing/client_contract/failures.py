"""What a client must do when its provider fails, or its caller leaves."""

from __future__ import annotations

import asyncio
from threading import Event
from typing import ClassVar

import pytest

from turnwheel.errors import ModelError
from turnwheel.testing.client_contract.stand_in import ANSWER, Ask, StandIn, method_of


class FailureChecks(StandIn):
    hang_up_seconds: ClassVar[float] = 5

    @pytest.mark.parametrize(
        ("status", "kind", "retryable"),
        [
            (503, "server", True),
            (429, "rate_limit", True),
            (401, "auth", False),
            (400, "bad_request", False),
        ],
    )
    def test_raises_model_error_without_secrets(
        self, ask: Ask, status: int, kind: str, retryable: bool
    ) -> None:
        secrets = list(getattr(self.make_client(ANSWER), "secrets", ()))
        message, wait = " ".join(["provider-message", *secrets]), 7 if status == 429 else None
        failure = ModelError(
            message, kind=kind, status=status, retryable=retryable, retry_after=wait
        )
        client = self.make_client(failure)
        with pytest.raises(ModelError, match="provider-message") as caught:
            ask(client, self.question())
        error = caught.value
        assert (error.status, error.kind, error.retryable) == (status, kind, retryable)
        assert error.retry_after == wait
        assert not any(secret in f"{error} {client!r}" for secret in secrets)
        assert self.sent().count("first-question") == 1, "the engine does the retrying"

    @pytest.mark.parametrize("fault", ["connection", "timeout", "bad_reply", "cut"])
    def test_raises_model_error_when_no_reply_comes(self, ask: Ask, fault: str) -> None:
        client = self.make_client(ModelError("no reply", kind=fault))
        with pytest.raises(ModelError) as caught:
            ask(client, self.question())
        assert caught.value.retryable
        kinds = ("connection", "bad_reply") if fault in ("bad_reply", "cut") else (fault,)
        assert caught.value.kind in kinds
        assert self.sent().count("first-question") <= 1, "the engine does the retrying"

    def test_hangs_up_when_its_stream_is_closed(self) -> None:
        method_of(self.make_client(ANSWER), "stream")
        client = self.make_stalling_client(hung_up := Event())
        pieces = method_of(client, "stream")(self.question())
        next(pieces)
        pieces.close()
        assert hung_up.wait(self.hang_up_seconds)

    @pytest.mark.parametrize("how", ["closed", "cancelled"])
    def test_hangs_up_when_its_async_stream_is_left(self, how: str) -> None:
        method_of(self.make_client(ANSWER), "astream")
        client = self.make_stalling_client(hung_up := Event())

        async def leave() -> bool:
            pieces = method_of(client, "astream")(self.question())
            await anext(pieces)
            if how == "closed":
                await pieces.aclose()
            else:
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.02):
                        async for _ in pieces:
                            pass
            return await asyncio.to_thread(hung_up.wait, self.hang_up_seconds)

        assert asyncio.run(leave())
