"""A chat backend for the AI SDK and AG-UI. It needs the `web` extra."""

from turnwheel.web.app import create_chat_app
from turnwheel.web.chats import Caller, chat_run_id

__all__ = ["Caller", "chat_run_id", "create_chat_app"]
