"""Finds stores and model clients by entry point."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from turnwheel.errors import ConfigError
from turnwheel.records.model import ModelClient, split_model
from turnwheel.records.store import Store

STORES, CLIENTS = "turnwheel.stores", "turnwheel.clients"
DEFAULT_FOLDER = Path(".turnwheel")
_SCHEME = re.compile(r"([A-Za-z][\w.-]*)[\w.+-]*:")


def installed(group: str) -> dict[str, str]:
    """The plugins of an entry-point group: each name with the object that it loads."""
    from importlib.metadata import entry_points

    return dict(sorted((entry.name, entry.value) for entry in entry_points(group=group)))


@cache
def _load(group: str, name: str) -> Callable[..., Any]:
    from pkgutil import resolve_name

    plugins = installed(group)
    if name not in plugins:
        raise ConfigError(
            f"No plugin is named {name!r}. Install a package that adds it to the entry-point "
            f"group {group}, or use one of: {', '.join(plugins)}."
        )
    try:
        return resolve_name(plugins[name])  # type: ignore[no-any-return]
    except ImportError as error:
        raise ConfigError(f"The plugin {name!r} cannot be loaded: {error}") from error


def open_store(store: str | Store | None = None, *, create: bool = True) -> Store:
    """Open a store by URL: by default `$TURNWHEEL_STORE`, else SQLite in `.turnwheel/runs.db`.

    With `create=False`, a store that does not exist is an error. A store is returned as it is.
    """
    if store is None:
        return default_store(create)()
    if not isinstance(store, str | os.PathLike):
        if not (hasattr(store, "append") and hasattr(store, "read")):
            raise ConfigError(
                f"A store is a URL or a Store, such as runs.store; not {type(store)}."
            )
        return store
    scheme = _SCHEME.match(str(store))
    if not scheme:
        raise ConfigError(
            "A store's URL starts with a plugin's name, as in sqlite:///runs.db. "
            f"Installed: {', '.join(installed(STORES))}."
        )
    return _load(STORES, scheme[1])(str(store), create=create)  # type: ignore[no-any-return]


def default_store(create: bool = True) -> Callable[[], Store]:
    """A function that opens the default store, as the environment and the folder now give it."""
    url, folder = os.environ.get("TURNWHEEL_STORE"), DEFAULT_FOLDER.absolute()
    return lambda: open_store(url or _folder_url(folder, create), create=create)


def make_private_folder(folder: Path) -> None:
    """Only its owner can read it, and git passes over it."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if not (folder / ".gitignore").exists():
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigError(f"Cannot make the default store: {error}. Pass a store.") from error


def _folder_url(folder: Path, create: bool) -> str:
    if create:
        make_private_folder(folder)
    return f"sqlite:///{os.path.relpath(folder)}/runs.db"


def open_client(model: str) -> ModelClient:
    """The client of the plugin that `model` names."""
    plugin, name = split_model(model)
    return _load(CLIENTS, plugin)(name)  # type: ignore[no-any-return]
