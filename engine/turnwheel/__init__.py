"""Durable tool-calling agents: an explicit state machine that saves every transition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnwheel.api.agent import Agent, create_agent
from turnwheel.api.runs import Runs, open_runs
from turnwheel.definition.agent import AgentDefinition, Compaction, window
from turnwheel.definition.contexts import HumanReviewContext, RuntimeContext, RunView
from turnwheel.definition.tools import Tool, define_tool
from turnwheel.errors import (
    AgentError,
    Blocked,
    ConfigError,
    DefinitionMismatch,
    IllegalTransition,
    InvalidAnswer,
    InvalidValue,
    ModelError,
    NotRun,
    OutcomeUnknown,
    Retry,
    RunConflict,
    RunNotFound,
    ScriptFailed,
    StoreError,
    ToolFailed,
)
from turnwheel.records.model import (
    Citation,
    File,
    Image,
    Message,
    ModelClient,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
)
from turnwheel.records.runs import (
    AgentEvent,
    ForkOrigin,
    HumanPause,
    HumanReviewRequest,
    PendingToolCall,
    RunError,
    RunRecord,
    RunResult,
    RunStatus,
    RunStep,
    Sleep,
    ToolDecision,
    ToolOutput,
)
from turnwheel.records.secrets import scrub
from turnwheel.records.spending import Budget, Price
from turnwheel.records.store import Commit, Page, Query, RunSummary, Signal, Store
from turnwheel.records.values import MAX_VALUE_BYTES
from turnwheel.runtime.plugins import open_store
from turnwheel.runtime.process import after_fork

if TYPE_CHECKING:
    from turnwheel.features.programs import Steps, define_program
    from turnwheel.history.replay import Divergence, Replay, ReplayReport, ReplaySummary
    from turnwheel.history.rerun import Rerun
    from turnwheel.history.search import Stats
    from turnwheel.history.story import Digest, Interval, Transition
    from turnwheel.history.text import stand_ins
    from turnwheel.services.questions import Question

__all__ = [
    "MAX_VALUE_BYTES",
    "Agent",
    "AgentDefinition",
    "AgentError",
    "AgentEvent",
    "Blocked",
    "Budget",
    "Citation",
    "Commit",
    "Compaction",
    "ConfigError",
    "DefinitionMismatch",
    "Digest",
    "Divergence",
    "File",
    "ForkOrigin",
    "HumanPause",
    "HumanReviewContext",
    "HumanReviewRequest",
    "IllegalTransition",
    "Image",
    "Interval",
    "InvalidAnswer",
    "InvalidValue",
    "Message",
    "ModelClient",
    "ModelDelta",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "ModelSettings",
    "NotRun",
    "OutcomeUnknown",
    "Page",
    "PendingToolCall",
    "Price",
    "ProviderData",
    "Query",
    "Question",
    "Replay",
    "ReplayReport",
    "ReplaySummary",
    "Rerun",
    "Retry",
    "RunConflict",
    "RunError",
    "RunNotFound",
    "RunRecord",
    "RunResult",
    "RunStatus",
    "RunStep",
    "RunSummary",
    "RunView",
    "Runs",
    "RuntimeContext",
    "ScriptFailed",
    "Signal",
    "Sleep",
    "Stats",
    "Steps",
    "Store",
    "StoreError",
    "Tool",
    "ToolCall",
    "ToolDecision",
    "ToolFailed",
    "ToolOutput",
    "ToolSpec",
    "Transition",
    "UsageSummary",
    "after_fork",
    "create_agent",
    "define_program",
    "define_tool",
    "open_runs",
    "open_store",
    "scrub",
    "stand_ins",
    "window",
]

# A process starts sooner without these, so they load on first use.
_ON_FIRST_USE = {
    **dict.fromkeys(("Divergence", "Replay", "ReplayReport", "ReplaySummary"), "history.replay"),
    **dict.fromkeys(("Digest", "Interval", "Transition"), "history.story"),
    **dict.fromkeys(("Steps", "define_program"), "features.programs"),
    "Question": "services.questions",
    "Rerun": "history.rerun",
    "Stats": "history.search",
    "stand_ins": "history.text",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
