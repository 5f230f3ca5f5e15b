"""Notices edits to the code that this process has loaded."""

from __future__ import annotations

import os
import sys
from inspect import getattr_static


class Sources:
    """The agent's file, if it has one, and the file of each module, as they were at the start."""

    def __init__(self, target: str) -> None:
        # A plain getattr would make a lazy module load.
        found = [getattr_static(module, "__file__", None) for module in [*sys.modules.values()]]
        files = [os.path.abspath(file) for file in (target, *found) if isinstance(file, str)]
        self._times = {file: _changed_at(file) for file in files}

    def edited(self) -> str | None:
        """The name of a file that has changed since."""
        changed = (file for file, at in self._times.items() if _changed_at(file) != at)
        return next(map(os.path.basename, changed), None)


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
