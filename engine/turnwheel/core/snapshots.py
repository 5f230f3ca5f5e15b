"""Snapshots as bytes, and back into a run. This is the stored format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import cattrs
import msgspec

from turnwheel.core import changes
from turnwheel.core.changes import Change
from turnwheel.core.state import RunState
from turnwheel.errors import StoreError

FORMAT = 1
CHANGES: dict[str, type[Change]] = {
    cls.trigger: cls for name in changes.__all__ if (cls := getattr(changes, name)) is not Change
}

converter = cattrs.Converter(omit_if_default=True, detailed_validation=False)
# These fields hold JSON already, so there is nothing to walk.
converter.register_unstructure_hook_func(lambda t: t in (Any, dict[str, Any]), cattrs.fns.identity)

_dumps = msgspec.json.Encoder().encode
_loads = msgspec.json.Decoder(dict[str, Any]).decode
_unstructurer: Callable[[type], Callable[[Any], Any]] = cache(converter.get_unstructure_hook)


@cache
def _structurer(trigger: str) -> Callable[[Any, None], Change]:
    return converter.get_structure_hook(CHANGES[trigger])


def encode(change: Change) -> bytes:
    header = {
        "v": FORMAT,
        "seq": change.seq,
        "at": change.at,
        "trigger": change.trigger,
        "status": change.status,
    }
    return _dumps(header | _unstructurer(type(change))(change))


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
    if version != FORMAT:
        cause = f"it has format {version}, and this release reads {FORMAT}. Upgrade Turnwheel"
        raise _unreadable(run_id, seq, cause)
    if found != seq:
        raise _unreadable(run_id, seq, f"snapshot {found} stands in its place")
    return data


def walk(state: RunState, snapshots: Iterable[bytes]) -> Iterator[Change]:
    """Yield each stored change while `state` stands just before it, then apply it."""
    for snapshot in snapshots:
        seq = state.seq + 1
        data = parse(state.id, seq, snapshot)
        try:
            change = _structurer(data["trigger"])(data, None)
        except Exception as error:
            raise _unreadable(state.id, seq, f"a field is missing or wrong: {error!r}") from error
        yield change
        try:
            change.advance(state)
        except Exception as error:
            cause = f"its {change.trigger!r} does not fit the run so far: {error!r}"
            raise _unreadable(state.id, seq, cause) from error
        if state.status is not change.status:
            cause = f"it says {change.status}, but its {change.trigger!r} leads to {state.status}"
            raise _unreadable(state.id, seq, cause)


def fold(run_id: str, snapshots: Iterable[bytes]) -> RunState:
    """The run that these snapshots add up to."""
    state = RunState(run_id)
    for _ in walk(state, snapshots):
        pass
    return state


def _unreadable(run_id: str, seq: int, cause: str) -> StoreError:
    return StoreError(f"Snapshot {seq} of run {run_id!r} cannot be read: {cause}.")
