"""Changes around one model request."""

from collections.abc import Sequence
from typing import Any

from attrs import define, evolve, fields, frozen

from turnwheel.core.changes.base import Change
from turnwheel.core.state import OpenCall, RunState, Setup
from turnwheel.records.model import Message, ModelResponse, ModelSettings, ToolSpec
from turnwheel.records.runs import HumanReviewRequest, RunError, RunStep

SETUP_FIELDS = tuple(field.name for field in fields(Setup))


@frozen
class ViewPart:
    """A range of the history, or one message that a hook made."""

    start: int = 0
    stop: int = 0
    message: Message | None = None


@frozen
class View:
    """Shaped messages: the first `keep` of the previous request's, then `parts`."""

    keep: int
    parts: Sequence[ViewPart]

    def messages(self, state: RunState) -> list[Message]:
        shown = (state.view or [])[: self.keep]
        for part in self.parts:
            shown += [part.message] if part.message else state.messages[part.start : part.stop]
        return shown


@define
class Requested(Change):
    """The model is about to be asked. Only what differs from the previous request is set."""

    trigger = "request"
    timed = True

    model: str | None = None
    instructions: str | None = None
    tools: Sequence[ToolSpec] | None = None
    settings: ModelSettings | None = None
    output_schema: dict[str, Any] | None = None
    view: View | None = None

    def apply(self, state: RunState) -> None:
        parts = (self.model, self.instructions, self.tools, self.settings, self.output_schema)
        if parts != (None, None, None, None, None):
            named: dict[str, Any] = dict(zip(SETUP_FIELDS, parts, strict=True))
            state.setup = evolve(state.setup, **{k: v for k, v in named.items() if v is not None})
        if not state.fallbacks:
            state.model = state.setup.model
        state.view = self.view.messages(state) if self.view else None
        state.at_request = (len(state.messages), state.step_count, state.usage, state.context)


@define
class Replied(Change):
    """The model answered.

    With `error` the reply is unusable and stays out of the conversation. `feedback` tells the
    model why its output was invalid. `output` holds a typed answer, as one value or none.
    """

    trigger = "reply"
    timed = True

    response: ModelResponse
    final: bool = False
    output: Sequence[Any] = ()
    feedback: Message | None = None
    review: HumanReviewRequest | None = None
    error: RunError | None = None

    def apply(self, state: RunState) -> None:
        response, error = self.response, self.error
        message = response.message
        state.steps[state.step_count :] = [
            RunStep(
                state.step_count,
                "failed" if error else "completed",
                state.failed_attempts + 1,
                message.tool_calls,
                response.request_id,
                response.provider,
                response.model,
                response.finish_reason,
                error.message if error else None,
                response.usage,
            )
        ]
        state.step_count += 1
        state.failed_attempts = state.retries = state.fallbacks = state.crashes = 0
        state.spend(response.usage, state.setup.model)
        if error:
            state.stop_reason, state.error = error.kind, error
            return
        state.messages.append(message)
        state.closed_positions.clear()
        for position, call in enumerate(message.tool_calls):
            state.calls[call.id] = OpenCall(call, position, call)
            state.call_ids.add(call.id)
        state.has_output = self.final
        state.output = self.output[0] if self.output else message.content
        state.review, state.pause_id = self.review, None
        if self.review:
            state.name_pause()
        if self.feedback:
            state.invalid_outputs += 1
            state.say(self.feedback)


@define
class Retried(Change):
    """An attempt failed. The same request goes out again after `delay` seconds."""

    trigger = "retry"
    timed = True

    error: RunError
    delay: float

    def apply(self, state: RunState) -> None:
        state.failed_attempts += 1
        state.retries += 1


@define
class FellBack(Change):
    """A model is out of retries, and the next fallback takes the step."""

    trigger = "fall_back"
    timed = True

    error: RunError

    def apply(self, state: RunState) -> None:
        state.failed_attempts += 1
        state.retries = 0
        state.fallbacks += 1


@define
class GaveUp(Change):
    """No model answered. The failed step uses no allowance, and a later try replaces it."""

    trigger = "give_up"
    timed = True

    error: RunError

    def apply(self, state: RunState) -> None:
        error, index = self.error, state.step_count
        state.failed_attempts += 1
        state.steps[index:] = [
            RunStep(
                index,
                "failed",
                state.failed_attempts,
                request_id=error.request_id,
                model=state.setup.model,
                error=error.message,
            )
        ]
        state.stop_reason, state.error = error.kind, error
