"""The Python types that JSON writes as one text or number."""

from __future__ import annotations

import ipaddress
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from turnwheel.schema.kinds import Scalar


def _integer(number: float) -> int:
    if number != int(number):
        raise ValueError
    return int(number)


def _decimal(value: Any) -> Decimal:
    if not (number := Decimal(str(value))).is_finite():
        raise ValueError
    return number


def _datetime(text: str) -> datetime:
    text, _, zone = text.partition("[")
    moment = datetime.fromisoformat(text.upper())
    if zone and not moment.tzinfo:
        return moment.replace(tzinfo=ZoneInfo(zone.removesuffix("]")))
    return moment.astimezone(ZoneInfo(zone.removesuffix("]"))) if zone else moment


def _time(text: str) -> time:
    if text[2:3] != ":":  # Python would read "19.30" as a fraction of a second past 19:00
        raise ValueError
    return time.fromisoformat(text.upper())


def _duration(text: str) -> timedelta:
    if weeks := re.fullmatch(r"P(\d+)W", text):
        return timedelta(weeks=int(weeks[1]))
    return msgspec.convert(text, timedelta)


def _text(format: str, make: Any, usual: str | None = None) -> Scalar:
    return Scalar({"type": "string", "format": format}, (str,), make, usual)


# A month and a year have no fixed length.
DURATION = {"type": "string", "format": "duration", "pattern": "^[^TYM]*(T.*)?$"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}
# A model writes money as a number, and NaN is no amount.
DECIMAL_TEXT = r"^-?\d+(\.\d+)?$"
_DECIMAL = {"type": ["number", "string"], "pattern": DECIMAL_TEXT}

_SCALARS: dict[Any, Scalar] = {
    type(None): Scalar({"type": "null"}, (type(None),), lambda value: None),
    bool: Scalar({"type": "boolean"}, (bool,), bool),
    int: Scalar({"type": "integer"}, (int, float), _integer),
    float: Scalar({"type": "number"}, (float, int), float),
    str: Scalar({"type": "string"}, (str,), str),
    Decimal: Scalar(_DECIMAL, (str, int, float), _decimal),
    bytes: Scalar(_BASE64, (str,), partial(msgspec.convert, type=bytes)),
    bytearray: Scalar(_BASE64, (str,), partial(msgspec.convert, type=bytearray)),
    datetime: _text("date-time", _datetime, r"\d{4}-\d\d-\d\d."),
    date: _text("date", date.fromisoformat, r"\d{4}-\d\d-"),
    time: _text("time", _time),
    timedelta: Scalar(DURATION, (str,), _duration),
    UUID: _text("uuid", UUID),
    re.Pattern: _text("regex", re.compile),
    ipaddress.IPv4Network: _text("ipv4network", ipaddress.IPv4Network),
    ipaddress.IPv6Network: _text("ipv6network", ipaddress.IPv6Network),
    ipaddress.IPv4Address: _text("ipv4", ipaddress.IPv4Address),
    ipaddress.IPv6Address: _text("ipv6", ipaddress.IPv6Address),
}


def scalar_of(cls: Any) -> Scalar | None:
    if isinstance(cls, type) and issubclass(cls, PurePath):
        return Scalar({"type": "string"}, (str,), cls)
    return _SCALARS.get(cls)
