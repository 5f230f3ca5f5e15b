"""A page of a run's timeline: the intervals that began within a stretch of its snapshots."""

from __future__ import annotations

from itertools import accumulate, pairwise

from attrs import define

from turnwheel import Interval, Store
from turnwheel.history import story
from turnwheel.kernel.state import RunState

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
    found = [
        Bar(each, _kind(each), max((each.end_ms or now_ms) - each.start_ms, 0), each.retries)
        for each in story.stretch(store, shown.id, seqs.start, seqs.stop, shown.seq).intervals
    ]
    place(found)
    return found


def _kind(interval: Interval) -> str:
    if interval.is_summary:
        return "compaction"
    return "timer" if interval.kind == "waiting" and not interval.is_for_person else interval.kind


def place(found: list[Bar]) -> None:
    """No stretch is drawn longer than the longest piece of work, or a wait would hide the rest."""
    longest = max([1, *(bar.ms for bar in found if bar.interval.kind != "waiting")])
    spans = [(bar.interval.start_ms, bar.interval.start_ms + bar.ms) for bar in found]
    times = sorted({time for span in spans for time in span})
    drawn = list(accumulate((min(b - a, longest) for a, b in pairwise(times)), initial=0))
    x = {time: 99 * at / (drawn[-1] or 1) for time, at in zip(times, drawn, strict=False)}
    for bar, (start, end) in zip(found, spans, strict=True):
        bar.left, bar.width = round(x[start], 1), round(max(x[end] - x[start], 1), 1)
