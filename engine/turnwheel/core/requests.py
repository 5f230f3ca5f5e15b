"""Decides what the next model request holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from turnwheel.core.changes import Requested
from turnwheel.core.changes.steps import View, ViewPart
from turnwheel.core.hooks import Hooks
from turnwheel.core.snapshots import converter
from turnwheel.core.state import RunState
from turnwheel.definition.agent import CHOICES
from turnwheel.definition.contexts import History
from turnwheel.errors import ConfigError
from turnwheel.records.model import Message
from turnwheel.records.values import to_json


def next_request(state: RunState, hooks: Hooks) -> Requested:
    definition = hooks.definition
    varies = definition.has_choices or state.fallbacks
    if not varies and state.setup is hooks.fixed_setup:
        change = Requested()
    else:
        change = _setup_difference(state, hooks)
        hooks.fixed_setup = state.setup if not varies and change == Requested() else None
    if definition.shape_messages:
        change.view = _shape(state, hooks)
    return change


def _setup_difference(state: RunState, hooks: Hooks) -> Requested:
    definition = hooks.definition
    model = state.overrides.model or _choose("model", state, hooks)
    if callable(definition.tools):
        hooks.chosen_tools = _choose("tools", state, hooks)
    today: dict[str, Any] = {
        "model": (model, *definition.fallback_models)[: state.fallbacks + 1][-1],
        "instructions": _choose("instructions", state, hooks),
        "tools": hooks.toolbox(state).specs,
        "settings": _choose("settings", state, hooks),
        "output_schema": definition.output_shape.schema if definition.output_shape else {},
    }
    return Requested(**{k: v for k, v in today.items() if v != getattr(state.setup, k)})


def _choose(name: str, state: RunState, hooks: Hooks) -> Any:
    value = getattr(hooks.definition, name)
    return CHOICES[name](hooks.call(value, hooks.view(state))) if callable(value) else value


def _shape(state: RunState, hooks: Hooks) -> View:
    """Store the hook's choice by reference, so that no message is written a second time."""
    view = hooks.view(state)
    history = view.messages
    assert hooks.definition.shape_messages and isinstance(history, History)
    shown = list(hooks.call(hooks.definition.shape_messages, view))
    _check_conversation(shown)
    pairs = enumerate(zip(shown, state.view or (), strict=False))
    same = min(len(shown), len(state.view or ()))
    keep = next((index for index, (new, old) in pairs if new is not old and new != old), same)
    parts: list[ViewPart] = []
    for message in shown[keep:]:
        index = history.position(message)
        if index is None:
            stored = to_json(converter.unstructure(message), "A shaped message")
            parts.append(ViewPart(message=converter.structure(stored, Message)))
        elif parts and not parts[-1].message and parts[-1].stop == index:
            parts[-1] = ViewPart(parts[-1].start, index + 1)
        else:
            parts.append(ViewPart(index, index + 1))
    return View(keep, tuple(parts))


def _check_conversation(messages: Sequence[Message]) -> None:
    if not messages or not all(isinstance(message, Message) for message in messages):
        raise ConfigError("shape_messages must return one or more Messages.")
    if problem := unpaired(messages):
        raise ConfigError(f"shape_messages must keep each call with its result, but {problem}.")


def unpaired(messages: Sequence[Message]) -> str | None:
    """What breaks the rule that each call is followed by exactly one result."""
    unanswered: set[str | None] = set()
    for message in (*messages, Message("user")):
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                return f"result {message.tool_call_id!r} has no call"
            unanswered.remove(message.tool_call_id)
        elif unanswered:
            return f"call {unanswered.pop()!r} has no result"
        else:
            unanswered = {call.id for call in message.tool_calls}
    return None
