"""One request and its reply, as bytes in and out. The sync and async clients both drive this."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

import msgspec

from turnwheel import MAX_VALUE_BYTES, ModelDelta, ModelError, ModelRequest, ModelResponse
from turnwheel_clients.formats.output import Unwrapper
from turnwheel_clients.formats.wire import Assembler, Json, ReportedFailure, Wire, text_or_none
from turnwheel_clients.prices import Charge
from turnwheel_clients.transport.failures import read_failure

_MAX_ERROR_BYTES = 64 * 1024
# Each token of a stream comes in a few hundred bytes of framing, which is not kept.
_MAX_STREAM_BYTES = 8 * MAX_VALUE_BYTES
_HEARTBEATS = ("ping", "keepalive")
# What reading JSON of the wrong shape raises.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)
_BOM = b"\xef\xbb\xbf"


class Exchange:
    """Send `content`, call `begin`, `feed` the reply until it ends or is `done`, then `finish`."""

    def __init__(self, wire: Wire, request: ModelRequest, streamed: bool) -> None:
        try:
            output = self._output = wire.output(request)
            self._sent = wire.body(request, output, streamed)
            self.content = msgspec.json.encode(self._sent)
        except MALFORMED as error:
            message = f"the request cannot be sent as JSON: {error}"
            raise ModelError(message, kind="bad_request", retryable=False) from None
        self.extra_headers = wire.extra_headers(self._sent)
        self.status: int | None = None
        self.request_id: str | None = None
        self.done = self.is_worth_resending = False
        self.charges: Iterable[Charge] = ()
        self._wire, self._request = wire, request
        self._unwrapper = Unwrapper() if output.is_wrapped else None
        self._streamed, self._is_unlabelled = streamed or wire.always_streams, False
        self._assembler: Assembler | None = None
        self._chunks: list[bytes] = []
        self._received = self._kept = 0

    def begin(self, status: int, headers: Mapping[str, str], patience: float | None) -> None:
        """`patience` is how many seconds the server may spend sending only keep-alives."""
        self.status = self._status = status
        self.request_id = headers.get("x-request-id") or headers.get("request-id")
        self._headers, self._patience, self._progressed = headers, patience, monotonic()
        if status >= 300:
            return
        media = headers.get("content-type", "")
        self._is_unlabelled = self._streamed and not ("json" in media or "html" in media)
        if "event-stream" in media:
            self._expect_events()
        elif not self._is_unlabelled:
            _check_size(int(headers.get("content-length", 0)))

    def _expect_events(self) -> None:
        self._assembler, self._events = self._wire.assembler(), EventParser()
        self._is_unlabelled = False

    def feed(self, chunk: bytes) -> Iterator[ModelDelta]:
        self._received += len(chunk)
        if self._is_unlabelled and not chunk.isspace():
            # Some servers answer a request for a stream with one whole object.
            self._is_unlabelled = False
            if not chunk.lstrip().startswith(b"{"):
                self._expect_events()
        if self._assembler:
            _check_size(self._received, _MAX_STREAM_BYTES)
            yield from self._feed_events(self._assembler, chunk)
        else:
            self._chunks.append(chunk)
            if self._status >= 300 and self._received > _MAX_ERROR_BYTES:
                raise self._failure(_json_or_text(b"".join(self._chunks)))
            _check_size(self._received)
            if not chunk.isspace():
                self._progressed = monotonic()
        if self._patience and not self.done and monotonic() - self._progressed > self._patience:
            raise ModelError(f"only keep-alives for {self._patience:g} s", kind="timeout")

    def finish(self) -> tuple[list[ModelDelta], ModelResponse]:
        """Any deltas still owed, and the response."""
        owed = list(self._flush(self._assembler)) if self._assembler else []
        reply = self._assembler.reply() if self._assembler else self._plain_reply()
        if reply is None:
            raise _cut()
        try:
            response = self._wire.parse(reply, self._sent, self.request_id)
        except ReportedFailure as failure:
            self.request_id = self.request_id or text_or_none(reply.get("id"))
            raise self._failure(failure.body) from None
        response = self._output.unwrapped(response)
        if self._unwrapper:
            owed.append(ModelDelta("text", self._unwrapper.finish()))
        if self._streamed and not self._assembler:
            message = response.message
            owed += ModelDelta("reasoning", message.reasoning), ModelDelta("text", message.content)
        self.charges = self._wire.charges(reply, response)
        return [delta for delta in owed if delta.text], response

    def _feed_events(self, assembler: Assembler, chunk: bytes) -> Iterator[ModelDelta]:
        for name, data in self._events.feed(chunk):
            _check_size(len(data))
            if name not in _HEARTBEATS:
                yield from self._read_event(assembler, name, data)
            if assembler.done:
                self.done = True
                return
        _check_size(self._events.pending)

    def _read_event(self, assembler: Assembler, name: str, data: bytes) -> Iterator[ModelDelta]:
        if data.strip() == b"[DONE]":
            assembler.done = True
            return
        event = _json_or_text(data) if name == "error" else _decode(data)
        if name == "error" or event.get("error") or event.get("type") == "error":
            raise self._failure(event)
        kind = event.get("type") or name
        try:
            deltas = list(assembler.feed(kind, event))
        except ReportedFailure as failure:
            raise self._failure(failure.body) from None
        for delta in deltas:
            self._kept += len(delta.text.encode(errors="replace"))
            _check_size(self._kept)
            if self._unwrapper and delta.kind == "text":
                delta = ModelDelta("text", self._unwrapper.feed(delta.text))
            if delta.text:
                yield delta
        if kind not in _HEARTBEATS:
            # This comes after the yield, because a slow consumer is not a stall.
            self._progressed = monotonic()

    def _flush(self, assembler: Assembler) -> Iterator[ModelDelta]:
        """Read a last event that lacks its blank line."""
        if not self.done:
            try:
                yield from self._feed_events(assembler, b"\n\n\n")
            except json.JSONDecodeError:
                raise _cut() from None

    def _plain_reply(self) -> Json:
        reply = _json_or_text(b"".join(self._chunks))
        if self._status >= 300:
            raise self._failure(reply)
        if not isinstance(reply, dict):
            failure = self._failure(reply)
            if failure.kind == "server":
                raise ModelError(f"not a JSON object: {failure.message}", kind="bad_reply")
            raise failure
        if reply.get("error") or reply.get("object") == "error":
            self.request_id = self.request_id or text_or_none(reply.get("id"))
            raise self._failure(reply)
        return reply

    def _failure(self, body: Any) -> ModelError:
        failure = read_failure(self._status, self._headers, body)
        if failure.kind == "bad_request" and not self._kept:
            self.is_worth_resending = self._wire.recovers_from(failure, self._request, self._sent)
        return failure


def _cut() -> ModelError:
    return ModelError("the stream ended before the reply did", kind="connection")


def _check_size(size: int, limit: int = MAX_VALUE_BYTES) -> None:
    if size > limit:
        message = f"the reply is past the limit of {limit:,} bytes. Set max_tokens."
        raise ModelError(message, kind="reply_too_large", retryable=False)


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # A token can end inside a character, and only the lenient parser takes half of one.
        return json.loads(data.decode("utf-8-sig", errors="replace"))


def _json_or_text(data: bytes) -> Any:
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return data[:_MAX_ERROR_BYTES].decode(errors="replace")


class EventParser:
    """Splits bytes into server-sent events. `pending` is the size of the event being read."""

    def __init__(self) -> None:
        self.pending = 0
        self._line: list[bytes] = []
        self._name = b""
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytes]]:
        """The name and data of each event that this chunk completes."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        for line in chunk.splitlines(keepends=True):
            self.pending += len(line)
            self._line.append(line)
            if not line.endswith((b"\n", b"\r")):
                return
            line = b"".join(self._line).rstrip(b"\r\n").removeprefix(_BOM)
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                name, data = self._name, b"\n".join(self._data)
                self._name, self._data, self.pending = b"", [], 0
                if data:
                    yield name.decode(errors="replace"), data
