"""Commands that keep running: a worker, a chat server, and a watch on one run."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import click

from turnwheel import ConfigError, Runs, RunStatus, Transition
from turnwheel.cli import options, views
from turnwheel.cli.options import EXIT_CODES, agent_in, runs_in
from turnwheel.cli.screen import Screen
from turnwheel.records.runs import FINISHED

_PAUSE_POLL_SECONDS = 0.2


@click.command()
@click.argument("targets", metavar="AGENT...", nargs=-1, required=True)
@options.label("Only runs with this label. Repeatable.")
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="Drive this many runs of each agent at once.",
)
@click.option(
    "--grace-seconds",
    type=click.FloatRange(0),
    default=25,
    show_default=True,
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


@click.command()
@options.agent
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 picks a free one.",
)
@options.store
def serve(store: str, target: str, port: int) -> None:
    """Serve a chat backend on 127.0.0.1, for development. Needs the `web` extra.

    Every request counts as one caller, who sees every tool and may approve every call.
    """
    try:
        from turnwheel.web import app
    except ImportError as error:
        advice = "Serving needs the 'web' extra: pip install 'turnwheel[web]'"
        raise ConfigError(f"{advice} ({error})") from error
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
    log = _RunLog(screen, runs, runs.resolve(run))
    last = FINISHED if through_pauses else {*FINISHED, RunStatus.PAUSED}
    while (latest := log.until_at_rest()).status not in last:
        time.sleep(_PAUSE_POLL_SECONDS)
    if not screen.as_json:
        views.standing(screen, runs.get(log.run_id, latest.seq))
    return EXIT_CODES.get(latest.status, 0)


class _RunLog:
    """Prints each transition once, with the deltas and progress that came between them."""

    def __init__(self, screen: Screen, runs: Runs, run_id: str) -> None:
        self.screen, self.runs, self.run_id = screen, runs, run_id
        self._unprinted: deque[Transition] = deque()
        self._latest: Transition | None = None
        self._position: int | None = None
        self._is_in_text = False

    def until_at_rest(self) -> Transition:
        screen = self.screen
        for event in self.runs.watch(self.run_id, self._position):
            if event.position is not None:
                self._position = event.position
                self._print_through(event.seq)
            elif event.event_type == "model.text.delta" and not screen.as_json:
                screen.fragment(("" if self._is_in_text else "  ") + event.details["text"])
                self._is_in_text = True
            elif event.event_type == "tool.progress" and not screen.as_json:
                screen.block(event.details["text"], "dim")
        self._print_through(float("inf"))
        assert self._latest
        return self._latest

    def _print_through(self, seq: float) -> None:
        if self._is_in_text:
            self.screen.fragment("\n", indent=0)
            self._is_in_text = False
        unprinted = self._unprinted
        known = unprinted[-1] if unprinted else self._latest
        if known is None or known.seq < seq:
            unprinted += self.runs.history(self.run_id, known.seq + 1 if known else 0)
        while unprinted and unprinted[0].seq <= seq:
            self._latest = each = unprinted.popleft()
            self.screen.json(each, None) if self.screen.as_json else views.moved(self.screen, each)


COMMANDS = [worker, serve, watch]
