"""Runs a sub-agent as a child run of its parent's call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from attrs import evolve

from turnwheel.core import limits
from turnwheel.core.answers import answer, surface
from turnwheel.core.changes import CallFinished, CancelHeard, Change, ChildReported
from turnwheel.core.results import failure_of, result_of
from turnwheel.core.state import NO_OVERRIDES, Answers, OpenCall, Overrides, RunState
from turnwheel.definition.delegates import Delegate
from turnwheel.definition.tools import Tool
from turnwheel.errors import RunConflict, RunNotFound
from turnwheel.records.budget import Budget
from turnwheel.records.model import Message
from turnwheel.records.runs import PendingToolCall, RunStatus
from turnwheel.records.storage import Store
from turnwheel.records.values import to_text
from turnwheel.runtime.io import on_store
from turnwheel.runtime.journal import Journal, load
from turnwheel.runtime.setting import Setting

if TYPE_CHECKING:
    from turnwheel.runtime.driver import Driver

MAX_AGENT_DEPTH = 16
_POLLS_PER_LEASE = 20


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
            if child.has_stopped:  # reporting on it reads the store
                return await parent.io.offload(_report, setting, open_call, child)
            return _report(setting, open_call, child)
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
    child, own = journal.state, setting.definition.budget
    answers = [
        given
        for given in open_call.child.answers
        if given.key not in child.keys and given.pause_id == child.pause_id
    ]
    approval = open_call.before_start.approved
    second_try = child.has_stopped and approval and approval.kind == "interrupted"
    if not (answers or child.has_work or second_try or _spent_allowance(child, own)):
        return child
    if journal.saved:  # an owner that has lost the parent must leave the child alone
        await parent.io.offload(on_store, parent.journal.lease.renew)
    budget = parent.hooks.budget(parent.state)
    allowance = limits.allowance(parent.state, budget, child, own) if budget else None
    deps = parent.hooks.deps if setting.deps is None else None
    driver = type(parent)(parent.io, setting, journal, parent.audience, parent)
    await driver.drive(Overrides(budget=allowance) if allowance else None, answers, deps)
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


def _report(setting: Setting, open_call: OpenCall, child: RunState) -> Sequence[Change]:
    call = open_call.call
    if child.status is RunStatus.PAUSED and not child.has_work:
        return (ChildReported(call.id, child.usage, surface(call.id, child), child.pause_id),)
    report = ChildReported(call.id, child.usage)
    if child.status is RunStatus.COMPLETED:
        return report, CallFinished(result_of(open_call, child.output))
    if not child.has_stopped or _spent_allowance(child, setting.definition.budget):
        return (report,)  # the call stays open, so the child's work is kept
    problem = f"The sub-agent failed: {child.error.message if child.error else child.stop_reason}"
    if names := ", ".join(_unknown_outcomes(setting.store, child)):
        question = PendingToolCall(call, "interrupted", f"{problem}. It may have run: {names}")
        return (ChildReported(call.id, child.usage, (question,), f"stop_{child.seq}"),)
    return report, CallFinished(failure_of(open_call, problem))


def _spent_allowance(child: RunState, own: Budget | None) -> bool:
    """Whether the child ran out of its parent's budget, and not of its own."""
    name = limits.exhausted(child) or ""
    return getattr(child.overrides.budget, name, None) not in (None, getattr(own, name, None))


def _unknown_outcomes(store: Store, state: RunState) -> Iterator[str]:
    for call_id, call in state.calls.items():
        if call.child:
            with suppress(RunNotFound):
                yield from _unknown_outcomes(store, load(store, state.child_id(call_id)))
        elif call.started and not call.idempotent:
            yield call.call.name


async def follow_parent(child: Driver, parent: Driver) -> bool:
    """Pass on a cancel that came before the new child existed."""
    await parent.io.offload(on_store, parent.journal.lease.renew)
    if parent.journal.is_cancelled():
        child.journal.record(CancelHeard())
    return child.state.cancelling
