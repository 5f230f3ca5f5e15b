"""Commands that work on many runs at once: finding, counting and dumping them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import click
import msgspec

from turnwheel import Digest, Stats
from turnwheel.cli import options, views
from turnwheel.cli.options import runs_in
from turnwheel.cli.screen import Screen, Span
from turnwheel.cli.words import labels
from turnwheel.records.wording import brief, count, dollars, duration, moment, percent
from turnwheel.runtime.reading import read

_RUN_COLUMNS = ("run", "agent", "status", ">steps", ">tokens", ">cost", "updated")
_STATS_COLUMNS = (
    *("failed", "tool errors", "rejected", "p50", "p95", "p99"),
    *("tokens", "cache hits", "cost", "waiting"),
)
_FLUSH_SECONDS = 0.3
_FLUSH_ROWS = 200


class _RunTable:
    """Prints runs while the search goes on, a few at a time so that their columns line up."""

    def __init__(self, screen: Screen) -> None:
        self._screen, self._printed_at = screen, time.monotonic()
        self._rows: list[Sequence[Span]] = []
        self._widths: dict[int, int] = {}

    def add(self, digest: Digest) -> None:
        run = digest.run
        self._rows.append(
            (
                run.id,
                run.agent_id,
                views.status(run.status),
                str(run.step_count),
                f"{run.total_tokens:,}" if run.total_tokens else "",
                dollars(run.cost),
                moment(run.updated_at_ms),
                labels(run.labels),
                (", ".join(_notes(digest)), "yellow"),
                brief(digest.request, 60),
            )
        )

    def while_searching(self, runs: Iterable[Any]) -> Iterator[Any]:
        for run in self._screen.counting("Searched", runs):
            is_late = time.monotonic() - self._printed_at > _FLUSH_SECONDS
            if self._rows and (is_late or len(self._rows) >= _FLUSH_ROWS):
                self.flush()
            yield run

    def flush(self) -> None:
        self._screen.notes.busy(None)
        self._screen.table((*_RUN_COLUMNS, "labels", "notes", "request"), self._rows, self._widths)
        self._rows, self._printed_at = [], time.monotonic()


def _notes(digest: Digest) -> Iterator[str]:
    run = digest.run
    if digest.stop_reason:
        yield brief(digest.stop_reason, 40)
    yield from (f"{tool} failed" for tool in dict.fromkeys(digest.tool_errors))
    yield from (f"{tool} rejected" for tool in dict.fromkeys(digest.rejections))
    if run.wake_at_ms is not None:
        yield f"due {moment(run.wake_at_ms)}"
    if digest.is_fork:
        yield "fork"
    if run.parent_id:
        yield "sub-agent"


def _as_json(digest: Digest) -> dict[str, Any]:
    names = ("request", "stop_reason", "version", "tool_errors", "rejections")
    return {**msgspec.to_builtins(digest.run), **{name: getattr(digest, name) for name in names}}


@click.command("runs")
@options.filters
@options.agent_id
@click.option("--due", is_flag=True, help="Only runs that wait for a worker.")
@click.option("--limit", type=click.IntRange(0), default=50, help="Default: 50. 0 lists all.")
@options.common
def list_runs(screen: Screen, store: str, limit: int, **filters: Any) -> None:
    """List or search runs, newest first."""
    table, shown = _RunTable(screen), 0
    digests = runs_in(store).digests(**filters, progress=table.while_searching)
    if screen.as_json:
        shown = screen.json_list(map(_as_json, islice(digests, limit or None)))
    else:
        for digest in islice(digests, limit or None):
            table.add(digest)
            shown += 1
        table.flush()
    has_more = next(digests, None) is not None
    screen.notes.busy(None)
    if has_more:
        which = "oldest" if filters["due"] else "newest"
        screen.notes.line((f"These are the {which} {shown}. --limit 0 lists all.", "dim"))
    elif not shown and not screen.as_json:
        screen.notes.line("No run matches.")


@click.command()
@click.option(
    "--by",
    default="agent",
    metavar="GROUP",
    help="tool, model, day, version, label:NAME, or the default: agent.",
)
@options.filters
@options.agent_id
@options.common
def stats(screen: Screen, store: str, by: str, **filters: Any) -> None:
    """Count runs, errors, time, tokens and cost, by group.

    A cost with + leaves out replies that had no price.
    """
    rows = runs_in(store).stats(by, **filters, progress=lambda runs: screen.counting("Read", runs))
    if screen.as_json:
        return screen.json(rows)
    if not rows:
        return screen.notes.line("Nothing matches.")
    unit = {"tool": "calls", "model": "requests"}.get(by, "runs")
    headers = (by, *(f">{each}" for each in (unit, *_STATS_COLUMNS)))
    return screen.table(headers, (_cells(row, by) for row in rows))


def _cells(row: Stats, by: str) -> Sequence[str]:
    def share(number: int, rate: float) -> str:
        return f"{number:,} ({percent(rate)})" if number else "0"

    return (
        row.key or "(none)",
        f"{row.count:,}",
        share(row.errors, row.error_rate),
        share(row.tool_errors, row.tool_error_rate) if row.calls and by != "tool" else "",
        share(row.rejections, row.rejection_rate) if row.calls else "",
        *("" if ms is None else duration(ms) for ms in (row.p50_ms, row.p95_ms, row.p99_ms)),
        f"{row.total_tokens:,}" if row.total_tokens else "",
        percent(row.cache_hit_rate) if row.input_tokens else "",
        dollars(row.cost) + ("+" if row.unpriced and row.cost is not None else ""),
        duration(row.waited_ms) if row.waited_ms else "",
    )


@click.command()
@click.argument("file", metavar="FILE.db")
@options.filters
@options.agent_id
@options.common
def dump(screen: Screen, store: str, file: str, **filters: Any) -> None:
    """Write plain tables of runs, steps, messages and calls, for SQL.

    A second dump to the same file writes only what changed, and drops what was deleted.
    """
    from turnwheel.history.dump import dump as write

    runs = runs_in(store)
    found = runs.search(**filters, progress=partial(screen.counting, "Read"))
    done = write(file, found, partial(read, runs.store))
    if screen.as_json:
        return screen.json(done)
    others = f"{done.unchanged:,} unchanged, {done.dropped:,} dropped"
    return screen.line(f"Wrote {count(done.written, 'run')}; {others}.")


COMMANDS = [list_runs, stats, dump]
