"""Every error that Turnwheel raises."""

from typing import Any


class AgentError(Exception):
    """The base of every error. `result` is the saved `RunResult`, when the error ended one."""

    result: Any = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class ConfigError(AgentError, ValueError):
    """A definition, option, plugin or key is wrong or missing."""


class InvalidValue(AgentError, ValueError):
    """A value or a file cannot be stored: it is not JSON, is inconsistent or is past a limit."""


class InvalidAnswer(AgentError):
    """The answers do not fit the run's pause. Nothing was changed."""


class DefinitionMismatch(AgentError):
    """The run does not fit this definition. Nothing was changed."""


class IllegalTransition(AgentError):
    """The state table has no row for this trigger in the run's state."""


class RunConflict(AgentError):
    """The run exists already, has another owner, or has moved on."""


class RunNotFound(AgentError):
    """The store has no such run, snapshot or step."""


class StoreError(AgentError):
    """The store failed, or holds something that cannot be read."""


class OutcomeUnknown(AgentError):
    """Raise this from a tool that cannot tell whether its effect happened. It acts as a timeout."""


class ToolFailed(AgentError):
    """Raise this from a tool whose call surely failed, whatever the exception wraps or says.

    In a program, `steps.call` raises it for any `outcome` other than `ok`. It is `partial` if a
    sub-agent or a program failed after some of its effects.
    """

    def __init__(self, message: str, outcome: str = "error", partial: bool = False) -> None:
        super().__init__(message)
        self.outcome, self.partial = outcome, partial


class ScriptFailed(AssertionError):
    """An `assert` in a scripted model's reply failed. It is never retried, and reaches the test."""


class NotRun(AgentError):
    """Raise this from `reconcile` if the effect surely did not happen, and cannot any more."""

    def __init__(self, message: str = "The call did not run.") -> None:
        super().__init__(message)


class Blocked(AgentError):
    """Raise this from `check_input` to refuse a message. It reaches the caller unsaved."""


class Retry(AgentError):
    """Raise this from `check_output` to send an answer back to the model, with the reason."""


class ModelError(AgentError):
    """A model request failed. A client raises it with `retryable=False` to rule out a retry.

    Kinds from clients: `connection`, `timeout`, `rate_limit`, `server`, `bad_reply`, `auth`,
    `quota`, `bad_request`, `context_overflow`. From the engine: `refusal`, `truncated`,
    `empty_reply`, `invalid_output`, `reply_too_large`, `cost_unknown`. `retry_after` is in seconds.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: str = "model_error",
        status: int | None = None,
        retryable: bool = True,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.request_id = request_id
