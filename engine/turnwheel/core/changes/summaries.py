"""Changes around a compaction, which is a kind of model request."""

from attrs import define

from turnwheel.core.changes.base import Change
from turnwheel.core.state.conversation import (
    CHARACTERS_PER_TOKEN,
    Conversation,
    Summary,
    characters_of,
)
from turnwheel.core.state.requests import Attempts, SummaryRequest
from turnwheel.core.state.run import RunState
from turnwheel.core.state.stops import Stop
from turnwheel.records.model import UsageSummary
from turnwheel.records.runs import RunError


@define
class SummaryRequested(Change):
    """A model is about to summarise the first `through` messages, each clipped to `clip`."""

    trigger = "request_summary"
    ends_active_time = True

    model: str
    instructions: str
    through: int
    clip: int

    def apply(self, state: RunState) -> None:
        asked = SummaryRequest(self.model, self.instructions, self.through, self.clip)
        state.request.summarising = asked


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

    def _guess_tokens(self, conversation: Conversation) -> int:
        """The size of the request and its reply, for a client that reports no usage."""
        start = conversation.summary.through if conversation.summary else 0
        read = sum(map(characters_of, conversation.messages[start : self.through]))
        return (read + len(self.text)) // CHARACTERS_PER_TOKEN


@define
class Overflowed(Change):
    """A request was too long for the model. Later ones are kept within `fitting_tokens`."""

    trigger = "overflow"
    ends_active_time = True

    error: RunError
    fitting_tokens: int

    def apply(self, state: RunState) -> None:
        request = state.request
        request.attempts.failed += 1
        request.has_overflowed, request.fitting_tokens = True, self.fitting_tokens
