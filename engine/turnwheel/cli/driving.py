"""Commands that run an agent's code."""

from __future__ import annotations

from typing import Any

import click

from turnwheel.cli import live, options, views
from turnwheel.cli.options import EXIT_CODES, agent_in, parsed, with_budget
from turnwheel.cli.screen import Screen

_input = click.argument("input", callback=parsed(options.text_or_stdin))


@click.command()
@options.agent
@_input
@options.run_id
@options.label("Give the run a label. Repeatable.")
@click.option(
    "--context",
    metavar="JSON",
    callback=parsed(options.json_value),
    help="The run's context, which tools and gates can read.",
)
@click.option("--submit", is_flag=True, help="Only save the run, for `recover` to start.")
@options.overrides
@options.common
def run(screen: Screen, store: str, target: str, input: str, submit: bool, **given: Any) -> int:
    """Start a run, and drive it until it pauses or ends.

    An INPUT of - is read from standard input. On a terminal, the reply streams and approvals are
    asked inline. In a pipe, only the final output goes to standard output.
    """
    agent = agent_in(store, target, create=True)
    if not submit:
        return live.drive(screen, agent, input, **with_budget(given))
    result = agent.submit(input, **with_budget(given))
    screen.json(result) if screen.as_json else screen.line(result.run.id)
    return 0


@click.command("continue")
@options.agent
@options.run
@click.option("--approve", "approvals", multiple=True, metavar="CALL", help="Approve this call.")
@click.option("--reject", "rejections", multiple=True, metavar="CALL", help="Reject this call.")
@options.output("Supply the result of an external or interrupted call.")
@options.review
@options.pause
@options.overrides
@options.common
def continue_(screen: Screen, store: str, target: str, run: str, **given: Any) -> int:
    """Answer a pause, retry a failed run or take over an abandoned one.

    On a terminal, whatever is left unanswered is asked inline. A run that met a limit goes on
    once --max-steps or a budget is raised.
    """
    agent = agent_in(store, target)
    return live.drive(screen, agent, run=agent.runs.resolve(run), **with_budget(given))


@click.command("follow-up")
@options.agent
@options.run
@_input
@click.option("--key", help="Make the command safe to repeat: one key gives one turn.")
@options.overrides
@options.common
def follow_up(screen: Screen, store: str, target: str, run: str, input: str, **given: Any) -> int:
    """Give a finished run its next user turn."""
    agent = agent_in(store, target)
    return live.drive(screen, agent, input, run=agent.runs.resolve(run), **with_budget(given))


@click.command()
@options.agent
@click.argument("run", required=False)
@options.label("Only runs with this label. Repeatable.")
@click.option("--concurrency", type=click.IntRange(1), default=1, help="Drive this many at once.")
@click.option("--limit", type=click.IntRange(1), help="Stop after this many runs.")
@click.option("--retry-failed", is_flag=True, help="Also retry runs that a model or hook failed.")
@options.common
def recover(screen: Screen, store: str, target: str, run: str | None, **given: Any) -> int:
    """Drive the runs that have work to do and no live owner.

    These are submitted, answered and abandoned runs: all of the agent's, or only RUN. The exit
    code is 4 if any of them failed, else 3 if any paused.
    """
    agent = agent_in(store, target)
    run_id = None if run is None else agent.runs.resolve(run)
    screen.busy("recovering")
    try:
        driven = agent.recover(run_id, **given)
    finally:
        screen.busy(None)
    screen.json(driven) if screen.as_json else views.summaries(screen, driven)
    if not driven:
        screen.notes.line("No run was driven.")
    return max((EXIT_CODES.get(each.status, 0) for each in driven), default=0)


@click.command()
@options.agent
@options.run
@click.option("--at", "seq", type=int, metavar="SEQ", help="The snapshot. Default: the latest.")
@options.output("Replace or supply the result of a call.")
@click.option("--message", help="Add a user message.")
@options.live("Let this tool run for real without asking. Repeatable.")
@options.run_id
@options.overrides
@options.common
def fork(screen: Screen, store: str, target: str, run: str, **given: Any) -> int:
    """Start a new run from any snapshot of another.

    The original is untouched. The fork asks before every tool that is not read-only, unless
    --live names it.
    """
    agent, narrator = agent_in(store, target), live.Narrator(screen)
    origin, on_event = agent.runs.resolve(run), narrator if screen.is_live else None
    result = narrator.saved(lambda: agent.fork(origin, on_event=on_event, **with_budget(given)))
    return live.conclude(narrator, agent, result)


COMMANDS = [run, continue_, follow_up, recover, fork]
