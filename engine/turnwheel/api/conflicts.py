"""Finds what a request asks for that the stored run would silently not get."""

from turnwheel.errors import RunConflict
from turnwheel.features.context_edits import edits_for
from turnwheel.kernel.state import RunState
from turnwheel.records.runs import COMPLETED
from turnwheel.runtime.drive import Inputs


def check_nothing_is_dropped(state: RunState, inputs: Inputs) -> None:
    """A run that is not driven cannot take the settings that came for it."""
    changes_context = inputs.context and edits_for(state.context, inputs.context)
    if state.status is COMPLETED and changes_context:
        raise RunConflict(f"Run {state.id!r} has completed. Give the context to follow_up.")
    if state.status is not COMPLETED and (changes_context or inputs.overrides):
        raise RunConflict(
            f"Run {state.id!r} has not started, so nothing was set. Use runs.send for its "
            "context, or cancel it and submit another."
        )


def what_was_asked(new: RunState, has_fixed_start: bool) -> dict[str, object]:
    """What must match for a second `submit` to be the same request."""
    start_ms = new.driving.start_at_ms
    return {
        "agent": new.origin.agent_id,
        "input or history": list(new.conversation.messages),
        "set of labels": new.origin.labels,
        "context": new.context,
        "model, max_steps or budget": new.driving.overrides,
        "start_at": start_ms if has_fixed_start else start_ms is not None,
    }
