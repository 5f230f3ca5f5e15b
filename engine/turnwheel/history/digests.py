"""What a run was asked and what it did, read in one quick pass over its snapshots.

A digest holds only the run's own work. A sub-agent's is in that run's digest, and the history
that a fork inherited is in its origin's, so digests can be added up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from attrs import Factory, define

from turnwheel.errors import StoreError
from turnwheel.kernel.codec import converter, parse
from turnwheel.kernel.state import Stop
from turnwheel.records.store import RunSummary

RERUN_OF = "rerun_of"  # This label of a rerun holds the id of the run that it plays again.
Outcome = Literal["open", "ok", "error", "invalid", "unknown", "rejected", "expired", "not_run"]
ERRORS = frozenset({"error", "invalid", "unknown"})
_FOR_A_PERSON = ("approval", "interrupted")
Snapshot = dict[str, Any]


@define
class CallDigest:
    """A tool call. `took_ms` is `None` unless the tool ran and came back.

    `outcome` is `ok`, `error` (the tool raised), `invalid` (no such tool, or bad arguments),
    `unknown`, `rejected` (by a person), `expired`, `not_run` (its turn was cut short) or `open`.
    """

    id: str
    name: str
    input: Any
    step: int
    outcome: Outcome = "open"
    result: str | None = None
    took_ms: int | None = None
    waited_ms: int = 0


@define
class RequestDigest:
    """An attempt at a model request. `usage` has the fields of a `UsageSummary` that are set."""

    model: str
    step: int
    took_ms: int
    usage: dict[str, Any]
    error: str | None = None
    is_compaction: bool = False


@define
class Digest:
    """`request` is the run's first message. `waited_ms` adds up its ended waits for people."""

    run: RunSummary
    request: str = ""
    stop_reason: str | None = None
    version: str | None = None
    waited_ms: int = 0
    calls: list[CallDigest] = Factory(list)
    requests: list[RequestDigest] = Factory(list)

    @property
    def is_fork(self) -> bool:
        return self.run.forked_from is not None

    @property
    def tool_errors(self) -> list[str]:
        """The tool of each call that failed. A person's rejection is no failure."""
        return [call.name for call in self.calls if call.outcome in ERRORS]

    @property
    def rejections(self) -> list[str]:
        """The tool of each call that a person rejected."""
        return [call.name for call in self.calls if call.outcome == "rejected"]


def digest_of(run: RunSummary, snapshots: Sequence[bytes]) -> Digest:
    reader = _Reader(Digest(run))
    for seq, snapshot in enumerate(snapshots):
        data = parse(run.id, seq, snapshot)
        try:
            reader.take(data)
        except (KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"Snapshot {seq} of run {run.id!r} is damaged: {error!r}.") from None
    return reader.digest


