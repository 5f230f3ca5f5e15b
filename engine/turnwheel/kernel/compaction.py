"""Decides when older messages are summarised, and what the model is shown in their place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import msgspec
from attrs import evolve

from turnwheel.definition.agent import Compaction
from turnwheel.kernel.changes import Overflowed, SummaryRequested
from turnwheel.kernel.paging import clip, clip_length
from turnwheel.kernel.state import CHARACTERS_PER_TOKEN, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import RunError

_PREFACE = "This summary stands for the earlier part of our conversation.\n\n"
_ATTACHMENT_TOKENS = 1000
_MESSAGE_TOKENS = 4
_LEAST_TOKENS = 64  # A request that is too long even at this size cannot be helped.


def token_limit(state: RunState, compaction: Compaction) -> int:
    """`at_tokens`, or less if a request of that size has proved too long."""
    return min(compaction.at_tokens, state.request.fitting_tokens or compaction.at_tokens)


def shown_entries(state: RunState, compaction: Compaction) -> list[int | Message]:
    """The summary, the request that was open when it was made, and all that came after."""
    summary, messages = state.conversation.summary, state.conversation.messages
    most = clip_length(token_limit(state, compaction))
    start = summary.through if summary else 0
    entries: list[int | Message] = []
    if summary:
        entries += [Message.user(_PREFACE + summary.text), *summary.requests]
    for index, message in enumerate(messages[start:], start):
        is_too_large = message.role == "tool" and len(message.content) > most
        entries.append(evolve(message, content=clip(message, most)) if is_too_large else index)
    return entries


def request_summary(state: RunState, compaction: Compaction, model: str) -> SummaryRequested | None:
    """A request for a summary, if the conversation has grown past its limit."""
    limit, request = token_limit(state, compaction), state.request
    start, messages, sizes = _unsummarised(state, limit)
    estimate = _fixed_tokens(state) + sum(sizes)
    # A provider's count for the last request corrects the estimate from characters.
    counted = request.counted_tokens + sum(sizes[max(request.counted_messages - start, 0) :])
    scale = max(counted / estimate, 1)
    if estimate * scale <= limit and not request.has_overflowed:
        return None
    before = [0.0, *accumulate(size * scale for size in sizes)]
    cuts = _cuts(messages)
    if not cuts:
        return None
    # The messages that stay must leave room, or the very next step would need a summary again.
    latest = max((cut for cut in cuts if cut <= len(messages) - compaction.keep), default=0)
    roomy = (cut for cut in cuts if cut >= latest and before[-1] - before[cut] <= limit / 2)
    cut = next(roomy, cuts[-1])
    if before[cut] < limit / 4 and not request.has_overflowed:
        return None
    # A history that is far past the limit is summarised a part at a time.
    unscaled = [0, *accumulate(sizes)]
    cut = max((each for each in cuts if each <= cut and unscaled[each] <= limit), default=cuts[0])
    return SummaryRequested(model, compaction.instructions, start + cut, clip_length(limit))


def after_overflow(state: RunState, compaction: Compaction, error: RunError) -> Overflowed | None:
    """Halve the size that is taken to fit, if a summary or a clip can then shorten requests."""
    limit = token_limit(state, compaction)
    _, messages, sizes = _unsummarised(state, limit)
    smaller = max(min(limit, _fixed_tokens(state) + sum(sizes)) // 2, _LEAST_TOKENS)
    lengths = (len(message.content) for message in messages if message.role == "tool")
    can_clip = clip_length(smaller) < min(max(lengths, default=0), clip_length(limit))
    can_summarise = _cuts(messages) and not (state.request.summarising and smaller >= limit)
    return Overflowed(error, smaller) if can_clip or can_summarise else None


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where the messages can be parted, with some on each side and no call away from its result."""
    return [index for index, message in enumerate(messages) if index and message.role != "tool"]


def _unsummarised(state: RunState, limit: int) -> tuple[int, Sequence[Message], list[int]]:
    """The index of the first message after the summary, those messages, and their tokens."""
    summary, most = state.conversation.summary, clip_length(limit)
    start = summary.through if summary else 0
    messages = state.conversation.messages[start:]
    return start, messages, [_tokens(m, most if m.role == "tool" else None) for m in messages]


def _tokens(message: Message, most_characters: int | None) -> int:
    size = len(message.content[:most_characters].encode())
    if message.tool_calls:
        size += len(msgspec.json.encode(message.tool_calls))
    attachments = len(message.images) + len(message.files)
    return _MESSAGE_TOKENS + size // CHARACTERS_PER_TOKEN + attachments * _ATTACHMENT_TOKENS


def _fixed_tokens(state: RunState) -> int:
    """What every request holds besides the messages that can be summarised."""
    options, summary = state.request.options, state.conversation.summary
    fixed = [options.instructions, options.tools, summary and summary.text]
    return len(msgspec.json.encode(fixed)) // CHARACTERS_PER_TOKEN
