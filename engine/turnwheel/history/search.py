"""Finds runs by what they hold, and adds up statistics over them.

Stores keep opaque bytes, so this is done here, in memory that does not grow with the store.
"""

from __future__ import annotations

import json
import logging
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any, NamedTuple
from unicodedata import normalize

import msgspec
from attrs import Factory, define, evolve, fields_dict, frozen

from turnwheel.errors import ConfigError, RunNotFound, StoreError
from turnwheel.history.dates import bound_ms
from turnwheel.history.story import ERRORS, Attempt, Call, Digest, Hit, story_of
from turnwheel.history.text import texts_of
from turnwheel.kernel.codec import parse
from turnwheel.records.runs import FAILED, FINISHED
from turnwheel.records.store import Query, RunSummary, Store
from turnwheel.records.wording import brief, moment
from turnwheel.runtime.journal import Host
from turnwheel.runtime.reading import on_store, read
from turnwheel.services.listing import SearchFilters, StreamProgress, list_page, query_of

log = logging.getLogger("turnwheel")
Reader = Callable[[str], Sequence[bytes]]
_RUNS_PER_READ = 100
_SNAPSHOTS_PER_READ = 500
_CONTEXT = 60  # A hit shows this many characters on each side.
_RUNS_PER_PAGE = 500
_PROMPTS = ("request", "request_summary")
_ESCAPES = re.compile(r"(?:\\{1,8}u[0-9a-fA-F]{4})+")
# Keyboards and editors swap these for one another.
_ALIKE = {"‘": "'", "’": "'", "“": '"', "”": '"', "ı": "i", "i\u0307": "i"}


def _unescaped(text: str) -> str:
    if "\\u" not in text:
        return text
    return _ESCAPES.sub(lambda m: json.loads('"' + re.sub(r"\\+", r"\\", m[0]) + '"'), text)


def _folded(text: str) -> str:
    """One spelling for all that differ only in case or in Unicode form."""
    if text.isascii():
        return text.lower()
    text = normalize("NFKC", normalize("NFKC", text).casefold())
    for variant, usual in _ALIKE.items():
        text = text.replace(variant, usual)
    return text


def _on_one_line(text: str) -> str:
    return " ".join(_unescaped(text).split())


class Phrase:
    """Text to look for in what users, models, tools and approvers wrote, or a run's whole id."""

    def __init__(self, text: str) -> None:
        self._id, self._words = text.strip(), _folded(_on_one_line(text))
        # JSON spells these parts as they are. The longest rules out the most.
        self._clues = sorted(re.findall(r"\w+", self._words), key=len, reverse=True)

    def hit_in(self, run_id: str, snapshots: Sequence[bytes]) -> Hit | None:
        if run_id == self._id:
            return Hit(0, None, "", run_id, "")
        # Most runs are ruled out by their bytes, without being parsed.
        if not self._may_be_in(b"\n".join(snapshots)):
            parse(run_id, 0, snapshots[0])  # Bytes that are encrypted must not pass as a miss.
            return None
        for seq, snapshot in enumerate(snapshots):
            if not self._may_be_in(snapshot):
                continue
            data = parse(run_id, seq, snapshot)
            # A request holds prompts, which would match every run of their agent.
            for text in () if data.get("trigger") in _PROMPTS else texts_of(data):
                if excerpt := self.excerpt(text):
                    result, *_ = data.get("results") or [data.get("result", {})]
                    return Hit(seq, data.get("call_id", result.get("tool_call_id")), *excerpt)
        return None

    def _may_be_in(self, data: bytes) -> bool:
        text = _folded(_unescaped(data.decode(errors="replace")))
        return all(clue in text for clue in self._clues)

    def excerpt(self, text: str) -> tuple[str, str, str] | None:
        """The matching words as they were written, and what stands on each side."""
        text = _on_one_line(text)
        folded = _folded(text)
        if (start := folded.find(self._words)) < 0:
            return None
        stop = start + len(self._words)
        if len(folded) != len(text):  # Folding has moved the words, as when it spells out an ß.
            start, stop = (
                bisect(range(1, len(text) + 1), at, key=lambda end: len(_folded(text[:end])))
                for at in (start, stop)
            )
        before, after = text[:start], text[stop:]
        before = f"…{before[-_CONTEXT:]}" if len(before) > _CONTEXT else before
        return before, text[start:stop], f"{after[:_CONTEXT]}…" if len(after) > _CONTEXT else after


