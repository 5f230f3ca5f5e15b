"""Tells whether an exception leaves open that a request was sent and acted on.

Libraries share no base class for this, and none of them is imported here. So an exception is
judged by the names of its classes, its text and its HTTP status, along with all that it wraps.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from turnwheel.errors import AgentError, OutcomeUnknown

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
_GATEWAY_STATUSES = (502, 504, 524)  # A proxy gave up on a server that may still be at work.
_MAX_WRAPPED = 100


def is_unknown_outcome(error: BaseException, outside: BaseException | None = None) -> bool:
    """`outside` is an exception that was being handled before the call began."""
    if isinstance(error, OutcomeUnknown):
        return True
    if isinstance(error, BaseExceptionGroup):
        return any(is_unknown_outcome(each, outside) for each in error.exceptions)
    chain = list(_with_wrapped(error, outside))
    # The system's refusal of a connection wraps nothing, so what came before it is an earlier try.
    earlier = [each.__context__ for each in chain if _is_named(each, _REFUSED_BY_THE_SYSTEM)]
    tries = [list(_with_wrapped(each, outside)) for each in earlier if each and each is not outside]
    return any(map(_may_have_been_sent, [chain, *tries]))


def _may_have_been_sent(chain: list[BaseException]) -> bool:
    if any(_is_named(each, _AFTER_SENDING) or _came_from_gateway(each) for each in chain):
        return True
    if any(_is_named(each, _BEFORE_SENDING) for each in chain):
        return False
    return any(_is_named(each, _VAGUE) or _says_so(each) for each in chain)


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


def _says_so(error: BaseException) -> bool:
    with suppress(Exception):
        return bool(_VAGUE_TEXT.search(str(error)[:2000]))
    return False


def _came_from_gateway(error: BaseException) -> bool:
    with suppress(Exception):
        holders = (error, getattr(error, "response", None))
        names = ("status_code", "status", "http_status")
        return any(getattr(h, name, None) in _GATEWAY_STATUSES for h in holders for name in names)
    return False
