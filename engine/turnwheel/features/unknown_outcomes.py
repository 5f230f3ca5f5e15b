"""Calls that may have had their effect: how one is noticed, and what may follow.

Libraries share no base class for a request that was sent and got no answer, and none of them is
imported here. So an exception is judged by the names of its classes, its text and its HTTP status,
along with all that it wraps.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from attrs import define

from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import AgentError, NotRun, OutcomeUnknown, ToolFailed
from turnwheel.kernel.calls import MAX_TRIES, failure, interruption
from turnwheel.kernel.changes import CallFinished, CallHeld, Change, Described, call_details
from turnwheel.kernel.open_calls import OpenCall, Promise
from turnwheel.kernel.plan import Decision, Dispatch, Facts
from turnwheel.kernel.state import RunState
from turnwheel.runtime.io import UserCall
from turnwheel.runtime.process import PerProcess

# These happen only after a request has begun to go out.
_AFTER_SENDING = re.compile(
    r"OutcomeUnknown|(Read|Write|SocketRead)(Timeout|Error)|SocketTimeout|IncompleteRead"
    r"|Disconnected|Connection(Reset|Aborted|Closed|Lost|DoesNotExist)|BrokenPipe|BrokenResource"
    r"|RemoteProtocol|ChunkedEncoding|ClientPayload|ResponseStreaming|SSLEOF|TimeLimitExceeded"
    r"|BadStatusLine"
)
# These say that no connection was made, which explains away the vaguer signs below.
_BEFORE_SENDING = re.compile(
    r"Connect(Error|Timeout)|ConnectionTimeout|ConnectionRefused|ClientConnector|NewConnection"
    r"|EndpointConnection|NameResolution|gaierror|PoolTimeout|CertVerification"
)
_REFUSED_BY_THE_SYSTEM = re.compile(r"^(ConnectionRefusedError|gaierror)$")
_VAGUE = re.compile(
    r"Time[dD]?[Oo]ut|DeadlineExceeded|ConnectionError|AutoReconnect|CancelledError|^EOFError"
)
_VAGUE_TEXT = re.compile(
    r"timed out|deadline.exceeded|connection (was |is |has been )?(reset|closed|lost|aborted)"
    r"|(closed the|lost|terminating) connection|socket closed|unexpected eof|eof detected"
    r"|gateway time-?out|bad gateway|too many (502|504|524) error|error occurred \((502|504|524)\)",
    re.IGNORECASE,
)
# These report on data, a program or a test, and their text quotes it.
_ABOUT_DATA = re.compile(r"Integrity|Violation|^(Data|Programming|Assertion|Key)Error|Validation")
# Quoted text is data, unless it is the message in a service's own reply.
_QUOTED = re.compile(
    r"""((?:error|message|details?|reason)["']? ?[:=] ?["'][^"']*)"""
    r"""|(?<!\w)'[^']*'(?![\w:])|"[^"]*"(?!:)|`[^`]*`|=\([^)]*\)""",
    re.IGNORECASE,
)
_GATEWAY_STATUSES = (502, 504, 524)  # A proxy gave up on a server that may still be at work.
_REFUSALS = frozenset(range(400, 499)) - {408}
_GRPC = re.compile("RpcError")
_MAX_WRAPPED = 100


@define
class CallLost(Change):
    """A try ended with no known outcome, as when it timed out or its connection dropped."""

    trigger = "lose_call"
    ends_active_time = True

    call_id: str
    reason: str
    traceback: str | None = None

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].lose(self.reason)

    def event(self, state: RunState) -> Described:
        details = call_details(state, self.call_id, state.calls[self.call_id].name)
        return "tool.outcome_unknown", {**details, "reason": self.reason}

    def line(self) -> str:
        return f"{self.call_id}: {self.reason}"


@define
class ReconcileStarted(Change):
    """The tool's `reconcile` function is about to be asked what became of a call."""

    trigger = "reconcile_call"
    role = "decision"
    ends_active_time = True

    call_id: str

    def apply(self, state: RunState) -> None:
        state.calls[self.call_id].move("reconcile")


@define
class CallRuledOut(Change):
    """`reconcile` found that the call did not run, and cannot any more."""

    trigger = "rule_out_call"
    ends_active_time = True

    call_id: str

    def apply(self, state: RunState) -> None:
        call = state.calls[self.call_id]
        call.doubt = None
        call.move("rule_out")


def settle_doubt(call: OpenCall, tool: Tool) -> Decision | None:
    """What must come before another try of a call that may have run, if anything."""
    if _may_go_again(call, tool):
        return None
    if tool.reconcile and call.doubt and not call.doubt.is_inherited:
        return Decision(ReconcileStarted(call.id), Dispatch(call.id, tool, reconciles=True))
    return Decision(interruption(call))


# A try that runs on in its thread is kept alive by that thread, however its drive ended.
_tries: PerProcess[WeakKeyDictionary[UserCall, str]] = PerProcess(WeakKeyDictionary)
_tries_lock = PerProcess(threading.Lock)


def remember_try(key: str, call: UserCall) -> None:
    with _tries_lock():
        _tries()[call] = key


def has_unfinished_try(key: str) -> bool:
    """Whether any drive of this process began a try under `key` that has not ended."""
    with _tries_lock():
        return any(its_key == key and not call.has_ended for call, its_key in _tries().items())


