"""Finds the recorded call that stands for each call of a rerun."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain, islice

from turnwheel.definition.agent import Toolbox
from turnwheel.history.scripts import Call, Script
from turnwheel.records.values import hashable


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
        self._matches: dict[str, Call | None] = {}
        self._used: set[str] = set()

    def catch_up(self, rerun: Script, toolbox: Toolbox) -> dict[str, Call | None]:
        """Match the calls that are new since the last time. Returns every match, by id."""
        count = len(rerun.calls) - len(self._matches)
        for call in [*islice(reversed(rerun.calls.values()), count)][::-1]:
            tool = toolbox.get(call.name)
            match = self._matches[call.id] = self._best(call, bool(tool and tool.read_only))
            if match:
                self._used.add(match.id)
        return self._matches

    def _best(self, call: Call, is_read_only: bool) -> Call | None:
        places = {place for key in _keys(call) for place in self._places.get(key, ())}
        alike = [self._recorded[place] for place in sorted(places)]
        unused = [old for old in alike if old.id not in self._used]
        own = (old for old in unused if old.turn == call.turn)
        earlier = (old for old in reversed(alike) if is_read_only and old.turn <= call.turn)
        return next(chain(own, earlier, unused), None)


def _keys(call: Call) -> set[Hashable]:
    """Two calls are alike if they share a key. One that never reached a tool is like no other."""
    return set() if call.was_refused else {(call.name, hashable(each)) for each in call.inputs}
