"""Why a run stopped."""

from __future__ import annotations

from typing import Literal

from attrs import frozen

from turnwheel.records.runs import RunError

StopKind = Literal[
    "cancelled",
    "condition",
    "error",
    "max_steps",
    "max_tokens",
    "max_cost",
    "max_seconds",
    "max_recoveries",
    "parent_budget",
]
HOOK_ERROR = "hook_error"


@frozen
class Stop:
    """A `condition` has the `text` that its hook gave, and a limit has its number."""

    kind: StopKind
    limit: float | None = None
    text: str | None = None
    error: RunError | None = None

    @classmethod
    def failure(cls, error: RunError) -> Stop:
        return cls("error", error=error)

    @property
    def reason(self) -> str:
        """The stop as users read it in `stop_reason`. Nothing in the engine reads it back."""
        if self.error:
            return self.error.kind
        return self.text or (self.kind if self.limit is None else f"{self.kind}:{self.limit:.12g}")
