"""A definition bound to one drive: how the core consults user code."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from typing import Any

from attrs import Factory, define

from turnwheel.core.state import OpenCall, RunState, Setup
from turnwheel.definition.agent import AgentDefinition, Toolbox
from turnwheel.definition.contexts import History, RuntimeContext, RunView
from turnwheel.records.budget import Budget
from turnwheel.records.runs import HumanReviewRequest
from turnwheel.records.secrets import describe, strings_in
from turnwheel.records.values import to_json, to_text


@define
class Hooks:
    """`wait` is the driver's way to finish what an async hook returns."""

    definition: AgentDefinition[Any]
    deps: Any
    wait: Callable[[Awaitable[Any]], Any]
    client_secrets: set[str] = Factory(set)
    chosen_tools: Toolbox | None = None
    # The run's setup, once it is known to equal a definition that makes no choices.
    fixed_setup: Setup | None = None

    def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        value = hook(*args)
        return self.wait(value) if isawaitable(value) else value

    def ask(self, what: str, hook: Callable[..., Any], *args: Any) -> HumanReviewRequest | bool:
        """Consult a gate or the review callback. One that fails asks a person."""
        try:
            verdict = self.call(hook, *args)
            if not isinstance(verdict, HumanReviewRequest):
                return bool(verdict)
            payload = to_json(verdict.payload, "The payload")
            return HumanReviewRequest(to_text(verdict.reason, "The reason"), payload)
        except Exception as error:
            return HumanReviewRequest(f"{what} failed: {self.describe(error)}")

    def secrets(self) -> Iterable[str]:
        return [*self.client_secrets, *strings_in(self.deps)]

    def describe(self, error: BaseException) -> str:
        return describe(error, self.secrets())

    def budget(self, state: RunState) -> Budget | None:
        own = self.definition.budget
        return own | state.overrides.budget if own else state.overrides.budget

    def view(self, state: RunState, *, as_last_asked: bool = False) -> RunView:
        now = (len(state.messages), state.step_count, state.usage, state.context)
        length, step, usage, context = state.at_request if as_last_asked else now
        messages, labels = History(state.messages, length), dict(state.labels)
        return RunView(state.id, state.agent_id, step, context, messages, usage, labels, self.deps)

    def toolbox(self, state: RunState) -> Toolbox:
        """The tools that were on offer for the latest request, as today's code defines them."""
        tools = self.definition.tools
        if not callable(tools):
            assert self.definition.toolbox is not None
            return self.definition.toolbox
        if self.chosen_tools is None:
            self.chosen_tools = Toolbox(self.call(tools, self.view(state, as_last_asked=True)))
        return self.chosen_tools

    def context(self, state: RunState, open_call: OpenCall) -> RuntimeContext:
        return RuntimeContext(
            state.id,
            state.agent_id,
            state.step_count - 1,
            state.context,
            open_call.call,
            f"{state.nonce}-{open_call.call.id}",
            open_call.decision,
            self.deps,
        )
