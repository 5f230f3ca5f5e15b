"""What marks a tool as a sub-agent."""

from typing import Any

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.errors import ConfigError


class Delegate:
    """The `execute` of a sub-agent's tool. The driver runs the agent as a child run instead."""

    def __call__(self, input: Any, ctx: RuntimeContext) -> Any:
        raise ConfigError("A sub-agent's tool runs only within a run. Call the agent's run().")
