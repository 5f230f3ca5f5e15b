"""Changes around one model request."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Self

from attrs import define, evolve, fields, frozen

from turnwheel.core.changes.base import Change
from turnwheel.core.state.calls import Arguments, OpenCall
from turnwheel.core.state.conversation import CHARACTERS_PER_TOKEN, characters_of
from turnwheel.core.state.requests import Attempts, PointInRun, RequestOptions, ViewPart
from turnwheel.core.state.run import Review, RunState
from turnwheel.core.state.stops import Stop
from turnwheel.records.model import Message, ModelResponse, ModelSettings, ToolSpec
from turnwheel.records.runs import HumanReviewRequest, RunError, RunStep

_options_of = attrgetter(*(field.name for field in fields(RequestOptions)))


@frozen
class View:
    """What the model is shown: the first `keep` messages of the previous request, then `parts`."""

    keep: int
    parts: Sequence[ViewPart]

    def entries(self, state: RunState) -> list[int | Message]:
        shown = (state.request.view or [])[: self.keep]
        for part in self.parts:
            shown += [part.message] if part.message else range(part.start, part.stop)
        return shown


@define
class Requested(Change):
    """The model is about to be asked. Only what differs from the previous request is set."""

    trigger = "request"
    ends_active_time = True

    model: str | None = None
    instructions: str | None = None
    tools: Sequence[ToolSpec] | None = None
    settings: ModelSettings | None = None
    output_schema: dict[str, Any] | None = None
    view: View | None = None

    @classmethod
    def between(cls, before: RequestOptions, after: RequestOptions) -> Self:
        was, now = _options_of(before), _options_of(after)
        if was == now:
            return cls()
        return cls(*(None if new == old else new for old, new in zip(was, now, strict=True)))

    def options(self, before: RequestOptions) -> RequestOptions:
        if (given := _options_of(self)).count(None) == len(given):
            return before
        pairs = zip(_options_of(before), given, strict=True)
        return RequestOptions(*(old if new is None else new for old, new in pairs))

    def apply(self, state: RunState) -> None:
        request, conversation = state.request, state.conversation
        request.options = self.options(request.options)
        if not request.attempts.fallbacks:
            state.driving.model = request.options.model
        request.summarising, request.has_overflowed = None, False
        request.view = self.view.entries(state) if self.view else None
        request.made_at = PointInRun(
            len(conversation.messages), conversation.step_count, state.spending.usage, state.context
        )


@define
class Replied(Change):
    """The model answered.

    With `error` the reply is unusable and stays out of the conversation. `feedback` tells the
    model why its output was invalid. `output` holds a typed answer, as one value or none.
    `replacement` is the text that `check_output` put in the place of the model's.
    """

    trigger = "reply"
    ends_active_time = True

    response: ModelResponse
    final: bool = False
    output: Sequence[Any] = ()
    feedback: Message | None = None
    review: HumanReviewRequest | None = None
    error: RunError | None = None
    replacement: str | None = None

    @property
    def message(self) -> Message:
        return Message.assistant(self.replacement) if self.replacement else self.response.message

    def apply(self, state: RunState) -> None:
        self._count_step(state)
        if self.error:
            state.stop = Stop.failure(self.error)
            return
        conversation, message = state.conversation, self.message
        conversation.add(evolve(message, hidden=True) if self.review or self.feedback else message)
        usage = self.response.usage
        state.request.counted_tokens = usage.input_tokens + usage.output_tokens
        state.request.counted_messages = len(conversation.messages)
        for position, call in enumerate(message.tool_calls):
            arguments = Arguments(call.input, call.input)
            state.calls[call.id] = OpenCall(call.id, call.name, position, call.input, arguments)
            conversation.call_ids.add(call.id)
        state.has_output = self.final
        state.output = self.output[0] if self.output else message.content
        state.pause_id = None
        if self.review:
            due_at_ms = self.later(self.review.expires_after)
            state.review = Review(self.review, due_at_ms, is_invalid=self.feedback is not None)
            state.name_pause()
        if self.feedback:
            state.request.invalid_outputs += 1
            state.add_user_message(evolve(self.feedback, hidden=True))

    def _count_step(self, state: RunState) -> None:
        response, request, conversation = self.response, state.request, state.conversation
        conversation.put_step(
            RunStep(
                conversation.step_count,
                "failed" if self.error else "completed",
                request.attempts.failed + 1,
                response.message.tool_calls,
                response.request_id,
                response.provider,
                response.model,
                response.finish_reason,
                self.error.message if self.error else None,
                response.usage,
            )
        )
        conversation.step_count += 1
        request.attempts, state.driving.crashes = Attempts(), 0
        guess = 0 if response.usage.total_tokens else _guess_tokens(state, response.message)
        state.spending = state.spending.after(response.usage, request.options.model, guess)


def _guess_tokens(state: RunState, reply: Message) -> int:
    """The size of a request and its reply, for a client that reports no usage."""
    request, characters = state.request, state.conversation.text_characters
    if request.view is not None:  # The messages shown are taken to be of average length.
        characters = characters * len(request.view) // len(state.conversation.messages)
    characters += len(request.options.instructions) + characters_of(reply)
    return 1 + characters // CHARACTERS_PER_TOKEN


@define
class ReplyCut(Change):
    """A cancel stopped the model in mid-reply. `text` is what had been shown of it."""

    trigger = "cut_reply"
    ends_active_time = True

    text: str

    def apply(self, state: RunState) -> None:
        message = Message("assistant", self.text, partial=True)
        guess = state.spending.guessed_tokens + _guess_tokens(state, message)
        state.spending = evolve(state.spending, guessed_tokens=guess)
        state.conversation.add(message)


@define
class Retried(Change):
    """An attempt failed. The same request goes out again after `delay` seconds."""

    trigger = "retry"
    ends_active_time = True

    error: RunError
    delay: float

    def apply(self, state: RunState) -> None:
        attempts = state.request.attempts
        attempts.failed += 1
        attempts.retries += 1
        attempts.delay = self.delay


@define
class FellBack(Change):
    """A model is out of retries, and the next fallback takes the step."""

    trigger = "fall_back"
    ends_active_time = True

    error: RunError

    def apply(self, state: RunState) -> None:
        attempts = state.request.attempts
        state.request.attempts = Attempts(attempts.failed + 1, 0, attempts.fallbacks + 1)


@define
class GaveUp(Change):
    """No model answered. The failed step uses no allowance, and a later try replaces it."""

    trigger = "give_up"
    ends_active_time = True

    error: RunError

    def apply(self, state: RunState) -> None:
        request, conversation = state.request, state.conversation
        request.attempts.failed += 1
        request.fitting_tokens = None  # Shorter requests did not help, so nothing was learned.
        conversation.put_step(
            RunStep(
                conversation.step_count,
                "failed",
                request.attempts.failed,
                request_id=self.error.request_id,
                model=request.model,
                error=self.error.message,
            )
        )
        state.stop = Stop.failure(self.error)
