"""Checkpoints let a long run open without going through all of its snapshots.

One holds the run's small state whole, and the messages and steps added since the one before, in
compressed blocks. They are derived data: a run opens without them, and replay never reads them.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import msgspec
from attrs import evolve

from turnwheel.kernel.codec import converter
from turnwheel.kernel.state import Checkpointed, RunState
from turnwheel.records.model import Message
from turnwheel.records.packed import Attachments, Block, Names, PackedLog
from turnwheel.records.runs import PAUSED, RunStep

T = TypeVar("T")
# Raise this whenever the state's records change. Older checkpoints are then passed over.
LAYOUT = 3
_SNAPSHOTS_BETWEEN = 64
_BLOCK_ITEMS = 64
# Heads make up at most this share of a run's bytes, so that a large context keeps its size linear.
_HEAD_SHARE = 1 / 8
# Where snapshots are larger than this, reading them is the cost, and a second copy would not help.
_LARGE_SNAPSHOT_BYTES = 8192


class Checkpoint(NamedTuple):
    """It follows the one of snapshot `after`, or nothing if that is -1.

    Its `messages` follow the first `kept` of the earlier ones, which going back may have cut.
    Its `waiting` messages follow the first `waiting_kept` in the same way.
    """

    layout: int
    after: int
    seq: int
    head: bytes
    kept: int
    messages: list[Block]
    waiting_kept: int
    waiting: list[Block]
    steps: list[Block]
    call_ids: str
    keys: str
    attachments: dict[str, tuple[int, int]]


_decode = msgspec.msgpack.Decoder(Checkpoint).decode


def is_due(state: RunState) -> bool:
    """A run is packed between two steps, or at a pause, which any number of snapshots can pass."""
    last = state.checkpointed
    if last is None or (state.calls and state.status is not PAUSED):
        return False
    # One snapshot can bring in a whole history, whose messages each cost as much to read.
    count = max(state.seq - last.seq, _settled(state).messages - last.messages)
    # Attachments stay in their snapshots, so they add nothing to the copy.
    copied = last.bytes_since - (state.attachments.new_bytes - last.attachment_bytes)
    is_worth_it = count >= _SNAPSHOTS_BETWEEN and copied <= count * _LARGE_SNAPSHOT_BYTES
    return is_worth_it and last.head_bytes <= last.bytes_since * _HEAD_SHARE


def pack(state: RunState) -> tuple[bytes, Checkpointed]:
    """The next checkpoint, and what `state.checkpointed` becomes once that is saved."""
    last, conversation = state.checkpointed, state.conversation
    assert last

    def compress(plain: Any) -> bytes:
        return zlib.compress(state.attachments.shrink(msgspec.json.encode(plain), None), 1)

    def blocks(items: Sequence[T], kind: type[T]) -> list[Block]:
        unstructure = converter.get_unstructure_hook(kind)
        parts = (items[at : at + _BLOCK_ITEMS] for at in range(0, len(items), _BLOCK_ITEMS))
        return [(len(part), compress([*map(unstructure, part)])) for part in parts]

    messages, steps, settled = conversation.messages, conversation.steps, _settled(state)
    bare = evolve(
        conversation,
        messages=messages[settled.messages :],
        waiting=[],
        steps=steps[settled.steps :],
        call_ids=Names(),
        keys=Names(),
    )
    head = compress(
        {
            "state": converter.unstructure(evolve(state, conversation=bare, checkpointed=None)),
            "name_counts": [len(conversation.call_ids), len(conversation.keys)],
        }
    )
    checkpoint = Checkpoint(
        LAYOUT,
        last.seq,
        state.seq,
        head,
        last.messages,
        blocks(messages[last.messages : settled.messages], Message),
        last.waiting,
        blocks(conversation.waiting[last.waiting :], Message),
        blocks(steps[last.steps : settled.steps], RunStep),
        conversation.call_ids.pack_from(last.call_ids),
        conversation.keys.pack_from(last.keys),
        dict(islice(state.attachments.first_seen.items(), last.attachments, None)),
    )
    return msgspec.msgpack.encode(checkpoint), _checkpointed(state, len(head))


def unpack(stored: Sequence[bytes], read_snapshot: Callable[[int], bytes]) -> RunState:
    """The run as of the last checkpoint. Raises `ValueError` if they do not add up to one.

    Attachments are kept only in their snapshots. Those are read now, so that the run outlives its
    store, unless it has more than a request can hold. Each is then read when it is needed.
    """
    chain = _chain(stored)
    first_seen = {digest: at for each in chain for digest, at in each.attachments.items()}
    read = cache(read_snapshot)
    attachments, head = Attachments(first_seen, read), chain[-1].head
    plain = msgspec.json.decode(attachments.expand(zlib.decompress(head), None))
    state = converter.structure(plain["state"], RunState)
    conversation = state.conversation
    if not conversation.attachments_from:
        for seq, _ in first_seen.values():
            read(seq)
    open_messages, open_steps = conversation.messages, conversation.steps
    log = partial(
        PackedLog, unpack=partial(_items, Message, attachments), fill_in=attachments.filled_in
    )
    conversation.messages = log(_joined([(each.kept, each.messages) for each in chain]))
    conversation.waiting = log(_joined([(each.waiting_kept, each.waiting) for each in chain]))
    conversation.steps = PackedLog(
        [block for each in chain for block in each.steps], partial(_items, RunStep, attachments)
    )
    conversation.messages += open_messages
    conversation.steps += open_steps
    call_id_count, key_count = plain["name_counts"]
    conversation.call_ids = Names("".join([each.call_ids for each in chain]), call_id_count)
    conversation.keys = Names("".join([each.keys for each in chain]), key_count)
    state.attachments = attachments
    state.checkpointed = _checkpointed(state, len(head))
    return state


class _Settled(NamedTuple):
    messages: int
    steps: int


def _settled(state: RunState) -> _Settled:
    """How many messages and steps can no longer change. The rest stay in the head.

    Results go in among those of the open reply, and a sub-agent's usage is added to its step. A
    step whose requests all failed is replaced by the next try.
    """
    talk = state.conversation
    if not (state.calls or state.review):
        return _Settled(len(talk.messages), talk.step_count)
    return _Settled(talk.open_reply_index, talk.step_count - 1)


def _chain(stored: Sequence[bytes]) -> list[Checkpoint]:
    """The last checkpoint with those that it builds on, oldest first."""
    chain: list[Checkpoint] = []
    for data in reversed(stored):
        checkpoint = _decode(data)
        if checkpoint.layout != LAYOUT or (chain and chain[-1].after != checkpoint.seq):
            break
        chain.append(checkpoint)
        if checkpoint.after == -1:
            return chain[::-1]
    raise ValueError("A checkpoint is missing, or has another layout.")


def _joined(parts: Sequence[tuple[int, list[Block]]]) -> list[Block]:
    """Each part keeps that many of the items so far, and adds its blocks."""
    blocks: list[Block] = []
    total = 0
    for kept, added in parts:
        while total > kept:
            count, data = blocks.pop()
            total -= count
            if total < kept:
                blocks.append((kept - total, data))
                total = kept
        blocks += added
        total += sum(count for count, _ in added)
    return blocks


def _checkpointed(state: RunState, head_bytes: int) -> Checkpointed:
    talk, files = state.conversation, state.attachments
    counts = *_settled(state), len(talk.waiting), len(talk.call_ids), len(talk.keys)
    return Checkpointed(state.seq, *counts, len(files.first_seen), files.new_bytes, head_bytes)


def _items(kind: type[T], attachments: Attachments, block: bytes) -> list[T]:
    """Images and files stay references. Other URLs, such as those in arguments, are filled in."""
    structure, data = converter.get_structure_hook(kind), zlib.decompress(block)
    items = msgspec.json.decode(data)
    for at, item in enumerate(items if b'"stored:' in data else ()):
        if not item.keys() & {"images", "files"}:
            items[at] = msgspec.json.decode(attachments.expand(msgspec.json.encode(item), None))
    return [structure(item, kind) for item in items]
