"""Summarises the older messages of a long conversation, and clips results too large to show."""

from __future__ import annotations

import msgspec
from attrs import define, evolve

from turnwheel.definition.agent import Compaction
from turnwheel.definition.contexts import Selection
from turnwheel.features.retries import AttemptFailed, retrying
from turnwheel.kernel.calls import failure, result
from turnwheel.kernel.changes import CallFinished, Change, Described, Replied, View, error_details
from turnwheel.kernel.model_turn import RequestDraft, after_fallbacks
from turnwheel.kernel.open_calls import OpenCall
from turnwheel.kernel.plan import Deciding, Decision, Facts
from turnwheel.kernel.results import as_sent
from turnwheel.kernel.state import (
    CHARACTERS_PER_TOKEN,
    Attempts,
    Conversation,
    RunState,
    Stop,
    Summary,
    SummaryRequest,
    characters_of,
)
from turnwheel.records.model import Message, ToolSpec, UsageSummary
from turnwheel.records.runs import RunError
from turnwheel.records.values import copy_json, to_text
from turnwheel.records.wording import count, error_line

_PREFACE = "This summary stands for the earlier part of our conversation.\n\n"
_ATTACHMENT_TOKENS = 1000
_MESSAGE_TOKENS = 4
_LEAST_TOKENS = 64  # A request that is too long even at this size cannot be helped.
_NOTE_CHARACTERS = 250  # This leaves room for the note, so that a page is never clipped in turn.
READ_RESULT = ToolSpec(
    "read_clipped_result",
    "Read on in a tool result that was shown clipped.",
    {
        "type": "object",
        "properties": {
            "tool_call_id": {"type": "string"},
            "offset": {"type": "integer", "description": "The first character to read."},
        },
        "required": ["tool_call_id", "offset"],
        "additionalProperties": False,
    },
)


@define
class SummaryRequested(Change):
    """A model is about to summarise the first `through` messages, each clipped to `clip`.

    `view` is what `shape_messages` made of those that the summary so far does not cover.
    """

    trigger = "request_summary"
    role = "decision"
    ends_active_time = True

    model: str
    instructions: str
    through: int
    clip: int
    view: View | None = None

    def apply(self, state: RunState) -> None:
        view = self.view.entries(state) if self.view else None
        asked = SummaryRequest(self.model, self.instructions, self.through, self.clip, view)
        state.request.summarising = asked

    def event(self, state: RunState) -> Described:
        return "compaction.started", {"model": self.model, "through": self.through}

    def line(self) -> str:
        return f"summarises the first {count(self.through, 'message')}"


@define
class Compacted(Change):
    """From here on, `text` stands for the first `through` messages, unless there is an `error`."""

    trigger = "compact"
    ends_active_time = True

    text: str
    through: int
    usage: UsageSummary
    error: RunError | None = None

    def apply(self, state: RunState) -> None:
        request, conversation = state.request, state.conversation
        guess = 0 if self.usage.total_tokens else self._guess_tokens(conversation)
        state.spending = state.spending.after(self.usage, request.model, guess)
        request.attempts, request.summarising, state.driving.crashes = Attempts(), None, 0
        if self.error:
            state.stop = Stop.failure(self.error)
            return
        # A turn can take any number of messages. The summary stands for those in between.
        requests = [index for index in conversation.turn.requests if index < self.through]
        # A note that sent a draft back is hidden, and must not push out the user's own words.
        own = [index for index in requests if not conversation.messages[index].hidden]
        kept = tuple(sorted({*requests[:1], *own[-1:], *requests[-1:]}))
        conversation.summary = Summary(self.text, self.through, kept)
        request.has_overflowed, request.counted_tokens = False, 0

    def event(self, state: RunState) -> Described:
        details = {"through": self.through, "usage": copy_json(self.usage)}
        return "compaction.completed", {**details, **error_details(self.error)}

    def line(self) -> str:
        return error_line(self.error) or f"summary: {self.text}"

    def _guess_tokens(self, conversation: Conversation) -> int:
        """The size of the request and its reply, for a client that reports no usage."""
        start = conversation.summary.through if conversation.summary else 0
        read = sum(map(characters_of, conversation.messages[start : self.through]))
        return (read + len(self.text)) // CHARACTERS_PER_TOKEN


@define
class Overflowed(AttemptFailed):
    """A request was too long for the model. Later ones are kept within `fitting_tokens`.

    The size of an attachment is only a guess, so with one in the request, that `is_for_now`.
    """

    trigger = "overflow"

    fitting_tokens: int
    is_for_now: bool = False

    def apply(self, state: RunState) -> None:
        request = state.request
        request.attempts.failed += 1
        request.has_overflowed = True
        (request.attempts if self.is_for_now else request).fitting_tokens = self.fitting_tokens

    def event(self, state: RunState) -> Described:
        return retrying(state, self.error)


