"""The built-in `shape_messages` hook."""

from collections.abc import Callable
from itertools import islice

from turnwheel.definition.contexts import RunView
from turnwheel.errors import ConfigError
from turnwheel.records.model import Message


def window(messages: int) -> Callable[[RunView], list[Message]]:
    """Show the model the latest `messages`, and always what the user said in the current turn.

    A call is never parted from its results, nor a reply from the message that it answers.
    """
    if messages < 1:
        raise ConfigError(f"A window holds at least 1 message, not {messages}.")

    def shape(run: RunView) -> list[Message]:
        history = run.messages
        start = max(len(history) - messages, 0)
        while history[start].role == "tool":
            start -= 1
        requests = [index for index in run.turn_requests if index < start]
        del requests[1:-messages]  # A turn that lasts for months must not outgrow the window.
        if not requests and history[start].role != "user":
            earlier = (index for index in range(start, -1, -1) if history[index].role == "user")
            requests = list(islice(earlier, 1))
        return [*(history[index] for index in requests), *history[start:]]

    return shape
