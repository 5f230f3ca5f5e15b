"""An exported run as a regression test."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from turnwheel.api.agent import create_agent
from turnwheel.definition.agent import AgentDefinition


def assert_replays(
    definition: AgentDefinition[Any],
    file: str | Path,
    *,
    live_tools: Collection[str] = (),
    deps: Any = None,
) -> None:
    """Fail, with the first divergence, unless `definition` still does what the export shows."""
    __tracebackhide__ = True
    agent = create_agent(definition, store="memory:")
    run = agent.runs.load(Path(file).read_bytes())
    if divergence := agent.replay(run, live_tools=live_tools, deps=deps).divergence:
        raise AssertionError(str(divergence))