def _settings(facts: Facts) -> Compaction:
    assert facts.definition.compaction
    return facts.definition.compaction


def token_limit(state: RunState, facts: Facts) -> int:
    """`at_tokens`, or less if a request of that size has proved too long."""
    most, request = _settings(facts).at_tokens, state.request
    return min(most, request.fitting_tokens or most, request.attempts.fitting_tokens or most)


class Unsummarised:
    """The messages from `start` on, measured once each, so that later steps cost no more.

    `entries` is what the model is shown, and `before[n]` the tokens of the first n messages.
    """

    def __init__(self, conversation: Conversation, basis: object, most: int) -> None:
        summary, self.turn = conversation.summary, conversation.turn
        self.basis, self.start = basis, summary.through if summary else 0
        self.entries: list[int | Message] = []
        if summary:
            self.entries.append(Message.user(_PREFACE + summary.text))
            self.entries += [_entry(at, conversation.messages[at], most) for at in summary.requests]
        self.before = [0]
        self.cuts: list[int] = []  # Here they can be parted, with no call away from its result.

    def add(self, message: Message, most: int) -> None:
        count = len(self.before) - 1
        if count and message.role != "tool":
            self.cuts.append(count)
        self.entries.append(_entry(self.start + count, message, most))
        self.before.append(self.before[-1] + _tokens(message, most))


def _entry(index: int, message: Message, most: int) -> int | Message:
    """A long result is clipped, and so is the outcome of a background call."""
    is_clipped = message.tool_call_id and len(message.content) > most
    return evolve(message, content=clip(message, most)) if is_clipped else index


def _unsummarised(state: RunState, facts: Facts, attachments_from: int) -> Unsummarised:
    talk, most = state.conversation, clip_length(token_limit(state, facts))
    known, basis = facts.unsummarised, (talk.summary, most, attachments_from)
    # Within one turn, messages are only added.
    if not (known and known.turn is talk.turn and known.basis == basis):
        known = facts.unsummarised = Unsummarised(talk, basis, most)
    for message in as_sent(state, attachments_from)[known.start + len(known.before) - 1 :]:
        known.add(message, most)
    return known


def show_summary(state: RunState, facts: Facts, draft: RequestDraft) -> None:
    """Show the summary, the request that was open when it was made, and all that came after."""
    assert facts.unsummarised  # `summarise_if_due` has just brought it up to date.
    draft.entries = facts.unsummarised.entries
    # The paging tool is offered from the start, so that the cached prefix does not change.
    if draft.tools or state.conversation.call_ids:
        draft.tools = (*draft.tools, READ_RESULT)


def summarise_if_due(
    state: RunState, facts: Facts, draft: RequestDraft
) -> Deciding[SummaryRequested | None]:
    """A request for a summary, if the conversation has grown past its limit."""
    compaction, limit = _settings(facts), token_limit(state, facts)
    known = _unsummarised(state, facts, draft.attachments_from)
    if not (cut := _cut(state, known, limit, compaction.keep)):
        return None
    model = after_fallbacks(state, facts, compaction.model or draft.model)
    asked = SummaryRequested(model, compaction.instructions, known.start + cut, clip_length(limit))
    if facts.definition.shape_messages:  # What it hides from the model, it hides from this one.
        from turnwheel.features.choices import shaped

        older: list[int | Message] = [*range(known.start, asked.through)]
        shown = yield from shaped(state, facts, draft.attachments_from, older, for_summary=True)
        asked.view = None if shown == older else View.of(shown, [])
    return asked


def _cut(state: RunState, known: Unsummarised, limit: int, keep: int) -> int | None:
    """How many of the messages to summarise now, if any."""
    request, before, cuts = state.request, known.before, known.cuts
    count, estimate = len(before) - 1, _fixed_tokens(state) + before[-1]
    # A provider's count for the last request corrects the estimate from characters.
    uncounted = before[-1] - before[min(max(request.counted_messages - known.start, 0), count)]
    scale = max((request.counted_tokens + uncounted) / estimate, 1)
    if not cuts or (estimate * scale <= limit and not request.has_overflowed):
        return None
    # The messages that stay must leave room, or the very next step would need a summary again.
    latest = max((cut for cut in cuts if cut <= count - keep), default=0)
    roomy = (c for c in cuts if c >= latest and (before[-1] - before[c]) * scale <= limit / 2)
    cut = next(roomy, cuts[-1])
    if before[cut] * scale < limit / 4 and not request.has_overflowed:
        return None
    # A history that is far past the limit is summarised a part at a time.
    return max((each for each in cuts if each <= cut and before[each] <= limit), default=cuts[0])


