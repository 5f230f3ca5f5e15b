"""Dates as people type them, for filters."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from turnwheel.errors import ConfigError

When = str | datetime | date | timedelta
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MAX_AGE_SECONDS = 1000 * 365 * 86400
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|d|w|(?:sec|second|min|minute|hr|hour|day|week)s?)(?: ago)?"
)
_CLOCK = re.compile(
    r"(.*?) ?(?:at )?(?<![\d:])(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]m)) ?([ap]m)?"
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WITH_YEAR = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y")
_MONTH_NAMES = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def age_seconds(text: str) -> float | None:
    """The length of an age such as `30d` or `2 hours ago`, or `None` if this is not one."""
    match = _AGE.fullmatch(text.strip().lower())
    return float(match[1]) * _SECONDS[match[2][0]] if match else None


def bound_ms(when: When, now_ms: int, *, end: bool = False) -> int:
    """The moment that `when` names. A day stands for its start, or with `end` for its end.

    A time with no zone is local.
    """
    if isinstance(when, str):
        when = _parse(when, datetime.fromtimestamp(now_ms / 1000).date())
    if isinstance(when, timedelta):
        return now_ms - round(when.total_seconds() * 1000)
    if not isinstance(when, date):
        raise ConfigError(f"A date is text, a date, a datetime or a timedelta, not {when!r}.")
    try:
        if not isinstance(when, datetime):
            when = datetime.combine(when + timedelta(days=end), time())
        return round(when.timestamp() * 1000)
    except (OverflowError, ValueError):
        raise ConfigError(f"{when} is too far from today.") from None


def _parse(typed: str, today: date) -> date | timedelta:
    text = " ".join(typed.lower().replace(",", " ").split())
    if (seconds := age_seconds(text)) is not None:
        return timedelta(seconds=min(seconds, _MAX_AGE_SECONDS))
    if day := _day(text, today):
        return day
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
    if (clock := _CLOCK.fullmatch(text)) and (day := _day(clock[1] or "today", today)):
        hour, minute, second = (int(part or 0) for part in clock.group(2, 3, 4))
        hour = hour % 12 + 12 * (clock[5] == "pm") if clock[5] else hour
        with suppress(ValueError):
            return datetime.combine(day, time(hour, minute, second))
    raise ConfigError(
        f"{typed!r} is not a date or an age. Write it like 2026-03-14, '14 March 9:30', "
        "yesterday, monday, 30d or '2 hours ago'."
    )


def _day(text: str, today: date) -> date | None:
    """A weekday, or a day with no year, is the latest one."""
    days_back = {"today": 0, "yesterday": 1}
    for number, name in enumerate(_WEEKDAYS):
        back = (today.weekday() - number) % 7
        days_back |= {name: back, name[:3]: back, f"last {name}": back or 7}
    if text in days_back:
        return today - timedelta(days_back[text])
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
    readings = _readings(text, (*_WITH_YEAR, *_MONTH_NAMES))
    if len(readings) > 1:
        raise ConfigError(f"{text!r} could be {min(readings)} or {max(readings)}. Write that one.")
    for year in (today.year, today.year - 1):
        readings |= {day for day in _readings(f"{text} {year}", _MONTH_NAMES) if day <= today}
    return max(readings, default=None)


def _readings(text: str, formats: tuple[str, ...]) -> set[date]:
    found = set()
    for format in formats:
        with suppress(ValueError):
            found.add(datetime.strptime(text, format).date())
    return found
