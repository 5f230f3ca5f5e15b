"""What the core knows during a drive besides the run, and what it asks a driver to do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from functools import partial
from traceback import format_exception
from types import GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from attrs import evolve

from turnwheel.definition.agent import AgentDefinition, Toolbox
from turnwheel.definition.contexts import History, RuntimeContext, RunView
from turnwheel.definition.tools import Tool
from turnwheel.kernel.changes import Change
from turnwheel.kernel.open_calls import OpenCall
from turnwheel.kernel.state import PointInRun, RunState
from turnwheel.records.model import ToolCall
from turnwheel.records.runs import HumanReviewRequest
from turnwheel.records.secrets import describe, scrub, secrets_in
from turnwheel.records.values import to_json, to_text

if TYPE_CHECKING:
    from turnwheel.features.compaction import Unsummarised

T = TypeVar("T")


class CallHook(NamedTuple):
    """Call a gate, a hook or a validator now. It changes nothing, so no commit comes first."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Dispatch(NamedTuple):
    """Run a call's tool or sub-agent after `delay` seconds, or ask its `reconcile` about it."""

    call_id: str
    tool: Tool
    delay: float = 0.0
    reconciles: bool = False


class Errand(NamedTuple):
    """Let a feature act on other runs. `perform` takes the driver, and records what it did."""

    perform: Callable[[Any], Awaitable[None]]


ASK_MODEL: Final = "ask_model"  # This effect is one attempt at the request that is on record.


class Decision(NamedTuple):
    """A change to save, and an effect to perform once it is saved."""

    change: Change | None
    effect: Dispatch | Errand | Literal["ask_model"] | None = None


# A decision in the making. It yields each hook that it needs, and is sent what the hook returned
# or thrown what the hook raised.
Deciding: TypeAlias = Generator[CallHook, Any, T]
Step: TypeAlias = Callable[..., Any]


class Plan:
    """The steps that an agent's features add to the core's decisions. A plain agent has none.

    Each step takes the run, the facts and what its list names. It may be a `Deciding`. If it
    returns anything, that takes the place of the later steps and of the core's own decision.
    """

    def __init__(self, definition: AgentDefinition[Any], has_budget: bool, is_fork: bool) -> None:
        self.has_budget = has_budget
        self.limits: list[Step] = []  # Before a request, a retry or a call. It may give a `Stop`.
        self.before_request: list[Step] = []  # It edits the `RequestDraft`, or gives a change.
        self.on_response: list[Step] = []  # It edits the `Replied`, before the core reads it.
        self.after_reply: list[Step] = []  # It edits the `Replied`, unless that has an error.
        self.after_failure: list[Step] = []  # It takes the `RunError`, and may give a change.
        self.before_call: list[Step] = []  # It takes the call, and may give a `Decision`.
        self.gates: list[Step] = []  # It takes the tool, and may give a `HumanReviewRequest`.
        self.after_screening: list[Step] = []  # It edits the `Decision` on a call.
        if definition.stop_when:
            self.limits.append(_choices().stop_conditions)
        if has_budget:
            from turnwheel.features import budgets

            self.limits.append(budgets.over_budget)
            self.on_response.append(budgets.price)
        self._plan_requests(definition)
        self._plan_replies(definition)
        if is_fork:
            from turnwheel.features import forks

            self.gates.append(forks.gate)
            self.after_screening.append(forks.mark_question)

    def _plan_requests(self, definition: AgentDefinition[Any]) -> None:
        steps = self.before_request
        if callable(definition.model):
            steps.append(partial(_choices().choose, "model"))
        if definition.compaction:
            from turnwheel.features import compaction

            steps.append(compaction.summarise_if_due)
            self.after_failure.append(compaction.after_overflow)
            self.before_call.append(compaction.read_clipped_result)
        for name in ("tools", "instructions", "settings"):
            if callable(getattr(definition, name)):
                steps.append(partial(_choices().choose, name))
        toolbox = definition.toolbox
        if toolbox is None or any(tool.background for tool in toolbox.values()):
            from turnwheel.features import background

            steps.append(background.offer_cancel)
            self.before_call.append(background.cancel_if_asked)
        if definition.compaction:
            steps.append(compaction.show_summary)
        if definition.shape_messages:
            steps.append(_choices().shape_messages)

    def _plan_replies(self, definition: AgentDefinition[Any]) -> None:
        if definition.output_shape or definition.check_output:
            from turnwheel.features import guards

            self.after_reply += [guards.check_type] if definition.output_shape else []
            self.after_reply += [guards.check_output] if definition.check_output else []
        if definition.human_review:
            from turnwheel.features import reviews

            self.after_reply.append(reviews.ask_for_review)


