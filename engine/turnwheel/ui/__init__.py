"""The inspector: web pages over a store's runs. It needs the `ui` extra."""

from turnwheel.ui.app import create_app, serve

__all__ = ["create_app", "serve"]
