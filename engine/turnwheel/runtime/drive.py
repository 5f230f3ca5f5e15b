"""One owner's hold on one run, from its first commit until the run pauses or ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import Factory, define, field, frozen

from turnwheel.kernel.limits import check_budget
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import Answers, Overrides, RunState, Spending
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import Audience, Tracer
from turnwheel.runtime.parts import AgentParts


@frozen(kw_only=True)
class Inputs:
    """What the caller of a drive brings to it. `context` has the top-level keys to set."""

    overrides: Overrides | None = None
    answers: Sequence[Answers] = ()
    context: dict[str, Any] | None = None
    deps: Any = field(default=None, repr=False)


@define(eq=False)
class Drive:
    """`children` are the drives of the sub-agents in flight, by call id.

    A drive `has_failed` once an exception is ending it. Its sub-agents then start nothing more.
    """

    agent: AgentParts
    journal: Journal
    audience: Audience
    parent: Drive | None = None
    facts: Facts = Factory(lambda drive: Facts(drive.agent.definition), takes_self=True)
    children: dict[str, Drive] = Factory(dict)
    has_failed: bool = False
    io: IO = field(init=False)
    state: RunState = field(init=False)
    tracer: Tracer | None = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.io, self.state = self.audience.io, self.journal.state
        self.tracer = self.agent.tracer or (self.parent.tracer if self.parent else None)

    @property
    def must_leave(self) -> bool:
        """Whether to start nothing more, because nobody waits for the result any longer."""
        parent = self.parent
        if parent is None:
            return self.audience.has_left
        return parent.has_failed or parent.must_leave

    def ancestors(self) -> Iterator[Drive]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    def is_family_over_budget(self) -> bool:
        """Whether a budget above is spent, or this run's own with its sub-agents in flight."""
        if not (self.parent or self.children):
            return False
        sharing = [self, *self.ancestors()] if self.children else self.ancestors()
        return any(drive._has_spent_its_budget() for drive in sharing)

    def _has_spent_its_budget(self) -> bool:
        budget, driving = self.facts.budget(self.state), self.state.driving
        if budget is None:
            return False
        active_ms = driving.active_ms + self.journal.clock() - driving.counted_to_ms
        return check_budget(budget, self._spending(), active_ms / 1000) is not None

    def _spending(self) -> Spending:
        """What the run has used, with what its sub-agents in flight have not yet reported."""
        total = self.state.spending
        for call_id, child in list(self.children.items()):
            if (call := self.state.calls.get(call_id)) and call.child:
                total += child._spending() - call.child.spending
        return total
