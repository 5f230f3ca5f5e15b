"""Commands that look at runs, and at Turnwheel itself. None of them creates a store."""

from __future__ import annotations

import re
from typing import Any

import click
import msgspec

from turnwheel import ConfigError, RunResult, Runs
from turnwheel.cli import options, views
from turnwheel.cli.options import DIFFERENT, agent_in, runs_in
from turnwheel.cli.screen import Screen
from turnwheel.cli.upkeep import is_file, read_export
from turnwheel.cli.words import plain
from turnwheel.kernel.machine import CALL_TABLE, RUN_TABLE, Table
from turnwheel.runtime.plugins import CLIENTS, STORES, installed


def _open(store: str, name: str) -> tuple[Runs, str]:
    """The store and the id of a run. An export is loaded into memory."""
    if is_file(name):
        runs = runs_in("memory:", create=True)
        return runs, runs.load(read_export(name)).run.id
    runs = runs_in(store)
    return runs, runs.resolve(name)


@click.command()
@click.argument("run", metavar="RUN|FILE")
@click.option("--at", "seq", type=int, metavar="SEQ", help="Show the run as of this snapshot.")
@click.option("--request", "step", type=int, metavar="STEP", help="Show this step's model request.")
@click.option("--messages", is_flag=True, help="Show the conversation instead of the timeline.")
@click.option("--full", is_flag=True, help="Shorten nothing, and print tracebacks.")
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
    runs, run_id = _open(store, run)
    if step is not None:
        request = runs.request(run_id, step, seq=seq)
        return screen.json(request) if screen.as_json else views.request(screen, request)
    result = runs.get(run_id, seq)
    transitions = runs.history(run_id)
    history, intervals = transitions[: result.seq + 1], runs.timeline(run_id, result.seq)
    if screen.as_json:
        whole = {
            **msgspec.to_builtins(result, enc_hook=list),
            "history": history,
            "timeline": intervals,
        }
        return screen.json(whole)
    views.facts(screen, result.run, runs.list(parent_id=run_id))
    screen.line()
    if messages:
        views.messages(screen, result.messages)
    else:
        views.timeline(screen, history, intervals, full)
    screen.line()
    views.standing(screen, result, is_current=history == transitions and not is_file(run))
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
    try:
        from turnwheel.ui import serve

        runs = agent.runs if agent else runs_in(store)
        source = runs_in(originals) if originals else None
        serve(runs, agent=agent, target=target, originals=source, **given)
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


COMMANDS = [show, diff, ui, plugins, machine]
