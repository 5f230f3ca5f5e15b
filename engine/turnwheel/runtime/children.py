"""Runs a sub-agent as a child run of its parent's call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from turnwheel.definition.tools import Tool
from turnwheel.errors import Blocked, RunConflict, RunNotFound, StoreError
from turnwheel.kernel import sub_agents
from turnwheel.kernel.answers import answer
from turnwheel.kernel.changes import CallFinished, CancelReceived, Change
from turnwheel.kernel.state import NO_OVERRIDES, Answers, OpenCall, Overrides, Promise, RunState
from turnwheel.kernel.tool_results import TURN_WAS_OVER, failure
from turnwheel.records.model import Message
from turnwheel.records.runs import Budget
from turnwheel.records.store import Store
from turnwheel.records.values import to_text
from turnwheel.runtime.drive import Drive, Inputs
from turnwheel.runtime.host import Host
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.parts import AgentParts, SubAgent
from turnwheel.runtime.reading import load, on_store
from turnwheel.runtime.signals import cancel, cancel_children, is_being_cancelled

DriveRun = Callable[[Drive, Inputs], Awaitable[object]]
MAX_AGENT_DEPTH = 16
_POLLS_PER_LEASE = 20


async def run_child(
    parent: Drive, tool: Tool, call: OpenCall, drive_run: DriveRun
) -> Sequence[Change]:
    """Start or resume the child with `drive_run`, and report what it came to."""
    assert isinstance(tool.execute, SubAgent)
    agent, host = tool.execute.parts, parent.journal.host
    if len(list(parent.ancestors())) >= MAX_AGENT_DEPTH:
        problem = f"Not run: sub-agents nest at most {MAX_AGENT_DEPTH} deep."
        return (CallFinished(failure(call, problem, "refused")),)
    # After a crash, the child's lease can outlast the parent's by up to one term.
    for _ in range(2 * _POLLS_PER_LEASE):
        try:
            if not call.is_abandoned:
                child = await _drive(parent, agent, call, drive_run)
            elif cancelled := await _cancel(parent, call):
                child = cancelled
            else:
                return (CallFinished(failure(call, TURN_WAS_OVER, "cancelled")),)
        except Blocked as refusal:
            problem = f"The sub-agent refused the task: {parent.facts.describe(refusal)}"
            return (CallFinished(failure(call, problem, "refused")),)
        except RunConflict:
            await parent.io.sleep(host.lease_seconds / _POLLS_PER_LEASE)
            await parent.journal.renew(parent.io)
            continue
        except (StoreError, RunNotFound):
            raise
        except Exception as error:
            cause = parent.facts.describe(error)
            return sub_agents.report_no_start(call, agent.definition.id, cause)
        if not sub_agents.has_failed_for_good(child, agent.definition.budget):
            return sub_agents.report(call, child)
        return await parent.io.offload(_wind_up, host, call, child)
    raise RunConflict(f"A sub-agent of run {parent.state.id!r} has another owner. Try again later.")


async def _cancel(parent: Drive, call: OpenCall) -> RunState | None:
    """End the child of an earlier user turn, if it was ever made. None of its code is needed."""
    host, child_id = parent.journal.host, parent.state.child_id(call.id)
    await parent.journal.renew(parent.io)  # An owner that has lost the parent leaves it alone.
    try:
        child = await parent.io.offload(lambda: cancel(host, load(host.store, child_id)))
    except RunNotFound:
        return None
    if child.can_be_cancelled:
        raise RunConflict(f"Run {child_id!r} still has an owner.")
    return child


async def _drive(parent: Drive, agent: AgentParts, call: OpenCall, drive_run: DriveRun) -> RunState:
    journal = await _open(parent, agent, call)
    child = journal.state
    answers = sub_agents.unspent_answers(call, child)
    can_go_on = answers or child.is_due(journal.clock())
    if not (can_go_on or sub_agents.is_worth_resuming(call, child, agent.definition.budget)):
        return child
    if journal.saved_count:  # An owner that has lost the parent must leave the child alone.
        await parent.journal.renew(parent.io)
    drive = parent.children[call.id] = Drive(agent, journal, parent.audience, parent)
    deps = _deps(parent, agent)
    await drive_run(drive, Inputs(overrides=_prices(parent, agent), answers=answers, deps=deps))
    return child


def _deps(parent: Drive, agent: AgentParts) -> Any:
    return parent.facts.deps if agent.deps is None else None


def _prices(parent: Drive, agent: AgentParts) -> Overrides | None:
    """A child prices its replies as its parent would, unless it has prices of its own."""
    shared, own = parent.facts.budget(parent.state), agent.definition.budget or Budget()
    if not (shared and shared.prices):
        return None
    return Overrides(budget=Budget(prices=shared.prices | own.prices))


async def _open(parent: Drive, agent: AgentParts, call: OpenCall) -> Journal:
    state, host = parent.state, parent.journal.host
    child_id = state.child_id(call.id)
    with suppress(RunNotFound):
        child = await parent.io.offload(load, host.store, child_id)
        agent.check_owns(child)
        return Journal(host, child)
    return await agent.create(
        parent.io,
        host,
        child_id,
        Message.user(to_text(call.arguments.shown["input"], "The input")),
        NO_OVERRIDES,
        _deps(parent, agent),
        context=state.context,
        labels=state.origin.labels,
        parent_id=state.id,
        live_tools=state.origin.live_tools,
    )


async def catch_up_with_parent(child: Drive) -> bool:
    """A cancel or a deletion could not reach a child that did not yet exist. True if cancelled."""
    parent, store = child.parent, child.journal.host.store
    assert parent
    try:
        await parent.journal.renew(child.io)
    except RunNotFound:
        await child.io.offload_shielded(lambda: on_store(store.delete, child.state.id))
        raise
    if child.state.can_be_cancelled and is_being_cancelled(parent.journal):
        child.journal.record(CancelReceived())
    return child.state.is_cancelling


def _wind_up(host: Host, call: OpenCall, child: RunState) -> Sequence[Change]:
    """Report a child that has failed for good."""
    if in_doubt := [*_tools_in_doubt(host.store, child)]:
        return sub_agents.report_failure(call, child, in_doubt=in_doubt)
    done = [*_tools_that_ran(host.store, child)]
    cancel_children(host, child)  # Nobody can resume it, so they must not wait for ever.
    return sub_agents.report_failure(call, child, done=done)


def _tools_in_doubt(store: Store, state: RunState) -> Iterator[str]:
    """The tools, at any depth, whose effects may or may not have happened."""
    for call in state.calls.values():
        if call.child:
            with suppress(RunNotFound):
                yield from _tools_in_doubt(store, load(store, state.child_id(call.id)))
        elif call.may_have_run and call.promise < Promise.READ_ONLY:
            yield call.name


def _tools_that_ran(store: Store, state: RunState) -> Iterator[str]:
    """The tools, at any depth, whose calls are over and had, or may have had, their effects."""
    results = [*state.conversation.messages, *(call.held_result for call in state.calls.values())]
    yield from (
        str(result.name) for result in results if result and result.outcome in ("ok", "unknown")
    )
    for call_id in state.conversation.call_ids:
        with suppress(RunNotFound):
            yield from _tools_that_ran(store, load(store, state.child_id(call_id)))


def check_forwarded(store: Store, state: RunState, answers: Answers) -> None:
    """Try the answers that are meant for sub-agents on their runs, saving nothing."""
    for call_id, theirs in answer(state, answers).forwarded.items():
        check_forwarded(store, load(store, state.child_id(call_id)), theirs)
