"""Helpers for testing agents and plugins. The contracts need pytest."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnwheel.definition.contexts import Deps, RuntimeContext
from turnwheel.records.model import ToolCall
from turnwheel.records.values import check_labels, to_json
from turnwheel.runtime.process import random_id

if TYPE_CHECKING:
    from turnwheel.testing.client_contract import ClientContract
    from turnwheel.testing.replays import ReplaySuite, assert_replays
    from turnwheel.testing.store_contract import StoreContract

__all__ = ["ClientContract", "ReplaySuite", "StoreContract", "assert_replays", "tool_context"]

_MODULES = {
    "ClientContract": "client_contract",
    "StoreContract": "store_contract",
    "ReplaySuite": "replays",
    "assert_replays": "replays",
}


def tool_context(
    *,
    context: Any = None,
    deps: Deps = None,  # type: ignore[assignment]
    labels: Mapping[str, str] | None = None,
) -> RuntimeContext[Deps]:
    """A context for a tool's unit test. Its `updates` are then what the tool has set."""
    call, stored = ToolCall("call_1", "tool", {}), to_json(context, "The context")
    checked = check_labels(labels or {})
    return RuntimeContext("run", "agent", 0, stored, call, random_id(), None, deps, checked)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_MODULES[name]}"
    if name.endswith("Contract") and module not in sys.modules:
        import pytest

        pytest.register_assert_rewrite(module)  # A failure then shows its values.
    return getattr(import_module(module), name)
