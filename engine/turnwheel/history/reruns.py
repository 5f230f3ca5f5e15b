"""Reruns of many runs: what they may cost, and old set beside new."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from hashlib import sha256
from itertools import zip_longest
from math import isfinite
from threading import Lock
from typing import Any, Literal

import msgspec
from attrs import Factory, define, field, frozen

from turnwheel.api.inputs import RerunOptions
from turnwheel.definition.agent import check_model
from turnwheel.errors import ConfigError, RunNotFound
from turnwheel.features.budgets import cost_unknown
from turnwheel.features.forks import check_live_tools
from turnwheel.history.replay import Replay, ReplayOptions
from turnwheel.history.rerun import END_OF_RECORD, OFF_THE_RECORD, Player, disarmed
from turnwheel.history.scripts import Script
from turnwheel.kernel.results import result_of
from turnwheel.records.model import ToolCall
from turnwheel.records.runs import RunResult
from turnwheel.records.secrets import describe
from turnwheel.records.store import Store
from turnwheel.records.values import to_text
from turnwheel.runtime.io import BLOCKING, UserCall, finish
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts
from turnwheel.runtime.plugins import open_store
from turnwheel.runtime.reading import read

log = logging.getLogger("turnwheel")
Outcome = Literal["same", "other_calls", "other_answer", "off_the_record", "failed", "unfinished"]
_LEASE_SECONDS = 3  # This is how long a rerun waits for a process that was killed.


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
        ids = {id: _rerun_id(agent, source.store, id, live, options) for id in run_ids}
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
    replaying = ReplayOptions(deps=options.get("deps"))
    report, definition = (
        Replay(agent, run_id, partial(read, source), replaying).report(),
        agent.definition,
    )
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
