"""The methods of an `Agent` that put its stored runs to today's definition.

What they need is imported on first use, so that a process which only drives runs starts sooner.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from turnwheel.api.inputs import RerunOptions, check_keywords
from turnwheel.api.runs import RunRef, Runs, id_of
from turnwheel.runtime.parts import AgentParts
from turnwheel.runtime.reading import read
from turnwheel.services.listing import SearchFilters

if TYPE_CHECKING:
    from turnwheel.history.replay import Replay, ReplayReport
    from turnwheel.history.replays import ReplaySummary
    from turnwheel.history.reruns import Rerun


class Debugging:
    """None of these methods writes to the agent's store."""

    _parts: AgentParts

    @property
    def runs(self) -> Runs:
        raise NotImplementedError

    def replay(
        self,
        run: RunRef,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
    ) -> ReplayReport:
        """Go through a stored run offline, and report each place where today's definition differs.

        Only the tools in `live_tools` run. `ignore` names kinds of difference to let pass.
        """
        return self.replay_steps(run, live_tools=live_tools, ignore=ignore, deps=deps).finish()

    def replay_steps(
        self,
        run: RunRef,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
    ) -> Replay:
        """`replay` as an iterator of transitions."""
        from turnwheel.history.replay import Replay
        from turnwheel.history.replays import options_for

        options = options_for(self._parts, live_tools, ignore, deps)
        return Replay(self._parts, id_of(run), partial(read, self.runs.store), options)

    def replay_all(
        self,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
        **filters: Unpack[SearchFilters],
    ) -> ReplaySummary:
        """Replay each of this agent's runs that matches, and group them by what changed."""
        from turnwheel.history.replays import options_for, replay_stored

        options = options_for(self._parts, live_tools, ignore, deps)
        return replay_stored(self._parts, self.runs.host, options, filters)

    def rerun(self, run: RunRef, **options: Unpack[RerunOptions]) -> Rerun:
        """Play a run's user turns to a live model, with tool results from the record.

        The new run goes to the store `into`. No tool runs unless it is read-only and live.
        """
        (report,) = self.rerun_all([run], **options)
        return report

    def rerun_all(
        self, runs: Iterable[RunRef], *, concurrency: int = 1, **options: Unpack[RerunOptions]
    ) -> Iterator[Rerun]:
        """`rerun` for each of `runs`, with `max_cost` dollars for them all.

        What `into` already holds of the same reruns is not asked again.
        """
        from turnwheel.history.reruns import rerun_all

        check_keywords("rerun", options, RerunOptions.__annotations__)
        return rerun_all(self._parts, self.runs.host, map(id_of, runs), concurrency, options)