@frozen
class Criteria:
    """The filters that need a run's digest. With `tool`, `errored` and `rejected` are about it."""

    tool: str | None = None
    errored: bool | None = None
    rejected: bool | None = None
    stop_reason: str | None = None
    version: str | None = None

    def admit(self, digest: Digest) -> bool:
        outcomes = {call.outcome for call in digest.calls if self.tool in (None, call.name)}
        reason = digest.stop_reason or ""
        return (
            (self.tool is None or len(outcomes) > 0)
            and self.errored in (None, not outcomes.isdisjoint(ERRORS))
            and self.rejected in (None, "rejected" in outcomes)
            and self.stop_reason in (None, reason, reason.partition(":")[0])
            and self.version in (None, digest.version)
        )

    def hit_in(self, digest: Digest) -> Hit | None:
        """The first call that made the run match."""
        wanted = {*(ERRORS if self.errored else ()), *(["rejected"] if self.rejected else ())}
        for call in digest.calls if wanted or self.tool else ():
            if self.tool in (None, call.name) and (call.outcome in wanted or not wanted):
                result = f": {brief(call.result or call.outcome, 2 * _CONTEXT)}"
                return Hit(call.end_seq or call.seq or 0, call.id, "", call.name, result)
        return None


class Found(NamedTuple):
    """A run that matched, and the store's cursor of its page. What was not needed is `None`."""

    run: RunSummary
    page: str | None
    read: Reader | None = None
    digest: Digest | None = None

    @property
    def cursor(self) -> str:
        """Leads to the runs after this one."""
        return msgspec.json.encode([self.page, self.run.created_at_ms, self.run.id]).decode()


def find(
    host: Host,
    filters: Mapping[str, Any],
    *,
    with_digests: bool = False,
    with_readers: bool = False,
) -> Iterator[Found]:
    """The matching runs, as they are found. The filters are checked at once."""
    query, now_ms = query_of(filters, SearchFilters), host.clock()
    for name in ("text", "tool", "stop_reason", "version", "cursor"):
        if not isinstance(filters.get(name), str | None):
            raise ConfigError(f"{name} must be text, not {type(filters[name]).__name__}.")
    if (since := filters.get("since")) is not None:
        after_ms = max(bound_ms(since, now_ms) - 1, query.created_after_ms or -1)
        query = evolve(query, created_after_ms=after_ms)
    cursor = filters.get("cursor")
    runs = _after(host, query, cursor) if cursor else _listed(host, query)
    if (until := filters.get("until")) is not None:
        before_ms = bound_ms(until, now_ms, end=True)
        runs = (each for each in runs if each.run.created_at_ms < before_ms)
    if progress := filters.get("progress"):
        runs = _with_progress(runs, progress)
    phrase = Phrase(filters["text"]) if filters.get("text") else None
    criteria = Criteria(**{name: filters.get(name) for name in fields_dict(Criteria)})
    needs_digests = with_digests or criteria != Criteria()
    if phrase or needs_digests:
        return _matching(host, runs, phrase, criteria if needs_digests else None)
    return _read_ahead(host.store, runs) if with_readers else runs


def _listed(host: Host, query: Query, page: str | None = None) -> Iterator[Found]:
    while True:
        runs = list_page(host, evolve(query, cursor=page, limit=_RUNS_PER_PAGE))
        yield from (Found(run, page) for run in runs)
        if (page := runs.cursor) is None:
            return


