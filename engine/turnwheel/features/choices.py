"""The hooks that have a say before each request: options, stop conditions and what is shown."""

from collections.abc import Sequence

from turnwheel.definition.agent import CHOICES
from turnwheel.definition.contexts import History, Selection
from turnwheel.errors import ConfigError
from turnwheel.kernel.codec import converter
from turnwheel.kernel.model_turn import RequestDraft, unpaired
from turnwheel.kernel.plan import Deciding, Facts
from turnwheel.kernel.results import as_sent
from turnwheel.kernel.state import RunState, Stop
from turnwheel.records.model import Message
from turnwheel.records.runs import RUNNING
from turnwheel.records.values import to_json, to_text


def choose(name: str, state: RunState, facts: Facts, draft: RequestDraft) -> Deciding[None]:
    """Ask the hook that stands for an option, and check what it chose."""
    if name == "model" and state.driving.overrides.model:
        return
    hook = getattr(facts.definition, name)
    chosen = CHOICES[name]((yield facts.consult(name, hook, facts.view(state))))
    if name == "tools":
        facts.chosen_tools, chosen = chosen, chosen.specs
    setattr(draft, name, chosen)


def stop_conditions(state: RunState, facts: Facts) -> Deciding[Stop | None]:
    for condition in facts.definition.stop_when if state.status is RUNNING else ():
        if verdict := (yield facts.consult("stop_when", condition, facts.view(state))):
            name = getattr(condition, "__name__", "condition")
            reason = verdict if isinstance(verdict, str) else f"stop_when:{name}"
            return Stop("condition", text=to_text(reason, "A stop reason"))
    return None


def shape_messages(state: RunState, facts: Facts, draft: RequestDraft) -> Deciding[None]:
    draft.entries = yield from shaped(state, facts, draft.attachments_from, draft.entries)


def shaped(
    state: RunState,
    facts: Facts,
    attachments_from: int,
    compacted: list[int | Message] | None,
    for_summary: bool = False,
) -> Deciding[list[int | Message]]:
    """What the hook shows a model: each message by its index, unless the hook made it."""
    view, hook = facts.view(state), facts.definition.shape_messages
    assert hook
    messages = as_sent(state, attachments_from)
    if compacted is not None:
        messages = Selection(messages, compacted)
        view.turn_requests = [at for at, each in enumerate(compacted) if each in view.turn_requests]
    view.messages, view.for_summary = History(messages, len(messages)), for_summary
    shown = list((yield facts.consult("shape_messages", hook, view)))
    if not for_summary:
        _check_conversation(shown)
    entries: list[int | Message] = []
    for message in shown:
        if (index := view.messages.position(message)) is None:
            stored = to_json(converter.unstructure(message), "A shaped message")
            entries.append(converter.structure(stored, Message))
        else:
            entries.append(index if compacted is None else compacted[index])
    return entries


def _check_conversation(messages: Sequence[Message]) -> None:
    if not messages or not all(isinstance(message, Message) for message in messages):
        raise ConfigError("shape_messages must return one or more Messages.")
    if problem := unpaired(messages):
        raise ConfigError(f"shape_messages must keep each call with its result, but {problem}.")
