"""Replays a run against the agent's code as it is on disk now."""

from __future__ import annotations

import re
import subprocess
import sys
from typing import Any

import msgspec
from attrs import frozen

from turnwheel import Agent, ConfigError, Divergence

SECONDS_ALLOWED = 300
_REPORT = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)


@frozen
class Findings:
    """The parts of a `ReplayReport` that the page shows."""

    divergences: list[Divergence]
    checked: int
    unchecked: list[str]


def replay(agent: Agent[Any], run_id: str, target: str | None) -> Findings:
    """Python cannot safely import a program twice, so a new process loads `target`."""
    if target is None:
        report = agent.replay(run_id)
        return Findings(report.divergences, report.checked, report.unchecked)
    command = [sys.executable, "-m", "turnwheel", "replay", "--json", "--", target, "-"]
    export = agent.runs.export(run_id).encode()
    try:
        done = subprocess.run(command, input=export, capture_output=True, timeout=SECONDS_ALLOWED)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"The replay did not end within {SECONDS_ALLOWED} seconds.") from None
    # The agent's own code may have printed something before the report.
    reports = _REPORT.findall("\n".join(done.stdout.decode(errors="replace").splitlines()))
    if not reports or done.returncode == 1:
        raise ConfigError(f"The run was not replayed. {done.stderr.decode(errors='replace')}")
    return msgspec.json.decode(reports[-1], type=Findings)
