"""How today's decision differs from a recorded one, in words that many runs can share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from turnwheel.definition.contexts import Selection
from turnwheel.errors import ConfigError
from turnwheel.features.compaction import SummaryRequested
from turnwheel.features.context_edits import apply_edits
from turnwheel.features.forks import IN_A_FORK
from turnwheel.features.unknown_outcomes import ReconcileStarted
from turnwheel.history.text import Rewriter
from turnwheel.kernel.changes import (
    CallHeld,
    CallRefused,
    CallStarted,
    Change,
    Replied,
    Requested,
    Stopped,
)
from turnwheel.kernel.codec import converter
from turnwheel.kernel.results import as_sent
from turnwheel.kernel.state import HOOK_ERROR, RunState, Stop
from turnwheel.kernel.waits import WAITS
from turnwheel.records.model import Message, ToolSpec
from turnwheel.records.runs import RunError

KINDS = (
    *("instructions", "tools", "model", "settings", "messages", "compaction", "arguments"),
    *("gate", "review", "output", "limit", "retry", "tool_result", "program"),
)
_REQUEST_PARTS = {
    "instructions": ("instructions", "the instructions changed"),
    "model": ("model", "the model is now {now}, not {was}"),
    "settings": ("settings", "the settings changed"),
    "output_schema": ("output", "the output schema changed"),
}
_WITHOUT_WORDS = Rewriter(lambda text: "")


class Difference(NamedTuple):
    """`field` is where a snapshot keeps such values. A whole snapshot has none."""

    kind: str
    summary: str
    was: Any
    now: Any
    field: str = ""

    @property
    def is_only_in_wording(self) -> bool:
        was, now = (converter.unstructure(value) for value in (self.was, self.now))
        if self.kind == "tools":
            was, now = ([*value.get("tool", {}).values()] for value in (was, now))
        if self.field:
            was, now = {self.field: was}, {self.field: now}
        return bool(_WITHOUT_WORDS.record(was) == _WITHOUT_WORDS.record(now))


def check_kinds(kinds: Collection[str], name: str) -> frozenset[str]:
    if isinstance(kinds, str):
        raise ConfigError(f"{name} must be a list, as in {name}=[{kinds!r}].")
    if unknown := set(kinds) - set(KINDS):
        raise ConfigError(f"{name} names {min(unknown)!r}. The kinds: {', '.join(KINDS)}.")
    return frozenset(kinds)


def in_decision(state: RunState, recorded: Change, today: Change | None) -> Iterator[Difference]:
    if isinstance(recorded, Requested) and isinstance(today, Requested):
        yield from _in_request(state, recorded, today)
    elif not _is_same_decision(recorded, today := _in_the_records_form(recorded, today)):
        yield Difference(*_name_decision(state, recorded, today), _shown(recorded), _shown(today))


def _in_request(state: RunState, recorded: Requested, today: Requested) -> Iterator[Difference]:
    before, after = (request.options(state.request.options) for request in (recorded, today))
    for name, (kind, summary) in _REQUEST_PARTS.items():
        was, now = getattr(before, name), getattr(after, name)
        if was != now:
            yield Difference(kind, summary.format(was=was, now=now), was, now, name)
    if before.tools != after.tools:
        yield from _in_tools(before.tools, after.tools)
    if recorded.view or today.view or recorded.attachments_from != today.attachments_from:
        was, now = (_messages_of(state, request) for request in (recorded, today))
        if was != now:
            yield Difference("messages", "the model is shown other messages", was, now, "history")


def _messages_of(state: RunState, request: Requested) -> list[Message]:
    sent = as_sent(state, request.attachments_from)
    return list(Selection(sent, request.view.entries(state)) if request.view else sent)


def _in_tools(before: Sequence[ToolSpec], after: Sequence[ToolSpec]) -> Iterator[Difference]:
    old, new = ({tool.id: tool for tool in tools} for tools in (before, after))
    for id in old | new:
        was, now = old.get(id), new.get(id)
        if was == now:
            continue
        if not (was and now):
            summary = f"{id} is {'now' if now else 'no longer'} offered"
        elif was.parameters == now.parameters:
            summary = f"{id} has another description"
        else:
            summary = f"{id} has other parameters"
        shown = ({"tool": {id: tool} if tool else {}} for tool in (was, now))
        yield Difference("tools", summary, next(shown), next(shown), "tools")
    if [id for id in old if id in new] != [id for id in new if id in old]:
        orders = ({"tool": {"order": {"id": " ".join(ids)}}} for ids in (old, new))
        yield Difference(
            "tools", "the tools are in another order", next(orders), next(orders), "tools"
        )


def _name_decision(state: RunState, recorded: Change, today: Change | None) -> tuple[str, str]:
    if isinstance(today, Stopped):
        return "limit", f"the run now stops with {today.stop.reason}"
    if isinstance(recorded, Stopped):
        return "limit", f"the run no longer stops with {recorded.stop.reason}"
    if today is None:
        return "limit", "the run now waits"
    if SummaryRequested in (type(recorded), type(today)):
        if type(recorded) is type(today):
            return "compaction", "the conversation is summarised in another way"
        when = "now" if isinstance(today, SummaryRequested) else "no longer"
        return "compaction", f"the conversation is {when} summarised here"
    tool = _tool_of(state, today) or _tool_of(state, recorded) or "a call"
    match recorded, today:
        case CallRefused(), CallRefused():
            return "arguments", f"{tool} is refused for another reason"
        case _, CallRefused():
            return "arguments", f"{tool} is now refused"
        case CallRefused(), _:
            return "arguments", f"{tool} is no longer refused"
        case _ if _inputs_differ(recorded, today):
            return "arguments", f"{tool} gets other arguments"
        case CallHeld(), CallHeld() if recorded.pending.kind == today.pending.kind:
            return "gate", f"{tool} {WAITS[today.pending.kind].phrase} on other terms"
        case _, CallHeld():
            return "gate", f"{tool} now {WAITS[today.pending.kind].phrase}"
        case CallHeld(), _:
            return "gate", f"{tool} no longer {WAITS[recorded.pending.kind].phrase}"
    return "gate", f"{tool} is handled in another way"


def _tool_of(state: RunState, change: Change) -> str | None:
    match change:
        case CallHeld():
            return change.pending.call.name
        case CallRefused():
            return change.result.name
        case CallStarted() | ReconcileStarted():
            return state.calls[change.call_id].name
    return None


def _in_the_records_form(recorded: Change, today: Change | None) -> Change | None:
    """Format 1 asked its questions with no final arguments, and with no mark of a fork."""
    match recorded, today:
        case CallHeld(final=False), CallHeld(final=True):
            reason = today.pending.reason.removeprefix(f"{IN_A_FORK}. ")
            return CallHeld(evolve(today.pending, call=recorded.pending.call, reason=reason))
    return today


def _is_same_decision(recorded: Change, today: Change | None) -> bool:
    """Format 1 recorded no final arguments, and took an idempotent tool for a harmless one."""
    match recorded, today:
        case CallStarted(), CallStarted():
            return recorded.raw or not _inputs_differ(recorded, today)
        case CallStarted(raw=True, idempotent=True), CallHeld():
            return today.pending.kind == "interrupted" or today.pending.reason == IN_A_FORK
        case CallHeld(), CallHeld():
            if recorded.pending.kind == today.pending.kind == "interrupted":
                return True
        case Stopped(stop=Stop(error=RunError() as was)), Stopped(
            stop=Stop(error=RunError() as now)
        ):
            if was.kind == now.kind == HOOK_ERROR:  # Formats 1 and 2 did not name the hook.
                return (
                    was.message.partition(" failed: ")[2] == now.message.partition(" failed: ")[2]
                )
    return recorded == today


def _inputs_differ(recorded: Change, today: Change | None) -> bool:
    match recorded, today:
        case CallStarted(), CallStarted():
            return recorded.input != today.input
        case CallHeld(), CallHeld():
            return recorded.final and recorded.pending.call != today.pending.call
    return False


def in_reply(recorded: Replied, today: Replied) -> Iterator[Difference]:
    if (judged := evolve(today, review=recorded.review)) != recorded:
        summary = "an answer is judged in another way"
        yield Difference("output", summary, _shown(recorded), _shown(judged))
    if today.review != recorded.review:
        summary = f"a reply {'now' if today.review else 'no longer'} needs review"
        if today.review and recorded.review:
            summary = "a reply needs review on other terms"
        reviewed = evolve(recorded, review=today.review)
        yield Difference("review", summary, _shown(recorded), _shown(reviewed))


def in_failure(recorded: Change, today: Change) -> Iterator[Difference]:
    if type(today) is not type(recorded):
        kind = "compaction" if "overflow" in (today.trigger, recorded.trigger) else "retry"
        summary = f"a model's failure now leads to {today.trigger}, not {recorded.trigger}"
        yield Difference(kind, summary, _shown(recorded), _shown(today))


def in_result(state: RunState, tool: str, recorded: Change, today: Change) -> Iterator[Difference]:
    """Compares what an outcome does to the run, without the parts that differ from try to try."""
    was, now = (
        {
            **{k: v for k, v in _shown(change).items() if k in ("trigger", "result", "call_id")},
            "context": apply_edits(state.context, getattr(change, "edits", ())),
        }
        for change in (recorded, today)
    )
    if was != now:
        yield Difference("tool_result", f"{tool} gives another result", was, now)


def _shown(change: Change | None) -> dict[str, Any]:
    if change is None:
        return {"trigger": None}
    data = {"trigger": change.trigger, **converter.unstructure(change)}
    if isinstance(change, Stopped):
        data["reason"] = change.stop.reason
    not_decided = ("seq", "at", "status", "starts_at_once")
    return {key: value for key, value in data.items() if key not in not_decided}
