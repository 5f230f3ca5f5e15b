"""What every change has in common."""

from typing import ClassVar

from attrs import define, field

from turnwheel.core.machine import RUN_TABLE
from turnwheel.core.state.run import RunState
from turnwheel.records.runs import ACTIVE, RunStatus


@define
class Change:
    """One transition, and the stored form of a snapshot: its difference from the one before.

    A live run and a reloaded one are built by the same `apply`. It never makes up text, so a
    stored run reads the same in every release.
    """

    trigger: ClassVar[str]
    # A driver was at work until this change, so the time before it counts towards a budget.
    ends_active_time: ClassVar[bool] = False

    seq: int = field(default=0, kw_only=True, eq=False)
    at: int = field(default=0, kw_only=True, eq=False)
    status: RunStatus = field(default=RUN_TABLE.initial, kw_only=True, eq=False)

    def apply(self, state: RunState) -> None:
        """Write the difference into `state`. The table sets the status afterwards."""

    def advance(self, state: RunState) -> None:
        route, driving = RUN_TABLE.route(state.id, state.status, self.trigger), state.driving
        state.seq += 1
        state.updated_at_ms = self.at
        if self.ends_active_time and self.at > driving.counted_to_ms:
            driving.active_ms += self.at - driving.counted_to_ms
            driving.counted_to_ms = self.at
        self.apply(state)
        state.status = route.follow(state)
        if state.status not in ACTIVE:
            driving.is_owned = False

    def later(self, seconds: float | None) -> int | None:
        """The moment that comes `seconds` after this change."""
        return None if seconds is None else self.at + round(seconds * 1000)
