"""Drives runs on the workers of a Celery app.

A message only says which run to look at. The store holds the run and picks its one owner, so a
message may be lost, late or repeated.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from turnwheel import Agent, ConfigError, RunNotFound, RunSummary
from turnwheel.records.secrets import describe

if TYPE_CHECKING:
    from celery import Celery

__all__ = ["enqueue", "register_agents"]

log = logging.getLogger("turnwheel")
_DRIVE, _SWEEP = "turnwheel.drive.{}", "turnwheel.sweep.{}"


def register_agents(app: Celery, *agents: Agent[Any], sweep_seconds: float = 30) -> None:
    """Have `app`'s workers drive every run of `agents` that is submitted, answered or abandoned.

    Each agent gets the tasks `turnwheel.drive.ID` and `turnwheel.sweep.ID`. Celery's beat sends
    the second every `sweep_seconds`, and it queues the runs that have work and no live owner.
    """
    ids = [agent.definition.id for agent in agents if isinstance(agent, Agent)]
    if not ids or len(set(ids)) < len(agents):
        raise ConfigError("register_agents takes agents from create_agent, each with its own id.")
    if not sweep_seconds > 0:
        raise ConfigError(f"sweep_seconds must be above 0, not {sweep_seconds}.")
    for agent in agents:
        _register(app, agent, sweep_seconds)


def enqueue(app: Celery, run: RunSummary) -> None:
    """Ask a worker to drive `run`. A broker's failure is only logged: the sweep finds the run."""
    try:
        _send(app, run)
    except Exception as error:
        log.warning("Run %r is saved, and waits for the next sweep: %s", run.id, describe(error))


def _send(app: Celery, run: RunSummary) -> None:
    app.send_task(_DRIVE.format(run.agent_id), (run.id,), ignore_result=True, retry=False)


def _register(app: Celery, agent: Agent[Any], sweep_seconds: float) -> None:
    agent_id = agent.definition.id

    def drive(run_id: str) -> None:
        with suppress(RunNotFound):  # deleted while it was queued
            agent.recover(run_id)

    def sweep() -> None:
        for run in agent.runs.scan(agent_id=agent_id, due=True):
            _send(app, run)

    for name, task in ((_DRIVE, drive), (_SWEEP, sweep)):
        app.task(task, name=name.format(agent_id), shared=False, ignore_result=True)
    name = _SWEEP.format(agent_id)
    app.add_periodic_task(sweep_seconds, app.signature(name), name=name)
    agent.runs.on_due.append(partial(enqueue, app))
