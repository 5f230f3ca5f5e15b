"""Moments and lengths of time, as users give them."""

from datetime import datetime, timedelta
from typing import Any

from attrs import field, frozen

from turnwheel.errors import ConfigError

Duration = float | timedelta
Moment = datetime | Duration
_MAX_SECONDS = 1000 * 365 * 86_400


def _seconds(duration: object) -> float | None:
    """A length of time in seconds, or `None` if this is not one."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        return None
    return float(duration) if abs(duration) < _MAX_SECONDS else None


def optional_seconds(duration: Duration | None) -> float | None:
    seconds = _seconds(duration)
    if duration is not None and (seconds is None or seconds <= 0):
        raise ConfigError(f"expires_after takes seconds above 0 or a timedelta, not {duration!r}.")
    return seconds


def check_moment(moment: Moment) -> Moment:
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise ConfigError(f"{moment!r} has no time zone. Give it one, such as tzinfo=UTC.")
    elif _seconds(moment) is None:
        raise ConfigError(
            f"A time is an aware datetime, a timedelta or seconds from now, not {moment!r}."
        )
    return moment


def unix_ms(moment: Moment, now_ms: int) -> int:
    """A moment in Unix milliseconds, from now up to a thousand years on."""
    if isinstance(moment, datetime):
        return min(max(round(moment.timestamp() * 1000), now_ms), now_ms + _MAX_SECONDS * 1000)
    return now_ms + max(round((_seconds(moment) or 0) * 1000), 0)


@frozen
class Sleep:
    """Returned by a tool, to pause the run with no worker. The model then gets `output`.

    `until` is an aware `datetime`, a `timedelta` or seconds from now.
    """

    until: Moment = field(converter=check_moment)
    output: Any = None
