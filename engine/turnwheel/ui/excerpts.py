"""A page of a run's messages or timeline, read at a cost that does not grow with the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from attrs import Factory, define, evolve

from turnwheel import Interval, Message, ModelRequest, RunNotFound, RunSummary, Store, ToolCall
from turnwheel.history.search import Phrase
from turnwheel.history.story import Call, Story, story_of, stretch
from turnwheel.kernel.results import request_of
from turnwheel.kernel.state import RunState
from turnwheel.records.wording import plain
from turnwheel.runtime.reading import load, on_store

ROWS_PER_PAGE = 30
MOST_ROWS = 300
INNER_CALLS_SHOWN = 12
SNAPSHOTS_PER_PAGE = 100


def page_of(
    total: int, end: int | None, keep: int | None = None, size: int = ROWS_PER_PAGE
) -> range:
    """The page that stops before row `end`, by default the last page.

    An open page asks to `keep` its first row, so that nothing vanishes while it is being read.
    """
    stop = total if end is None else min(max(end, size), total)
    start = stop - size
    if keep is not None and keep >= stop - MOST_ROWS:
        start = min(start, keep)
    return range(max(start, 0), stop)


def _earlier(store: Store, state: RunState) -> Iterator[RunState]:
    """The run at ever earlier snapshots, and last before it began."""
    seq, distance = state.seq - SNAPSHOTS_PER_PAGE, SNAPSHOTS_PER_PAGE
    while seq >= 0:
        yield load(store, state.id, seq)
        distance *= 4
        seq -= distance
    yield RunState(state.id)


def _story_since(store: Store, before: RunState, state: RunState) -> Story:
    return Story.after(before).read(on_store(store.read, state.id, before.seq + 1, state.seq + 1))


def looking_back(store: Store, state: RunState) -> Iterator[Story]:
    """Ever longer stories that end at `state`."""
    return (_story_since(store, before, state) for before in _earlier(store, state))


def latest_request(store: Store, state: RunState) -> ModelRequest | None:
    for story in looking_back(store, state):
        if story.request_seq is not None:
            return request_of(load(store, state.id, story.request_seq))
    return None


class Opening(NamedTuple):
    """What a run is, unless it is a plain root, and what it was first asked."""

    kind: str
    request: str


def opening_of(store: Store, run: RunSummary) -> Opening:
    try:
        if run.parent_id is None:
            request = story_of(run.id, on_store(store.read, run.id, 0, 1)).request
            return Opening("fork" if run.forked_from else "", request)
        state = load(store, run.id, min(run.seq, 1))  # A background run gets its call second.
    except RunNotFound:  # It was deleted after it was listed.
        return Opening("", "")
    if state.origin.background:
        (call,) = state.calls.values()
        return Opening("background call", f"{call.name} {plain(call.asked)}")
    kind = "program" if state.origin.is_program else "sub-agent"
    return Opening(kind, state.conversation.messages[0].content)


class Place(NamedTuple):
    """Where a link has led: a row, and any words in it, with what stands on each side."""

    row: int
    words: tuple[str, str, str] | None = None


class Child(NamedTuple):
    """The run behind a call. A program's comes with its latest calls."""

    state: RunState
    calls: Sequence[Call] = ()


@define
class Excerpt:
    """The messages in `rows` of one of a run's lists, which `source` names.

    The `story` adds tracebacks, timers, summaries and edits. `children` are keyed by call id.
    """

    state: RunState
    source: str
    every: Sequence[Message]
    rows: range
    story: Story = Factory(lambda: Story(""))
    children: dict[str, Child] = Factory(dict)
    found: Place | None = None
    has_links: bool = True  # A run from another store has no page here.

    @property
    def total(self) -> int:
        return len(self.every)

    @property
    def messages(self) -> Sequence[Message]:
        return self.every[self.rows.start : self.rows.stop]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for message in self.messages for call in message.tool_calls]


def row_of(messages: Sequence[Message], call_id: str | None, words: str | None) -> Place | None:
    """The last message that has the words, or failing that belongs to the call."""
    phrase, newest_first = Phrase(words or ""), range(len(messages) - 1, -1, -1)
    for row in newest_first if words else ():
        message = messages[row]
        for text in (message.content, *(plain(call.input) for call in message.tool_calls)):
            if hit := phrase.excerpt(text):
                return Place(row, hit)
    for row in newest_first if call_id else ():
        if call_id in (messages[row].tool_call_id, *(c.id for c in messages[row].tool_calls)):
            return Place(row)
    return None


def messages_in(store: Store, state: RunState, source: str) -> Sequence[Message]:
    if source == "request":
        request = latest_request(store, state)
        return request.messages if request else ()
    return state.conversation.waiting if source == "waiting" else state.conversation.messages


def annotated(store: Store, state: RunState, latest: RunState, rows: range) -> Excerpt:
    """Rows of the conversation as of `state`, with what the record adds to them."""
    for before in _earlier(store, state):
        if len(before.conversation.messages) < rows.start:
            break
    story = _story_since(store, before, state)
    page = Excerpt(state, "conversation", state.conversation.messages, rows, story)
    shown = {call.id for call in page.calls}
    delegated = {call.id for call in story.calls.values() if call.is_delegated} & shown
    for parent in _lineage(store, latest) if delegated else ():
        for call_id, prefix in product(delegated - page.children.keys(), ("sub", "bg")):
            with suppress(RunNotFound):
                page.children[call_id] = _child(store, parent.child_id(call_id, prefix))
    return page


def _child(store: Store, run_id: str) -> Child:
    state = load(store, run_id)
    if not state.origin.is_program:
        return Child(state)
    story = next(looking_back(store, state))
    return Child(state, [*story.calls.values()][-INNER_CALLS_SHOWN:])


def _lineage(store: Store, state: RunState) -> Iterator[RunState]:
    """A run and then its origins, whose sub-agents made the results that it inherited."""
    run_id = state.id
    yield state
    while origin := state.origin.forked_from:
        state = load(store, run_id, origin.seq)
        yield evolve(state, id=origin.run_id)


@define
class Bar:
    """An interval as it is drawn. `left` and `width` are in percent."""

    interval: Interval
    ms: int
    call: Call | None = None
    left: float = 0
    width: float = 0

    @property
    def kind(self) -> str:
        interval = self.interval
        if interval.kind == "waiting" and not interval.is_for_person:
            return "timer"
        return "compaction" if interval.is_summary else interval.kind


def bars(store: Store, shown: RunState, seqs: range, now_ms: int) -> list[Bar]:
    """The intervals that began within a stretch of snapshots."""
    story = stretch(store, shown.id, seqs.start, seqs.stop, shown.seq)
    found = [
        Bar(
            each,
            max((each.end_ms or now_ms) - each.start_ms, 0),
            story.calls.get(each.call_id or ""),
        )
        for each in story.intervals
    ]
    place(found)
    return found


def place(found: list[Bar]) -> None:
    """No stretch is drawn longer than the longest piece of work, or a wait would hide the rest."""
    longest = max([1, *(bar.ms for bar in found if bar.interval.kind != "waiting")])
    spans = [(bar.interval.start_ms, bar.interval.start_ms + bar.ms) for bar in found]
    times = sorted({time for span in spans for time in span})
    drawn = list(accumulate((min(b - a, longest) for a, b in pairwise(times)), initial=0))
    x = {time: 99 * at / (drawn[-1] or 1) for time, at in zip(times, drawn, strict=False)}
    for bar, (start, end) in zip(found, spans, strict=True):
        bar.left, bar.width = round(x[start], 1), round(max(x[end] - x[start], 1), 1)
