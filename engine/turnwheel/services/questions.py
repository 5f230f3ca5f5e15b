"""The list of everything that waits for a person."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from heapq import heappop, heappush
from itertools import count
from typing import Any

import msgspec
from attrs import frozen

from turnwheel.features.background import written_since
from turnwheel.kernel.results import waits_of
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message, ToolCall
from turnwheel.records.store import Query
from turnwheel.runtime.journal import Host
from turnwheel.services.listing import asking


@frozen(kw_only=True)
class Question:
    """One thing that waits for a person. Its `id` is the same for as long as it is asked.

    Answer it on `run_id`, with `pause_id`, and under `call.id` if it has a call. `kind` is
    `approval`, `external_output`, `interrupted`, `input`, or `review`, which has the `reply`.
    Show `waiting_messages` too: the user has written them since the call was made.
    """

    id: str
    run_id: str
    pause_id: str
    agent_id: str
    labels: Mapping[str, str]
    kind: str
    reason: str
    payload: Any
    call: ToolCall | None
    reply: Message | None
    made_by: ToolCall | None
    waiting_messages: Sequence[Message]
    asked_at_ms: int
    due_at_ms: int | None


def questions(host: Host, query: Query) -> Iterator[Question]:
    """Runs come by age, and no question is older than its run, so few need to be held back."""
    held: list[tuple[int, int, Question]] = []
    order = count()
    for state in asking(host, query):
        while held and held[0][0] <= state.origin.created_at_ms:
            yield heappop(held)[-1]
        for question in _questions_of(host, state):
            heappush(held, (question.asked_at_ms, next(order), question))
    yield from (question for *_, question in sorted(held))


def _questions_of(host: Host, state: RunState) -> Iterator[Question]:
    written = [*written_since(host.store, state), *state.conversation.waiting_from_user]
    for wait in waits_of(state):
        is_too_late = wait.due_at_ms is not None and wait.due_at_ms <= host.clock()
        if not (wait.asked and wait.kind.is_for_a_person) or is_too_late:
            continue
        call_id = wait.call and wait.call.id
        what = state.id, state.origin.nonce, wait.asked.seq, wait.kind.name, call_id
        yield Question(
            id=f"q_{sha256(msgspec.json.encode(what)).hexdigest()[:24]}",
            run_id=state.id,
            pause_id=wait.asked.pause_id,
            agent_id=state.origin.agent_id,
            labels=state.origin.labels,
            kind=wait.kind.name,
            reason=wait.reason,
            payload=wait.payload,
            call=wait.call,
            reply=wait.reply,
            made_by=wait.made_by,
            waiting_messages=written,
            asked_at_ms=wait.asked.at_ms,
            due_at_ms=wait.due_at_ms,
        )
