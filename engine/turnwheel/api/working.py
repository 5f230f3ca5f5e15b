"""The methods that make an agent a worker."""

from collections.abc import Mapping
from typing import Protocol, TypedDict, Unpack

from turnwheel.api.options import check_keywords
from turnwheel.api.runs import Runs
from turnwheel.errors import ConfigError
from turnwheel.records.values import check_labels
from turnwheel.runtime.observers import OnEvent
from turnwheel.runtime.parts import AgentParts


class Flag(Protocol):
    """An `Event` of `threading` or of `asyncio`."""

    def is_set(self) -> bool: ...


class WorkOptions(TypedDict, total=False):
    concurrency: int
    labels: Mapping[str, str] | None
    grace_seconds: float
    on_event: OnEvent | None
    stop: Flag | None


class Working:
    _parts: AgentParts

    @property
    def runs(self) -> Runs:
        raise NotImplementedError

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Drive due runs, oldest first and `concurrency` (10) at once, until stopped.

        SIGTERM, Ctrl-C or setting the event `stop` ends it. It then starts nothing more, and gives
        what is in flight `grace_seconds` (25) to finish. `labels` limits it to some runs.
        """
        from turnwheel.api.worker import until_signalled

        until_signalled(self.awork(**options))

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        """The async twin of `work`. Cancelling its task stops it as SIGTERM does."""
        from turnwheel.api.worker import Worker

        check_keywords("work", options, WorkOptions.__annotations__)
        concurrency, grace_seconds = (
            options.get("concurrency", 10),
            options.get("grace_seconds", 25),
        )
        if not (isinstance(concurrency, int) and concurrency >= 1 and grace_seconds >= 0):
            raise ConfigError(
                "A worker takes a concurrency from 1 up, and grace_seconds from 0 up."
            )
        labels = check_labels(options.get("labels") or {})
        worker = Worker(self.runs.host, self._parts, concurrency, labels, options.get("on_event"))
        stop = options.get("stop")
        await worker.run(stop.is_set if stop else bool, grace_seconds)