def _after(host: Host, query: Query, cursor: str) -> Iterator[Found]:
    """The runs after the one that `cursor` names, even if that has changed or gone since."""
    try:
        page, created_ms, run_id = msgspec.json.decode(cursor, type=tuple[str | None, int, str])
    except msgspec.DecodeError:
        raise ConfigError(f"{brief(cursor, 60)!r} is not the cursor of a digest.") from None
    if query.due:
        raise ConfigError("Due runs change their order, so a cursor cannot go with due=True.")
    runs = (each for each in _listed(host, query, page) if each.run.created_at_ms <= created_ms)
    for at_ms, together in groupby(runs, lambda each: each.run.created_at_ms):
        if at_ms == created_ms:  # Only the store knows the order within a millisecond.
            tied = [*together]
            ids = [each.run.id for each in tied]
            yield from tied[ids.index(run_id) + 1 :] if run_id in ids else tied
        else:
            yield from together


def _with_progress(runs: Iterable[Found], progress: StreamProgress) -> Iterator[Found]:
    """The caller's function sees only summaries, and may read ahead or stop early."""
    under_way: dict[str, Found] = {}
    summaries = (under_way.setdefault(each.run.id, each).run for each in runs)
    return (under_way.pop(run.id) for run in progress(summaries))


def _matching(
    host: Host, runs: Iterable[Found], phrase: Phrase | None, criteria: Criteria | None
) -> Iterator[Found]:
    for found in _read_ahead(host.store, runs):
        run, page, read_run, _ = found
        assert read_run
        try:
            snapshots = read_run(run.id)
            hit = phrase.hit_in(run.id, snapshots) if phrase else None
            if phrase and not hit:
                continue
            digest = story_of(run.id, snapshots).digest(run) if criteria else None
        except RunNotFound:  # It was deleted meanwhile.
            continue
        except StoreError as error:
            log.error("Run %r is left out. %s", run.id, error)
            continue
        if not (criteria and digest):
            yield found
        elif criteria.admit(digest):
            digest.hit = hit or criteria.hit_in(digest)
            digest.cursor = found.cursor
            yield Found(run, page, read_run, digest)


def _read_ahead(store: Store, runs: Iterable[Found]) -> Iterator[Found]:
    """Each run, with a function that reads any run and may have this one at hand."""
    ahead: Mapping[str, Sequence[bytes]] = {}

    def read_run(run_id: str) -> Sequence[bytes]:
        return ahead.get(run_id) or read(store, run_id)

    for batch in _batches(runs):
        ahead = {}
        if read_many := getattr(store, "read_many", None):
            with suppress(StoreError):  # Each run is then read alone, and only a bad one fails.
                ahead = on_store(read_many, [each.run.id for each in batch])
        yield from (Found(each.run, each.page, read_run) for each in batch)


def _batches(runs: Iterable[Found]) -> Iterator[list[Found]]:
    batch: list[Found] = []
    size = 0
    for each in runs:
        batch.append(each)
        size += each.run.seq + 1
        if len(batch) == _RUNS_PER_READ or size >= _SNAPSHOTS_PER_READ:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@frozen(kw_only=True)
class Stats:
    """The figures of one group. `key` is `None` for runs that lack the version or label.

    `count`, `errors` and the percentiles are of calls when grouped by tool, of model requests
    when grouped by model, and otherwise of runs, which `statuses` then counts by their status.
    `cost` leaves out the `unpriced` replies.
    """

    key: str | None
    count: int
    errors: int
    error_rate: float
    calls: int
    tool_errors: int
    tool_error_rate: float
    rejections: int
    rejection_rate: float
    p50_ms: int | None
    p95_ms: int | None
    p99_ms: int | None
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cached_tokens: int
    cache_hit_rate: float
    cost: float | None
    unpriced: int
    waited_ms: int
    statuses: dict[str, int] = Factory(dict)


TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "total_tokens")
_SUMS = ("count", "errors", "calls", "tool_errors", "rejections", "unpriced", "waited_ms", *TOKENS)
_GROUPS_OF_RUNS: dict[str, Callable[[Digest], str | None]] = {
    "agent": lambda digest: digest.run.agent_id,
    "day": lambda digest: moment(digest.run.created_at_ms)[:10],
    "version": lambda digest: digest.version,
}


