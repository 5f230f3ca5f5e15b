"""The filters that pick runs, checked and turned into a store's query."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from typing import Any, TypedDict

from turnwheel.errors import ConfigError
from turnwheel.records.runs import RunStatus
from turnwheel.records.storage import Query
from turnwheel.records.values import check_labels, check_name

Statuses = str | Iterable[str] | None
# Wraps the stream of runs that are looked at, as `tqdm` does.
StreamProgress = Callable[[Iterable[Any]], Iterable[Any]]


class Filters(TypedDict, total=False):
    """Which runs to list. `due` keeps those that need a worker and have no live owner."""

    status: Statuses
    agent_id: str | None
    labels: Mapping[str, str] | None
    parent_id: str | None
    forked_from: str | None
    id_prefix: str | None
    created_after_ms: int | None
    updated_before_ms: int | None
    due: bool


class SearchFilters(Filters, total=False):
    """`since` and `until` are about when a run was created, and include the days that they name."""

    text: str | None
    tool: str | None
    errored: bool | None
    rejected: bool | None
    stop_reason: str | None
    version: str | None
    since: str | date | timedelta | None
    until: str | date | timedelta | None
    progress: StreamProgress


def query_of(filters: Mapping[str, Any], known: type = Filters) -> Query:
    if unknown := filters.keys() - known.__annotations__.keys():
        raise ConfigError(
            f"No filter is named {min(unknown)!r}. Use {', '.join(known.__annotations__)}."
        )
    fields = {
        name: filters[name] for name in Filters.__annotations__ if filters.get(name) is not None
    }
    names = fields.get("status", ())
    try:
        fields["status"] = tuple(map(RunStatus, [names] if isinstance(names, str) else names))
    except ValueError as error:
        raise ConfigError(f"{error}. The statuses: {', '.join(RunStatus)}.") from None
    fields["labels"] = check_labels(fields.get("labels", {}))
    for name in ("agent_id", "parent_id", "forked_from", "id_prefix"):
        if fields.get(name):
            check_name(fields[name], name)
    for name in ("created_after_ms", "updated_before_ms"):
        if not isinstance(fields.get(name, 0), int | float):
            raise ConfigError(f"{name} takes Unix milliseconds, not {fields[name]!r:.80}.")
    return Query(**fields)
