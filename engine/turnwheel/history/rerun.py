"""Reruns: plays a recorded run's user turns to today's definition and a live model.

The driver is given only external tools, so it can run none. Each call pauses the rerun, and is
answered here from the record.
"""

from __future__ import annotations

import logging
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from hashlib import sha256
from inspect import isawaitable
from itertools import chain, islice, zip_longest
from math import isfinite
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from attrs import Factory, define, evolve, field, frozen

from turnwheel.definition.agent import AgentDefinition, Toolbox, Tools, check_model
from turnwheel.definition.tools import Delegate, Tool
from turnwheel.errors import ConfigError, RunConflict, RunNotFound
from turnwheel.features.background import CANCEL
from turnwheel.features.budgets import cost_unknown
from turnwheel.features.compaction import READ_RESULT
from turnwheel.features.context_edits import apply_edits
from turnwheel.features.forks import Forked, check_live_tools
from turnwheel.features.reviews import sent_back
from turnwheel.features.timers import CallSlept, Woken, wake
from turnwheel.features.unknown_outcomes import CallLost
from turnwheel.history.replay import Replayer, run_live
from turnwheel.history.story import RERUN_OF
from turnwheel.kernel.changes import (
    Answered,
    CallFinished,
    CallHeld,
    CallRefused,
    CallStarted,
    CancelReceived,
    Change,
    Created,
    Driven,
    FollowedUp,
    Received,
    Replied,
    Stopped,
)
from turnwheel.kernel.codec import follow
from turnwheel.kernel.decide import cancellation, next_turn
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.results import result_of
from turnwheel.kernel.state import ContextEdit, GoingBack, Overrides, RunState, Stop
from turnwheel.kernel.waits import APPROVAL
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.runs import COMPLETED, FINISHED, PAUSED, RunResult, ToolDecision
from turnwheel.records.secrets import describe
from turnwheel.records.spending import Spending
from turnwheel.records.store import Store
from turnwheel.records.values import MAX_NAME_CHARS, hashable, to_text
from turnwheel.runtime.commands import create, open_run
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import BLOCKING, UserCall, finish, resolved
from turnwheel.runtime.journal import Host, Journal, SignalBody
from turnwheel.runtime.parts import AgentParts, Audience, Inputs
from turnwheel.runtime.plugins import open_store
from turnwheel.runtime.reading import load, on_store, read

if TYPE_CHECKING:
    from turnwheel.api.inputs import RerunOptions


log = logging.getLogger("turnwheel")
Outcome = Literal["same", "other_calls", "other_answer", "off_the_record", "failed", "unfinished"]
OFF_THE_RECORD, END_OF_RECORD = "off_the_record", "end_of_record"
_LEASE_SECONDS = 3  # This is how long a rerun waits for a process that was killed.
_POLLS_PER_LEASE = 10


@define
class Turn:
    """A user's message, and the keys of the context that were set with it.

    `after_steps` is set if it was sent while the run was at work, that many steps after the
    message before it. `reviews` has what ended each review: an answer, or its deadline.
    `cancelled_after` is set if a cancel ended the turn, that many steps after this message.

    An edit `replaces` the user's message of that number, and a regenerate has no message.
    """

    message: Message | None
    first_step: int
    after_steps: int | None = None
    context: dict[str, Any] = Factory(dict)
    reviews: list[Answered | Woken] = Factory(list)
    cancelled_after: int | None = None
    replaces: int | None = None

    def is_cancelled_by(self, steps: int) -> bool:
        return self.cancelled_after is not None and steps >= self.cancelled_after


@frozen
class Delivery:
    """A background call's outcome. It came `steps` into a `turn`, or with `None` after its end."""

    message: Message
    context: dict[str, Any]
    turn: int
    steps: int | None


@define
class RecordedCall:
    """`inputs` are the arguments as the model gave them, and with their defaults.

    `context` has the keys that the call set, and `was_refused` says that it never reached a tool.
    """

    id: str
    name: str
    turn: int
    inputs: list[Any]
    approval: ToolDecision | None = None
    rejection: ToolDecision | None = None
    was_asked: bool = False
    was_refused: bool = False
    result: Message | None = None
    context: dict[str, Any] = Factory(dict)

    def has_arguments_of(self, other: RecordedCall) -> bool:
        return any(input in other.inputs for input in self.inputs)