@define
class _Group:
    sums: dict[str, int] = Factory(lambda: dict.fromkeys(_SUMS, 0))
    cost: float | None = None
    latencies: Counter[int] = Factory(Counter)
    statuses: Counter[str] = Factory(Counter)

    def add_one(self, is_error: bool, took_ms: int | None) -> None:
        self.sums["count"] += 1
        self.sums["errors"] += is_error
        if took_ms is not None:
            # Three significant digits keep the number of distinct values small.
            self.latencies[round(took_ms, 3 - len(str(took_ms)))] += 1

    def add_call(self, call: Call) -> None:
        self.sums["calls"] += 1
        self.sums["tool_errors"] += call.outcome in ERRORS
        self.sums["rejections"] += call.outcome == "rejected"

    def add_usage(self, attempt: Attempt) -> None:
        for name in TOKENS:
            self.sums[name] += attempt.usage.get(name, 0)
        if "cost" in attempt.usage:
            self.cost = (self.cost or 0) + attempt.usage["cost"]
        elif attempt.usage or not attempt.error:
            self.sums["unpriced"] += 1

    def add_run(self, digest: Digest, counts_sub_agents: bool) -> None:
        """A child's run is part of its parent's. So are its waits, but not in the background."""
        run = digest.run
        for attempt in digest.requests:
            self.add_usage(attempt)
        for call in digest.own_calls:
            self.add_call(call)
        if digest.kind == "root" or (counts_sub_agents and digest.kind != "background"):
            took_ms = sum(each.took_ms for each in digest.requests) + digest.tools_ms
            self.add_one(run.status is FAILED, took_ms if run.status in FINISHED else None)
            self.statuses[run.status.value] += 1
        if digest.kind in ("root", "background"):
            self.sums["waited_ms"] += digest.waited_ms

    def percentile(self, percent: int) -> int | None:
        values = sorted(self.latencies)
        ranks = accumulate(self.latencies[value] for value in values)
        wanted = self.latencies.total() * percent / 100
        return next((v for v, rank in zip(values, ranks, strict=True) if rank >= wanted), None)

    def stats(self, key: str | None) -> Stats:
        sums = self.sums
        return Stats(
            key=key,
            error_rate=sums["errors"] / (sums["count"] or 1),
            tool_error_rate=sums["tool_errors"] / (sums["calls"] or 1),
            rejection_rate=sums["rejections"] / (sums["calls"] or 1),
            cache_hit_rate=sums["cached_tokens"] / (sums["input_tokens"] or 1),
            p50_ms=self.percentile(50),
            p95_ms=self.percentile(95),
            p99_ms=self.percentile(99),
            cost=self.cost,
            statuses=dict(self.statuses),
            **sums,
        )


class Tally:
    """Adds up digests `by` `tool`, `model`, `agent`, `day`, `version` or `label:NAME`."""

    def __init__(self, by: str) -> None:
        self._by, self._groups = by, defaultdict[str | None, _Group](_Group)
        self._key_of = _GROUPS_OF_RUNS.get(by)
        if by.startswith("label:") and (name := by.removeprefix("label:")):
            self._key_of = lambda digest: digest.run.labels.get(name)
        if not self._key_of and by not in ("tool", "model"):
            known = ", ".join(("tool", "model", *_GROUPS_OF_RUNS))
            raise ConfigError(f"Runs cannot be grouped by {by!r}. Use {known} or label:NAME.")

    def add(self, digest: Digest) -> None:
        if self._key_of:
            self._groups[self._key_of(digest)].add_run(digest, self._by == "agent")
        elif self._by == "tool":
            for call in digest.own_calls:
                group = self._groups[call.name]
                group.add_one(call.outcome in ERRORS, call.took_ms)
                group.add_call(call)
                group.sums["waited_ms"] += call.waited_ms
        else:
            for attempt in digest.requests:
                group = self._groups[attempt.model]
                group.add_one(attempt.error is not None, attempt.took_ms)
                group.add_usage(attempt)

    def rows(self) -> list[Stats]:
        """Days come in order, and any other groups with the largest first."""
        rows = [group.stats(key) for key, group in self._groups.items()]
        return sorted(rows, key=lambda row: (0 if self._by == "day" else -row.count, row.key or ""))


def stats_of(digests: Iterable[Digest], by: str = "agent") -> list[Stats]:
    tally = Tally(by)
    for digest in digests:
        tally.add(digest)
    return tally.rows()
