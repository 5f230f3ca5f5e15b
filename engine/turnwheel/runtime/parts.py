"""What an agent brings to each of its drives, wherever its runs are kept."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from inspect import isroutine
from typing import Any

from attrs import Factory, define, evolve, field

from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.tools import Delegate
from turnwheel.errors import ConfigError, DefinitionMismatch
from turnwheel.features.guards import check_input
from turnwheel.kernel.changes import Created
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.results import record_of
from turnwheel.kernel.state import Overrides, RunState
from turnwheel.records.model import Message, ModelClient, split_model
from turnwheel.records.runs import RunRecord
from turnwheel.runtime.host import Host
from turnwheel.runtime.io import IO, resolve
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.observers import Tracer
from turnwheel.runtime.plugins import open_client
from turnwheel.runtime.user_code import UserCall

CHOSEN_PER_TURN = "(chosen per turn)"
ClientFactory = Callable[[RunRecord, str], Any]


@define(kw_only=True)
class AgentParts:
    """A definition with its clients, deps and tracer. `opened` holds the clients of plugins."""

    definition: AgentDefinition[Any]
    client: ModelClient | None = None
    make_client: ClientFactory | None = None
    deps: Any = field(default=None, repr=False)
    tracer: Tracer | None = None
    opened: dict[str, ModelClient] = Factory(dict)

    def model_for(self, overrides: Overrides) -> str:
        model = overrides.model or self.definition.model
        return model if isinstance(model, str) else CHOSEN_PER_TURN

    async def client_for(self, io: IO, state: RunState, model: str) -> ModelClient:
        if self.make_client:
            return check_client(
                await io.execute(UserCall(self.make_client, (record_of(state), model)))
            )
        if self.client is not None and not self._is_foreign(state, model):
            return self.client
        if model not in self.opened:
            self.opened.setdefault(model, await io.offload(open_client, model))
        return self.opened[model]

    def _is_foreign(self, state: RunState, model: str) -> bool:
        """Whether `model` is of another plugin than the usual one, and out of `client`'s reach."""
        own = self.definition.model
        usual = own if isinstance(own, str) else state.driving.model
        is_chosen_by_plugin = callable(own) and ":" in model
        if split_model(model)[0] == split_model(usual)[0] and not is_chosen_by_plugin:
            return False
        serves = getattr(self.client, "serves", None)
        return serves is not None and not serves(model)

    @property
    def makes_deps(self) -> bool:
        """Whether `deps` is a function. Other callables, such as a session maker, are deps."""
        return isroutine(self.deps) or isinstance(self.deps, partial)

    async def deps_for(self, io: IO, state: RunState, given: Any) -> Any:
        if given is not None:
            return given
        if self.makes_deps:
            return await io.execute(UserCall(self.deps, (record_of(state),)))
        if state.driving.has_own_deps:
            raise ConfigError(
                f"Run {state.id!r} was given its own deps, which are never stored. Pass deps= "
                "again, or give create_agent a function that makes them from the RunRecord."
            )
        return self.deps

    async def checked_input(
        self, io: IO, state: RunState, message: Message, deps: Any, position: int | None = None
    ) -> Message:
        """A user message as `check_input` lets it through. It will stand at `position`, or last."""
        if self.definition.check_input is None:
            return message
        facts = Facts(self.definition, await self.deps_for(io, state, deps))
        position = len(state.conversation.messages) if position is None else position
        return await resolve(io, check_input(state, facts, message, position))

    async def create(
        self,
        io: IO,
        host: Host,
        run_id: str,
        message: Message,
        overrides: Overrides,
        deps: Any,
        **fields: Any,
    ) -> Journal:
        """A new run, not yet saved. `fields` are those of `Created`."""
        definition, journal = self.definition, Journal(host, RunState(run_id))
        created = Created(
            definition.id,
            host.new_id(),
            self.model_for(overrides),
            overrides.max_steps or definition.max_steps,
            message,
            overrides=overrides,
            checks_input=definition.check_input is not None,
            **fields,
        )
        journal.record(
            await self._checked(io, run_id, created, deps) if created.checks_input else created
        )
        return journal

    async def _checked(self, io: IO, run_id: str, created: Created, deps: Any) -> Created:
        """The hook is shown the run as it would be, which is never saved."""
        draft = RunState(run_id)
        created.advance(draft)
        messages, deps = draft.conversation.messages, await self.deps_for(io, draft, deps)
        for position, message in enumerate(messages):
            if message.role == "user":
                checked = await self.checked_input(io, draft, message, deps, position)
                messages[position] = evolve(checked, hidden=message.hidden)
        *history, message = messages
        input = created.input if message == created.message else ()
        return evolve(created, message=message, history=tuple(history), input=input)

    def check_owns(self, state: RunState, run_id: str | None = None) -> None:
        if state.origin.agent_id != self.definition.id:
            raise DefinitionMismatch(
                f"Run {run_id or state.id!r} belongs to agent {state.origin.agent_id!r}, "
                f"not {self.definition.id!r}."
            )


@define
class SubAgent(Delegate):
    """The `execute` of the tool that `Agent.as_tool` makes."""

    parts: AgentParts


def check_client(client: Any) -> ModelClient:
    if not hasattr(client, "generate"):
        raise ConfigError("A client needs a method generate(request) that returns a ModelResponse.")
    return client  # type: ignore[no-any-return]


def check_live_tools(definition: AgentDefinition[Any], names: Collection[str]) -> tuple[str, ...]:
    """`live_tools`, once each is known to be a tool of the agent or of a sub-agent."""
    if isinstance(names, str):
        raise ConfigError(f"live_tools must be a list, as in live_tools=[{names!r}].")
    known: set[str] = set()
    definitions = [definition]
    for each in definitions:
        if each.toolbox is None:  # The tools are chosen per turn, so any name may come up.
            return tuple(names)
        known.update(each.toolbox)
        executors = (tool.execute for tool in each.toolbox.values())
        definitions += [e.parts.definition for e in executors if isinstance(e, SubAgent)]
    if unknown := set(names) - known:
        raise ConfigError(
            f"live_tools names {min(unknown)!r}. The tools: {', '.join(sorted(known))}."
        )
    return tuple(names)
