"""Tools that stop to ask a person a question, as those of an MCP server do."""

from contextlib import suppress
from typing import Any

import msgspec
from attrs import define, field

from turnwheel.errors import InvalidAnswer
from turnwheel.kernel.calls import tool_message
from turnwheel.kernel.changes import CallResult
from turnwheel.kernel.open_calls import Inquiry, OpenCall, SuppliedOutput
from turnwheel.kernel.state import RunState
from turnwheel.kernel.waits import InputRequest
from turnwheel.records.runs import PendingToolCall
from turnwheel.records.values import to_json
from turnwheel.schema.json_schema import Shape


@define
class CallAsked(CallResult):
    """A tool returned `InputRequest`. Its `result` is the question, and not for the model."""

    trigger = "ask_in_call"

    payload: Any = field(kw_only=True)
    memo: str = field(kw_only=True)

    def apply(self, state: RunState) -> None:
        call = state.calls[self.result.tool_call_id or ""]
        call.inquiry = Inquiry(self.memo)
        call.ask(PendingToolCall(call.call, "input", self.result.content, self.payload))
        state.pause_id = None
        super().apply(state)

    def line(self) -> str:
        return f"{self.result.name}: {self.result.content}"


def asked(call: OpenCall, ask: InputRequest) -> CallAsked:
    payload = to_json(ask.payload, "The question")
    return CallAsked(tool_message(call, ask.text), payload=payload, memo=ask.memo)


def checked_input(call: OpenCall, given: SuppliedOutput) -> SuppliedOutput:
    """An answer that fits its form. From a terminal or a page, it comes as JSON text."""
    answer, schema = given.output, (call.questions[0].payload or {}).get("schema")
    if schema and isinstance(answer, str):
        with suppress(ValueError, RecursionError):
            answer = msgspec.json.decode(answer)
    if schema and (problem := Shape(schema, "The form").mismatch(answer)):
        raise InvalidAnswer(
            f"The answer for {call.id!r} must be JSON that fits its form: {problem}"
        )
    return SuppliedOutput(call.id, answer)
