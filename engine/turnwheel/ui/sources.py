"""Notices edits to the code that this process has loaded."""

from __future__ import annotations

import os
import sys


class Sources:
    """The agent's file, if it has one, and the file of each module, as they were at the start."""

    def __init__(self, target: str) -> None:
        modules = [getattr(module, "__dict__", {}) for module in [*sys.modules.values()]]
        files = [target, *(module.get("__file__") for module in modules)]
        self._times = {os.path.abspath(file): _changed_at(file) for file in files if file}

    def edited(self) -> str | None:
        """The name of a file that has changed since."""
        changed = (file for file, at in self._times.items() if _changed_at(file) != at)
        return next(map(os.path.basename, changed), None)


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
