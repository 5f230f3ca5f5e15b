"""Commands that answer, message or cancel a run. They need no agent code."""

from __future__ import annotations

from typing import Any

import click

from turnwheel import RunResult, ToolDecision
from turnwheel.cli import live, options, views
from turnwheel.cli.options import agent_in, parsed, runs_in
from turnwheel.cli.screen import Screen
from turnwheel.records.runs import ACTIVE

_answers = options.together(
    options.pause,
    click.option(
        "--agent",
        "target",
        metavar="AGENT",
        help="Go on with the run now. Without it, the run is left ready for `recover`.",
    ),
    options.common,
)
_decides = options.together(
    options.run,
    click.argument("calls", metavar="CALL...", nargs=-1),
    click.option("--reason", help="Why. It is stored, and the model reads a rejection's."),
    click.option("--by", metavar="NAME", help="Who decided."),
)


def _give(screen: Screen, store: str, target: str | None, run: str, **answers: Any) -> int:
    if target:
        agent = agent_in(store, target)
        return live.drive(screen, agent, run=agent.runs.resolve(run), **answers)
    runs = runs_in(store)
    return _report(screen, runs.answer(runs.resolve(run), **answers))


def _report(screen: Screen, result: RunResult[Any]) -> int:
    screen.json(result) if screen.as_json else views.standing(screen, result)
    return 0


def _decisions(given: dict[str, Any], input: Any = None) -> list[ToolDecision]:
    calls, reason, by = (given.pop(name) for name in ("calls", "reason", "by"))
    if not calls:
        raise click.UsageError("Name the call by its whole id, which `turnwheel show RUN` prints.")
    if input is not None and len(calls) > 1:
        raise click.UsageError("--input edits one call at a time.")
    return [ToolDecision(call, reason, input, by) for call in calls]


@click.command()
@_decides
@click.option(
    "--input",
    metavar="JSON",
    callback=parsed(options.json_object),
    help="Run the call with these arguments instead.",
)
@_answers
def approve(input: Any, **given: Any) -> int:
    """Let pending calls run.

    Each CALL is a whole id, so that a repeated command approves nothing new.
    """
    approvals = _decisions(given, input)
    return _give(**given, approvals=approvals)


@click.command()
@_decides
@_answers
def reject(**given: Any) -> int:
    """Refuse pending calls. The model is told."""
    rejections = _decisions(given)
    return _give(**given, rejections=rejections)


@click.command()
@options.run
@options.output("Supply the result of an external or interrupted call.")
@options.review
@_answers
def answer(**given: Any) -> int:
    """Supply a call's output, or answer a review."""
    if not (given["tool_outputs"] or given["accept"] or given["human_input"] is not None):
        raise click.UsageError("Give --output, --accept or --reply.")
    return _give(**given)


@click.command()
@options.run
@click.argument("text", callback=parsed(options.text_or_stdin))
@click.option("--key", help="Make the command safe to repeat: one key gives one message.")
@click.option(
    "--agent", "target", metavar="AGENT", help="The run's agent. Needed if it has a check_input."
)
@options.common
def send(
    screen: Screen, store: str, run: str, text: str, key: str | None, target: str | None
) -> int:
    """Add a user message to a run.

    The model reads it with the run's next request. A TEXT of - is read from standard input.
    """
    runs = agent_in(store, target).runs if target else runs_in(store)
    return _report(screen, runs.send(runs.resolve(run), text, key=key))


@click.command()
@options.run
@options.common
def cancel(screen: Screen, store: str, run: str) -> int:
    """End an open run and its sub-agents.

    If a worker is driving the run, it saves the results in flight and then ends it.
    """
    runs = runs_in(store)
    result = runs.cancel(runs.resolve(run))
    if result.run.status in ACTIVE and not screen.as_json:
        screen.line((result.run.id, "bold"), " will end at its owner's next commit.")
        return 0
    return _report(screen, result)


COMMANDS = [approve, reject, answer, send, cancel]
