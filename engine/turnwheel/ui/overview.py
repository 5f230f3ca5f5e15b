"""The figures behind the overview's charts, gathered in one pass over the runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta

from attrs import Factory, define

from turnwheel import Digest, Runs, RunStatus, Stats
from turnwheel.history.search import stats_of

FEWEST_DAYS = 7


@define
class Day:
    date: date
    runs: Counter[RunStatus] = Factory(Counter)
    cost: float = 0
    unpriced: int = 0


def gather(runs: Runs, day_count: int, agent_id: str | None) -> tuple[list[Day], list[Stats]]:
    """The latest days, oldest first, and the tools that their runs called."""
    today = date.fromtimestamp(runs.host.clock() / 1000)
    dates = [today - timedelta(back) for back in reversed(range(day_count))]
    days = {str(each): Day(each) for each in dates}

    def counted(digests: Iterator[Digest]) -> Iterator[Digest]:
        for digest in digests:
            (row,) = stats_of([digest], "day")
            day = days[str(row.key)]
            day.runs[digest.run.status] += 1
            day.cost += row.cost or 0
            day.unpriced += row.unpriced
            yield digest

    tools = stats_of(counted(runs.digests(since=dates[0], until=today, agent_id=agent_id)), "tool")
    shown = list(days.values())
    while len(shown) > FEWEST_DAYS and not shown[0].runs:
        del shown[0]
    return shown, tools
