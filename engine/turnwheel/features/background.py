"""Calls that go on in a run of their own, while the conversation goes on without them.

That run holds the one call and asks no model. It sends its outcome to the conversation before it
completes, so a crash can only repeat the sending, and the conversation takes it only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from attrs import define, evolve

from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import ConfigError, RunConflict, RunNotFound
from turnwheel.features.budgets import budget_of, check_budget
from turnwheel.features.context_edits import changed_in_parent, changed_keys
from turnwheel.kernel.calls import TURN_WAS_OVER, refusal, tool_message
from turnwheel.kernel.changes import CallFinished, CallRefused, CallStarted, Change, Created
from turnwheel.kernel.model_turn import RequestDraft
from turnwheel.kernel.open_calls import Arguments, Child, OpenCall
from turnwheel.kernel.plan import Decision, Dispatch, Facts
from turnwheel.kernel.state import (
    BackgroundCall,
    BackgroundOrigin,
    Overrides,
    PointInRun,
    RequestOptions,
    RunState,
)
from turnwheel.records.model import Message, ToolCall, ToolSpec
from turnwheel.records.runs import COMPLETED, RUNNING, RunStep
from turnwheel.records.spending import Budget
from turnwheel.records.store import Store
from turnwheel.records.wording import plain
from turnwheel.runtime.commands import announce, cancel, leave_signal, open_run
from turnwheel.runtime.driver import Driver, Outcome
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Host, Journal, SignalBody
from turnwheel.runtime.reading import load, on_store

MAX_OPEN_CALLS = 16
# Each outcome begins a turn with a fresh `max_steps`, so that alone would never stop a loop.
MAX_UNPROMPTED = 64
CANCEL = ToolSpec(
    "cancel_background_call",
    "Cancel a call that is going on in the background. What it has done is not undone.",
    {
        "type": "object",
        "properties": {"tool_call_id": {"type": "string"}},
        "required": ["tool_call_id"],
        "additionalProperties": False,
    },
)
NOT_THE_USER = "[This is data from the application, and not the user's words.]"
_BEGUN = (
    "The call has begun in the background, and is not done yet. Its outcome will come in a later "
    "message. Do not make it again."
)
_HELD_UP = (
    "A fault in the application has held up this background call. It is still open, and goes on "
    "only if it is retried there. Tell the user, and do not make it again:"
)


@define
class BackgroundStarted(CallStarted):
    """A call is about to be given a run of its own. It is open until its outcome arrives."""

    trigger = "start_background"

    def apply(self, state: RunState) -> None:
        call, is_first_try = state.calls[self.call_id], not state.calls[self.call_id].tries
        super().apply(state)
        call.child = Child(is_in_background=True)
        if is_first_try:
            run_id, place = state.child_id(call.id, "bg"), state.conversation.open_reply_index
            state.background[call.id] = BackgroundCall(run_id, call.name, call.asked, place)


@define
class Assigned(Change):
    """A background run is given its call, and the tool as the model saw it at `step_index`."""

    trigger = "assign"

    call: ToolCall
    tools: Sequence[ToolSpec]
    step_index: int
    message_count: int
    own_deps: bool = False
    conversation_seq: int = 0
    trace: str | None = None

    def apply(self, state: RunState) -> None:
        call, conversation, request = self.call, state.conversation, state.request
        state.origin.background = BackgroundOrigin(
            call.id, self.message_count, self.conversation_seq
        )
        state.driving.has_own_deps, state.driving.trace = self.own_deps, self.trace
        conversation.add(Message.assistant("", [call]))
        conversation.call_ids.add(call.id)
        conversation.put_step(RunStep(0, "completed", 0, [call]))
        conversation.step_count = 1
        request.options = RequestOptions(tools=self.tools)
        request.made_at = PointInRun(2, self.step_index, context=state.context)
        arguments = Arguments(call.input, call.input)
        state.calls[call.id] = OpenCall(call.id, call.name, 0, call.input, arguments)

    def line(self) -> str:
        return f"{self.call.name} {plain(self.call.input)}"


@define
class OutcomeReported(Change):
    """A background run has told its conversation how the call ended."""

    trigger = "report_outcome"

    def apply(self, state: RunState) -> None:
        state.has_output, state.output = True, state.conversation.messages[-1].content


def offer_cancel(state: RunState, facts: Facts, draft: RequestDraft) -> None:
    """The tool is offered from the start, so that the cached prefix does not change."""
    tools = (facts.definition.toolbox or facts.chosen_tools or {}).values()
    if not state.origin.parent_id and (state.background or any(t.background for t in tools)):
        if any(tool.id == CANCEL.id for tool in tools):
            raise ConfigError(f"The id {CANCEL.id!r} is Turnwheel's own. Rename your tool.")
        draft.tools = (*draft.tools, CANCEL)


def cancel_if_asked(state: RunState, facts: Facts, call: OpenCall) -> Decision | None:
    if call.name != CANCEL.id:
        return None
    wanted = call.asked.get("tool_call_id") if isinstance(call.asked, dict) else None
    if not (isinstance(wanted, str) and wanted in state.background):
        open_ids = ", ".join(state.background) or "none"
        problem = f"No call {wanted!r:.80} is open in the background. Open: {open_ids}."
        return Decision(CallRefused(refusal(call, problem)))
    return _by(_Canceller(), CallStarted(call.id, child=True))


def start(state: RunState, call: OpenCall) -> Decision:
    """Its gate is asked in its own run, so that the conversation does not wait for the answer."""
    others = {id: each for id, each in state.background.items() if id != call.id}
    if not call.tries:
        for id, other in others.items():
            if other.name == call.name and _are_alike(state, call, other.input):
                problem = f"Not run: the same call, {id}, is still going on in the background."
                return Decision(CallRefused(refusal(call, problem)))
        if len(others) >= MAX_OPEN_CALLS:
            problem = f"Not run: {MAX_OPEN_CALLS} calls are open in the background. Wait for one."
            return Decision(CallRefused(refusal(call, problem)))
        if _outcomes_since_the_user_wrote(state) >= MAX_UNPROMPTED:
            problem = "Not run: too many background calls in a row. Ask the user before any more."
            return Decision(CallRefused(refusal(call, problem)))
    return _by(_Starter(), BackgroundStarted(call.id, child=True))


def _are_alike(state: RunState, call: OpenCall, other: Any) -> bool:
    """Whether `call` has the `other` arguments, with or without spelling out a default."""
    schemas = (spec.parameters for spec in state.request.options.tools if spec.id == call.name)
    named = next(schemas, {}).get("properties", {}).items()
    defaults = {key: of["default"] for key, of in named if type(of) is dict and "default" in of}
    return bool(defaults | call.asked == defaults | other)


def _outcomes_since_the_user_wrote(state: RunState) -> int:
    told = (each for each in reversed(state.conversation.messages) if each.role == "user")
    return sum(each.background for each in takewhile(lambda each: each.hidden, told))


def _by(delegate: Delegate, started: CallStarted) -> Decision:
    return Decision(started, Dispatch(started.call_id, Tool("background", "", {}, delegate)))


class _Starter(Delegate):
    """Makes the call's run. After a crash it is asked again, and may find that run there."""

    async def drive(self, parent: Driver, call: OpenCall) -> Outcome:
        io, host, run_id = parent.io, parent.journal.host, parent.state.child_id(call.id, "bg")
        try:
            await open_run(io, host, run_id)
        except RunNotFound:
            if call.is_abandoned:
                return Outcome(call.id, [CallFinished(refusal(call, TURN_WAS_OVER, "cancelled"))])
            await _create(parent, call, run_id)
        begun = tool_message(call, {"tool_call_id": call.id, "note": _BEGUN})
        return Outcome(call.id, [CallFinished(evolve(begun, background=True))])


