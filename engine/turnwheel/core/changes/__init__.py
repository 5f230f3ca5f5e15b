"""One record for each trigger of the run's table."""

from turnwheel.core.changes.base import Change
from turnwheel.core.changes.calls import (
    CallFinished,
    CallHeld,
    CallLost,
    CallRefused,
    CallRuledOut,
    CallSlept,
    CallStarted,
    CallWithdrawn,
    ChildReported,
    ReconcileStarted,
)
from turnwheel.core.changes.lifecycle import (
    CancelReceived,
    Created,
    Driven,
    FollowedUp,
    Forked,
    Loaded,
    Received,
    Stopped,
    Suspended,
)
from turnwheel.core.changes.pauses import Answered, Paused, Proceeded, Woken
from turnwheel.core.changes.steps import FellBack, GaveUp, Replied, ReplyCut, Requested, Retried
from turnwheel.core.changes.summaries import Compacted, Overflowed, SummaryRequested

__all__ = [
    "Answered",
    "CallFinished",
    "CallHeld",
    "CallLost",
    "CallRefused",
    "CallRuledOut",
    "CallSlept",
    "CallStarted",
    "CallWithdrawn",
    "CancelReceived",
    "Change",
    "ChildReported",
    "Compacted",
    "Created",
    "Driven",
    "FellBack",
    "FollowedUp",
    "Forked",
    "GaveUp",
    "Loaded",
    "Overflowed",
    "Paused",
    "Proceeded",
    "Received",
    "ReconcileStarted",
    "Replied",
    "ReplyCut",
    "Requested",
    "Retried",
    "Stopped",
    "SummaryRequested",
    "Suspended",
    "Woken",
]
