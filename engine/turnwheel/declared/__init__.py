"""Agents named by a string: `MODULE:NAME`, or the path of an agent file in TOML."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from attrs import evolve

from turnwheel.api.agent import Agent, create_agent
from turnwheel.api.runs import Runs
from turnwheel.declared.files import read_definition
from turnwheel.declared.imports import import_from, import_named
from turnwheel.definition.agent import AgentDefinition
from turnwheel.errors import ConfigError
from turnwheel.records.store import Store
from turnwheel.runtime.plugins import open_store

__all__ = ["load_agent", "load_definition"]


def load_definition(target: str | Path) -> AgentDefinition[Any]:
    """The definition that `target` names. Its MCP servers stay open until Python exits."""
    found = _find(str(target), ExitStack())
    return found.definition if isinstance(found, Agent) else found


def load_agent(
    target: str | Path, *, store: str | Store | None = None, create: bool = True
) -> Agent[Any]:
    """The agent that `target` names, bound to `store`. Closing it closes its file's MCP servers.

    An `Agent` keeps its client and deps, and its own store unless `store` is given. With
    `create=False` the store must exist. The current folder joins the import path.
    """
    with ExitStack() as opened:
        found = _find(str(target), opened)
        if isinstance(found, Agent) and store is None:
            store = found.runs.store
        bound = open_store(store, create=create)
        base = found if isinstance(found, Agent) else create_agent(found, store=bound)
        parts = evolve(base._parts, opened={})
        runs = Runs(evolve(base.runs.host, store=bound), parts)
        runs.on_due += base.runs.on_due if bound is base.runs.store else []
        agent = Agent[Any](parts, runs, owns_store=bound is not store)
        agent._loaded_with = opened.pop_all()
        return agent


def _find(target: str, opened: ExitStack) -> Agent[Any] | AgentDefinition[Any]:
    import_from(Path.cwd())
    if target.lower().endswith(".toml"):
        return read_definition(Path(target), opened)
    found = import_named(target, None, "an agent as MODULE:NAME or FILE.toml")
    if not isinstance(found, Agent | AgentDefinition):
        raise ConfigError(
            f"{target} is a {type(found).__name__}, not an AgentDefinition or an Agent."
        )
    return found