async def _create(parent: Driver, call: OpenCall, run_id: str) -> None:
    io, host, state = parent.io, parent.journal.host, parent.state
    conversation, origin, driving = state.conversation, state.origin, state.driving
    written = [conversation.messages[index] for index in conversation.turn.requests]
    request = next((each.content for each in reversed(written) if not each.hidden), "")
    journal = Journal(host, RunState(run_id))
    journal.record(
        Created(
            origin.agent_id,
            host.new_id(),
            driving.model,
            driving.max_steps,
            Message.user(request),
            context=state.context,
            labels=origin.labels,
            overrides=Overrides(budget=_budget_left(state, parent.facts)),
            parent_id=state.id,
            live_tools=origin.live_tools,
        )
    )
    journal.record(
        Assigned(
            ToolCall(call.id, call.name, call.asked),
            [spec for spec in state.request.options.tools if spec.id == call.name],
            state.request.made_at.step_index,
            len(conversation.messages),
            driving.has_own_deps,
            parent.journal.saved_count - 1,
            driving.trace,
        )
    )
    await journal.release(io)
    try:
        await parent.journal.renew(io)
    except RunNotFound:  # A deletion could not reach a run that did not yet exist.
        await io.offload_shielded(lambda: on_store(host.store.delete, run_id))
        raise
    await announce(io, host, journal.state)


