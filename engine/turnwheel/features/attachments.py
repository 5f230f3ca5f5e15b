"""Keeps out of requests what would fail them: old attachments, and what a provider has refused."""

from collections.abc import Iterator

from attrs import evolve

from turnwheel.definition.contexts import Prefix
from turnwheel.kernel.changes import FollowedUp
from turnwheel.kernel.state import Conversation, RunState
from turnwheel.records.model import File, Image, Message
from turnwheel.records.packed import PackedLog
from turnwheel.records.runs import RunError

# Providers take bodies of 20 MB or more, and 100 images or more.
_MOST_BYTES, _MOST_ATTACHMENTS = 16 * 2**20, 40
_CHARACTERS_KEPT = 2000
_REFUSED = "(What was attached here is left out, because the request that held it was refused.)"
_TOO_LONG = "(The rest of this message is left out, because it was too long for you to read.)"
_TOO_OLD = "(What was attached here is no longer shown, to keep requests small.)"


class Sendable(Prefix):
    """A conversation as the model gets it. Messages before `attachments_from` lose theirs."""

    def __init__(self, conversation: Conversation, attachments_from: int) -> None:
        messages = conversation.messages
        super().__init__(messages, len(messages))
        self._start = attachments_from
        self._refused, self._too_long = {*conversation.refused}, {*conversation.too_long}
        # An attachment that is left out is never read from the store.
        self.peek = messages.peek if isinstance(messages, PackedLog) else messages.__getitem__

    def __iter__(self) -> Iterator[Message]:
        return map(self._at, range(len(self)))

    def _at(self, index: int) -> Message:
        message = self.peek(index)
        text, has_attachments = message.content, message.images or message.files
        if index in self._too_long:
            text, note = text[:_CHARACTERS_KEPT], _TOO_LONG
        elif has_attachments and index in self._refused:
            note = _REFUSED
        elif has_attachments and index < self._start:
            note = _TOO_OLD
        else:
            return self._messages[index] if has_attachments else message
        return evolve(message, content=f"{text}\n{note}".strip(), images=(), files=())


def first_to_keep_attachments(state: RunState) -> int:
    """Where the messages that are sent with their attachments begin, in the next request.

    Past a limit, the oldest go until half of it is free, so that prompt caches are seldom broken.
    The newest stay, and so do all that the model has not yet seen.
    """
    conversation = state.conversation
    messages, start = conversation.messages, conversation.attachments_from
    if not any(map(attached_to, messages[state.request.made_at.message_count :])):
        return start
    sent, size, count, was_seen = Sendable(conversation, start), 0, 0, False
    new_start = None
    for index in reversed(range(start, len(messages))):
        message = sent.peek(index)
        was_seen |= message.role == "assistant"
        if index in conversation.refused or index in conversation.too_long:
            continue
        lengths = (state.attachments.inline_length(each.url) for each in attached_to(message))
        if not (found := [*filter(None, lengths)]):
            continue
        size, count = size + sum(found), count + len(found)
        share = max(size / _MOST_BYTES, count / _MOST_ATTACHMENTS)
        if share > 1 / 2 and was_seen and count > len(found):
            new_start = new_start or index + 1
        if share > 1 and new_start:
            return new_start
    return start


def latest_that_fit(attached: list[Image | File]) -> list[Image | File]:
    """As many as fill half of a request's limits, which is what earlier messages leave free."""
    latest = attached[-_MOST_ATTACHMENTS // 2 :]
    while len(latest) > 1 and sum(len(each.url) for each in latest) > _MOST_BYTES / 2:
        del latest[0]
    return latest


def _has_link(message: Message) -> bool:
    return not all(each.url.startswith("data:") for each in attached_to(message))


def attached_to(message: Message) -> list[Image | File]:
    return [*message.images, *message.files]


def blame(state: RunState, error: RunError, turn: FollowedUp) -> None:
    """Mark the messages that may be why the last request was refused. They would fail every turn.

    Those that were new in it are blamed. Failing that, links are, because links expire, or the
    largest message, if the request was too long.
    """
    if error.kind not in ("bad_request", "context_overflow") or state.request.summarising:
        return
    conversation, summary = state.conversation, state.conversation.summary
    sent = Sendable(conversation, conversation.attachments_from)
    indexes = (
        [*summary.requests, *range(summary.through, len(sent))] if summary else range(len(sent))
    )
    shown = {at: sent[at] for at in indexes}
    # A reply shows that what came before it was taken, unless it is only imported history.
    replies = (at for at, message in shown.items() if message.role == "assistant")
    last_reply = max(replies, default=-1) if conversation.step_count else -1
    attached = [at for at, message in shown.items() if attached_to(message)]

    def new(indexes: list[int]) -> list[int]:
        return [at for at in indexes if at > last_reply]

    if error.kind == "context_overflow" or (error.status == 413 and not attached):
        sizes = {at: _size(m) for at, m in shown.items() if at not in conversation.too_long}
        large = [at for at, size in sizes.items() if size > _CHARACTERS_KEPT]
        turn.too_long = tuple(new(large) or sorted(large, key=sizes.__getitem__)[-1:])
    elif error.status == 413:  # They were too large together, so older ones must go as well.
        turn.refused = tuple(attached)
    else:
        linked = [at for at in attached if _has_link(shown[at])]
        turn.refused = tuple(new(attached) or linked)


def _size(message: Message) -> int:
    """About how much a user's message or a result takes up. A link may lead to any amount."""
    attached = (max(len(each.url), _CHARACTERS_KEPT + 1) for each in attached_to(message))
    return 0 if message.role == "assistant" else len(message.content) + sum(attached)