@define
class _Reader:
    """Works on plain JSON, because folding a run through the core takes several times as long."""

    digest: Digest
    model: str = ""
    asking: str = ""  # This is the model of the request under way, which may be a summary's.
    step: int = 0
    asked_at: int = 0
    waiting_since: int | None = None
    in_review: bool = False
    open_calls: dict[str, CallDigest] = Factory(dict)
    started_at: dict[str, int] = Factory(dict)
    held_at: dict[str, int] = Factory(dict)  # These calls wait for a person.

    def take(self, data: Snapshot) -> None:
        if read := _READERS.get(data["trigger"]):
            read(self, data)
        status = data["status"]
        if status != "failed":
            self.digest.stop_reason = None
        is_waiting = status == "paused" and (self.in_review or self.held_at)
        if is_waiting and self.waiting_since is None:
            self.waiting_since = data["at"]
        elif not is_waiting and self.waiting_since is not None:
            self.digest.waited_ms += data["at"] - self.waiting_since
            self.waiting_since = None

    def create(self, data: Snapshot) -> None:
        self.digest.request = data["message"].get("content", "")

    def drive(self, data: Snapshot) -> None:
        self.digest.version, self.asked_at = data.get("version"), data["at"]

    def request(self, data: Snapshot) -> None:
        self.asking = self.model = data.get("model", self.model)
        self.asked_at = data["at"]

    def request_summary(self, data: Snapshot) -> None:
        self.asking, self.asked_at = data.get("model", self.model), data["at"]

    def attempt(self, data: Snapshot) -> None:
        error = data["error"]["kind"] if "error" in data else None
        usage, took_ms = data.get("response", data).get("usage", {}), data["at"] - self.asked_at
        is_compaction = data["trigger"] == "compact"
        self.digest.requests.append(
            RequestDigest(self.asking, self.step, max(took_ms, 0), usage, error, is_compaction)
        )
        self.digest.stop_reason = error
        self.asked_at = data["at"] + round(data.get("delay", 0) * 1000)

    def reply(self, data: Snapshot) -> None:
        self.attempt(data)
        self.in_review = "review" in data
        for asked in () if "error" in data else data["response"]["message"].get("tool_calls", ()):
            call = CallDigest(asked["id"], asked["name"], asked["input"], self.step)
            self.open_calls[call.id] = call
            self.digest.calls.append(call)
        self.step += 1

    def start_call(self, data: Snapshot) -> None:
        self.started_at[data["call_id"]] = data["at"]

    def lose_call(self, data: Snapshot) -> None:
        self.open_calls[data["call_id"]].outcome = "unknown"

    def hold_call(self, data: Snapshot) -> None:
        call_id, kind = data["pending"]["call"]["id"], data["pending"]["kind"]
        if kind == "interrupted":
            self.open_calls[call_id].outcome = "unknown"
        if kind in _FOR_A_PERSON:
            self.held_at[call_id] = data["at"]

    def report_child(self, data: Snapshot) -> None:
        for question in data.get("pending", ()):
            if question["kind"] in _FOR_A_PERSON:
                self.held_at.setdefault(question["call"]["id"], data["at"])

    def finish_call(self, data: Snapshot) -> None:
        call = self._close(data["result"], data["at"], "error")
        if call and call.id in self.started_at:
            call.took_ms = data["at"] - self.started_at.pop(call.id)

    def refuse_call(self, data: Snapshot) -> None:
        self._close(data["result"], data["at"], "invalid")

    def answer(self, data: Snapshot) -> None:
        rejected = {decision["tool_call_id"] for decision in data.get("rejections", ())}
        for decision in data.get("approvals", ()):
            self._end_wait(decision["tool_call_id"], data["at"])
        for id in (*data.get("settled", ()), *data.get("ended", ())):
            self._end_wait(id, data["at"])
        unanswered: Outcome = "expired" if data["trigger"] == "wake" else "not_run"
        for result in data.get("results", ()):
            is_rejected = result["tool_call_id"] in rejected
            self._close(result, data["at"], "rejected" if is_rejected else unanswered)
        self.in_review = False

    def stop(self, data: Snapshot) -> None:
        self.answer(data)
        self.held_at.clear()
        self.digest.stop_reason = converter.structure(data["stop"], Stop).reason

    def fork(self, data: Snapshot) -> None:
        for result in data.get("results", ()):
            self.open_calls.pop(result["tool_call_id"], None)
        digest = self.digest
        digest.calls, digest.requests, digest.waited_ms = [*self.open_calls.values()], [], 0
        for call in digest.calls:
            call.waited_ms = 0
        self.waiting_since = None
        self.held_at.clear()

    def _end_wait(self, call_id: str, at_ms: int) -> None:
        since = self.held_at.pop(call_id, None)
        if since is not None and call_id in self.open_calls:
            self.open_calls[call_id].waited_ms += at_ms - since

    def _close(self, result: Snapshot, at_ms: int, if_error: Outcome) -> CallDigest | None:
        if self.held_at:
            self._end_wait(result["tool_call_id"], at_ms)
        if call := self.open_calls.pop(result["tool_call_id"], None):
            call.outcome = if_error if result.get("is_error") else "ok"
            call.result = result.get("content", "")
        return call


_READERS: dict[str, Callable[[_Reader, Snapshot], None]] = {
    "create": _Reader.create,
    "drive": _Reader.drive,
    "request": _Reader.request,
    "request_summary": _Reader.request_summary,
    **dict.fromkeys(("retry", "fall_back", "give_up", "overflow", "compact"), _Reader.attempt),
    "reply": _Reader.reply,
    "start_call": _Reader.start_call,
    "lose_call": _Reader.lose_call,
    "hold_call": _Reader.hold_call,
    "report_child": _Reader.report_child,
    **dict.fromkeys(("finish_call", "sleep_call"), _Reader.finish_call),
    "refuse_call": _Reader.refuse_call,
    **dict.fromkeys(("answer", "wake", "follow_up"), _Reader.answer),
    "stop": _Reader.stop,
    "fork": _Reader.fork,
}