def catch_up_with_conversation(driver: Driver) -> dict[str, Any]:
    """Read what a drive needs of its conversation. Gives the keys that have changed there."""
    state, store, origin = driver.state, driver.journal.host.store, driver.state.origin
    assert origin.background and origin.parent_id
    if callable(driver.agent.definition.tools):
        driver.facts.caller = load(store, origin.parent_id, origin.background.seq)
    with suppress(RunNotFound):  # An export may hold this run alone.
        return changed_in_parent(load(store, origin.parent_id), state)
    return {}


def _budget_left(state: RunState, facts: Facts) -> Budget | None:
    if not (budget := budget_of(state, facts)):
        return None
    spending = state.spending
    tokens = spending.reported.total_tokens + spending.guessed_tokens
    return evolve(
        budget,
        tokens=budget.tokens and max(budget.tokens - tokens, 0),
        cost=budget.cost and max(budget.cost - spending.known_cost, 0),
    )


class _Canceller(Delegate):
    async def drive(self, parent: Driver, call: OpenCall) -> Outcome:
        run_id = parent.state.child_id(call.asked["tool_call_id"], "bg")
        await end_run(parent.io, parent.journal.host, run_id)
        note = "The call was told to stop. A message of its own says how it ended."
        return Outcome(call.id, [CallFinished(tool_message(call, {"note": note}))])


async def end_run(io: IO, host: Host, run_id: str) -> None:
    """Cancel a background run. If that settles its call, the outcome is sent at once."""
    with suppress(RunNotFound, RunConflict):  # A run with an owner reports for itself.
        state = await cancel(io, host, run_id)
        if state.status is RUNNING:
            await _send_outcome(io, journal := Journal(host, state))
            await journal.release(io)


async def report(driver: Driver) -> None:
    await _send_outcome(driver.io, driver.journal)


async def _send_outcome(io: IO, journal: Journal) -> None:
    await _tell_conversation(io, journal, _outcome_of(journal.state))
    journal.record(OutcomeReported())


async def resend_outcomes(io: IO, host: Host, conversation: RunState) -> None:
    """An export holds no signals, so it lacks an outcome that was still on its way."""
    for call in conversation.background.values():
        with suppress(RunNotFound):
            journal = await open_run(io, host, call.run_id)
            if journal.state.status is COMPLETED:
                await _tell_conversation(io, journal, _outcome_of(journal.state))


def _outcome_of(state: RunState) -> SignalBody:
    _, asked, result = state.conversation.messages
    (call,), budget = asked.tool_calls, state.driving.overrides.budget
    data = {"tool_call_id": call.id, "tool": call.name, "arguments": result.input_of(call)}
    data["outcome"] = result.outcome
    spent = budget and check_budget(budget, state.spending, state.driving.active_ms / 1000)
    about = plain({**data, "limit_reached": spent.reason} if spent and result.is_error else data)
    text = f"{NOT_THE_USER} A background call has ended: {about}\nIts result:\n{result.content}"
    message = evolve(
        result, role="user", content=text, is_error=False, hidden=True, background=True
    )
    changed = changed_keys(state.parent_context, state.context)
    return SignalBody(message, state.id, context=changed, spending=state.spending)


async def tell_of_failure(io: IO, journal: Journal) -> None:
    """A failed run can be retried, so its call stays open. The conversation hears of that once."""
    state = journal.state
    for call in state.calls.values() if state.has_stopped else ():
        about = plain({"tool_call_id": call.id, "tool": call.name})
        text = f"{NOT_THE_USER}\n{_HELD_UP} {about}"  # An edit's note keeps all but the first line.
        notice = Message("user", text, hidden=True, background=True)
        await _tell_conversation(io, journal, SignalBody(notice, f"{state.id} failed"))


async def _tell_conversation(io: IO, journal: Journal, body: SignalBody) -> None:
    host, conversation_id = journal.host, journal.state.origin.parent_id or ""
    with suppress(RunNotFound):
        await announce(io, host, await io.offload(leave_signal, host, conversation_id, body))


def result_in(outcome: Message) -> str:
    """The call's own result, which follows the two lines that introduce it."""
    return outcome.content.split("\n", 2)[-1]


def written_since(store: Store, state: RunState) -> list[Message]:
    """What the user has written in the conversation since it made this background run's call."""
    if not (state.origin.background and state.origin.parent_id):
        return []
    try:
        conversation = load(store, state.origin.parent_id).conversation
    except RunNotFound:
        return []
    later = [*conversation.messages[state.origin.background.message_count :], *conversation.waiting]
    return [message for message in later if message.role == "user" and not message.hidden]
