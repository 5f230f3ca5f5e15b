"""Model clients. The HTTP ones are imported on first use."""

from turnwheel_clients.scripted import ScriptedClient

__all__ = ["ScriptedClient"]
