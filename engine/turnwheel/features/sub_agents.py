"""Runs a sub-agent as a child run of its parent's call, and passes its questions up."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from attrs import define, evolve

from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import (
    Blocked,
    InvalidAnswer,
    RunConflict,
    RunNotFound,
    ScriptFailed,
    StoreError,
)
from turnwheel.features.budgets import budget_of
from turnwheel.features.context_edits import changed_in_parent
from turnwheel.kernel.answers import answer_pause, answers_under
from turnwheel.kernel.calls import TURN_WAS_OVER, failure, result
from turnwheel.kernel.changes import Answered, CallFinished, CallStarted, CancelReceived, Change
from turnwheel.kernel.open_calls import Answers, Child, OpenCall, Promise, Reach
from turnwheel.kernel.plan import Decision, Dispatch
from turnwheel.kernel.results import request_of
from turnwheel.kernel.state import HOOK_ERROR, NO_OVERRIDES, Overrides, RunState, Stop
from turnwheel.records.model import CallOutcome, File, Image, Message, ToolCall
from turnwheel.records.runs import COMPLETED, PAUSED, PendingToolCall, RunError
from turnwheel.records.secrets import describe
from turnwheel.records.spending import Budget, Spending
from turnwheel.records.store import Store
from turnwheel.records.values import copy_json, to_text
from turnwheel.runtime.commands import cancel_children, cancel_family, create, open_run
from turnwheel.runtime.driver import Driver, Outcome
from turnwheel.runtime.journal import Host, Journal
from turnwheel.runtime.parts import AgentParts, Inputs
from turnwheel.runtime.reading import load, on_store
from turnwheel.schema.json_schema import Shape

MAX_AGENT_DEPTH = 16
PROGRAM_CHANGED = "program_changed"
_POLLS_PER_LEASE = 20
# The model did answer in these cases, so it is the child's task that failed, and not its provider.
_BAD_ANSWERS = ("empty_reply", "invalid_output")
_BUDGET_FIELDS = {"max_tokens": "tokens", "max_cost": "cost", "max_seconds": "seconds"}
_TASK = "The task, with all it needs."
_TASK_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": _TASK}},
    "required": ["input"],
    "additionalProperties": False,
}


def task_shape(input_type: Any, tool_id: str) -> Shape:
    what = f"The input of tool {tool_id!r}"
    if input_type is str:
        return Shape(_TASK_SCHEMA, what)
    from turnwheel.schema.classes import Field
    from turnwheel.schema.signatures import shape_of

    return shape_of([Field("input", input_type, description=_TASK)], what, is_signature=True)


class SubAgent(Delegate):
    """The `execute` of the tool that `Agent.as_tool` makes."""

    def __init__(self, parts: AgentParts, takes_attachments: bool = False) -> None:
        self.parts, self.takes_attachments = parts, takes_attachments

    async def drive(self, parent: Driver, call: OpenCall) -> Outcome:
        if len(list(parent.ancestors())) >= MAX_AGENT_DEPTH:
            return _closed(call, f"Not run: sub-agents nest at most {MAX_AGENT_DEPTH} deep.")
        try:
            child = await _once_free(parent, call, _cancel if call.is_abandoned else self._drive)
            if child is None:
                return _closed(call, TURN_WAS_OVER, "cancelled")
            return await self.conclude(parent, call, child)
        except Blocked as refusal:
            return _closed(
                call, f"The sub-agent refused the task: {parent.facts.describe(refusal)}"
            )
        except StoreError as outage:
            return Outcome(call.id, (), outage=outage)
        except (RunConflict, RunNotFound, ScriptFailed):
            raise
        except Exception as error:
            # A hook, the deps or the client is broken. That fails the root, which can be continued.
            assert call.child
            child_facts = parent.children.get(call.id, parent).facts
            secrets = [*parent.facts.secrets(), *child_facts.secrets()]
            cause = f"{self.parts.definition.id!r} cannot run: {describe(error, secrets)}"
            broken = RunError(HOOK_ERROR, f"Sub-agent {cause}", retryable=True)
            return Outcome(call.id, [ChildReported(call.id, call.child.spending, outage=broken)])

    async def _drive(self, parent: Driver, call: OpenCall) -> RunState:
        """Start the child, or resume it if it can go on."""
        assert call.child
        deps = parent.facts.deps if self.parts.deps is None else None
        journal = await self._open(parent, call, deps)
        child, ended = journal.state, call.child.ended
        answers = [
            each
            for each in call.child.answers
            if (each.key or "") not in child.conversation.keys and each.pause_id == child.pause_id
        ]
        is_second_try = call.approval is not None and call.approval.question.kind == "interrupted"
        may_restart = child.has_stopped and (is_second_try or not self._has_failed_for_good(child))
        if answers or ended or may_restart or child.is_due(journal.clock()):
            if journal.saved_count:  # An owner that has lost the parent must leave the child alone.
                await parent.journal.renew(parent.io)
            driver = parent.children[call.id] = self.driver(journal, parent)
            news = changed_in_parent(parent.state, child)
            await driver.run(Inputs(self._prices(parent), answers, None, deps, ended, news))
        return child

    async def _open(self, parent: Driver, call: OpenCall, deps: Any) -> Journal:
        state, host = parent.state, parent.journal.host
        child_id = state.child_id(call.id)
        with suppress(RunNotFound):
            journal = await open_run(parent.io, host, child_id)
            self.parts.check_owns(journal.state)
            return journal
        return await create(
            parent.io,
            host,
            self.parts,
            child_id,
            overrides=NO_OVERRIDES,
            deps=deps,
            context=state.context,
            labels=state.origin.labels,
            parent_id=state.id,
            live_tools=state.origin.live_tools,
            **await self.first_turn(parent, call),
        )

    async def first_turn(self, parent: Driver, call: OpenCall) -> dict[str, Any]:
        """The fields of the child's `Created` that come from the call."""
        task = call.arguments.shown["input"]
        attached = await _attachments_from_user(parent) if self.takes_attachments else ()
        message = Message.user(to_text(task, "The input"), *attached)
        return {"message": message, "input": () if type(task) is str else (task,)}

    def driver(self, journal: Journal, parent: Driver) -> Driver:
        return Driver(self.parts, journal, parent.audience, parent)

    def _prices(self, parent: Driver) -> Overrides | None:
        """A child prices its replies as its parent would, unless it has prices of its own."""
        shared, own = budget_of(parent.state, parent.facts), self.parts.definition.budget
        if not (shared and shared.prices):
            return None
        return Overrides(budget=Budget(prices=shared.prices | (own.prices if own else {})))

    def _has_failed_for_good(self, child: RunState) -> bool:
        own_budget = self.parts.definition.budget
        return child.has_stopped and not (_outage(child) or _spent_shared_budget(child, own_budget))

    async def conclude(self, parent: Driver, call: OpenCall, child: RunState) -> Outcome:
        """What the child came to means for the call."""
        if not self._has_failed_for_good(child):
            return _report(call, child)
        return await parent.io.offload(_wind_up, parent.journal.host, call, child, self.explain)

    def explain(self, store: Store, child: RunState) -> str:
        return _explain(store, child)


