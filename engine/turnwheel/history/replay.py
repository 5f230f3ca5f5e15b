"""Replay: puts recorded facts to the kernel under today's definition, and compares its decisions.

It works on one run, on many, or to rewrite an export where a difference is accepted.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from attrs import Factory, define, frozen

from turnwheel.definition.tools import Tool
from turnwheel.errors import AgentError, ConfigError, RunNotFound, StoreError
from turnwheel.features.background import BackgroundStarted
from turnwheel.features.context_edits import with_context_updates
from turnwheel.features.forks import check_live_tools
from turnwheel.features.programs import Execution, Program, what_it_does
from turnwheel.features.retries import AttemptFailed, after_failure
from turnwheel.features.sub_agents import PROGRAM_CHANGED, SubAgent
from turnwheel.features.unknown_outcomes import CallLost, raised
from turnwheel.history import differences
from turnwheel.history.differences import Difference, check_kinds
from turnwheel.history.exports import read_export, read_file, reader_of, write_export
from turnwheel.history.search import Reader, find
from turnwheel.history.story import Transition, is_background, transitions
from turnwheel.history.text import PROMPTS_KEPT, REDACTED, diff
from turnwheel.kernel.calls import returned, screen
from turnwheel.kernel.changes import (
    CallHeld,
    CallResult,
    CallStarted,
    Change,
    Replied,
    Requested,
    Role,
    Stopped,
)
from turnwheel.kernel.codec import decode, encode, fold, parse, restore
from turnwheel.kernel.decide import decide, next_undecided
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.model_turn import judge, next_request
from turnwheel.kernel.open_calls import IN_FLIGHT, UNDECIDED, OpenCall
from turnwheel.kernel.plan import Facts, plan_for
from turnwheel.kernel.results import result_of
from turnwheel.kernel.state import SETUP_ERROR, RunState
from turnwheel.records.packed import Attachments
from turnwheel.records.runs import AWAITING_TOOLS, RUNNING, RunResult
from turnwheel.records.secrets import describe
from turnwheel.records.values import copy_json
from turnwheel.runtime.io import BLOCKING, UserCall, finish, resolved
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts

# Today's change in place of a recorded one, and how the two differ.
Finding = tuple[Change | None, Iterable[Difference]]
_NOTHING: Finding = None, ()
_EXAMPLES = 20


@frozen
class Divergence:
    """A place where today's code does not do what the record shows.

    `kind` is `instructions`, `tools`, `model`, `settings`, `messages`, `compaction`, `gate`,
    `arguments`, `review`, `output`, `limit`, `retry`, `tool_result` or `program`. `summary` says
    what changed in a few words. `run_id` may be a sub-agent's.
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
        replayer: Replayer,
        agent: AgentParts,
        run_id: str,
        read: Reader,
        parent: Replay | None,
    ) -> None:
        self.divergences: list[Divergence] = parent.divergences if parent else []
        self._ignored: list[Divergence] = parent._ignored if parent else []
        self._agent, self._replayer, self._parent = agent, replayer, parent
        self._read, self._snapshots = read, read(run_id)
        self._state = RunState(run_id)
        self._created = restore(self._state, decode(self._state, 0, self._snapshots[0]))
        agent.check_owns(self._state)
        self._facts = Facts(agent.definition, self._state, self._deps())
        self._facts.caller = self._caller() if callable(agent.definition.tools) else None
        self._agreed: RunResult[Any] | None = None
        self._latest: dict[str, Difference] = {}
        self._checked = self._skipped = 0
        self._function: Execution | None = None  # A program follows this, until it differs.
        self._steps = self._walk()

    def _caller(self) -> RunState | None:
        """For a background run, its conversation as it made the call."""
        if not self._state.origin.parent_id:
            return None
        origin = fold(self._state.id, self._snapshots).origin
        if not (origin.background and origin.parent_id):
            return None
        if self._parent:
            return self._parent._state
        return fold(origin.parent_id, self._read(origin.parent_id)[: origin.background.seq + 1])

    def _deps(self) -> Any:
        agent, parent = self._agent, self._parent
        if parent and agent is parent._agent:  # A background call has its conversation's.
            return parent._facts.deps
        if not parent and self._replayer.deps is not None:
            return self._replayer.deps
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
        check_all_ran(self._replayer.live_tools, self._replayer.ran)
        return report

    def report(self) -> ReplayReport:
        """`finish`, for one run of many, in which a live tool need not have run."""
        self.to_the_end()
        return ReplayReport(
            self.divergence,
            self.result,
            self.divergences,
            self._ignored,
            self._checked,
            list(range(self._skipped)),
            self.unchecked(),
        )

    def to_the_end(self) -> Self:
        """Go on to the end, and make no report."""
        for _ in self._steps:
            pass
        return self

    def unchecked(self) -> list[str]:
        """What the replay leaves out, in words."""
        unchecked = []
        if self._skipped:
            how = "forked" if self._state.origin.forked_from else "imported"
            unchecked.append(f"snapshots 0 to {self._skipped - 1}, from before the run was {how}")
        if redacted := self._state.origin.labels.get(REDACTED):
            what = "" if redacted == PROMPTS_KEPT else "instructions, tool descriptions, "
            unchecked.append(f"the wording of {what}reasons and results, which is redacted")
            if self._agent.definition.compaction:
                unchecked.append("where the run is summarised, since redaction changes its size")
        return unchecked

    def _walk(self) -> Iterator[int]:
        state = self._state
        self._skipped = self._last_fork()
        yield 0
        for seq, snapshot in enumerate(self._snapshots[1:], 1):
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
            where = "the background" if state.origin.background else state.origin.agent_id
            summary = f"in {where}, {summary}"
        found = Divergence(
            state.id, seq, step, kind, diff(was, now, ("recorded", "today")), summary
        )
        (self._ignored if kind in self._replayer.ignore else self.divergences).append(found)

    def _last_fork(self) -> int:
        candidates = (seq for seq, data in enumerate(self._snapshots) if b'"fork"' in data)
        parsed = (parse(self._state.id, seq, self._snapshots[seq]) for seq in candidates)
        return max((data["seq"] for data in parsed if data["trigger"] == "fork"), default=0)

    def _decided(self) -> Change | None:
        decision = resolved(decide(self._state, self._facts))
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
        found = [] if today == recorded else [*differences.in_decision(state, recorded, today)]
        if isinstance(today, Stopped) and not isinstance(recorded, Stopped):
            # A new limit must not hide what else has changed.
            if behind := self._decided_without_limits():
                found += differences.in_decision(state, recorded, behind)
        elif found and _has_a_fresh_default(recorded, today, self._decided):
            found = []
        if isinstance(recorded, CallStarted) and recorded.child:
            with suppress(RunNotFound):  # The run stopped before the child was made.
                self._replay_child(recorded)
        return today, found

    def _tool(self, name: str) -> Tool | None:
        try:
            return resolved(self._facts.toolbox(self._state)).get(name)
        except Exception:  # The hook that chooses the tools failed, which has been reported.
            return None

    def _replay_child(self, started: CallStarted) -> None:
        call = self._state.calls[started.call_id]
        if call.tries:
            return
        delegate = tool.execute if (tool := self._tool(call.name)) else None
        if isinstance(started, BackgroundStarted):
            agent, child_id, delegate = self._agent, self._state.child_id(call.id, "bg"), None
        elif isinstance(delegate, SubAgent):
            agent, child_id = delegate.parts, self._state.child_id(call.id)
        else:
            return
        child = type(self)(self._replayer, agent, child_id, self._read, self)
        if isinstance(delegate, Program) and REDACTED not in child._state.origin.labels:
            child._function = Execution(delegate, child._state, child._facts)
        self._checked += child.to_the_end()._checked
        if child._function:
            child._function.close()

    def _program_reply(self, recorded: Replied) -> Finding:
        if not self._function or (today := self._function.next_reply()) == recorded:
            return _NOTHING
        self._function.close()
        self._function = None
        was, now = (what_it_does(each) for each in (recorded, today))
        return None, [Difference("program", "the program takes another course", was, now)]

    def _reply(self, recorded: Replied) -> Finding:
        if self._state.origin.is_program:
            return self._program_reply(recorded)
        today = resolved(judge(self._state, self._facts, recorded.response))
        assert isinstance(today, Replied)
        today.response = recorded.response
        return today, () if today == recorded else differences.in_reply(recorded, today)

    def _failure(self, recorded: AttemptFailed) -> Finding:
        today = after_failure(self._state, self._facts, recorded.error, 0)
        return today, differences.in_failure(recorded, today)

    def _result(self, recorded: CallResult) -> Finding:
        state = self._state
        call = state.calls[recorded.result.tool_call_id or ""]
        if call.phase in UNDECIDED and not call.child:
            # The core itself answers a call for more of a clipped result. Redaction has
            # changed the places at which it is cut.
            return _NOTHING if REDACTED in state.origin.labels else self._decision(recorded)
        is_live = call.name in self._replayer.live_tools
        if not is_live or call.child or call.phase is Phase.RECONCILING:
            return _NOTHING
        if not (tool := self._tool(call.name)) or not tool.execute:
            return _NOTHING
        self._replayer.ran.add(call.name)
        # There is no timeout, so that a breakpoint can take its time.
        today = run_live(state, self._facts, tool, call, recorded.at, None)
        return today, differences.in_result(state, call.name, recorded, today)


