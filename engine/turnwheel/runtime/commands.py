"""The one way to write to a run from outside: for agents, `Runs`, the chat app and the inspector.

A command that returns a `Journal` has saved nothing. Its caller drives the run, or releases it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from attrs import evolve

from turnwheel.errors import ConfigError, InvalidValue, RunConflict, RunNotFound
from turnwheel.kernel.answers import answer_pause
from turnwheel.kernel.changes import Answered, CancelReceived, Created, Driven, Suspended
from turnwheel.kernel.decide import cancellation, next_turn
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.results import asks_a_person, summary_of
from turnwheel.kernel.state import GoingBack, Overrides, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import FINISHED
from turnwheel.records.values import check_name, to_json
from turnwheel.runtime.io import BLOCKING, IO, finish, resolve
from turnwheel.runtime.journal import Host, Journal, SignalBody, read_signals
from turnwheel.runtime.parts import AgentParts, Inputs
from turnwheel.runtime.reading import load, on_store

_WAITS_FOR_A_WORKER = (0.01, 0.05, 0.2)


async def create(
    io: IO,
    host: Host,
    agent: AgentParts,
    run_id: str,
    message: Message,
    overrides: Overrides,
    deps: Any,
    **fields: Any,
) -> Journal:
    """A new run. `fields` are those of `Created`."""
    definition, journal = agent.definition, Journal(host, RunState(run_id))
    created = Created(
        definition.id,
        host.new_id(),
        agent.model_for(overrides),
        overrides.max_steps or definition.max_steps,
        message,
        overrides=overrides,
        checks_input=definition.check_input is not None,
        **fields,
    )
    if created.checks_input:
        from turnwheel.features.guards import check_first_turn

        created.advance(draft := RunState(run_id))
        facts = Facts(definition, draft, await agent.deps_for(io, draft, deps))
        created = await resolve(io, check_first_turn(draft, facts, created))
    journal.record(created)
    return journal


async def submit(io: IO, journal: Journal, has_fixed_start: bool) -> RunState:
    """Save a new run for a worker. If the same request made it before, that run is returned."""
    host, state = journal.host, journal.state
    asked = _what_was_asked(state, has_fixed_start)
    try:
        await journal.release(io)
    except RunConflict:
        held = _what_was_asked(await io.offload(load, host.store, state.id, 0), has_fixed_start)
        if different := [name for name in asked if asked[name] != held[name]]:
            raise RunConflict(
                f"Run {state.id!r} exists with another {different[0]}. Use another id."
            ) from None
        state = await io.offload(load, host.store, state.id)
    return await announce(io, host, state)


def _what_was_asked(new: RunState, has_fixed_start: bool) -> dict[str, object]:
    """What must match for a second `submit` to be the same request."""
    start_ms = new.driving.start_at_ms
    return {
        "agent": new.origin.agent_id,
        "input or history": list(new.conversation.messages),
        "set of labels": new.origin.labels,
        "context": new.context,
        "model, max_steps or budget": new.driving.overrides,
        "start_at": start_ms if has_fixed_start else start_ms is not None,
    }


async def open_run(io: IO, host: Host, run_id: str) -> Journal:
    """A stored run, as it stands."""
    return Journal(host, await io.offload(load, host.store, run_id))


async def open_root(io: IO, host: Host, run_id: str) -> Journal:
    """As `open_run`, for a request that a sub-agent takes only through its parent."""
    journal = await open_run(io, host, run_id)
    if journal.state.origin.is_sub_agent:
        parent_id = journal.state.origin.parent_id
        raise RunConflict(f"Run {run_id!r} is a sub-agent's. Go through its parent, {parent_id!r}.")
    return journal


async def check_answers(io: IO, journal: Journal, answers: Answers) -> Answered:
    """The change that `answers` make, if they come in time, and fit the run and its sub-agents."""
    from turnwheel.features.timers import check_in_time

    check_in_time(journal.state, answers, journal.clock())
    change = answer_pause(journal.state, answers)
    if change.forwarded:
        from turnwheel.features.sub_agents import check_forwarded

        await io.offload(check_forwarded, journal.host.store, journal.state, change)
    return change


async def answer(io: IO, host: Host, run_id: str, answers: Answers) -> RunState:
    """Save answers, and leave the run for a worker. They fit only what it asks as they come."""
    journal = await open_root(io, host, run_id)
    asked = journal.state.latest_pause
    pause_id = answers.pause_id or (asked.pause_id if asked else None)
    for seconds in _WAITS_FOR_A_WORKER if asks_a_person(journal.state) else ():
        with suppress(RunConflict):  # A worker has just taken the run, for an earlier answer.
            return await _answer(io, journal, answers)
        await io.sleep(seconds)
        journal, answers = await open_root(io, host, run_id), evolve(answers, pause_id=pause_id)
    return await _answer(io, journal, answers)


async def _answer(io: IO, journal: Journal, answers: Answers) -> RunState:
    host = journal.host
    if state := await answer_ahead(io, journal, answers):
        return await announce(io, host, state)
    journal.record(await check_answers(io, journal, answers))
    await journal.release(io)
    return await announce(io, host, journal.state)


async def answer_ahead(io: IO, journal: Journal, answers: Answers) -> RunState | None:
    """Save answers to a run whose other calls are under way. `None` if it is not such a run."""
    from turnwheel.features.held_answers import must_be_held, send_ahead

    if not must_be_held(journal.host, journal.state, answers):
        return None
    return await io.offload(send_ahead, journal.host, journal.state, answers)


async def follow_up(
    io: IO,
    journal: Journal,
    agent: AgentParts,
    message: Message | None,
    key: str | None,
    inputs: Inputs,
    replacing: int | None = None,
) -> None:
    """Begin the next user turn of a finished run, or go back in any run. No message regenerates."""
    state = journal.state
    _check_is_conversation(state)
    if message and replacing is None and state.status not in FINISHED:
        raise RunConflict(
            f"Run {state.id!r} is {state.status}, not finished. Continue it, or use runs.send."
        )
    if message:
        upcoming = state.with_context(inputs.context)
        message = await agent.checked_input(io, upcoming, message, inputs.deps)
    if message and replacing is None:
        journal.record(next_turn(state, message, key))
    else:
        journal.record(CancelReceived(_going_back(state, message, replacing), key))
        journal.record(cancellation(state))


def _check_is_conversation(state: RunState) -> None:
    if state.origin.background:
        raise RunConflict(
            f"Run {state.id!r} is a background call's. Write to its conversation, "
            f"{state.origin.parent_id!r}."
        )


def _going_back(state: RunState, message: Message | None, replacing: int | None) -> GoingBack:
    from turnwheel.features.going_back import check_replaceable

    return GoingBack(message, check_replaceable(state, replacing)) if message else GoingBack()


async def send(
    io: IO,
    host: Host,
    agent: AgentParts | None,
    run_id: str,
    message: Message,
    key: str | None = None,
    context: Any = None,
    replacing: int | None = None,
) -> RunState:
    """Add a user message, once for each `key`, whether or not the run has an owner."""
    state = (await open_root(io, host, run_id)).state
    _check_is_conversation(state)
    if key is not None and check_name(key, "A key") in state.conversation.keys:
        return state
    keys, agent_id = context_keys(state, context), state.origin.agent_id
    if agent and agent.definition.id == agent_id:
        message = await agent.checked_input(io, state.with_context(keys), message, None)
    elif state.driving.checks_input:
        raise ConfigError(
            f"Agent {agent_id!r} checks its input, so a message must go through its code. "
            "Use that agent's runs.send, or `turnwheel send --agent`."
        )
    if replacing is not None:
        going_back = _going_back(state, message, replacing)
        return await _go_back(
            io, host, run_id, SignalBody(key=key, context=keys, going_back=going_back)
        )
    body = SignalBody(message, key, context=keys)
    return await announce(io, host, await io.offload(leave_signal, host, run_id, body))


async def regenerate(io: IO, host: Host, run_id: str, key: str | None = None) -> RunState:
    """Drop the latest turn's answer, once for each `key`, and leave the run for a worker."""
    state = (await open_root(io, host, run_id)).state
    _check_is_conversation(state)
    if key is not None and check_name(key, "A key") in state.conversation.keys:
        return state
    return await _go_back(io, host, run_id, SignalBody(key=key, going_back=GoingBack()))