class Script:
    """`state` is the run as far as it has been read. `spending` leaves out its children."""

    def __init__(self, run_id: str, snapshots: Sequence[bytes] = ()) -> None:
        self.state = RunState(run_id)
        self.created: Created
        self.turns: list[Turn] = []
        self.calls: dict[str, RecordedCall] = {}
        self.deliveries: list[Delivery] = []
        self.answers: list[Any] = []
        self.spending = Spending()
        self.read_on(snapshots)

    def read_on(self, snapshots: Sequence[bytes]) -> None:
        state = self.state
        spent, status, review = state.spending, state.status, state.review
        for change in follow(state, snapshots):
            if review and isinstance(change, Answered | Woken):
                self.turns[-1].reviews.append(change)
            self._take_message(change, was_finished=status in FINISHED)
            self._take_calls(change)
            if not getattr(change, "spending", None):
                self.spending += state.spending - spent
            if state.status is COMPLETED and status is not COMPLETED:
                self.answers.append(state.output)
            spent, status, review = state.spending, state.status, state.review

    def _take_message(self, change: Change, was_finished: bool) -> None:
        step = self.state.conversation.step_count
        steps = step - self.turns[-1].first_step if self.turns else 0
        after_steps = None if was_finished or isinstance(change, FollowedUp) else steps
        keys = _keys_set_by(getattr(change, "edits", ()), self.state.context)
        match change:
            case Created():
                self.created = change
                self.turns.append(Turn(change.message, step))
            case FollowedUp() | Received() if change.message.background:
                self.deliveries.append(Delivery(change.message, keys, len(self.turns), after_steps))
            case CancelReceived(going_back=GoingBack(message=edit, replacing=index)):
                number = bisect_left(_written_by_the_user(self.state), index) if edit else None
                self.turns.append(Turn(edit, step, after_steps, keys, replaces=number))
            case FollowedUp() | Received() | Forked() if change.message:
                self.turns.append(Turn(change.message, step, after_steps, keys))
            case Stopped() if change.stop.kind == "cancelled" and not change.next_turn:
                self.turns[-1].cancelled_after = steps
            case Forked():  # A fork may go on with a turn that was cancelled.
                self.turns[-1].cancelled_after = None
            case Driven():
                self.turns[-1].context |= keys

    def _take_calls(self, change: Change) -> None:
        calls = self.calls
        match change:
            case Replied() if not change.error:
                for asked in change.response.message.tool_calls:
                    calls[asked.id] = RecordedCall(
                        asked.id, asked.name, len(self.turns) - 1, [asked.input]
                    )
                    if asked.name in (READ_RESULT.id, CANCEL.id):
                        calls[asked.id].inputs.append(self._without_call_id(asked.input))
            case CallHeld():
                call = calls[change.pending.call.id]
                call.was_asked |= change.pending.kind == "approval"
                call.inputs += [] if call.approval else [change.pending.call.input]
            case CallStarted() if change.input and not calls[change.call_id].approval:
                calls[change.call_id].inputs.append(change.input)
            case CallRefused():
                calls[change.result.tool_call_id or ""].was_refused = True
            case CallFinished() | CallSlept():
                call = calls[change.result.tool_call_id or ""]
                call.context = _keys_set_by(change.edits, self.state.context)
                if isinstance(change, CallFinished):  # A sleep has none until it ends.
                    call.result = change.result
            case Answered():
                for decision in change.approvals:
                    calls[decision.tool_call_id].approval = decision
                for decision in change.rejections:
                    calls[decision.tool_call_id].rejection = decision
        for result in getattr(change, "results", ()):
            if result.tool_call_id in calls:
                calls[result.tool_call_id].result = result

    def _without_call_id(self, input: Any) -> Any:
        """A model makes up new ids each time, so a call that is named is known by its place."""
        ids = [*self.calls]
        if isinstance(input, dict) and input.get("tool_call_id") in ids:
            return {**input, "tool_call_id": ids.index(input["tool_call_id"])}
        return input


def _keys_set_by(edits: Sequence[ContextEdit], context: Any) -> dict[str, Any]:
    return {edit.path[0]: context[edit.path[0]] for edit in edits}


def _written_by_the_user(state: RunState) -> list[int]:
    messages = enumerate(state.conversation.messages)
    return [index for index, each in messages if each.role == "user" and not each.hidden]


