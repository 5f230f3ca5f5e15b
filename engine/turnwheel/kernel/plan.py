"""What the core knows during a drive besides the run, and what it asks a driver to do."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from attrs import Factory, define, evolve, field

from turnwheel.definition.agent import AgentDefinition, Toolbox
from turnwheel.definition.contexts import History, RuntimeContext, RunView
from turnwheel.definition.tools import Tool
from turnwheel.kernel.changes import Change
from turnwheel.kernel.state import OpenCall, PointInRun, RunState
from turnwheel.records.model import ToolCall
from turnwheel.records.runs import Budget, HumanReviewRequest
from turnwheel.records.secrets import describe, secrets_in
from turnwheel.records.values import to_json, to_text

T = TypeVar("T")


@define
class CallHook:
    """Call a gate, a hook or a validator now. It changes nothing, so no commit comes first."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


@define
class AskModel:
    """Make one attempt at the request that is on record."""


@define
class RunTool:
    """Dispatch a call, after `delay` seconds."""

    call_id: str
    tool: Tool
    delay: float = 0.0


@define
class RunSubAgent:
    """Start or resume the child run behind a call."""

    call_id: str
    tool: Tool


@define
class Reconcile:
    """Ask a tool's `reconcile` function what became of a call."""

    call_id: str
    tool: Tool


CallEffect: TypeAlias = RunTool | RunSubAgent | Reconcile


class Decision(NamedTuple):
    """A change to save, and an effect to perform once it is saved."""

    change: Change | None
    effect: AskModel | CallEffect | None = None


# A decision in the making. It yields each hook that it needs, and is sent what the hook returned
# or thrown what the hook raised.
Deciding: TypeAlias = Generator[CallHook, Any, T]


@define
class Facts:
    """Today's definition, with the drive's `deps`.

    The driver sets `is_family_over_budget` when this run, the sub-agents in flight and the runs
    above have together spent a budget that they share.
    """

    definition: AgentDefinition[Any]
    deps: Any = field(default=None, repr=False)
    client_secrets: set[str] = field(default=Factory(set), repr=False)
    chosen_tools: Toolbox | None = None
    is_family_over_budget: bool = False

    def secrets(self) -> Iterable[str]:
        return [*self.client_secrets, *secrets_in(self.deps)]

    def describe(self, error: BaseException) -> str:
        return describe(error, self.secrets())

    def budget(self, state: RunState) -> Budget | None:
        own, override = self.definition.budget, state.driving.overrides.budget
        return own | override if own else override

    def view(self, state: RunState, point: PointInRun | None = None) -> RunView:
        """The run as hooks see it: now, or at an earlier `point`."""
        conversation = state.conversation
        point = point or PointInRun(
            len(conversation.messages), conversation.step_count, state.spending.usage, state.context
        )
        return RunView(
            state.id,
            state.origin.agent_id,
            point.step_index,
            point.context,
            History(conversation.messages, point.message_count),
            point.usage,
            dict(state.origin.labels),
            self.deps,
            tuple(conversation.turn.requests),
        )

    def context(self, state: RunState, call: OpenCall, input: Any) -> RuntimeContext:
        return RuntimeContext(
            state.id,
            state.origin.agent_id,
            state.conversation.step_count - 1,
            state.context,
            ToolCall(call.id, call.name, input),
            f"{state.origin.nonce}-{call.id}",
            call.decision,
            self.deps,
        )

    def toolbox(self, state: RunState) -> Deciding[Toolbox]:
        """The tools that were on offer for the latest request, as today's code defines them."""
        choose = self.definition.tools
        if not callable(choose):
            assert self.definition.toolbox is not None
            return self.definition.toolbox
        if self.chosen_tools is None:
            view = self.view(state, state.request.made_at)
            self.chosen_tools = Toolbox((yield CallHook(choose, (view,))))
        return self.chosen_tools

    def verdict(
        self, what: str, hook: Callable[..., Any], *args: Any
    ) -> Deciding[HumanReviewRequest | bool]:
        """Consult a gate or the review callback. If it fails, a person is asked."""
        try:
            verdict = yield CallHook(hook, args)
            if not isinstance(verdict, HumanReviewRequest):
                return bool(verdict)
            payload = to_json(verdict.payload, "The payload")
            return evolve(verdict, reason=to_text(verdict.reason, "The reason"), payload=payload)
        except Exception as error:
            return HumanReviewRequest(f"{what} failed: {self.describe(error)}")
