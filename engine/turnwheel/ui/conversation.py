"""A page of messages, with what the record adds to them: tracebacks, timers and sub-agents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, define, evolve

from turnwheel import Message, RunNotFound, Store, ToolCall
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load
from turnwheel.ui.looking_back import latest_request, transitions_before

ROWS_PER_PAGE = 30
MOST_ROWS = 300


@define
class Notes:
    """What is known of each call by its id, and the summaries by the count that they stand for."""

    tracebacks: dict[str, str] = Factory(dict)
    wake_times: dict[str, int] = Factory(dict)
    sub_agents: dict[str, RunState] = Factory(dict)
    summaries: dict[int, str] = Factory(dict)


@define
class Excerpt:
    """The messages in `rows` of one of a run's lists, which `source` names."""

    state: RunState
    source: str
    total: int
    rows: range
    messages: Sequence[Message]
    notes: Notes = Factory(Notes)
    has_links: bool = True  # A run from another store has no page here.

    @property
    def calls(self) -> list[ToolCall]:
        return [call for message in self.messages for call in message.tool_calls]


def page_of(total: int, end: int | None, keep: int | None = None) -> range:
    """The page that stops before row `end`, by default the last page.

    An open page asks to `keep` its first row, so that nothing vanishes while it is being read.
    """
    stop = total if end is None else min(max(end, ROWS_PER_PAGE), total)
    start = stop - ROWS_PER_PAGE
    if keep is not None and keep >= stop - MOST_ROWS:
        start = min(start, keep)
    return range(max(start, 0), stop)


def messages_in(store: Store, state: RunState, source: str) -> Sequence[Message]:
    if source == "request":
        request = latest_request(store, state)
        return request.messages if request else ()
    return state.conversation.waiting if source == "waiting" else state.conversation.messages


def excerpt(state: RunState, source: str, messages: Sequence[Message], rows: range) -> Excerpt:
    return Excerpt(state, source, len(messages), rows, messages[rows.start : rows.stop])


def annotated(store: Store, state: RunState, latest: RunState, rows: range) -> Excerpt:
    """Rows of the conversation as of `state`, with their notes."""
    page = excerpt(state, "conversation", state.conversation.messages, rows)
    replies_left = page.total - rows.start  # No more replies than this can concern these rows.
    for each in transitions_before(store, state):
        _take_note(page.notes, each.trigger, each.details)
        replies_left -= each.trigger == "reply"
        if replies_left < 0:
            break
    tasks = [call for call in page.calls if isinstance(call.input, dict) and "input" in call.input]
    for parent in _lineage(store, latest) if tasks else ():
        for call in tasks:
            with suppress(RunNotFound):
                page.notes.sub_agents[call.id] = load(store, parent.child_id(call.id), 0)
        tasks = [call for call in tasks if call.id not in page.notes.sub_agents]
    return page


def _take_note(notes: Notes, trigger: str, details: dict[str, Any]) -> None:
    call_id = details.get("call_id") or details.get("result", {}).get("tool_call_id")
    if details.get("traceback"):
        notes.tracebacks.setdefault(call_id, details["traceback"])
    if trigger == "sleep_call":
        notes.wake_times[call_id] = details["until_ms"]
    if trigger == "compact" and "error" not in details:
        notes.summaries[details["through"]] = details["text"]


def _lineage(store: Store, state: RunState) -> Iterator[RunState]:
    """A run and then its origins, whose sub-agents made the results that it inherited."""
    run_id = state.id
    yield state
    while origin := state.origin.forked_from:
        state = load(store, run_id, origin.seq)
        yield evolve(state, id=origin.run_id)
