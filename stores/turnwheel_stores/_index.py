"""How the built-in stores index runs.

A run is filed under each of its *tags*, which never change, and in one *phase*, which changes
only when it pauses, resumes or ends. Within a tag and a phase, runs are ordered by their *rank*:
creation time, then order of arrival. So a page is the merge of a few ordered ranges, and a step
touches no index.

A run that waits for a time is also filed in the phase `ASLEEP`, with its wake time in the place of
its creation time. The sleepers that are due are the start of that range.

The phases of `_MAY_ASK` hold the runs that wait for a person, and every paused run whose writer did
not say. The other paused runs are `_UNATTENDED`, so a search for questions never meets them.
"""

import re
from collections.abc import Sequence

from turnwheel import Commit, InvalidValue, Page, Query, RunStatus, RunSummary

Rank = tuple[int, int]
# A place is a phase, and the time that ranks a run in it.
Place = tuple[int, int]

# No id holds this character, so `prefix + this` sorts after every id with that prefix.
LAST_CHARACTER = "\U0010ffff"
ASLEEP = 8
_EVERY_RUN = "all"
# These groups are stored. Each has two phases, and the odd one is for runs that need a worker.
_ACTIVE, _MAY_ASK, _COMPLETED, _FAILED, _UNATTENDED = 0, 2, 4, 6, 10
# A status has a usual group, which comes first.
_GROUPS = {
    RunStatus.RUNNING: (_ACTIVE,),
    RunStatus.AWAITING_MODEL: (_ACTIVE,),
    RunStatus.AWAITING_TOOLS: (_ACTIVE, _MAY_ASK),
    RunStatus.PAUSED: (_MAY_ASK, _UNATTENDED),
    RunStatus.COMPLETED: (_COMPLETED,),
    RunStatus.FAILED: (_FAILED,),
}


def phase_of(commit: Commit) -> int:
    groups = _GROUPS[commit.summary.status]
    if commit.asks and _MAY_ASK in groups:
        group = _MAY_ASK
    elif commit.asks is False and _UNATTENDED in groups:
        group = _UNATTENDED
    else:
        group = groups[0]
    return group + commit.summary.needs_worker


def places(phase: int, created_at_ms: int, wake_at_ms: int | None) -> set[Place]:
    """Where a run with these fields is filed. A wake time counts only if it needs no worker."""
    if wake_at_ms is None or phase & 1:
        return {(phase, created_at_ms)}
    return {(phase, created_at_ms), (ASLEEP, max(wake_at_ms, 0))}  # A rank is never negative.


def phases_for(query: Query) -> list[int]:
    """Every phase that can hold a match."""
    groups = sorted({group for status in query.status or _GROUPS for group in _GROUPS[status]})
    if query.asking and _MAY_ASK in groups:
        groups = [_MAY_ASK]
    return [group + needed for group in groups for needed in ((1,) if query.due else (0, 1))]


def tags_of(fields: RunSummary | Query) -> list[str]:
    """The tags that a run has, or that a query asks for. Every run has the last one."""
    named = [
        ("parent", fields.parent_id),
        ("fork", fields.forked_from),
        *((f"label\t{name}", value) for name, value in fields.labels.items()),
        ("agent", fields.agent_id),
    ]
    return [*(f"{kind}\t{value}" for kind, value in named if value is not None), _EVERY_RUN]


def narrowing_tags(query: Query) -> list[str]:
    """The tags whose ranges each hold every match. A list reads those of the rarest."""
    return tags_of(query)[:-1] or [_EVERY_RUN]


def cursor_rank(query: Query) -> Rank | None:
    """The rank of the last run on the page before, unless this is the first page."""
    if query.cursor is None:
        return None
    found = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", query.cursor)
    if not found:
        raise InvalidValue(f"{query.cursor!r} is not a cursor. Pass the last page's `cursor`.")
    return int(found[1]), int(found[2])


def page(ranked: Sequence[tuple[Rank, RunSummary]], limit: int) -> Page:
    """A page from matches in order. One more than `limit` shows that another page follows."""
    shown = ranked[:limit]
    cursor = "{}-{}".format(*shown[-1][0]) if shown and len(ranked) > limit else None
    return Page([run for _, run in shown], cursor)
