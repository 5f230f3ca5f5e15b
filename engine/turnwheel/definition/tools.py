"""A tool: what the model may call, and the rules for running it."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

from attrs import field, frozen

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import ConfigError
from turnwheel.records.model import ToolSpec
from turnwheel.records.runs import Duration, HumanReviewRequest, optional_seconds
from turnwheel.records.values import clean_text
from turnwheel.schema.schemas import Shape

Verdict = bool | HumanReviewRequest | None
Gate = bool | Callable[[Any, RuntimeContext], Verdict | Awaitable[Verdict]]

# What every provider accepts as a tool name or a call id.
is_portable_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


class ToolOptions(TypedDict, total=False):
    """What `define_tool` takes besides the function."""

    id: str
    description: str
    require_approval: Gate
    read_only: bool
    idempotent: bool
    reconcile: Callable[[Any, RuntimeContext], Any] | None
    timeout: float | None
    expires_after: Duration | None


@frozen(eq=False)
class Tool:
    """A function that the model may call, as `execute(input, ctx)`, sync or async.

    `require_approval` is a bool or a function `(input, ctx)`. `read_only` promises that the tool
    changes nothing, and `idempotent` that a second try with the same `ctx.idempotency_key` is
    harmless. `reconcile(input, ctx)` is asked about a call whose outcome is unknown. `timeout` is
    in seconds. After `expires_after`, an approval or output that has not come counts as refused.
    `function` is what `define_tool` made it from.
    """

    id: str
    description: str
    parameters: dict[str, Any]
    execute: Callable[[Any, RuntimeContext], Any] | None
    require_approval: Gate = field(default=False, kw_only=True)
    read_only: bool = field(default=False, kw_only=True)
    idempotent: bool = field(default=False, kw_only=True)
    reconcile: Callable[[Any, RuntimeContext], Any] | None = field(default=None, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)
    expires_after: float | None = field(default=None, kw_only=True, converter=optional_seconds)
    function: Callable[..., Any] | None = field(default=None, kw_only=True, repr=False)
    _typed: Shape | None = field(default=None, kw_only=True, repr=False)
    shape: Shape = field(init=False, repr=False)
    spec: ToolSpec = field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.id, str) or not is_portable_name(self.id):
            raise ConfigError(
                f"Providers refuse the tool id {self.id!r}. Use 1 to 64 letters, digits, _ or -."
            )
        shape, what = self._typed, f"`parameters` of tool {self.id!r}"
        if shape is None:
            shape = Shape(self.parameters, what)
        elif shape.schema != self.parameters:
            shape = Shape(self.parameters, what, shape.kind, runs_user_code=shape.runs_user_code)
        for holds, rule in (
            (isinstance(self.description, str), "description must be text"),
            (shape.schema.get("type", "object") == "object", 'parameters must have type "object"'),
            (self.execute is None or callable(self.execute), "execute must be a function"),
            (
                isinstance(self.require_approval, bool) or callable(self.require_approval),
                "require_approval must be True, False or a function (input, ctx)",
            ),
            (isinstance(self.read_only, bool), "read_only must be True or False"),
            (isinstance(self.idempotent, bool), "idempotent must be True or False"),
            (callable(self.reconcile or bool), "reconcile must be a function (input, ctx)"),
            (
                self.timeout is None
                or (isinstance(self.timeout, int | float) and self.timeout > 0),
                "timeout must be above 0 seconds",
            ),
        ):
            if not holds:
                raise ConfigError(f"Tool {self.id!r}: {rule}.")
        spec = ToolSpec(self.id, clean_text(self.description), shape.schema)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "spec", spec)

    @classmethod
    def external(
        cls,
        id: str,
        description: str,
        parameters: dict[str, Any],
        *,
        require_approval: Gate = False,
        expires_after: Duration | None = None,
    ) -> Tool:
        """A tool whose output the application supplies after a pause."""
        return cls(
            id,
            description,
            parameters,
            None,
            require_approval=require_approval,
            expires_after=expires_after,
        )


class Delegate:
    """The `execute` of a sub-agent's tool. The driver runs the agent as a child run instead."""

    def __call__(self, input: Any, ctx: RuntimeContext) -> Any:
        raise ConfigError("A sub-agent's tool runs only within a run. Call the agent's run().")
