"""The command that asks a live model what it would have done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import click

from turnwheel import ConfigError, Rerun, RunNotFound, Store
from turnwheel.cli import options
from turnwheel.cli.options import DIFFERENT, agent_in
from turnwheel.cli.screen import Screen, Span
from turnwheel.records.wording import brief, count, dollars

_FOLDER = Path(".turnwheel")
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
def rerun(
    screen: Screen,
    store: str,
    target: str,
    named: Sequence[str],
    into: str | None,
    score: str | None,
    limit: int | None,
    **given: Any,
) -> int:
    """Play recorded runs to a live model, and set old beside new.

    Tool results come from the record, so nothing has an effect. The same command again goes on
    where it stopped. The exit code is 5 if a rerun differs, and 1 if one failed or is unfinished.
    """
    from turnwheel.declared.imports import import_named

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
    screen.json(reports) if screen.as_json else _print(screen, reports)
    outcomes = {report.outcome for report in reports}
    return 1 if outcomes & _NOT_FINISHED else DIFFERENT if outcomes - {"same"} else 0


def _default_store(source: Store) -> str:
    """A file beside the default store, in a folder that is private and that git passes over.

    Reruns repeat what their sources hold, so those of an encrypted store are encrypted too.
    """
    _FOLDER.mkdir(mode=0o700, exist_ok=True)
    if not (_FOLDER / ".gitignore").exists():
        (_FOLDER / ".gitignore").write_text("*\n")
    if type(source).__name__ == "EncryptedStore":  # The engine imports no store.
        return f"encrypted+sqlite:///{_FOLDER}/reruns-encrypted.db"
    return f"sqlite:///{_FOLDER}/reruns.db"


def _print(screen: Screen, reports: Sequence[Rerun]) -> None:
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


COMMANDS = [rerun]
