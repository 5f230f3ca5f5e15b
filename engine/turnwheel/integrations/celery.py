"""Drives runs on the workers of a Celery app.

A message only says which run to look at. The store holds the run and picks its one owner, so a
message may be lost, late or repeated.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from turnwheel import Agent, AgentError, ConfigError, RunNotFound, RunSummary
from turnwheel.records.secrets import describe

if TYPE_CHECKING:
    from celery import Celery

__all__ = ["enqueue", "register_agents"]

log = logging.getLogger("turnwheel")
_DRIVE, _SWEEP = "turnwheel.drive.{}", "turnwheel.sweep.{}"


def register_agents(app: Celery, *agents: Agent[Any], sweep_seconds: float = 30) -> None:
    """Have `app`'s workers drive every run of `agents` that is submitted, answered or abandoned.

    Each agent gets the tasks `turnwheel.drive.ID` and `turnwheel.sweep.ID`. Celery's beat sends
    the second every `sweep_seconds`, and it has the workers go through the runs that are due.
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
    _send(app, run.agent_id, f"Run {run.id!r} is saved, and waits", run.id)


def _send(app: Celery, agent_id: str, what_waits: str, *arguments: str | None) -> None:
    try:
        app.send_task(_DRIVE.format(agent_id), arguments, ignore_result=True, retry=False)
    except Exception as error:
        log.warning("%s for the next sweep: %s", what_waits, describe(error))


def _register(app: Celery, agent: Agent[Any], sweep_seconds: float) -> None:
    agent_id = agent.definition.id

    def drive(run_id: str | None = None, cursor: str | None = None) -> None:
        """Drive one run: the one named, or else the next that is due after `cursor`."""
        if run_id is None:
            if not (due := agent.runs.list(agent_id=agent_id, due=True, limit=1, cursor=cursor)):
                return
            run_id = due[0].id
            if due.cursor:  # This goes first, so that another worker takes the next run meanwhile.
                _send(app, agent_id, "Other due runs wait", None, due.cursor)
        try:
            agent.recover(run_id)
        except RunNotFound:
            pass  # It was deleted while it was queued.
        except Exception as error:  # Celery logs what a task raises, and this may hold a password.
            raise AgentError(f"Run {run_id!r} could not be driven: {describe(error)}") from None

    def sweep() -> None:
        """Send one message, however long the backlog, since a queued run looks like a lost one."""
        if agent.runs.list(agent_id=agent_id, due=True, limit=1):
            _send(app, agent_id, "Due runs wait")

    for name, task in ((_DRIVE, drive), (_SWEEP, sweep)):
        app.task(task, name=name.format(agent_id), shared=False, ignore_result=True)
    name = _SWEEP.format(agent_id)
    app.add_periodic_task(sweep_seconds, app.signature(name), name=name)
    agent.runs.on_due.append(partial(enqueue, app))
