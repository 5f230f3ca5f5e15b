"""The default store: one SQLite file, shared safely by threads and processes."""

import re

from turnwheel import ConfigError, Store
from turnwheel_stores.sqlite.store import LOCK_TIMEOUT, SQLiteStore

__all__ = ["SQLiteStore", "open_store"]

_URL = re.compile(r"sqlite:///(?P<path>[^?]+)(\?timeout=(?P<timeout>[0-9]{1,6}(\.[0-9]+)?))?", re.I)


def open_store(url: str, *, create: bool = True) -> Store:
    """Open `sqlite:///relative.db` or `sqlite:////absolute.db`. The path is taken as written."""
    found = _URL.fullmatch(url)
    if not found or found["path"] == ":memory:":
        raise ConfigError(
            "A SQLite URL is 'sqlite:///relative.db' or 'sqlite:////absolute.db', optionally with"
            " '?timeout=SECONDS'. For a store in memory, use 'memory:'."
        )
    timeout = float(found["timeout"] or LOCK_TIMEOUT)
    return SQLiteStore(found["path"], create=create, timeout=timeout)
