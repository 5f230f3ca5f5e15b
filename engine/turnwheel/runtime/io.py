"""The seam between the driver's one body of logic and the two ways of waiting.

Operations are coroutines that wait only through an `IO`. `BlockingIO` never suspends, except to
hand an event to a stream, so a sync caller runs them with no event loop.
"""

from __future__ import annotations

import queue
import threading
import time
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent import futures
from types import coroutine
from typing import Any, ClassVar, Protocol, TypeVar

from attrs import Factory, define

from turnwheel.errors import OutcomeUnknown
from turnwheel.kernel.plan import CallHook, Deciding
from turnwheel.records.model import ModelClient, ModelRequest, ModelResponse
from turnwheel.records.runs import AgentEvent
from turnwheel.records.store import Commit, Signal, Store
from turnwheel.runtime.process import in_thread, on_user_loop
from turnwheel.runtime.reading import on_store

T = TypeVar("T")
Operation = Coroutine[Any, Any, T]


@define(eq=False, repr=False)
class UserCall:
    """`returned` holds the value from the moment that there is one, so an interrupt cannot drop it.

    A function that outlasts `timeout` may run on in its thread, until `has_ended`. An async one
    is cancelled if `interrupt` is set.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: float | None = None
    interrupt: Interrupt | None = None
    returned: tuple[Any, ...] = ()
    has_ended: bool = False

    def begin(self) -> Any:
        """The function's value, or an awaitable of it."""
        try:
            value = self.function(*self.args)
        except StopIteration as error:  # Coroutines and futures cannot carry one.
            self.has_ended = True
            raise RuntimeError("StopIteration") from error
        except BaseException as error:
            self.has_ended = True
            if isinstance(error, BdbQuit):  # Quitting the debugger is like Ctrl-C.
                raise KeyboardInterrupt from error
            raise
        if isinstance(value, Awaitable):
            return self._finish(value)
        self.returned, self.has_ended = (value,), True
        return value

    async def _finish(self, awaitable: Awaitable[Any]) -> Any:
        try:
            self.returned = (await awaitable,)
        except BdbQuit as error:
            raise KeyboardInterrupt from error
        except SystemExit as error:
            raise exited(error) from error
        finally:
            self.has_ended = True
        return self.returned[0]

    def timed_out(self) -> OutcomeUnknown:
        return OutcomeUnknown(f"The call timed out after {self.timeout:g} seconds")


def exited(error: SystemExit) -> OutcomeUnknown:
    """On an event loop, the exit itself would stop the loop, and every other run on it."""
    return OutcomeUnknown(f"exit({error.code!r}) was called")


def was_cancelled() -> OutcomeUnknown:
    return OutcomeUnknown("Something that the call awaited was cancelled")


@define(eq=False, repr=False)
class Consumer:
    """Whoever iterates over a stream."""

    wants_sub_agent_deltas: bool = False
    has_left: bool = False
    backlog: list[AgentEvent] = Factory(list)  # These came while a sync stream could not yield.


@define(eq=False, repr=False)
class Interrupt:
    """Lets another thread end a wait. The wait sets `wake`."""

    is_set: bool = False
    wake: Callable[[], object] | None = None

    def set(self) -> None:
        self.is_set = True
        if wake := self.wake:
            wake()


class Bell(Protocol):
    """Wakes one waiter from any thread. A ring counts until `clear`."""

    def ring(self) -> None: ...

    def clear(self) -> None: ...

    async def wait(self, seconds: float) -> None: ...


class Group(Protocol[T]):
    """Operations that run side by side."""

    def spawn(self, operation: Operation[T]) -> None: ...

    async def next(self) -> T:
        """The result of whichever ends first."""

    async def abort(self) -> None:
        """Stop waiting, and cancel whatever can be cancelled."""


class Parts(Protocol):
    """A client's stream."""

    async def next(self) -> Any:
        """The next part, or `None` at the end."""

    async def close(self) -> None: ...


class IO(Protocol):
    """Every way in which an operation waits. `consumer` is set if the caller is a stream."""

    consumer: Consumer | None
    is_async: ClassVar[bool]

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]: ...

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Call something that may block."""

    async def offload_shielded(self, function: Callable[[], None]) -> None:
        """As `offload`, but see it through even if the caller is cancelled."""

    async def execute(self, call: UserCall) -> Any:
        """Call a tool or a hook, sync or async. Past its timeout, raise `OutcomeUnknown`."""

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse: ...

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        """The client's stream, if it has one."""

    async def interruptible(
        self, operation: Operation[T], interrupt: Interrupt, is_thread_safe: bool
    ) -> T | None:
        """The operation's result, or `None` if it is interrupted first."""

    async def sleep(self, seconds: float) -> None: ...

    def bell(self) -> Bell: ...

    def post(self, operation: Operation[None]) -> None:
        """Start a short operation from inside a tool, in whichever thread that runs."""

    async def publish(self, event: AgentEvent) -> None:
        """Hand an event to the consumer, and return when it asks for the next."""

    async def after_streams(self, run_id: str) -> None:
        """Wait until a stream of this run that its consumer dropped has let go."""

    def group(self) -> Group[Any]: ...