async def _go_back(io: IO, host: Host, run_id: str, body: SignalBody) -> RunState:
    """What the dropped part has asked of anyone is withdrawn now, and not when a worker comes."""
    from turnwheel.features.going_back import end_dropped_runs

    state = await io.offload(leave_signal, host, run_id, body)
    await io.offload(cancel_children, host, state)
    if state.dropped_runs:
        await end_dropped_runs(io, host, state)
        state = await io.offload(load, host.store, run_id)  # Their outcomes may have come.
    return await announce(io, host, state)


def context_keys(state: RunState, context: Any) -> dict[str, Any] | None:
    """The top-level keys that a later turn sets."""
    if context is None:
        return None
    if not isinstance(context, Mapping) or not isinstance(state.context, dict | None):
        raise InvalidValue(
            "On a run that exists, context= sets top-level keys. So it must be a dict, and the "
            "run's context a dict or None."
        )
    return to_json(context, "The context")  # type: ignore[no-any-return]


async def cancel(io: IO, host: Host, run_id: str) -> RunState:
    """Cancel a root run that has not completed, and its sub-agents."""
    state = await io.offload(cancel_family, host, (await open_root(io, host, run_id)).state)
    return await announce(io, host, state)


def cancel_family(host: Host, state: RunState) -> RunState:
    """Cancel a run, and its sub-agents at every depth. A repeat finishes what a crash cut short."""
    # A message that waits as a signal would set even a finished run going again.
    if state.can_be_cancelled or read_signals(host.store, state.id):
        state = leave_signal(host, state.id, SignalBody(turn=state.conversation.turn.number))
    cancel_children(host, state)
    return state


