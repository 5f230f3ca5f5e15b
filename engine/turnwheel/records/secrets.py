"""Keeps credentials out of error text."""

import gc
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from turnwheel.records.values import clean_text

_MIN_SECRET_LENGTH = 8  # Shorter strings would blank out ordinary words.
_MAX_SECRET_LENGTH = 16_384
_MAX_ERROR_CHARS = 20_000
_MAX_DEPTH, _MAX_MEMBERS, _MAX_VALUES = 5, 500, 5_000  # These bound the walk through `deps`.

_SECRET_VARIABLE = re.compile(r"KEYS?$|TOKEN$|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    r"key(?!word)|token|secret|pass(?!enger)|pwd|auth(?!ors?(\b|_))|credential|cookie|dsn",
    re.IGNORECASE,
)
_PLAIN_WORDS = r"(?:[^\W\d_][^\W\dA-Z_]{0,14}(?:[,.]? |\.?$))+"
_PATH = r"(~|\.\.?|[A-Za-z]:)?[/\\][A-Za-z][a-z._-]*[/\\][^?=@]*"
# A name is made of words and short numbers, such as feature/PROJ-1234. A token has no such parts.
_NAME_PART = r"([a-z]{1,15}|[A-Z]{1,8}|[a-z]{0,15}([A-Z][a-z]{2,15}){1,4})\d{0,4}|\d{0,8}"
_BETWEEN_NAME_PARTS = r"[-_./\\@ ]|^https?://|:(?=\d{2,5}(?:/|$))"
_LIKE_A_TOKEN = r"(?i)^([spr]k|gh.|glpat|xox.|tok|api)[-_]|^(bearer|basic) |^[\d -]+$"
_CREDENTIAL_WITHIN = re.compile(
    r"://[^\s/@:]*:(\S{1,2048})@|^(?:Bearer|Basic|Token) (\S+)|password=(\S+)"
)
_URL_CREDENTIALS = re.compile(r"://[^\s/@:]*(?::\S{0,512})?@")
_QUERY_STRING = re.compile(
    r"(?<=[^\s?])\?[\w%.\[\]-]+=[^\s'\"<>]*|(://[^\s?]{1,2048}+)\?[^\s'\"<>]+"
)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove URL credentials, query strings, `secrets` and the keys in the environment."""
    keys = {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    forms = {form for secret in keys.union(secrets) for form in _written_forms(secret)}
    # The first cut leaves a margin, so that the second cannot show half of a secret.
    text = _shortened(text, 4 * _MAX_ERROR_CHARS)
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "[redacted]")
    text = _QUERY_STRING.sub(r"\1", _URL_CREDENTIALS.sub("://", text))
    return clean_text(_shortened(text, _MAX_ERROR_CHARS))


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _written_forms(secret: str) -> Iterator[str]:
    """A secret as it may appear in an error: plain, quoted by Python or JSON, or in a URL."""
    within = [part for found in _CREDENTIAL_WITHIN.findall(secret) for part in found]
    for text in {secret.strip(), *within, *map(unquote, within)}:
        if len(text) >= _MIN_SECRET_LENGTH:
            data = text.encode(errors="surrogateescape" if text.isprintable() else "replace")
            yield from (text, repr(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1])
            yield from (quote(data), quote(data, safe=""), quote_plus(data))


def secrets_in(deps: object) -> Iterator[str]:
    """The text near the surface of `deps` that may be a secret. None of its code runs.

    Words, names and paths are passed over, unless what they are kept under suggests a secret.
    """
    bare = _as_text(deps)  # Text that stands alone has no name to tell, and is most often a key.
    waiting: deque[tuple[Any, bool, int]] = deque([(deps, bare is not None and "/" not in bare, 0)])
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        value, is_named_secret, depth = waiting.popleft()
        if (text := _as_text(value)) is not None:
            if is_named_secret or not _is_harmless(text):
                yield text
        elif issubclass(type(value), PurePath):
            continue
        elif depth < _MAX_DEPTH and len(waiting) < _MAX_VALUES:
            with suppress(RuntimeError):  # Another thread may be changing the container.
                for name, member in list(islice(_members(value), _MAX_MEMBERS)):
                    named = type(name) is str and bool(_SECRET_FIELD.search(name))
                    waiting.append((member, is_named_secret or named, depth + 1))


def _is_harmless(text: str) -> bool:
    if re.fullmatch(_PLAIN_WORDS, text) or re.fullmatch(_PATH, text):
        return True
    if re.search(_LIKE_A_TOKEN, text) or _SECRET_FIELD.search(text):
        return False
    return all(re.fullmatch(_NAME_PART, part) for part in re.split(_BETWEEN_NAME_PARTS, text))


def _as_text(value: Any) -> str | None:
    # `isinstance` would read `__class__`, which a lazy proxy computes.
    if issubclass(type(value), str):
        return str.__getitem__(value, slice(_MAX_SECRET_LENGTH))
    if type(value) is bytes or type(value) is bytearray:
        return bytes(value[:_MAX_SECRET_LENGTH]).decode(errors="replace")
    return None


def _members(value: Any) -> Iterator[tuple[object, object]]:
    """What a container or an object holds, by name, read through the interpreter's own slots."""
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType):
        return
    if issubclass(kind, dict):
        yield from dict.items(value)
    if kind is MappingProxyType:  # Its own methods would call those of the mapping that it wraps.
        yield from enumerate(gc.get_referents(value))
    for base in (list, tuple, set, frozenset, deque):
        if issubclass(kind, base):
            yield from enumerate(base.__iter__(value))
    for cls in type.__getattribute__(kind, "__mro__"):
        for name, slot in type.__getattribute__(cls, "__dict__").items():
            with suppress(AttributeError, TypeError):  # A slot may be empty, or another class's.
                is_builtin = type(slot) in (GetSetDescriptorType, MemberDescriptorType)
                if name == "__dict__" and is_builtin:
                    yield from dict.items(slot.__get__(value))
                elif type(slot) is MemberDescriptorType and not name.endswith("__"):
                    yield name, slot.__get__(value)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An exception's scrubbed text, even if its class cannot print itself."""
    try:
        text = repr(error) if isinstance(error, KeyError) else str(error)
    except Exception:
        text = ""
    return scrub(text or type(error).__name__, secrets)