def _choices() -> ModuleType:
    from turnwheel.features import choices

    return choices


_plans: WeakKeyDictionary[AgentDefinition[Any], dict[tuple[bool, bool], Plan]] = WeakKeyDictionary()


def plan_for(
    definition: AgentDefinition[Any], state: RunState, shares_budget: bool = False
) -> Plan:
    """The agent's plan. A run that has a budget of its own, or is a fork, adds to it."""
    has_budget = shares_budget or bool(definition.budget or state.driving.overrides.budget)
    needs = has_budget, state.origin.live_tools is not None
    plans = _plans.setdefault(definition, {})
    return plans.get(needs) or plans.setdefault(needs, Plan(definition, *needs))


def follow_steps(steps: Sequence[Step], state: RunState, facts: Facts, *args: Any) -> Deciding[Any]:
    """Take each step in turn, until one returns something."""
    for step in steps:
        outcome = step(state, facts, *args)
        if isinstance(outcome, GeneratorType):
            outcome = yield from outcome
        if outcome is not None:
            return outcome
    return None


class Facts:
    """Today's definition and its plan, with the drive's `deps`.

    The driver sets `is_family_over_budget` when this run, the sub-agents in flight and the runs
    above have together spent a budget that they share.
    """

    def __init__(self, definition: AgentDefinition[Any], state: RunState, deps: Any = None) -> None:
        self.definition, self.plan, self.deps = definition, plan_for(definition, state), deps
        self.client_secrets: set[str] = set()
        self.chosen_tools: Toolbox | None = None
        self.caller: RunState | None = None  # A background call's tools were chosen for this run.
        self.unsummarised: Unsummarised | None = None
        self.is_family_over_budget = False
        self.is_in_background = state.origin.background is not None  # A program takes its parent's.
        self._last_hook = "A hook"

    def secrets(self) -> Iterable[str]:
        return [*self.client_secrets, *secrets_in(self.deps)]

    def describe(self, error: BaseException) -> str:
        return describe(error, self.secrets())

    def traceback(self, error: BaseException) -> str:
        return scrub("".join(format_exception(error)), self.secrets())

    def consult(self, option: str, hook: Callable[..., Any], view: RunView) -> CallHook:
        self._last_hook = f"The {option} hook"
        return CallHook(hook, (view,))

    def blame_hook(self, error: BaseException) -> str:
        """Says that the hook which was consulted last has raised, or gave something unusable."""
        return f"{self._last_hook} of agent {self.definition.id!r} failed: {self.describe(error)}"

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
            state.origin.labels,
            call.inquiry,
            call.is_in_program,
        )

    def toolbox(self, state: RunState) -> Deciding[Toolbox]:
        """The tools that were on offer for the latest request, as today's code defines them."""
        choose = self.definition.tools
        if not callable(choose):
            assert self.definition.toolbox is not None
            return self.definition.toolbox
        if self.chosen_tools is None:
            state = self.caller or state
            view = self.view(state, state.request.made_at)
            self.chosen_tools = Toolbox((yield self.consult("tools", choose, view)))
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
