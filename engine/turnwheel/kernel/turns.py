"""Decides what a new user turn leaves behind of the one before."""

from collections.abc import Sequence

from turnwheel.features.context_edits import ContextEdit
from turnwheel.kernel.changes import FollowedUp
from turnwheel.kernel.state import RunState
from turnwheel.kernel.tool_results import close_unstarted
from turnwheel.records.model import Message


def next_turn(
    state: RunState, message: Message, key: str | None = None, edits: Sequence[ContextEdit] = ()
) -> FollowedUp:
    results = close_unstarted(state, "a new turn began", "cancelled")
    return FollowedUp(message, key, results, edits, _refused_attachments(state))


def _refused_attachments(state: RunState) -> tuple[int, ...]:
    """The messages whose attachments may be why a request was refused. They would fail every turn.

    Those that were new in the request are blamed. Failing that, links are, because links expire.
    """
    error, conversation = state.stop and state.stop.error, state.conversation
    if not (error and error.kind == "bad_request") or state.request.summarising:
        return ()
    new: list[int] = []
    linked: list[int] = []
    for index, message in enumerate(conversation.messages):
        # A reply shows that what came before it was taken, unless it is only imported history.
        if message.role == "assistant" and conversation.step_count:
            new.clear()
        urls = [each.url for group in (message.images, message.files) for each in group]
        if urls and index not in conversation.refused:
            new.append(index)
            if not all(url.startswith("data:") for url in urls):
                linked.append(index)
    return tuple(new or linked)
