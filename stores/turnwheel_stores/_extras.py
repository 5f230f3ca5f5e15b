"""Turns a missing optional dependency into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from turnwheel import ConfigError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"This store needs the {extra!r} extra: pip install 'turnwheel[{extra}]' ({error})"
        ) from error