def transcript(state: RunState, asked: SummaryRequest) -> str:
    """The messages to summarise as one text, so that the model reads them and does not reply."""
    summary = state.conversation.summary
    parts = [f"Summary so far: {summary.text}"] if summary else []
    older = range(summary.through if summary else 0, asked.through)
    for message in Selection(as_sent(state), older if asked.view is None else asked.view):
        speaker = f"Result of {message.name}" if message.tool_call_id else message.role.title()
        # A user's words are never shown clipped, so the summary gets more of them.
        most = asked.clip if message.tool_call_id else asked.clip * CHARACTERS_PER_TOKEN
        said = [message.content[:most], "[clipped]" * (len(message.content) > most)]
        said += [
            f"[calls {c.name} with {to_text(c.input, 'It')[:most]}]" for c in message.tool_calls
        ]
        said += ["[an image]" for _ in message.images]
        said += [f"[a file: {file.name or 'unnamed'}]" for file in message.files]
        parts.append(f"{speaker}: {' '.join(filter(None, said))}")
    return "\n\n".join(["The conversation:", *parts, "Now write the summary."])


def judge_summary(state: RunState, reply: Replied) -> Compacted:
    """The change that the reply to a request for a summary makes."""
    assert state.request.summarising
    response, error, text = reply.response, reply.error, reply.response.message.content.strip()
    if not error and not text:
        error = RunError("empty_reply", "The summary was empty.", retryable=True)
    elif not error and response.finish_reason == "length":
        error = RunError("truncated", "The summary was cut off. Ask for a shorter one.")
    return Compacted(text, state.request.summarising.through, response.usage, error)


def after_overflow(state: RunState, facts: Facts, error: RunError) -> Overflowed | None:
    """Halve the size that is taken to fit, if a summary or a clip can then shorten requests."""
    if error.kind != "context_overflow":
        return None
    limit = token_limit(state, facts)
    known = _unsummarised(state, facts, state.conversation.attachments_from)
    smaller = max(min(limit, _fixed_tokens(state) + known.before[-1]) // 2, _LEAST_TOKENS)
    sent = as_sent(state)
    lengths = (len(message.content) for message in sent[known.start :] if message.tool_call_id)
    can_clip = clip_length(smaller) < min(max(lengths, default=0), clip_length(limit))
    if not (can_clip or (known.cuts and not (state.request.summarising and smaller >= limit))):
        return None
    has_attachments = any(each.images or each.files for each in Selection(sent, known.entries))
    return Overflowed(error, smaller, has_attachments)


def _tokens(message: Message, most_of_a_result: int) -> int:
    size = len(message.content[: most_of_a_result if message.tool_call_id else None].encode())
    if message.tool_calls:
        size += len(msgspec.json.encode(message.tool_calls))
    attachments = len(message.images) + len(message.files)
    return _MESSAGE_TOKENS + size // CHARACTERS_PER_TOKEN + attachments * _ATTACHMENT_TOKENS


def _fixed_tokens(state: RunState) -> int:
    """What every request holds besides the messages that can be summarised."""
    options, summary = state.request.options, state.conversation.summary
    fixed = [options.instructions, options.tools, summary and summary.text]
    return len(msgspec.json.encode(fixed)) // CHARACTERS_PER_TOKEN


def clip_length(token_limit: int) -> int:
    """The most characters of one result that are shown: about a quarter of the limit."""
    return max(token_limit, 2 * _NOTE_CHARACTERS)


def clip(message: Message, most: int, offset: int = 0) -> str:
    """The part of a result from `offset` on, with directions to the next."""
    text, end = message.content, offset + most - _NOTE_CHARACTERS
    if end >= len(text):
        return text[offset:]
    return (
        f"{text[offset:end]}\n[Clipped at character {end} of {len(text)}. To read on, call "
        f"{READ_RESULT.id} with tool_call_id {message.tool_call_id!r} and offset {end}.]"
    )


def read_clipped_result(state: RunState, facts: Facts, call: OpenCall) -> Decision | None:
    """Answers the paging tool from the record, so no tool runs."""
    if call.name != READ_RESULT.id:
        return None
    return Decision(CallFinished(_page(state, call, clip_length(token_limit(state, facts)))))


def _page(state: RunState, call: OpenCall, most: int) -> Message:
    asked = call.asked if isinstance(call.asked, dict) else {}
    call_id, offset = asked.get("tool_call_id"), asked.get("offset")
    results = (message for message in reversed(state.conversation.messages) if message.tool_call_id)
    found = next((message for message in results if message.tool_call_id == call_id), None)
    if found is None:
        return failure(call, f"No result has the tool_call_id {call_id!r:.80}.")
    if not isinstance(offset, int | float) or not 0 <= offset < len(found.content):
        return failure(call, f"offset must be from 0 to {len(found.content) - 1}.")
    return result(call, clip(found, most, int(offset)))
