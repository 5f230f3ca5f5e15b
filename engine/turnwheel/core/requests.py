"""Decides what the next model request holds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from attrs import evolve

from turnwheel.core.changes import Requested
from turnwheel.core.changes.steps import View
from turnwheel.core.effects import CallHook, Deciding
from turnwheel.core.facts import Facts
from turnwheel.core.snapshots import converter
from turnwheel.core.state.requests import ViewPart
from turnwheel.core.state.run import RunState
from turnwheel.definition.agent import CHOICES
from turnwheel.definition.contexts import History
from turnwheel.errors import ConfigError
from turnwheel.records.model import Message, ModelSettings
from turnwheel.records.values import to_json


def next_request(state: RunState, facts: Facts) -> Deciding[Requested]:
    definition, before = facts.definition, state.request.options
    chosen: dict[str, Any] = {}
    for name, check in CHOICES.items():
        value = (name == "model" and state.driving.overrides.model) or getattr(definition, name)
        if callable(value):
            value = check((yield CallHook(value, (facts.view(state),))))
        chosen[name] = value
    if callable(definition.tools):
        facts.chosen_tools = chosen["tools"]
    models = (chosen["model"], *definition.fallback_models)
    today = {
        "model": models[min(state.request.attempts.fallbacks, len(models) - 1)],
        "instructions": chosen["instructions"],
        "tools": (yield from facts.toolbox(state)).specs,
        "settings": _without_spent_forcing(state, chosen["settings"]),
        "output_schema": definition.output_shape.schema if definition.output_shape else {},
    }
    change = Requested(**{k: value for k, value in today.items() if value != getattr(before, k)})
    if definition.shape_messages:
        change.view = _as_view(state, (yield from _shape(state, facts)))
    return change


def _without_spent_forcing(state: RunState, settings: ModelSettings) -> ModelSettings:
    """A forced call is made once in a user turn. Otherwise the model could never answer."""
    choice, called = settings.tool_choice, state.conversation.turn.tools
    if choice in called or (choice == "required" and called):
        return evolve(settings, tool_choice=None)
    return settings


def _shape(state: RunState, facts: Facts) -> Deciding[list[int | Message]]:
    """What the hook shows the model: each message by its index, unless the hook made it."""
    view, hook = facts.view(state), facts.definition.shape_messages
    assert hook and isinstance(view.messages, History)
    shown = list((yield CallHook(hook, (view,))))
    _check_conversation(shown)
    entries: list[int | Message] = []
    for message in shown:
        if (index := view.messages.position(message)) is None:
            stored = to_json(converter.unstructure(message), "A shaped message")
            entries.append(converter.structure(stored, Message))
        else:
            entries.append(index)
    return entries


def _as_view(state: RunState, entries: list[int | Message]) -> View:
    """The entries by reference to the previous request, so that no message is stored again."""
    pairs = zip(entries, state.request.view or (), strict=False)
    keep = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    parts: list[ViewPart] = []
    for entry in entries[keep:]:
        if isinstance(entry, Message):
            parts.append(ViewPart(message=entry))
        elif parts and not parts[-1].message and parts[-1].stop == entry:
            parts[-1] = ViewPart(parts[-1].start, entry + 1)
        else:
            parts.append(ViewPart(entry, entry + 1))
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