async def resolve(io: IO, deciding: Deciding[T]) -> T:
    """Call the hooks that a decision asks for, and return what it comes to."""
    try:
        hook = next(deciding)
        while True:
            resume: Callable[[Any], CallHook] = deciding.send
            try:
                outcome = await io.execute(UserCall(hook.function, hook.args))
            except Exception as error:
                resume, outcome = deciding.throw, error
            # This is outside the handler, so that later errors do not carry an unscrubbed one.
            hook = resume(outcome)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def finish(operation: Operation[T], on_event: Callable[[AgentEvent], object] | None = None) -> T:
    """Run an operation on a `BlockingIO` to its end."""
    try:
        while True:
            event = operation.send(None)
            if on_event:
                on_event(event)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def resolved(deciding: Deciding[T]) -> T:
    """`resolve`, in the calling thread."""
    return finish(resolve(BLOCKING, deciding))


@coroutine
def _suspend(event: AgentEvent) -> Generator[AgentEvent, None, None]:
    yield event


@define(eq=False, repr=False)
class BlockingIO:
    """Waits in the calling thread."""

    is_async: ClassVar[bool] = False
    consumer: Consumer | None = None

    async def append(self, store: Store, commit: Commit) -> Sequence[Signal]:
        return on_store(store.append, commit)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def offload_shielded(self, function: Callable[[], None]) -> None:
        function()

    async def execute(self, call: UserCall) -> Any:
        if call.timeout is None:
            value = call.begin()
            return value if call.has_ended else _wait(on_user_loop(value), call, None)
        deadline = time.monotonic() + call.timeout
        value = _wait(in_thread(call.begin), call, call.timeout)
        if call.has_ended:
            return value
        return _wait(on_user_loop(value), call, deadline - time.monotonic())

    async def generate(self, client: ModelClient, request: ModelRequest) -> ModelResponse:
        return UserCall(client.generate, (request,)).begin()  # type: ignore[no-any-return]

    def stream(self, client: Any, request: ModelRequest) -> Parts | None:
        return SyncParts(self, client.stream(request)) if hasattr(client, "stream") else None

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def interruptible(
        self, operation: Operation[T], interrupt: Interrupt, is_thread_safe: bool
    ) -> T | None:
        if not is_thread_safe:  # Then only the operation itself can give up.
            return await operation
        threads, nothing = _Threads(), futures.Future[None]()
        nothing.set_result(None)
        interrupt.wake = lambda: threads.arrivals.put(nothing)
        threads.spawn(operation)
        return await threads.next()  # type: ignore[no-any-return]

    def bell(self) -> Bell:
        return _ThreadBell()

    def post(self, operation: Operation[None]) -> None:
        finish(operation, self.consumer.backlog.append if self.consumer else None)

    async def publish(self, event: AgentEvent) -> None:
        await _suspend(event)

    async def after_streams(self, run_id: str) -> None:
        """A dropped generator is closed on the spot."""

    def group(self) -> Group[Any]:
        return _Threads()


BLOCKING = BlockingIO()


def _wait(future: futures.Future[T], call: UserCall, timeout: float | None) -> T:
    if call.interrupt:
        call.interrupt.wake = future.cancel
    try:
        future.exception(timeout)
    except TimeoutError:
        raise call.timed_out() from None
    except futures.CancelledError:
        raise was_cancelled() from None
    finally:
        future.cancel()
    return future.result()


class SyncParts:
    """A blocking stream, read through `io`."""

    def __init__(self, io: IO, parts: Any) -> None:
        self.io, self.parts = io, iter(parts)

    async def next(self) -> Any:
        return await self.io.offload(next, self.parts, None)

    async def close(self) -> None:
        # After a cancel, a thread may still be reading. It drops the generator when it returns.
        if hasattr(self.parts, "close") and not getattr(self.parts, "gi_running", False):
            await self.io.offload(self.parts.close)


class _ThreadBell:
    def __init__(self) -> None:
        self._rung = threading.Event()

    def ring(self) -> None:
        self._rung.set()

    def clear(self) -> None:
        self._rung.clear()

    async def wait(self, seconds: float) -> None:
        self._rung.wait(seconds)


class _Threads:
    def __init__(self) -> None:
        self.arrivals: queue.SimpleQueue[AgentEvent | futures.Future[Any]] = queue.SimpleQueue()

    def spawn(self, operation: Operation[Any]) -> None:
        try:
            in_thread(finish, operation, self.arrivals.put).add_done_callback(self.arrivals.put)
        except RuntimeError:
            operation.close()
            raise

    async def next(self) -> Any:
        while isinstance(arrival := self.arrivals.get(), AgentEvent):
            await _suspend(arrival)
        return arrival.result()

    async def abort(self) -> None:
        """A thread cannot be stopped. Its call stays on record as started."""
