"""Rewrites an export so that it shows what today's code does, where that is accepted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from attrs import Factory, define, frozen

from turnwheel.errors import StoreError
from turnwheel.history.differences import Difference
from turnwheel.history.exports import read_export, reader_of, write_export
from turnwheel.history.replay import Divergence, Replay, ReplayOptions
from turnwheel.kernel.changes import Change, Requested
from turnwheel.kernel.codec import encode
from turnwheel.records.packed import Attachments
from turnwheel.runtime.parts import AgentParts


@frozen
class Rerecorded:
    """`text` is the new export if `outcome` is `rewritten`.

    With `not_accepted`, `divergences` are those that stand in the way. With `other_path`, the
    differences are accepted, but the run would go a way that the record has no facts for.
    """

    outcome: Literal["unchanged", "rewritten", "not_accepted", "other_path"]
    divergences: list[Divergence] = Factory(list)
    text: str | None = None


@define
class _Options(ReplayOptions):
    written: dict[str, list[bytes]] = Factory(dict)


class _Recorder(Replay):
    """A replay that follows today's change wherever that can take the recorded one's place."""

    _options: _Options

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._attachments = Attachments()
        self._written = self._options.written[self._state.id] = []

    def _take(self, recorded: Change, today: Change | None, found: Iterable[Difference]) -> Change:
        is_accepted = any(each.kind in self._options.ignore for each in found)
        # A request is stored as its difference from the one before, so all of them are today's.
        if today and type(today) is type(recorded) and (is_accepted or type(today) is Requested):
            today.seq, today.at, today.status = recorded.seq, recorded.at, recorded.status
            return today
        return recorded

    def _apply(self, change: Change) -> None:
        super()._apply(change)
        self._written.append(self._attachments.shrink(encode(change), change.seq))


def rerecord(agent: AgentParts, export: str | bytes, accepting: ReplayOptions) -> Rerecorded:
    """The kinds that `accepting` ignores are the ones to take from today's code."""
    histories = read_export(export)
    root, read = next(iter(histories)), reader_of(histories)
    report = Replay(agent, root, read, accepting).report()
    if report.divergences:
        return Rerecorded("not_accepted", report.divergences)
    if not report.ignored:
        return Rerecorded("unchanged")
    options = _Options(accepting.live_tools, accepting.ignore, accepting.deps)
    try:
        _Recorder(agent, root, read, options).report()
    except StoreError:  # A later snapshot does not fit the changed run.
        return Rerecorded("other_path", report.ignored)
    rewritten = {**histories, **options.written}
    if (
        left := Replay(agent, root, reader_of(rewritten), ReplayOptions(deps=accepting.deps))
        .report()
        .divergences
    ):
        return Rerecorded("other_path", left)
    return Rerecorded("rewritten", report.ignored, write_export(rewritten))
