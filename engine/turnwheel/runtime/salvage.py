"""After Ctrl-C, a cancelled task or a failure: saves what is known, and frees the lease."""

from contextlib import suppress

from attrs import evolve

from turnwheel.errors import AgentError, RunConflict, RunNotFound, StoreError
from turnwheel.kernel.changes import CallWithdrawn, Suspended
from turnwheel.kernel.codec import fold
from turnwheel.kernel.state import IN_FLIGHT
from turnwheel.records.runs import ACTIVE
from turnwheel.runtime.drive import Drive
from turnwheel.runtime.io import BLOCKING, BlockingIO, finish
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.leases import keeper
from turnwheel.runtime.reading import on_store, read
from turnwheel.runtime.signals import commit_and_release
from turnwheel.runtime.tool_calls import ToolCalls


def salvage(drive: Drive, calls: ToolCalls, error: BaseException) -> None:
    lease = drive.journal.lease
    lease.drop()
    with suppress(AgentError):
        if isinstance(error, StoreError | RunConflict | RunNotFound):
            # Nothing more can be saved, but the error will carry these results.
            finish(calls.record_returned(BLOCKING, drive.journal))
        else:
            _save_the_rest(_rebuilt(drive.journal), calls, error)
    with suppress(AgentError):
        on_store(lease.store.release, lease.run_id, lease.token)


def salvage_elsewhere(drive: Drive, calls: ToolCalls, error: GeneratorExit) -> None:
    """The garbage collector can end a drive anywhere, even while the store's lock is held."""

    def wind_down() -> None:
        if isinstance(drive.io, BlockingIO):  # Its threads run on, where tasks end with the drive.
            with suppress(Exception):
                finish(calls.record_dispatched())
        salvage(drive, calls, error)

    keeper().defer(wind_down)


def _rebuilt(journal: Journal) -> Journal:
    """The interrupt may have come in the middle of a change, so start again from whole ones."""
    stored = read(journal.host.store, journal.state.id)
    unsaved = journal.unsaved[len(stored) - journal.saved_count :]
    rest = Journal(journal.host, fold(journal.state.id, [*stored, *unsaved]))
    rest.saved_count, rest.unsaved, rest.last_signal = len(stored), unsaved, journal.last_signal
    rest.lease = evolve(journal.lease, is_held=True)  # It must never take a lease that was lost.
    return rest


def _save_the_rest(journal: Journal, calls: ToolCalls, error: BaseException) -> None:
    state = journal.state
    finish(calls.record_returned(BLOCKING, journal))
    for effect in calls.queued:
        if effect.call_id in state.calls and state.calls[effect.call_id].phase in IN_FLIGHT:
            journal.record(CallWithdrawn(effect.call_id))
    # An exit or a fault counts as a crash, so that a run which always causes one is stopped.
    if state.status in ACTIVE and not isinstance(error, SystemExit | Exception):
        journal.record(Suspended())
    finish(commit_and_release(BLOCKING, journal))
