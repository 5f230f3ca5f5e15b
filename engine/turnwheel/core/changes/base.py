"""What every change has in common."""

from typing import ClassVar

from attrs import define, field

from turnwheel.core.machine import INITIAL, move
from turnwheel.core.state import RunState
from turnwheel.records.runs import ACTIVE, RunStatus


@define
class Change:
    """One transition, and the stored form of a snapshot: its difference from the one before.

    A live run and a reloaded one are built by the same `apply`. It never makes up text, so a
    stored run reads the same in every release.
    """

    trigger: ClassVar[str]
    timed: ClassVar[bool] = False  # made by a driver at work, so the time since counts as active

    seq: int = field(default=0, kw_only=True, eq=False)
    at: int = field(default=0, kw_only=True, eq=False)
    status: RunStatus = field(default=INITIAL, kw_only=True, eq=False)

    def apply(self, state: RunState) -> None:
        """Write the difference into `state`. The machine sets the status afterwards."""

    def advance(self, state: RunState) -> None:
        state.seq += 1
        state.updated_at_ms = at = self.at
        if self.timed and at > state.timed_to_ms:
            state.active_ms += at - state.timed_to_ms
            state.timed_to_ms = at
        move(state, self.trigger, self.apply)
        if state.status not in ACTIVE:
            state.owned = False
