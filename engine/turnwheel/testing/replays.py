"""Exported runs as regression tests."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from attrs import field, frozen

from turnwheel.api.agent import Agent, create_agent
from turnwheel.definition.agent import AgentDefinition
from turnwheel.history.replay import Replayer, check_all_ran


@frozen(eq=False)
class ReplaySuite:
    """In a test module, under a name that starts with `test`, it is a test for each export.

    `folder` is relative to that module. Each of `live_tools` must run in at least one export.
    """

    agent: Agent[Any] | AgentDefinition[Any]
    folder: str | Path
    live_tools: Collection[str] = field(default=(), kw_only=True)
    ignore: Collection[str] = field(default=(), kw_only=True)
    deps: Any = field(default=None, kw_only=True, repr=False)

    def check(self, file: Path) -> set[str]:
        """Replay one export, and fail with each divergence. Return the live tools that ran."""
        __tracebackhide__ = True
        given = self.agent
        parts = (given if isinstance(given, Agent) else create_agent(given, store="memory:"))._parts
        replayer = Replayer(parts, self.live_tools, self.ignore, self.deps)
        report = replayer.file(file).report()
        if report.divergences:
            raise AssertionError("\n\n".join(map(str, report.divergences)))
        if not report.checked:
            left_out = "".join(f" Not checked: {each}." for each in report.unchecked)
            raise AssertionError(f"{file} holds no decision to check.{left_out}")
        return replayer.ran


def assert_replays(
    definition: Agent[Any] | AgentDefinition[Any],
    file: str | Path,
    *,
    live_tools: Collection[str] = (),
    ignore: Collection[str] = (),
    deps: Any = None,
) -> None:
    """Fail, with each divergence, unless the definition or agent does what the export shows."""
    __tracebackhide__ = True
    suite = ReplaySuite(definition, ".", live_tools=live_tools, ignore=ignore, deps=deps)
    check_all_ran(live_tools, suite.check(Path(file)))