def _is_a_fact(state: RunState, recorded: Change) -> bool:
    """Whether the change came from outside the run, and so was not the core's to decide."""
    if isinstance(recorded, Stopped):
        is_setup = recorded.stop.reason in (SETUP_ERROR, PROGRAM_CHANGED)
        return is_setup or recorded.stop.kind in ("cancelled", "parent_budget")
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


def run_live(
    state: RunState, facts: Facts, tool: Tool, call: OpenCall, now_ms: int, timeout: float | None
) -> CallResult | CallLost:
    assert tool.execute
    input = call.arguments.shown
    try:
        input = input if call.arguments.is_final else tool.shape.finalize(input)
        context = facts.context(state, call, input)
        user_call = UserCall(tool.execute, (copy_json(input), context), timeout)
        output = finish(BLOCKING.execute(user_call))
    except Exception as error:
        return raised(facts, tool, call, error, None)
    change = returned(facts, call, output, now_ms)
    return resolved(with_context_updates(state, facts, change, context))


@define
class ChangeGroup:
    """A change that `count` runs share. `runs` names the first 20, and `example` is the first's."""

    kind: str
    summary: str
    example: Divergence
    count: int = 0
    runs: list[str] = Factory(list)


@define
class ReplaySummary:
    """`groups` has the largest first. `errors` gives the reason for each run that was not replayed.

    `partly_checked` counts the forks, imports and redacted runs.
    """

    replayed: int = 0
    diverged: int = 0
    partly_checked: int = 0
    groups: list[ChangeGroup] = Factory(list)
    errors: dict[str, str] = Factory(dict)


