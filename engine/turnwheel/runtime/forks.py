"""Begins a new run from another's snapshot."""

from collections.abc import Sequence

from turnwheel.core.changes import Forked
from turnwheel.core.results import tool_message
from turnwheel.errors import InvalidAnswer
from turnwheel.records.model import Message
from turnwheel.records.runs import ForkOrigin, ToolOutput
from turnwheel.runtime.journal import Journal, read
from turnwheel.runtime.setting import Setting, check_agent


def fork_journal(
    setting: Setting,
    origin_id: str,
    seq: int | None,
    run_id: str,
    outputs: Sequence[ToolOutput],
    message: Message | None,
    live_tools: Sequence[str],
) -> Journal:
    """The fork, not yet saved. It has its own copy of the history, and outlives the original."""
    snapshots = read(setting.store, origin_id, seq)
    journal = Journal.copying(
        setting.store, run_id, snapshots, setting.clock, setting.lease_seconds
    )
    state = journal.state
    check_agent(setting.definition, state, origin_id)
    calls = {call.id: call for each in state.messages for call in each.tool_calls}
    for output in outputs:
        if output.tool_call_id not in calls:
            raise InvalidAnswer(
                f"Snapshot {state.seq} of run {origin_id!r} has no call {output.tool_call_id!r}. "
                f"Its calls: {', '.join(calls) or 'none'}."
            )
    results = tuple(tool_message(calls[each.tool_call_id], each.output) for each in outputs)
    origin = ForkOrigin(origin_id, state.seq)
    journal.record(Forked(origin, setting.new_id(), live_tools, results, message))
    return journal
