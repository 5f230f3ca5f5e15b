"""Runs that begin with a copied history: forks, and runs brought in from a file or a store."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import msgspec
from attrs import define, evolve

from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.tools import Tool
from turnwheel.errors import ConfigError, InvalidAnswer
from turnwheel.features.sub_agents import SubAgent
from turnwheel.kernel.calls import tool_message
from turnwheel.kernel.changes import CallHeld, Change
from turnwheel.kernel.codec import fold, parse
from turnwheel.kernel.machine import Phase
from turnwheel.kernel.open_calls import Arguments, SuppliedOutput
from turnwheel.kernel.plan import Decision, Facts
from turnwheel.kernel.results import summary_of
from turnwheel.kernel.state import Checkpointed, RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import ForkOrigin, HumanReviewRequest
from turnwheel.records.values import MAX_VALUE_BYTES
from turnwheel.records.wording import joined, result_line, said
from turnwheel.runtime.io import IO
from turnwheel.runtime.journal import Host, Journal
from turnwheel.runtime.reading import read

_BATCH_SNAPSHOTS = 500
IN_A_FORK = "This run is a fork, and the tool would run for real"


@define
class Forked(Change):
    """The history up to here was copied from `origin`. `results` replace or supply tool results."""

    trigger = "fork"

    origin: ForkOrigin
    nonce: str
    live_tools: Sequence[str] = ()
    results: Sequence[Message] = ()
    message: Message | None = None

    def apply(self, state: RunState) -> None:
        state.let_go()
        state.reopen()
        state.origin = evolve(
            state.origin,
            nonce=self.nonce,
            created_at_ms=self.at,
            parent_id=None,
            background=None,
            forked_from=self.origin,
            live_tools=self.live_tools,
            inherited=state.spending,
        )
        state.is_cancelling = state.has_next_turn = False
        state.held_answers = state.dropped_runs = ()
        state.going_back, state.background = None, {}
        state.driving.start_at_ms = None
        self._inherit_calls(state)
        self._replace_results(state)
        if self.message:
            state.conversation.begin_turn()
            state.add_user_message(self.message)
        state.deliver_waiting_messages()
        state.pause_id = None
        if state.is_waiting:
            state.name_pause()

    def line(self) -> str:
        origin = f"from {self.origin.run_id}@{self.origin.seq}"
        return joined(origin, said(self.message), *map(result_line, self.results))

    @staticmethod
    def _inherit_calls(state: RunState) -> None:
        """A fork has no approvals, and its sub-agents begin afresh."""
        for call in state.calls.values():
            if call.wait_kind and call.wait_kind.survives_a_fork:
                continue
            call.child = call.decision = None
            if call.doubt:
                call.doubt = evolve(call.doubt, is_inherited=True)
            else:
                call.arguments, call.tries = Arguments(call.asked, call.asked), 0
            call.reset()

    def _replace_results(self, state: RunState) -> None:
        results = {result.tool_call_id: result for result in self.results}
        conversation = state.conversation
        conversation.messages = [results.get(m.tool_call_id, m) for m in conversation.messages]
        for call_id in results.keys() & state.calls.keys():
            state.close_call(results[call_id])


@define
class Loaded(Change):
    """The run came from a file. Its unspent approvals may have been spent elsewhere, so they go.

    An external call spent its approval when it asked for its output. Format 1 `asks_again` there.
    """

    trigger = "load"

    asks_again: bool = False

    def apply(self, state: RunState) -> None:
        state.let_go()
        state.held_answers = ()
        for call in state.calls.values():
            is_spent = call.phase is Phase.AWAITING_OUTPUT and not self.asks_again
            if (approval := call.approval) and not is_spent:
                call.arguments, call.decision = approval.arguments, None
                call.ask(approval.question)
            if call.child and call.child.answers:
                call.child.answers = call.questions = ()
        if state.pause_id:
            state.name_pause()


def gate(state: RunState, facts: Facts, tool: Tool) -> HumanReviewRequest | None:
    is_live = tool.read_only or tool.id in (state.origin.live_tools or ())
    return None if is_live else HumanReviewRequest(IN_A_FORK)


def mark_question(state: RunState, facts: Facts, decision: Decision) -> None:
    """The mark goes in the reason, because every approval screen shows that."""
    if isinstance(held := decision.change, CallHeld) and held.pending.reason != IN_A_FORK:
        held.pending = evolve(held.pending, reason=f"{IN_A_FORK}. {held.pending.reason}")


def check_live_tools(definition: AgentDefinition[Any], names: Collection[str]) -> tuple[str, ...]:
    """`live_tools`, once each is known to be a tool of the agent or of a sub-agent."""
    if isinstance(names, str):
        raise ConfigError(f"live_tools must be a list, as in live_tools=[{names!r}].")
    known: set[str] = set()
    definitions = [definition]
    for each in definitions:
        if each.toolbox is None:  # The tools are chosen per turn, so any name may come up.
            return tuple(names)
        known.update(each.toolbox)
        executors = (tool.execute for tool in each.toolbox.values())
        definitions += [e.parts.definition for e in executors if isinstance(e, SubAgent)]
    if unknown := set(names) - known:
        raise ConfigError(
            f"live_tools names {min(unknown)!r}. The tools: {', '.join(sorted(known))}."
        )
    return tuple(names)


def fork_journal(
    host: Host,
    origin_id: str,
    seq: int | None,
    run_id: str,
    outputs: Sequence[SuppliedOutput],
    message: Message | None,
    live_tools: Sequence[str],
) -> Journal:
    """The fork, not yet saved. It has its own copy of the history, and outlives the original."""
    journal = CopyJournal(host, run_id, read(host.store, origin_id, seq))
    state = journal.state
    calls = {call.id: call for each in state.conversation.messages for call in each.tool_calls}
    summary = state.conversation.summary
    summarised = state.conversation.messages[: summary.through] if summary else []
    told = (*state.conversation.messages, *state.conversation.waiting)
    in_background = {message.tool_call_id for message in told if message.role == "user"}
    for output in outputs:
        if any(each.tool_call_id == output.tool_call_id for each in summarised):
            raise InvalidAnswer(
                f"By snapshot {state.seq} of run {origin_id!r}, the result of "
                f"{output.tool_call_id!r} has been summarised, so the model would never see "
                "another. Fork from a snapshot before that summary."
            )
        if output.tool_call_id in in_background:
            raise InvalidAnswer(
                f"By snapshot {state.seq} of run {origin_id!r}, {output.tool_call_id!r} has ended "
                "in the background. Fork from a snapshot before its outcome."
            )
        if output.tool_call_id not in calls:
            raise InvalidAnswer(
                f"Snapshot {state.seq} of run {origin_id!r} has no call {output.tool_call_id!r}. "
                f"Its calls: {', '.join(calls) or 'none'}."
            )
    results = tuple(
        tool_message(calls[each.tool_call_id], each.output, each.images, each.files)
        for each in outputs
    )
    origin = ForkOrigin(origin_id, state.seq)
    journal.record(Forked(origin, host.new_id(), live_tools, results, message))
    return journal


class CopyJournal(Journal):
    """A new run that starts with a history. It stays unusable until all of that is saved."""

    def __init__(self, host: Host, run_id: str, snapshots: Sequence[bytes]) -> None:
        first = {**parse(run_id, 0, snapshots[0]), "copied_through": len(snapshots) - 1}
        history = [msgspec.json.encode(first), *snapshots[1:]]
        super().__init__(host, fold(run_id, history))
        self.unsaved, self.saved_count = history, 0
        self.state.checkpointed = Checkpointed(bytes_since=sum(map(len, history)))

    async def commit(self, io: IO, release: bool) -> bool:
        """The history goes in batches, and its last snapshot with what was recorded after it."""
        while self.saved_count + (count := self._batch_size()) <= self.state.origin.copied_through:
            seq = self.saved_count + count - 1
            unusable = evolve(summary_of(self.state), seq=seq, needs_worker=False, wake_at_ms=None)
            await self.append(io, self.unsaved[:count], unusable, release=False)
        return await super().commit(io, release)

    def _batch_size(self) -> int:
        totals = accumulate(map(len, self.unsaved[:_BATCH_SNAPSHOTS]))
        return max(sum(total <= MAX_VALUE_BYTES for total in totals), 1)
