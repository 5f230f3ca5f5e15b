"""One call of a tool, a hook or a client."""

from __future__ import annotations

from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from typing import Any

from attrs import define

from turnwheel.errors import OutcomeUnknown


@define
class UserCall:
    """`returned` holds the value from the moment that there is one, so an interrupt cannot drop it.

    A function that outlasts `timeout` may run on in its thread, until `has_ended`.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: float | None = None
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
        if hasattr(type(value), "__await__"):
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
