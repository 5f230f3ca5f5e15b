"""Geometry for the state diagram. A template turns it into SVG."""

from __future__ import annotations

import cmath

from turnwheel import RunStatus
from turnwheel.kernel.machine import RUN_TABLE

_RADIUS = complex(130, 108)
_CLEARANCE = complex(58, 17)  # This is half a state's box, plus a margin.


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
