"""Snapshots as bytes, and back into a run. This is the stored format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, get_args, get_origin

import cattrs
import msgspec
from cattrs.gen import make_dict_unstructure_fn, override

from turnwheel.errors import StoreError
from turnwheel.kernel.changes import CHANGES, Change
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message
from turnwheel.records.packed import Attachments, Names
from turnwheel.records.runs import RunStatus

FORMAT = 3
STATUSES = {status.value: status for status in RunStatus}


def _is_sequence(annotation: Any) -> bool:
    return get_origin(annotation) is Sequence


def _list_of(sequence: Any) -> Callable[[Sequence[Any]], list[Any]]:
    item = converter.get_unstructure_hook(get_args(sequence)[0])
    return lambda items: [*map(item, items)]


converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
# These fields hold JSON already, so there is nothing to walk.
converter.register_unstructure_hook_func(lambda t: t in (Any, dict[str, Any]), cattrs.fns.identity)

converter.register_structure_hook_func(
    lambda t: t == str | None, lambda text, _: text and str(text)
)
converter.register_unstructure_hook_factory(_is_sequence, _list_of)
converter.register_structure_hook(RunStatus, lambda name, _: STATUSES[name])
converter.register_structure_hook(
    int | Message,
    lambda entry, _: converter.structure(entry, Message) if type(entry) is dict else entry,
)
# A checkpoint packs these apart from the rest of the state.
for _packed_apart in (Names, Attachments):
    converter.register_unstructure_hook(_packed_apart, lambda _: None)
    converter.register_structure_hook(_packed_apart, lambda _, kind: kind())

_HEADER = {name: override(omit=True) for name in ("seq", "at", "status")}
_dumps = msgspec.json.Encoder().encode
_loads = msgspec.json.Decoder(dict[str, Any]).decode


def all_changes() -> dict[str, type[Change]]:
    """Every change by its trigger. A feature's register themselves when it is imported."""
    from turnwheel.features import (  # noqa: F401
        background,
        compaction,
        deltas,
        forks,
        going_back,
        held_answers,
        inquiries,
        retries,
        sub_agents,
        timers,
        unknown_outcomes,
    )

    return CHANGES


@cache
def _unstructurer(trigger: str) -> Callable[[Change], dict[str, Any]]:
    options: dict[str, Any] = {"_cattrs_omit_if_default": True, **_HEADER}
    return make_dict_unstructure_fn(CHANGES[trigger], converter, **options)


@cache
def _structurer(trigger: str) -> Callable[[Any, None], Change]:
    return converter.get_structure_hook(CHANGES.get(trigger) or all_changes()[trigger])


def encode(change: Change) -> bytes:
    return _dumps(
        {
            "v": FORMAT,
            "seq": change.seq,
            "at": change.at,
            "trigger": change.trigger,
            "status": change.status,
            **_unstructurer(change.trigger)(change),
        }
    )


def parse(run_id: str, seq: int, snapshot: bytes) -> dict[str, Any]:
    """A snapshot's JSON, if this release can read it and it stands in its place."""
    try:
        data = _loads(snapshot)
        version, found = data["v"], data["seq"]
    except (msgspec.DecodeError, KeyError, UnicodeError, RecursionError) as error:
        cause = (
            f"it is not snapshot JSON ({error}). If the store is encrypted, open it with its key"
        )
        raise _unreadable(run_id, seq, cause) from None
    if version not in range(1, FORMAT + 1):
        cause = f"it has format {version}, and this release reads up to {FORMAT}. Upgrade Turnwheel"
        raise _unreadable(run_id, seq, cause)
    if found != seq:
        raise _unreadable(run_id, seq, f"snapshot {found} stands in its place")
    if version == FORMAT:
        return data
    from turnwheel.features.old_formats import upgrade

    try:
        return upgrade(data)
    except (KeyError, TypeError, AttributeError) as error:
        raise _unreadable(run_id, seq, f"a field is missing or wrong: {error!r}") from error


def change_of(data: dict[str, Any]) -> Change:
    """The change that a snapshot's JSON holds."""
    return _structurer(data["trigger"])(data, None)


def decode(state: RunState, seq: int, snapshot: bytes) -> Change:
    """The next change of `state`, whose earlier attachments it may refer to."""
    run_id = state.id
    data = parse(run_id, seq, state.attachments.expand(snapshot, seq))
    try:
        return change_of(data)
    except Exception as error:
        raise _unreadable(run_id, seq, f"a field is missing or wrong: {error!r}") from error


def restore(state: RunState, change: Change) -> Change:
    """Apply a stored change, which must lead where it says."""
    try:
        change.advance(state)
    except Exception as error:
        cause = f"its {change.trigger!r} does not fit the run so far: {error!r}"
        raise _unreadable(state.id, change.seq, cause) from error
    if state.status is not change.status:
        cause = f"it says {change.status}, but its {change.trigger!r} leads to {state.status}"
        raise _unreadable(state.id, change.seq, cause)
    return change


def follow(state: RunState, snapshots: Iterable[bytes]) -> Iterator[Change]:
    """Apply the next snapshots to `state`, and yield each change once it is applied."""
    for seq, snapshot in enumerate(snapshots, state.seq + 1):
        yield restore(state, decode(state, seq, snapshot))


def fold(run_id: str, snapshots: Sequence[bytes]) -> RunState:
    """The run that these snapshots add up to."""
    state = RunState(run_id)
    for seq, snapshot in enumerate(snapshots):
        restore(state, decode(state, seq, snapshot))
    return state


def _unreadable(run_id: str, seq: int, cause: str) -> StoreError:
    return StoreError(f"Snapshot {seq} of run {run_id!r} cannot be read: {cause}.")