class Replayer:
    """Replays runs of one agent in one way. `ran` collects the live tools that have run."""

    def __init__(
        self,
        agent: AgentParts,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
    ) -> None:
        self.agent, self.deps, self.ran = agent, deps, set[str]()
        self.live_tools = check_live_tools(agent.definition, live_tools)
        self.ignore = check_kinds(ignore, "ignore")

    def run(self, run_id: str, read: Reader) -> Replay:
        return Replay(self, self.agent, run_id, read, None)

    def export(self, data: bytes) -> Replay:
        histories = read_export(data)
        return self.run(next(iter(histories)), reader_of(histories))

    def file(self, path: Path) -> Replay:
        return self.export(read_file(path))

    def stored(self, host: Host, filters: Mapping[str, Any]) -> ReplaySummary:
        """A background call is replayed with its conversation, and so not by itself."""
        filters = {**filters, "agent_id": filters.get("agent_id") or self.agent.definition.id}
        return self._summary(
            (each.run.id, partial(self.run, each.run.id, each.read))
            for each in find(host, filters, with_readers=True)
            if each.read and not is_background(each.run)
        )

    def files(self, files: Iterable[Path]) -> ReplaySummary:
        return self._summary((str(file), partial(self.file, file)) for file in files)

    def _summary(self, replays: Iterable[tuple[str, Callable[[], Replay]]]) -> ReplaySummary:
        summary, groups = ReplaySummary(), dict[str, ChangeGroup]()
        for name, begin in replays:
            try:
                replay = begin().to_the_end()
            except RunNotFound:  # It was deleted meanwhile.
                continue
            except AgentError as error:
                summary.errors[name] = error.message
                continue
            summary.replayed += 1
            summary.diverged += replay.divergence is not None
            summary.partly_checked += len(replay.unchecked()) > 0
            for found in {each.summary: each for each in replay.divergences[::-1]}.values():
                new = ChangeGroup(found.kind, found.summary, found)
                group = groups.setdefault(found.summary, new)
                group.count += 1
                if len(group.runs) < _EXAMPLES:
                    group.runs.append(name)
        if summary.replayed:
            check_all_ran(self.live_tools, self.ran)
        elif not summary.errors:
            raise RunNotFound("No run of this agent matches, so nothing was replayed.")
        summary.groups = sorted(groups.values(), key=lambda group: (-group.count, group.summary))
        return summary

    def rerecord(self, data: bytes) -> tuple[str, list[Divergence], str | None]:
        """Take the ignored kinds from today's code. Gives the outcome, its cause and the new text.

        `other_path` means that the run would go a way that the record has no facts for.
        """
        histories = read_export(data)
        root, read = next(iter(histories)), reader_of(histories)
        report = self.run(root, read).report()
        if report.divergences or not report.ignored:
            return "not_accepted" if report.divergences else "unchanged", report.divergences, None
        try:
            recorder = _Recorder(self, self.agent, root, read, None).to_the_end()
        except StoreError:  # A later snapshot does not fit the changed run.
            return "other_path", report.ignored, None
        rewritten = {**histories, **recorder.runs}
        strict = Replayer(self.agent, deps=self.deps).run(root, reader_of(rewritten))
        if left := strict.to_the_end().divergences:
            return "other_path", left, None
        return "rewritten", report.ignored, write_export(rewritten)


class _Recorder(Replay):
    """A replay that follows today's change wherever that can take the recorded one's place."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        parent, self._attachments = self._parent, Attachments()
        self.runs: dict[str, list[bytes]] = parent.runs if isinstance(parent, _Recorder) else {}
        self.runs[self._state.id] = [self._attachments.shrink(encode(self._created), 0)]

    def _take(self, recorded: Change, today: Change | None, found: Iterable[Difference]) -> Change:
        is_accepted = any(each.kind in self._replayer.ignore for each in found)
        # A request is stored as its difference from the one before, so all of them are today's.
        if today and type(today) is type(recorded) and (is_accepted or type(today) is Requested):
            today.seq, today.at, today.status = recorded.seq, recorded.at, recorded.status
            return today
        return recorded

    def _apply(self, change: Change) -> None:
        super()._apply(change)
        self.runs[self._state.id].append(self._attachments.shrink(encode(change), change.seq))
