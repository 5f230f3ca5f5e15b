"""Helpers for testing agents and plugins. The contracts need pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnwheel.testing.client_contract import ClientContract
    from turnwheel.testing.replays import assert_replays
    from turnwheel.testing.store_contract import StoreContract

__all__ = ["ClientContract", "StoreContract", "assert_replays"]

_MODULES = {
    "ClientContract": "client_contract",
    "StoreContract": "store_contract",
    "assert_replays": "replays",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
