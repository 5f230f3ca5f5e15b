"""The default sources of time and of ids. `create_agent` takes others."""

import time
from collections.abc import Callable
from os import urandom

Clock = Callable[[], int]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def steady(clock: Clock) -> Clock:
    """A clock for one drive. It starts at the time of day, and does not jump when that is set."""
    if clock is not now_ms:
        return clock
    offset = time.time_ns() - time.monotonic_ns()
    return lambda: (offset + time.monotonic_ns()) // 1_000_000


def random_id() -> str:
    return urandom(12).hex()
