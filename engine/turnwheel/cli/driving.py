"""Commands that move runs on: by driving them, by answering them, or as a worker or a server."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from typing import Any

import click

from turnwheel import RunStatus, ToolDecision
from turnwheel.cli import live, options, views
from turnwheel.cli.options import EXIT_CODES, agent_in, parsed, runs_in, with_budget
from turnwheel.cli.screen import Screen
from turnwheel.records.runs import ACTIVE, FINISHED

_replacing = click.option(
    "--replacing",
    type=int,
    metavar="INDEX",
    help="Put it in place of the user's message that has this number in `show --messages`.",
)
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
@_replacing
@options.overrides
@options.common
def follow_up(screen: Screen, store: str, target: str, run: str, input: str, **given: Any) -> int:
    """Give a finished run its next user turn."""
    agent = agent_in(store, target)
    return live.drive(screen, agent, input, run=agent.runs.resolve(run), **with_budget(given))


@click.command()
@options.agent
@options.run
@options.overrides
@options.common
def regenerate(screen: Screen, store: str, target: str, run: str, **given: Any) -> int:
    """Ask again for the latest answer. Calls that had an effect are kept."""
    agent = agent_in(store, target)
    return live.narrate(
        screen, agent, partial(agent.regenerate, agent.runs.resolve(run), **with_budget(given))
    )


@click.command()
@options.agent
@click.argument("run", required=False)
@options.labels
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
    rows = map(views.run_row, driven)
    screen.json(driven) if screen.as_json else screen.table(views.RUN_COLUMNS, rows)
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
    agent = agent_in(store, target)
    return live.narrate(
        screen, agent, partial(agent.fork, agent.runs.resolve(run), **with_budget(given))
    )


DRIVING = [run, continue_, follow_up, regenerate, recover, fork]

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
    screen.show(runs.answer(runs.resolve(run), **answers), views.standing)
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
@_replacing
@click.option(
    "--agent", "target", metavar="AGENT", help="The run's agent. Needed if it has a check_input."
)
@options.common
def send(screen: Screen, store: str, run: str, text: str, target: str | None, **given: Any) -> None:
    """Add a user message to a run.

    The model reads it with the run's next request. A TEXT of - is read from standard input.
    """
    runs = agent_in(store, target).runs if target else runs_in(store)
    screen.show(runs.send(runs.resolve(run), text, **given), views.standing)


@click.command()
@options.run
@options.common
def cancel(screen: Screen, store: str, run: str) -> None:
    """End an open run and its sub-agents.

    If a worker is driving the run, it saves the results in flight and then ends it.
    """
    runs = runs_in(store)
    result = runs.cancel(runs.resolve(run))
    if result.run.status in ACTIVE and not screen.as_json:
        screen.line((result.run.id, "bold"), " will end at its owner's next commit.")
    else:
        screen.show(result, views.standing)


ANSWERING = [approve, reject, answer, send, cancel]

_PAUSE_POLL_SECONDS = 0.2


@click.command(context_settings={"show_default": True})
@click.argument("targets", metavar="AGENT...", nargs=-1, required=True)
@options.labels
@click.option("--concurrency", type=click.IntRange(1), default=10, help="Runs at once, per agent.")
@click.option("--retry-failed", is_flag=True, help="Come back to failed runs, with a growing wait.")
@click.option(
    "--grace-seconds",
    type=click.FloatRange(0),
    default=25,
    help="How long what is in flight may take after SIGTERM or Ctrl-C.",
)
@options.store
def worker(store: str, targets: tuple[str, ...], **given: Any) -> None:
    """Drive the agents' due runs until stopped.

    On SIGTERM or Ctrl-C it starts nothing more, and lets what is in flight finish.
    """
    from turnwheel.services.workers import until_signalled

    agents = [agent_in(store, target, create=True) for target in targets]
    Screen().notes.line(f"Working for {', '.join(agent.definition.id for agent in agents)}.")
    until_signalled(*(agent.awork(**given) for agent in agents))


@click.command(context_settings={"show_default": True})
@options.agent
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@options.store
def serve(store: str, target: str, port: int) -> None:
    """Serve a chat backend on 127.0.0.1, for development. Needs the `web` extra.

    Every request counts as one caller, who sees every tool and may approve every call.
    """
    with options.needing("web"):
        from turnwheel.web import app
    app.serve(agent_in(store, target, create=True), port)


@click.command()
@options.run
@click.option("--through-pauses", is_flag=True, help="Keep watching until the run ends.")
@options.common
def watch(screen: Screen, store: str, run: str, through_pauses: bool) -> int:
    """Print a run's transitions live, until it pauses or ends.

    On PostgreSQL and Redis, replies are shown as they are written, and so is the progress of tools.
    With --json, only the transitions are printed, one on each line.
    """
    runs = runs_in(store)
    run_id, last = runs.resolve(run), FINISHED if through_pauses else {*FINISHED, RunStatus.PAUSED}
    unprinted, position = deque(runs.history(run_id)), None
    latest = unprinted[-1]

    def print_through(seq: float) -> None:
        nonlocal latest
        if latest.seq < seq and (more := runs.history(run_id, latest.seq + 1)):
            unprinted.extend(more)
            latest = more[-1]
        while unprinted and unprinted[0].seq <= seq:
            each = unprinted.popleft()
            screen.json(each, None) if screen.as_json else views.moved(screen, each)

    while True:
        for event in runs.watch(run_id, position):
            if event.position is not None:
                position = event.position
                print_through(event.seq)
            elif event.event_type == "model.text.delta" and not screen.as_json:
                screen.stream(event.details["text"])
            elif event.event_type == "tool.progress" and not screen.as_json:
                screen.block(event.details["text"], "dim")
        print_through(float("inf"))
        if latest.status in last:
            break
        time.sleep(_PAUSE_POLL_SECONDS)
    if not screen.as_json:
        views.standing(screen, runs.get(run_id, latest.seq))
    return EXIT_CODES.get(latest.status, 0)


SERVING = [worker, serve, watch]