def cancel_children(host: Host, state: RunState) -> None:
    for call in [call for call in state.calls.values() if call.child]:
        with suppress(RunNotFound):  # A child that is created later asks its parent first.
            cancel_family(host, load(host.store, state.child_id(call.id)))


def leave_signal(host: Host, run_id: str, body: SignalBody) -> RunState:
    """Leave a signal. With no live owner to see it, act on it here.

    It blocks, so that a cancelled task cannot leave a signal that nobody comes to read.
    """
    on_store(host.store.signal, run_id, msgspec.json.encode(body))
    try:
        return finish(take_in_signals(BLOCKING, host, load(host.store, run_id)))
    except RunConflict:
        return load(host.store, run_id)


async def take_in_signals(io: IO, host: Host, state: RunState) -> RunState:
    """Record what waits for a run. Raises `RunConflict` if it has an owner, who will."""
    await Journal(host, state).release(io)
    return state


async def retry(io: IO, host: Host, state: RunState) -> RunState:
    """Take a failed run and let go of it at once, which leaves it due."""
    journal, last = Journal(host, state), state.driving
    journal.record(Driven(last.model, last.max_steps, last.version, checks_input=last.checks_input))
    journal.record(Suspended())
    await journal.release(io)
    return await announce(io, host, state)


async def announce(io: IO, host: Host, state: RunState) -> RunState:
    """Tell `on_due` of a run that was just left with work to do."""
    if (summary := summary_of(state)).needs_worker:
        for notify in host.on_due:
            await io.offload(notify, summary)
    return state
