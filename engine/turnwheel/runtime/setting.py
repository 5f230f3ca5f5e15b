"""What an agent brings to each of its drives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from inspect import isroutine
from typing import Any

from attrs import Factory, define, field

from turnwheel.core.changes import Created
from turnwheel.core.snapshots import fold
from turnwheel.core.state import Overrides, RunState
from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.delegates import Delegate
from turnwheel.errors import ConfigError, DefinitionMismatch
from turnwheel.records.model import Message, ModelClient
from turnwheel.records.storage import Store
from turnwheel.runtime.io import BLOCKING, IO, finish
from turnwheel.runtime.journal import Clock, Journal
from turnwheel.runtime.observers import Tracer
from turnwheel.runtime.plugins import open_client

CHOSEN_PER_TURN = "(chosen per turn)"


@define(kw_only=True)
class Setting:
    """A definition with its store, clients, deps, clock and id source."""

    definition: AgentDefinition[Any]
    store: Store
    client: ModelClient | None
    deps: Any = field(repr=False)
    lease_seconds: float
    clock: Clock
    new_id: Callable[[], str]
    tracer: Tracer | None
    opened: dict[str, ModelClient] = Factory(dict)

    async def client_for(self, io: IO, model: str) -> ModelClient:
        if self.client is not None:
            return self.client
        if model not in self.opened:
            self.opened.setdefault(model, await io.offload(open_client, model))
        return self.opened[model]

    def model_for(self, overrides: Overrides) -> str:
        model = overrides.model or self.definition.model
        return model if isinstance(model, str) else CHOSEN_PER_TURN

    def journal(self, state: RunState) -> Journal:
        if state.seq >= 0:
            check_agent(self.definition, state, state.id)
        return Journal(self.store, state, self.clock, self.lease_seconds)

    def create(self, run_id: str, message: Message, overrides: Overrides, **fields: Any) -> Journal:
        """A new run, not yet saved."""
        journal = self.journal(RunState(run_id))
        model, max_steps = (
            self.model_for(overrides),
            overrides.max_steps or self.definition.max_steps,
        )
        nonce = self.new_id()
        journal.record(
            Created(
                self.definition.id, nonce, model, max_steps, message, overrides=overrides, **fields
            )
        )
        return journal

    @property
    def makes_deps(self) -> bool:
        """Whether `deps` is a function. Other callables, such as a session maker, are deps."""
        return isroutine(self.deps) or isinstance(self.deps, partial)

    def offline_deps(self, run_id: str, read: Callable[[str], Sequence[bytes]], other: Any) -> Any:
        """The agent's deps for a replay, or `other` if it has none for this run."""
        if self.deps is None:
            return other
        state = fold(run_id, read(run_id))
        if state.own_deps and not self.makes_deps:
            return other
        return finish(self.deps_for(BLOCKING, state, None))

    async def deps_for(self, io: IO, state: RunState, given: Any) -> Any:
        if given is not None:
            return given
        if self.makes_deps:
            return await io.execute(self.deps, (state.record(),), False, None)
        if state.own_deps:
            raise ConfigError(
                f"Run {state.id!r} was given its own deps, which are never stored. Pass deps= "
                "again, or give create_agent a function that makes them from the RunRecord."
            )
        return self.deps


def check_agent(definition: AgentDefinition[Any], state: RunState, run_id: str) -> None:
    if state.agent_id != definition.id:
        raise DefinitionMismatch(
            f"Run {run_id!r} belongs to agent {state.agent_id!r}, not {definition.id!r}."
        )


def check_live_tools(definition: AgentDefinition[Any], names: Collection[str]) -> tuple[str, ...]:
    """`live_tools`, once each is known to be a tool of the agent or of a sub-agent."""
    if isinstance(names, str):
        raise ConfigError(f"live_tools must be a list, as in live_tools=[{names!r}].")
    known: set[str] = set()
    definitions = [definition]
    for each in definitions:
        if each.toolbox is None:  # chosen per turn, so any name may come up
            return tuple(names)
        known.update(each.toolbox)
        executors = (tool.execute for tool in each.toolbox.values())
        definitions += [e.setting.definition for e in executors if isinstance(e, Delegate)]
    if unknown := set(names) - known:
        raise ConfigError(
            f"live_tools names {min(unknown)!r}. The tools: {', '.join(sorted(known))}."
        )
    return tuple(names)
