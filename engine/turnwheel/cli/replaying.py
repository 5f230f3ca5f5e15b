"""Commands that put recorded runs to today's code, offline or with a live model."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import NamedTemporaryFile
from typing import Any

import click

from turnwheel import (
    ConfigError,
    DefinitionMismatch,
    InvalidValue,
    Replay,
    ReplaySummary,
    Rerun,
    RunNotFound,
    Store,
)
from turnwheel.cli import options, views
from turnwheel.cli.options import DIFFERENT, agent_in
from turnwheel.cli.screen import Screen, Span
from turnwheel.cli.upkeep import export_bytes, export_in, is_file
from turnwheel.history.differences import KINDS
from turnwheel.history.exports import export_files, read_file
from turnwheel.history.replay import Replayer, check_all_ran
from turnwheel.records.wording import brief, count, dollars
from turnwheel.runtime.plugins import DEFAULT_FOLDER, make_private_folder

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
def replay(screen: Screen, store: str, target: str, run: str | None, **given: Any) -> int:
    """Go through runs offline, and report where today's code differs.

    It takes a stored run, an exported file, a folder of those, or --all. No model is asked, no key
    is needed and nothing is written. The exit code is 5 if a run diverges.
    """
    every, step = given.pop("every"), given.pop("step")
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
    replayer = Replayer(agent_in("memory:", target, create=True)._parts, **how)
    if is_file(run):
        return _print_one(screen, replayer.export(export_in(run)), step)
    return _print_summary(screen, replayer.files(progress(export_files([run]))))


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
    replayer = Replayer(agent_in("memory:", target, create=True)._parts, live_tools, accept)
    rows = []
    for file in export_files(paths):
        try:
            outcome, divergences, text = replayer.rerecord(read_file(file))
            detail = "; ".join(dict.fromkeys(f"{d.kind}: {d.summary}" for d in divergences))
        except (InvalidValue, DefinitionMismatch) as error:
            outcome, detail, text = "unreadable", error.message, None
        if text:
            _replace(file, export_bytes(text))
        rows.append({"file": str(file), "outcome": outcome, "detail": detail})
    outcomes = {row["outcome"] for row in rows}
    if screen.as_json:
        screen.json(rows)
    else:
        screen.table(("file", "outcome", "detail"), [[*row.values()] for row in rows])
    if "other_path" in outcomes:
        screen.notes.line("A run that would take another path must be run and exported again.")
    check_all_ran(live_tools, replayer.ran)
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


_NOT_FINISHED = {"failed", "unfinished"}
_COLOURS = {"same": "green", "failed": "red", "unfinished": "red"}


@click.command()
@options.agent
@click.argument("named", metavar="[RUN]...", nargs=-1)
@click.option("--model", help="Ask this model. Default: the agent's.")
@click.option("--into", metavar="URL", help="Their store. Default: sqlite:///.turnwheel/reruns.db.")
@options.live("Let this read-only tool run when the record has no such call. Repeatable.")
@click.option("--concurrency", type=click.IntRange(1), default=1, help="Rerun this many at once.")
@click.option("--max-cost", type=click.FloatRange(0), help="Stop at this many dollars in all.")
@click.option("--score", metavar="MODULE:NAME", help="A function that rates a RunResult.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest runs, this many.")
@options.filters
@options.common
def rerun(screen: Screen, store: str, target: str, named: Sequence[str], **given: Any) -> int:
    """Play recorded runs to a live model, and set old beside new.

    Tool results come from the record, so nothing has an effect. The same command again goes on
    where it stopped. The exit code is 5 if a rerun differs, and 1 if one failed or is unfinished.
    """
    from turnwheel.declared.imports import import_named

    into, score, limit = map(given.pop, ("into", "score", "limit"))
    how = {name: given.pop(name) for name in ("model", "live_tools", "concurrency", "max_cost")}
    if named and any(given.values()):
        raise click.UsageError("Give either runs or filters.")
    agent = agent_in(store, target)
    how["score"] = import_named(score, None) if score else None
    if score and not callable(how["score"]):
        raise ConfigError(f"{score} must be a function that takes a RunResult.")
    found = (run.id for run in agent.runs.search(agent_id=agent.definition.id, **given))
    ids = [*islice(map(agent.runs.resolve, named) if named else found, limit)]
    if not ids:
        raise RunNotFound("No run of this agent matches, so nothing was rerun.")
    reruns = agent.rerun_all(ids, into=into or _default_store(agent.runs.store), **how)
    reports = [*screen.counting("Finished", reruns, len(ids))]
    screen.show(reports, _print_reruns)
    outcomes = {report.outcome for report in reports}
    return 1 if outcomes & _NOT_FINISHED else DIFFERENT if outcomes - {"same"} else 0


def _default_store(source: Store) -> str:
    """A file beside the default store, in a folder that is private and that git passes over.

    Reruns repeat what their sources hold, so those of an encrypted store are encrypted too.
    """
    make_private_folder(DEFAULT_FOLDER)
    if type(source).__name__ == "EncryptedStore":  # The engine imports no store.
        return f"encrypted+sqlite:///{DEFAULT_FOLDER}/reruns-encrypted.db"
    return f"sqlite:///{DEFAULT_FOLDER}/reruns.db"


def _print_reruns(screen: Screen, reports: Sequence[Rerun]) -> None:
    headers = ("run", "outcome", ">steps", ">tokens", ">cost", ">score", "detail")
    screen.table(headers, [*map(_row, reports), _totals(reports)])
    outcomes = Counter(report.outcome.replace("_", " ") for report in reports)
    tally = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    screen.line(f"{count(len(reports), 'run')}: {tally}.")


def _pair(old: Any, new: Any, show: Callable[[Any], str]) -> str:
    if old is None and new is None:
        return ""
    return " → ".join("?" if value is None else show(value) for value in (old, new))


_FIGURES: dict[str, Callable[[Any], str]] = {
    "steps": str,
    "tokens": "{:,}".format,
    "cost": dollars,
    "score": "{:.3g}".format,
}


def _row(report: Rerun) -> Sequence[Span]:
    old, new = report.old, report.new
    outcome = report.outcome.replace("_", " "), _COLOURS.get(report.outcome, "yellow")
    pairs = (_pair(getattr(old, name), getattr(new, name), show) for name, show in _FIGURES.items())
    return old.run_id, outcome, *pairs, brief(report.detail, 120)


def _totals(reports: Sequence[Rerun]) -> Sequence[Span]:
    """Sums, and the mean score, over the runs that have the figure on both sides.

    A rerun that failed or is unfinished is left out, because it would pass for a saving.
    """
    cells, finished = [], [each for each in reports if each.outcome not in _NOT_FINISHED]
    for name, show in _FIGURES.items():
        pairs = [(getattr(each.old, name), getattr(each.new, name)) for each in finished]
        sides = [*zip(*(pair for pair in pairs if None not in pair), strict=True)]
        add: Any = mean if name == "score" else sum
        cells.append(_pair(add(sides[0]), add(sides[1]), show) if sides else "")
    return ("all" if len(finished) == len(reports) else "finished", "bold"), "", *cells, ""


COMMANDS = [replay, rerecord, rerun]
