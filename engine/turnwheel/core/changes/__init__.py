"""One record for each trigger of the state table."""

from turnwheel.core.changes.base import Change
from turnwheel.core.changes.calls import (
    Answered,
    CallFinished,
    CallHeld,
    CallRefused,
    CallStarted,
    CallWithdrawn,
    ChildReported,
    Paused,
    Proceeded,
)
from turnwheel.core.changes.lifecycle import (
    CancelHeard,
    Created,
    Driven,
    FollowedUp,
    Forked,
    Loaded,
    Received,
    Stopped,
    Suspended,
)
from turnwheel.core.changes.steps import FellBack, GaveUp, Replied, Requested, Retried

__all__ = [
    "Answered",
    "CallFinished",
    "CallHeld",
    "CallRefused",
    "CallStarted",
    "CallWithdrawn",
    "CancelHeard",
    "Change",
    "ChildReported",
    "Created",
    "Driven",
    "FellBack",
    "FollowedUp",
    "Forked",
    "GaveUp",
    "Loaded",
    "Paused",
    "Proceeded",
    "Received",
    "Replied",
    "Requested",
    "Retried",
    "Stopped",
    "Suspended",
]
