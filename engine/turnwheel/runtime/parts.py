"""What a drive is given: an agent's parts, its caller's inputs, and those who hear of it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from inspect import isawaitable, isroutine
from typing import Any, NamedTuple, Protocol

from attrs import Factory, define, field

from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import ConfigError, DefinitionMismatch
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.results import record_of
from turnwheel.kernel.state import Overrides, RunState
from turnwheel.records.model import Message, ModelClient, ModelRequest, ModelResponse, split_model
from turnwheel.records.runs import AgentEvent, RunRecord, RunResult
from turnwheel.runtime.io import IO, UserCall, resolve
from turnwheel.runtime.plugins import open_client

CHOSEN_PER_TURN = "(chosen per turn)"
ClientFactory = Callable[[RunRecord, str], Any]

OnEvent = Callable[[AgentEvent], object]
log = logging.getLogger("turnwheel")


@define(kw_only=True, eq=False, repr=False)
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

    @property
    def has_client(self) -> bool:
        return self.client is not None or self.make_client is not None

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

    async def checked_input(self, io: IO, state: RunState, message: Message, deps: Any) -> Message:
        """A user message as `check_input` lets it through."""
        if self.definition.check_input is None:
            return message
        from turnwheel.features.guards import check_input

        facts = Facts(self.definition, state, await self.deps_for(io, state, deps))
        return await resolve(
            io, check_input(state, facts, message, len(state.conversation.messages))
        )

    def check_owns(self, state: RunState, run_id: str | None = None) -> None:
        if state.origin.agent_id != self.definition.id:
            raise DefinitionMismatch(
                f"Run {run_id or state.id!r} belongs to agent {state.origin.agent_id!r}, "
                f"not {self.definition.id!r}."
            )


def check_client(client: Any) -> ModelClient:
    if not hasattr(client, "generate"):
        raise ConfigError("A client needs a method generate(request) that returns a ModelResponse.")
    return client  # type: ignore[no-any-return]


class Inputs(NamedTuple):
    """What the caller of a drive brings to it. `context` has the top-level keys to set."""

    overrides: Overrides | None = None
    answers: Sequence[Answers] = ()
    context: dict[str, Any] | None = None
    deps: Any = None
    ended: Collection[str] = ()  # These of a sub-agent's questions have expired at its root.
    inherited: dict[str, Any] | None = None  # These keys have changed in a sub-agent's parent.

    def __repr__(self) -> str:
        return "Inputs(...)"  # A traceback's locals must not show `deps`.


@define(eq=False, repr=False)
class Audience:
    """Shared by a run and its sub-agents. With `is_closing`, they start nothing more.

    With `feeds_watchers`, replies are streamed in case anyone watches, in any process.
    """

    io: IO
    on_event: OnEvent | None = None
    feeds_watchers: bool = False
    is_closing: bool = False

    @property
    def is_listening(self) -> bool:
        return self.on_event is not None or self.io.consumer is not None

    async def tell(self, event: AgentEvent, describe: Callable[[Exception], str]) -> None:
        if self.on_event:
            try:
                if isawaitable(reply := self.on_event(event)):
                    await self.io.execute(UserCall(_awaited, (reply,)))
            except Exception as error:
                log.warning("on_event raised on %s: %s", event.event_type, describe(error))
        if self.io.consumer and not self.io.consumer.has_left:
            await self.io.publish(event)


async def _awaited(reply: Awaitable[object]) -> None:
    await reply


class Span(Protocol):
    """One traced piece of work. A drive's `link` is stored, and given to the run's next drive."""

    link: str | None

    def record(self, outcome: RunResult[Any] | ModelResponse | Message, /) -> None: ...


class Tracer(Protocol):
    """Wraps each drive, model attempt and tool call."""

    def drive(self, run: RunState) -> AbstractContextManager[Span]: ...

    def model(self, run: RunState, request: ModelRequest) -> AbstractContextManager[Span]: ...

    def tool(self, run: RunState, context: RuntimeContext) -> AbstractContextManager[Span]: ...


class _Untraced:
    link: str | None = None

    def __enter__(self) -> _Untraced:
        return self

    def __exit__(self, *error: object) -> None: ...

    def record(self, outcome: object) -> None: ...


UNTRACED = _Untraced()
