"""Turns a caller's answers into plain data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from turnwheel.api.options import AnswerOptions
from turnwheel.core.state.calls import Answers, SuppliedOutput
from turnwheel.errors import InvalidAnswer, InvalidValue
from turnwheel.records.attachments import set_attachments_apart
from turnwheel.records.runs import RunResult, ToolDecision, ToolOutput
from turnwheel.records.values import to_json, to_text


def answers_of(run: object, options: AnswerOptions) -> Answers:
    """A `RunResult` names the pause that it shows."""
    human_input, accept = options.get("human_input"), options.get("accept", False)
    pause_id = options.get("pause_id")
    if human_input is not None and not (isinstance(human_input, str) and human_input.strip()):
        raise InvalidAnswer("human_input must be text that is not blank.")
    if not isinstance(accept, bool):
        raise InvalidAnswer(f"accept must be True or False, not {accept!r}.")
    if pause_id is None and isinstance(run, RunResult):
        pause_id = run.run.pause.id if run.run.pause else f"none at snapshot {run.seq}"
    try:
        return Answers(
            tuple(map(_decision, _listed(options.get("approvals", ()), "approvals"))),
            tuple(map(_decision, _listed(options.get("rejections", ()), "rejections"))),
            outputs_of(options.get("tool_outputs", ())),
            human_input and to_text(human_input, "human_input"),
            accept,
            pause_id,
        )
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def outputs_of(tool_outputs: Iterable[ToolOutput]) -> tuple[SuppliedOutput, ...]:
    try:
        return tuple(map(_output, _listed(tool_outputs, "tool_outputs")))
    except InvalidValue as error:
        raise InvalidAnswer(error.message) from None


def _listed(items: Iterable[Any], name: str) -> Iterable[Any]:
    if isinstance(items, str | dict) or not isinstance(items, Iterable):
        raise InvalidAnswer(f"{name} must be a list, not {type(items).__name__}.")
    return items


def _decision(item: object) -> ToolDecision:
    if isinstance(item, str):
        return ToolDecision(item)
    if not isinstance(item, ToolDecision) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"A decision is a call's id or a ToolDecision(id), not {item!r:.80}.")
    if not isinstance(item.reason, str | None) or not isinstance(item.by, str | None):
        raise InvalidAnswer(
            "A ToolDecision's reason and by must be text. Edited arguments go in input=, and a "
            "refusal in rejections=."
        )
    reason, by = (None if x is None else to_text(x, "A decision") for x in (item.reason, item.by))
    return ToolDecision(item.tool_call_id, reason, to_json(item.input, "An edited input"), by)


def _output(item: object) -> SuppliedOutput:
    if not isinstance(item, ToolOutput) or not isinstance(item.tool_call_id, str):
        raise InvalidAnswer(f"An output is a ToolOutput(tool_call_id, output), not {item!r:.80}.")
    output, images, files = set_attachments_apart(item.output)
    return SuppliedOutput(item.tool_call_id, to_json(output, "A tool output"), images, files)
