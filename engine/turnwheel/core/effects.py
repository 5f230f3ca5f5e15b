"""What the core asks a driver to do. The core itself calls no model, tool, gate or hook."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from attrs import define

from turnwheel.core.changes import Change
from turnwheel.definition.tools import Tool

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
