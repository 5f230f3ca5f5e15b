"""Decides what the next model request holds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from attrs import evolve

from turnwheel.definition.agent import CHOICES
from turnwheel.definition.contexts import History
from turnwheel.errors import ConfigError
from turnwheel.kernel.changes import Requested, SummaryRequested, View
from turnwheel.kernel.codec import converter
from turnwheel.kernel.compaction import request_summary, shown_entries
from turnwheel.kernel.paging import READ_RESULT
from turnwheel.kernel.plan import CallHook, Deciding, Facts
from turnwheel.kernel.results import shown_messages
from turnwheel.kernel.state import RequestOptions, RunState, ViewPart
from turnwheel.records.model import Message, ModelSettings
from turnwheel.records.values import to_json

_LEFT_OUT = "(What was attached here is left out, because the request that held it was refused.)"


def next_request(state: RunState, facts: Facts) -> Deciding[Requested | SummaryRequested]:
    definition, compaction = facts.definition, facts.definition.compaction
    model, instructions = state.driving.overrides.model or definition.model, definition.instructions
    toolbox, settings = definition.toolbox, definition.settings
    if callable(model):
        model = yield from _choose("model", state, facts)
    if compaction:
        writer = _after_fallbacks(state, facts, compaction.model or model)
        if summary := request_summary(state, compaction, writer):
            return summary
    if toolbox is None:
        toolbox = facts.chosen_tools = yield from _choose("tools", state, facts)
    if callable(instructions):
        instructions = yield from _choose("instructions", state, facts)
    if callable(settings):
        settings = yield from _choose("settings", state, facts)
    # The paging tool is offered from the start, so that the cached prefix does not change.
    may_clip = compaction and (toolbox or state.conversation.call_ids)
    today = RequestOptions(
        _after_fallbacks(state, facts, model),
        instructions,
        (*toolbox.specs, READ_RESULT) if may_clip else toolbox.specs,
        _without_spent_forcing(state, settings),
        definition.output_shape.schema if definition.output_shape else {},
    )
    change = Requested.between(state.request.options, today)
    entries = shown_entries(state, compaction) if compaction else None
    if definition.shape_messages:
        entries = yield from _shape(state, facts, entries)
    if state.conversation.refused:
        entries = _without_refused_attachments(state, entries)
    change.view = None if entries is None else _as_view(state, entries)
    return change


def _choose(name: str, state: RunState, facts: Facts) -> Deciding[Any]:
    """Ask the hook that stands for an option, and check what it chose."""
    return CHOICES[name]((yield CallHook(getattr(facts.definition, name), (facts.view(state),))))


def _after_fallbacks(state: RunState, facts: Facts, model: str) -> str:
    models = (model, *facts.definition.fallback_models)
    return models[min(state.request.attempts.fallbacks, len(models) - 1)]


def _without_spent_forcing(state: RunState, settings: ModelSettings) -> ModelSettings:
    """A forced call is made once in a user turn. Otherwise the model could never answer."""
    choice, called = settings.tool_choice, state.conversation.turn.tools
    if choice in called or (choice == "required" and called):
        return evolve(settings, tool_choice=None)
    return settings


def _shape(
    state: RunState, facts: Facts, compacted: list[int | Message] | None
) -> Deciding[list[int | Message]]:
    """What the hook shows the model: each message by its index, unless the hook made it."""
    view, hook = facts.view(state), facts.definition.shape_messages
    if compacted is not None:
        requests = [at for at, entry in enumerate(compacted) if entry in view.turn_requests]
        view.messages = History(shown_messages(state, compacted), len(compacted))
        view.turn_requests = requests
    assert hook and isinstance(view.messages, History)
    shown = list((yield CallHook(hook, (view,))))
    _check_conversation(shown)
    entries: list[int | Message] = []
    for message in shown:
        if (index := view.messages.position(message)) is None:
            stored = to_json(converter.unstructure(message), "A shaped message")
            entries.append(converter.structure(stored, Message))
        else:
            entries.append(index if compacted is None else compacted[index])
    return entries


def _without_refused_attachments(
    state: RunState, entries: list[int | Message] | None
) -> list[int | Message]:
    messages, refused = state.conversation.messages, state.conversation.refused
    bad = {each for at in refused for each in (*messages[at].images, *messages[at].files)}

    def shown(entry: int | Message) -> int | Message:
        if isinstance(entry, int):
            return _without_attachments(messages[entry]) if entry in refused else entry
        # A clipped or shaped message has no index, so it is known by what it holds.
        is_clean = bad.isdisjoint((*entry.images, *entry.files))
        return entry if is_clean else _without_attachments(entry)

    return [*map(shown, entries or range(len(messages)))]


def _without_attachments(message: Message) -> Message:
    return evolve(message, content=f"{message.content}\n{_LEFT_OUT}".strip(), images=(), files=())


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
