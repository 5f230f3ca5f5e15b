"""A page of a run's timeline: the intervals that began within a stretch of its snapshots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

from attrs import define

from turnwheel import Interval, Store
from turnwheel.history.history import Timeline
from turnwheel.kernel.changes import Change
from turnwheel.kernel.codec import follow
from turnwheel.kernel.state import RunState
from turnwheel.runtime.reading import load, on_store

SNAPSHOTS_PER_PAGE = 100


@define
class Bar:
    """An interval as it is drawn. `left` and `width` are in percent."""

    interval: Interval
    kind: str
    ms: int
    retries: int
    left: float = 0
    width: float = 0


def stretch(seq: int, end: int | None) -> range:
    """The snapshots of the page that stops before `end`, by default the page that holds `seq`."""
    stop = seq + 1 if end is None else min(max(end, SNAPSHOTS_PER_PAGE), seq + 1)
    return range(max(stop - SNAPSHOTS_PER_PAGE, 0), stop)


def bars(store: Store, shown: RunState, seqs: range, now_ms: int) -> list[Bar]:
    # Beginning one snapshot early keeps out the intervals that belong to the page before.
    state = load(store, shown.id, seqs.start - 2) if seqs.start > 1 else RunState(shown.id)
    built, triggers = Timeline(), {}
    retries: Counter[int] = Counter()
    for change in _changes(store, state, shown.seq):
        built.update(state, change)
        triggers[state.seq] = change.trigger
        still_open = [built.intervals[index].seq for index in built.running.values()]
        retries.update(still_open if change.trigger == "retry" else ())
        if state.seq >= seqs.stop and not any(seq in seqs for seq in still_open):
            break
    found = [
        Bar(
            each,
            _kind(each, triggers[each.seq]),
            max((each.end_ms or now_ms) - each.start_ms, 0),
            retries[each.seq],
        )
        for each in built.intervals
        if each.seq in seqs
    ]
    place(found)
    return found


def _changes(store: Store, state: RunState, last: int) -> Iterator[Change]:
    for start in range(state.seq + 1, last + 1, SNAPSHOTS_PER_PAGE):
        stop = min(start + SNAPSHOTS_PER_PAGE, last + 1)
        yield from follow(state, on_store(store.read, state.id, start, stop))


def _kind(interval: Interval, began_with: str) -> str:
    if began_with == "request_summary":
        return "compaction"
    return "timer" if (interval.kind, interval.name) == ("waiting", "timer") else interval.kind


def place(found: list[Bar]) -> None:
    """No stretch is drawn longer than the longest piece of work, or a wait would hide the rest."""
    longest = max([1, *(bar.ms for bar in found if bar.interval.kind != "waiting")])
    spans = [(bar.interval.start_ms, bar.interval.start_ms + bar.ms) for bar in found]
    times = sorted({time for span in spans for time in span})
    drawn = list(accumulate((min(b - a, longest) for a, b in pairwise(times)), initial=0))
    x = {time: 99 * at / (drawn[-1] or 1) for time, at in zip(times, drawn, strict=False)}
    for bar, (start, end) in zip(found, spans, strict=True):
        bar.left, bar.width = round(x[start], 1), round(max(x[end] - x[start], 1), 1)
