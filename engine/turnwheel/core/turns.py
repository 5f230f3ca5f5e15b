"""Decides what a new user turn leaves behind of the one before."""

from collections.abc import Sequence

from turnwheel.core.changes import FollowedUp
from turnwheel.core.context_edits import ContextEdit
from turnwheel.core.results import close_unstarted
from turnwheel.core.state.run import RunState
from turnwheel.records.model import Message


def next_turn(
    state: RunState, message: Message, key: str | None = None, edits: Sequence[ContextEdit] = ()
) -> FollowedUp:
    results = close_unstarted(state, "a new turn began")
    return FollowedUp(message, key, results, edits, _refused_attachments(state))


def _refused_attachments(state: RunState) -> tuple[int, ...]:
    """The messages whose attachments were new in a refused request. They would fail every turn."""
    if not (state.stop and state.stop.error and state.stop.error.kind == "bad_request"):
        return ()
    messages, refused = state.conversation.messages, []
    for index in reversed(range(len(messages))):
        if messages[index].role == "assistant":
            break
        if messages[index].images or messages[index].files:
            refused.append(index)
    return tuple(reversed(refused))
