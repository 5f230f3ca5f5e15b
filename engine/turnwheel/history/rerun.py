"""Plays a recorded run's user turns to today's definition and a live model.

The driver is given only external tools, so it can run none. Each call pauses the rerun, and is
answered here from the record.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from inspect import isawaitable
from typing import Any

from attrs import define, evolve, field

from turnwheel.definition.agent import AgentDefinition, Toolbox, Tools
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.features.context_edits import apply_edits
from turnwheel.features.reviews import sent_back
from turnwheel.features.timers import Woken, wake
from turnwheel.features.unknown_outcomes import CallLost
from turnwheel.history.live_tools import run_live
from turnwheel.history.matching import Matcher
from turnwheel.history.scripts import Call, Script, Turn
from turnwheel.history.story import RERUN_OF
from turnwheel.kernel.changes import Answered, Received, Stopped
from turnwheel.kernel.decide import cancellation, next_turn
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import OpenCall, Overrides, RunState, Stop
from turnwheel.records.model import Message
from turnwheel.records.runs import FINISHED, PAUSED, ToolDecision
from turnwheel.records.values import MAX_NAME_CHARS
from turnwheel.runtime.commands import create, open_run
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import BLOCKING, finish, resolved
from turnwheel.runtime.journal import Host, Journal
from turnwheel.runtime.parts import AgentParts, Audience, Inputs
from turnwheel.runtime.reading import on_store

OFF_THE_RECORD, END_OF_RECORD = "off_the_record", "end_of_record"
_POLLS_PER_LEASE = 10


def disarmed(agent: AgentParts) -> AgentParts:
    """The agent with tools that cannot run, under an id that none of its workers answers to.

    It checks no input, because the record holds only what was let through.
    """
    definition: AgentDefinition[Any] = agent.definition
    offered = definition.tools

    def as_external(tools: Tools) -> list[Tool]:
        return [evolve(tool, execute=None, expires_after=None) for tool in Toolbox(tools).values()]

    async def once_chosen(choosing: Any) -> list[Tool]:
        return as_external(await choosing)

    def choose(view: Any) -> Any:
        chosen = offered(view)  # type: ignore[operator]
        return once_chosen(chosen) if isawaitable(chosen) else as_external(chosen)

    tools = choose if callable(offered) else as_external(offered)
    id = f"rerun:{definition.id}"[:MAX_NAME_CHARS]
    return evolve(agent, definition=evolve(definition, id=id, tools=tools, check_input=None))


@define
class _Answer:
    """The answer to one call."""

    result: Message
    context: dict[str, Any]
    approval: ToolDecision | None = None
    rejection: ToolDecision | None = None


@define
class Player:
    """Takes one rerun to its end, from wherever its store has it. `new` is what it has done."""

    agent: AgentParts
    actor: AgentParts  # This is `disarmed(agent)`.
    host: Host
    old: Script
    new: Script
    model: str | None
    live_tools: Collection[str]
    deps: Any = field(repr=False)
    _matcher: Matcher = field(init=False)

    def __attrs_post_init__(self) -> None:
        self._matcher = Matcher(self.old)

    def play(self, may_spend: Callable[[Script], bool]) -> bool:
        """False if it was left unfinished because `may_spend` said no."""
        journal, lease_seconds = self._open(), self.host.lease_seconds
        may_retry, deadline = True, time.monotonic() + 2 * lease_seconds
        while (context := self._record_next(journal, may_retry)) is not None:
            try:
                if journal.state.status in FINISHED and journal.unsaved:
                    finish(journal.release(BLOCKING))
                elif may_spend(self.new):
                    driver = Driver(self.actor, journal, Audience(BLOCKING, None))
                    finish(driver.run(Inputs(context=context, deps=self.deps)))
                else:
                    return False
                may_retry, deadline = False, time.monotonic() + 2 * lease_seconds
            except RunConflict:  # The lease of a process that was killed soon runs out.
                if time.monotonic() > deadline:
                    raise
                time.sleep(lease_seconds / _POLLS_PER_LEASE)
            journal = self._open()
        return True

    def _open(self) -> Journal:
        store, new, created = self.host.store, self.new, self.old.created
        try:
            new.read_on(on_store(store.read, new.state.id, new.state.seq + 1, None))
            return finish(open_run(BLOCKING, self.host, new.state.id))
        except RunNotFound:
            overrides = created.overrides
            creating = create(
                BLOCKING,
                self.host,
                self.actor,
                new.state.id,
                created.message,
                Overrides(self.model, overrides.max_steps, overrides.budget),
                self.deps,
                input=created.input,
                context=created.context,
                labels={**created.labels, RERUN_OF: self.old.state.id},
                history=created.history,
            )
            return finish(creating)

    def _record_next(self, journal: Journal, may_retry: bool) -> dict[str, Any] | None:
        """Record what the script has next, and return the keys to set in the context.

        `None` means that the rerun is over.
        """
        state, played = journal.state, max(len(self.new.turns), 1)
        upcoming = self.old.turns[played:]
        context = {} if self.new.turns else dict(self.old.turns[0].context)
        if state.stop and state.stop.error:
            return context if may_retry else None
        if state.stop and (state.stop.text or "").startswith((OFF_THE_RECORD, END_OF_RECORD)):
            return None
        if state.status in FINISHED:
            if not upcoming:
                return None
            journal.record(next_turn(state, upcoming[0].message))
            _repeat_cancel(journal, upcoming[0], steps=0)
            return upcoming[0].context
        steps = state.conversation.step_count - (
            self.new.turns[-1].first_step if self.new.turns else 0
        )
        for turn in upcoming:
            if turn.after_steps is None or turn.after_steps > steps:
                break
            journal.record(Received(turn.message))
            context, steps, played = context | turn.context, 0, played + 1
        turn = self.old.turns[played - 1]
        if state.review:
            self._answer_review(journal, turn.is_cancelled_by(steps))
        elif state.status is PAUSED:
            context |= self._answer_calls(journal)
        _repeat_cancel(journal, turn, steps)
        return context

    def _answer_review(self, journal: Journal, is_cancelled: bool) -> None:
        """A message that was sent while the run was at work shares the reviews of its turn."""
        state, turns, now = journal.state, self.old.turns, len(self.new.turns) - 1
        starts = [at for at, turn in enumerate(turns) if turn.after_steps is None]
        start = max(at for at in starts if at <= now)
        stop = min((at for at in starts if at > now), default=len(turns))
        recorded = [ending for turn in turns[start:stop] for ending in turn.reviews]
        used = sum(len(turn.reviews) for turn in self.new.turns[start:])
        assert state.review
        match recorded[used:]:
            case [Answered(message=None), *_]:
                journal.record(Answered())
            case [Answered(message=Message() as reply), *_]:
                journal.record(sent_back(state, reply))
            case [Woken(), *_] if expiry := wake(state, state.review.due_at_ms or 0):
                journal.record(expiry)
            case [] if self.old.state.review and stop == len(turns):
                _stop(journal, END_OF_RECORD)
            case _ if not is_cancelled:
                _stop(journal, f"{OFF_THE_RECORD}:review")

    def _answer_calls(self, journal: Journal) -> dict[str, Any]:
        state, facts = journal.state, Facts(self.agent.definition, journal.state, self.deps)
        toolbox, context = resolved(facts.toolbox(state)), dict[str, Any]()
        matches = self._matcher.catch_up(self.new, toolbox)
        answers: list[_Answer] = []
        for call in state.calls.values():
            tool, match = toolbox.get(call.name), matches.get(call.id)
            needs_approval = call.questions[0].kind == "approval"
            if match and not match.result:
                return _stop(journal, END_OF_RECORD)
            if match and (match.was_asked or not needs_approval):
                answer = _from_record(call, match, needs_approval)
            elif tool and not needs_approval and self._may_run(tool):
                answer = self._live(state, facts, tool, call, context)
            else:
                return _stop(journal, f"{OFF_THE_RECORD}:{call.name}")
            answers.append(answer)
            context |= answer.context
        journal.record(
            Answered(
                [answer.approval for answer in answers if answer.approval],
                [answer.rejection for answer in answers if answer.rejection],
                [answer.result for answer in answers],
            )
        )
        return context

    def _may_run(self, tool: Tool) -> bool:
        is_code = tool.execute is not None and not isinstance(tool.execute, Delegate)
        return tool.read_only and tool.id in self.live_tools and is_code

    def _live(
        self, state: RunState, facts: Facts, tool: Tool, call: OpenCall, pending: dict[str, Any]
    ) -> _Answer:
        """`pending` has what the earlier calls of this step set in the context."""
        state = evolve(state, context={**(state.context or {}), **pending}) if pending else state
        change = run_live(state, facts, tool, call, self.host.clock(), tool.timeout)
        assert not isinstance(change, CallLost)  # A read-only call is never in doubt.
        context = apply_edits(state.context, change.edits)
        return _Answer(
            change.result, {edit.path[0]: context[edit.path[0]] for edit in change.edits}
        )


def _from_record(call: OpenCall, match: Call, needs_approval: bool) -> _Answer:
    assert match.result
    approval = match.approval if needs_approval and not match.rejection else None
    return _Answer(
        evolve(match.result, tool_call_id=call.id),
        match.context,
        approval and evolve(approval, tool_call_id=call.id),
        match.rejection and evolve(match.rejection, tool_call_id=call.id),
    )


def _repeat_cancel(journal: Journal, turn: Turn, steps: int) -> None:
    """A turn that its user stopped goes no further than it did, and so gains no answer."""
    if turn.is_cancelled_by(steps) and journal.state.status not in FINISHED:
        journal.record(cancellation(journal.state))


def _stop(journal: Journal, reason: str) -> dict[str, Any]:
    journal.record(Stopped(Stop("condition", text=reason)))
    return {}
