"""Runs a sub-agent as a child run of its parent's call."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from attrs import evolve

from turnwheel.core import limits
from turnwheel.core.answers import answer, surface
from turnwheel.core.changes import CallFinished, CancelHeard, Change, ChildReported, FollowedUp
from turnwheel.core.results import failure_of, result_of
from turnwheel.core.state import CANCELLED, NO_OVERRIDES, Answers, OpenCall, Overrides, RunState
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.model import Message
from turnwheel.records.runs import RunStatus
from turnwheel.records.storage import Store
from turnwheel.records.values import to_text
from turnwheel.runtime.io import IO, on_store
from turnwheel.runtime.journal import Journal, load
from turnwheel.runtime.setting import Setting

if TYPE_CHECKING:
    from turnwheel.runtime.driver import Driver

MAX_AGENT_DEPTH = 16
_POLLS_PER_LEASE = 20
_WIND_UP = Message.user("This task was cancelled. Start nothing new, and report what was done.")


async def run_child(parent: Driver, tool: Tool, open_call: OpenCall) -> Sequence[Change]:
    """Start or resume the child, and report what it came to."""
    assert isinstance(tool.execute, Delegate)
    if _depth(parent) >= MAX_AGENT_DEPTH:
        problem = f"Not run: sub-agents nest at most {MAX_AGENT_DEPTH} deep."
        return (CallFinished(failure_of(open_call, problem)),)
    ours = parent.setting
    theirs: Setting = tool.execute.setting
    setting = evolve(
        theirs,
        store=ours.store,
        lease_seconds=ours.lease_seconds,
        clock=ours.clock,
        tracer=theirs.tracer or ours.tracer,
    )
    # After a crash, the child's lease can outlast the parent's by up to one term.
    for _ in range(2 * _POLLS_PER_LEASE):
        try:
            child = await _drive(parent, setting, open_call)
            return _report(open_call, child, await _can_resume(parent.io, setting, child))
        except RunConflict:
            await parent.io.sleep(ours.lease_seconds / _POLLS_PER_LEASE)
            await parent.io.offload(on_store, parent.journal.lease.renew)
    raise RunConflict(f"A sub-agent of run {parent.state.id!r} has another owner. Try again later.")


def check_forwarded(store: Store, state: RunState, answers: Answers) -> None:
    """Try the answers that are meant for sub-agents on their runs, saving nothing."""
    for call_id, theirs in answer(state, answers).forwarded.items():
        check_forwarded(store, load(store, state.child_id(call_id)), theirs)


def _depth(driver: Driver) -> int:
    return 1 + _depth(driver.parent) if driver.parent else 0


async def _drive(parent: Driver, setting: Setting, open_call: OpenCall) -> RunState:
    assert open_call.child
    journal = await _open(parent, setting, open_call)
    child = journal.state
    can_resume = await _can_resume(parent.io, setting, child)
    if can_resume and child.stop_reason == CANCELLED:
        journal.record(FollowedUp(_WIND_UP))  # a person must settle the calls that may have run
    answers = [
        given
        for given in open_call.child.answers
        if given.key not in child.keys and given.pause_id == child.pause_id
    ]
    budget = parent.hooks.budget(parent.state)
    own = setting.definition.budget
    if not (answers or child.has_work or can_resume):
        return child
    allowance = (
        Overrides(budget=limits.allowance(parent.state, budget, child, own)) if budget else None
    )
    deps = parent.hooks.deps if setting.deps is None else None
    driver = type(parent)(parent.io, setting, journal, parent.audience, parent)
    await driver.drive(allowance, answers, deps)
    return child


async def _open(parent: Driver, setting: Setting, open_call: OpenCall) -> Journal:
    state = parent.state
    child_id = state.child_id(open_call.call.id)
    try:
        return setting.journal(await parent.io.offload(load, setting.store, child_id))
    except RunNotFound:
        return setting.create(
            child_id,
            Message.user(to_text(open_call.call.input["input"], "The input")),
            NO_OVERRIDES,
            context=state.context,
            labels=state.labels,
            parent_id=state.id,
            live_tools=state.live_tools,
        )


def _report(open_call: OpenCall, child: RunState, can_resume: bool) -> Sequence[Change]:
    call_id = open_call.call.id
    if child.status is RunStatus.PAUSED and not child.has_work:
        return (ChildReported(call_id, child.usage, surface(call_id, child), child.pause_id),)
    report = ChildReported(call_id, child.usage)
    if child.status is RunStatus.COMPLETED:
        return report, CallFinished(result_of(open_call, child.output))
    if child.status is not RunStatus.FAILED or can_resume:
        return (report,)
    problem = child.error.message if child.error else child.stop_reason
    return report, CallFinished(failure_of(open_call, f"The sub-agent failed: {problem}"))


async def _can_resume(io: IO, setting: Setting, child: RunState) -> bool:
    """Whether a failed child's call stays open.

    It does if the child ran out of its parent's budget, not its own, or was cancelled while a
    call of unknown outcome was open.
    """
    if child.stop_reason == CANCELLED:
        return await io.offload(_may_have_acted, setting.store, child)
    name, own = limits.exhausted(child), setting.definition.budget
    return bool(name and getattr(child.overrides.budget, name, None) != getattr(own, name, None))


def _may_have_acted(store: Store, state: RunState) -> bool:
    for call_id, call in state.calls.items():
        with suppress(RunNotFound):
            if not call.child or _may_have_acted(store, load(store, state.child_id(call_id))):
                return True
    return False


async def follow_parent(child: Driver, parent: Driver) -> bool:
    """Pass on a cancel that came before the child existed. It also proves the parent is ours."""
    await parent.io.offload(on_store, parent.journal.lease.renew)
    if parent.journal.is_cancelled():
        child.journal.record(CancelHeard())
    return child.state.cancelling
