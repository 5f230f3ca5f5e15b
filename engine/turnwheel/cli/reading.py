"""Commands that look at runs, one or many, and at Turnwheel itself. None creates a store."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import click
import msgspec

from turnwheel import Digest, Question, RunResult, Runs, Stats
from turnwheel.cli import options, views
from turnwheel.cli.options import DIFFERENT, agent_in, runs_in
from turnwheel.cli.screen import Screen, Span
from turnwheel.cli.upkeep import export_in, is_file
from turnwheel.history.story import calls_of_programs
from turnwheel.kernel.machine import CALL_TABLE, RUN_TABLE, Table
from turnwheel.records.wording import brief, count, dollars, duration, moment, percent, plain
from turnwheel.runtime.plugins import CLIENTS, STORES, installed
from turnwheel.runtime.reading import read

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
        self._last_header = "request"

    def add(self, digest: Digest) -> None:
        notes = ", ".join(_notes(digest)), "yellow"
        request, hit = brief(digest.request, 60), digest.hit
        shown = f"@{hit.seq} {hit.before}{hit.words}{hit.after}" if hit else request
        self._rows.append((*views.run_row(digest.run), notes, shown))
        self._last_header = "match" if hit else "request"

    def while_searching(self, runs: Iterable[Any]) -> Iterator[Any]:
        for run in self._screen.counting("Searched", runs):
            is_late = time.monotonic() - self._printed_at > _FLUSH_SECONDS
            if self._rows and (is_late or len(self._rows) >= _FLUSH_ROWS):
                self.flush()
            yield run

    def flush(self) -> None:
        self._screen.notes.busy(None)
        self._screen.table(
            (*views.RUN_COLUMNS, "notes", self._last_header), self._rows, self._widths
        )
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
    if digest.kind != "root":
        yield digest.kind.replace("_", "-")


def _as_json(digest: Digest) -> dict[str, Any]:
    names = ("request", "stop_reason", "version", "tool_errors", "rejections", "hit")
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
@options.agent_id
@options.labels
@options.common
def questions(screen: Screen, store: str, **filters: Any) -> None:
    """List what waits for a person, oldest first.

    `turnwheel show RUN` prints a question in full, with the commands that answer it.
    """
    waiting = runs_in(store).questions(**filters)
    if screen.as_json:
        screen.json_list(waiting)
    elif rows := [*map(_question_row, waiting)]:
        screen.table(("run", "agent", "asked", "expires", "kind", "call", "about"), rows)
    else:
        screen.notes.line("Nothing waits for a person.")


def _question_row(question: Question) -> Sequence[Span]:
    call, due_at_ms = question.call, question.due_at_ms
    times = moment(question.asked_at_ms), "" if due_at_ms is None else moment(due_at_ms)
    about = f"{call.name}: {question.reason}" if call else question.reason
    kind, call_id = (question.kind, "yellow"), call.id if call else ""
    return question.run_id, question.agent_id, *times, kind, call_id, brief(about, 80)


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
        views.tokens(row.total_tokens),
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


def _open(store: str, name: str) -> tuple[Runs, str]:
    """The store and the id of a run. An export is loaded into memory."""
    if is_file(name):
        runs = runs_in("memory:", create=True)
        return runs, runs.load(export_in(name)).run.id
    runs = runs_in(store)
    return runs, runs.resolve(name)


@click.command()
@click.argument("run", metavar="RUN|FILE")
@click.option("--at", "seq", type=int, metavar="SEQ", help="Show the run as of this snapshot.")
@click.option("--request", "step", type=int, metavar="STEP", help="Show this step's model request.")
@click.option("--messages", is_flag=True, help="Show the conversation instead of the timeline.")
@click.option("--full", is_flag=True, help="Shorten nothing, and print tracebacks.")
@options.common
def show(screen: Screen, store: str, run: str, seq: int | None, **given: Any) -> None:
    """Show a run's timeline, with tokens, cost and durations.

    Snapshots and steps count from 0. Times are local. The JSON is the RunResult, with its
    `history`, its `timeline` and the calls of its `programs` added.
    """
    runs, run_id = _open(store, run)
    if (step := given["step"]) is not None:
        request = runs.request(run_id, step, seq=seq)
        return screen.show(request, views.request)
    result = runs.get(run_id, seq)
    transitions = runs.history(run_id)
    history, intervals = transitions[: result.seq + 1], runs.timeline(run_id, result.seq)
    is_current = history == transitions
    programs = calls_of_programs(runs.store, run_id) if is_current else {}
    if screen.as_json:
        whole = {
            **msgspec.to_builtins(result, enc_hook=list),
            "history": history,
            "timeline": intervals,
            "programs": programs,
        }
        return screen.json(whole)
    views.facts(screen, result.run, runs.digests(parent_id=run_id))
    screen.line()
    if given["messages"]:
        views.messages(screen, result.messages)
    else:
        views.timeline(screen, history, intervals, programs, given["full"])
    screen.line()
    views.standing(screen, result, is_current=is_current and not is_file(run))
    return None if result.output is None else screen.block(plain(result.output, 2))


def _snapshot(store: str, name: str) -> tuple[Runs, RunResult[Any]]:
    match = re.fullmatch(r"(.+)@([0-9]{1,9})", name)
    runs, run_id = _open(store, match[1] if match else name)
    return runs, runs.get(run_id, int(match[2]) if match else None)


@click.command()
@click.argument("before", metavar="RUN|FILE[@SEQ]")
@click.argument("after", metavar="RUN|FILE[@SEQ]")
@click.option("--ids", is_flag=True, help="Compare ids and times too.")
@options.common
def diff(screen: Screen, store: str, before: str, after: str, ids: bool) -> int:
    """Compare two runs, or two snapshots. The exit code is 5 if they differ."""
    (runs, old), (_, new) = _snapshot(store, before), _snapshot(store, after)
    text = runs.diff(old, new, ids=ids)
    if screen.as_json:
        screen.json({"diff": text})
    elif text:
        views.diff(screen, text)
    return DIFFERENT if text else 0


@click.command()
@click.option("--agent", "target", metavar="AGENT", help="Let the pages drive this agent's runs.")
@click.option("--originals", metavar="URL", help="For a store of reruns, the store they came from.")
@click.option("--read-only", is_flag=True, help="Allow no answer or fork.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
@options.store
def ui(store: str, target: str | None, originals: str | None, **given: Any) -> None:
    """Browse and answer runs in a web browser. Needs the `ui` extra."""
    agent = agent_in(store, target) if target else None
    with options.needing("ui"):
        from turnwheel.ui import serve

        runs = agent.runs if agent else runs_in(store)
        source = runs_in(originals) if originals else None
        serve(runs, agent=agent, target=target, originals=source, **given)


@click.command()
@options.screen
def plugins(screen: Screen) -> None:
    """List the installed stores and model clients."""
    found = {"stores": installed(STORES), "clients": installed(CLIENTS)}
    rows = [(kind[:-1], *plugin) for kind in found for plugin in found[kind].items()]
    screen.json(found) if screen.as_json else screen.table(("kind", "name", "loads"), rows)


@click.command()
@click.option("--calls", is_flag=True, help="Print the life of a tool call.")
@click.option("--mermaid", is_flag=True, help="Print a Mermaid diagram instead.")
@options.screen
def machine(screen: Screen, mermaid: bool, calls: bool) -> None:
    """Print the table of a run's states, or of a call's phases."""
    table: Table[Any] = CALL_TABLE if calls else RUN_TABLE
    if screen.as_json:
        listed = [row._asdict() for row in table.rows]
        screen.json({"initial": table.initial, "transitions": listed, "guards": table.guards})
    elif mermaid:
        screen.block(table.diagram(), indent=0)
    else:
        rows = [
            (r.trigger, *map(views.status, (r.source, r.dest)), r.guard or "") for r in table.rows
        ]
        screen.table(("trigger", "from", "to", "guard"), rows)
        screen.line()
        screen.table(("guard", "holds when"), table.guards.items())


COMMANDS = [list_runs, questions, stats, dump, show, diff, ui, plugins, machine]
