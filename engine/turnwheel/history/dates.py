"""Dates as people type them, for filters."""

from __future__ import annotations

import re
from calendar import monthrange
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from turnwheel.errors import ConfigError

When = str | datetime | date | timedelta
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MAX_AGE_SECONDS = 1000 * 365 * 86400
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|d|w|(?:sec|second|min|minute|hr|hour|day|wk|week)s?)(?: ago)?"
)
_LONG_AGE = re.compile(r"(\d{1,3}) ?(mo|months?|y|yrs?|years?)(?: ago)?")
_CLOCK = re.compile(
    r"(.*?) ?(?:at )?(?<![\d:])(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]m)) ?([ap]m)?"
)
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WITH_YEAR = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y")
_MONTH_NAMES = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def age_seconds(text: str) -> float | None:
    """The length of an age such as `30d` or `2 hours ago`, or `None` if this is not one."""
    if re.fullmatch(r"\s*[\d.]+ ?M( ago)?\s*", text):
        raise ConfigError(f"{text!r} could be minutes or months. Write it like 6min or 180d.")
    match = _AGE.fullmatch(text.strip().lower())
    return float(match[1]) * _SECONDS[match[2][0]] if match else None


def bound_ms(when: When, now_ms: int, *, end: bool = False) -> int:
    """The moment that `when` names. A time with no zone is local.

    A day, a week, a month or a year stands for its start, or with `end` for its end.
    """
    if isinstance(when, str):
        when = _parse(when, datetime.fromtimestamp(now_ms / 1000), end)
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


def _parse(typed: str, now: datetime, end: bool) -> date | timedelta:
    text, today = " ".join(typed.lower().replace(",", " ").split()), now.date()
    if text == "now":
        return timedelta()
    if period := _period(text, today):
        return period[end]
    for number, word in enumerate(_NUMBERS, 1):
        text = re.sub(rf"\b{word}\b", str(number), text)
    text = re.sub(r"\bnoon\b", "12:00", text)
    age = re.sub(r"^an? |^(the )?(last|past) (?=\D)", "1 ", text)
    age = re.sub(r"^(the )?(last|past) ", "", age)
    if (seconds := age_seconds(typed) or age_seconds(age)) is not None:
        return timedelta(seconds=min(seconds, _MAX_AGE_SECONDS))
    if long := _LONG_AGE.fullmatch(age):
        first, last = _month(today, int(long[1]) * (12 if long[2][0] == "y" else 1))
        return datetime.combine(first.replace(day=min(today.day, last.day)), now.time())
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
        "yesterday, monday, 'last week', 30d or '2 hours ago'."
    )


def _period(text: str, today: date) -> tuple[date, date] | None:
    """The first and last day of a week, a month or a year. A month with no year is the latest."""
    if named := re.fullmatch(r"(this|last) (week|month|year)", text):
        back = int(named[1] == "last")
        monday, year = today - timedelta(today.weekday() + 7 * back), today.year - back
        return {
            "week": (monday, monday + timedelta(6)),
            "month": _month(today, back),
            "year": (date(year, 1, 1), date(year, 12, 31)),
        }[named[2]]
    for first in _readings(text, ("%Y-%m", "%b %Y", "%B %Y")):
        return _month(first, 0)
    for first in _readings(text, ("%b", "%B")):
        return _month(today, (today.month - first.month) % 12)
    return None


def _month(day: date, back: int) -> tuple[date, date]:
    """The first and last day of the month that is `back` months before that of `day`."""
    year, index = divmod(day.year * 12 + day.month - 1 - back, 12)
    first = date(year, index + 1, 1)
    return first, first.replace(day=monthrange(year, first.month)[1])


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