class _Dismissal(Delegate):
    """Ends the child of a call whose tool a deploy has taken away. It needs none of its code."""

    def __init__(self, problem: str) -> None:
        self.problem = problem

    async def drive(self, parent: Driver, call: OpenCall) -> Outcome:
        if not (child := await _once_free(parent, call, _cancel)):
            return _closed(call, self.problem)
        if child.status is COMPLETED:
            return _report(call, child)
        child.stop = Stop("condition", text=self.problem.rstrip("."))  # Only the report reads this.
        return await parent.io.offload(_wind_up, parent.journal.host, call, child, _explain)


def dismiss(call: OpenCall, problem: str) -> Decision:
    tool = Tool(call.name, "", {}, _Dismissal(problem))
    return Decision(CallStarted(call.id, child=True), Dispatch(call.id, tool))


@define
class ChildReported(Change):
    """A sub-agent came back: what it has used in all, and what it waits for, if anything.

    `outage` is a failure of its model, or of its start, that a later try may get past.
    """

    trigger = "report_child"
    ends_active_time = True

    call_id: str
    spending: Spending
    pending: Sequence[PendingToolCall] = ()
    pause_id: str | None = None
    outage: RunError | None = None

    def apply(self, state: RunState) -> None:
        call, conversation = state.calls[self.call_id], state.conversation
        before = call.child or Child()
        spent, step = self.spending - before.spending, conversation.steps[-1]
        state.spending += spent
        conversation.put_step(evolve(step, usage=step.usage + spent.usage))
        if self.pending and self.pause_id != before.pause_id:
            state.pause_id = None
        # A child that could not start has not taken its answers. None of them can land twice.
        answers, ended = (before.answers, before.ended) if self.outage else ((), ())
        call.child = Child(self.spending, self.pause_id, answers, self.outage, ended)
        if self.pending and self.pending[0].call.id == call.id:
            call.ask(self.pending[0])
        else:
            # What the sub-agent still asks, word for word, counts from when it first asked.
            same = {(each.call.id, each.kind): each.call for each in self.pending}
            call.first_asked = {
                each.call.id: asked
                for each in call.questions
                if same.get((each.call.id, each.kind)) == each.call
                and (asked := call.when_asked(each))
            }
            call.questions, call.approval = self.pending, None
            if not state.origin.is_sub_agent:
                call.start_deadlines()
            call.move("report")

    def line(self) -> str:
        return self.call_id


