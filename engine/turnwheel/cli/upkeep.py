"""Commands that move runs between files and stores, and delete them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from turnwheel import InvalidValue
from turnwheel.cli import options, views
from turnwheel.cli.options import parsed, runs_in
from turnwheel.cli.screen import Screen, safe
from turnwheel.debug.formatting import count, reveal


def read_export(file: str) -> bytes:
    from turnwheel.debug.exports import MAX_EXPORT_BYTES

    if file != "-" and os.path.getsize(file) > MAX_EXPORT_BYTES:
        raise InvalidValue(f"{file} is past the limit of {MAX_EXPORT_BYTES:,} bytes.")
    with click.open_file(file, "rb") as stream:
        data: bytes = stream.read(MAX_EXPORT_BYTES + 1)
    return data


def _report(screen: Screen, done: str, ids: Sequence[str]) -> None:
    screen.json(ids) if screen.as_json else screen.line(f"{done} {count(len(ids), 'run')}.")


@click.command()
@options.run
@click.option("-o", "--output", "file", metavar="FILE", help="Write this file, private to you.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
@options.store
def export(store: str, run: str, file: str | None, force: bool) -> None:
    """Print a run, with its sub-agents' runs, as one JSON document."""
    runs = runs_in(store)
    text = runs.export(runs.resolve(run))
    # Apart from its line breaks, these can only be inside strings, where an escape means the same.
    data = reveal(text, keep="\n").encode()
    if file in (None, "-"):
        return click.echo(data, nl=False)
    try:
        with open(str(file), "wb" if force else "xb", opener=partial(os.open, mode=0o600)) as out:
            out.write(data)
    except FileExistsError:
        raise InvalidValue(f"{file} exists. Pass --force to replace it.") from None


@click.command("import")
@click.argument("file")
@options.common
def import_(screen: Screen, store: str, file: str) -> None:
    """Load an export, or a RunResult of the phaseo-agent crate.

    A FILE of - is read from standard input. Unspent approvals are dropped, and a different run
    with the same id is never overwritten.
    """
    data = read_export(file)
    result = runs_in(store, create=True).load(data)
    screen.json(result) if screen.as_json else views.standing(screen, result)


@click.command()
@click.argument("source", metavar="FROM")
@click.argument("destination", metavar="TO")
@options.screen
def copy(screen: Screen, source: str, destination: str) -> None:
    """Copy every run from one store URL to another. It is safe to repeat."""
    runs, progress = runs_in(source), partial(screen.progress, "Copying")
    copied = runs.copy_to(runs_in(destination, create=True), progress=progress)
    _report(screen, "Copied", list(copied))
    if copied.skipped:
        reasons = "".join(f"\n{run_id}: {reason}" for run_id, reason in copied.skipped.items())
        raise click.ClickException(safe(f"Skipped {count(len(copied.skipped), 'run')}.{reasons}"))


@click.command()
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=parsed(options.age),
    help="Only runs untouched for this long, such as 12h, 30d or 2w.",
)
@click.option("--status", type=click.Choice(["completed", "failed"]), help="Only these runs.")
@options.agent_id
@options.label("Only runs with this label. Repeatable.")
@click.option("--dry-run", is_flag=True, help="List the runs, and delete nothing.")
@options.common
def prune(screen: Screen, store: str, **given: Any) -> None:
    """Delete old finished runs. Open runs and their sub-agents always stay."""
    ids = runs_in(store).prune(**given, progress=partial(screen.progress, "Pruning"))
    if given["dry_run"] and not screen.as_json:
        screen.table(("",), [(id,) for id in ids])
    _report(screen, "Would delete" if given["dry_run"] else "Deleted", ids)


@click.command()
@click.argument("run", required=False)
@options.label("Erase every run with this label, with children and forks. Repeatable: all match.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Needed when there is no terminal.")
@options.common
def delete(screen: Screen, store: str, run: str | None, labels: dict[str, str], yes: bool) -> None:
    """Delete a run, or erase all runs under a label, open or not."""
    if (run is None) == (not labels):
        raise click.UsageError("Give either RUN or --label.")
    runs = runs_in(store)
    run_id = None if run is None else runs.resolve(run)
    if not yes:
        what = run_id or count(len(runs.list(labels=labels)), "run")
        if not screen.can_ask:
            raise click.UsageError(safe(f"This deletes {what} for good. Pass --yes to go ahead."))
        if not click.confirm(safe(f"Delete {what} for good?")):
            raise click.ClickException("Nothing was deleted.")
    progress = partial(screen.progress, "Erasing")
    ids = runs.delete(run_id) if run_id else runs.erase(labels, progress=progress)
    _report(screen, "Deleted", ids)


COMMANDS = [export, import_, copy, prune, delete]