class Matcher:
    """A recorded call is used once, by preference in its own turn.

    Only a read-only one may be used again, because a second refund is not the first.
    """

    def __init__(self, recorded: Script) -> None:
        self._recorded = [*recorded.calls.values()]
        self._places: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, call in enumerate(self._recorded):
            for key in _keys(call):
                self._places[key].append(place)
        self._matches: dict[str, RecordedCall | None] = {}
        self._used: set[str] = set()

    def catch_up(self, rerun: Script, toolbox: Toolbox) -> dict[str, RecordedCall | None]:
        """Match the calls that are new since the last time. Returns every match, by id."""
        count = len(rerun.calls) - len(self._matches)
        for call in [*islice(reversed(rerun.calls.values()), count)][::-1]:
            tool = toolbox.get(call.name)
            match = self._matches[call.id] = self._best(call, bool(tool and tool.read_only))
            if match:
                self._used.add(match.id)
        return self._matches

    def _best(self, call: RecordedCall, is_read_only: bool) -> RecordedCall | None:
        places = {place for key in _keys(call) for place in self._places.get(key, ())}
        alike = [self._recorded[place] for place in sorted(places)]
        unused = [old for old in alike if old.id not in self._used]
        own = (old for old in unused if old.turn == call.turn)
        earlier = (old for old in reversed(alike) if is_read_only and old.turn <= call.turn)
        return next(chain(own, earlier, unused), None)


def _keys(call: RecordedCall) -> set[Hashable]:
    """Two calls are alike if they share a key. One that never reached a tool is like no other."""
    return set() if call.was_refused else {(call.name, hashable(each)) for each in call.inputs}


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
    _matcher: Matcher = field(default=Factory(lambda self: Matcher(self.old), takes_self=True))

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
            for begun in new.state.background.values():  # Its outcome will come from the record.
                on_store(store.delete, begun.run_id)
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
        steps = state.conversation.step_count - (
            self.new.turns[-1].first_step if self.new.turns else 0
        )
        for outcome in self._due_outcomes(state, steps) if state.background else ():
            body = SignalBody(outcome.message, context=outcome.context, spending=Spending())
            journal.record(body.delivery(state))
        if state.status in FINISHED:
            if not upcoming:
                return None
            _begin(journal, upcoming[0])
            _repeat_cancel(journal, upcoming[0], steps=0)
            return upcoming[0].context
        for turn in upcoming:
            if turn.after_steps is None or turn.after_steps > steps:
                break
            _begin(journal, turn)
            context, steps, played = context | turn.context, 0, played + 1
        turn = self.old.turns[played - 1]
        if state.review:
            self._answer_review(journal, turn.is_cancelled_by(steps))
        elif state.status is PAUSED:
            context |= self._answer_calls(journal)
        # A background call's outcome may have set the run going again since that cancel.
        if len(self.new.turns) < played or self.new.turns[-1].cancelled_after is None:
            _repeat_cancel(journal, turn, steps)
        return context

    def _due_outcomes(self, state: RunState, steps: int) -> list[Delivery]:
        """The outcomes that had come by now in the record, under the ids of the rerun's calls."""
        toolbox = resolved(Facts(self.agent.definition, state, self.deps).toolbox(state))
        matches, turn = self._matcher.catch_up(self.new, toolbox), len(self.new.turns)
        ids = {old.id: id for id in state.background if (old := matches.get(id))}
        due: list[Delivery] = []
        for each in self.old.deliveries:
            old_id, is_next = each.message.tool_call_id or "", state.status in FINISHED and not due
            has_come = each.turn < turn or (each.steps is not None and each.steps <= steps)
            if old_id in ids and each.turn <= turn and (has_come or is_next):
                text = each.message.content.replace(f'"{old_id}"', f'"{ids[old_id]}"', 1)
                message = evolve(each.message, tool_call_id=ids[old_id], content=text)
                due.append(evolve(each, message=message))
        return due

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
        approvals, rejections, results = [], [], []
        for call in state.calls.values():
            tool, match = toolbox.get(call.name), matches.get(call.id)
            needs_approval = call.wait_kind is APPROVAL
            if match and not match.result:
                return _stop(journal, END_OF_RECORD)
            # A call that went on in the background has no result that could stand here.
            result = match.result if match and (match.was_asked or not needs_approval) else None
            if match and result and not result.background:
                results.append(evolve(result, tool_call_id=call.id))
                context |= match.context
                if match.rejection:
                    rejections.append(evolve(match.rejection, tool_call_id=call.id))
                elif match.approval and needs_approval:
                    approvals.append(evolve(match.approval, tool_call_id=call.id))
            elif tool and not needs_approval and self._may_run(tool):
                seen = state.with_context(context)
                change = run_live(seen, facts, tool, call, self.host.clock(), tool.timeout)
                assert not isinstance(change, CallLost)  # A read-only call is never in doubt.
                results.append(change.result)
                context |= _keys_set_by(change.edits, apply_edits(seen.context, change.edits))
            else:
                return _stop(journal, f"{OFF_THE_RECORD}:{call.name}")
        journal.record(Answered(approvals, rejections, results))
        return context

    def _may_run(self, tool: Tool) -> bool:
        is_code = tool.execute is not None and not isinstance(tool.execute, Delegate)
        return tool.read_only and tool.id in self.live_tools and is_code


