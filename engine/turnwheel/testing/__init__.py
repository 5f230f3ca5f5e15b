"""Helpers for testing agents and plugins. The contracts need pytest."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnwheel.testing.client_contract import ClientContract
    from turnwheel.testing.replays import ReplaySuite, assert_replays
    from turnwheel.testing.store_contract import StoreContract

__all__ = ["ClientContract", "ReplaySuite", "StoreContract", "assert_replays"]

_MODULES = {
    "ClientContract": "client_contract",
    "StoreContract": "store_contract",
    "ReplaySuite": "replays",
    "assert_replays": "replays",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_MODULES[name]}"
    if name.endswith("Contract") and module not in sys.modules:
        import pytest

        pytest.register_assert_rewrite(module)  # A failure then shows its values.
    return getattr(import_module(module), name)
