"""Puts a run's recorded facts to the core under today's definition, and compares its decisions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from attrs import evolve, frozen

from turnwheel.core import calls, changes, replies
from turnwheel.core.changes import Change
from turnwheel.core.decide import decide
from turnwheel.core.hooks import Hooks
from turnwheel.core.snapshots import converter, decode, fold, parse, restore
from turnwheel.core.state import CANCELLED, RunState
from turnwheel.debug.diffs import diff
from turnwheel.debug.history import Transition, transition
from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.delegates import Delegate
from turnwheel.errors import RunNotFound
from turnwheel.records.model import ToolSpec
from turnwheel.records.runs import RunResult, RunStatus
from turnwheel.records.values import copy_json
from turnwheel.runtime.io import BLOCKING, finish
from turnwheel.runtime.setting import check_agent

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
        definition: AgentDefinition[Any],
        run_id: str,
        read: Callable[[str], Sequence[bytes]],
        live_tools: Collection[str] = (),
        deps: Any = None,
    ) -> None:
        self.divergence: Divergence | None = None
        self._read, self._live_tools = read, live_tools
        self._snapshots = read(run_id)
        self._state = RunState(run_id)
        self._hooks = Hooks(definition, deps, BLOCKING.wait)
        check_agent(definition, fold(run_id, self._snapshots[:1]), run_id)
        self._steps = self._walk()

    @property
    def result(self) -> RunResult[Any]:
        """The run after the latest transition."""
        return self._state.result()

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
            recorded = decode(state.id, seq, snapshot)
            check = _CHECKS.get(recorded.trigger) if seq > inherited and state.drives else None
            if check and (found := check(self, recorded)):
                step = state.step_count - (state.status is RunStatus.AWAITING_TOOLS)
                kind, was, now = found
                self.divergence = Divergence(
                    state.id, recorded.seq, step, kind, diff(was, now, _NAMES)
                )
            if self.divergence:
                return
            restore(state, recorded)
            if isinstance(recorded, changes.Driven):  # it may bring another model
                self._hooks.fixed_setup = None
            yield seq

    def _last_fork(self) -> int:
        candidates = (seq for seq, data in enumerate(self._snapshots) if b'"fork"' in data)
        parsed = (parse(self._state.id, seq, self._snapshots[seq]) for seq in candidates)
        return max((data["seq"] for data in parsed if data["trigger"] == "fork"), default=0)

    def _decision(self, recorded: Change) -> _Difference | None:
        state = self._state
        if isinstance(recorded, changes.Stopped) and recorded.reason == CANCELLED:
            return None
        if (
            isinstance(recorded, changes.CallHeld)
            and state.calls[recorded.pending.call.id].in_flight
        ):
            return None  # a timeout is a fact
        in_flight = sum(call.in_flight for call in state.calls.values())
        today = decide(state, self._hooks, in_flight, sys.maxsize)
        if isinstance(today, changes.Requested) and isinstance(recorded, changes.Requested):
            return None if today == recorded else self._requests(recorded, today)
        if isinstance(today, changes.CallStarted) and isinstance(recorded, changes.CallStarted):
            self._replay_child(today)
            return None
        if today == recorded:
            return None
        types = {type(today), type(recorded)}
        kind = "arguments" if changes.CallRefused in types else "gate"
        kind = "limit" if types & {changes.Stopped, type(None)} else kind
        return kind, _shown(recorded), _shown(today)

    def _requests(
        self, recorded: changes.Requested, today: changes.Requested
    ) -> _Difference | None:
        state = self._state
        for name, kind in _REQUEST_KINDS.items():
            was, now = (
                getattr(state.setup, name) if value is None else value
                for value in (getattr(recorded, name), getattr(today, name))
            )
            if was != now:
                return (kind, _by_id(was), _by_id(now)) if name == "tools" else (kind, was, now)
        was, now = (r.view.messages(state) if r.view else state.messages for r in (recorded, today))
        return None if was == now else ("messages", was, now)

    def _replay_child(self, started: changes.CallStarted) -> None:
        state = self._state
        open_call = state.calls[started.call_id]
        delegate = self._hooks.toolbox(state)[open_call.call.name].execute
        if isinstance(delegate, Delegate) and not open_call.started:
            setting, child_id = delegate.setting, state.child_id(started.call_id)
            try:
                deps = setting.offline_deps(child_id, self._read, self._hooks.deps)
                child = Replay(setting.definition, child_id, self._read, self._live_tools, deps)
            except RunNotFound:  # the run stopped before the child was made
                return
            self.divergence = child.finish().divergence

    def _reply(self, recorded: changes.Replied) -> _Difference | None:
        today = replies.judge(self._state, self._hooks, recorded.response)
        today.response = recorded.response
        if today == recorded:
            return None
        kind = "output" if evolve(today, review=recorded.review) != recorded else "review"
        return kind, _shown(recorded), _shown(today)

    def _failure(self, recorded: changes.GaveUp) -> _Difference | None:
        today = replies.after_failure(self._state, self._hooks, recorded.error, 0)
        return None if type(today) is type(recorded) else ("retry", _shown(recorded), _shown(today))

    def _result(self, recorded: changes.CallFinished) -> _Difference | None:
        state, hooks = self._state, self._hooks
        open_call = state.calls[recorded.result.tool_call_id or ""]
        if open_call.call.name not in self._live_tools or open_call.child:
            return None
        tool, context = hooks.toolbox(state)[open_call.call.name], hooks.context(state, open_call)
        assert tool.execute
        args = (copy_json(open_call.call.input), context)
        try:  # with no timeout, so that a breakpoint can take its time
            output = finish(BLOCKING.execute(tool.execute, args, tool.is_async, None))
        except Exception as error:
            today = calls.raised(hooks, open_call, error)
        else:
            today = calls.returned(open_call, context, output)
        was, now = ({**_shown(change), "traceback": None} for change in (recorded, today))
        return None if was == now else ("tool_result", was, now)


def _by_id(tools: Sequence[ToolSpec]) -> dict[str, Any]:
    return {"order": " ".join(tool.id for tool in tools), "tool": {tool.id: tool for tool in tools}}


def _shown(change: Change | None) -> dict[str, Any]:
    if change is None:
        return {"trigger": None}
    data = {"trigger": change.trigger, **converter.unstructure(change)}
    return {key: value for key, value in data.items() if key not in ("seq", "at", "status")}


_CHECKS: dict[str, Callable[[Replay, Any], _Difference | None]] = {
    **dict.fromkeys(
        ("request", "start_call", "hold_call", "refuse_call", "pause", "proceed", "stop"),
        Replay._decision,
    ),
    **dict.fromkeys(("retry", "fall_back", "give_up"), Replay._failure),
    "reply": Replay._reply,
    "finish_call": Replay._result,
}
