"""Where runs live. A sub-agent's runs share their parent's host."""

from collections.abc import Callable

from attrs import Factory, field, frozen

from turnwheel.errors import ConfigError
from turnwheel.records.store import Store
from turnwheel.runtime.group_commit import GroupCommit
from turnwheel.runtime.process import Clock, now_ms, random_id

DEFAULT_LEASE_SECONDS = 30


@frozen
class Host:
    """A store, with the clock, the lease length and the source of ids that its writers use."""

    store: Store
    clock: Clock = now_ms
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    new_id: Callable[[], str] = random_id
    commits: GroupCommit = field(
        init=False, default=Factory(lambda host: GroupCommit(host.store), takes_self=True)
    )

    def check_keeps_time(self, what: str) -> None:
        if not hasattr(self.store, "list_due"):
            raise ConfigError(
                f"{what} Sleep, expires_after and start_at need a store with the optional member "
                f"list_due, which {type(self.store).__name__} lacks."
            )
