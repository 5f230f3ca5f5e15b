"""Keeps credentials out of error text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from turnwheel.records.values import clean_text

_MIN_SECRET_LENGTH = 8  # shorter strings would blank out ordinary words
_MAX_ERROR_CHARS = 20_000
_SECRET_NAME = re.compile(r"KEYS?$|TOKEN$|SECRET|PASSWORD", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"://[^\s/@:]*(?::\S{0,512})?@")
_QUERY_STRING = re.compile(
    r"(?<=[^\s?])\?[\w%.\[\]-]+=[^\s'\"<>]*|(://[^\s?]{1,2048})\?[^\s'\"<>]+"
)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove URL credentials, query strings, `secrets` and the keys in the environment."""
    keys = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(keys.union(secrets), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "[redacted]")
    if len(text) > _MAX_ERROR_CHARS:
        half = _MAX_ERROR_CHARS // 2
        # Cut between words, so that no URL loses the part that marks it as one.
        text = f"{text[:half].rpartition(' ')[0]} [...] {text[-half:].partition(' ')[2]}"
    return clean_text(_QUERY_STRING.sub(r"\1", _URL_CREDENTIALS.sub("://", text)))


def strings_in(value: object, depth: int = 3) -> Iterator[str]:
    """The text held near the surface of `deps`, any of which may be a secret."""
    if isinstance(value, str):
        yield value
    elif depth:
        if isinstance(value, Mapping):
            parts: Iterable[object] = list(value.values())
        elif isinstance(value, list | tuple | set):
            parts = list(value)
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            parts = [getattr(value, name, None) for name in names if not name.startswith("__")]
        for part in parts:
            yield from strings_in(part, depth - 1)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An exception's scrubbed text, even if its class cannot print itself."""
    try:
        text = repr(error) if isinstance(error, KeyError) else str(error)
    except Exception:
        text = ""
    return scrub(text or type(error).__name__, secrets)
