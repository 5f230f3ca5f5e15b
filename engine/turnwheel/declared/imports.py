"""Imports what a user names, and says in one message why that failed."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import reduce
from importlib import import_module
from pathlib import Path
from traceback import extract_tb
from typing import Any

from turnwheel.declared.folders import Folder
from turnwheel.errors import ConfigError
from turnwheel.records.secrets import describe

_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_OURS = str(Path(__file__).parents[1])


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, if any is close."""
    close = get_close_matches(name.lower(), list(known), 1, 0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_named(path: str, folder: Folder | None, form: str = "it as MODULE:NAME") -> Any:
    """The object at `MODULE:NAME`, looked for in an agent file's `folder` first."""
    match = _PATH.fullmatch(path)
    if not match or match[1].endswith(".py"):
        raise ConfigError(f"Cannot import {path!r}. Name {form}, such as shop:support for shop.py.")
    name = folder.module_name(match[1]) if folder else match[1]
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Cannot import {match[1]!r}: {_cause(error)}") from error
    try:
        return reduce(getattr, match[2].split("."), module)
    except AttributeError:
        hint = nearest(match[2], dir(module))
        raise ConfigError(f"The module {match[1]!r} has no {match[2]!r}.{hint}") from None


def _cause(error: BaseException) -> str:
    frames = [
        frame
        for frame in extract_tb(error.__traceback__)
        if frame.name == "<module>" and not frame.filename.startswith(_OURS)
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {describe(error)}{where}"
