"""Keeps attachments that a provider would not take out of later requests."""

from attrs import evolve

from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import RunError

_LEFT_OUT = "(What was attached here is left out, because the request that held it was refused.)"


def to_blame(state: RunState, error: RunError) -> tuple[int, ...]:
    """The messages whose attachments may be why a request was refused. They would fail every turn.

    Those that were new in the request are blamed. Failing that, links are, because links expire.
    """
    conversation = state.conversation
    if error.kind != "bad_request" or state.request.summarising:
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


def leave_out_refused(state: RunState, entries: list[int | Message] | None) -> list[int | Message]:
    messages, refused = state.conversation.messages, state.conversation.refused
    bad = {each for at in refused for each in (*messages[at].images, *messages[at].files)}

    def shown(entry: int | Message) -> int | Message:
        if isinstance(entry, int):
            return _without_attachments(messages[entry]) if entry in refused else entry
        # A clipped or shaped message has no index, so it is known by what it holds.
        is_clean = bad.isdisjoint((*entry.images, *entry.files))
        return entry if is_clean else _without_attachments(entry)

    return [*map(shown, entries or range(len(messages)))]


def _without_attachments(message: Message) -> Message:
    return evolve(message, content=f"{message.content}\n{_LEFT_OUT}".strip(), images=(), files=())
