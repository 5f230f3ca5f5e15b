"""The built-in `shape_messages` hook."""

from collections.abc import Callable

from turnwheel.definition.contexts import RunView
from turnwheel.errors import ConfigError
from turnwheel.records.model import Message


def window(messages: int) -> Callable[[RunView], list[Message]]:
    """Show the model the first message and the latest `messages`.

    A call is never parted from its results: the window opens further to hold their whole turn.
    """
    if messages < 1:
        raise ConfigError(f"A window holds at least 1 message, not {messages}.")

    def shape(run: RunView) -> list[Message]:
        start = max(len(run.messages) - messages, 1)
        while 1 < start < len(run.messages) and run.messages[start].role == "tool":
            start -= 1
        return [run.messages[0], *run.messages[start:]]

    return shape
