"""Begins a new run from another's snapshot."""

from collections.abc import Sequence

from turnwheel.errors import InvalidAnswer
from turnwheel.kernel.changes import Forked
from turnwheel.kernel.state import SuppliedOutput
from turnwheel.kernel.tool_results import tool_message
from turnwheel.records.model import Message
from turnwheel.records.runs import ForkOrigin
from turnwheel.runtime.copies import CopyJournal
from turnwheel.runtime.host import Host
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.reading import read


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
    for output in outputs:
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
