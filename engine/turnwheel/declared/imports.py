"""Imports what a user names, and gives each agent file the modules beside it.

A folder normally joins `sys.path`. If one of its modules has a name that already means another
file, the folder becomes a private package instead, and its modules' imports look there first.
"""

from __future__ import annotations

import builtins
import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import partial, reduce
from hashlib import sha256
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from turnwheel.errors import ConfigError
from turnwheel.records.secrets import describe

_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_OURS = str(Path(__file__).parents[1])
_PREFIX = "_agent_folder_"
_added_for_files: set[Path] = set()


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


def import_from(folder: Path) -> None:
    """The folder stays on the path, because tools and scripted models import more later."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


class Folder:
    """The folder of an agent file, as a place to import from."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._package = _PREFIX + sha256(bytes(self.path)).hexdigest()[:8]
        places = {name: _places(name) for name in _modules_in(self.path)}
        self._private: set[str] = set()
        if any(found and found != {self.path} for found in places.values()):
            # A module that the application has imported from here stays the same module.
            self._private = {n for n in places if n not in sys.modules or places[n] != {self.path}}
            self._make_package()
        elif str(self.path) not in sys.path:
            _added_for_files.add(self.path)
            import_from(self.path)

    def module_name(self, name: str) -> str:
        """The name under which to import what the agent file calls `name`."""
        top = name.partition(".")[0]
        if top in self._private:
            return f"{self._package}.{name}"
        others = _added_for_files - {self.path, Path.cwd()}
        if (places := _places(top)) and places <= others:
            raise ConfigError(f"The module {top!r} is beside another agent file, in {min(places)}.")
        return name

    def _make_package(self) -> None:
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        spec = ModuleSpec(self._package, None, is_package=True)
        spec.submodule_search_locations = [str(self.path)]
        package = sys.modules.setdefault(self._package, module_from_spec(spec))
        redirected = partial(_import, self._package, self._private)
        vars(package)["__builtins__"] = {**vars(builtins), "__import__": redirected}


def _modules_in(folder: Path) -> set[str]:
    names = {file.stem for file in folder.glob("*.py")}
    for name in {file.parent.name for file in folder.glob("*/*.py")} - names:
        # As in Python itself, a folder without `__init__.py` yields to a real module.
        spec = _spec(name)
        if (folder / name / "__init__.py").exists() or not (spec and spec.origin):
            names.add(name)
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _spec(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return find_spec(name) if name.isidentifier() else None


def _places(name: str) -> set[Path]:
    """The folders in which a plain import finds a top-level module."""
    spec = _spec(name)
    files = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return {Path(file).parent.resolve() if Path(file).parent.name else Path() for file in files}


def _import(
    package: str,
    private: set[str],
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    top = name.partition(".")[0]
    if level or top not in private:
        module = __import__(name, globals, locals, fromlist, level)
        return _importlib_for(package, private) if module is importlib else module
    module = __import__(f"{package}.{name}", globals, locals, fromlist)
    return module if fromlist else import_module(f"{package}.{top}")


def _importlib_for(folder: str, private: set[str]) -> ModuleType:
    """`import_module` does not go through `__import__`, so a private module gets its own."""

    def redirected(name: str, package: str | None = None) -> ModuleType:
        def place(name: str) -> str:
            return f"{folder}.{name}" if name.partition(".")[0] in private else name

        return import_module(place(name), package and place(package))

    module = ModuleType("importlib")
    vars(module).update(import_module=redirected, __getattr__=partial(getattr, importlib))
    return module


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[module.__name__.partition(".")[0]]
        vars(module)["__builtins__"] = vars(package)["__builtins__"]
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