def _begin(journal: Journal, turn: Turn) -> None:
    """Send a turn's message, or go back as its user did. No call of a rerun is ever in flight."""
    state = journal.state
    if turn.message and turn.replaces is None:
        is_over = state.status in FINISHED
        journal.record(next_turn(state, turn.message) if is_over else Received(turn.message))
        return
    places = _written_by_the_user(state)
    index = places[min(turn.replaces, len(places) - 1)] if turn.replaces is not None else 0
    journal.record(CancelReceived(GoingBack(turn.message, index)))
    journal.record(cancellation(state))


def _repeat_cancel(journal: Journal, turn: Turn, steps: int) -> None:
    """A turn that its user stopped goes no further than it did, and so gains no answer."""
    if turn.is_cancelled_by(steps) and journal.state.status not in FINISHED:
        journal.record(cancellation(journal.state))


def _stop(journal: Journal, reason: str) -> dict[str, Any]:
    journal.record(Stopped(Stop("condition", text=reason)))
    return {}


@frozen
class Side:
    """One of the two runs. `answers` has one for each turn. `cost` leaves out sub-agents."""

    run_id: str
    steps: int
    tokens: int
    cost: float | None
    calls: list[ToolCall]
    answers: list[Any]
    stop_reason: str | None
    score: float | None


@frozen
class Rerun:
    """A recorded run beside its rerun.

    `outcome` is `same`, `other_calls`, `other_answer`, `off_the_record`, `failed` (by a model's
    error) or `unfinished` (at the cost limit). `detail` says where the two part.
    """

    outcome: Outcome
    detail: str
    old: Side
    new: Side


@define
class _Purse:
    """What the batch has spent, by rerun. The dollars of earlier sittings count too."""

    limit: float | None
    spent: dict[str, float] = Factory(dict)
    is_closed: bool = False
    _lock: Lock = field(factory=Lock, init=False)

    def may_spend(self, rerun: Script) -> bool:
        if self.limit is not None and rerun.spending.unpriced:
            raise ConfigError(cost_unknown(min(rerun.spending.unpriced)).message)
        with self._lock:
            self.spent[rerun.state.id] = rerun.spending.known_cost
            is_spent = self.limit is not None and round(sum(self.spent.values()), 12) >= self.limit
        return not (is_spent or self.is_closed)


def rerun_all(
    agent: AgentParts, source: Host, run_ids: Iterable[str], concurrency: int, options: RerunOptions
) -> Iterator[Rerun]:
    model, into = options.get("model"), options.get("into") or "memory:"
    if concurrency < 1:
        raise ConfigError(f"concurrency must be 1 or more, not {concurrency}.")
    live = _check_read_only(agent, options.get("live_tools", ()))
    store, purse = open_store(into), _Purse(options.get("max_cost"))
    host = Host(store, source.clock, _LEASE_SECONDS, source.new_id)
    actor = disarmed(agent)

    def conversation_of(run_id: str) -> str:
        """A background call asks no model, so the conversation that made it is rerun."""
        origin = load(source.store, run_id, 0).origin
        return origin.parent_id if origin.parent_id and run_id.startswith("bg_") else run_id

    def play(run_id: str, rerun_id: str) -> Rerun:
        old, new = Script(run_id, read(source.store, run_id)), Script(rerun_id)
        deps = finish(agent.deps_for(BLOCKING, old.state, options.get("deps")))
        player = Player(agent, actor, host, old, new, model and check_model(model), live, deps)
        is_over = player.play(purse.may_spend)
        purse.may_spend(new)
        score = options.get("score")
        sides = _side(old, score), _side(new, score if is_over else None)
        return Rerun(*_compare(old, new, is_over), *sides)

    with closing(store) if store is not into else nullcontext():
        ids = {
            id: _rerun_id(agent, source.store, id, live, options)
            for id in map(conversation_of, run_ids)
        }
        for run_id, rerun_id in ids.items():
            with suppress(RunNotFound):
                read(store, run_id, 0)
                raise ConfigError(f"Reruns need a store of their own, but that one has {run_id!r}.")
            with suppress(RunNotFound):
                purse.spent[rerun_id] = Script(rerun_id, read(store, rerun_id)).spending.known_cost
        if concurrency == 1:  # The caller's thread does the work, so a breakpoint can be used.
            yield from map(play, ids, ids.values())
            return
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                yield from pool.map(play, ids, ids.values())
            finally:
                purse.is_closed = True


