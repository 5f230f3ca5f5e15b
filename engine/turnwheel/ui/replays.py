"""Replays a run against the agent's code as it is on disk now."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from turnwheel import Agent, ConfigError, Divergence

SECONDS_ALLOWED = 300
_REPORT = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)


def divergences(agent: Agent[Any], run_id: str, target: str | None) -> Sequence[Divergence]:
    """Python cannot safely import a program twice, so a new process loads `target`."""
    if target is None:
        found = agent.replay(run_id).divergence
        return [found] if found else []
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
    found = json.loads(reports[-1])["divergence"]
    return [Divergence(**found)] if found else []
