"""Puts a run's recorded facts to the core under today's definition, and compares its decisions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from attrs import evolve, frozen

from turnwheel.core import changes, outcomes, replies
from turnwheel.core.changes import Change
from turnwheel.core.context_edits import apply_edits
from turnwheel.core.decide import decide
from turnwheel.core.effects import Deciding
from turnwheel.core.facts import Facts
from turnwheel.core.machine import Phase
from turnwheel.core.reports import result_of, shown_messages
from turnwheel.core.screening import IN_A_FORK
from turnwheel.core.snapshots import converter, decode, fold, parse, restore
from turnwheel.core.state.calls import IN_FLIGHT
from turnwheel.core.state.run import RunState
from turnwheel.debug.diffs import diff
from turnwheel.debug.history import Transition, transition
from turnwheel.errors import RunNotFound
from turnwheel.records.model import ToolSpec
from turnwheel.records.runs import RunResult, RunStatus
from turnwheel.records.values import copy_json
from turnwheel.runtime.io import BLOCKING, finish, resolve
from turnwheel.runtime.parts import AgentParts, SubAgent
from turnwheel.runtime.user_code import UserCall

T = TypeVar("T")
_NAMES = ("recorded", "today")
_Difference = tuple[str, Any, Any]
_REQUEST_KINDS = {
    "instructions": "instructions",
    "tools": "tools",
    "model": "model",
    "settings": "settings",
    "output_schema": "output",
}


@frozen
class Divergence:
    """The first place where today's code does not do what the record shows.

    `kind` is `instructions`, `tools`, `model`, `settings`, `messages`, `gate`, `arguments`,
    `review`, `output`, `limit`, `retry` or `tool_result`. `run_id` may be a sub-agent's.
    """

    run_id: str
    seq: int
    step: int
    kind: str
    diff: str

    def __str__(self) -> str:
        where = f"step {self.step} (snapshot {self.seq})"
        return f"Run {self.run_id} diverges at {where}: {self.kind}\n{self.diff}"


@frozen
class ReplayReport:
    """`result` is the run as far as the replay agreed with the record."""

    divergence: Divergence | None
    result: RunResult[Any]


class Replay(Iterator[Transition]):
    """A replay that goes one transition at a time, and stops before the first divergence."""

    def __init__(
        self,
        agent: AgentParts,
        run_id: str,
        read: Callable[[str], Sequence[bytes]],
        live_tools: Collection[str] = (),
        deps: Any = None,
        parent_deps: Any = None,
    ) -> None:
        self.divergence: Divergence | None = None
        self._read, self._live_tools = read, live_tools
        self._snapshots = read(run_id)
        self._state = RunState(run_id)
        agent.check_owns(fold(run_id, self._snapshots[:1]))
        if deps is None:
            deps = self._agents_deps(agent) if agent.deps is not None else parent_deps
        self._facts = Facts(agent.definition, deps)
        self._steps = self._walk()

    def _agents_deps(self, agent: AgentParts) -> Any:
        state = fold(self._state.id, self._snapshots)
        if state.driving.has_own_deps and not agent.makes_deps:
            return None
        return finish(agent.deps_for(BLOCKING, state, None))

    @property
    def result(self) -> RunResult[Any]:
        """The run after the latest transition."""
        return result_of(self._state)

    def __next__(self) -> Transition:
        seq = next(self._steps)
        return transition(self._state.id, seq, self._snapshots[seq])

    def finish(self) -> ReplayReport:
        """Go on to the end, or to the first divergence."""
        for _ in self._steps:
            pass
        return ReplayReport(self.divergence, self.result)

    def _walk(self) -> Iterator[int]:
        state = self._state
        # A fork's inherited history and a foreign import were made by other code.
        inherited = self._last_fork()
        for seq, snapshot in enumerate(self._snapshots):
            recorded = decode(state, seq, snapshot)
            check = (
                _CHECKS.get(recorded.trigger) if seq > inherited and state.driving.drives else None
            )
            if check and (found := check(self, recorded)):
                step = state.conversation.step_count - (state.status is RunStatus.AWAITING_TOOLS)
                kind, was, now = found
                self.divergence = Divergence(
                    state.id, recorded.seq, step, kind, diff(was, now, _NAMES)
                )
            if self.divergence:
                return
            restore(state, recorded)
            yield seq

    def _last_fork(self) -> int:
        candidates = (seq for seq, data in enumerate(self._snapshots) if b'"fork"' in data)
        parsed = (parse(self._state.id, seq, self._snapshots[seq]) for seq in candidates)
        return max((data["seq"] for data in parsed if data["trigger"] == "fork"), default=0)

    def _today(self) -> Change | None:
        decision = _resolved(decide(self._state, self._facts, sys.maxsize))
        return decision.change if decision else None

    def _decision(self, recorded: Change) -> _Difference | None:
        if _is_a_fact(self._state, recorded):
            return None
        today = self._today()
        if isinstance(today, changes.Requested) and isinstance(recorded, changes.Requested):
            return None if today == recorded else self._requests(recorded, today)
        if _is_same_decision(recorded, today):
            if isinstance(today, changes.CallStarted):
                self._replay_child(today)
            return None
        types = {type(today), type(recorded)}
        if len(types) == 1 and self._today() != today:
            return None  # A default such as a fresh id differs every time.
        kind = (
            "arguments"
            if changes.CallRefused in types or _inputs_differ(recorded, today)
            else "gate"
        )
        kind = "limit" if types & {changes.Stopped, type(None)} else kind
        return kind, _shown(recorded), _shown(today)

    def _requests(
        self, recorded: changes.Requested, today: changes.Requested
    ) -> _Difference | None:
        state = self._state
        for name, kind in _REQUEST_KINDS.items():
            was, now = (getattr(r.options(state.request.options), name) for r in (recorded, today))
            if was != now:
                return (kind, _by_id(was), _by_id(now)) if name == "tools" else (kind, was, now)
        was, now = (
            shown_messages(state, r.view.entries(state))
            if r.view
            else [*state.conversation.messages]
            for r in (recorded, today)
        )
        return None if was == now else ("messages", was, now)

    def _replay_child(self, started: changes.CallStarted) -> None:
        state = self._state
        call = state.calls[started.call_id]
        sub_agent = _resolved(self._facts.toolbox(state))[call.name].execute
        if isinstance(sub_agent, SubAgent) and not call.tries:
            child_id, deps = state.child_id(call.id), self._facts.deps
            try:
                child = Replay(sub_agent.parts, child_id, self._read, self._live_tools, None, deps)
            except RunNotFound:  # The run stopped before the child was made.
                return
            self.divergence = child.finish().divergence

    def _reply(self, recorded: changes.Replied) -> _Difference | None:
        today = _resolved(replies.judge(self._state, self._facts, recorded.response))
        today.response = recorded.response
        if today == recorded:
            return None
        kind = "output" if evolve(today, review=recorded.review) != recorded else "review"
        return kind, _shown(recorded), _shown(today)

    def _failure(self, recorded: changes.GaveUp) -> _Difference | None:
        today = replies.after_failure(self._state, self._facts, recorded.error, 0)
        return None if type(today) is type(recorded) else ("retry", _shown(recorded), _shown(today))

    def _result(self, recorded: changes.CallFinished | changes.CallSlept) -> _Difference | None:
        state, facts = self._state, self._facts
        call = state.calls[recorded.result.tool_call_id or ""]
        if call.name not in self._live_tools or call.child or call.phase is Phase.RECONCILING:
            return None
        tool, input = _resolved(facts.toolbox(state))[call.name], call.arguments.shown
        assert tool.execute
        today: Change
        try:
            input = input if call.arguments.is_final else tool.shape.finalize(input)
            context = facts.context(state, call, input)
            # There is no timeout, so that a breakpoint can take its time.
            output = finish(BLOCKING.execute(UserCall(tool.execute, (copy_json(input), context))))
        except Exception as error:
            today = outcomes.raised(facts, tool, call, error, None)
        else:
            today = outcomes.returned(call, output, recorded.at)
            today = _resolved(outcomes.with_context_updates(state, facts, today, context.updates))
        was, now = (_as_result(state, change) for change in (recorded, today))
        return None if was == now else ("tool_result", was, now)


def _resolved(deciding: Deciding[T]) -> T:
    return finish(resolve(BLOCKING, deciding))


def _is_a_fact(state: RunState, recorded: Change) -> bool:
    """Whether the change came from outside the run, and so was not the core's to decide."""
    if isinstance(recorded, changes.Stopped):
        return recorded.stop.kind in ("cancelled", "parent_budget")
    if isinstance(recorded, changes.CallHeld):
        return state.calls[recorded.pending.call.id].phase in IN_FLIGHT
    return False


