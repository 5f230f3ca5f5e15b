"""Geometry for the state diagram and the timeline. The templates turn it into SVG."""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from turnwheel import Interval, RunStatus
from turnwheel.core.machine import RUN_TABLE

_RADIUS = complex(130, 108)
_CLEARANCE = complex(58, 17)  # half a state's box, and a margin


def _place(index: int) -> complex:
    turn = cmath.rect(1, cmath.tau * (index / len(RunStatus) - 1 / 4))
    return complex(round(turn.real * _RADIUS.real), round(turn.imag * _RADIUS.imag))


def _path(start: complex, end: complex) -> str:
    """From the edge of one box to another's, keeping right so that opposite arrows pass."""
    way = (end - start) / abs(end - start)
    inset = way / max(abs(way.real) / _CLEARANCE.real, abs(way.imag) / _CLEARANCE.imag)
    a, b = start + inset + way * 4j, end - inset + way * 4j
    return f"M{a.real:.0f} {a.imag:.0f}L{b.real:.0f} {b.imag:.0f}"


STATES = {status: _place(index) for index, status in enumerate(RunStatus)}
ARROWS = [
    (a, b, triggers, _path(STATES[a], STATES[b])) for (a, b), triggers in RUN_TABLE.edges().items()
]


def bars(intervals: Sequence[Interval], now: int) -> Iterator[tuple[Interval, int, float, float]]:
    """Each interval with its milliseconds, and its left edge and width in percent.

    No stretch is drawn longer than the longest piece of work, or a day's wait would hide the rest.
    """
    spans = [(each, max(each.end_ms or now, each.start_ms)) for each in intervals]
    work = [end - each.start_ms for each, end in spans if each.kind != "waiting"]
    longest = max([1, *work])
    times = sorted({time for each, end in spans for time in (each.start_ms, end)})
    drawn = list(accumulate((min(b - a, longest) for a, b in pairwise(times)), initial=0))
    x = {time: 99 * at / (drawn[-1] or 1) for time, at in zip(times, drawn, strict=False)}
    for each, end in spans:
        left = x[each.start_ms]
        yield each, end - each.start_ms, round(left, 1), round(max(x[end] - left, 1), 1)
