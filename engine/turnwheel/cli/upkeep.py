"""Commands that move runs between files and stores, and delete them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import click

from turnwheel import InvalidValue, Query, open_runs
from turnwheel.cli import options, views
from turnwheel.cli.options import parsed, runs_in
from turnwheel.cli.screen import Screen, safe
from turnwheel.history.exports import MAX_EXPORT_BYTES, read_export, read_file
from turnwheel.history.story import RERUN_OF
from turnwheel.history.text import Redact, fixed_texts, stand_ins
from turnwheel.records.wording import count, reveal
from turnwheel.runtime.plugins import DEFAULT_FOLDER
from turnwheel.services.listing import asking


def is_file(name: str) -> bool:
    """Whether an argument that may be a run names an export instead."""
    return name == "-" or name.lower().endswith(".json") or os.path.isfile(name)


def export_in(file: str) -> bytes:
    return sys.stdin.buffer.read(MAX_EXPORT_BYTES + 1) if file == "-" else read_file(file)


def export_bytes(text: str) -> bytes:
    """An export that is safe to print. Within a JSON string, an escape means the same."""
    return reveal(text, keep="\n").encode()


def _report(screen: Screen, done: str, ids: Sequence[str]) -> None:
    screen.json(ids) if screen.as_json else screen.line(f"{done} {count(len(ids), 'run')}.")


@click.command()
@options.run
@click.option("-o", "--output", "file", metavar="FILE", help="Write this file, private to you.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option(
    "--redact", is_flag=True, help="Replace each word by a stand-in, and drop attachments."
)
@click.option(
    "--redact-with", metavar="MODULE:NAME", help="Redact with this function from text to text."
)
@click.option(
    "--agent",
    "target",
    metavar="AGENT",
    help="With --redact, keep the instructions and descriptions that are fixed in this agent.",
)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
@options.store
def export(store: str, run: str, file: str | None, force: bool, **redaction: Any) -> None:
    """Print a run, with its sub-agents' runs, as one JSON document."""
    runs = runs_in(store)
    data = export_bytes(runs.export(runs.resolve(run), redact=_redactor(**redaction)))
    if file in (None, "-"):
        return click.echo(data, nl=False)
    Path(str(file)).parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(str(file), "wb" if force else "xb", opener=partial(os.open, mode=0o600)) as out:
            out.write(data)
    except FileExistsError:
        raise InvalidValue(f"{file} exists. Pass --force to replace it.") from None


def _redactor(redact: bool, redact_with: str | None, target: str | None) -> Redact | None:
    if target and (redact_with or not redact):
        raise click.UsageError("--agent goes only with --redact.")
    if redact_with:
        from turnwheel.declared.imports import import_from, import_named

        import_from(Path.cwd())
        if not callable(function := import_named(redact_with, None)):
            raise click.UsageError(f"{redact_with} must be a function from text to text.")
        return cast("Redact", function)
    keep = (
        fixed_texts(options.agent_in("memory:", target, create=True).definition) if target else ()
    )
    return stand_ins(keep) if redact else None


@click.command("import")
@click.argument("file")
@options.common
def import_(screen: Screen, store: str, file: str) -> None:
    """Load an export, or a RunResult of the phaseo-agent crate.

    A FILE of - is read from standard input. Unspent approvals are dropped, and a different run
    with the same id is never overwritten.
    """
    data = export_in(file)
    read_export(data)  # A file that is refused must leave no new store behind.
    result = runs_in(store, create=True).load(data)
    screen.show(result, views.standing)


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
@options.labels
@click.option("--dry-run", is_flag=True, help="List the runs, and delete nothing.")
@options.common
def prune(screen: Screen, store: str, **given: Any) -> None:
    """Delete old finished runs. Open runs and their sub-agents always stay."""
    ids = runs_in(store).prune(**given, progress=partial(screen.progress, "Pruning"))
    if not given["dry_run"]:
        _erase_reruns(ids, {})
    elif not screen.as_json:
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
    ids: list[str] = []
    try:
        ids = runs.delete(run_id) if run_id else runs.erase(labels, progress=progress)
    finally:  # A wipe that cannot finish raises, though the runs are deleted.
        _erase_reruns(ids, labels)
    _report(screen, "Deleted", ids)


def _erase_reruns(run_ids: Sequence[str], labels: Mapping[str, str]) -> None:
    """`rerun` keeps copies of what runs held. Those of these runs, or with these labels, go too."""
    originals = set(run_ids)
    for file in DEFAULT_FOLDER.glob("reruns*.db"):  # Deleting needs no key.
        with open_runs(f"sqlite:///{file}", create=False) as reruns:
            found = [
                run.id
                for run in reruns.scan(labels=labels)
                if labels or run.labels.get(RERUN_OF) in originals
            ]
            for run_id in found:
                reruns.store.delete(run_id)
            if found or labels:
                cast(Any, reruns.store).purge()


@click.command()
@options.common
def migrate(screen: Screen, store: str) -> None:
    """Bring a store to this release's format. Earlier releases cannot use it afterwards."""
    runs_in(store)  # This refuses a store that does not exist.
    runs = runs_in(store, create=True)
    # The first search for questions indexes the runs that sleep.
    waiting = sum(1 for _ in asking(runs.host, Query()))
    if screen.as_json:
        screen.json({"waiting": waiting})
    else:
        screen.line(f"The store is up to date, with {count(waiting, 'run')} waiting for a person.")


COMMANDS = [export, import_, copy, prune, delete, migrate]
