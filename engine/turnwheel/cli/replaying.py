"""Commands that put recorded runs to today's code."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import click

from turnwheel import Agent, DefinitionMismatch, InvalidValue, Replay, ReplaySummary
from turnwheel.cli import options, views
from turnwheel.cli.options import DIFFERENT, agent_in
from turnwheel.cli.screen import Screen
from turnwheel.cli.upkeep import export_bytes, is_file, read_export
from turnwheel.history.differences import KINDS
from turnwheel.history.replays import export_files, options_for, replay_export, replay_files
from turnwheel.records.wording import count

_LIVE = options.live("Run this tool for real, and compare its results. Repeatable.")
_NAMED_RUNS = 3
_DIFF_LINES = 12


def _kinds(flag: str, help: str) -> Callable[[options.F], options.F]:
    return click.option(
        flag,
        multiple=True,
        type=click.Choice(KINDS),
        metavar="KIND",
        help=f"{help}: {', '.join(KINDS)}. Repeatable.",
    )


@click.command()
@options.agent
@click.argument("run", metavar="[RUN|FILE|FOLDER]", required=False)
@click.option("--all", "every", is_flag=True, help="Replay each run that matches the filters.")
@_LIVE
@_kinds("--ignore", "Let this kind of difference pass")
@click.option("--step", is_flag=True, help="Print each transition. On a terminal, wait for a key.")
@options.filters
@options.common
def replay(
    screen: Screen,
    store: str,
    target: str,
    run: str | None,
    every: bool,
    step: bool,
    **given: Any,
) -> int:
    """Go through runs offline, and report where today's code differs.

    It takes a stored run, an exported file, a folder of those, or --all. No model is asked, no key
    is needed and nothing is written. The exit code is 5 if a run diverges.
    """
    how = {name: given.pop(name) for name in ("live_tools", "ignore")}
    if every == (run is not None) or (not every and any(given.values())):
        raise click.UsageError("Give either a run, a file or a folder, or --all with any filters.")
    progress = partial(screen.counting, "Replayed")
    if run is None:
        summary = agent_in(store, target).replay_all(**how, **given, progress=progress)
        return _print_summary(screen, summary)
    if not (is_file(run) or _is_folder(run)):
        agent = agent_in(store, target)
        return _print_one(screen, agent.replay_steps(agent.runs.resolve(run), **how), step)
    parts = agent_in("memory:", target, create=True)._parts
    checked = options_for(parts, deps=None, **how)
    if is_file(run):
        return _print_one(screen, replay_export(parts, read_export(run), checked), step)
    return _print_summary(screen, replay_files(parts, progress(export_files([run])), checked))


def _is_folder(name: str) -> bool:
    """A run may share its id with a folder, such as `docs`, that holds no export."""
    return os.path.isdir(name) and (os.sep in name or any(Path(name).rglob("*.json")))


def _print_one(screen: Screen, steps: Replay, step: bool) -> int:
    for transition in steps if step and not screen.as_json else ():
        views.moved(screen, transition)
        if screen.can_ask:
            click.getchar()
    report = steps.finish()
    if screen.as_json:
        screen.json(report)
        return DIFFERENT if report.divergence else 0
    for found in report.divergences:
        screen.line((str(found).partition("\n")[0], "bold red"))
        screen.line(found.summary)
        views.diff(screen, found.diff)
    if not report.divergence:
        agreed = count(report.result.seq + 1 - len(report.skipped), "snapshot")
        verdict = " replays with no divergence" if report.checked else " has no decision to check"
        screen.line((report.result.run.id, "bold"), (verdict, "green"), f" ({agreed}).")
    for summary in dict.fromkeys(found.summary for found in report.ignored):
        screen.line((f"Ignored: {summary}.", "dim"))
    for each in report.unchecked:
        screen.line((f"Not checked: {each}.", "yellow"))
    return DIFFERENT if report.divergence else 0


def _print_summary(screen: Screen, summary: ReplaySummary) -> int:
    code = 1 if summary.errors else DIFFERENT if summary.diverged else 0
    if screen.as_json:
        screen.json(summary)
        return code
    for group in summary.groups:
        title = f"{count(group.count, 'run')}: {group.summary}"
        screen.line((title, "bold red"), (f"  ({group.kind})", "dim"))
        more = ", …" if group.count > _NAMED_RUNS else ""
        screen.line((f"  {', '.join(group.runs[:_NAMED_RUNS])}{more}", "dim"))
        changed = [line for line in group.example.diff.split("\n")[2:] if line[:1] in "+-"]
        views.diff(screen, "\n".join(changed[:_DIFF_LINES]), indent="  ")
    for name, reason in summary.errors.items():
        screen.line((f"{name} was not replayed: ", "bold red"), reason)
    screen.line(f"{count(summary.replayed, 'run')} replayed, {summary.diverged:,} diverged.")
    if summary.partly_checked:
        partly = count(summary.partly_checked, "run")
        screen.line((f"{partly} checked only in part: forked, imported or redacted.", "yellow"))
    return code


@click.command()
@options.agent
@click.argument("paths", metavar="FILE|FOLDER...", nargs=-1, required=True)
@_kinds("--accept", "Take today's version for this kind of difference")
@_LIVE
@options.screen
def rerecord(
    screen: Screen, target: str, paths: Sequence[str], accept: Sequence[str], live_tools: Any
) -> int:
    """Rewrite exports whose only differences are ones that you accept.

    No model is asked. Any other export is left as it is, and the exit code is then 5.
    """
    from turnwheel.history.replay import check_all_ran
    from turnwheel.history.rerecording import rerecord as rerecord_one

    agent: Agent[Any] = agent_in("memory:", target, create=True)
    checked, rows = options_for(agent._parts, live_tools, accept, None), []
    for file in export_files(paths):
        try:
            done = rerecord_one(agent._parts, read_export(str(file)), checked)
        except (InvalidValue, DefinitionMismatch) as error:
            rows.append({"file": str(file), "outcome": "unreadable", "detail": error.message})
            continue
        if done.text:
            _replace(file, export_bytes(done.text))
        detail = "; ".join(dict.fromkeys(f"{d.kind}: {d.summary}" for d in done.divergences))
        rows.append({"file": str(file), "outcome": done.outcome, "detail": detail})
    outcomes = {row["outcome"] for row in rows}
    if screen.as_json:
        screen.json(rows)
    else:
        screen.table(("file", "outcome", "detail"), [[*row.values()] for row in rows])
    if "other_path" in outcomes:
        screen.notes.line("A run that would take another path must be run and exported again.")
    check_all_ran(checked.live_tools, checked.ran)
    return (
        1 if "unreadable" in outcomes else DIFFERENT if outcomes - {"unchanged", "rewritten"} else 0
    )


def _replace(file: Path, data: bytes) -> None:
    """The file is whole at every moment, in its old form or its new."""
    file = file.resolve()
    with NamedTemporaryFile(dir=file.parent, prefix=".", delete=False) as new:
        new.write(data)
        new.flush()
        os.fsync(new.fileno())
    shutil.copymode(file, new.name)
    os.replace(new.name, file)


COMMANDS = [replay, rerecord]