def _may_go_again(call: OpenCall, tool: Tool) -> bool:
    """Whether a call that may have run can be dispatched without asking anyone."""
    if call.child:
        return isinstance(tool.execute, Delegate)
    if tool.read_only:
        return True
    # A fork has keys of its own, and after a cancel nobody wants the effect any more.
    is_unwanted = call.is_abandoned or (call.doubt is not None and call.doubt.is_inherited)
    is_promised = tool.idempotent and call.promise >= Promise.IDEMPOTENT
    return is_promised and not is_unwanted and call.tries < MAX_TRIES


def unreconciled(
    facts: Facts, call: OpenCall, error: Exception | None, is_still_running: bool
) -> CallRuledOut | CallHeld:
    """What follows when `reconcile` raised `error`, or returned `None`."""
    if error is None:
        return interruption(call, "Its reconcile could not tell")
    if not isinstance(error, NotRun):
        return interruption(call, f"Its reconcile failed: {facts.describe(error)}")
    if is_still_running:
        return interruption(call, "Its reconcile found no effect, but the try has not ended")
    if call.tries >= MAX_TRIES:
        return interruption(call, f"Its reconcile found no effect after {call.tries} tries")
    return CallRuledOut(call.id)


def raised(
    facts: Facts, tool: Tool, call: OpenCall, error: Exception, outside: BaseException | None
) -> CallFinished | CallLost:
    """`outside` is whatever the run's caller was handling, which says nothing about this call."""
    text = facts.describe(error)
    trace = facts.traceback(error)
    # An error on a second try, such as a refused connection, does not settle the first.
    # Whoever approves one accepts a repeat, unless they count on the key to prevent it.
    is_unsettled = call.is_in_doubt and (tool.idempotent or not call.approval)
    if not tool.read_only and (
        is_unsettled or is_unknown_outcome(error, outside, call.arguments.shown)
    ):
        return CallLost(call.id, text.rstrip("."), trace)
    return CallFinished(failure(call, text), traceback=trace)


def is_unknown_outcome(error: BaseException, outside: BaseException | None, input: Any) -> bool:
    """`outside` is an exception that was being handled before the call with `input` began."""
    if isinstance(error, OutcomeUnknown | ToolFailed):
        return isinstance(error, OutcomeUnknown)
    if isinstance(error, BaseExceptionGroup):
        return any(is_unknown_outcome(each, outside, input) for each in error.exceptions)
    chain = list(_with_wrapped(error, outside))
    # The system's refusal of a connection wraps nothing, so what came before it is an earlier try.
    earlier = [each.__context__ for each in chain if _is_named(each, _REFUSED_BY_THE_SYSTEM)]
    tries = [list(_with_wrapped(each, outside)) for each in earlier if each and each is not outside]
    return any(_may_have_been_sent(each, input) for each in [chain, *tries])


def _may_have_been_sent(chain: list[BaseException], input: Any) -> bool:
    if any(_is_named(each, _AFTER_SENDING) or _status(each) in _GATEWAY_STATUSES for each in chain):
        return True
    if any(_is_named(each, _BEFORE_SENDING) for each in chain):
        return False
    return any(_is_named(each, _VAGUE) or _says_so(each, chain, input) for each in chain)


def _with_wrapped(error: BaseException, outside: BaseException | None) -> Iterator[BaseException]:
    found = [error]
    for each in found:
        yield each
        # Libraries hide a timeout with `from None`, but Turnwheel's own errors mean what they say.
        is_explained = isinstance(each, AgentError) and each.__suppress_context__
        inner = [each.__cause__, None if is_explained else each.__context__, *each.args]
        inner += [
            *vars(each).values(),
            *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
        ]
        for wrapped in inner:
            if not isinstance(wrapped, BaseException) or wrapped is outside:
                continue
            if len(found) < _MAX_WRAPPED and not any(wrapped is known for known in found):
                found.append(wrapped)


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(cls.__name__) for cls in type(error).__mro__)


def _says_so(error: BaseException, chain: list[BaseException], input: Any) -> bool:
    """Whether the error's own words tell of a lost reply. What it quotes does not count."""
    if _is_named(error, _ABOUT_DATA) or _status(error) in _REFUSALS:
        return False
    with suppress(Exception):
        has_code = len(error.args) == 2 and type(error.args[0]) is int  # Drivers put it first.
        text = str(error.args[1] if has_code else error)[:2000]
        # Later lines are a log, a statement or a test's output. Only gRPC has its status there.
        if not _is_named(error, _GRPC):
            text = text.strip().partition("\n")[0]
        wrapped = (str(each).partition("\n")[0] for each in chain if _is_named(each, _ABOUT_DATA))
        for data in (*wrapped, *_texts_in(input)):
            if _VAGUE_TEXT.search(data) and not _VAGUE_TEXT.fullmatch(data):
                text = text.replace(data, "")
        return bool(_VAGUE_TEXT.search(_QUOTED.sub(r"\1", text)))
    return False


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _status(error: BaseException) -> int | None:
    with suppress(Exception):
        for holder in (error, getattr(error, "response", None)):
            for name in ("status_code", "status", "http_status"):
                if isinstance(status := getattr(holder, name, None), int) and status >= 400:
                    return status
    return None
