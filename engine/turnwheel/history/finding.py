"""Picks runs from a store: by their index fields, and by what they hold."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

from attrs import evolve, fields_dict

from turnwheel.errors import ConfigError, RunNotFound, StoreError
from turnwheel.history.batches import Reader, read_ahead
from turnwheel.history.dates import bound_ms
from turnwheel.history.digests import Digest, digest_of
from turnwheel.history.search import Criteria, Phrase
from turnwheel.kernel.codec import parse
from turnwheel.records.store import RunSummary
from turnwheel.runtime.host import Host
from turnwheel.services.listing import SearchFilters, query_of, scan

log = logging.getLogger("turnwheel")


class Found(NamedTuple):
    """A run that matched. What the filters did not need to read is `None`."""

    run: RunSummary
    read: Reader | None = None
    digest: Digest | None = None


def find(
    host: Host,
    filters: Mapping[str, Any],
    *,
    with_digests: bool = False,
    with_readers: bool = False,
) -> Iterator[Found]:
    """The matching runs, as they are found. The filters are checked at once."""
    query, now_ms = query_of(filters, SearchFilters), host.clock()
    for name in ("text", "tool", "stop_reason", "version"):
        if not isinstance(filters.get(name), str | None):
            raise ConfigError(f"{name} must be text, not {type(filters[name]).__name__}.")
    if (since := filters.get("since")) is not None:
        after_ms = max(bound_ms(since, now_ms) - 1, query.created_after_ms or -1)
        query = evolve(query, created_after_ms=after_ms)
    runs: Iterable[RunSummary] = scan(host, query)
    if (until := filters.get("until")) is not None:
        before_ms = bound_ms(until, now_ms, end=True)
        runs = (run for run in runs if run.created_at_ms < before_ms)
    runs = filters.get("progress", iter)(runs)
    phrase = Phrase(filters["text"]) if filters.get("text") else None
    criteria = Criteria(**{name: filters.get(name) for name in fields_dict(Criteria)})
    needs_digests = with_digests or criteria != Criteria()
    if not (phrase or needs_digests):
        return starmap(Found, read_ahead(host.store, runs)) if with_readers else map(Found, runs)
    return _matching(host, runs, phrase, criteria if needs_digests else None)


def _matching(
    host: Host, runs: Iterable[RunSummary], phrase: Phrase | None, criteria: Criteria | None
) -> Iterator[Found]:
    for run, read in read_ahead(host.store, runs):
        try:
            snapshots = read(run.id)
        except RunNotFound:  # It was deleted meanwhile.
            continue
        try:
            if phrase and not phrase.is_in(run.id, snapshots):
                parse(run.id, 0, snapshots[0])  # Bytes that are encrypted must not pass as a miss.
                continue
            digest = digest_of(run, snapshots) if criteria else None
        except (StoreError, IndexError) as error:
            log.error("Run %r is left out. %s", run.id, error)
            continue
        if not (criteria and digest) or criteria.admit(digest):
            yield Found(run, read, digest)