async def _once_free(
    parent: Driver, call: OpenCall, act: Callable[[Driver, OpenCall], Awaitable[RunState | None]]
) -> RunState | None:
    """After a crash, the child's lease can outlast the parent's by up to one term."""
    for _ in range(2 * _POLLS_PER_LEASE):
        with suppress(RunConflict):
            return await act(parent, call)
        await parent.io.sleep(parent.journal.host.lease_seconds / _POLLS_PER_LEASE)
        await parent.journal.renew(parent.io)
    raise RunConflict(f"A sub-agent of run {parent.state.id!r} has another owner. Try again later.")


async def _cancel(parent: Driver, call: OpenCall) -> RunState | None:
    """End a child that is no longer wanted, if it was ever made. None of its code is needed."""
    host, child_id = parent.journal.host, parent.state.child_id(call.id)
    await parent.journal.renew(parent.io)  # An owner that has lost the parent leaves it alone.
    try:
        child = await parent.io.offload(lambda: cancel_family(host, load(host.store, child_id)))
    except RunNotFound:
        return None
    if child.can_be_cancelled:
        raise RunConflict(f"Run {child_id!r} still has an owner.")
    return child


async def _attachments_from_user(parent: Driver) -> tuple[list[Image], list[File]]:
    """Those that the calling agent's model is still shown, through any programs in between."""
    state = next(d.state for d in (parent, *parent.ancestors()) if not d.state.origin.is_program)
    if state.origin.background:
        state = await parent.io.offload(load, parent.journal.host.store, state.origin.parent_id)
    given = [each for each in request_of(state).messages if each.role == "user" and not each.hidden]
    images = dict.fromkeys(image for message in given for image in message.images)
    return [*images], [*dict.fromkeys(file for message in given for file in message.files)]


async def catch_up_with_parent(child: Driver) -> bool:
    """A cancel or a deletion could not reach a child that did not yet exist. True if cancelled."""
    parent, store = child.parent, child.journal.host.store
    assert parent
    try:
        if not await child.io.offload(on_store, _is_untouched, store, parent.journal):
            await parent.journal.renew(child.io)
    except RunNotFound:
        await child.io.offload_shielded(lambda: on_store(store.delete, child.state.id))
        raise
    if child.state.can_be_cancelled and parent.journal.is_being_cancelled:
        child.journal.record(CancelReceived())
    return child.state.is_cancelling


def _is_untouched(store: Any, journal: Journal) -> bool:
    """Whether nobody has signalled a run or written to it. Two reads cost less than a renewal.

    The signals are read first, because whoever takes one away adds a snapshot as they do.
    """
    if not hasattr(store, "read_signals") or store.read_signals(journal.state.id):
        return False
    return len(store.read(journal.state.id, journal.saved_count - 1)) == 1


def _closed(call: OpenCall, problem: str, outcome: CallOutcome = "refused") -> Outcome:
    return Outcome(call.id, [CallFinished(failure(call, problem, outcome))])


def _report(call: OpenCall, child: RunState) -> Outcome:
    """The call stays open unless the child has completed."""
    reported = ChildReported(call.id, child.spending, outage=_outage(child))
    if child.status is COMPLETED:
        return Outcome(call.id, [reported, CallFinished(result(call, child.output))])
    if child.status is PAUSED and not child.has_work:
        reported.pending, reported.pause_id = _surface(call, child), child.pause_id
    return Outcome(call.id, [reported])


def _wind_up(
    host: Host, call: OpenCall, child: RunState, explain: Callable[[Store, RunState], str]
) -> Outcome:
    """Report a child that has failed for good. If a person is asked, an approval resumes it."""
    assert child.stop
    problem, spending = explain(host.store, child), child.spending
    if child.stop.reason == PROGRAM_CHANGED or any(_tools_in_doubt(host.store, child)):
        question = PendingToolCall(call.call, "interrupted", problem)
        return Outcome(call.id, [ChildReported(call.id, spending, [question], f"stop_{child.seq}")])
    cancel_children(host, child)  # Nobody can resume it, so they must not wait for ever.
    # A cancel that came too late to prevent every effect must not read as if nothing had run.
    is_partial = any(reach == Reach.WRITES for _, reach in _tools_that_ran(host.store, child))
    was_in_time = child.is_cancelled and not is_partial
    failed = failure(call, problem, "cancelled" if was_in_time else "error")
    ending = CallFinished(evolve(failed, partial=is_partial))
    return Outcome(call.id, [ChildReported(call.id, spending), ending])


