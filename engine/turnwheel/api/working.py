"""The methods that make an agent a worker."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol, TypedDict, Unpack

from turnwheel.api.inputs import check_keywords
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
        import asyncio

        from turnwheel.services.worker import until_signalled

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise ConfigError("work would block the running event loop. Use `await agent.awork()`.")
        until_signalled(self.awork(**options))

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        """The async twin of `work`. Cancelling its task stops it as SIGTERM does."""
        from turnwheel.services.worker import Worker

        check_keywords("work", options, WorkOptions.__annotations__)
        concurrency, grace_seconds = (
            options.get("concurrency", 10),
            options.get("grace_seconds", 25),
        )
        are_numbers = isinstance(concurrency, int) and isinstance(grace_seconds, int | float)
        if not (are_numbers and concurrency >= 1 and grace_seconds >= 0):
            raise ConfigError(
                "A worker takes a concurrency from 1 up, and grace_seconds from 0 up."
            )
        if (stop := options.get("stop")) is not None and not hasattr(stop, "is_set"):
            raise ConfigError(
                f"stop must be an event, such as a threading.Event, not {stop!r:.40}."
            )
        labels = check_labels(options.get("labels") or {})
        worker = Worker(self.runs.host, self._parts, concurrency, labels, options.get("on_event"))
        await worker.run(stop.is_set if stop else bool, grace_seconds)
