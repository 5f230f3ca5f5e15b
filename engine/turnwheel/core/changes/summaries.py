"""Changes around a compaction, which is a kind of model request."""

from attrs import define

from turnwheel.core.changes.base import Change
from turnwheel.core.state.conversation import Summary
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
        state.spending = state.spending.after(self.usage, request.model)
        request.attempts, request.summarising, state.driving.crashes = Attempts(), None, 0
        if self.error:
            state.stop = Stop.failure(self.error)
            return
        requests = tuple(index for index in conversation.turn.requests if index < self.through)
        conversation.summary = Summary(self.text, self.through, requests)
        request.has_overflowed, request.counted_tokens = False, 0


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