def _explain(store: Store, child: RunState) -> str:
    assert child.stop
    cause = child.stop.error.message if child.stop.error else child.stop.reason
    problem = f"The sub-agent failed: {cause}"
    if in_doubt := ", ".join(_tools_in_doubt(store, child)):
        return f"{problem}. It may have run: {in_doubt}"
    names = (name for name, reach in _tools_that_ran(store, child) if reach != Reach.READS)
    if ran := ", ".join(dict.fromkeys(names)):
        problem += (
            f". These tools had already run, or may have, so do not have that repeated: {ran}"
        )
    return problem


def _tools_in_doubt(store: Store, state: RunState) -> Iterator[str]:
    """The tools, at any depth, whose effects may or may not have happened."""
    for call in state.calls.values():
        if call.child:
            with suppress(RunNotFound):
                yield from _tools_in_doubt(store, load(store, state.child_id(call.id)))
        elif call.may_have_run and call.promise < Promise.READ_ONLY:
            yield call.name


def _tools_that_ran(store: Store, state: RunState) -> Iterator[tuple[str, Reach]]:
    """The tools, at any depth, whose calls are over and ran, or may have. Each has its reach."""
    conversation = state.conversation
    for ran in [*conversation.messages, *(call.held_result for call in state.calls.values())]:
        if ran and ran.name and ran.outcome in ("ok", "unknown"):
            yield ran.name, conversation.tool_reach.get(ran.name, Reach.WRITES)
    for call_id in conversation.call_ids:
        with suppress(RunNotFound):
            child = load(store, state.child_id(call_id))
            yield from _tools_that_ran(store, child)
            yield from ((name, Reach.WRITES) for name in _tools_in_doubt(store, child))


def forward(state: RunState, parent: str, answers: Answers) -> Answers:
    child = state.calls[parent].child
    assert child
    approvals = answers_under(answers.approvals, parent)
    rejections = answers_under(answers.rejections, parent)
    named = Answers(pause_id=child.pause_id, key=f"answer {state.seq}")
    for decision in (*approvals, *rejections):
        if decision.tool_call_id == child.pause_id:  # `_surface` showed a review as this call.
            (review,) = state.calls[parent].questions
            if approvals and decision.input not in (None, review.call.input):
                raise InvalidAnswer(
                    f"The response under review in {review.call.id!r} cannot be edited. "
                    "Approve it as it is, or reject it with your changes as the reason."
                )
            text = decision.reason or "A person rejected this response."
            return evolve(named, accept=True) if approvals else evolve(named, human_input=text)
    outputs = answers_under(answers.tool_outputs, parent)
    return evolve(named, approvals=approvals, rejections=rejections, tool_outputs=outputs)


def _surface(parent_call: OpenCall, child: RunState) -> tuple[PendingToolCall, ...]:
    """A child's questions under its parent's call. A review becomes a call to approve or reject."""
    pending = child.questions
    if (review := child.review) and child.pause_id:
        reply, asked = child.conversation.messages[-1], review.request
        shown = {"text": reply.content, "tool_calls": [*map(copy_json, reply.tool_calls)]}
        call = ToolCall(child.pause_id, "human_review", shown)
        pending = [
            PendingToolCall(
                call, "approval", asked.reason, asked.payload, expires_after=asked.expires_after
            )
        ]
    if child.origin.is_program:  # The outermost one is shown, because it may be a model's code.
        pending = [evolve(each, made_by=parent_call.call) for each in pending]
    return tuple(
        evolve(p, call=evolve(p.call, id=f"{parent_call.id}/{p.call.id}")) for p in pending
    )


def _outage(child: RunState) -> RunError | None:
    error = child.stop.error if child.stop else None
    return error if error and error.retryable and error.kind not in _BAD_ANSWERS else None


def _spent_shared_budget(child: RunState, own: Budget | None) -> bool:
    """Whether the child ran out of its parent's budget, and not of its own."""
    kind = child.stop.kind if child.stop else ""
    # Format 1 stored what the parent had left as the child's override.
    field = _BUDGET_FIELDS.get(kind, "")
    handed_down = getattr(child.driving.overrides.budget, field, None)
    return kind == "parent_budget" or handed_down not in (None, getattr(own, field, None))


def check_forwarded(store: Store, state: RunState, change: Answered) -> None:
    """Try the answers that are meant for sub-agents on their runs, saving nothing."""
    for call_id, answers in change.forwarded.items():
        child = load(store, state.child_id(call_id))
        check_forwarded(store, child, answer_pause(child, answers))