def _check_read_only(agent: AgentParts, names: Collection[str]) -> tuple[str, ...]:
    live, toolbox = check_live_tools(agent.definition, names), agent.definition.toolbox
    for name in live:
        if toolbox is not None and not (name in toolbox and toolbox[name].read_only):
            raise ConfigError(
                f"live_tools names {name!r}, but a rerun runs only the agent's own read_only tools."
            )
    return live


def _rerun_id(
    agent: AgentParts, source: Store, run_id: str, live: Collection[str], options: RerunOptions
) -> str:
    """The same question gets the same id, so that its answer is paid for once.

    Today's definition is known by how it differs from the record, which covers its hooks too.
    """
    report = Replayer(agent, deps=options.get("deps")).run(run_id, partial(read, source)).report()
    definition = agent.definition
    tools = definition.toolbox.values() if definition.toolbox else ()
    question = [
        [run_id, sha256(b"".join(read(source, run_id))).hexdigest()],
        [options.get("model"), sorted(live), definition.version, definition.max_steps],
        [value for value in (definition.model, definition.instructions) if isinstance(value, str)],
        [[tool.spec, tool.read_only] for tool in tools],
        [each.diff for each in report.divergences],
    ]
    return f"rerun_{sha256(msgspec.json.encode(question)).hexdigest()[:24]}"


def _side(script: Script, score: Callable[[RunResult[Any]], Any] | None) -> Side:
    state, usage, points = script.state, script.spending.usage, None
    try:
        given = finish(BLOCKING.execute(UserCall(score, (result_of(state),)))) if score else None
        if given is not None and not isfinite(float(given)):
            raise ValueError(f"a score must be a finite number or None, not {given}.")
        points = None if given is None else float(given)
    except Exception as error:
        log.error("Run %r has no score: %s: %s", state.id, type(error).__name__, describe(error))
    return Side(
        state.id,
        state.conversation.step_count,
        usage.total_tokens,
        usage.cost,
        [ToolCall(call.id, call.name, call.inputs[0]) for call in script.calls.values()],
        script.answers,
        state.stop.reason if state.stop else None,
        points,
    )


def _compare(old: Script, new: Script, is_over: bool) -> tuple[Outcome, str]:
    stop, open_calls = new.state.stop, new.state.calls.values()
    if not is_over:
        return "unfinished", "The cost limit was reached."
    if stop and stop.error:
        return "failed", stop.error.message
    if stop and stop.reason.startswith(OFF_THE_RECORD):
        name = stop.reason.partition(":")[2]
        asked = [_as_text(c.name, c.arguments.shown) for c in open_calls if c.name == name]
        if new.state.review:
            return "off_the_record", "The record has no answer to a review."
        return "off_the_record", f"The record has no answer to {' or '.join(asked)}."
    for was, now in zip_longest(old.calls.values(), new.calls.values()):
        if not (was and now and was.name == now.name and was.has_arguments_of(now)):
            before, after = (_as_text(c.name, c.inputs[0]) if c else "no call" for c in (was, now))
            return "other_calls", f"{before} became {after}"
    if old.answers != new.answers:
        pairs = zip_longest(old.answers, new.answers)
        answer = next(now for was, now in pairs if was != now)
        return "other_answer", "There is no answer." if answer is None else to_text(answer, "It")
    return "same", "Both end at the same wait." if stop and stop.reason == END_OF_RECORD else ""


def _as_text(tool: str, input: Any) -> str:
    return f"{tool} {to_text(input, 'It')}"
