"""Puts a run's recorded facts to the core under today's definition, and compares its decisions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, define, field, frozen

from turnwheel.definition.tools import Tool
from turnwheel.errors import ConfigError, RunNotFound
from turnwheel.features.sub_agents import SubAgent
from turnwheel.history import differences
from turnwheel.history.differences import Difference
from turnwheel.history.live_tools import run_live
from turnwheel.history.story import Transition, transitions
from turnwheel.history.text import PROMPTS_KEPT, REDACTED, diff
from turnwheel.kernel.calls import screen
from turnwheel.kernel.changes import (
    CallHeld,
    CallResult,
    CallStarted,
    Change,
    GaveUp,
    Replied,
    Role,
    Stopped,
)
from turnwheel.kernel.codec import decode, fold, parse, restore
from turnwheel.kernel.decide import decide, next_undecided
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.model_turn import after_failure, judge, next_request
from turnwheel.kernel.plan import Facts, plan_for
from turnwheel.kernel.results import result_of
from turnwheel.kernel.state import IN_FLIGHT, UNDECIDED, RunState
from turnwheel.records.runs import AWAITING_TOOLS, RUNNING, RunResult
from turnwheel.records.secrets import describe
from turnwheel.runtime.io import BLOCKING, finish, resolved
from turnwheel.runtime.parts import AgentParts

# Today's change in place of a recorded one, and how the two differ.
Finding = tuple[Change | None, Iterable[Difference]]
_NOTHING: Finding = None, ()


@frozen
class Divergence:
    """A place where today's code does not do what the record shows.

    `kind` is `instructions`, `tools`, `model`, `settings`, `messages`, `compaction`, `gate`,
    `arguments`, `review`, `output`, `limit`, `retry` or `tool_result`. `summary` says what changed
    in a few words. `run_id` may be a sub-agent's.
    """

    run_id: str
    seq: int
    step: int
    kind: str
    diff: str
    summary: str = ""

    def __str__(self) -> str:
        where = f"step {self.step} (snapshot {self.seq})"
        return f"Run {self.run_id} diverges at {where}: {self.kind}\n{self.summary}\n{self.diff}"


@frozen
class ReplayReport:
    """`divergence` is the first of `divergences`, and `result` the run as far as that.

    `checked` decisions were compared. The `skipped` snapshots were made by other code, before a
    fork or an import. `unchecked` says in words what was left out.
    """

    divergence: Divergence | None
    result: RunResult[Any]
    divergences: list[Divergence] = Factory(list)
    ignored: list[Divergence] = Factory(list)
    checked: int = 0
    skipped: list[int] = Factory(list)
    unchecked: list[str] = Factory(list)


@define
class ReplayOptions:
    """What the replays of one request share. `ran` collects the live tools that have run."""

    live_tools: Collection[str] = ()
    ignore: Collection[str] = ()
    deps: Any = field(default=None, repr=False)
    ran: set[str] = Factory(set)


def check_all_ran(live_tools: Collection[str], ran: set[str]) -> None:
    if idle := set(live_tools) - ran:
        raise ConfigError(
            f"live_tools names {min(idle)!r}, but it never ran, so nothing of it was checked. "
            "Leave it out, or replay a run in which that tool itself gave a result."
        )


class Replay(Iterator[Transition]):
    """A replay that goes one transition at a time, and stops before the first divergence.

    `finish` goes on past it, following the record.
    """

    def __init__(
        self,
        agent: AgentParts,
        run_id: str,
        read: Callable[[str], Sequence[bytes]],
        options: ReplayOptions,
        parent: Replay | None = None,
    ) -> None:
        self.divergences: list[Divergence] = parent.divergences if parent else []
        self._ignored: list[Divergence] = parent._ignored if parent else []
        self._agent, self._options, self._parent = agent, options, parent
        self._read, self._snapshots = read, read(run_id)
        self._state = RunState(run_id)
        agent.check_owns(fold(run_id, self._snapshots[:1]))
        self._facts = Facts(agent.definition, self._state, self._deps())
        self._agreed: RunResult[Any] | None = None
        self._latest: dict[str, Difference] = {}
        self._checked = self._skipped = 0
        self._steps = self._walk()

    def _deps(self) -> Any:
        agent, parent = self._agent, self._parent
        if not parent and self._options.deps is not None:
            return self._options.deps
        if agent.deps is None:
            return parent._facts.deps if parent else None
        state = fold(self._state.id, self._snapshots)
        if state.driving.has_own_deps and not agent.makes_deps:
            return None
        try:
            return finish(agent.deps_for(BLOCKING, state, None))
        except Exception as error:
            cause = f"{type(error).__name__}: {describe(error)}"
            raise ConfigError(f"The deps function failed for run {state.id!r}. {cause}") from error

    @property
    def divergence(self) -> Divergence | None:
        """The first divergence so far."""
        return self.divergences[0] if self.divergences else None

    @property
    def result(self) -> RunResult[Any]:
        """The run after the latest transition that agreed with the record."""
        return self._agreed or result_of(self._state)

    def __next__(self) -> Transition:
        if not self.divergences:
            seq = next(self._steps)
            if not self.divergences:
                return transitions(self._state.id, [self._snapshots[seq]], seq)[0]
        raise StopIteration

    def finish(self) -> ReplayReport:
        """Go on to the end. A live tool that never ran is an error."""
        report = self.report()
        check_all_ran(self._options.live_tools, self._options.ran)
        return report

    def report(self) -> ReplayReport:
        """`finish`, for one run of many, in which a live tool need not have run."""
        for _ in self._steps:
            pass
        unchecked = []
        if self._skipped:
            how = "forked" if self._state.origin.forked_from else "imported"
            unchecked.append(f"snapshots 0 to {self._skipped - 1}, from before the run was {how}")
        if redacted := self._state.origin.labels.get(REDACTED):
            what = "" if redacted == PROMPTS_KEPT else "instructions, tool descriptions, "
            unchecked.append(f"the wording of {what}reasons and results, which is redacted")
            if self._agent.definition.compaction:
                unchecked.append("where the run is summarised, since redaction changes its size")
        return ReplayReport(
            self.divergence,
            self.result,
            self.divergences,
            self._ignored,
            self._checked,
            list(range(self._skipped)),
            unchecked,
        )

    def _walk(self) -> Iterator[int]:
        state = self._state
        self._skipped = self._last_fork()
        for seq, snapshot in enumerate(self._snapshots):
            change = decode(state, seq, snapshot)
            if (check := _CHECKS.get(change.role)) and seq >= self._skipped:
                if state.driving.drives:
                    self._checked += 1
                    change = self._take(change, *check(self, change))
                else:  # An import from the crate has steps that no driver of ours took.
                    self._skipped = seq + 1
            self._apply(change)
            yield seq

    def _take(self, recorded: Change, today: Change | None, found: Iterable[Difference]) -> Change:
        """Note the differences, and return the change to follow."""
        for difference in found:
            if not self._is_repeat(difference) and self._counts(difference):
                self._latest[difference.summary] = difference
                self._note(recorded.seq, difference)
        if self.divergences and not self._agreed:
            self._agreed = result_of(self._state)
        return recorded

    def _is_repeat(self, difference: Difference) -> bool:
        """A changed prompt or window differs at every step, and is reported once."""
        latest = self._latest.get(difference.summary)
        return latest is not None and (difference.kind == "messages" or latest == difference)

    def _apply(self, change: Change) -> None:
        restore(self._state, change)
        if change.role == "outside":  # It may have brought a budget, or made the run a fork.
            self._facts.plan = plan_for(self._agent.definition, self._state)

    def _counts(self, difference: Difference) -> bool:
        """Today's code cannot match the stand-ins of a redacted run word for word."""
        redacted = self._state.origin.labels.get(REDACTED)
        if redacted and difference.kind == "compaction":
            return False
        is_intact = redacted == PROMPTS_KEPT and difference.kind in ("instructions", "tools")
        return not redacted or is_intact or not difference.is_only_in_wording

    def _note(self, seq: int, difference: Difference) -> None:
        state, (kind, summary, was, now, _) = self._state, difference
        step = state.conversation.step_count - (state.status is AWAITING_TOOLS)
        if self._parent:
            summary = f"in {state.origin.agent_id}, {summary}"
        found = Divergence(
            state.id, seq, step, kind, diff(was, now, ("recorded", "today")), summary
        )
        (self._ignored if kind in self._options.ignore else self.divergences).append(found)

    def _last_fork(self) -> int:
        candidates = (seq for seq, data in enumerate(self._snapshots) if b'"fork"' in data)
        parsed = (parse(self._state.id, seq, self._snapshots[seq]) for seq in candidates)
        return max((data["seq"] for data in parsed if data["trigger"] == "fork"), default=0)

    def _decided(self) -> Change | None:
        decision = resolved(decide(self._state, self._facts, sys.maxsize))
        return decision.change if decision else None

    def _decided_without_limits(self) -> Change | None:
        state, facts = self._state, self._facts
        with suppress(Exception):  # A hook that fails has been reported as the stop.
            if state.status is RUNNING:
                return resolved(next_request(state, facts))
            if call := next_undecided(state):
                return resolved(screen(state, facts, call)).change
        return None

    def _decision(self, recorded: Change) -> Finding:
        state = self._state
        if _is_a_fact(state, recorded):
            return _NOTHING
        today = self._decided()
        found = [*differences.in_decision(state, recorded, today)]
        if isinstance(today, Stopped) and not isinstance(recorded, Stopped):
            # A new limit must not hide what else has changed.
            if behind := self._decided_without_limits():
                found += differences.in_decision(state, recorded, behind)
        elif found and _has_a_fresh_default(recorded, today, self._decided):
            found = []
        if isinstance(recorded, CallStarted):
            self._replay_child(recorded.call_id)
        return today, found

    def _tool(self, name: str) -> Tool | None:
        try:
            return resolved(self._facts.toolbox(self._state)).get(name)
        except Exception:  # The hook that chooses the tools failed, which has been reported.
            return None

    def _replay_child(self, call_id: str) -> None:
        call = self._state.calls[call_id]
        tool = self._tool(call.name)
        if tool and isinstance(tool.execute, SubAgent) and not call.tries:
            child_id = self._state.child_id(call_id)
            try:
                child = type(self)(tool.execute.parts, child_id, self._read, self._options, self)
            except RunNotFound:  # The run stopped before the child was made.
                return
            self._checked += child.report().checked

    def _reply(self, recorded: Replied) -> Finding:
        today = resolved(judge(self._state, self._facts, recorded.response))
        assert isinstance(today, Replied)
        today.response = recorded.response
        return today, differences.in_reply(recorded, today)

    def _failure(self, recorded: GaveUp) -> Finding:
        today = after_failure(self._state, self._facts, recorded.error, 0)
        return today, differences.in_failure(recorded, today)

    def _result(self, recorded: CallResult) -> Finding:
        state = self._state
        call = state.calls[recorded.result.tool_call_id or ""]
        if call.phase in UNDECIDED and not call.child:
            # The core itself answers a call for more of a clipped result. Redaction has
            # replaced the id that such a call names.
            return _NOTHING if REDACTED in state.origin.labels else self._decision(recorded)
        is_live = call.name in self._options.live_tools
        if not is_live or call.child or call.phase is Phase.RECONCILING:
            return _NOTHING
        if not (tool := self._tool(call.name)) or not tool.execute:
            return _NOTHING
        self._options.ran.add(call.name)
        # There is no timeout, so that a breakpoint can take its time.
        today = run_live(state, self._facts, tool, call, recorded.at, None)
        return today, differences.in_result(state, call.name, recorded, today)


def _is_a_fact(state: RunState, recorded: Change) -> bool:
    """Whether the change came from outside the run, and so was not the core's to decide."""
    if isinstance(recorded, Stopped):
        return recorded.stop.kind in ("cancelled", "parent_budget")
    if isinstance(recorded, CallHeld):
        return state.calls[recorded.pending.call.id].phase in IN_FLIGHT
    return False


def _has_a_fresh_default(
    recorded: Change, today: Change | None, decide_again: Callable[[], Change | None]
) -> bool:
    """A default such as a fresh id makes a call's arguments differ every time."""
    is_a_call = isinstance(recorded, CallStarted | CallHeld)
    return is_a_call and type(today) is type(recorded) and decide_again() != today


_CHECKS: dict[Role, Callable[[Replay, Any], Finding]] = {
    "decision": Replay._decision,
    "failure": Replay._failure,
    "reply": Replay._reply,
    "result": Replay._result,
}
