"""Model clients. The HTTP ones are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnwheel_clients.scripted import ScriptedClient

if TYPE_CHECKING:
    from turnwheel_clients.providers import (
        GatewayAgentClient,
        HttpClient,
        create_gateway_agent_client,
    )

__all__ = ["GatewayAgentClient", "HttpClient", "ScriptedClient", "create_gateway_agent_client"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.providers"), name)
    except AttributeError as error:  # Python would report only that the name does not exist.
        raise ImportError(f"{name} cannot be loaded: {error}") from error