def _is_same_decision(recorded: Change, today: Change | None) -> bool:
    """Format 1 recorded no final arguments, and took an idempotent tool for a harmless one."""
    match recorded, today:
        case changes.CallStarted(), changes.CallStarted():
            return recorded.raw or not _inputs_differ(recorded, today)
        case changes.CallStarted(raw=True, idempotent=True), changes.CallHeld():
            return today.pending.kind == "interrupted" or today.pending.reason == IN_A_FORK
        case changes.CallHeld(), changes.CallHeld():
            was, now = recorded.pending, today.pending
            if was.kind == now.kind == "interrupted":
                return True
            if not recorded.final:
                reason = now.reason.removeprefix(f"{IN_A_FORK}. ")
                return was == evolve(now, call=was.call, reason=reason)
    return recorded == today


def _inputs_differ(recorded: Change, today: Change | None) -> bool:
    match recorded, today:
        case changes.CallStarted(), changes.CallStarted():
            return recorded.input != today.input
        case changes.CallHeld(), changes.CallHeld():
            return recorded.final and recorded.pending.call != today.pending.call
    return False


def _as_result(state: RunState, change: Change) -> dict[str, Any]:
    """What a tool's outcome does to the run, without the parts that differ from try to try."""
    shown = {k: v for k, v in _shown(change).items() if k in ("trigger", "result", "call_id")}
    return {**shown, "context": apply_edits(state.context, getattr(change, "edits", ()))}


def _by_id(tools: Sequence[ToolSpec]) -> dict[str, Any]:
    return {"order": " ".join(tool.id for tool in tools), "tool": {tool.id: tool for tool in tools}}


def _shown(change: Change | None) -> dict[str, Any]:
    if change is None:
        return {"trigger": None}
    data = {"trigger": change.trigger, **converter.unstructure(change)}
    if isinstance(change, changes.Stopped):
        data["reason"] = change.stop.reason
    return {key: value for key, value in data.items() if key not in ("seq", "at", "status")}


_CHECKS: dict[str, Callable[[Replay, Any], _Difference | None]] = {
    **dict.fromkeys(
        (
            "request",
            "start_call",
            "reconcile_call",
            "hold_call",
            "refuse_call",
            "pause",
            "proceed",
            "stop",
        ),
        Replay._decision,
    ),
    **dict.fromkeys(("retry", "fall_back", "give_up"), Replay._failure),
    "reply": Replay._reply,
    **dict.fromkeys(("finish_call", "sleep_call"), Replay._result),
}
