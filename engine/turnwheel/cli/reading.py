"""Commands that look at runs, and at Turnwheel itself. None of them creates a store."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from turnwheel import ConfigError, RunResult, Runs, RunStatus
from turnwheel.cli import options, views
from turnwheel.cli.options import DIFFERENT, EXIT_CODES, agent_in, parsed, runs_in
from turnwheel.cli.screen import Screen
from turnwheel.cli.upkeep import read_export
from turnwheel.cli.words import plain
from turnwheel.core.machine import CALL_TABLE, RUN_TABLE, Table
from turnwheel.debug.formatting import count
from turnwheel.records.runs import FINISHED
from turnwheel.runtime.clock import now_ms
from turnwheel.runtime.plugins import CLIENTS, STORES, installed

_POLL_SECONDS = 0.2
_ago = parsed(lambda text: now_ms() - int(options.age(text) * 1000))


@click.command("runs")
@click.option(
    "--status",
    multiple=True,
    type=click.Choice([status.value for status in RunStatus]),
    metavar="STATUS",
    help=f"Only runs with this status: {', '.join(RunStatus)}. Repeatable.",
)
@options.agent_id
@options.label("Only runs with this label. Repeatable.")
@click.option(
    "--since",
    "created_after_ms",
    metavar="AGE",
    callback=_ago,
    help="Only runs created within this time, such as 90s, 15m, 12h, 30d or 2w.",
)
@click.option(
    "--older-than",
    "updated_before_ms",
    metavar="AGE",
    callback=_ago,
    help="Only runs untouched for this long.",
)
@click.option("--due", is_flag=True, help="Only runs that wait for a worker.")
@click.option("--limit", type=click.IntRange(0), default=50, help="Default: 50. 0 lists all.")
@options.common
def list_runs(screen: Screen, store: str, limit: int, **filters: Any) -> None:
    """List runs, newest first."""
    page = runs_in(store).list(limit=limit or None, **filters)
    screen.json(list(page)) if screen.as_json else views.summaries(screen, page)
    if page.cursor:
        screen.notes.line((f"These are the newest {len(page)}. --limit 0 lists all.", "dim"))
    elif not page and not screen.as_json:
        screen.notes.line("No run matches.")


@click.command()
@options.run
@click.option("--at", "seq", type=int, metavar="SEQ", help="Show the run as of this snapshot.")
@click.option("--request", "step", type=int, metavar="STEP", help="Show this step's model request.")
@click.option("--messages", is_flag=True, help="Show the conversation instead of the timeline.")
@click.option("--full", is_flag=True, help="Do not shorten the timeline's details.")
@options.common
def show(
    screen: Screen,
    store: str,
    run: str,
    seq: int | None,
    step: int | None,
    messages: bool,
    full: bool,
) -> None:
    """Show a run's timeline, with tokens, cost and durations.

    Snapshots and steps count from 0. Times are local. The JSON is the RunResult, with its
    `history` and `timeline` added.
    """
    runs = runs_in(store)
    run_id = runs.resolve(run)
    if step is not None:
        request = runs.request(run_id, step, seq=seq)
        return screen.json(request) if screen.as_json else views.request(screen, request)
    result = runs.get(run_id, seq)
    history = runs.history(run_id)[: result.seq + 1]
    intervals = [each for each in runs.timeline(run_id) if each.seq <= result.seq]
    if screen.as_json:
        whole = {**msgspec.to_builtins(result), "history": history, "timeline": intervals}
        return screen.json(whole)
    views.facts(screen, result.run, runs.list(parent_id=run_id))
    screen.line()
    if messages:
        views.messages(screen, result.messages)
    else:
        views.timeline(screen, history, intervals, full)
    screen.line()
    views.standing(screen, result)
    return None if result.output is None else screen.block(plain(result.output, 2))


@click.command()
@options.run
@click.option("--through-pauses", is_flag=True, help="Keep watching until the run ends.")
@options.common
def watch(screen: Screen, store: str, run: str, through_pauses: bool) -> int:
    """Print a run's transitions live, until it pauses or ends.

    With --json, each transition is one line.
    """
    runs = runs_in(store)
    run_id, seen = runs.resolve(run), 0
    last = FINISHED if through_pauses else {*FINISHED, RunStatus.PAUSED}
    while True:
        news = runs.history(run_id, seen)
        for transition in news:
            screen.json(transition, None) if screen.as_json else views.moved(screen, transition)
        seen += len(news)
        if news and news[-1].status in last:
            break
        time.sleep(_POLL_SECONDS)
    if not screen.as_json:
        views.standing(screen, runs.get(run_id, seen - 1))
    return EXIT_CODES.get(news[-1].status, 0)


def _snapshot(runs: Runs, name: str) -> RunResult[Any]:
    if match := re.fullmatch(r"(.+)@([0-9]{1,9})", name):
        return runs.get(runs.resolve(match[1]), int(match[2]))
    return runs.get(runs.resolve(name))


@click.command()
@click.argument("before", metavar="RUN[@SEQ]")
@click.argument("after", metavar="RUN[@SEQ]")
@options.common
def diff(screen: Screen, store: str, before: str, after: str) -> int:
    """Compare two runs, or two snapshots. The exit code is 5 if they differ."""
    runs = runs_in(store)
    text = runs.diff(_snapshot(runs, before), _snapshot(runs, after))
    if screen.as_json:
        screen.json({"diff": text})
    elif text:
        views.diff(screen, text)
    return DIFFERENT if text else 0


@click.command()
@options.agent
@click.argument("run", metavar="RUN|FILE")
@options.live("Run this tool for real, and compare its results. Repeatable.")
@click.option("--step", is_flag=True, help="Print each transition. On a terminal, wait for a key.")
@options.common
def replay(
    screen: Screen, store: str, target: str, run: str, live_tools: tuple[str, ...], step: bool
) -> int:
    """Rerun a run offline, and report where today's code first differs.

    It takes a stored run or an exported file. No model is asked, no key is needed and nothing is
    written. The exit code is 5 if the run diverges.
    """
    if run == "-" or run.lower().endswith(".json") or Path(run).is_file():
        agent = agent_in("memory:", target, create=True)
        run_id = agent.runs.load(read_export(run)).run.id
    else:
        agent = agent_in(store, target)
        run_id = agent.runs.resolve(run)
    steps = agent.replay_steps(run_id, live_tools=live_tools)
    for transition in steps if step and not screen.as_json else ():
        views.moved(screen, transition)
        if screen.can_ask:
            click.getchar()
    report = steps.finish()
    if screen.as_json:
        screen.json(report)
    elif report.divergence:
        screen.line((str(report.divergence).partition("\n")[0], "bold red"))
        views.diff(screen, report.divergence.diff)
    else:
        agreed = count(report.result.seq + 1, "snapshot")
        screen.line((run_id, "bold"), (" replays with no divergence", "green"), f" ({agreed}).")
    return DIFFERENT if report.divergence else 0


@click.command()
@click.option("--agent", "target", metavar="AGENT", help="Let the pages drive this agent's runs.")
@click.option("--read-only", is_flag=True, help="Allow no answer or fork.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
@options.store
def ui(store: str, target: str | None, **given: Any) -> None:
    """Browse and answer runs in a web browser. Needs the `ui` extra."""
    agent = agent_in(store, target) if target else None
    try:
        from turnwheel.ui import serve

        serve(agent.runs if agent else runs_in(store), agent=agent, **given)
    except ImportError as error:
        advice = "The web UI needs the 'ui' extra: pip install 'turnwheel[ui]'"
        raise ConfigError(f"{advice} ({error})") from error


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
        screen.json({"initial": table.initial, "transitions": table.rows, "guards": table.guards})
    elif mermaid:
        screen.block(table.diagram(), indent=0)
    else:
        rows = [
            (r.trigger, *map(views.status, (r.source, r.dest)), r.guard or "") for r in table.rows
        ]
        screen.table(("trigger", "from", "to", "guard"), rows)
        screen.line()
        screen.table(("guard", "holds when"), table.guards.items())


COMMANDS = [list_runs, show, watch, diff, replay, ui, plugins, machine]
